"""Whom to evict so that an urgent pod fits: the lowest priorities, and then the fewest pods.

`ceilings` rules nodes out and puts the rest in order, with arrays. `victim_search` then looks at
one node at a time, until no other could do better.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
from msgspec import Struct

from gpuctl.core import feasibility
from gpuctl.core.allocator import ceilings
from gpuctl.core.allocator.ceilings import CEILING, NOBODY, ROW, Ceilings
from gpuctl.core.allocator.node_search import NodeSearch, Verdicts, is_searched
from gpuctl.core.allocator.placement import named_rows
from gpuctl.core.allocator.shortages import Victims as Victims
from gpuctl.core.allocator.shortages import harm
from gpuctl.core.allocator.victim_search import Excluded, Permitted, VictimSearch
from gpuctl.core.ledger.arrays import CLOSED, OPEN, Bools, Ints
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import PREEMPTION_STEPS, WorkBudget
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Policy

_FIRST_BATCH = 128  # entries; each later batch is four times as large
_NODES_COMPARED = 24
"""Once there is a plan, how many more nodes of a batch may try to do with fewer victims."""


class Preemption(Struct, frozen=True):
    """Evict these pods, and the urgent one fits there."""

    placement: Placement
    victims: Victims
    """Empty if pods that are leaving anyway make enough room."""

    @property
    def harm(self) -> tuple[float, int, int, int]:
        """The plan's rank by its victims. Lower is better."""
        return harm(self.victims)


class NoPlan(Struct, frozen=True):
    """No eviction was found that makes room."""

    ran_out: bool = False
    """The budget ended the search, so one may exist."""


def plan_preemption(
    ledger: Ledger,
    request: Request,
    policy: Policy,
    candidates: Iterable[str] | None = None,
    *,
    may_evict: Callable[[Booking], bool] = lambda booking: True,
    permitted: Permitted = lambda victims: True,
    by_priority: bool = True,
    leaving: Collection[str] = (),
    excluded: Excluded | None = None,
    budget: WorkBudget | None = None,
) -> Preemption | NoPlan:
    """The least harmful way to make room for a pod on one node. The ledger is left as it was.

    A victim has a lower priority than the pod, and `may_evict` accepts it. Without `by_priority`,
    priorities neither protect a pod nor outweigh the number of victims. The pods whose UIDs are in
    `leaving` count as gone. `may_evict` and `permitted` are called outside this search's trials.
    """
    if request.constraints is not None and request.constraints.gates:
        return NoPlan()
    budget = budget or WorkBudget(PREEMPTION_STEPS)
    own = budget.part(budget.steps_left)
    rule = _VictimRule(may_evict, permitted, by_priority, leaving, excluded)
    planner = _Planner(ledger, request, rule, Ceilings.of(ledger, leaving))
    found = planner.best(candidates, own.part(own.steps_left * 7 // 8))
    if found is not None and (placement := planner.place(*found, policy, own)):
        return Preemption(placement, found[1])
    return NoPlan(own.ran_out)


class _VictimRule(Struct, frozen=True):
    may_evict: Callable[[Booking], bool]
    permitted: Permitted
    by_priority: bool
    leaving: Collection[str]
    excluded: Excluded | None


class _Planner:
    """One call's walk over the nodes, best bound first."""

    def __init__(
        self, ledger: Ledger, request: Request, rule: _VictimRule, index: Ceilings
    ) -> None:
        self._ledger, self._request, self._rule, self._index = ledger, request, rule, index
        self._table = ledger.table()
        self._best: tuple[int, Victims] | None = None
        self._to_beat: tuple[float, float] = (math.inf, math.inf)  # a ceiling, and victims

    def best(
        self, candidates: Iterable[str] | None, budget: WorkBudget
    ) -> tuple[int, Victims] | None:
        """The row and the victims of the best plan found."""
        for entries in self._hopeful(candidates):
            for batch in self._batches(entries):
                if not self._try_batch(batch, budget):
                    return self._best
        return self._best

    def place(
        self, row: int, victims: Victims, policy: Policy, budget: WorkBudget
    ) -> Placement | None:
        """The cards that the policy gives the pod once its victims have gone."""
        policy.prepare()
        with self._ledger.trial():
            for pod in (*self._leaving_from(row), *victims):
                self._ledger.release(pod.uid)
            search = NodeSearch(self._ledger.table(), self._request.shape, policy)
            priced = search.place(row, budget.part(budget.steps_left // 2))
            return priced or search.place(row, budget.part(budget.steps_left), priced=False)

    def _hopeful(self, candidates: Iterable[str] | None) -> tuple[Ints, Ints]:
        """The entries that pass the coarse test: those that no rule bars, and then the others.

        The arrays cannot tell who is to blame for a rule, so the second kind cost far more to try.
        """
        table, shape, facts = self._table, self._request.shape, self._index.facts
        allowed, barred = self._reachable(candidates), np.zeros(table.capacity, np.bool_)
        exclusions = self._rule.excluded() if self._rule.excluded else None
        for code, rows in exclusions.by_code.items() if exclusions else ():
            if code.eviction_could_help:
                barred |= rows
            else:
                allowed &= ~rows
        may = self._index.plausible(shape)
        if self._rule.by_priority:
            may &= facts[CEILING] < self._request.priority
        else:
            may &= (facts[CEILING] == NOBODY) | (facts[ceilings.IS_LAST] > 0)
        entries = may.nonzero()[0]
        entries = entries[allowed[facts[ROW, entries]]]
        if exclusions is None and not is_searched(shape):
            return entries, entries[:0]
        refuses = barred | Verdicts.of(table, shape).unfit()
        entries = entries[(facts[ceilings.GONE, entries] > 0) | ~refuses[facts[ROW, entries]]]
        is_barred = barred[facts[ROW, entries]]
        return entries[~is_barred], entries[is_barred]

    def _reachable(self, candidates: Iterable[str] | None) -> Bools:
        """The candidates' rows, less those that refuse for a reason that no eviction lifts."""
        table, request = self._table, self._request
        allowed = named_rows(table, candidates)
        if request.shape.needs_gpu:
            allowed &= table.hosts[:, CLOSED] == OPEN
        rules = request.constraints
        if rules is not None and (barred := feasibility.barred(table, rules)) is not None:
            allowed &= ~barred
        for name, amount in request.shape.host.other:
            for row in (allowed & (table.free_other(name) < amount)).nonzero()[0].tolist():
                node = table.books[row].node
                allowed[row] = bool(node and (node.other_resources or {}).get(name, 0) >= amount)
        return allowed

    def _ceilings(self, entries: Ints) -> Ints:
        found = self._index.facts[CEILING, entries]
        return found if self._rule.by_priority else np.where(found == NOBODY, NOBODY, 0)

    def _batches(self, entries: Ints) -> Iterator[Ints]:
        """The entries in batches, by ceiling and row, while one could beat the best plan."""
        keys = self._ceilings(entries) * self._table.capacity + self._index.facts[ROW, entries]
        size = _FIRST_BATCH
        while len(entries):
            lowest = int(keys.min()) // self._table.capacity
            if (lowest, lowest > NOBODY) >= self._to_beat:
                return
            now = keys <= (np.partition(keys, size)[size] if len(keys) > size else keys.max())
            yield entries[now]
            entries, keys, size = entries[~now], keys[~now], 4 * size

    def _try_batch(self, entries: Ints, budget: WorkBudget) -> bool:
        """Search the entries' nodes in the order of their bounds. False if the budget is spent."""
        fewest = self._index.fewest_victims(self._table, entries, self._request.shape)
        tops, rows = self._ceilings(entries), self._index.facts[ROW, entries]
        order, compared = np.lexsort((rows, fewest, tops)), 0
        for i in order[fewest[order] < math.inf].tolist():
            ceiling, row = int(tops[i]), int(rows[i])
            compared += ceiling == self._to_beat[0]
            if (ceiling, fewest[i]) >= self._to_beat or compared > _NODES_COMPARED:
                break
            part = budget.part(budget.steps_left * 3 // 4)
            self._try_node(row, ceiling, part)
            if part.ran_out and budget.steps_left < NodeSearch.LEAST_STEPS:
                return False
        return True

    def _try_node(self, row: int, ceiling: int, budget: WorkBudget) -> None:
        rule, name = self._rule, self._table.names[row]
        pods = [
            pod
            for pod in self._table.books[row].bookings.values()
            if ceiling != NOBODY
            and (pod.priority <= ceiling or not rule.by_priority)
            and pod.uid not in rule.leaving
        ]
        if not budget.spend(1 + len(pods) // 2):
            return
        pods.sort(key=lambda each: each.key)
        pool = [pod for pod in pods if rule.may_evict(pod) and rule.permitted((pod,))]
        if (pods and not pool) or not budget.spend(3):
            return
        leaving, shape = self._leaving_from(row), self._request.shape
        search = VictimSearch(
            self._ledger, name, shape, leaving, rule.permitted, rule.excluded, budget
        )
        victims = search.fewest(pool, self._to_beat[1] if ceiling == self._to_beat[0] else math.inf)
        if victims is not None:
            top = max((pod.priority if rule.by_priority else 0 for pod in victims), default=NOBODY)
            self._best, self._to_beat = (row, victims), (top, len(victims))

    def _leaving_from(self, row: int) -> Victims:
        pods = self._table.books[row].bookings.values()
        return tuple(pod for pod in pods if pod.uid in self._rule.leaving)
