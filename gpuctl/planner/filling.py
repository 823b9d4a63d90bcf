"""Finding valuable ways to fill one node, many at once.

Each filling starts with another class of pod, and takes one card after another. It always adds the
pod with the best outlook: its worth, and a ceiling on what the remaining room can still earn. The
ceiling is the best card pattern once CPU and memory are charged for, at the least of a few rates.
"""

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.core.model.budget import WorkBudget
from gpuctl.planner import knapsack
from gpuctl.planner.model import NodeClass

Pattern = tuple[tuple[int, int], ...]
"""Each pod's class, and the first of its cards among `NodeClass.cards`; -1 for none."""
Filled = tuple[int, Pattern]
"""One node: its class, and its pods."""

_CELLS, _MOST_CLASSES, _MOST_RATED, _CELLS_A_STEP = 1500, 160, 3, 700


class Filler:
    """For one class of nodes. It keeps its rates from one call to the next."""

    def __init__(self, host: NodeClass, rivals: Ints, demand: Ints, budget: WorkBudget) -> None:
        self._host, self._rivals, self.budget = host, rivals, budget
        self._random = np.random.default_rng(0)
        fits = host.most > 0
        self._needs = host.needs / np.maximum(host.room, 1)
        fitting = np.where(fits, demand, 0)
        loads = (fitting * host.spans) @ host.takes / np.maximum(host.full, 1)
        self._dimension = int(loads.argmax())
        takes, full = host.takes[:, self._dimension], max(int(host.full[self._dimension]), 1)
        self._unit = knapsack.grid(takes[fits], full, _CELLS)
        self._capacity = int(full / self._unit + 1e-9)
        by_slots = host.takes[:, 2] * self._capacity // host.full[2]
        self._weights = np.maximum(np.maximum(knapsack.cells(takes, self._unit), by_slots), 1)
        on_cards = host.spans * self._weights / self._capacity / max(len(host.cards), 1)
        self._size = np.maximum(np.maximum(on_cards, self._needs.max(axis=1)), 1e-9)
        hunger = (self._needs / self._size[:, None])[fits].max(axis=0, initial=0)
        pressure = fitting @ self._needs
        self._rated = [r for r in np.argsort(-pressure, kind="stable") if hunger[r] > 0.999][
            :_MOST_RATED
        ]
        self._rates, self._stride = np.zeros(len(host.room)), 0.25

    def fill(self, worth: Floats, left: Ints, number: int) -> list[Pattern]:
        """Up to `number` patterns, with at most `left` pods of each class."""
        host, limits = self._host, np.minimum(left, self._host.most)
        classes = ((limits > 0) & (worth > 1e-9)).nonzero()[0]
        if not len(classes):
            return []
        scale = (worth / self._size)[classes].max()
        worth = worth / scale
        rates, tables = self._ceilings(worth, limits, classes)
        weights = np.minimum(self._weights[classes], self._capacity)
        alone = tables[0, -1] - tables[0, self._capacity - weights]
        losses = self._needs[classes] @ rates[0] + host.spans[classes] * alone - worth[classes]
        order = np.argsort(losses + self._random.random(len(classes)) * 0.01, kind="stable")
        classes = classes[order[:_MOST_CLASSES]]
        return self._roll_out(worth[classes], limits[classes], classes, rates, tables, number)

    def _ceilings(self, worth: Floats, limits: Ints, classes: Ints) -> tuple[Floats, Floats]:
        """Rates for the host's resources, the best first, and each one's table of card values."""
        host, basis = self._host, np.eye(len(self._rates))[self._rated]
        rooms = knapsack.cells(host.cards[:, self._dimension], self._unit)
        for _ in range(3 if self._rated else 0):
            moves = np.vstack([0 * basis[:1], basis, -basis, basis - np.roll(basis, 1, axis=0)])
            rates, tables = self._tables(self._rates + self._stride * moves, worth, limits, classes)
            best = int((rates.sum(axis=1) + tables[:, rooms].sum(axis=1)).argmin())
            self._rates = rates[best]
            self._stride = min(self._stride * 1.5, 0.3) if best else max(self._stride / 2, 0.004)
        around = np.vstack([0 * self._rates, 0.08 * basis, -0.08 * basis, 0.6 * basis])
        return self._tables(self._rates + around, worth, limits, classes)

    def _tables(
        self, rates: Floats, worth: Floats, limits: Ints, classes: Ints
    ) -> tuple[Floats, Floats]:
        rates, spans = np.maximum(rates, 0), self._host.spans
        on_cards, beside = classes[spans[classes] > 0], classes[spans[classes] == 0]
        if len(beside):  # a rate must cover what a pod with no card would pay for the resource
            needs, size = self._needs[beside], self._size[beside]
            gains = (worth[beside] - rates @ needs.T) / size * np.minimum(limits[beside] * size, 1)
            scarcest = needs.argmax(axis=1)[gains.argmax(axis=1)]
            rates[np.arange(len(rates)), scarcest] += np.maximum(gains.max(axis=1), 0)
        weights, size_of = np.unique(self._weights[on_cards], return_inverse=True)
        values = np.zeros((len(weights), len(rates)))
        net = worth[on_cards, None] - self._needs[on_cards] @ rates.T
        np.maximum.at(values, size_of, net / spans[on_cards, None])
        self.budget.spend(10 + len(weights) * (2 + len(rates) * self._capacity // 4000))
        return rates, knapsack.best_values(values.T, weights, self._capacity)

    def _roll_out(
        self, worth: Floats, limits: Ints, classes: Ints, rates: Floats, tables: Floats, number: int
    ) -> list[Pattern]:
        """Arrays are indexed by rate, filling, and class or card, in that order."""
        host, count = self._host, len(self._host.cards)
        needs, takes, spans = self._needs[classes], host.takes[classes], host.spans[classes]
        weights, rivals = self._weights[classes], self._rivals[classes]
        net = worth - rates @ needs.T
        on_others = tables[:, np.maximum(self._capacity - weights, 0)] - tables[:, -1:]
        net = (net + np.maximum(spans - 1, 0) * on_others).astype(np.float32)
        tables, weights = tables.astype(np.float32), np.where(spans > 0, weights, 0)
        scarce = np.flatnonzero(needs.any(axis=0))
        number = min(number, 4 * len(classes))
        cards = np.tile(np.vstack([host.cards, np.zeros(3, np.int64)]), (number, 1, 1))
        free, left = np.ones((number, len(host.room))) + 1e-12, np.tile(limits, (number, 1))
        at, alive, places = np.zeros(number, np.int64), np.arange(number), np.arange(count + 1)
        # Large pods are the hardest to fit late, so they win a tie.
        taste = self._random.random((number, len(classes))) * 1e-3 + self._size[classes] * 4e-3
        seeds = np.arange(number) % len(classes)
        patterns: list[list[tuple[int, int]]] = [[] for _ in range(number)]
        while len(alive):
            here, now = at[alive], cards[alive, at[alive]]
            fits = (left[alive] > 0) & (spans <= (count - here)[:, None])
            for dimension in range(3):
                fits &= takes[:, dimension] <= now[:, dimension, None]
            for resource in scarce:
                fits &= needs[:, resource] <= free[alive, resource, None]
            seeded = (seeds[alive] >= 0) & fits[np.arange(len(alive)), seeds[alive]]
            fits &= (spans > 0) == (here < count)[:, None]
            rooms = knapsack.cells(np.maximum(cards[alive, :, self._dimension], 0), self._unit)
            later = np.where(places > here[:, None], tables[:, rooms], 0).sum(axis=2)
            later += (rates @ free[alive].T).astype(np.float32)
            after = np.maximum(rooms[np.arange(len(alive)), here][:, None] - weights, 0)
            outlook = (tables[:, after] + net[:, None] + later[:, :, None]).min(axis=0)
            outlook = np.where(fits, outlook + taste[alive], -np.inf)
            chosen = np.where(seeded, seeds[alive], outlook.argmax(axis=1))
            closing = np.where(here < count, later.min(axis=0) - 0.01, -np.inf)
            adds = seeded | (outlook.max(axis=1) > closing)
            self.budget.spend(15 + len(rates) * outlook.size // _CELLS_A_STEP)

            rows, chosen, start = alive[adds], chosen[adds], here[adds, None]
            taken = (places >= start) & (places < start + spans[chosen, None])
            cards[rows] -= np.where(taken[:, :, None], takes[chosen, None], 0)
            free[rows] -= needs[chosen]
            left[rows, chosen] -= 1
            if rivals.any():
                others = (rivals == rivals[chosen, None]) & (rivals > 0)
                others[np.arange(len(rows)), chosen] = False
                left[rows] -= others
            seeds[alive[seeded]] = -1
            firsts = np.where(spans[chosen] > 0, start[:, 0], -1)
            for row, *pod in zip(
                rows.tolist(), classes[chosen].tolist(), firsts.tolist(), strict=True
            ):
                patterns[row].append((pod[0], pod[1]))
            at[alive[~adds]] += 1
            at[rows] += np.where(cards[rows, at[rows], 2] <= 0, spans[chosen], 0)
            alive = alive[at[alive] <= count]
        return [tuple(each) for each in patterns if each]
