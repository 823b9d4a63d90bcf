"""How much GPU a node is left with when its CPU, or its memory, runs out first."""

from collections.abc import Generator

import numpy as np

from gpuctl.core.table import Floats

GPU_STEPS, HOST_STEPS = 32, 64


def expected_leftover(
    gpu: Floats, host: Floats, weights: Floats, stop_chance: float
) -> Generator[None, None, Floats]:
    """By ``[free GPU, free host]``, the GPU left after random pods have filled a node.

    Each pod takes `gpu` and `host`, in steps of the grid. Between two pods, the filling ends with
    `stop_chance`, which keeps a rare pod that fits from standing for a certain one.
    """
    height, width = GPU_STEPS + 1, HOST_STEPS + 1
    gpu, host = np.minimum(gpu, height), np.minimum(host, width)
    chances = np.zeros((height + 2, width + 2))
    for down, of_row in _neighbours(gpu):
        for across, of_column in _neighbours(host):
            np.add.at(chances, (down.astype(int), across.astype(int)), weights * of_row * of_column)
    chances = chances[:height, :width] / (weights.sum() or 1)
    chances[0, 0] = 0
    fitting = stop_chance + chances.cumsum(0).cumsum(1)
    taken = np.subtract.outer(np.arange(width), np.arange(width))
    rows = [0, *(np.flatnonzero(chances[1:].sum(axis=1)) + 1).tolist()]
    moves = {row: np.where(taken >= 0, chances[row][taken], 0) for row in rows}
    left = np.zeros((height, width))
    for free in range(1, height):
        known = np.full(width, stop_chance * free)
        for row in rows[1:]:
            if row <= free:
                known += moves[row] @ left[free - row]
        # Pods that take no GPU stay in the same row, so it is a system of equations.
        left[free] = np.linalg.solve(np.diag(fitting[free]) - moves[0], known)
        if free % 8 == 0:
            yield
    return left


def _neighbours(amounts: Floats) -> tuple[tuple[Floats, Floats], ...]:
    """An amount between two grid lines counts partly on each."""
    below = np.floor(amounts)
    return (below, 1 - (amounts - below)), (below + 1, amounts - below)


def bilinear_cells(grid: Floats) -> Floats:
    """Four coefficients for each cell, by ``[coefficient, row * HOST_STEPS + column]``."""
    corner, right, below, both = grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1], grid[1:, 1:]
    parts = (corner, below - corner, right - corner, both - below - right + corner)
    return np.stack([part.ravel() for part in parts])
