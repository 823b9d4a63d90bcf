"""The kinds of pod that a policy has seen, and how many of each."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuctl.core.feasibility import level_on
from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.core.ledger.card_fit import Kind
from gpuctl.core.model.request import Ask, CardFilter, Shape, leading

_MOST_SHAPES = 1024
_MOST_PODS = 32_768


class History:
    """The shapes of recent pods. Rare ones are forgotten, and old pods count for less and less."""

    def __init__(self) -> None:
        self.counts: dict[Shape, float] = {}
        self.seen = 0

    def add(self, shape: Shape) -> None:
        if len(self.counts) >= _MOST_SHAPES and shape not in self.counts:
            kept = sorted(self.counts.items(), key=lambda pair: -pair[1])[: _MOST_SHAPES // 2]
            self.counts = dict(kept)
        self.counts[shape] = self.counts.get(shape, 0) + 1
        self.seen += 1
        if self.seen % _MOST_PODS == 0:
            self.counts = {each: count / 2 for each, count in self.counts.items()}


class Demand:
    """Shapes as arrays. A pod is represented by its largest container."""

    def __init__(self, counts: Mapping[Shape, float]) -> None:
        self._asks: Sequence[tuple[Ask | None, CardFilter]] = [
            (leading(shape.asks) if shape.asks else None, shape.cards) for shape in counts
        ]
        self._levels: dict[Kind, Ints] = {}
        self.share: Floats = np.fromiter(counts.values(), np.float64, len(counts))
        self.share /= self.share.sum() or 1
        self.cards: Ints = np.array([ask.count if ask else 0 for ask, _ in self._asks], np.int64)
        self.in_mib = np.array([bool(ask and ask.memory_mib) for ask, _ in self._asks], np.bool_)
        """Whether it asks for an amount of memory, and not for a part of any card."""
        self.share_in_mib = float(
            self.share[self.in_mib].sum() / (self.share[self.cards > 0].sum() or 1)
        )
        """Among the pods that need a GPU."""
        self.cpu_milli: Ints = np.array([shape.host.cpu_milli for shape in counts], np.int64)
        self.memory_bytes: Ints = np.array([shape.host.memory_bytes for shape in counts], np.int64)

    def levels(self, kind: Kind) -> Ints:
        """For each shape, `level_on` that kind. Slices have placement rules of their own."""
        if kind not in self._levels:
            usable = kind.mig is None
            found = [level_on(kind, a, cards) if a and usable else 0 for a, cards in self._asks]
            self._levels[kind] = np.array(found, np.int64)
        return self._levels[kind]
