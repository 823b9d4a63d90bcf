"""As few neighbours as possible."""

from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.policies.base import Offer, Policy


class Spread(Policy):
    """The emptiest card, then the node with fewest GPU pods, then the one with most free CPU."""

    name = "spread"
    packs = False

    def card_costs(self, offer: Offer) -> Floats:
        return offer.tenants * 0.01 - offer.free_percent

    def node_costs(self, offer: Offer) -> Floats:
        costs: Floats = offer.tenants.sum(axis=1) * 1e-5 + 1e-3 / (1000 + offer.free_cpu_milli)
        return costs
