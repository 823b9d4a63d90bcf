"""The one allocator. `serve`, `simulate` and `explain` all call `place`."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np

from gpuctl.core.allocator.assignment import Assigner, needs_search
from gpuctl.core.allocator.diagnosis import Shortfalls
from gpuctl.core.allocator.scoring import Ranking, price
from gpuctl.core.feasibility import Rows, Sieve
from gpuctl.core.ledger.arrays import TOPOLOGY, Bools, Ints, Table
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Placement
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
    return find(ledger, request, names, policy) or Shortfalls.of(table, request).summary(
        None if names is None else _allowed(table, names)
    )


def find(
    ledger: Ledger, request: Request, candidates: Candidates | None, policy: Policy
) -> Placement | None:
    """`place` without the reasons, which cost more than the decision."""
    if _gates(request):
        return None
    table = ledger.table()
    allowed = _allowed(table, candidates) if candidates and candidates.looked_up else None
    ranking = Ranking.of(table, request, policy)
    while (row := ranking.cheapest(allowed)) is not None:
        # The best of all nodes is usually a candidate, and then no other name is looked up.
        if allowed is None and candidates is not None and table.names[row] not in candidates:
            allowed = _allowed(table, candidates)
        elif placement := _on_node(table, row, request, policy, ranking):
            return placement
        else:
            ranking.strike(row)
            allowed = None if candidates is None else _allowed(table, candidates)
    return None


def _gates(request: Request) -> tuple[str, ...]:
    return () if request.constraints is None else request.constraints.gates


def rank(
    ledger: Ledger, request: Request, candidates: Iterable[str], policy: Policy
) -> list[tuple[str, int]]:
    """Every candidate that fits, best first, with its rank. Equally good nodes share a rank."""
    table = ledger.table()
    ranking = Ranking.of(table, request, policy)
    rows = (_allowed(table, candidates) & (ranking.costs < np.inf)).nonzero()[0]
    if needs_search(request.shape.asks) or request.shape.foreign:
        rows = rows[[bool(_on_node(table, r, request, policy, ranking)) for r in rows.tolist()]]
    costs = ranking.costs[rows]
    tiers = np.zeros(len(rows), np.int64) if ranking.tiers is None else ranking.tiers[rows]
    order = np.lexsort((costs, tiers))
    steps = (np.diff(costs[order]) != 0) | (np.diff(tiers[order]) != 0)
    ranks = [0, *np.cumsum(steps).tolist()]
    return [(table.names[row], ranks[i]) for i, row in enumerate(rows[order].tolist())]


def refusal_codes(ledger: Ledger, request: Request, names: Iterable[str]) -> Ints:
    """The `Code` of each named node, all of which must have refused. Unknown nodes have no GPU."""
    table = ledger.table()
    codes: Ints = np.append(Shortfalls.of(table, request).codes, Code.NO_GPU.value)[
        _rows(table, names)
    ]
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
    table: Table, row: int, request: Request, policy: Policy, ranking: Ranking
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
    assigner = Assigner(books, node, links, packs=policy.packs, nvlink=shape.cards.nvlink)
    grants = assigner.assign(asks, costs)
    return None if grants is None else Placement(node.name, grants)
