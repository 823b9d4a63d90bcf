"""The one allocator. `serve`, `simulate` and `explain` all call `place`."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np

from gpuctl.core.allocator.assignment import Assigner
from gpuctl.core.allocator.diagnosis import Diagnosis
from gpuctl.core.allocator.scoring import Ranking, price
from gpuctl.core.allocator.verdicts import Verdicts, is_searched
from gpuctl.core.feasibility import Rows, Sieve
from gpuctl.core.ledger.arrays import TOPOLOGY, Bools, Ints, Table
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.core.model.request import Request
from gpuctl.core.policies import DEFAULT_POLICY, Offer, Policy, make_policy


class Candidates(tuple[str, ...]):
    """Names that are used for several calls in a row, and so are looked up only once."""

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
    policy, it uses the one that the pod names, or else the default.
    """
    if gates := _gates(request):
        return Refused(Refusal(code=Code.GATED, subject=", ".join(gates)), {})
    table = ledger.table()
    names = candidates if isinstance(candidates, Candidates | None) else Candidates(candidates)
    if policy is None:
        name = request.policy or DEFAULT_POLICY
        policy = table.derived(name, lambda: make_policy(name))
    if placement := find(ledger, request, names, policy, excluded=excluded, budget=budget):
        return placement
    allowed = None if names is None else _allowed(table, names)
    return Diagnosis.of(table, request).summary(allowed, excluded)


def find(
    ledger: Ledger,
    request: Request,
    candidates: Candidates | None,
    policy: Policy,
    *,
    excluded: Exclusions | None = None,
    budget: WorkBudget | None = None,
) -> Placement | None:
    """`place` without the reasons, which cost more than the decision."""
    if _gates(request):
        return None
    table, budget = ledger.table(), budget or WorkBudget()
    ranking = Ranking.of(table, request, policy)
    allowed = _open_rows(table, candidates, excluded)
    verdicts = Verdicts.of(table, request.shape) if is_searched(request.shape) else None
    if verdicts:
        allowed &= ~verdicts.unfit()
    while (row := ranking.cheapest(allowed)) is not None:
        part = budget.part(budget.steps_left // 2)
        if placement := _on_node(table, row, request, policy, ranking, part):
            return placement
        if verdicts and not part.ran_out:
            verdicts.record_unfit(row)
        allowed[row] = False
    return None


def _open_rows(table: Table, names: Iterable[str] | None, excluded: Exclusions | None) -> Bools:
    allowed = np.ones(table.capacity, np.bool_) if names is None else _allowed(table, names)
    if excluded is not None and excluded.barred is not None:
        allowed &= ~excluded.barred
    return allowed


def _gates(request: Request) -> tuple[str, ...]:
    return () if request.constraints is None else request.constraints.gates


def rank(
    ledger: Ledger,
    request: Request,
    candidates: Iterable[str],
    policy: Policy,
    *,
    excluded: Exclusions | None = None,
    budget: WorkBudget | None = None,
) -> list[tuple[str, int]]:
    """Every candidate that fits, best first, with its rank. Equally good nodes share a rank."""
    table = ledger.table()
    ranking = Ranking.of(table, request, policy)
    rows = (_open_rows(table, candidates, excluded) & (ranking.costs < np.inf)).nonzero()[0]
    if is_searched(request.shape):
        budget = budget or WorkBudget()
        found = (_on_node(table, r, request, policy, ranking, budget) for r in rows.tolist())
        rows = rows[[bool(each) for each in found]]
    costs = ranking.costs[rows]
    tiers = np.zeros(len(rows), np.int64) if ranking.tiers is None else ranking.tiers[rows]
    order = np.lexsort((costs, tiers))
    steps = (np.diff(costs[order]) != 0) | (np.diff(tiers[order]) != 0)
    ranks = [0, *np.cumsum(steps).tolist()]
    return [(table.names[row], ranks[i]) for i, row in enumerate(rows[order].tolist())]


def refusal_codes(
    ledger: Ledger, request: Request, names: Iterable[str], *, excluded: Exclusions | None = None
) -> Ints:
    """The `Code` of each named node, all of which must have refused. Unknown nodes have no GPU."""
    table = ledger.table()
    by_row = Diagnosis.of(table, request).codes(excluded)
    codes: Ints = np.append(by_row, Code.NO_GPU.value)[_rows(table, names)]
    return codes


def _rows(table: Table, names: Iterable[str]) -> Ints:
    """Row numbers; -1 for a name that has none."""
    memo = names.looked_up if isinstance(names, Candidates) else None
    if memo is not None and memo[:2] == (table, table.last_node_change):
        return memo[2]
    rows = np.fromiter(map(table.rows.get, names, repeat(-1)), np.int64)
    if isinstance(names, Candidates):
        names.looked_up = table, table.last_node_change, rows
    return rows


def _allowed(table: Table, names: Iterable[str]) -> Bools:
    allowed = np.zeros(len(table.stamps) + 1, np.bool_)
    allowed[_rows(table, names)] = True
    return allowed[:-1]


def _on_node(
    table: Table, row: int, request: Request, policy: Policy, ranking: Ranking, budget: WorkBudget
) -> Placement | None:
    books, shape = table.books[row], request.shape
    node = books.node
    assert node is not None, "a vacant row passed the screen"
    asks = shape.asks_on(node.system)
    if not asks:
        return Placement(node.name)
    if len(asks) == 1:
        costs = [ranking.card_costs[row].tolist()]
    else:
        rows = Rows(table, np.array([row]))
        sieves = [Sieve.of(table, ask, shape.cards) for ask in asks]
        costs = [
            price(policy, Offer(rows, shape, sieve, sieve.fitting(rows)))[0][0].tolist()
            for sieve in sieves
        ]
    links = table.topologies.values[table.hosts.item(row, TOPOLOGY)]
    assigner = Assigner(
        books, node, links, packs=policy.packs, nvlink=shape.cards.nvlink, budget=budget
    )
    grants = assigner.assign(asks, costs)
    return None if grants is None else Placement(node.name, grants)
