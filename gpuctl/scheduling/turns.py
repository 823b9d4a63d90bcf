"""Whose turn it is: by level, then by the fair order of accounts, and then by priority and age."""

import heapq
import math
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


class Turns(Generic[T]):
    """A priority queue of orders, each with a number that breaks ties, and an item.

    It is a tree of accounts. From the top down, the turn goes to the child with the lowest figure.
    A workload that could preempt another by priority is never put behind it, or that one would
    start only to be evicted.
    """

    def __init__(self, shares: Shares, account: Account = ()) -> None:
        self._shares, self._account = shares, account
        self._own: list[tuple[Order, int, T]] = []
        self._children: dict[str, Turns[T]] = {}
        self._bid: tuple[bool, Level, float, tuple[Order, int, T]] | None = None
        self._stamp: object = None

    def __bool__(self) -> bool:
        return bool(self._own or self._children)

    def push(self, entry: tuple[Order, int, T]) -> None:
        self._bid, account, depth = None, entry[0].account, len(self._account)
        if len(account) == depth:
            heapq.heappush(self._own, entry)
            return
        if account[depth] not in self._children:
            self._children[account[depth]] = Turns(self._shares, account[: depth + 1])
        self._children[account[depth]].push(entry)

    def first(self) -> tuple[Order, int, T]:
        return self._best()[3] if self._children else self._own[0]

    def pop(self, entry: tuple[Order, int, T]) -> None:
        """Remove what `first` has given."""
        self._bid, account, depth = None, entry[0].account, len(self._account)
        if len(account) == depth:
            heapq.heappop(self._own)
            return
        self._children[account[depth]].pop(entry)
        if not self._children[account[depth]]:
            del self._children[account[depth]]

    def _best(self) -> tuple[bool, Level, float, tuple[Order, int, T]]:
        """Its first entry, behind the key by which it competes with its siblings."""
        stamp = self._shares.stamp(self._account)
        if self._bid is None or stamp != self._stamp:
            entry = self._choose() if self._children else self._own[0]
            order, account = entry[0], self._account
            # Guarantees are owed in full, so among them only a queue's own members take turns.
            is_member = bool(account) and account[-1].startswith(("/", "@"))
            is_owed = order.level is Level.GUARANTEE and not is_member
            figure = 0.0 if is_owed else self._shares.figure(account)
            self._bid, self._stamp = (order.is_whole, order.level, figure, entry), stamp
        return self._bid

    def _choose(self) -> tuple[Order, int, T]:
        bids = [child._best() for child in self._children.values()]
        bids += [(own[0].is_whole, own[0].level, 0.0, own) for own in self._own[:1]]
        is_whole, level, _, first = min(bids)
        urgent = first[0].place
        for bid in bids:
            order = bid[3][0]
            if order.place < urgent and order.preempts and bid[:2] == (is_whole, level):
                urgent = order.place
        if urgent == first[0].place:
            return first
        return min(bid for bid in bids if bid[3][0].place <= urgent)[3]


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
