"""One node's bookings and their running totals."""

from collections import Counter

from gpuctl.core.model.booking import Booking, Charge, charges
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, MigSlice, Node


class CardUse:
    """What is booked on one card."""

    __slots__ = ("charges", "compute", "exclusive_pods", "memory_mib", "slots")

    def __init__(self) -> None:
        self.charges: dict[str, Charge] = {}  # by pod UID
        self.memory_mib = self.compute = self.slots = self.exclusive_pods = 0

    def copy(self) -> "CardUse":
        copy = CardUse()
        copy.charges, copy.exclusive_pods = self.charges.copy(), self.exclusive_pods
        copy.memory_mib, copy.compute, copy.slots = self.memory_mib, self.compute, self.slots
        return copy

    def _count(self, charge: Charge, sign: int) -> None:
        self.memory_mib += sign * charge.memory_mib
        self.compute += sign * charge.compute
        self.slots += sign * charge.slots
        if charge.compute >= FULL_COMPUTE:
            self.exclusive_pods += sign

    @property
    def slices(self) -> list[MigSlice]:
        return [each for charge in self.charges.values() for each in charge.slices]

    def free_memory_mib(self, card: Card) -> int:
        """The most memory that one more share can book."""
        return max(card.shareable_mib - self.memory_mib, 0)

    def is_taken(self, card: Card) -> bool:
        """Whether its tenants shut out every other pod, however little that one asks for."""
        return self.exclusive_pods > 0 or (card.closes_when_full and self.compute >= FULL_COMPUTE)

    def compute_room(self, card: Card) -> int:
        """The most compute that one more pod can book, or -1 if none can join at all.

        100 means having the card alone, so any tenant, even one with no compute, caps this at 99.
        """
        if self.is_taken(card) or self.slots >= card.slots:
            return -1
        if self.charges or card.foreign_memory_mib:
            return max(min(FULL_COMPUTE - self.compute, FULL_COMPUTE - 1), 0)
        return FULL_COMPUTE

    def used_slices(self, card: Card) -> frozenset[MigSlice]:
        return frozenset((*self.slices, *(card.mig.occupied if card.mig else ())))


_UNUSED = CardUse()


class NodeState:
    """A node, its bookings and their totals. Change it only through the `Ledger`."""

    __slots__ = (
        "bookings",
        "cpu_milli",
        "last_gain",
        "memory_bytes",
        "node",
        "other",
        "unsettled",
        "uses",
    )

    def __init__(self, node: Node | None = None) -> None:
        self.node = node  # None while pods name a node that the ledger does not know
        self.bookings: dict[str, Booking] = {}
        self.uses: dict[str, CardUse] = {}  # by card UUID, cards that have vanished included
        self.unsettled: set[str] = set()
        self.cpu_milli = self.memory_bytes = 0
        self.other: Counter[str] = Counter()
        self.last_gain = 0  # the ledger's version when the node last changed or lost a pod

    def copy(self) -> "NodeState":
        """A copy that belongs to no ledger, and so may be changed directly."""
        copy = NodeState(self.node)
        copy.bookings, copy.unsettled = self.bookings.copy(), self.unsettled.copy()
        copy.uses = {uuid: use.copy() for uuid, use in self.uses.items()}
        copy.cpu_milli, copy.memory_bytes = self.cpu_milli, self.memory_bytes
        copy.other.update(self.other)
        return copy

    def use(self, uuid: str) -> CardUse:
        return self.uses.get(uuid, _UNUSED)

    def add(self, booking: Booking) -> None:
        self.bookings[booking.uid] = booking
        if booking.unsettled:
            self.unsettled.add(booking.uid)
        self._count_host(booking, 1)
        for charge in charges(booking.grants):
            use = self.uses.get(charge.uuid)
            if use is None:
                use = self.uses[charge.uuid] = CardUse()
            use.charges[booking.uid] = charge
            use._count(charge, 1)

    def remove(self, booking: Booking) -> None:
        del self.bookings[booking.uid]
        self.unsettled.discard(booking.uid)
        self._count_host(booking, -1)
        for uuid in {grant.uuid for grant in booking.grants}:
            use = self.uses[uuid]
            use._count(use.charges.pop(booking.uid), -1)
            if not use.charges:
                del self.uses[uuid]

    def restore(self, order: list[str], last_gain: int) -> None:
        """Finish undoing a trial: its pods are back, but not yet in their old order."""
        self.last_gain = last_gain
        if order == list(self.bookings):
            return
        for uid in order:
            booking = self.bookings[uid] = self.bookings.pop(uid)
            for grant in booking.grants:
                on_card = self.uses[grant.uuid].charges
                on_card[uid] = on_card.pop(uid)

    def _count_host(self, booking: Booking, sign: int) -> None:
        self.cpu_milli += sign * booking.host.cpu_milli
        self.memory_bytes += sign * booking.host.memory_bytes
        for name, amount in booking.host.other:
            self.other[name] += sign * amount
