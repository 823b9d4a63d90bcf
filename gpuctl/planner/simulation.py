"""A working copy of the cluster, in which nodes come and go and pods are placed for real."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuctl.core.allocator.placement import named_rows
from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code
from gpuctl.core.policies import make_policy
from gpuctl.planner.fleet import Fleet, Offering
from gpuctl.planner.node_types import type_of
from gpuctl.planner.prices import Price
from gpuctl.scheduling.choose import choose
from gpuctl.scheduling.moves import Mover
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.queues import Bound
from gpuctl.simulator.changes import add_copy

_ENDLESS = 2**60
PLACING_STEPS = 30


class Slot(NamedTuple):
    """A place that a draft has for one pod."""

    node: str
    cards: tuple[int, ...] = ()
    """Positions on the node. With none, the allocator chooses."""


Assignment = tuple[list[str], list[Slot]]
"""Pods that are to leave or that wait, by UID, and slots of which any suits any of them."""


@dataclass
class Draft:
    """A proposal that nothing has checked yet."""

    bought: dict[str, Offering] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)


class Simulation:
    """Running pods move by the rules for advice. Waiting ones are booked in the ledger alone."""

    def __init__(self, fleet: Fleet, policy_name: str = "binpack") -> None:
        self.fleet, self.snapshot = fleet, fleet.snapshot.fork()
        self.state, self.ledger = self.snapshot.state, self.snapshot.ledger
        self.mover = Mover(self.state, WorkBudget(_ENDLESS))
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

    # Nodes.

    def buy(self, offering: Offering) -> str:
        stem = f"new-{type_of(offering.node).lower()}"
        self._numbers[stem] += 1
        while (name := f"{stem}-{self._numbers[stem]}") in self.fleet.nodes:
            self._numbers[stem] += 1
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
        most = offering.price.max_nodes
        has_room = most is None or self.counts[offering.price] < most
        return has_room and (offering.for_sale or bool(self._removed[offering]))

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

    def open_rows(self, but: Iterable[str] = ()) -> Bools:
        """The nodes that may take pods."""
        table = self.ledger.table()
        if self._open is None:
            self._open = named_rows(table, filter(self.offering_of.__contains__, self.present))
        return self._open & ~named_rows(table, but)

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
            return self.mover.move(uid, rows, self._policy) is not None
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
        closed = Exclusions({**(verdict.excluded or Exclusions({})).by_code, Code.NO_NODES: ~rows})
        return self._book(uid, choose(self.state, request, None, closed, policy=self._policy))

    def put_in(self, uid: str, slot: Slot) -> bool:
        """Move a running pod, or place one that has no booking, exactly there."""
        if uid not in self.fleet.homes:
            return self.place_in(uid, slot)
        uuids = self._uuids(slot)
        return uuids is not None and self.mover.move_onto(uid, slot.node, uuids) is not None

    def place_in(self, uid: str, slot: Slot) -> bool:
        """As `place`, exactly there."""
        if (uuids := self._uuids(slot)) is None:
            return False
        verdict, books = self.state.rules.judge(uid), self.ledger.books(slot.node)
        if verdict.refusal is not None or (
            verdict.excluded and verdict.excluded.bars(self.ledger.table().rows[slot.node])
        ):
            return False
        return self._book(uid, place_on(books, self.fleet.request(uid), uuids))

    def _uuids(self, slot: Slot) -> list[str] | None:
        """None if the node is not there to take pods."""
        self.steps += PLACING_STEPS // 3
        node = self.ledger.node(slot.node)
        if node is None or slot.node not in self.offering_of:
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
        return request.shape, request.constraints, self.state.rules.signature(uid), queue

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
