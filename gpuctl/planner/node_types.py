"""What a node is called in a price list, and what it costs."""

import re
from collections import Counter

from gpuctl.core.model.inventory import Card, Node
from gpuctl.errors import InputError
from gpuctl.hardware.models import models_named
from gpuctl.planner.prices import ON_DEMAND, SPOT, Price, Prices, capacity_named, spelling
from gpuctl.text import listed

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_CAPACITY_LABELS = (
    "karpenter.sh/capacity-type",
    "eks.amazonaws.com/capacityType",
    "kubernetes.azure.com/scalesetpriority",
)
_SPOT_LABELS = {
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("node.kubernetes.io/lifecycle", "spot"),
}


def type_of(node: Node) -> str:
    """Its instance type, or else its cards, as in ``8xH100``."""
    return _names(node)[0]


def capacity_type_of(node: Node) -> str:
    if not _SPOT_LABELS.isdisjoint(node.labels.items()):
        return SPOT
    return capacity_named(next(filter(None, map(node.labels.get, _CAPACITY_LABELS)), ON_DEMAND))


def _short(card: Card) -> str:
    words = [w for w in re.split(r"[\s_-]+", card.model) if w.casefold() not in ("nvidia", "tesla")]
    known = models_named(card.model) if len(words) > 1 else []
    return known[0].chip.upper() if known else "-".join(words) or "GPU"


def _names(node: Node) -> list[str]:
    label = node.labels.get(INSTANCE_TYPE) or node.labels.get("beta.kubernetes.io/instance-type")
    cards = "+".join(f"{n}x{model}" for model, n in Counter(map(_short, node.cards)).items())
    return [label] if label else [cards or "cpu"]


def _listed_as(node: Node) -> list[str]:
    """A row may name the cards more exactly, as in ``8xA100-80GB``, and then comes first."""
    names = _names(node)
    if INSTANCE_TYPE in node.labels or len({card.model for card in node.cards}) != 1:
        return names
    card, known = node.cards[0], models_named(node.cards[0].model)
    sizes = [f"{names[0]}-{round(each.total_mib / 1024)}GB" for each in known[:1]]
    chips = [f"{len(node.cards)}x{each.chip}" for each in known[:1]]
    return [f"{len(node.cards)}x{card.model}", *sizes, *names, *chips]


def rows_for(node: Node) -> list[str]:
    """The `spelling` of each type that could price it."""
    return list(map(spelling, _listed_as(node)))


def prices_of(nodes: list[Node], prices: Prices | None, warnings: list[str]) -> dict[str, Price]:
    """By node. With no list a card costs 1. Only a node with no GPU may lack a price."""
    found, missing, dearer = {}, set(), set()
    for node in nodes:
        capacity_type = capacity_type_of(node)
        price = prices.find(_listed_as(node), capacity_type) if prices else None
        if price is None and prices and node.cards:
            missing.add(type_of(node) + f" ({capacity_type})" * (capacity_type != ON_DEMAND))
        if price and price.capacity_type not in ("", capacity_type):
            dearer.add(f"{type_of(node)} ({capacity_type})")
        found[node.name] = price or Price(type_of(node), "", len(node.cards))
    if prices and missing:
        raise InputError(
            f"{prices.label} has no price for {listed(sorted(missing), 20)}; add a row for each"
        )
    if dearer:
        warnings.append(
            f"{listed(sorted(dearer), 5)}: it has no row, so its on-demand price counts"
        )
    return found
