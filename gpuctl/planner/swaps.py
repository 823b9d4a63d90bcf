"""Keeping a node of the fleet wherever a draft would remove it and buy its like."""

from collections import Counter, defaultdict

from gpuctl.planner.fleet import Fleet, Offering, Slot
from gpuctl.planner.simulation import Draft


def without_swaps(fleet: Fleet, draft: Draft) -> Draft:
    """The same draft, in which such a node takes the pods that were meant for the new one."""
    removed: dict[Offering | None, list[str]] = defaultdict(list)
    for name in draft.removed:
        removed[fleet.offering_of.get(name)].append(name)
    arriving: dict[str, list[tuple[str, Slot]]] = defaultdict(list)
    for uids, slots in draft.assignments:
        for uid, slot in zip(uids, slots, strict=False):
            if slot.node in draft.bought and uid in fleet.homes:
                arriving[slot.node].append((uid, slot))
    kept: dict[str, tuple[str, dict[int, int]]] = {}
    for new, offering in draft.bought.items():
        if alike := removed[offering]:
            sources = Counter(fleet.homes[uid].node for uid, _ in arriving[new])
            alike.remove(old := max(alike, key=sources.__getitem__))
            kept[new] = old, _card_order(fleet, old, arriving[new])
    if not kept:
        return draft

    def on_kept(slot: Slot) -> Slot:
        if slot.node not in kept:
            return slot
        old, order = kept[slot.node]
        return Slot(old, tuple(sorted(order[position] for position in slot.cards)))

    staying = {old for old, _ in kept.values()}
    return Draft(
        {name: offering for name, offering in draft.bought.items() if name not in kept},
        [name for name in draft.removed if name not in staying],
        [(uids, list(map(on_kept, slots))) for uids, slots in draft.assignments],
    )


def _card_order(fleet: Fleet, old: str, arriving: list[tuple[str, Slot]]) -> dict[int, int]:
    """For each card of the new node, one of the old node's, so that its own pods can stay."""
    cards = fleet.nodes[old].cards
    if len({(card.model, card.memory_mib, card.mig) for card in cards}) > 1:
        return {position: position for position in range(len(cards))}
    order: dict[int, int] = {}
    for uid, slot in arriving:
        if (home := fleet.homes[uid]).node == old:
            held = {grant.uuid for grant in home.grants}
            positions = [n for n, card in enumerate(cards) if card.uuid in held]
            for planned, position in zip(slot.cards, positions, strict=False):
                if planned not in order and position not in order.values():
                    order[planned] = position
    free = iter([n for n in range(len(cards)) if n not in order.values()])
    return {n: order[n] if n in order else next(free) for n in range(len(cards))}
