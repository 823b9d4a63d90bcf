"""What a node is called in a price list."""

import re
from collections import Counter

from gpuctl.core.model.inventory import Card, Node
from gpuctl.hardware.models import models_named
from gpuctl.objects.capacity import instance_type_of

_ANY_CARDS = re.compile(r"(n1|custom)-.*|k3s|rke2|k0s|vsphere-vm\..*")
"""Instance types to which any cards can be attached, or that name only a distribution."""


def type_of(node: Node) -> str:
    """Its instance type, with its cards if that does not fix them, or else just its cards."""
    label, cards = instance_type_of(node.labels), cards_of(node)
    if label and cards and takes_any_cards(label):
        return f"{label}+{cards}"
    return label or cards or "cpu"


def takes_any_cards(instance_type: str) -> bool:
    return bool(_ANY_CARDS.fullmatch(instance_type))


def cards_of(node: Node) -> str:
    """As in ``8xH100``. Blank for a node with none."""
    return "+".join(f"{n}x{model}" for model, n in Counter(map(_short, node.cards)).items())


def card_names(node: Node) -> list[str]:
    """The ways to name its cards, the most exact first, as in ``8xA100-80GB``."""
    if len({card.model for card in node.cards}) != 1:
        return [cards_of(node)] if node.cards else []
    card, count = node.cards[0], len(node.cards)
    known = models_named(card.model)
    total_mib = card.memory_mib + card.reserved_mib
    nearest = sorted(known, key=lambda each: abs(each.total_mib - total_mib))[:1]
    sizes = [f"{cards_of(node)}-{round(each.total_mib / 1024)}GB" for each in nearest]
    chips = [f"{count}x{each.chip}" for each in nearest]
    return [f"{count}x{card.model}", *sizes, cards_of(node), *chips]


def _short(card: Card) -> str:
    words = [w for w in re.split(r"[\s_-]+", card.model) if w.casefold() not in ("nvidia", "tesla")]
    known = models_named(card.model) if len(words) > 1 else []
    return known[0].chip.upper() if known else "-".join(words) or "GPU"
