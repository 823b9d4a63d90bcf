"""The most that one card can be worth, for every amount of room on it."""

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints


def grid(weights: Ints, capacity: int, most_cells: int) -> float:
    """The unit in which weights are exact, or else the one that gives the card so many cells."""
    unit = int(np.gcd.reduce(weights)) if weights.any() else 1
    return unit if capacity // unit <= most_cells else capacity / most_cells


def cells(amounts: Ints, unit: float) -> Ints:
    """Rounded down, so that whatever fits a card also fits its grid."""
    return (amounts / unit + 1e-9).astype(np.int64)


def best_values(values: Floats, weights: Ints, capacity: int) -> Floats:
    """``[set of values, room]``, from values ``[set, item]``. An item may be used many times."""
    table = np.zeros((len(values), capacity + 1))
    for item in np.argsort(weights, kind="stable").tolist():
        weight, value = int(weights[item]), values[:, item, None]
        if weight > capacity or (value[:, 0] <= table[:, weight]).all():
            continue
        while weight <= capacity:
            np.maximum(table[:, weight:], table[:, :-weight] + value, out=table[:, weight:])
            weight, value = 2 * weight, 2 * value
    return table


def best_pattern(table: Floats, values: Floats, weights: Ints, first: int) -> Ints:
    """How many of each item are on the best card that has `first`. `table` is one of the above."""
    counts, room = np.zeros(len(weights), np.int64), len(table) - 1
    item = first
    while True:
        counts[item] += 1
        room -= weights[item]
        worth = np.where(weights <= room, values + table[np.maximum(room - weights, 0)], -1)
        if worth[item := int(worth.argmax())] <= 0:
            return counts
