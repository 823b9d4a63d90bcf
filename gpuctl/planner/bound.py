"""A cost that no fleet can beat.

Cards are packed exactly, by patterns, in memory and in compute; the rest of a node is pooled over
its class. The patterns' prices then become one inequality for each class, which every real card
obeys however early the search stopped. The bound is that of a small programme with those
inequalities and whole numbers of nodes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import UNLIMITED
from gpuctl.planner import knapsack
from gpuctl.planner.market import Cap
from gpuctl.planner.model import NO_LIMIT, Model, NodeClass
from gpuctl.planner.programme import Programme

BUYING = 1 + 1e-4
"""A new node counts as this much dearer, so that an equal one that is there already is kept."""
_CELLS, _MOST_ROUNDS, _PATTERNS_A_ROUND, _SEARCH_NODES = 4096, 200, 24, 60
_MOST_WHOLE_ENTRIES, _VARIED_CELLS = 8000, 200

Loss = tuple[str, Ints]
"""A domain, and how many pods of each class must still fit without it."""


@dataclass
class LowerBound:
    hourly: float
    """Infinite if no fleet within the caps holds the pods."""
    counts: list[int] | None
    """By class of nodes, how many the relaxed problem would have."""


class Counts:
    """The columns that count each class's nodes, and the rows that keep to the caps."""

    def __init__(
        self, programme: Programme, hosts: list[NodeClass], caps: Mapping[Cap, float]
    ) -> None:
        self._programme, self._hosts = programme, hosts
        self.caps = {cap: programme.row(most=most) for cap, most in caps.items()}
        self.columns: list[list[int]] = []

    def add(self, terms: dict[int, float]) -> None:
        """For the next class. `terms` are what one node gives each row."""
        host = self._hosts[len(self.columns)]
        terms = terms | {self.caps[cap]: amount for cap, amount in host.price.caps}
        hourly, column = host.price.hourly, self._programme.column
        self.columns.append([column(hourly, terms, host.forced, len(host.nodes))])
        self.columns[-1] += [column(hourly * BUYING, terms)] if host.offering else []


def penalty(model: Model) -> float:
    """The cost of leaving a pod out, which is more than that of any node for it."""
    return 4 * max((host.price.hourly for host in model.hosts), default=0) + 1


class _Cards:
    """One class's cards, in memory or in compute alone. There is a row for each size of share."""

    def __init__(
        self, programme: Programme, host: NodeClass, dimension: int, shares: Ints, cells: int
    ) -> None:
        takes, full = host.takes[shares, dimension], int(host.full[dimension])
        unit = knapsack.grid(takes, full, cells)
        self.host, self.capacity = host, int(full / unit + 1e-9)
        weights = knapsack.cells(takes, unit)
        self.shares, weights = shares[weights > 0], weights[weights > 0]
        self.weights, self.size_of = np.unique(weights, return_inverse=True)
        self.limit = programme.row(most=0)
        self.rows = np.array([programme.row(most=0) for _ in self.weights], np.int64)
        self.worth = self.weights / max(self.capacity, 1)
        """Of each size, in cards. No card's shares add up to more than 1."""
        for row, weight in zip(self.rows.tolist(), self.weights.tolist(), strict=True):
            programme.column(0, {self.limit: 1, row: -max(self.capacity // weight, 1)})
        for smaller, larger in zip(self.rows.tolist(), self.rows[1:].tolist(), strict=False):
            programme.column(0, {smaller: -1, larger: 1})

    def improve(self, programme: Programme, duals: Floats) -> bool:
        """Add the patterns that would lower the cost. Returns whether there were any."""
        values, price = np.maximum(-duals[self.rows], 0), -duals[self.limit]
        table = knapsack.best_values(values[None], self.weights, self.capacity)[0]
        if table[-1] <= 1e-9:
            return False
        self.worth = values / table[-1]
        best = values + table[np.maximum(self.capacity - self.weights, 0)]
        firsts = [n for n in np.argsort(-best, kind="stable") if best[n] > price * 1.00001 + 1e-9]
        found = (
            knapsack.best_pattern(table, values, self.weights, n)
            for n in firsts[:_PATTERNS_A_ROUND]
        )
        for counts in {each.tobytes(): each for each in found}.values():
            terms = {int(self.rows[n]): -float(counts[n]) for n in counts.nonzero()[0]}
            programme.column(0, {self.limit: 1} | terms)
        return bool(firsts)


class Relaxation:
    """Solves the problem with fractions of nodes."""

    def __init__(self, model: Model, caps: Mapping[Cap, float], budget: WorkBudget) -> None:
        self._model, self._caps, self._budget = model, caps, budget
        self._pooled = [_pooled(host, model.demand) for host in model.hosts]
        self._cards: list[list[_Cards]] = []
        programme = Programme(budget)
        demands = [programme.row(least=number) for number in model.demand.tolist()]
        for row in demands:
            programme.column(penalty(model), {row: 1})
        counts = Counts(programme, model.hosts, caps)
        for row in counts.caps.values():
            programme.column(10 * penalty(model), {row: -1})
        for host, pooled in zip(model.hosts, self._pooled, strict=True):
            self._add_host(programme, counts, host, pooled)
        self.worth: Floats = np.zeros(len(demands))
        """What one more pod of each class would cost."""
        self.hourly, self.leaves_out = 0.0, False
        for _ in range(_MOST_ROUNDS):
            if not programme.solve(only_grown=self.hourly > 0):
                break
            self.worth, self.hourly = programme.duals[: len(demands)], programme.cost
            self.leaves_out = programme.values[: len(demands)].sum() > 1e-6
            grown = [each.improve(programme, programme.duals) for c in self._cards for each in c]
            if not any(grown) or budget.ran_out:
                break

    def _add_host(
        self, programme: Programme, counts: Counts, host: NodeClass, pooled: Floats
    ) -> None:
        whole = _is_whole(host)
        shares = ((host.most > 0) & (host.spans > 0) & ~whole).nonzero()[0]
        parts = host.takes[shares, :2] / np.maximum(host.full[:2], 1)
        dimensions = [0] if (parts[:, 0] > parts[:, 1] + 1e-9).any() else []
        dimensions += [1] if (parts[:, 1] > parts[:, 0]).any() or not dimensions else []
        cells = _VARIED_CELLS if self._model.is_varied else _CELLS
        cards = [_Cards(programme, host, each, shares, cells) for each in dimensions if len(shares)]
        self._cards.append(cards)
        rows = [programme.row(most=0) for _ in pooled]
        counts.add(dict.fromkeys(rows, -1.0) | {each.limit: -len(host.cards) for each in cards})
        terms = {n: {n: 1.0} for n in host.most.nonzero()[0].tolist()}
        for row, needs in zip(rows, pooled, strict=True):
            for n in needs.nonzero()[0].tolist():
                terms[n][row] = needs[n]
        for each in cards:
            for n in (whole & (host.most > 0)).nonzero()[0].tolist():
                terms[n][each.limit] = host.spans[n]
            for n, size in zip(each.shares.tolist(), each.size_of, strict=True):
                terms[n][int(each.rows[size])] = host.spans[n]
        for column in terms.values():
            programme.column(0, column)

    def bound(self, losses: Sequence[Loss] = ()) -> LowerBound:
        """With `losses`, of the fleets that also hold those pods after each loss."""
        model, programme = self._model, Programme(self._budget)
        counts, entries = Counts(programme, model.hosts, self._caps), 0
        cases: list[tuple[str | None, Ints]] = [(None, model.demand), *losses]
        demands = [[programme.row(least=n) for n in demand.tolist()] for _, demand in cases]
        for host, pooled, cards in zip(model.hosts, self._pooled, self._cards, strict=True):
            limits, gives = np.vstack([pooled, *map(_cut, cards)]), dict[int, float]()
            for (lost, _), demand in zip(cases, demands, strict=True):
                if lost is None or lost != host.domain:
                    rows = [programme.row(most=0) for _ in limits]
                    gives |= dict.fromkeys(rows, -1.0)
                    for n in host.most.nonzero()[0].tolist():
                        terms = {rows[r]: limits[r, n] for r in limits[:, n].nonzero()[0]}
                        programme.column(0, {demand[n]: 1} | terms)
                        entries += 1
            counts.add(gives)
        if programme.solve():
            hourly, values = programme.cost, programme.values
            if entries <= _MOST_WHOLE_ENTRIES:
                whole = (column for columns in counts.columns for column in columns)
                hourly = max(hourly, programme.solve_whole(whole, _SEARCH_NODES))
                values = programme.values if programme.cost < math.inf else values
            numbers = [math.ceil(values[columns].sum() - 1e-6) for columns in counts.columns]
            return LowerBound(attainable(hourly / BUYING, model), numbers)
        return LowerBound(math.inf if programme.is_infeasible else 0, None)


def _is_whole(host: NodeClass) -> Bools:
    return np.asarray((host.takes == host.full).all(axis=1))


def _pooled(host: NodeClass, demand: Ints) -> Floats:
    """``[limit, class]``: the part of one node that a pod takes, in each way that can fill it."""
    fits, cards = host.most > 0, max(len(host.cards), 1)
    scarce = host.room < UNLIMITED / 2
    parts = [*(host.needs[:, scarce] / np.maximum(host.room[scarce], 1)).T]
    parts += [*(host.takes * host.spans[:, None] / np.maximum(host.full, 1) / cards).T]
    parts.append(np.full(len(demand), 1 / max(demand.sum(), 1)))  # no pod is on no node
    largest = np.max(parts, axis=0)
    most = np.minimum(host.most, np.floor(1 / largest + 1e-9))
    # A pod that leaves too little room for one more of its class takes that room too.
    for n in (fits & ((host.most < NO_LIMIT) | ((most < 4) & (most * largest < 0.9)))).nonzero()[0]:
        parts.append((np.arange(len(demand)) == n) / max(most[n], 1))
    # Two pods that each take over half of anything never share a node.
    parts += [(each > 0.5 + 1e-9).astype(float) for each in parts[: scarce.sum() + 3]]
    limits: Floats = np.unique(np.where(fits, np.array(parts), 0), axis=0)
    return limits[limits.any(axis=1)]


def _cut(cards: _Cards) -> Floats:
    host = cards.host
    worth = (_is_whole(host) & (host.most > 0)).astype(np.float64)
    worth[cards.shares] = cards.worth[cards.size_of]
    return worth * host.spans / max(len(host.cards), 1)


def attainable(hourly: float, model: Model) -> float:
    """Any fleet's cost is a multiple of the prices' common divisor."""
    millionths = [host.price.hourly * 1e6 for host in model.hosts]
    if not math.isfinite(hourly) or any(abs(each - round(each)) > 1e-4 for each in millionths):
        return hourly
    step = math.gcd(*map(round, millionths)) / 1e6
    return math.ceil(hourly * (1 - 1e-7) / step) * step if step else hourly
