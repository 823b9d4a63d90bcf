"""What each node would cost for one shape of pod, kept from one decision to the next.

A decision is then one `argmin`, and only the nodes that changed since are priced again.
"""

import numpy as np

from gpuctl.core import feasibility
from gpuctl.core.allocator import bounds
from gpuctl.core.allocator.assignment import needs_search
from gpuctl.core.allocator.twins import Twins
from gpuctl.core.feasibility import AskFit, Rows
from gpuctl.core.ledger.arrays import Bools, Floats, Ints, Table, map_distinct
from gpuctl.core.model import topology
from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import Ask, Request, Shape, leading
from gpuctl.core.policies import Offer, Policy

_UNFIT = np.array(np.inf)  # NumPy would convert a plain number at each use
_LARGEST_COST = np.array(1e300)  # a policy's infinity or NaN is a high price, never a refusal
_NARROWED_FROM_ROWS = 64  # for fewer, leaving out the unfit costs more than pricing them

_TWINNED_FROM_ROWS = 256  # the same, for finding the nodes that are alike


class Ranking:
    """The nodes' prices for one shape of pod.

    `costs` is infinite where the pod does not fit. A lower tier beats any cost.
    """

    def __init__(self, table: Table, shape: Shape, rules: Constraints | None, policy: Policy):
        rows, _, width = table.cards.shape
        self.costs: Floats = np.full(rows, np.inf)
        self.card_costs: Floats = np.empty((rows, width))  # for the leading ask
        self.tiers: Ints | None = None
        self._table, self._shape, self._rules, self._policy = table, shape, rules, policy
        self._version = 0
        self._epoch: tuple[int, bool] | None = None

    @staticmethod
    def of(table: Table, request: Request, policy: Policy) -> "Ranking":
        policy.prepare()
        key = (request.shape, request.constraints, policy)
        ranking = table.derived(key, lambda: Ranking(table, *key))
        ranking._refresh()
        return ranking

    def cheapest(self, allowed: Bools | None, costs: Floats | None = None) -> int | None:
        """The best row that passes the screen, by its own costs or these. Ties go to the first."""
        costs = self.costs if costs is None else costs
        costs = costs if allowed is None else np.where(allowed, costs, np.inf)
        if not len(costs):
            return None
        row = int(costs.argmin())
        if costs.item(row) == np.inf:
            return None
        if self.tiers is not None:
            best_tier = self.tiers[costs < np.inf].min()
            row = int(np.where(self.tiers == best_tier, costs, np.inf).argmin())
        return row

    def _refresh(self) -> None:
        table = self._table
        # The first node with links puts the nodes that have none in a tier, as well as itself.
        epoch = self._policy.epoch, len(table.topologies.values) > 1
        if self._version == table.version and self._epoch == epoch:
            return
        # Where the pod did not fit, only a gain of room can change that.
        if self._epoch == epoch and table.last_gain <= self._version:
            index = (table.stamps > self._version).nonzero()[0]
            index = index[self.costs.take(index) < _UNFIT]
        else:
            stale = self.costs < np.inf
            if self._epoch == epoch:
                stale &= table.stamps > self._version
            index = (stale | (table.gain_stamps > self._version)).nonzero()[0]
        self._version, self._epoch = table.version, epoch
        if len(index) and self._rules is not None:
            barred = feasibility.barred(table, self._rules)
            if barred is not None:
                self.costs[index] = np.inf
                index = index[~barred[index]]
        if len(index) >= _TWINNED_FROM_ROWS and self._is_alike_on_twins():
            self._price_twins_once(index)
        elif len(index):
            self._price_all(index)

    def _is_alike_on_twins(self) -> bool:
        """Whether nothing but the table's fields bears on the price."""
        cards, host = self._shape.cards, self._shape.host
        return self._policy.anonymous and not (cards.uuids or cards.excluded_uuids or host.other)

    def _price_twins_once(self, index: Ints) -> None:
        chosen = self._table.companion(Twins).among(self._table, index)
        is_chosen = chosen == index
        self._price_all(index[is_chosen])
        others, their_twins = index[~is_chosen], chosen[~is_chosen]
        for by_row in (self.costs, self.card_costs, self.tiers):
            if by_row is not None:
                by_row[others] = by_row.take(their_twins, 0)

    def _price_all(self, index: Ints) -> None:
        for rows, asks in feasibility.by_meaning(self._table, index, self._shape):
            self._price(rows, asks)

    def _price(self, rows: Rows, asks: tuple[Ask, ...]) -> None:
        shape, index = self._shape, rows.index
        if not asks and shape.needs_gpu:
            self.costs[index] = np.inf
            return
        fits = feasibility.host_fits(rows, shape.host)
        lead = self._screen_cards(rows, asks, fits) if asks else None
        unfit = len(index) - np.count_nonzero(fits)
        if unfit == len(index) or (unfit >= _NARROWED_FROM_ROWS and 4 * unfit > len(index)):
            self.costs[index] = np.inf
            if unfit < len(index):
                self._price(Rows(rows.table, index[fits]), asks)
            return

        if lead is None:
            costs = price(self._policy, Offer(rows, shape))[1]
        else:
            ask_fit, usable, _ = lead
            cards, costs = price(self._policy, Offer(rows, shape, ask_fit, usable))
            self.card_costs[index] = cards
            costs = costs + _cheapest(cards, ask_fit.least_cards)
            if (tiers := self._tiers(rows, *lead)) is not None:
                self._set_tiers(rows, tiers)
        self.costs[index] = np.where(fits, costs, _UNFIT) if unfit else costs

    def _screen_cards(
        self, rows: Rows, asks: tuple[Ask, ...], fits: Bools
    ) -> tuple[AskFit, Bools, Ints | None]:
        """Clears `fits` where the cards fall short. Returns the leading ask's cards and linkage."""
        accepted = self._shape.cards
        ask_fit = AskFit.of(rows.table, leading(asks), accepted)
        usable = ask_fit.fitting(rows)
        if ask_fit.least_cards > 1:
            fits &= usable.sum(axis=1) >= ask_fit.least_cards
        else:
            fits &= np.logical_or.reduce(usable, 1)
        linkage = ask_fit.linkage(rows, usable) if ask_fit.wants_links else None
        if linkage is not None and accepted.nvlink:
            fits &= linkage == topology.JOINED
        if needs_search(asks):
            fits &= bounds.may_fit(rows, asks, accepted)
        return ask_fit, usable, linkage

    def _tiers(
        self, rows: Rows, ask_fit: AskFit, usable: Bools, linkage: Ints | None
    ) -> Ints | None:
        if linkage is not None:
            return linkage if len(rows.table.topologies.values) > 1 else None
        if not self._policy.packs:
            return None
        if ask_fit.ask.mig is not None:
            losses: Ints = np.where(usable, ask_fit.mig_losses(rows), 1 << 40).min(axis=1)
            return losses
        if len(rows.table.topologies.values) == 1:
            return None

        def breaks_group(key: int) -> int:
            links, free = feasibility.split_key(rows.table, key)
            return bool(links and free and links.breaks_group(free))

        empty = usable & (rows.room.T == FULL_COMPUTE)
        must_open = (usable == empty).all(axis=1, keepdims=True)
        return map_distinct(feasibility.topology_keys(rows, empty & must_open), breaks_group)

    def _set_tiers(self, rows: Rows, tiers: Ints) -> None:
        if self.tiers is None:
            self.tiers = np.zeros(len(self.costs), np.int64)
        self.tiers[rows.index] = tiers


def _cheapest(cards: Floats, count: int) -> Floats:
    """For each node, the sum of that many of its lowest prices."""
    lowest: Floats = np.minimum.reduce(cards, 1) if count == 1 else np.sort(cards)[:, :count].sum(1)
    return lowest


def price(policy: Policy, offer: Offer) -> tuple[Floats, Floats]:
    """The policy's prices: by card, infinite where the ask does not fit, and by node."""
    cards, nodes = policy.prices(offer)
    if offer.ask is not None:
        cards = np.where(offer.usable, np.fmin(cards, _LARGEST_COST), _UNFIT)
    return cards, np.fmin(nodes, _LARGEST_COST)
