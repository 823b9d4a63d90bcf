"""An autoscaler in a replay. It buys what `serve` would ask for, and gives idle nodes back."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.objects.meta import Json
from gpuctl.objects.pools import Pool
from gpuctl.scheduling.actions.grow import PATIENCE_S
from gpuctl.scheduling.cycle import Options
from gpuctl.scheduling.decisions import Grow, Migrate
from gpuctl.scheduling.new_nodes import Order
from gpuctl.scheduling.node_template import Supply
from gpuctl.simulator.timeline import Timeline

IDLE_S = 600
"""After so long with no pod a node goes, as by Cluster Autoscaler's default."""
_CONSOLIDATE_S = 60


class Scaling(Struct, frozen=True):
    """The settings that a replay follows."""

    pools: Sequence[Pool]
    node_start_s: int = 300
    disruptions_per_hour: int = 0
    """0 without `consolidate`."""
    autoscaler: "type[Autoscaler] | None" = None
    """Another than gpuctl's own, to compare with."""

    def options(self, plain: Options) -> Options:
        """A replay looks less often than `serve`, as its time passes so much faster."""
        return replace(
            plain,
            pools=self.pools,
            grow_settle_s=PATIENCE_S,
            moves_per_hour=self.disruptions_per_hour,
            move_settle_s=_CONSOLIDATE_S,
        )


class Autoscaler:
    """A node is billed from its purchase until it goes. A pod that is moved goes on running."""

    def __init__(self, timeline: Timeline, scaling: Scaling) -> None:
        self._timeline, self._state, self._scaling = timeline, timeline.state, scaling
        self._provisioner = timeline.cycle.provisioner
        self.coming = Counter[Order]()
        self._numbers = itertools.count(1)
        self._bought_s: dict[str, tuple[str, int]] = {}  # by node: its pool, and since when
        self._idle_s: dict[str, int] = {}
        self._node_s, self._bought = Counter[str](), Counter[str]()
        for supply in self._provisioner.supplies():
            if supply.problem:
                raise InputError(f"pool {supply.pool.name}: {supply.problem}")
            for node in filter(supply.pool.has, self._state.ledger.nodes()):
                self._bought_s.setdefault(node.name, (supply.pool.name, timeline.first_s))
                self._watch_idleness(node.name)
        self.peak_cards, self._peak = 0, len(self._bought_s)
        timeline.handlers |= {Grow: self._grow, Migrate: self._migrate}
        self._state.node_listeners.append(self._watch_idleness)

    def wanted(self) -> Counter[Order]:
        """The nodes that the waiting pods need, those that are coming included."""
        return self._provisioner.growth.nodes

    def figures(self) -> Json:
        node_s = self._node_s.copy()
        for pool, since_s in self._bought_s.values():
            node_s[pool] += self._timeline.now_s - since_s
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

    def _grow(self, _: Grow) -> None:
        for order in (self.wanted() - self.coming).elements():
            supply = next(s for s in self._provisioner.supplies() if s.pool.name == order[0])
            self._buy(supply, order)

    def _buy(self, supply: Supply, order: Order) -> None:
        timeline, name = self._timeline, f"{order[0]}-new-{next(self._numbers)}"
        self.coming[order] += 1
        self._bought[order[0]] += 1
        self._bought_s[name] = order[0], timeline.now_s
        self._peak = max(self._peak, len(self._bought_s))
        ready_s = timeline.now_s + self._scaling.node_start_s
        timeline.at(ready_s, partial(self._deliver, supply, order, name))

    def _deliver(self, supply: Supply, order: Order, name: str) -> None:
        self.coming[order] -= 1
        self._state.set_node(supply.node(name, order[1]))
        self._provisioner.grown_s = self._timeline.now_s
        cards = sum(len(node.cards) for node in self._state.ledger.nodes())
        self.peak_cards = max(self.peak_cards, cards)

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
            self._node_s[pool] += self._timeline.now_s - since_s
            self._state.remove_node(name)

    def _migrate(self, migration: Migrate) -> None:
        for move in migration.moves:
            self._timeline.move(move.after)
        self._timeline.cycle.consolidator.finished(migration, whole=True)
