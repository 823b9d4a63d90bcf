"""Which of the workloads that were tried in vain may fare better now.

There can be as many kinds as pods, so they are screened as arrays. The screen counts amounts only:
it may wake one that still does not fit, and never passes over one that does.
"""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Floats, Interned, Ints, free_on_host
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.request import Request, leading
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.reservations import Level, Reason
from gpuctl.scheduling.shares import Account
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import Order, first_of
from gpuctl.scheduling.workloads import Workload

T = TypeVar("T")

_SLEPT, _FIRST, _LEVEL, _PLACE, _TIME, _ACCOUNT, _REACH, _QUEUE, _COST, _EASES = range(10)
_CPU, _BYTES, _CARDS, _COMPUTE, _MIB = range(10, 15)
_NEVER, _LIMIT, _ALWAYS = range(3)  # values of _EASES: what it takes for its queue to wake it
_NODES_SCREENED = 16  # with more gains than this, trying each kind once costs less


class Reach(NamedTuple):
    """Whose room a workload could have, beside what is free."""

    level: Level
    place: float
    """Its rank, for the reservations that it may take."""
    evicts_below: float
    """It may evict pods of a lower priority than this."""
    borrows: bool = False
    """It may be lent kept cards."""


class Sleepers(Generic[T]):
    """Each sleeper has a column. Tell it of gains, and then ask for one `due` after another."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._facts: Floats = np.zeros((_MIB + 1, 0))
        self._items: list[T | None] = []
        self._columns: dict[T, int] = {}
        self._vacant: list[int] = []
        self._reaches, self._queues = Interned[Reach | None](None), Interned("")
        self._accounts, self._orders = Interned[Account](()), dict[int, Order]()
        self._clock = 0
        self._gained: dict[str, int] = {}
        self._eased: dict[str, int] = {}

    def __contains__(self, item: T) -> bool:
        return item in self._columns

    def __bool__(self) -> bool:
        return bool(self._columns)

    def add(self, item: T, order: Order, workload: Workload | None, reach: Reach | None) -> None:
        """With no `reach`, room alone does not wake it. With no workload, any gain does."""
        self._take_eased()
        if item not in self._columns:
            if not self._vacant:
                self._grow()
            self._columns[item] = self._vacant.pop()
        self._items[column := self._columns[item]] = item
        facts = self._facts[:, column]
        facts[:] = 0
        facts[_SLEPT], facts[_REACH] = self._clock, self._reaches.number(reach) if reach else 0
        self.reorder(item, order)
        if workload is not None:
            self._describe(facts, workload, reach)

    def reorder(self, item: T, order: Order) -> None:
        column, account = self._columns[item], self._accounts.number(order.account)
        self._facts[_FIRST : _ACCOUNT + 1, column] = *order[:3], order.turn[0], account
        self._orders[column] = order

    def remove(self, item: T) -> None:
        if (column := self._columns.pop(item, None)) is not None:
            self._facts[_SLEPT, column], self._items[column] = math.inf, None
            self._vacant.append(column)

    def gain(self, node: str) -> None:
        if self._columns:
            self._clock += 1
            self._gained[node] = self._clock

    def all(self, *, evicting: bool = False) -> list[T]:
        reaches = (
            self._reaches.values[int(self._facts[_REACH, n])] for n in self._columns.values()
        )
        return [
            item
            for item, reach in zip(self._columns, reaches, strict=True)
            if not evicting or (reach and reach.evicts_below > -math.inf)
        ]

    def due(self, until: Order) -> list[T]:
        """The first that is worth a try, with any that tie with it, unless it is after `until`."""
        self._take_eased()
        if not (self._gained or self._eased):
            return []
        facts = self._facts
        hopeful, levels = np.zeros(facts.shape[1], np.bool_), facts[_LEVEL]
        if len(self._gained) > _NODES_SCREENED:
            hopeful = (facts[_SLEPT] < max(self._gained.values())) & (facts[_REACH] > 0)
            self._gained.clear()
            return self._at(hopeful.nonzero()[0])
        for node, clock in list(self._gained.items()):
            if (found := self._fitting(node, facts[_SLEPT] < clock)).any():
                hopeful |= found
            else:
                del self._gained[node]
        for name, clock in list(self._eased.items()):
            found, entitled = self._within(name, facts[_SLEPT] < clock)
            hopeful, levels = hopeful | found, np.where(entitled, Level.GUARANTEE, levels)
            if not found.any():
                del self._eased[name]
        return self._first(hopeful.nonzero()[0], levels, until)

    def _first(self, columns: Ints, levels: Floats, until: Order) -> list[T]:
        facts = self._facts
        if not len(columns := _lowest(columns, facts[_FIRST], levels)):
            return []
        if not self._state.queues:
            heads = _lowest(columns, facts[_PLACE], facts[_TIME])[:1]
        else:
            ordered = columns[np.lexsort((facts[_TIME, columns], facts[_PLACE, columns]))]
            heads = ordered[np.unique(facts[_ACCOUNT, ordered], return_index=True)[1]]
        level, orders = (
            Level(int(levels[columns[0]])),
            map(self._orders.__getitem__, heads.tolist()),
        )
        rivals = [each._replace(level=level, turn=(each.turn[0], "")) for each in orders]
        if (first := first_of(self._state.shares, (*rivals, until))) == len(rivals):
            return []
        own = columns[facts[_ACCOUNT, columns] == facts[_ACCOUNT, heads[first]]]
        return self._at(_lowest(own, facts[_PLACE], facts[_TIME]))

    def _at(self, columns: Ints) -> list[T]:
        return [item for column in columns.tolist() if (item := self._items[column]) is not None]

    def _take_eased(self) -> None:
        if eased := self._state.queues.eased:
            self._clock += 1
            for name in eased if self._columns else ():
                self._eased |= dict.fromkeys(self._state.queues.helped_by(name), self._clock)
            eased.clear()

    def _describe(self, facts: Floats, workload: Workload, reach: Reach | None) -> None:
        state = self._state
        kinds = list({(each.shape, each.constraints): each for each in workload.requests}.values())
        if not any(state.rules.signature(each.uid, locality=False) for each in kinds):
            facts[_CPU:] = np.min([_needs(each) for each in kinds], axis=0)
        if queue := state.queues.of(workload.requests[0].namespace):
            costs = (cost for each in kinds for _, _, cost in state.queues.offers(each))
            cost = min(costs, default=math.inf) * workload.least
            facts[_QUEUE], facts[_COST] = self._queues.number(queue.name), cost
            pod = state.pods[workload.requests[0].uid]
            is_surge = state.queues.limits(pod.namespace) and state.replicas.outgoing(pod.uid)
            if pod.reservation or (
                reach and (is_surge or state.queues.reclaims_share(pod.namespace))
            ):
                facts[_EASES] = _ALWAYS
            elif state.queues.limits(pod.namespace) and reach:
                facts[_EASES] = _LIMIT
                if not workload.is_entitled and cost > self._headroom(queue.name, Bound.LIMIT):
                    facts[_REACH] = 0

    def _headroom(self, name: str, bound: Bound) -> float:
        queues = self._state.queues
        lines = {queues.line(queues.by_name[name], kind.model) for kind in queues.kinds()}
        if bound is Bound.LIMIT:  # a reservation in its way may be one that it outranks
            return sum(max(queues.allowed(line), 0) for line in lines)
        return sum(max(queues.unclaimed(line), 0) for line in lines)

    def _within(self, name: str, asleep: Bools) -> tuple[Bools, Bools]:
        """Those that the queue's lower use may help, and those that it may have entitled."""
        facts = self._facts
        own = asleep & (facts[_QUEUE] == self._queues.number(name))
        if name not in self._state.queues.by_name or not own.any():
            return own, own
        entitled = own & (facts[_COST] <= self._headroom(name, Bound.CLAIM))
        allowed = facts[_COST] <= self._headroom(name, Bound.LIMIT)
        helped = (facts[_EASES] == _ALWAYS) | ((facts[_EASES] == _LIMIT) & allowed)
        helped |= entitled & (facts[_LEVEL] != Level.GUARANTEE)
        above = self._state.queues.tree.lineages[name][1:]
        if guarantors := [each.name for each in above if each.states_guarantee]:
            inherits = facts[_COST] <= max(self._headroom(n, Bound.CLAIM) for n in guarantors)
            inherits &= own & (facts[_LEVEL] > Level.INHERITED)
            helped, entitled = helped | inherits, entitled | inherits
        return own & helped, entitled

    def _fitting(self, name: str, asleep: Bools) -> Bools:
        facts, books = self._facts, self._state.ledger.books(name)
        found: Bools = asleep & (facts[_REACH] > 0)
        columns = found.nonzero()[0]
        if not len(columns):
            return found
        pods, numbers = self._state.on(name), facts[_REACH, columns]
        for number in set(numbers.tolist()):
            reach, own = self._reaches.values[int(number)], columns[numbers == number]
            assert reach is not None
            room = books
            idle = self._state.idle
            if taken := [pod.booking for pod in pods if pod.uid in idle or _is_within(pod, reach)]:
                room = books.copy()
                for booking in filter(None, taken):
                    room.remove(booking)
            found[own] = _fit(facts[:, own], room)
        return found

    def _grow(self) -> None:
        size, more = len(self._items), len(self._items) // 2 + 8
        self._facts = np.pad(self._facts, ((0, 0), (0, more)), constant_values=math.inf)
        self._items += [None] * more
        self._vacant += range(size, size + more)


def _lowest(columns: Ints, *keys: Floats) -> Ints:
    for key in keys:
        if len(columns) > 1:
            columns = columns[key[columns] == key[columns].min()]
    return columns


def _needs(request: Request) -> tuple[int, ...]:
    shape = request.shape
    host = shape.host.cpu_milli, shape.host.memory_bytes
    if not shape.asks or shape.foreign:
        return *host, int(shape.needs_gpu), 0, 0
    ask = leading(shape.asks)
    if ask.mig is not None or not ask.distinct:
        return *host, 1, 0, 0
    return *host, ask.count, ask.compute, 0 if ask.exclusive else ask.memory_mib or 0


def _is_within(pod: PodState, reach: Reach) -> bool:
    if (reserved := pod.reservation) is not None:
        is_open = reserved.is_tentative and reserved.rank[:2] >= reach[:2]
        is_open |= reach.borrows and reserved.reason is Reason.KEPT
        return (
            is_open or reserved.rank[:2] > reach[:2] or bool(reserved.is_for_limit or reserved.heir)
        )
    if reach.evicts_below == -math.inf or pod.held is None:
        return False
    return pod.leaving or pod.guest or pod.held.priority < reach.evicts_below


def _fit(facts: Floats, books: NodeState) -> Bools:
    if (node := books.node) is None:
        return np.asarray(~facts[_CPU:].any(axis=0))
    cpu_milli, memory_bytes, _ = free_on_host(node, books)
    uses = [(card, books.use(card.uuid)) for card in node.cards]
    compute = sorted((use.compute_room(card) for card, use in uses), reverse=True)
    memory_mib = sorted((use.free_memory_mib(card) for card, use in uses), reverse=True)
    cards = facts[_CARDS].astype(np.int64)
    fits: Bools = (facts[_CPU] <= cpu_milli) & (facts[_BYTES] <= memory_bytes)
    fits &= facts[_COMPUTE] <= np.array([0, *compute, -1]).take(cards, mode="clip")
    fits &= facts[_MIB] <= np.array([0, *memory_mib, -1]).take(cards, mode="clip")
    return fits
