"""The sets of nodes to try for a group: by `group-within` and `group-near`, best first."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from gpuctl.core.allocator.capacity import most_copies
from gpuctl.core.allocator.placement import Candidates, named_rows
from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.core.model.request import Request
from gpuctl.scheduling.selection import heft
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload


def largest_first(request: Request) -> tuple[int, ...]:
    """Orders a group's members, since the large ones are the hardest to house."""
    return tuple(-each for each in heft(request))


class Domains:
    """A workload, and a bound on how many of its members each node has room for now."""

    def __init__(self, state: ClusterState, workload: Workload, nodes: Candidates | None) -> None:
        self._state, self._workload, self._nodes = state, workload, nodes
        self._table = table = state.ledger.table()
        self._open = named_rows(table, table.rows if nodes is None else nodes)
        self._beside = named_rows(table, workload.beside)
        ordered = sorted(workload.requests, key=largest_first)
        kinds = Counter((each.shape, each.constraints) for each in ordered)
        alike = (replace(ordered[0], shape=shape, constraints=rules) for shape, rules in kinds)
        self._copies: Ints = np.array([most_copies(table, each) for each in alike])
        self._counts: Ints = np.array(list(kinds.values()))
        self._numbers, self._values = self._divide()
        rooms = [np.bincount(self._numbers, each * self._open, 2) for each in self._copies]
        self._rooms: Ints = np.array(rooms, np.int64)[:, self._values]  # by kind and domain

    def most(self) -> int:
        """No more members than this fit together."""
        return int(self._holding().max(initial=0))

    def that_may_hold(self, members: int) -> Iterator[Candidates | None]:
        """The tightest domain first, which leaves the roomy ones to larger groups."""
        tightest = np.argsort(self._rooms[0], kind="stable")
        ranked: Iterable[Bools] = map(self._rows, tightest[self._holding()[tightest] >= members])
        if self._workload.near:
            spans = (
                (n, i, rows) for i, r in enumerate(ranked) for n, rows in self._near(r, members)
            )
            ranked = [rows for _, _, rows in sorted(spans, key=lambda each: each[:2])]
        return map(self._named, ranked)

    def roomiest_first(self) -> Iterator[Candidates | None]:
        """Every domain, for a search that can make room."""
        return map(self._named, map(self._rows, np.argsort(-self._rooms[0], kind="stable")))

    def easiest_first(
        self, members: int, rows: Ints, tiers: Floats, gains: Floats
    ) -> Iterator[Candidates | None]:
        """Every domain, by the highest tier of victim that it takes to hold so many members.

        Each possible victim has its node's row, its tier, and the members that its room holds.
        """
        position = np.full(self._numbers.max(initial=0) + 1, -1)
        position[self._values] = np.arange(len(self._values))
        at = np.where(self._open[rows], position[self._numbers[rows]], -1)
        short = members - self._holding() - _ROUNDING
        highest = np.where(short > 0, np.inf, -np.inf)
        for tier in np.unique(tiers[at >= 0]):
            chosen = (at >= 0) & (tiers == tier)
            short = short - np.bincount(at[chosen], gains[chosen], len(short))
            highest[(short <= 0) & (highest == np.inf)] = tier
        return map(self._named, map(self._rows, np.lexsort((-self._rooms[0], highest))))

    def _divide(self) -> tuple[Ints, Ints]:
        """The number of each row's domain, and the numbers of those that the workload may use."""
        if not self._workload.within:
            return np.ones(len(self._open), np.int64), np.array([1])
        numbers = self._state.rules.label(self._workload.within).numbers
        fixed = numbers[self._beside & (numbers > 0)]
        return numbers, np.unique(fixed if len(fixed) else numbers[self._open & (numbers > 0)])

    def _holding(self) -> Ints:
        holding: Ints = np.minimum(self._rooms, self._counts[:, None]).sum(axis=0)
        return holding

    def _rows(self, position: int) -> Bools:
        if not self._workload.within:
            return self._open
        rows: Bools = self._open & (self._numbers == self._values[position])
        return rows

    def _near(self, rows: Bools, members: int) -> Iterator[tuple[int, Bools]]:
        """Parts of these rows, each with how many domains it adds to those that the group has."""
        numbers = self._state.rules.label(self._workload.near).numbers
        # Nothing says that two nodes with no such label are close, so each is a domain.
        numbers = np.where(numbers > 0, numbers, numbers.max() + 1 + np.arange(len(numbers)))
        chosen = rows & np.isin(numbers, numbers[self._beside])
        rooms = np.bincount(numbers, self._copies.sum(axis=0) * (rows & ~chosen))
        left = [int(n) for n in np.argsort(-rooms, kind="stable") if rooms[n]]
        if self._most(chosen) >= members:
            yield 0, chosen
        tries = added = 0
        while left and tries < _NEAR_TRIES:
            added += 1
            if self._most(chosen | rows & (numbers == left[0])) >= members:
                for last in reversed(left):  # the tightest that completes it
                    whole = chosen | rows & (numbers == last)
                    if self._most(whole) >= members and (tries := tries + 1) <= _NEAR_TRIES:
                        yield added, whole
            chosen = chosen | rows & (numbers == left.pop(0))
        yield added + len(left), rows

    def _most(self, rows: Bools) -> int:
        return int(np.minimum(self._copies @ rows, self._counts).sum())

    def _named(self, rows: Bools) -> Candidates | None:
        if rows is self._open:
            return self._nodes
        return Candidates(self._table.names[row] for row in rows.nonzero()[0].tolist())


_NEAR_TRIES = 12
_ROUNDING = 1e-6
