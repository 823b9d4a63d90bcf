"""Room that a fleet keeps beyond its pods: spare cards, and enough to survive a loss."""

import math
from collections import Counter, defaultdict

from gpuctl.core.ledger.card_fit import in_service
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.planner.fleet import Offering, Slot
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.simulation import Simulation

_LOSING_STEPS = 20  # to take one node away and bring it back


class Reserves:
    """`spare_percent` of each model's cards stay empty, and any one value of `key` may be lost.

    After a loss, only the pods that were there are placed again; no other pod makes way.
    """

    def __init__(self, sim: Simulation, spare_percent: int, key: str | None) -> None:
        self._sim, self._spare_percent, self._key = sim, spare_percent, key
        self._provisioner, self._last_failure = Provisioner(sim), ""
        self.lost: dict[str, list[str]] = {}
        """By value, the UIDs of the pods that found no place after its loss. `build` sets it."""
        self.refuges: dict[str, dict[str, Slot]] = {}
        """By value and UID, where each pod went last time, which is tried first."""
        self._unmet = Counter[str]()

    def move_to(self, sim: Simulation, names: dict[str, str]) -> None:
        """Go on with another copy of the cluster, in which the new nodes have these names."""
        self._sim, self._provisioner = sim, Provisioner(sim)
        for slots in self.refuges.values():
            for uid, slot in list(slots.items()):
                if slot.node in sim.fleet.nodes or slot.node in names:
                    slots[uid] = slot._replace(node=names.get(slot.node, slot.node))
                else:
                    del slots[uid]

    def build(self, *, buys: bool = True) -> None:
        """Get the nodes that the reserves need."""
        while buys and (lacking := self.lacking_spare()) and any(map(self._add_card_of, lacking)):
            pass
        self.lost = {}
        for value, before in self._domains().items():
            # What was bought against an earlier loss may be here, and is lost with the rest.
            names = before if self._key == HOSTNAME else self._domains()[value]
            if lost := self._lose(value, names, buys=buys):
                self.lost[value] = lost
        self._unmet = self.lacking_spare()

    def hold(self) -> bool:
        """Whether the fleet is still as safe as `build` left it."""
        if self.lacking_spare() - self._unmet:
            return False
        refuges = dict(self.refuges)
        for value, names in sorted(
            self._domains().items(), key=lambda e: e[0] != self._last_failure
        ):
            if len(self._lose(value, names, buys=False)) > len(self.lost.get(value, ())):
                self._last_failure, self.refuges = value, refuges
                return False
        return True

    def lacking_spare(self) -> Counter[str]:
        """By model in use, how many more cards should be empty."""
        ledger, total, empty = self._sim.ledger, Counter[str](), Counter[str]()
        for node in ledger.nodes() if self._spare_percent else ():
            self._sim.steps += 1
            for card in (card for card in node.cards if in_service(node, card)):
                total[card.model] += 1
                if not ledger.books(node.name).use(card.uuid).charges:
                    empty[card.model] += 1
        wanted = {
            m: math.ceil(n * self._spare_percent / 100) for m, n in total.items() if empty[m] < n
        }
        return Counter(wanted) - empty

    def _add_card_of(self, model: str) -> bool:
        sim, lacking = self._sim, self.lacking_spare()[model]

        def cards(offering: Offering) -> int:
            return sum(
                c.model == model and in_service(offering.node, c) for c in offering.node.cards
            )

        offerings = [
            offering
            for offering in sim.fleet.offerings
            if cards(offering) and sim.can_acquire(offering)
        ]
        if offerings:
            sim.acquire(
                min(
                    offerings,
                    key=lambda o: (o.price.hourly / min(cards(o), lacking), not sim.owns_spare(o)),
                )
            )
        return bool(offerings)

    def _domains(self) -> dict[str, list[str]]:
        """Those that have a pod to lose."""
        sim, key, names = self._sim, self._key, defaultdict(list)
        for node in sim.ledger.nodes() if key else ():
            if (value := node.name if key == HOSTNAME else node.labels.get(key or "")) is not None:
                names[value].append(node.name)
        return {value: each for value, each in sorted(names.items()) if any(map(sim.tenants, each))}

    def _lose(self, value: str, names: list[str], *, buys: bool) -> list[str]:
        sim, key = self._sim, self._key or ""
        sim.steps += _LOSING_STEPS * len(names)

        def penalty(offering: Offering) -> float:
            """The domain that has least is the one whose loss is covered already."""
            there = offering.node.labels.get(key)
            if key == HOSTNAME:
                return 0
            if there in (value, None):
                return math.inf
            nodes = (n for n in sim.ledger.nodes() if n.labels.get(key) == there)
            return sum(sim.present[node.name].hourly for node in nodes)

        def place(uids: list[str], known: dict[str, Slot], *, buys: bool) -> list[str]:
            rest = [uid for uid in uids if not (uid in known and sim.place_in(uid, known[uid]))]
            hopeless, lost = set(), []
            for number, uid in enumerate(rest):
                if sim.equivalence_class(uid) in hopeless or not (
                    sim.place(uid, sim.open_rows())
                    or (
                        buys
                        and self._provisioner.provision(uid, len(rest) - number, sim.place, penalty)
                    )
                ):
                    hopeless.add(sim.equivalence_class(uid))
                    lost.append(uid)
            return lost

        with sim.without(names) as displaced:
            unreadable = [uid for uid in displaced if sim.state.pods[uid].request is None]
            uids = sim.fleet.largest_first(sorted(set(displaced) - set(unreadable)))
            uids.sort(key=lambda uid: sim.state.rules.layout(uid).apart is None)
            known, allowed = self.refuges.get(value, {}), len(self.lost.get(value, ()))
            lost = unreadable + place(uids, known, buys=buys)
            if known and not buys and len(lost) > allowed:
                for uid in uids:
                    sim.ledger.release(uid)
                lost = unreadable + place(uids, {}, buys=False)
            if buys or len(lost) <= allowed:
                bookings = filter(None, map(sim.ledger.booking, uids))
                self.refuges[value] = {each.uid: sim.slot_of(each) for each in bookings}
        return lost
