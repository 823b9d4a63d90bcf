"""The nodes that rules outside the ledger close to one pod: anti-affinity, ports, volumes."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from gpuctl.core.model.refusal import Code


class Exclusions:
    """For each code, the rows of ``ledger.table()`` that it bars.

    Each array has `Table.capacity` entries, and holds until the ledger next changes.
    ``subject(code, row)`` names what bars one row. It is called only for a row that is reported.
    """

    __slots__ = ("barred", "by_code", "subject")

    def __init__(
        self,
        by_code: Mapping[Code, NDArray[np.bool_]],
        subject: Callable[[Code, int], str] = lambda code, row: "",
    ) -> None:
        self.by_code, self.subject = by_code, subject
        self.barred: NDArray[np.bool_] | None = None
        """The rows that any code bars. None if there are no codes."""
        for rows in by_code.values():
            self.barred = rows if self.barred is None else self.barred | rows

    def bars(self, row: int) -> bool:
        return self.barred is not None and bool(self.barred[row])
