"""Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023), as the baseline."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from gpuctl.core import table as fields
from gpuctl.core.ledger import Ledger
from gpuctl.core.policies.base import Offer, Policy
from gpuctl.core.policies.demand import Demand, History
from gpuctl.core.policies.usable import LEVELS, MOST_EMPTIES, cpu_steps, usable_tables
from gpuctl.core.request import HostNeeds, Request, Shape
from gpuctl.core.table import EMPTY_LEVEL, Floats, Ints, Table

_TYPICAL_SHARE = 0.95
# The paper's score is floor(100 sigmoid(gain in cards)). These gains, in levels, raise it by one.
_SCORE_STEPS = EMPTY_LEVEL * np.log(np.arange(1, 100) / np.arange(99, 0, -1)) - 1e-9


class Fgd(Policy):
    """The place where the GPU that typical pods cannot use grows least.

    The paper knows the whole workload in advance, and so does `simulate`. In `serve`, the typical
    pods are those seen so far.
    """

    name = "fgd"

    def __init__(self) -> None:
        self._history: History | None = History()
        self._demand = Demand({})

    def foresee(self, requests: Sequence[Request]) -> None:
        self._history = None
        self._learn(Counter(request.shape for request in requests))

    def observe(self, ledger: Ledger, request: Request) -> None:
        if (history := self._history) is not None:
            history.add(request.shape)
            if history.seen.bit_count() == 1 or history.seen % 4096 == 0:
                self._learn(history.counts)

    def _learn(self, counts: Mapping[Shape, float]) -> None:
        merged: dict[Shape, float] = {}
        for shape, count in counts.items():  # the paper does not look at host memory
            plain = replace(shape, host=HostNeeds(shape.host.cpu_milli))
            merged[plain] = merged.get(plain, 0) + count
        typical, wanted = {}, _TYPICAL_SHARE * sum(merged.values())
        for shape, count in sorted(merged.items(), key=lambda pair: -pair[1]):
            if wanted > 0:
                typical[shape], wanted = count, wanted - count
        self._demand = Demand(typical)
        self.epoch += 1

    def _tables(self, table: Table) -> tuple[Ints, Floats, Floats, Floats]:
        """The CPU steps, fragments by card, usable groups by node, and the order of ties."""
        demand, steps = self._demand, cpu_steps(self._demand)
        pairs = [usable_tables(demand, demand.share, steps, kind) for kind in table.kinds.values]
        cards, groups = (np.stack(part) for part in zip(*pairs, strict=True))
        ties = np.arange(len(table.stamps)) * 0.6180339887 % 1 / 2
        return steps, (np.arange(LEVELS) - cards).ravel(), groups.ravel(), ties

    def prices(self, offer: Offer) -> tuple[Floats, Floats]:
        rows, table, ask = offer.rows, offer.rows.table, offer.ask
        steps, fragments, groups, ties = table.current(
            self, self.epoch, lambda: self._tables(table)
        )
        kinds, levels = rows.by_card[fields.KIND], rows.by_card[fields.LEVEL]
        cpu_milli, empties = rows.hosts[:, fields.FREE_CPU], rows.hosts[:, fields.EMPTY_CARDS]
        blocks = kinds * (len(steps) + 1)
        before = blocks + steps.searchsorted(cpu_milli, "right")
        after = blocks + steps.searchsorted(cpu_milli - offer.shape.host.cpu_milli, "right")

        def in_groups(cells: Ints, empty_cards: Ints) -> Floats:
            found: Floats = groups.take(cells[0] * (MOST_EMPTIES + 1) + empty_cards, mode="clip")
            return found

        if len(kinds) > MOST_EMPTIES:
            empties = np.minimum(empties, MOST_EMPTIES)
        cells = after * LEVELS + levels
        untouched = fragments.take(cells)
        gain = (fragments.take(before * LEVELS + levels) - untouched).sum(axis=0)
        gain -= in_groups(before, empties)
        if ask is None:
            scores = _SCORE_STEPS.searchsorted(gain + in_groups(after, empties))
            return untouched.T, ties[rows.index] - scores
        if ask.exclusive:  # all empty cards are alike, and an empty card ends with no fragment
            gain += ask.count * np.where(levels == EMPTY_LEVEL, untouched, 0).max(axis=0)
            scores = _SCORE_STEPS.searchsorted(gain + in_groups(after, empties - ask.count))
            return np.zeros(levels.T.shape), ties[rows.index] - scores
        gain = gain + untouched - fragments.take(cells - offer.wanted_levels, mode="clip")
        gain += in_groups(after, empties - (levels == EMPTY_LEVEL))
        return -_SCORE_STEPS.searchsorted(gain).T / ask.count, ties[rows.index]
