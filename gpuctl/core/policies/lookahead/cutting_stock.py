"""What the room left on a card is worth, given the sizes of shares that arrive.

Cutting cards into shares is the cutting-stock problem. Its linear relaxation is solved by column
generation, and its dual prices say how much of a card each size really takes: a share of 81%
takes a whole one if nothing of 19% comes.
"""

from collections.abc import Generator

import numpy as np

from gpuctl.core.ledger.arrays import EMPTY_LEVEL, Floats, Ints

_MOST_SIZES = 40
_MOST_PIVOTS = 150
_TOLERANCE = 1e-9


def worth_by_level(demand_by_level: Floats) -> Generator[None, None, tuple[Floats, Floats]]:
    """The worth of each amount of room, and the price of each size; both in levels.

    It yields after each short step, so that the work can be spread over many decisions.
    """
    levels = np.arange(EMPTY_LEVEL + 1.0)
    sizes = demand_by_level[1:EMPTY_LEVEL].nonzero()[0] + 1
    sizes = np.sort(sizes[np.argsort(-demand_by_level[sizes], kind="stable")[:_MOST_SIZES]])
    if not len(sizes):
        return levels, levels
    inverse = np.diag(1 / (EMPTY_LEVEL // sizes))  # of the basis: one size to a card
    uses = inverse @ demand_by_level[sizes]
    for _ in range(_MOST_PIVOTS):
        duals = inverse.sum(axis=0)
        best, last = _knapsack(sizes, duals)
        if best[-1] < 1 + _TOLERANCE:
            break
        pattern, room = np.zeros(len(sizes)), EMPTY_LEVEL
        while last[room] >= 0:
            pattern[last[room]] += 1
            room -= sizes[last[room]]
        change = inverse @ pattern
        ratios = np.where(change > _TOLERANCE, uses / np.maximum(change, _TOLERANCE), np.inf)
        leaving = ratios.argmin()
        row = inverse[leaving] / change[leaving]
        inverse -= np.outer(change, row)
        uses -= change * ratios[leaving]
        inverse[leaving], uses[leaving] = row, ratios[leaving]
        yield
    scale = EMPTY_LEVEL / max(best[-1], _TOLERANCE)
    prices = levels.copy()
    prices[sizes] = duals.clip(0) * scale
    return best * scale, prices


def _knapsack(sizes: Ints, values: Floats) -> tuple[Floats, Ints]:
    """For each amount of room, the most value that fits, and one size that is part of it."""
    # Room below zero is worth minus infinity, so that each step is one shift of a whole row.
    padded = np.full(2 * EMPTY_LEVEL + 1, -np.inf)
    (best := padded[EMPTY_LEVEL:]).fill(0)
    steps, numbers = [best.copy()], [-1]
    for number, (size, value) in enumerate(zip(sizes.tolist(), values.tolist(), strict=True)):
        if value <= best.item(size):  # smaller sizes already do as well in its place
            continue
        while size <= EMPTY_LEVEL:
            np.maximum(best, padded[EMPTY_LEVEL - size : -size] + value, out=best)
            steps.append(best.copy())
            numbers.append(number)
            size, value = 2 * size, 2 * value
    history = np.array(steps)
    gains = np.ones(history.shape, bool)
    gains[1:] = history[1:] > history[:-1] + 1e-12
    return best, np.array(numbers[::-1]).take(gains[::-1].argmax(axis=0))
