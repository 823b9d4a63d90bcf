"""Bookings that the cards cannot honour."""

from collections.abc import Iterator
from itertools import combinations

from msgspec import Struct

from gpuctl.core.ledger.node_state import CardUse, NodeState
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE, Card


class Overbooking(Struct, frozen=True):
    node: str
    uuid: str
    problem: str
    pods: tuple[str, ...]
    """As ``namespace/name``."""


def overbookings(books: NodeState) -> list[Overbooking]:
    """Each card of a node that is promised more than it has, or that no longer exists."""
    if books.node is None:
        return []
    cards = {card.uuid: card for card in books.node.cards}
    found = []
    for uuid, use in sorted(books.uses.items()):
        problems = _problems(cards[uuid], use) if uuid in cards else ["the node has no such card"]
        for problem in problems:
            pods = tuple(sorted(books.bookings[uid].key for uid in use.charges))
            found.append(Overbooking(books.node.name, uuid, problem, pods))
    return found


def is_overbooked(books: NodeState, booking: Booking) -> bool:
    """Whether any of the `overbookings` is on a card that this booking has."""
    if books.node is None:
        return False
    for grant in booking.grants:
        if (use := books.uses.get(grant.uuid)) is not None:
            card = next((each for each in books.node.cards if each.uuid == grant.uuid), None)
            if card is None or any(_problems(card, use)):
                return True
    return False


def _problems(card: Card, use: CardUse) -> Iterator[str]:
    if card.memory_mib and use.memory_mib > card.memory_mib:
        yield f"{use.memory_mib} MiB are booked of {card.memory_mib}"
    if use.compute > FULL_COMPUTE:
        yield f"{use.compute} compute is booked of {FULL_COMPUTE}"
    elif use.exclusive_pods and len(use.charges) > 1:
        yield "a pod that booked the whole card shares it"
    if use.slots > card.slots:
        yield f"{use.slots} containers use its {card.slots} slots"
    slices = use.slices
    if card.mig is None:
        if slices:
            yield "slices are booked, but it is not in MIG mode"
        return
    if any(not charge.slices for charge in use.charges.values()):
        yield "a share is booked, but it is in MIG mode"
    for each in slices:
        if not mig.is_legal(card.mig, each):
            yield f"it has no {each.profile} slice at {each.start}"
    for profile in card.mig.profiles:
        if mig.instances_left(profile, slices) < 0:
            yield f"more than {profile.max_count} {profile.name} slices are booked"
    for one, other in combinations(slices, 2):
        if mig.span(one) & mig.span(other):
            yield f"{one.profile} at {one.start} overlaps {other.profile} at {other.start}"
