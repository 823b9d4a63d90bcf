"""From a chosen node to a placement on it, and a memory of the searches that this took."""

import numpy as np

from gpuctl.core.allocator import bounds, preference
from gpuctl.core.allocator.assignment import Assigner, Prices, needs_search
from gpuctl.core.allocator.preference import Costs
from gpuctl.core.allocator.scoring import price
from gpuctl.core.feasibility import AskFit, Rows
from gpuctl.core.ledger.arrays import TOPOLOGY, Bools, Ints, Table
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.request import Ask, Shape, size_of
from gpuctl.core.policies import Offer, Policy

_PRICING_STEPS = 15  # what a policy takes to price one node


def is_searched(shape: Shape) -> bool:
    """Whether the arrays may leave it open on some node if the pod fits."""
    return needs_search(shape.asks) or any(needs_search(asks) for _, asks in shape.foreign)


def best_on_row(
    table: Table, row: int, shape: Shape, policy: Policy, costs: Costs | None = None
) -> Placement:
    """The placement on a row that fits, of a pod that needs no search there."""
    state = table.books[row]
    assert state.node is not None, "a vacant row has a price"
    asks = shape.asks_on(state.node.system)
    if not asks:
        return Placement(state.node.name)
    links = table.topologies.values[table.hosts.item(row, TOPOLOGY)]
    costs = costs or _card_costs(table, row, shape, asks[0], policy)
    grants = preference.best_grants(
        state, links, asks[0], costs, packs=policy.packs, nvlink=shape.cards.nvlink
    )
    return Placement(state.node.name, grants)


def _card_costs(table: Table, row: int, shape: Shape, ask: Ask, policy: Policy) -> Costs:
    rows, fit = Rows(table, np.array([row])), AskFit.of(table, ask, shape.cards)
    costs: Costs = price(policy, Offer(rows, shape, fit, fit.fitting(rows)))[0][0].tolist()
    return costs


class Verdicts:
    """What finished searches have shown of one shape of pod, for as long as it still holds."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._fit_at: Ints = np.full(table.capacity, -1)  # the table's version then
        self._unfit_at: Ints = np.full(table.capacity, -1)

    @staticmethod
    def of(table: Table, shape: Shape) -> "Verdicts":
        key = (Verdicts, shape.asks, shape.foreign, shape.cards)
        return table.derived(key, lambda: Verdicts(table))

    def record(self, row: int, *, fits: bool) -> None:
        (self._fit_at if fits else self._unfit_at)[row] = self._table.version

    def fit(self) -> Bools:
        """The rows whose cards hold the pod, and that have not changed since."""
        return self._fit_at >= self._table.stamps

    def unfit(self) -> Bools:
        """The rows whose cards do not, and that have gained no room since."""
        return self._unfit_at >= self._table.gain_stamps


class NodeSearch:
    """Places one pod on the rows that it is given, one at a time."""

    LEAST_STEPS = 100
    """With fewer left, another node is not worth starting."""

    def __init__(self, table: Table, shape: Shape, policy: Policy) -> None:
        self.table, self.shape, self._policy = table, shape, policy
        self.verdicts = Verdicts.of(table, shape)
        self._assigners: dict[str, Assigner] = {}  # by `Node.system`

    def place(self, row: int, budget: WorkBudget, *, priced: bool = True) -> Placement | None:
        """The pod's cards on one row.

        None if the pod does not fit, or if `budget`, which must be this row's own, ran out.
        """
        state = self.table.books[row]
        assert state.node is not None, "a vacant row has a price"
        system = state.node.system
        asks = self.shape.asks_on(system)
        if not needs_search(asks):
            return best_on_row(self.table, row, self.shape, self._policy)
        if system not in self._assigners:
            self._assigners[system] = Assigner(asks, self.shape.cards, packs=self._policy.packs)
        prices = self._prices(row, asks, budget) if priced else None
        grants = self._assigners[system].assign(state, budget, prices)
        if grants or not budget.ran_out:
            self.verdicts.record(row, fits=bool(grants))
        return Placement(state.node.name, grants) if grants else None

    def _prices(self, row: int, asks: tuple[Ask, ...], budget: WorkBudget) -> Prices:
        """The policy's prices, asked for only once the search needs them."""
        priced = {(bounds.one_share(ask), ask.count): ask for ask in bounds.largest_asks(asks)}
        smallest = min(priced.values(), key=size_of)
        known: dict[Ask, Costs] = {}

        def prices(ask: Ask) -> Costs:
            ask = priced.get((bounds.one_share(ask), ask.count), smallest)
            if ask not in known:
                budget.spend(_PRICING_STEPS)
                known[ask] = _card_costs(self.table, row, self.shape, ask, self._policy)
            return known[ask]

        return prices
