"""A grid as CSV."""

import csv
import io

from gpuctl.report.grids import Cell, Grid
from gpuctl.text import printable


def render(grid: Grid) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(
        name.lower().replace(" %", "_percent").replace(" ", "_") for name in grid.header
    )
    writer.writerows(map(_inert, row) for row in grid.rows)
    return out.getvalue().removesuffix("\n")


def _inert(value: Cell) -> Cell:
    """A cell that a spreadsheet shows as it is, even if it begins like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
