"""The one allocator. `serve`, `simulate` and `explain` all call `place`."""

from collections.abc import Collection, Iterable, Mapping
from itertools import repeat

import numpy as np
from msgspec.structs import replace

from gpuctl.core import feasibility
from gpuctl.core.allocator import bounds
from gpuctl.core.allocator.assignment import needs_search
from gpuctl.core.allocator.diagnosis import Diagnosis
from gpuctl.core.allocator.node_search import NodeSearch, Verdicts, best_on_row, is_searched
from gpuctl.core.allocator.scoring import Ranking
from gpuctl.core.ledger.arrays import Bools, Ints, Table
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.core.model.request import Request, Shape
from gpuctl.core.policies import Policies, Policy

_REMEMBERED_PODS = 32_768


class Candidates(tuple[str, ...]):
    """The names of nodes to choose from, looked up once for several calls."""

    looked_up: tuple[Table, int, Ints] | None = None


def place(
    ledger: Ledger,
    request: Request,
    candidates: Iterable[str] | None = None,
    policy: Policy | None = None,
    *,
    excluded: Exclusions | None = None,
    budget: WorkBudget | None = None,
) -> Placement | Refused:
    """The best place for a pod among the named nodes (default: all), or why there is none.

    Nothing is booked: pass ``Booking.of(request, placement)`` to `Ledger.book` for that. Without a
    policy, it uses the one that the pod names, or else the default; the ledger keeps that policy,
    and it learns from each pod that is offered in this way. The keyword arguments are internal.
    """
    if gates := _gates(request):
        return Refused(Refusal(code=Code.GATED, subject=", ".join(gates)), {})
    table = ledger.table()
    names = candidates if isinstance(candidates, Candidates | None) else Candidates(candidates)
    if policy is None:
        policy = table.companion(_OwnPolicies).for_request(ledger, request)
    if placement := find(ledger, request, names, policy, excluded=excluded, budget=budget):
        return placement
    allowed = None if names is None else named_rows(table, names)
    return Diagnosis.of(table, request).summary(allowed, excluded)


class _OwnPolicies:
    """The policies of a ledger whose user passes none."""

    def __init__(self) -> None:
        self._policies = Policies()
        self._seen: dict[str, None] = {}  # UIDs, oldest first

    def for_request(self, ledger: Ledger, request: Request) -> Policy:
        """The pod's policy, which has observed it once however often it is offered."""
        if request.uid not in self._seen:
            self._policies.observe(ledger, request)
            if len(self._seen) >= _REMEMBERED_PODS:
                self._seen = dict.fromkeys(list(self._seen)[_REMEMBERED_PODS // 2 :])
            self._seen[request.uid] = None
        return self._policies.for_request(request)


def find(
    ledger: Ledger,
    request: Request,
    candidates: Candidates | None,
    policy: Policy,
    *,
    excluded: Exclusions | None = None,
    budget: WorkBudget | None = None,
) -> Placement | None:
    """Choose a place as `place` does, but give no reasons, which cost more than the choice."""
    if _gates(request):
        return None
    table, shape = ledger.table(), request.shape
    ranking = Ranking.of(table, request, policy)
    if is_searched(shape):
        search = NodeSearch(table, shape, policy)
        allowed = _open_rows(table, candidates, excluded) & ~search.verdicts.unfit()
        return _search_nodes(search, ranking, allowed, budget or WorkBudget())
    row = ranking.cheapest(None)
    if row is None:
        return None
    # The best of all nodes is usually open to the pod, and then no other name is looked up.
    if (excluded is not None and excluded.bars(row)) or not _is_named(table, row, candidates):
        row = ranking.cheapest(_open_rows(table, candidates, excluded))
    if row is None:
        return None
    return best_on_row(table, row, shape, policy, ranking.card_costs[row].tolist())


def find_apart(
    ledger: Ledger,
    request: Request,
    candidates: Candidates | None,
    policy: Policy,
    shunned: Mapping[str, Collection[str]],
    *,
    excluded: Exclusions | None = None,
) -> Placement | None:
    """Choose a place as `find` does, but avoid some cards, whose UUIDs are given by node."""
    table, shape = ledger.table(), request.shape
    if is_searched(shape) or shape.foreign or shape.cards.nvlink:
        uuids = (*shape.cards.excluded_uuids, *(u for each in shunned.values() for u in each))
        narrowed = replace(shape, cards=replace(shape.cards, excluded_uuids=uuids))
        return find(ledger, replace(request, shape=narrowed), candidates, policy, excluded=excluded)
    # A filter by UUID would make a new shape for each pod, and price all nodes again for it.
    ranking, (ask,) = Ranking.of(table, request, policy), shape.asks
    costs, by_card = ranking.costs.copy(), {}
    count = ask.count if ask.distinct and ask.mig is None else 1
    for name, on_node in shunned.items():
        row = table.rows.get(name)
        if row is not None and costs[row] < np.inf and (node := table.books[row].node):
            own = by_card[row] = ranking.card_costs[row].tolist()
            before = sum(sorted(own)[:count])
            for position, card in enumerate(node.cards):
                own[position] = np.inf if card.uuid in on_node else own[position]
            costs[row] += sum(sorted(own)[:count]) - before
    if (row := ranking.cheapest(_open_rows(table, candidates, excluded), costs)) is None:
        return None
    own = by_card.get(row) or ranking.card_costs[row].tolist()
    return best_on_row(table, row, shape, policy, own)


def _search_nodes(
    search: NodeSearch, ranking: Ranking, allowed: Bools, budget: WorkBudget
) -> Placement | None:
    """The cheapest node on which a search finds cards.

    A packing policy likes the tightest nodes, which are the hardest to search. So that they cannot
    hide a node with room to spare, the last of the budget is kept for one of those.
    """
    first = budget.part(budget.steps_left * 3 // 4)
    untried = allowed.copy()
    while (row := ranking.cheapest(untried)) is not None:
        part = first.part(first.steps_left * 2 // 3)
        if placement := search.place(row, part):
            return placement
        untried[row] = False
        if part.ran_out and first.steps_left < search.LEAST_STEPS:
            break
    if not first.ran_out:
        return None
    rows = (allowed & (ranking.costs < np.inf)).nonzero()[0]
    if (row := ranking.cheapest(_roomy_rows(search.table, rows, search.shape))) is None:
        return None
    priced = search.place(row, budget.part(budget.steps_left // 2))
    return priced or search.place(row, budget.part(budget.steps_left), priced=False)


def rank(
    ledger: Ledger,
    request: Request,
    candidates: Iterable[str],
    policy: Policy,
    *,
    excluded: Exclusions | None = None,
    budget: WorkBudget | None = None,
) -> list[tuple[str, int]]:
    """Every candidate that fits, best first, with its rank. Equally good nodes share a rank.

    If the budget runs out, the nodes that were not searched to the end are left out.
    """
    table, shape = ledger.table(), request.shape
    ranking = Ranking.of(table, request, policy)
    rows = (_open_rows(table, candidates, excluded) & (ranking.costs < np.inf)).nonzero()[0]
    tiers = np.zeros(table.capacity, np.int64) if ranking.tiers is None else ranking.tiers
    rows = rows[np.lexsort((ranking.costs[rows], tiers[rows]))]
    if is_searched(shape):
        rows = rows[_fitting_rows(table, rows, shape, policy, budget or WorkBudget())[rows]]
    steps = (np.diff(ranking.costs[rows]) != 0) | (np.diff(tiers[rows]) != 0)
    ranks = [0, *np.cumsum(steps).tolist()]
    return [(table.names[row], ranks[i]) for i, row in enumerate(rows.tolist())]


def _fitting_rows(
    table: Table, rows: Ints, shape: Shape, policy: Policy, budget: WorkBudget
) -> Bools:
    """Which of these rows are shown to fit, searching in their order those that are in doubt."""
    search, verdicts = NodeSearch(table, shape, policy), Verdicts.of(table, shape)
    fits = verdicts.fit()
    fits |= _roomy_rows(table, np.sort(rows[~fits[rows]]), shape)
    for row in rows[~(fits | verdicts.unfit())[rows]].tolist():
        part = budget.part(budget.steps_left * 2 // 3)
        fits[row] = search.place(row, part, priced=False) is not None
        if part.ran_out and budget.steps_left < search.LEAST_STEPS:
            break
    return fits


def _roomy_rows(table: Table, index: Ints, shape: Shape) -> Bools:
    """Of rows that have a price, those that need no search to show that the pod fits."""
    roomy = np.zeros(table.capacity, np.bool_)
    for rows, asks in feasibility.by_meaning(table, index, shape):
        roomy[rows.index] = not needs_search(asks) or bounds.surely_fits(rows, asks, shape.cards)
    return roomy


def refusal_codes(
    ledger: Ledger, request: Request, names: Iterable[str], *, excluded: Exclusions | None = None
) -> Ints:
    """The `Code` of each named node, all of which must have refused. Unknown nodes have no GPU."""
    table = ledger.table()
    by_row = Diagnosis.of(table, request).codes(excluded)
    codes: Ints = np.append(by_row, Code.NO_GPU.value)[_rows(table, names)]
    return codes


def _gates(request: Request) -> tuple[str, ...]:
    return () if request.constraints is None else request.constraints.gates


def _is_named(table: Table, row: int, names: Candidates | None) -> bool:
    if names is None:
        return True
    return (
        bool((_rows(table, names) == row).any()) if names.looked_up else table.names[row] in names
    )


def _rows(table: Table, names: Iterable[str]) -> Ints:
    """The row of each named node, or -1."""
    memo = names.looked_up if isinstance(names, Candidates) else None
    if memo is not None and memo[:2] == (table, table.last_node_change):
        return memo[2]
    rows = np.fromiter(map(table.rows.get, names, repeat(-1)), np.int64)
    if isinstance(names, Candidates):
        names.looked_up = table, table.last_node_change, rows
    return rows


def named_rows(table: Table, names: Iterable[str] | None) -> Bools:
    """A mask of the rows of these nodes; None stands for all."""
    if names is None:
        return np.ones(table.capacity, np.bool_)
    named = np.zeros(table.capacity + 1, np.bool_)  # the last entry takes the unknown names
    named[_rows(table, names)] = True
    return named[:-1]


def _open_rows(table: Table, names: Iterable[str] | None, excluded: Exclusions | None) -> Bools:
    allowed = named_rows(table, names)
    if excluded is not None and excluded.barred is not None:
        allowed &= ~excluded.barred
    return allowed
