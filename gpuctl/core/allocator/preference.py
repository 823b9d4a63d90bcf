"""The order in which one container tries a node's cards: by price, by links and by MIG layout."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from gpuctl.core.ledger.node_state import CardUse, NodeState
from gpuctl.core.model import mig, topology
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Card
from gpuctl.core.model.request import Ask, Role

Costs = Sequence[float]
"""An ask's price on each card of the node; infinite where it does not fit even alone."""

_BORROWED = -1  # in place of a slice's loss, so that it sorts first


def best_grants(
    state: NodeState,
    links: topology.Topology | None,
    ask: Ask,
    costs: Costs,
    *,
    packs: bool,
    nvlink: bool,
) -> tuple[Grant, ...]:
    """The cards for a pod's only ask, on a node where the arrays say that it fits."""
    assert state.node is not None
    cards = state.node.cards
    if ask.count == 1 and ask.mig is None and links is None:
        return (share(ask, cards[costs.index(min(costs))]),)
    usable = sorted((i for i in range(len(cards)) if costs[i] < math.inf), key=costs.__getitem__)
    if ask.mig is not None:
        options = (
            option
            for i in usable
            for option in slices(ask, cards[i], state.use(cards[i].uuid), (), costs[i], packs=packs)
        )
        return (min(options, key=lambda option: option[0])[1],)
    chosen = next(card_sets(state, links, ask, usable, (), nvlink=nvlink))
    return tuple(share(ask, cards[i]) for i in sorted(chosen))


def share(ask: Ask, card: Card) -> Grant:
    """What the ask's container gets of a card that is not in MIG mode."""
    return Grant(
        ask.container, card.uuid, ask.memory_on(card.memory_mib), ask.compute, None, ask.role
    )


def card_sets(
    state: NodeState,
    links: topology.Topology | None,
    ask: Ask,
    usable: list[int],
    held: Collection[int],
    *,
    nvlink: bool,
) -> Iterator[Sequence[int]]:
    """Sets of positions for the ask: those that the links favour, and then every one.

    `usable` is sorted best first. `held` is the cards of the pod's other containers.
    """
    assert state.node is not None
    cards, count = state.node.cards, ask.count if ask.distinct else 1
    if count > 1 and (ask.exclusive or nvlink):
        best = 0
        for pool in ([i for i in usable if i in held], usable):
            if links and (best := links.best_set(topology.mask(pool), count, nvlink)):
                yield topology.positions(best)
        if nvlink and not best:
            return
    elif links and count == 1:
        empty = [i for i in usable if cards[i].uuid not in state.uses and i not in held]
        if empty and empty[0] == usable[0]:
            if not ask.exclusive:  # the policy chose the kind of card, and links choose which
                empty = [i for i in empty if cards[i].model == cards[usable[0]].model]
            yield [min(links.loneliest(topology.mask(empty)), key=usable.index)]
    yield from combinations(usable, count)


def slices(
    ask: Ask, card: Card, use: CardUse, own: Sequence[Grant], cost: float, *, packs: bool
) -> Iterator[tuple[tuple[float, ...], Grant]]:
    """Each slice that the ask could have on a card, with a rank; the lowest is best.

    `own` is what the pod's other containers have there. An init container may borrow from them.
    """
    if card.mig is None or (profile := mig.profile_for(card.mig, ask)) is None:
        return
    made = {grant.mig: None for grant in own if grant.mig}
    choices = list(mig.choices(card.mig, use.used_slices(card).union(made), profile))
    if ask.role is Role.INIT:
        busy = {g.mig for g in own if g.role is Role.SIDECAR or g.container == ask.container}
        choices += [(_BORROWED, s) for s in made if s.profile == profile.name and s not in busy]
    compute = card.mig.compute_of(profile)
    for loss, place in choices:
        rank = (loss, cost) if packs or loss == _BORROWED else (0, cost, loss)
        yield rank, Grant(ask.container, card.uuid, profile.memory_mib, compute, place, ask.role)
