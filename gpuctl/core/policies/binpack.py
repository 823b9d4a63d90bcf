"""Tightest fit."""

from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.policies.base import Offer, Policy


class Binpack(Policy):
    """The card left with least room, then the fullest node, then the smallest card."""

    name = "binpack"

    def card_costs(self, offer: Offer) -> Floats:
        # Room is measured in the unit of the request: MiB, or else percent of the card.
        if offer.ask is None or offer.ask.memory_mib is None:
            left = offer.free_percent.round() - offer.wanted_compute
        else:
            left = offer.free_memory_mib - offer.wanted_memory_mib + offer.free_compute / 200
        return left + offer.memory_mib * 1e-13

    def node_costs(self, offer: Offer) -> Floats:
        costs: Floats = offer.free_percent.sum(axis=1) * 1e-6
        return costs
