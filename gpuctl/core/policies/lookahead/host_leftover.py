"""How much GPU a node is left with when its CPU, or its memory, runs out first."""

from collections.abc import Generator

import numpy as np

from gpuctl.core.ledger.arrays import Floats

GPU_STEPS, HOST_STEPS = 32, 64

_TOLERANCE = 1e-6


def expected_leftover(
    gpu: Floats, host: Floats, weights: Floats, stop_chance: float
) -> Generator[None, None, Floats]:
    """By ``[free GPU, free host]``, the GPU left after arriving pods have filled a node.

    Each pod takes `gpu` and `host`, in steps of the grid. The policy steers pods to the nodes that
    they suit, so a node gets only those that leave it no worse off than the average pod would.
    Between two pods, the filling ends with `stop_chance`, which keeps a rare pod that fits from
    standing for a certain one.
    """
    height, width = GPU_STEPS + 1, HOST_STEPS + 1
    gpu, host = np.minimum(gpu, height), np.minimum(host, width)
    chances = np.zeros((height + 2, width + 2))
    for down, of_row in _neighbours(gpu):
        for across, of_column in _neighbours(host):
            np.add.at(chances, (down.astype(int), across.astype(int)), weights * of_row * of_column)
    chances = chances[:height, :width] / (weights.sum() or 1)
    chances[0, 0] = 0

    # Moves within a row, by [from, to]; and moves to a lower one, by [move, from], nearest first.
    columns = np.arange(width)
    taken = np.subtract.outer(columns, columns)
    level = np.where(taken >= 0, chances[0][taken], 0)
    downs, acrosses = chances[1:].nonzero()
    downs += 1
    ends = columns - acrosses[:, None]
    lower = np.where(ends >= 0, chances[downs, acrosses][:, None], 0)
    offsets = np.maximum(ends, 0) - downs[:, None] * width

    left, stay = np.zeros((height, width)), level if level.any() else None
    for free in range(1, height):
        count = downs.searchsorted(free, "right")
        after, moves = left.take(offsets[:count] + free * width), lower[:count]
        average = _row(free, stop_chance, stay, moves, after)
        bar = average + _TOLERANCE
        suited = None if stay is None else stay * (average <= bar[:, None])
        left[free] = _row(free, stop_chance, suited, moves * (after <= bar), after)
        if free % 4 == 0:
            yield
    return left


def _row(
    free: int, stop_chance: float, level: Floats | None, lower: Floats, after: Floats
) -> Floats:
    """One row of the grid.

    Pods that take no GPU stay in the same row, so with any such it is a system of equations.
    """
    known = stop_chance * free + (lower * after).sum(axis=0)
    if level is None:
        return np.asarray(known / (stop_chance + lower.sum(axis=0)))
    leaving = stop_chance + level.sum(axis=1) + lower.sum(axis=0)
    return np.linalg.solve(np.diag(leaving) - level, known)


def _neighbours(amounts: Floats) -> tuple[tuple[Floats, Floats], ...]:
    """Split amounts between the grid lines on either side of each."""
    below = np.floor(amounts)
    return (below, 1 - (amounts - below)), (below + 1, amounts - below)


def bilinear_cells(grid: Floats) -> Floats:
    """Four coefficients for each cell, by ``[coefficient, row * HOST_STEPS + column]``.

    The first two give the value along its upper edge, and the others how those change downwards.
    """
    corner, right, below, both = grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1], grid[1:, 1:]
    parts = (corner, right - corner, below - corner, both - below - right + corner)
    return np.stack([part.ravel() for part in parts])
