"""An autoscaler in a replay. It buys what `serve` would ask for, and gives idle nodes back."""

import itertools
from collections import Counter, deque
from collections.abc import Sequence

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.objects.meta import Json
from gpuctl.objects.pools import Pool
from gpuctl.scheduling.consolidate import AFTER_GROWTH_S, Chore, empty_a_node, make_way
from gpuctl.scheduling.grow import PATIENCE_S, Order, grow
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.supply import Supplier, Supply
from gpuctl.simulator.timeline import Timeline

IDLE_S = 600
"""After so long with no pod a node goes, as by Cluster Autoscaler's default."""
_CONSOLIDATE_S = 60
_PODS_HELPED = 2


class Scaling(Struct, frozen=True):
    """The settings that a replay follows."""

    pools: Sequence[Pool]
    node_start_s: int = 300
    disruptions_per_hour: int = 0
    """0 without `consolidate`."""
    autoscaler: "type[Autoscaler] | None" = None
    """Another than gpuctl's own, to compare with."""


class Autoscaler:
    """A node is billed from its purchase until it goes. A pod that is moved goes on running."""

    def __init__(self, timeline: Timeline, scaling: Scaling) -> None:
        self._timeline, self._state, self._scaling = timeline, timeline.state, scaling
        self._supplier = Supplier(scaling.pools)
        self.coming = Counter[Order]()
        self._numbers = itertools.count(1)
        self._bought_s: dict[str, tuple[str, int | None]] = {}  # by node: its pool, and since when
        self._idle_s: dict[str, int] = {}
        self._node_s, self._bought, self._peak = Counter[str](), Counter[str](), 0
        self._moved_s: deque[int] = deque()
        self._grow_due = self._consolidation_due = False
        self._judged, self._consolidated = (-1, -1), -1
        self.peak_cards, self._calm_s = 0, 0.0
        self._first_s: int | None = None
        for supply in self._supplier.supplies(self._state):
            if supply.problem:
                raise InputError(f"pool {supply.pool.name}: {supply.problem}")
            for node in filter(supply.pool.has, self._state.ledger.nodes()):
                self._bought_s.setdefault(node.name, (supply.pool.name, None))
        timeline.listeners.append(self._changed)
        self._state.node_listeners.append(self._watch_idleness)

    def wanted(self, supplies: list[Supply]) -> Counter[Order]:
        """The nodes that the waiting pods need, those that are coming included."""
        pods = [pod for pod in self._timeline.waiting() if not pod.nominated]
        growth = grow(self._state, pods, supplies)
        self._make_way([pod for pod in pods if pod.uid in growth.reasons][:_PODS_HELPED])
        return growth.nodes

    def figures(self) -> Json:
        node_s = self._node_s.copy()
        for pool, since_s in self._bought_s.values():
            node_s[pool] += self._billed_s(since_s)
        return {
            "nodeHours": round(node_s.total() / 3600, 2),
            "peakNodes": self._peak,
            "pools": [
                {
                    "name": p.name,
                    "bought": self._bought[p.name],
                    "nodeHours": round(node_s[p.name] / 3600, 2),
                }
                for p in self._scaling.pools
            ],
        }

    def _billed_s(self, since_s: int | None) -> int:
        return self._timeline.now_s - ((self._first_s or 0) if since_s is None else since_s)

    def _changed(self) -> None:
        timeline, version = self._timeline, self._state.ledger.version
        if self._first_s is None:
            self._first_s = timeline.now_s
            for name in self._bought_s:
                self._watch_idleness(name)
        self._peak = max(self._peak, len(self._bought_s))
        waiting = timeline.steps[-1][2]
        if waiting and not self._grow_due and self._judged != (version, waiting):
            self._grow_due = True
            timeline.at(timeline.now_s + int(PATIENCE_S), self._grow)
        wanted = self._scaling.disruptions_per_hour and self._consolidated != version
        if wanted and not self._consolidation_due:
            self._consolidation_due = True
            timeline.at(timeline.now_s + _CONSOLIDATE_S, self._consolidate)

    def _grow(self) -> None:
        timeline, supplies = self._timeline, self._supplier.supplies(self._state)
        self._grow_due, self._judged = False, (self._state.ledger.version, timeline.steps[-1][2])
        for order in (self.wanted(supplies) - self.coming).elements():
            supply = next(each for each in supplies if each.pool.name == order[0])
            self._buy(supply, order)

    def _buy(self, supply: Supply, order: Order) -> None:
        timeline, name = self._timeline, f"{order[0]}-new-{next(self._numbers)}"
        self.coming[order] += 1
        self._bought[order[0]] += 1
        self._bought_s[name] = order[0], timeline.now_s

        def arrive() -> None:
            self.coming[order] -= 1
            self._calm_s = timeline.now_s + AFTER_GROWTH_S
            if self._scaling.disruptions_per_hour:
                timeline.at(int(self._calm_s), self._consolidate)
            self._state.set_node(supply.node(name, order[1]))
            cards = sum(len(node.cards) for node in self._state.ledger.nodes())
            self.peak_cards = max(self.peak_cards, cards)
            timeline.gained(name)

        timeline.at(timeline.now_s + self._scaling.node_start_s, arrive)

    def _watch_idleness(self, name: str) -> None:
        now_s, books = self._timeline.now_s, self._state.ledger.books(name)
        if books.bookings or books.node is None:
            self._idle_s.pop(name, None)
        elif name in self._bought_s and name not in self._idle_s:
            self._idle_s[name] = now_s
            self._timeline.at(now_s + IDLE_S, lambda: self._give_back(name, now_s))

    def _give_back(self, name: str, idle_since_s: int) -> None:
        if self._idle_s.get(name) == idle_since_s:
            pool, since_s = self._bought_s.pop(name)
            self._node_s[pool] += self._billed_s(since_s)
            self._state.remove_node(name)

    def _moves_left(self) -> int:
        """How many pods `consolidate` may move now. It stands back while nodes are coming."""
        while self._moved_s and self._timeline.now_s - self._moved_s[0] >= 3600:
            self._moved_s.popleft()
        busy = self.coming.total() or self._state.nominations
        return 0 if busy else self._scaling.disruptions_per_hour - len(self._moved_s)

    def _make_way(self, pods: list[PodState]) -> None:
        state = self._state
        for pod in pods:
            workload, left = pod.waiting and state.workload_of(pod), self._moves_left()
            if (
                workload
                and left > 0
                and (chore := make_way(state, workload, left, assumed_run=True))
            ):
                self._carry_out(chore)
                for node in {booking.node for booking in chore.bookings}:
                    self._timeline.gained(node)

    def _consolidate(self) -> None:
        state = self._state
        self._consolidation_due, self._consolidated = False, state.ledger.version
        if (left := self._moves_left()) > 0 and self._timeline.now_s >= self._calm_s:
            kept = {
                n.name: "in no pool" for n in state.ledger.nodes() if n.name not in self._bought_s
            }
            if chore := empty_a_node(state, kept, left, assumed_run=True):
                self._carry_out(chore)

    def _carry_out(self, chore: Chore) -> None:
        for move in chore.moves:
            if self._state.pods[move.after.uid].bound:
                self._state.set_binding(move.after.uid, move.after)
            else:
                self._state.assume(Assumed(Stage.RESERVED, move.after))
            self._moved_s.append(self._timeline.now_s)
        self._timeline.evictions += len(chore.moves)
