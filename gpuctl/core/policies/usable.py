"""How much of a node's free GPU the usual pods could use, as tables to look it up in.

A pod can use a card if the node has its CPU and the card has its room. So the weighted sum over
all shapes depends only on the card's kind, its level, and the rank of the node's free CPU.
"""

from collections.abc import Sequence

import numpy as np

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import EMPTY_LEVEL, Floats, Ints, Table
from gpuctl.core.ledger.card_fit import Kind
from gpuctl.core.policies.demand import Demand

LEVELS = EMPTY_LEVEL + 1
MOST_EMPTIES = 16

_MOST_RANKS = 64


def cpu_steps(demand: Demand) -> Ints:
    """The amounts of CPU at which another shape starts to fit."""
    steps = np.array(sorted(set(demand.cpu_milli[demand.cards > 0].tolist())), np.int64)
    if len(steps) > _MOST_RANKS:
        steps = steps[np.linspace(0, len(steps) - 1, _MOST_RANKS).round().astype(np.int64)]
    return steps


def _classes(demand: Demand, steps: Ints, kind: Kind) -> tuple[Ints, Ints, Ints]:
    """Each shape's least CPU rank, its level if it takes single cards, else its whole cards."""
    levels = demand.levels(kind)
    whole = (demand.cards > 1) & (levels == EMPTY_LEVEL)
    ranks = np.minimum(steps.searchsorted(demand.cpu_milli) + 1, len(steps))
    return ranks, levels * ~whole, np.minimum(demand.cards, MOST_EMPTIES) * whole


def usable_tables(
    demand: Demand, weights: Floats, steps: Ints, kind: Kind
) -> tuple[Floats, Floats]:
    """How much free room the expected pods could use.

    By ``[rank, level]`` for one card, and by ``[rank, empty cards]`` for a node's groups.
    """
    ranks, *needs = _classes(demand, steps, kind)
    tables = []
    for need, size, unit in zip(needs, (LEVELS, MOST_EMPTIES + 1), (1, EMPTY_LEVEL), strict=True):
        cells = np.bincount(ranks * size + need, weights * (need > 0), (len(steps) + 1) * size)
        tables.append(cells.reshape(-1, size).cumsum(0).cumsum(1) * np.arange(size) * unit)
    return tables[0], tables[1]


def supply(demand: Demand, steps: Ints, table: Table, kinds: Sequence[Kind]) -> Floats:
    """For each shape, the free levels in the whole cluster that it could use."""
    ranks = steps.searchsorted(table.hosts[:, fields.FREE_CPU], "right")
    kind_of, levels = table.cards[:, fields.KIND], table.cards[:, fields.LEVEL]
    empties = table.hosts[:, fields.EMPTY_CARDS]
    height = len(steps) + 1

    def at_least(cells: Ints, amounts: Ints, size: int) -> Floats:
        counts = np.bincount(cells.ravel(), amounts.ravel(), len(kinds) * height * size)
        return counts.reshape(-1, height, size)[:, ::-1, ::-1].cumsum(1).cumsum(2)[:, ::-1, ::-1]

    # Only the levels that some shape asks for are told apart, which keeps the table small.
    classes = [_classes(demand, steps, kind) for kind in kinds]
    is_asked = np.bincount(np.concatenate([each[1] for each in classes]), minlength=LEVELS) > 0
    bands = is_asked.cumsum()
    size = int(bands[-1]) + 1
    by_level = at_least((kind_of * height + ranks[:, None]) * size + bands[levels], levels, size)
    cells = (kind_of[:, 0] * height + ranks) * (MOST_EMPTIES + 1) + np.minimum(
        empties, MOST_EMPTIES
    )
    by_empties = at_least(cells, empties * EMPTY_LEVEL, MOST_EMPTIES + 1)
    found = np.zeros(len(demand.share))
    for number, (rank, level, whole) in enumerate(classes):
        found += by_level[number, rank, bands[level]] * (level > 0)
        found += by_empties[number, rank, whole] * (whole > 0)
    return found
