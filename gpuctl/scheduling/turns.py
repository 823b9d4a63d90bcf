"""Whose turn it is: by level, then by the fair order of accounts, and then by priority and age."""

import heapq
import math
from collections import deque
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from gpuctl.scheduling.reservations import Level, Turn
from gpuctl.scheduling.shares import Account, Shares

T = TypeVar("T")


class Order(NamedTuple):
    """A waiting workload's place. Within one account, the smaller goes first."""

    is_whole: bool
    """False for the rest of a partly bound or broken group."""
    level: Level
    place: int
    """Minus the priority."""
    turn: Turn
    account: Account = ()
    """Blank where there are no queues."""
    preempts: bool = True


LAST = Order(True, Level.SPARE, 0, (math.inf, ""))
_Bid = tuple[bool, Level, float, tuple[Order, int, T]]
"""An account's first entry, behind the key by which it competes with its siblings."""


class Turns(Generic[T]):
    """A priority queue of orders, each with a number that breaks ties, and an item.

    It is a tree of accounts. From the top down, the turn goes to the child with the lowest figure.
    A workload that could preempt another by priority is never put behind it, or that one would
    start only to be evicted.
    """

    def __init__(self, shares: Shares) -> None:
        self._shares, self._top = shares, _Branch[T](())
        self._version, self._epoch = 0, (-1, -1)

    def __bool__(self) -> bool:
        return bool(self._top.own or self._top.children)

    def push(self, entry: tuple[Order, int, T]) -> None:
        branch, account = self._top, entry[0].account
        for length, name in enumerate(account, 1):
            if name not in branch.children:
                branch.children[name] = _Branch(account[:length])
            branch.stale.add(name)
            branch = branch.children[name]
        branch.own.push(entry)

    def first(self) -> tuple[Order, int, T]:
        shares, top = self._shares, self._top
        if not top.children:
            return top.own.first()
        if self._epoch != (epoch := shares.epoch()):
            top.forget_bids()
        else:
            for account in shares.changed_since(self._version):
                top.forget_bid(account)
        self._version, self._epoch = shares.version, epoch
        return top.choose(shares)

    def pop(self, entry: tuple[Order, int, T]) -> None:
        """Remove what `first` has given."""
        self._top.pop(entry[0].account)


class _Heap(Generic[T]):
    """Most entries come in their order, and those need no sifting."""

    def __init__(self) -> None:
        self._in_order: deque[tuple[Order, int, T]] = deque()
        self._others: list[tuple[Order, int, T]] = []

    def __bool__(self) -> bool:
        return bool(self._in_order)  # its last is the last of all

    def push(self, entry: tuple[Order, int, T]) -> None:
        if self._in_order and entry < self._in_order[-1]:
            heapq.heappush(self._others, entry)
        else:
            self._in_order.append(entry)

    def first(self) -> tuple[Order, int, T]:
        return min(self._others[0], self._in_order[0]) if self._others else self._in_order[0]

    def pop(self) -> None:
        if self._others and self._others[0] < self._in_order[0]:
            heapq.heappop(self._others)
        else:
            self._in_order.popleft()


class _Branch(Generic[T]):
    """An account's own entries, and the bid by which each of its children competes."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self.own: _Heap[T] = _Heap()
        self.children: dict[str, _Branch[T]] = {}
        self.stale: set[str] = set()
        """The children whose bids are to be made again."""
        self._bids: dict[str, _Bid[T]] = {}
        # Of the bids that differ only in figure and age, none but the lowest can matter.
        self._heaps: dict[tuple[bool, Level, int, bool], list[_Bid[T]]] = {}

    def pop(self, below: Account) -> None:
        if not below:
            self.own.pop()
            return
        child = self.children[name := below[0]]
        child.pop(below[1:])
        self.stale.add(name)
        if not (child.own or child.children):
            del self.children[name]
            self.stale.remove(name)
            self._bids.pop(name, None)

    def forget_bid(self, below: Account) -> None:
        if below and (child := self.children.get(below[0])):
            self.stale.add(below[0])
            child.forget_bid(below[1:])

    def forget_bids(self) -> None:
        self.stale, self._heaps = set(self.children), {}
        for child in self.children.values():
            if child.children:
                child.forget_bids()

    def choose(self, shares: Shares) -> tuple[Order, int, T]:
        if not self.children:
            return self.own.first()
        bids = self._lowest_bids(shares)
        if self.own:
            own = self.own.first()
            bids.append((own[0].is_whole, own[0].level, 0.0, own))
        is_whole, level, _, first = min(bids)
        urgent = first[0].place
        for bid in bids:
            order = bid[3][0]
            if order.place < urgent and order.preempts and bid[:2] == (is_whole, level):
                urgent = order.place
        if urgent == first[0].place:
            return first
        return min(bid for bid in bids if bid[3][0].place <= urgent)[3]

    def _lowest_bids(self, shares: Shares) -> list[_Bid[T]]:
        while self.stale:
            name = self.stale.pop()
            bid = self._bids[name] = self.children[name]._bid(shares)
            order = bid[3][0]
            heapq.heappush(self._heaps.setdefault((*order[:3], order.preempts), []), bid)
        depth = len(self._account)
        for key, heap in list(self._heaps.items()):
            while heap and self._bids.get(heap[0][3][0].account[depth]) is not heap[0]:
                heapq.heappop(heap)
            if not heap:
                del self._heaps[key]
        return [heap[0] for heap in self._heaps.values()]

    def _bid(self, shares: Shares) -> _Bid[T]:
        order = (entry := self.choose(shares))[0]
        # Guarantees are owed in full, so among them only a queue's own members take turns.
        is_owed = order.level is Level.GUARANTEE and not self._account[-1].startswith(("/", "@"))
        figure = 0.0 if is_owed else shares.figure(self._account)
        return order.is_whole, order.level, figure, entry


def first_of(shares: Shares, orders: Iterable[Order]) -> int:
    """The position of the order whose turn it is. Of equal ones, that is the earlier."""
    turns = Turns[None](shares)
    for number, order in enumerate(orders):
        turns.push((order, number, None))
    return turns.first()[1]


def is_ahead(shares: Shares, order: Order, other: Order) -> bool:
    if order.account == other.account:
        return order[:4] < other[:4]
    return first_of(shares, (other, order)) == 1
