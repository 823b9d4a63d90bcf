"""The ledger as arrays, a row for each node, so that a decision never walks nodes in Python."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuctl.core.ledger.card_fit import Kind, card_in_service
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import topology
from gpuctl.core.model.inventory import FULL_COMPUTE, UNLIMITED, Card, Mig, MigSlice, Node

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
T = TypeVar("T")

# `Table.cards[row, field, position]`. Positions past a node's last card have kind 0 and no room.
KIND, FREE_MIB, ROOM, LEVEL, MEMORY_MIB, FREE_COMPUTE, TENANTS, LAYOUT, FREE_SLOTS = range(9)
# `Table.hosts[row, field]`. A vacant row has FREE_PODS -1.
FREE_CPU, FREE_BYTES, FREE_PODS, CPU, BYTES, SYSTEM, TOPOLOGY, CARDS, CLOSED, EMPTY_CARDS = range(
    10
)
OPEN, AGENT_SILENT, UNSETTLED = range(3)  # values of CLOSED
CARD_FIELDS, HOST_FIELDS = FREE_SLOTS + 1, EMPTY_CARDS + 1
_NO_CARD = (0, 0, -1, 0, 0, 0, 0, 0, 0)

EMPTY_LEVEL = 200
"""A card's LEVEL is its room as one number: the lesser of memory and compute, in half percents."""
LEVELS_PER_COMPUTE = EMPTY_LEVEL // FULL_COMPUTE

_CACHE_BYTES = 128 * 2**20
_CACHE_ENTRIES = 4096


class Interned(Generic[T]):
    """Numbers for values, so that arrays can hold them. Number 0 is `nothing`."""

    def __init__(self, nothing: T) -> None:
        self.values = [nothing]
        self._numbers: dict[T, int] = {}

    def number(self, value: T) -> int:
        number = self._numbers.get(value)
        if number is None:
            number = self._numbers[value] = len(self.values)
            self.values.append(value)
        return number


class Table:
    """The ledger as arrays, with a row for each node.

    Rows are stamped when written, so that whatever is derived from them can catch up cheaply.
    """

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.names: list[str] = []
        self.books: list[NodeState] = []
        self._allocate(0, 1)
        self.version = 0
        self.stamps: Ints = np.zeros(0, np.int64)  # the version at a row's last change
        self.node_stamps: Ints = np.zeros(0, np.int64)  # the same, for its `Node` alone
        self.gain_stamps: Ints = np.zeros(0, np.int64)  # the same, leaving out new bookings
        self.last_gain = self.last_node_change = 0
        self.kinds = Interned(Kind())
        self.systems = Interned("")
        self.topologies: Interned[topology.Topology | None] = Interned(None)
        self.layouts: Interned[tuple[Mig, frozenset[MigSlice]]] = Interned((Mig(()), frozenset()))
        self._fixed: list[tuple[Node | None, list[int], tuple[int, ...]]] = []
        self._written: list[list[tuple[int, ...]]] = []  # `cards` again, to write only changes
        self._vacant: list[int] = []
        self._other: dict[str, Ints] = {}
        self._derived: OrderedDict[Hashable, Any] = OrderedDict()
        self._derived_limit = _CACHE_ENTRIES
        self._companions: dict[type, Any] = {}

    @property
    def capacity(self) -> int:
        """The length of every array by row. Some rows are vacant."""
        return len(self.stamps)

    def _allocate(self, rows: int, width: int) -> None:
        self.width = width
        self.columns: Ints = np.zeros((HOST_FIELDS + CARD_FIELDS * width, rows), np.int64)
        """The memory behind `hosts` and `cards`. NumPy is slow along a short axis, so a node is a
        column here: its host fields, and then each card field for all positions."""
        self.hosts: Ints = self.columns[:HOST_FIELDS].T
        by_card = self.columns[HOST_FIELDS:].reshape(CARD_FIELDS, width, rows)
        self.cards: Ints = by_card.transpose(2, 0, 1)
        self.cards[:, ROOM] = self.hosts[:, FREE_PODS] = -1

    def write(self, name: str, books: NodeState | None, booked: Collection[str] | None) -> None:
        """Bring a node's row up to date, adding or vacating it as needed.

        `booked` names the cards that got new bookings, if nothing else has happened to the node.
        What did not fit there then still does not.
        """
        self.version += 1
        if books is None or books.node is None:
            if name in self.rows:
                self._vacate(self.rows.pop(name))
            return
        node = books.node
        row = self.rows.get(name)
        if row is None:
            row = self._occupy(name)
        self.books[row] = books
        if self._fixed[row][0] is not node:
            self._describe(row, node)
        _, kinds, host = self._fixed[row]
        closed = AGENT_SILENT if not node.cards_ready else UNSETTLED if books.unsettled else OPEN
        written, empty_cards, is_whole = self._written[row], 0, booked is None or closed
        for position, card in enumerate(node.cards):
            values = written[position]
            if is_whole or (booked and card.uuid in booked):
                before, values = values, self.card_values(card, kinds[position], books, closed)
                if values != before:
                    self.cards[row, :, position] = written[position] = values
            if values[LEVEL] == EMPTY_LEVEL:
                empty_cards += 1
        self.hosts[row] = (*free_on_host(node, books), *host, closed, empty_cards)
        for resource, free in self._other.items():
            free[row] = free_other(books, resource)
        self.stamps[row] = self.version
        if booked is None:
            self.gain_stamps[row] = self.last_gain = self.version

    def free_other(self, resource: str) -> Ints:
        """What each row has left of a resource that has no field of its own."""
        if resource not in self._other:
            free = self._other[resource] = np.zeros(len(self.stamps), np.int64)
            free[: len(self.books)] = [free_other(books, resource) for books in self.books]
        return self._other[resource]

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """A cached value with an entry for each row. The least recently used is dropped."""
        value: T | None = self._derived.get(key)
        if value is None:
            value = self._derived[key] = make()
            if len(self._derived) > self._derived_limit:
                self._derived.popitem(last=False)
        else:
            self._derived.move_to_end(key)
        return value

    def current(self, key: Hashable, epoch: int, make: Callable[[], T]) -> T:
        """A cached value, as `derived` gives, that lasts for one epoch and set of card kinds."""
        made: dict[tuple[int, int], T] = self.derived(key, dict)
        if (stamp := (epoch, len(self.kinds.values))) not in made:
            made.clear()
            made[stamp] = make()
        return made[stamp]

    def companion(self, make: type[T]) -> T:
        """The table's one instance of a class. Unlike what is `derived`, it is never dropped."""
        if make not in self._companions:
            self._companions[make] = make()
        value: T = self._companions[make]
        return value

    def card_values(self, card: Card, kind: int, books: NodeState, closed: int) -> tuple[int, ...]:
        """One card's fields, from KIND to FREE_SLOTS."""
        use, size_mib = books.use(card.uuid), card.memory_mib
        layout = 0
        if card.mig is not None and (mig := self.kinds.values[kind].mig) is not None:
            layout = self.layouts.number((mig, use.used_slices(card)))
        tenants, slots = len(use.charges), max(card.slots - use.slots, 0)
        if closed or not card_in_service(card) or use.is_taken(card):
            return (kind, 0, -1, 0, size_mib, 0, tenants, layout, 0)
        if not tenants and not card.foreign_memory_mib and card.slots > 0:
            free_mib = use.free_memory_mib(card)
            room = compute = FULL_COMPUTE
            return (kind, free_mib, room, EMPTY_LEVEL, size_mib, compute, 0, layout, slots)
        free_mib, room = use.free_memory_mib(card), use.compute_room(card)
        compute = max(FULL_COMPUTE - use.compute, 0)
        by_memory = free_mib * EMPTY_LEVEL // size_mib if size_mib else EMPTY_LEVEL
        level = min(by_memory, compute * LEVELS_PER_COMPUTE, EMPTY_LEVEL - 1) if room >= 0 else 0
        return (kind, free_mib, room, level, size_mib, compute, tenants, layout, slots)

    def _describe(self, row: int, node: Node) -> None:
        if len(node.cards) > self.width:
            self._resize(len(self.stamps), len(node.cards))
        self.cards[row].T[:] = _NO_CARD
        self._written[row] = [_NO_CARD] * len(node.cards)
        links = topology.of(node)
        self._fixed[row] = (
            node,
            [self.kinds.number(Kind.of(card)) for card in node.cards],
            (
                node.cpu_milli,
                node.memory_bytes,
                self.systems.number(node.system),
                self.topologies.number(links) if links else 0,
                len(node.cards),
            ),
        )
        self.node_stamps[row] = self.last_node_change = self.version

    def _occupy(self, name: str) -> int:
        if self._vacant:
            row = self._vacant.pop()
            self.names[row] = name
        else:
            row = len(self.names)
            if row == len(self.stamps):
                self._resize(row + max(row // 8, 1), self.width)
            self.names.append(name)
            self.books.append(NodeState())
            self._fixed.append((None, [], ()))
            self._written.append([])
        self.rows[name] = row
        return row

    def _vacate(self, row: int) -> None:
        self._vacant.append(row)
        self.books[row] = NodeState()
        self._fixed[row] = (None, [], ())
        self.cards[row].T[:] = _NO_CARD
        self.hosts[row] = 0
        self.hosts[row, FREE_PODS] = -1
        self.stamps[row] = self.node_stamps[row] = self.last_node_change = self.version

    def _resize(self, rows: int, width: int) -> None:
        cards, hosts = self.cards, self.hosts
        used, _, used_width = cards.shape
        self._allocate(rows, width)
        self.cards[:used, :, :used_width], self.hosts[:used] = cards, hosts
        padding = np.zeros(rows - used, np.int64)
        self.stamps = np.concatenate([self.stamps, padding])
        self.node_stamps = np.concatenate([self.node_stamps, padding])
        self.gain_stamps = np.concatenate([self.gain_stamps, padding])
        self._other.clear()
        self._derived.clear()
        self._derived_limit = min(_CACHE_BYTES // (8 * rows * (width + 2)) + 8, _CACHE_ENTRIES)


def free_on_host(node: Node, books: NodeState) -> tuple[int, int, int]:
    """A node's FREE_CPU, FREE_BYTES and FREE_PODS."""
    return (
        max(node.cpu_milli - books.cpu_milli, 0),
        max(node.memory_bytes - books.memory_bytes, 0),
        max(node.max_pods - len(books.bookings), 0),
    )


def free_other(books: NodeState, resource: str) -> int:
    if books.node is None or books.node.other_resources is None:
        return UNLIMITED
    return max(books.node.other_resources.get(resource, 0) - books.other[resource], 0)


def map_distinct(keys: Ints, function: Callable[[int], int]) -> Ints:
    """Apply a Python function to every key, calling it once for each distinct one."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    results = np.array([function(key) for key in distinct.tolist()], np.int64)
    return results[inverse].reshape(keys.shape)
