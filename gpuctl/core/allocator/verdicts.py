"""What finished searches have shown, so that no node is searched twice for one shape of pod."""

import numpy as np

from gpuctl.core.allocator.assignment import needs_search
from gpuctl.core.ledger.arrays import Bools, Ints, Table
from gpuctl.core.model.request import Shape


def is_searched(shape: Shape) -> bool:
    """Whether the arrays may leave it open on some node if the pod fits."""
    return needs_search(shape.asks) or any(needs_search(asks) for _, asks in shape.foreign)


class Verdicts:
    """The rows on whose cards a shape's containers were shown not to fit together."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._unfit_at: Ints = np.full(table.capacity, -1)

    @staticmethod
    def of(table: Table, shape: Shape) -> "Verdicts":
        key = (Verdicts, shape.asks, shape.foreign, shape.cards)
        return table.derived(key, lambda: Verdicts(table))

    def record_unfit(self, row: int) -> None:
        self._unfit_at[row] = self._table.version

    def unfit(self) -> Bools:
        return self._unfit_at >= self._table.gain_stamps
