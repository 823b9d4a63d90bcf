"""Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023), as the baseline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import EMPTY_LEVEL, Floats, Ints, Table
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.request import HostNeeds, Request, Shape
from gpuctl.core.policies.base import Offer, Policy
from gpuctl.core.policies.demand import Demand, History
from gpuctl.core.policies.usable import LEVELS, MOST_EMPTIES, cpu_steps, usable_tables

_TYPICAL_SHARE = 0.95
# The paper's score is floor(100 sigmoid(gain in cards)). These gains, in levels, raise it by one.
_SCORE_STEPS = EMPTY_LEVEL * np.log(np.arange(1, 100) / np.arange(99, 0, -1)) - 1e-9


class _Tables(NamedTuple):
    cpu_steps: Ints
    fragments: Floats
    """Of a card, by ``[CPU rank, kind, level]``."""
    groups: Floats
    """What pods of several cards can use of a node, by ``[CPU rank, kind, empty cards]``."""
    ties: Floats
    """By row: a fixed order that looks random, in steps too small to outweigh a score."""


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

    def _tables(self, table: Table) -> _Tables:
        demand, steps = self._demand, cpu_steps(self._demand)
        pairs = [usable_tables(demand, demand.share, steps, kind) for kind in table.kinds.values]
        cards, groups = (np.stack(part, axis=1) for part in zip(*pairs, strict=True))
        counts = np.minimum(np.arange(table.width + 1), MOST_EMPTIES)
        ties = np.arange(len(table.stamps)) * 0.6180339887 % 1 / 2
        return _Tables(steps, np.arange(LEVELS) - cards, groups[..., counts], ties)

    def prices(self, offer: Offer) -> tuple[Floats, Floats]:
        rows, table, ask = offer.rows, offer.rows.table, offer.ask
        steps, fragments, groups, ties = table.current(
            self, self.epoch, lambda: self._tables(table)
        )
        kinds, levels, first = rows.kinds, rows.levels, rows.kinds[0]
        cpu_milli, empties = rows.host[fields.FREE_CPU], rows.host[fields.EMPTY_CARDS]
        before = steps.searchsorted(cpu_milli, "right")
        after = steps.searchsorted(cpu_milli - offer.shape.host.cpu_milli, "right")
        untouched = fragments[after, kinds, levels]
        gain = np.add.reduce(fragments[before, kinds, levels] - untouched)
        gain -= groups[before, first, empties]
        if ask is None:
            scores = _SCORE_STEPS.searchsorted(gain + groups[after, first, empties])
            return untouched.T, ties[rows.index] - scores
        if ask.exclusive:  # all empty cards are alike, and an empty card ends with no fragment
            gain += ask.count * np.where(levels == EMPTY_LEVEL, untouched, 0).max(axis=0)
            scores = _SCORE_STEPS.searchsorted(
                gain + groups[after, first, np.maximum(empties - ask.count, 0)]
            )
            return np.zeros(levels.shape).T, ties[rows.index] - scores
        left = np.maximum(levels - offer.wanted_levels, 0)
        gain = gain + untouched - fragments[after, kinds, left]
        gain += groups[after, first, empties - (levels == EMPTY_LEVEL)]
        return _SCORE_STEPS.searchsorted(gain).T / -ask.count, ties[rows.index]
