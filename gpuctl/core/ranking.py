"""What each node would cost for one shape of pod, kept from one decision to the next.

A decision is then one `argmin`, and only the nodes that changed since are priced again.
"""

import numpy as np

from gpuctl.core import screen, topology
from gpuctl.core import table as fields
from gpuctl.core.fit import Constraints
from gpuctl.core.inventory import FULL_COMPUTE
from gpuctl.core.policies import Offer, Policy
from gpuctl.core.refusal import Code
from gpuctl.core.request import Ask, Request, Shape
from gpuctl.core.screen import Rows, Sieve
from gpuctl.core.table import Bools, Floats, Ints, Table, map_distinct

_LARGEST_COST = 1e300  # a policy's infinity or NaN is a high price, never a refusal


class Ranking:
    """`costs` is infinite where the pod does not fit. A lower tier beats any cost."""

    def __init__(self, table: Table, shape: Shape, rules: Constraints | None, policy: Policy):
        rows, _, width = table.cards.shape
        self.costs: Floats = np.full(rows, np.inf)
        self.card_costs: Floats = np.empty((rows, width))  # for the leading ask
        self.tiers: Ints | None = None
        self._table, self._shape, self._rules, self._policy = table, shape, rules, policy
        self._version = 0
        self._epoch = policy.epoch

    @staticmethod
    def of(table: Table, request: Request, policy: Policy) -> "Ranking":
        key = (request.shape, request.constraints, policy)
        ranking = table.derived(key, lambda: Ranking(table, *key))
        ranking._refresh()
        return ranking

    def cheapest(self, allowed: Bools | None) -> int | None:
        """The best row that passes the screen; ties go to the first."""
        costs = self.costs if allowed is None else np.where(allowed, self.costs, np.inf)
        if not len(costs):
            return None
        row = int(costs.argmin())
        if costs[row] == np.inf:
            return None
        if self.tiers is not None:
            best_tier = self.tiers[costs < np.inf].min()
            row = int(np.where(self.tiers == best_tier, costs, np.inf).argmin())
        return row

    def strike(self, row: int) -> None:
        """The row passed the screen but does not fit. It stays out until it changes."""
        self.costs[row] = np.inf

    def _refresh(self) -> None:
        table = self._table
        if self._epoch != self._policy.epoch:
            self._epoch, self._version = self._policy.epoch, 0
        if self._version != table.version:
            stale = (table.stamps > self._version).nonzero()[0]
            if len(stale):
                for rows, asks in screen.by_meaning(table, stale, self._shape):
                    self.costs[rows.index] = self._price(rows, asks)
            self._version = table.version

    def _price(self, rows: Rows, asks: tuple[Ask, ...]) -> Floats:
        shape = self._shape
        if shape.needs_gpu and not asks:
            return np.full(len(rows.index), np.inf)
        fits = np.ones(len(rows.index), np.bool_)
        for _, _, wanted, free in screen.host_limits(rows, shape.host):
            fits &= free >= wanted
        if self._rules is not None:
            fits &= screen.constraint_codes(rows.table, self._rules)[rows.index] == Code.FITS
        if not asks:
            offer = Offer(rows, shape, None, np.zeros_like(rows.cards[:, fields.KIND]))
            return np.where(fits, np.fmin(self._policy.node_costs(offer), _LARGEST_COST), np.inf)

        lead = leading(asks)
        for ask in asks:
            sieve = Sieve.of(rows.table, ask, shape.cards)
            usable = sieve.fitting(rows)
            if len(asks) > 1:
                fits &= usable.sum(axis=1) >= sieve.least_cards
            linkage = sieve.linkage(rows, usable) if sieve.wants_links else None
            if linkage is not None and shape.cards.nvlink:
                fits &= linkage == topology.JOINED
            if ask is lead:
                costs = self._price_lead(rows, sieve, usable)
                self._set_tiers(rows, self._tiers(rows, sieve, usable, linkage))
        if len(asks) > 1:
            fits &= screen.may_fit_together(rows, asks)
        return np.where(fits, costs, np.inf)

    def _price_lead(self, rows: Rows, sieve: Sieve, usable: Bools) -> Floats:
        offer = make_offer(rows, self._shape, sieve)
        cards = self.card_costs[rows.index] = price_cards(self._policy, offer, usable)
        count = sieve.least_cards
        if count > cards.shape[1]:
            return np.full(len(cards), np.inf)
        cheapest = cards.min(axis=1) if count == 1 else np.sort(cards)[:, :count].sum(axis=1)
        costs: Floats = cheapest + np.fmin(self._policy.node_costs(offer), _LARGEST_COST)
        return costs

    def _tiers(self, rows: Rows, sieve: Sieve, usable: Bools, linkage: Ints | None) -> Ints | None:
        if linkage is not None:
            return linkage if len(rows.table.topologies.values) > 1 else None
        if not self._policy.packs:
            return None
        if sieve.ask.mig is not None:
            losses: Ints = np.where(usable, sieve.mig_losses(rows), 1 << 40).min(axis=1)
            return losses
        if len(rows.table.topologies.values) == 1:
            return None

        def breaks_group(key: int) -> int:
            links, free = screen.split_key(rows.table, key)
            return bool(links and free and links.breaks_group(free))

        empty = usable & (rows.cards[:, fields.ROOM] == FULL_COMPUTE)
        must_open = (usable == empty).all(axis=1, keepdims=True)
        return map_distinct(screen.topology_keys(rows, empty & must_open), breaks_group)

    def _set_tiers(self, rows: Rows, tiers: Ints | None) -> None:
        if tiers is None:
            return
        if self.tiers is None:
            self.tiers = np.zeros(len(self.costs), np.int64)
            # Rows priced before any node had links were unlinked, and so may belong in a tier.
            if len(rows.index) < len(rows.table.rows) and self._version:
                self._version = 0
                self._refresh()
        self.tiers[rows.index] = tiers


def leading(asks: tuple[Ask, ...]) -> Ask:
    """The container by which a pod is priced: its largest."""
    return asks[0] if len(asks) == 1 else max(asks, key=size_of)


def size_of(ask: Ask) -> tuple[int, int, int]:
    return ask.count * ask.exclusive, ask.memory_on(1 << 15) * ask.count, ask.compute


def make_offer(rows: Rows, shape: Shape, sieve: Sieve) -> Offer:
    return Offer(rows, shape, sieve.ask, sieve.wanted_mib[rows.cards[:, fields.KIND]])


def price_cards(policy: Policy, offer: Offer, usable: Bools) -> Floats:
    return np.where(usable, np.fmin(policy.card_costs(offer), _LARGEST_COST), np.inf)
