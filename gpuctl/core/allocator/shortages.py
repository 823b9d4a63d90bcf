"""What keeps a pod off one node, and which evictions would address it.

These are the branches and the bounds of the victim search. Whether a card has room is decided by
`card_fits`; the arithmetic here only says whom to try first, and how many must go at the least.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from gpuctl.core.ledger.card_fit import card_fits
from gpuctl.core.ledger.node_state import CardUse, NodeState
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE, Card
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, CardFilter, HostNeeds

Victims = tuple[Booking, ...]
Pool = Mapping[str, Booking]
"""The pods that may still be evicted, by UID."""


class Shortage(NamedTuple):
    """Something that the pod lacks. No plan cures it without all the victims of some remedy."""

    fewest: float
    """A lower bound on the victims that it takes; infinite if the pool cannot cure it."""
    remedies: list[Victims]
    """The most promising first."""


INCURABLE = Shortage(math.inf, [])


def harm(victims: Victims) -> tuple[float, int, int, int]:
    """Rank a set of victims.

    Highest priority first, as Kubernetes has it: no number of minor pods outweighs a major.
    """
    priorities = [victim.priority for victim in victims]
    memory_mib = sum(grant.memory_mib for victim in victims for grant in victim.grants)
    return max(priorities, default=-math.inf), len(victims), sum(priorities), memory_mib


def on_host(state: NodeState, needs: HostNeeds, pool: Pool) -> Iterator[Shortage]:
    """One shortage for each resource of the node itself that is short."""
    node, pods = state.node, list(pool.values())
    assert node is not None
    if needs.pods and (short := len(state.bookings) + needs.pods - node.max_pods) > 0:
        yield _of_amounts(pods, [(short, [1] * len(pods))])
    if needs.cpu_milli and (short := state.cpu_milli + needs.cpu_milli - node.cpu_milli) > 0:
        yield _of_amounts(pods, [(short, [pod.host.cpu_milli for pod in pods])])
    short = state.memory_bytes + needs.memory_bytes - node.memory_bytes
    if needs.memory_bytes and short > 0:
        yield _of_amounts(pods, [(short, [pod.host.memory_bytes for pod in pods])])
    if node.other_resources is None:
        return
    for name, amount in needs.other:
        if amount and (short := state.other[name] + amount - node.other_resources.get(name, 0)) > 0:
            held = [dict(pod.host.other).get(name, 0) for pod in pods]
            yield _of_amounts(pods, [(short, held)])


def on_cards(state: NodeState, ask: Ask, accepted: CardFilter, pool: Pool) -> Shortage | None:
    """What the node's cards lack for the ask.

    None if enough cards have room for the ask, leaving aside the pod's other containers.
    """
    assert state.node is not None
    missing, busy = ask.count if ask.distinct and ask.mig is None else 1, []
    for card in state.node.cards:
        code = card_fits(card, state.use(card.uuid), ask, accepted)
        missing -= code is Code.FITS
        if not missing:
            return None
        if code.eviction_could_help:
            busy.append(card)
    by_card = [_on_card(card, state.use(card.uuid), ask, pool) for card in busy]
    by_card = [shortage for shortage in by_card if shortage.remedies]
    if len(by_card) < missing:
        return INCURABLE
    by_card.sort(key=lambda shortage: (shortage.fewest, harm(shortage.remedies[0])))
    fewest = by_card[missing - 1].fewest
    if missing > 1:
        # One victim may free several cards, so it counts on each for only its part.
        parts = sorted(_part(shortage, ask) for shortage in by_card)
        fewest = max(fewest, math.ceil(sum(parts[:missing]) - 1e-6))
        by_card.sort(key=lambda shortage: _part(shortage, ask))
    firsts = [shortage.remedies[0] for shortage in by_card]
    return Shortage(fewest, firsts + [each for s in by_card for each in s.remedies[1:]])


def _part(shortage: Shortage, ask: Ask) -> float:
    pods = {pod.uid: pod for remedy in shortage.remedies for pod in remedy}.values()
    parts = sorted(1 / len({grant.uuid for grant in pod.grants}) for pod in pods)
    return sum(parts if ask.exclusive else parts[: int(shortage.fewest)])


def _on_card(card: Card, use: CardUse, ask: Ask, pool: Pool) -> Shortage:
    """The ways to make room for the ask on a card whose tenants are in its way."""
    tenants = sorted((pool[uid] for uid in use.charges if uid in pool), key=lambda pod: pod.key)
    if card.mig is not None:
        return _for_slice(card, use, ask, pool, tenants)
    if ask.exclusive or use.exclusive_pods:
        must_go = [
            uid
            for uid, each in use.charges.items()
            if ask.exclusive or each.compute >= FULL_COMPUTE
        ]
        if not all(uid in pool for uid in must_go) or (ask.exclusive and card.foreign_memory_mib):
            return INCURABLE
        return Shortage(len(must_go), [tuple(pod for pod in tenants if pod.uid in must_go)])
    held = [use.charges[pod.uid] for pod in tenants]
    amounts = [(use.slots + 1 - card.slots, [charge.slots for charge in held])]
    if wanted_mib := ask.memory_on(card.memory_mib):
        short_mib = use.memory_mib + wanted_mib - card.shareable_mib
        amounts.append((short_mib, [charge.memory_mib for charge in held]))
    if wanted_compute := max(ask.compute, card.closes_when_full):
        short_compute = use.compute + wanted_compute - FULL_COMPUTE
        amounts.append((short_compute, [charge.compute for charge in held]))
    return _of_amounts(tenants, [(short, each) for short, each in amounts if short > 0])


def _for_slice(card: Card, use: CardUse, ask: Ask, pool: Pool, tenants: list[Booking]) -> Shortage:
    profile = mig.profile_for(card.mig, ask) if card.mig else None
    assert profile is not None
    owners = {each: uid for uid, charge in use.charges.items() for each in charge.slices}
    remedies: list[Victims] = []
    for in_the_way in mig.obstacles(profile, use.used_slices(card)):
        holders = dict.fromkeys(owners.get(each, "") for each in in_the_way)
        if not holders:  # the place is free, so it is a slot or the profile's maximum that is short
            remedies += [(pod,) for pod in tenants]
        elif all(uid in pool for uid in holders):
            remedies.append(tuple(pool[uid] for uid in holders))
    remedies.sort(key=lambda remedy: harm(remedy)[1:])
    return Shortage(len(remedies[0]), remedies) if remedies else INCURABLE


def _of_amounts(pods: list[Booking], amounts: list[tuple[int, list[int]]]) -> Shortage:
    """The shortage of some amounts, each given as what is short and what each pod would free."""
    fewest = max(_fewest(short, freed) for short, freed in amounts)
    if fewest == math.inf:
        return INCURABLE
    relief = [sum(min(freed[i] / short, 1) for short, freed in amounts) for i in range(len(pods))]
    order = sorted(range(len(pods)), key=lambda i: (-relief[i], harm((pods[i],))))
    useful = [pods[i] for i in order if relief[i]]
    # Taking all but the last at once keeps the search shallow, and the last is then chosen well.
    head_start = [tuple(useful[: int(fewest) - 1])] if fewest > 2 else []
    return Shortage(fewest, [*head_start, *((pod,) for pod in useful)])


def _fewest(short: int, freed: Iterable[int]) -> float:
    totals = enumerate(accumulate(sorted(freed, reverse=True)), 1)
    return next((count for count, total in totals if total >= short), math.inf)
