"""The default policy: the place that leaves the least GPU stranded, if pods come as they have."""

import functools
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import EMPTY_LEVEL, Floats, Ints, Table
from gpuctl.core.ledger.card_fit import Kind
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.request import HostNeeds, Request
from gpuctl.core.policies.base import Offer, Policy
from gpuctl.core.policies.binpack import Binpack
from gpuctl.core.policies.demand import History
from gpuctl.core.policies.lookahead import forecast
from gpuctl.core.policies.lookahead.forecast import Forecast, Weights
from gpuctl.core.policies.usable import LEVELS, MOST_EMPTIES, usable_tables

_CARDS_PER_REFRESH = 12  # a refresh prices every node again, so a large cluster has fewer
_SIZES_EVERY = 4  # refreshes
# NumPy takes longer to convert a plain number than to apply it to a few nodes.
_NOTHING, _LEVELS, _EMPTY, _UNFIT, _TIE = map(np.array, (0, LEVELS, EMPTY_LEVEL, np.inf, 1e-6))


class _Tables(NamedTuple):
    """The costs of a node's states.

    For one kind of card, or for all with that axis added. Then all but `empties` are flat.
    """

    cards: Floats
    """The cost of a card, by ``[CPU rank, kind, level]``."""
    worth: Floats
    """By ``[kind, level]``."""
    empties: Floats
    """The worth of a node's empty cards, by ``[CPU rank, kind, how many]``."""
    room: Floats
    """The cost of leaving room on the chosen card, by ``[kind, level]``."""


class Lookahead(Policy):
    """Each state of a node has a cost, and a pod goes where it raises the cost least.

    Learning takes tens of milliseconds, so it advances a step with each decision.
    """

    name = "lookahead"
    anonymous = True
    weights: ClassVar[Weights] = Weights()

    def __init__(self) -> None:
        self._history, self._ledger = History(), Ledger()
        self._forecast: Forecast | None = None
        self._by_kind: dict[Kind, _Tables] = {}
        self._learning: Iterator[None] | None = None
        self._refreshed_at = self._sized_at = self._due_at = 0

    def observe(self, ledger: Ledger, request: Request) -> None:
        self._ledger = ledger
        self._history.add(request.shape)

    def prepare(self) -> None:
        seen = self._history.seen
        if self._learning is None and seen <= self._due_at:
            return
        # At first, and after a restart's flood of pods, what is known is too stale to go on with.
        at_once = seen <= 256 or seen > 4 * self._refreshed_at
        if self._learning is None:
            self._learning = self._learn(seen)
        for _ in self._learning:
            if not at_once:
                return
        self._learning = None

    def _learn(self, seen: int) -> Iterator[None]:
        table, counts = self._ledger.table(), dict(self._history.counts)
        period = max(int(np.count_nonzero(table.cards[:, fields.KIND])) // _CARDS_PER_REFRESH, 8)
        self._refreshed_at, self._due_at = seen, seen + min(seen, period) - 1
        sizes = self._forecast.sizes if self._forecast else None
        if sizes is None or seen >= self._sized_at + min(
            self._sized_at, max(_SIZES_EVERY * period, 512)
        ):
            self._sized_at = seen
            sizes = yield from forecast.learn_sizes(counts, table, self.weights)
        learnt = yield from forecast.learn_scarcity(counts, table, sizes, self.weights)
        by_kind = {}
        for kind in list(table.kinds.values):
            yield
            by_kind[kind] = self._price_kind(learnt, kind)
        self._forecast, self._by_kind = learnt, by_kind
        self.epoch += 1

    def _price_kind(self, learnt: Forecast, kind: Kind) -> _Tables:
        levels = np.arange(LEVELS, dtype=np.float64)
        worth = levels if kind.mig else learnt.sizes.worth.get(kind.memory_mib, levels)
        cards, groups = usable_tables(learnt.demand, learnt.weights, learnt.cpu_steps, kind)
        # To pods that ask by memory, a level of a large card is more than one of a small card.
        size = (
            kind.memory_mib / learnt.sizes.mean_card_mib
            if kind.memory_mib and learnt.sizes.mean_card_mib
            else 1
        )
        weights, in_mib = self.weights, learnt.demand.share_in_mib
        scale = 1 + in_mib * (size - 1)
        tightness = (1 - in_mib) * weights.tightness + in_mib * weights.tightness_in_mib
        costs = scale * (weights.waste * (levels - worth) - cards)
        return _Tables(costs, worth, groups, scale * tightness * levels)

    def _tables(self, learnt: Forecast, table: Table) -> _Tables:
        """The tables for the kinds of card in a ledger, which each fork numbers in its own way."""
        parts = [self._by_kind.get(k) or self._price_kind(learnt, k) for k in table.kinds.values]
        cards, worth, groups, room = (np.stack(part, axis=-2) for part in zip(*parts, strict=True))
        empties = groups[..., np.minimum(np.arange(table.width + 1), MOST_EMPTIES)]
        return _Tables(cards.ravel(), worth.ravel(), empties, room.ravel())

    def prices(self, offer: Offer) -> tuple[Floats, Floats]:
        learnt, rows, ask, host = self._forecast, offer.rows, offer.ask, offer.shape.host
        if learnt is None:
            return Binpack().prices(offer)
        table = rows.table
        tables = table.current(self, self.epoch, lambda: self._tables(learnt, table))

        # The first axis of these is before and after; `free` has CPU and memory in front of that.
        kinds, levels = rows.kinds, rows.levels
        free = np.maximum(
            rows.host[fields.FREE_CPU : fields.FREE_BYTES + 1, None] - _needs(host), _NOTHING
        )
        ranks = learnt.cpu_steps.searchsorted(free[0], "right")
        grades = kinds * _LEVELS + levels
        cells = grades + (ranks * len(tables.worth))[:, None]
        standing = tables.cards.take(cells)
        costs = np.add.reduce(standing, 1)
        worths = tables.worth.take(grades)
        gpu, empties = np.empty(ranks.shape), np.empty(ranks.shape, np.int64)
        gpu[:], empties[:] = np.add.reduce(worths), rows.host[fields.EMPTY_CARDS]

        card_costs = standing[1]
        if ask is not None:
            taken = np.minimum(offer.wanted_levels, levels)
            left = grades - taken
            card_costs = tables.cards.take(cells[1] - taken) - card_costs
            card_costs += tables.room.take(left)
            # The node's own terms are worked out for the best card, as if the others were like it.
            best = np.where(offer.usable.T, card_costs, _UNFIT).argmin(axis=0)
            best = best * len(best) + np.arange(len(best))
            change = tables.worth.take(left.take(best)) - worths.take(best)
            gpu[1] += change if ask.count == 1 else ask.count * change
            opened = levels.take(best) == _EMPTY
            empties[1] -= opened if ask.count == 1 else np.minimum(ask.count * opened, empties[1])

        costs -= tables.empties[ranks, kinds[0], empties]
        costs += forecast.host_costs(learnt, gpu, free)
        return card_costs.T, costs[1] - costs[0] + _TIE * gpu[0]  # ties go to the fuller node


@functools.lru_cache(maxsize=1024)
def _needs(host: HostNeeds) -> Ints:
    return np.array([[[0], [host.cpu_milli]], [[0], [host.memory_bytes]]])
