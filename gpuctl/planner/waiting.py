"""Room for the pods that wait, in the scheduler's order and with its packer for groups."""

import math
from collections import Counter
from collections.abc import Hashable

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.simulation import PLACING_STEPS, Simulation
from gpuctl.scheduling.gang import BINPACK, Packer
from gpuctl.scheduling.workloads import Workload

_DOMAINS_TRIED = 16


def place_waiting(
    sim: Simulation, provisioner: Provisioner | None, *, by_age: bool = False
) -> None:
    """Place the waiting pods. With a provisioner, add the nodes that they need.

    Among pods that are equally urgent the largest go first, which packs best, unless `by_age`.
    """
    fleet, gangs = sim.fleet, sim.fleet.gangs
    started = set()
    for gang in {id(each): each for each in gangs.values()}.values():
        uids = [request.uid for request in gang.requests]
        if not _has_started(gang, [uid for uid in uids if uid in sim.placed]):
            sim.withdraw(uids)
        else:
            started.update(uids)
    waiting = sim.unplaced()
    if not by_age:
        waiting = sorted(fleet.largest_first(waiting), key=lambda uid: uid not in gangs)
    waiting.sort(key=fleet.urgency.__getitem__, reverse=True)
    while waiting:
        tried: set[Hashable] = set()
        for number, uid in enumerate(waiting):
            gathers = uid in gangs and uid not in started
            key = id(gangs[uid]) if gathers else sim.equivalence_class(uid)
            if key in tried or uid in sim.placed:
                continue
            if gathers:
                _place_group(sim, provisioner, gangs[uid])
                tried.add(key)
            elif not _place_pod(sim, provisioner, uid, len(waiting) - number):
                tried.add(key)
        if not any(uid in sim.placed for uid in waiting):
            break
        # A pod that was placed later may be the one that another's rules need.
        started.update(
            r.uid for u in waiting if u in gangs and u in sim.placed for r in gangs[u].requests
        )
        rules = sim.state.rules
        waiting = [u for u in waiting if u not in sim.placed and rules.signature(u) is not None]
        waiting = [u for u in waiting if not (u in started and _has_segments(gangs[u]))]


def _has_started(gang: Workload, placed: list[str]) -> bool:
    """Whether the rest may follow one by one, which the pods of a segment may not."""
    if _has_segments(gang):
        return len(placed) == len(gang.requests)
    return bool(gang.quorum.startable(placed)) if gang.quorum else len(placed) >= gang.least


def _has_segments(gang: Workload) -> bool:
    return gang.quorum is not None and gang.quorum.is_nested


def _place_pod(sim: Simulation, provisioner: Provisioner | None, uid: str, pods_left: int) -> bool:
    placed = sim.put(uid, sim.committed_rows()) if sim.fleet.committed else False
    placed = placed or sim.put(uid, sim.open_rows())
    if not placed and provisioner:
        placed = provisioner.provision(uid, pods_left, sim.put)
    if placed:
        sim.note(uid)
    return placed


def _place_group(sim: Simulation, provisioner: Provisioner | None, gang: Workload) -> None:
    """Enough of its members or none, in the domain where that takes the least money."""

    def attempt(domain: str | None, *, keep: bool) -> tuple[int, float]:
        """How many members are left out, and the cost."""
        before = set(sim.present)
        bookings = _GroupPacking(sim, gang, domain).run(provisioner)
        used = {booking.node for booking in bookings}
        for name in [name for name in sim.present if name not in before and name not in used]:
            sim.remove(name)
        outcome = len(gang.requests) - len(bookings), sim.hourly
        if keep:
            for booking in bookings:
                sim.ledger.book(booking)
                sim.note(booking.uid)
        else:
            for name in [name for name in sim.present if name not in before]:
                sim.remove(name)
        return outcome

    domain = None
    if gang.within and provisioner:
        free_cards = Counter[str]()
        for node in (*sim.ledger.nodes(), *(each.node for each in sim.fleet.offerings)):
            if (value := node.labels.get(gang.within)) is not None:
                free_cards[value] += len(node.cards) - len(sim.ledger.books(node.name).uses)
        domains = [value for value, _ in free_cards.most_common(_DOMAINS_TRIED)]
        domain = min(domains, key=lambda each: attempt(each, keep=False), default=None)
    attempt(domain, keep=True)


class _GroupPacking:
    """Asks the scheduler's packer, and adds nodes for the members that it leaves out."""

    def __init__(self, sim: Simulation, gang: Workload, domain: str | None) -> None:
        self._sim, self._gang, self._domain = sim, gang, domain

    def run(self, provisioner: Provisioner | None) -> list[Booking]:
        """The members' places, or none. Nothing is booked, and added nodes stay."""
        gang, fitting = self._gang, self._most()
        while provisioner and len(fitting) < len(gang.requests):
            if not (more := self._with_more_nodes(provisioner, fitting)):
                break
            fitting = more
        if enough := gang.startable(fitting):
            return list(enough)
        plan = self._packer(gang).pack(self._nodes()) if gang.least < len(gang.requests) else None
        return list(plan.bookings) if plan else []

    def _with_more_nodes(self, provisioner: Provisioner, fitting: list[Booking]) -> list[Booking]:
        """Add nodes of one offering with which more members fit. Empty if none helps."""
        sim, placed = self._sim, {booking.uid for booking in fitting}
        left = sim.fleet.largest_first(r.uid for r in self._gang.requests if r.uid not in placed)
        alike = Counter(map(sim.equivalence_class, left))
        for uid in {sim.equivalence_class(uid): uid for uid in left}.values():
            for offering in provisioner.cheapest_first(
                uid, len(left), lambda each: 0 if self._is_inside(each.node) else math.inf
            ):
                # Rounded down, so that the last members may get a smaller node.
                count = max(
                    alike[sim.equivalence_class(uid)] // provisioner.holding(uid)[offering], 1
                )
                added = [sim.acquire(offering) for _ in range(count) if sim.can_acquire(offering)]
                if len(more := self._most()) > len(fitting):
                    return more
                for name in added:
                    sim.remove(name)
        return []

    def _most(self) -> list[Booking]:
        packer, nodes = self._packer(replace(self._gang, needed=0)), self._nodes()
        plan = packer.pack(nodes)
        return list(plan.bookings) if plan else packer.most(nodes)

    def _packer(self, gang: Workload) -> Packer:
        self._sim.steps += PLACING_STEPS * len(gang.requests)
        return Packer(self._sim.state, gang, policy=BINPACK)

    def _is_inside(self, node: Node) -> bool:
        return self._domain is None or node.labels.get(self._gang.within) == self._domain

    def _nodes(self) -> Candidates:
        sim = self._sim
        nodes = (node for node in sim.ledger.nodes() if node.name in sim.offering_of)
        return Candidates(node.name for node in nodes if self._is_inside(node))
