"""Nodes that the arrays cannot tell apart, such as a pool's idle ones. One price serves all."""

import numpy as np

from gpuctl.core.ledger.arrays import Ints, Table

_CHANGED_ONE_IN = 8  # with more rows changed, comparing them all again pays


class Twins:
    """Which of a table's rows are alike, so that one can stand for all.

    A row that has changed since they were compared stands alone.
    """

    def __init__(self) -> None:
        self._numbers: Ints = np.zeros(0, np.int64)  # by row, equal for twins
        self._version = 0

    def among(self, table: Table, index: Ints) -> Ints:
        """For each of these rows, the one of them that stands for it."""
        changed = table.stamps > self._version
        is_stale = _CHANGED_ONE_IN * np.count_nonzero(changed) > table.capacity
        if is_stale or len(self._numbers) != table.capacity:
            self._compare(table)
            changed[:] = False
        numbers = np.where(changed[index], table.capacity + index, self._numbers[index])
        chosen = np.empty(2 * table.capacity, np.int64)
        chosen[numbers] = index
        return chosen[numbers]

    def _compare(self, table: Table) -> None:
        rows = np.ascontiguousarray(table.columns.T)
        contents, firsts = rows.view(f"V{rows[0].nbytes}").ravel().tolist(), dict[bytes, int]()
        self._numbers = np.array([firsts.setdefault(c, row) for row, c in enumerate(contents)])
        self._version = table.version
