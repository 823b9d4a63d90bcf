"""A working copy of the cluster, in which nodes come and go and pods are placed for real."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpuctl.core.allocator.placement import named_rows
from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code
from gpuctl.core.policies import make_policy
from gpuctl.objects.ties import Tie
from gpuctl.planner.fleet import Fleet, Offering, Slot
from gpuctl.planner.market import Cap, Price, taken_of_caps
from gpuctl.scheduling.choose import choose
from gpuctl.scheduling.moves import Mover
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.state import ClusterState
from gpuctl.simulator.changes import add_copy

_ENDLESS = 2**60
PLACING_STEPS = 30


Assignment = tuple[list[str], list[Slot]]
"""Pods that are to leave or that wait, by UID, and slots of which any suits any of them."""


@dataclass
class Draft:
    """A proposal that nothing has checked yet."""

    bought: dict[str, Offering] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)


class _Mover(Mover):
    """The fleet has settled which pods must stay."""

    def __init__(self, state: ClusterState, fleet: Fleet) -> None:
        super().__init__(state, WorkBudget(_ENDLESS))
        self._fixed = fleet.fixed

    def tie(self, uid: str) -> Tie | None:
        return self._fixed.get(uid)


class Simulation:
    """Running pods move by the rules for advice. Waiting ones are booked in the ledger alone."""

    def __init__(self, fleet: Fleet, policy_name: str = "binpack") -> None:
        self.fleet, self.snapshot = fleet, fleet.snapshot.fork()
        self.state, self.ledger = self.snapshot.state, self.snapshot.ledger
        self.mover = _Mover(self.state, fleet)
        self.offering_of = dict(fleet.offering_of)
        self.present = {name: fleet.prices[name] for name in fleet.nodes}
        self.counts: Counter[Price] = Counter(self.present.values())
        self.placed: dict[str, None] = {}
        """The UIDs of the pods that are not where they were, the latest to be placed last."""
        self.moved: set[str] = set()
        """Those of them that were running."""
        self.steps = 0
        """The work done, as a `WorkBudget` counts it."""
        self._policy = make_policy(policy_name)
        self._gone: dict[str, NodeState] = {}
        self._removed: dict[Offering | None, dict[str, None]] = defaultdict(dict)
        self._open: Bools | None = None
        self._numbers: Counter[str] = Counter()
        # A node takes no share until the other system's pods have left it.
        self._adopted_later: dict[str, set[str]] = defaultdict(set)
        for uid in fleet.demand.displaced:
            if (name := fleet.homes[uid].node) in fleet.demand.adopting:
                self._adopted_later[name].add(uid)

    # Nodes.

    def buy(self, offering: Offering, name: str = "") -> str:
        stem = f"new-{offering.price.type.lower()}"
        while not name or name in self.fleet.nodes or name in self.offering_of:
            self._numbers[stem] += 1
            name = f"{stem}-{self._numbers[stem]}"
        add_copy(self.snapshot, self.fleet.dump, offering.source, name)
        self.offering_of[name] = offering
        self._enter(name, offering.price)
        return name

    def remove(self, name: str) -> None:
        """Take a node away with whatever is on it."""
        books = self._gone[name] = self.ledger.books(name).copy()
        for uid in books.bookings:
            self.ledger.release(uid)
        self.ledger.remove_node(name)
        self.counts[self.present.pop(name)] -= 1
        self._removed[self.offering_of.get(name)][name] = None
        self._open = None

    def restore(self, name: str) -> None:
        books = self._gone.pop(name)
        assert books.node is not None
        self.ledger.set_node(books.node)
        for booking in books.bookings.values():
            self.ledger.book(booking)
        self._removed[self.offering_of.get(name)].pop(name, None)
        self._enter(name, self.fleet.prices.get(name) or self.offering_of[name].price)

    def can_acquire(self, offering: Offering) -> bool:
        taken = taken_of_caps(self.counts) if offering.price.caps else {}
        has_room = all(taken.get(cap, 0) + n <= cap.most for cap, n in offering.price.caps)
        return has_room and (offering.for_sale or bool(self._removed[offering]))

    def over_caps(self) -> dict[Cap, float]:
        """By how much the nodes exceed each cap that they exceed."""
        taken = taken_of_caps(self.counts)
        return {cap: amount - cap.most for cap, amount in taken.items() if amount > cap.most}

    def owns_spare(self, offering: Offering) -> bool:
        return any(name in self.fleet.nodes for name in self._removed[offering])

    def acquire(self, offering: Offering) -> str:
        """One more such node: the fleet's own if one was given up, and else a new one."""
        gone = list(reversed(self._removed[offering]))
        if not gone:
            return self.buy(offering)
        name = next((each for each in gone if each in self.fleet.nodes), gone[0])
        self.restore(name)
        return name

    @contextmanager
    def without(self, names: list[str]) -> Iterator[list[str]]:
        """A what-if in which these nodes are lost. It yields the UIDs of their tenants."""
        displaced = [uid for name in names for uid in self.tenants(name)]
        counted = {name: self.present[name] for name in names}
        for name in names:
            self.remove(name)
            self._removed[self.offering_of.get(name)].pop(name, None)  # it cannot be had back
        self.counts.update(counted.values())  # they are still paid for
        try:
            yield displaced
        finally:
            self.counts.subtract(counted.values())
            for uid in displaced:
                self.ledger.release(uid)
            for name in reversed(names):  # which gives each its row again
                self.restore(name)

    def _enter(self, name: str, price: Price) -> None:
        self.present[name], self._open = price, None
        self.counts[price] += 1

    def open_rows(self, but: Collection[str] = ()) -> Bools:
        """The nodes that may take pods."""
        table = self.ledger.table()
        if self._open is None:
            self._open = named_rows(table, filter(self.offering_of.__contains__, self.present))
        return self._open & ~named_rows(table, but) if but else self._open

    def committed_rows(self) -> Bools:
        """The nodes that are paid for anyway, and so are filled first."""
        return self.open_rows() & named_rows(self.ledger.table(), self.fleet.committed)

    def tenants(self, name: str) -> list[str]:
        homes = self.fleet.homes
        return [
            uid for uid in self.ledger.books(name).bookings if uid in homes or uid in self.placed
        ]

    @property
    def hourly(self) -> float:
        return sum(price.hourly * number for price, number in self.counts.items())

    # Pods. Call `note` once a change is certain to stay.

    def put(self, uid: str, rows: Bools) -> bool:
        """Move or place a pod, at the policy's choice among these rows."""
        self.steps += PLACING_STEPS
        if uid in self.fleet.homes:
            return self.mover.move(uid, self._safe(uid, rows), self._policy) is not None
        before = self.ledger.release(uid)
        if not (placed := self.place(uid, rows)) and before:
            self.ledger.book(before)
        return placed

    def place(self, uid: str, rows: Bools) -> bool:
        """Book a pod that has no booking, whatever it was before."""
        self.steps += PLACING_STEPS
        request, verdict = self.fleet.request(uid), self.state.rules.judge(uid)
        if verdict.refusal is not None:
            return False
        rows = self._safe(uid, rows, moving=False)
        closed = Exclusions({**(verdict.excluded or Exclusions({})).by_code, Code.NO_NODES: ~rows})
        return self._book(uid, choose(self.state, request, None, closed, policy=self._policy))

    def put_in(self, uid: str, slot: Slot) -> bool:
        """Move a running pod, or place one that has no booking, exactly there."""
        if uid not in self.fleet.homes:
            return self.place_in(uid, slot)
        uuids = self._uuids(uid, slot, moving=True)
        return uuids is not None and self.mover.move_onto(uid, slot.node, uuids) is not None

    def move_to(self, uid: str, slot: Slot) -> bool:
        """As `put_in`, also for a waiting pod that has been placed. Call it inside a trial."""
        if uid not in self.fleet.homes:
            self.ledger.release(uid)
        return self.put_in(uid, slot)

    def may_move(self, uid: str) -> bool:
        return uid in self.placed or (uid in self.fleet.homes and uid not in self.fleet.fixed)

    def place_in(self, uid: str, slot: Slot) -> bool:
        """As `place`, exactly there."""
        if (uuids := self._uuids(uid, slot, moving=False)) is None:
            return False
        verdict, books = self.state.rules.judge(uid), self.ledger.books(slot.node)
        if verdict.refusal is not None or (
            verdict.excluded and verdict.excluded.bars(self.ledger.table().rows[slot.node])
        ):
            return False
        return self._book(uid, place_on(books, self.fleet.request(uid), uuids))

    def _safe(self, uid: str, rows: Bools, *, moving: bool = True) -> Bools:
        """Those of the rows that the plan's own rules leave to the pod."""
        fleet, table = self.fleet, self.ledger.table()
        if moving and (keeping := fleet.rules.open_rows(self.state, uid)) is not None:
            rows = rows & keeping
        if uid in fleet.demand.standby and (new := self.present.keys() - fleet.nodes.keys()):
            rows = rows & ~named_rows(table, new)
        if self._adopted_later:
            books = self.ledger.books
            busy = (
                n
                for n, uids in self._adopted_later.items()
                if not uids.isdisjoint(books(n).bookings)
            )
            rows = rows & ~named_rows(table, busy)
        return rows

    def _uuids(self, uid: str, slot: Slot, *, moving: bool) -> list[str] | None:
        """None if the node is not there to take the pod."""
        self.steps += PLACING_STEPS // 3
        node = self.ledger.node(slot.node)
        if node is None or slot.node not in self.offering_of:
            return None
        if not self._safe(uid, self.open_rows(), moving=moving)[
            self.ledger.table().rows[slot.node]
        ]:
            return None
        return [node.cards[position].uuid for position in slot.cards]

    def _book(self, uid: str, placement: Placement | None) -> bool:
        booking = Booking.of(self.fleet.request(uid), placement) if placement else None
        if booking is None or self.state.queues.passed(booking, Bound.LIMIT):
            return False
        self.ledger.book(booking)
        return True

    def withdraw(self, uids: Iterable[str]) -> None:
        """Let pods that were placed wait again."""
        for uid in uids:
            self.ledger.release(uid)
            self.note(uid)

    def note(self, uid: str) -> None:
        booking, home = self.ledger.booking(uid), self.fleet.homes.get(uid)
        self.placed.pop(uid, None)
        self.moved.discard(uid)
        if booking and not (home and self.slot_of(booking) == self.slot_of(home)):
            self.placed[uid] = None
            self.moved.update([uid] if home else ())

    def unplaced(self) -> list[str]:
        return [uid for uid in self.fleet.waiting if uid not in self.placed]

    def equivalence_class(self, uid: str) -> Hashable:
        """Equal for pods that fare alike."""
        request = self.fleet.request(uid)
        queue = self.state.queues.limits(request.namespace) and request.namespace
        rules = self.state.rules.signature(uid)
        return request.shape, request.constraints, rules, queue, uid in self.fleet.demand.standby

    def slot_of(self, booking: Booking) -> Slot:
        node = self.fleet.nodes.get(booking.node) or self.ledger.node(booking.node)
        held = {grant.uuid for grant in booking.grants}
        cards = enumerate(node.cards if node else ())
        return Slot(booking.node, tuple(n for n, card in cards if card.uuid in held))

    def draft(self) -> Draft:
        """What has been done here, as a proposal to do it with one move a pod."""
        bookings = filter(None, map(self.ledger.booking, self.placed))
        return Draft(
            {name: self.offering_of[name] for name in self.present if name not in self.fleet.nodes},
            [name for name in self.fleet.nodes if name not in self.present],
            [([booking.uid], [self.slot_of(booking)]) for booking in bookings],
        )
