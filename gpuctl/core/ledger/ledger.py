"""The books: which pod holds what, on which node.

A pod is either booked or not::

    (absent) --book--> booked --book again--> booked (replaced) --release--> (absent)

Entries are keyed by pod UID and card UUID, never by name or index. Every change can be repeated
safely, and nodes and pods may arrive in any order, so the same facts always give the same books.
The ledger records what it is told, even an overbooking: `place` is what prevents one, and
`gpuctl.core.ledger.overbooking` is what finds one.
"""

from collections.abc import Iterable, Iterator

from gpuctl.core.ledger.arrays import Table
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node


class Ledger:
    """Nodes, and the bookings on them."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._books: dict[str, NodeState] = {}
        self._bookings: dict[str, Booking] = {}
        self._table = Table()
        # For each changed node, the cards that were booked, or None if it may have gained room.
        # In order: ties go to the node added first.
        self._changed: dict[str, set[str] | None] = {}
        for node in nodes:
            self.set_node(node)

    def set_node(self, node: Node) -> bool:
        """Add or replace a node, keeping its bookings. Returns whether anything changed."""
        books = self._books_for(node.name)
        if books.node == node:
            return False
        books.node = node
        self._changed[node.name] = None
        return True

    def remove_node(self, name: str) -> None:
        """Stop offering a node. Its pods stay booked until they are released."""
        if name in self._books:
            self._books[name].node = None
            self._touch(name)

    def book(self, booking: Booking) -> None:
        """Record a pod's booking, replacing any earlier one with its UID."""
        earlier = self._bookings.get(booking.uid)
        if earlier is not None:
            if earlier == booking:
                return
            self.release(booking.uid)
        self._bookings[booking.uid] = booking
        self._books_for(booking.node).add(booking)
        if (booked := self._changed.setdefault(booking.node, set())) is not None:
            for grant in booking.grants:
                booked.add(grant.uuid)

    def release(self, uid: str) -> Booking | None:
        """Forget a pod. Returns what it held, if anything."""
        booking = self._bookings.pop(uid, None)
        if booking is not None:
            self._books[booking.node].remove(booking)
            self._touch(booking.node)
        return booking

    def fork(self, names: Iterable[str] | None = None) -> "Ledger":
        """An independent copy for a what-if: of everything, or, cheaply, of the named nodes."""
        copy = Ledger()
        for name in self._books if names is None else names:
            books = self._books.get(name)
            if books is None:
                continue
            if books.node is not None:
                copy.set_node(books.node)
            for booking in books.bookings.values():
                copy.book(booking)
        return copy

    def node(self, name: str) -> Node | None:
        books = self._books.get(name)
        return books.node if books else None

    def nodes(self) -> Iterator[Node]:
        return (books.node for books in self._books.values() if books.node is not None)

    def booking(self, uid: str) -> Booking | None:
        return self._bookings.get(uid)

    def bookings(self) -> Iterator[Booking]:
        return iter(self._bookings.values())

    def books(self, name: str) -> NodeState:
        """A node's bookings and totals; empty for a name that the ledger has never seen."""
        return self._books.get(name) or NodeState()

    def table(self) -> Table:
        """The same books as arrays, brought up to date. Internal."""
        if self._changed:
            for name, booked in self._changed.items():
                self._table.write(name, self._books.get(name), booked)
            self._changed.clear()
        return self._table

    def _books_for(self, name: str) -> NodeState:
        books = self._books.get(name)
        if books is None:
            books = self._books[name] = NodeState()
        return books

    def _touch(self, name: str) -> None:
        books = self._books[name]
        if books.node is None and not books.bookings:
            del self._books[name]
        self._changed[name] = None
