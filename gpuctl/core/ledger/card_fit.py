"""Whether a request fits a card: the one rule, for one card at a time.

`gpuctl.core.feasibility` answers the same question for all cards at once, and is tested against it.
"""

from collections.abc import Sequence

from msgspec import Struct

from gpuctl.core.ledger.node_state import CardUse
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Grant, charges
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Mig, Node
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, CardFilter

_ANY_CARD = CardFilter()


def card_in_service(card: Card) -> bool:
    """Whether the card itself may take new pods, whatever the state of its node."""
    return card.healthy and not card.disabled


def in_service(node: Node, card: Card) -> bool:
    """Whether the card is on offer to ordinary pods: both it and its node are open."""
    return node.ready and node.cards_ready and not node.cordoned and card_in_service(card)


class Kind(Struct, frozen=True):
    """What a card is, apart from what is booked on it. A cluster has few kinds."""

    model: str = ""
    memory_mib: int = 0
    in_service: bool = False
    hard_limit: bool = False
    mig: Mig | None = None
    whole_only: bool = False
    by_dra: bool = False

    @classmethod
    def of(cls, card: Card) -> "Kind":
        return cls(
            card.model,
            card.memory_mib,
            card_in_service(card),
            card.mig is not None or card.enforcement == "cgroup",
            card.mig and Mig(card.mig.profiles, (), card.mig.compute_slices),
            card.whole_only,
            card.by_dra,
        )


def card_fits(card: Card, use: CardUse, ask: Ask, accepted: CardFilter = _ANY_CARD) -> Code:
    """`Code.FITS` if the card has room for one of the ask's shares or slices, or else why not."""
    code, wanted_mib = kind_fits(Kind.of(card), ask, accepted)
    if code is not Code.MODEL and not accepted.accepts_uuid(card.uuid):
        return Code.CARD_EXCLUDED
    if code is not Code.FITS:
        return code
    if card.mig is not None and (profile := mig.profile_for(card.mig, ask)):
        used = use.used_slices(card)
        if not mig.open_places(profile, used):
            fragmented = mig.is_fragmented(card.mig, used, profile)
            return Code.MIG_FRAGMENTED if fragmented else Code.MIG_FULL
        return Code.FITS if use.compute_room(card) >= 0 else Code.GPU_SLOTS
    return _room_for(card, use, ask, wanted_mib)


def kind_fits(kind: Kind, ask: Ask, accepted: CardFilter) -> tuple[Code, int]:
    """Whether an empty card of this kind could take the ask, and the MiB that it would take."""
    if not accepted.accepts_model(kind.model):
        return Code.MODEL, 0
    if kind.by_dra and accepted.no_claim:
        return Code.HAND_OFF, 0
    if ask.mig is not None:
        profile = mig.profile_for(kind.mig, ask) if kind.mig else None
        if profile is None:
            return Code.MIG_PROFILE, 0
        wanted_mib = profile.memory_mib
    else:
        wanted_mib = ask.memory_on(kind.memory_mib)
        if kind.mig is not None:
            return Code.MIG_ONLY, wanted_mib
        if kind.whole_only and not ask.exclusive:
            return Code.WHOLE_ONLY, wanted_mib
        if accepted.hard_limit and not kind.hard_limit and not ask.exclusive:
            return Code.HARD_LIMIT, wanted_mib
        if wanted_mib > kind.memory_mib:
            return Code.TOO_LARGE, wanted_mib
    return Code.FITS if kind.in_service else Code.UNHEALTHY, wanted_mib


def _room_for(card: Card, use: CardUse, ask: Ask, wanted_mib: int) -> Code:
    """Whether the tenants leave room for a share, and if not, the amount that is short."""
    room, free_mib = use.compute_room(card), use.free_memory_mib(card)
    if ask.exclusive:
        return Code.FITS if room == FULL_COMPUTE else Code.NO_FREE_CARD
    if room < 0:
        taken = use.is_taken(card) or (not free_mib and use.compute >= FULL_COMPUTE)
        return Code.NO_FREE_CARD if taken else Code.GPU_SLOTS
    # Where memory merely follows from a percentage, compute is what the user wrote.
    if wanted_mib > free_mib and (ask.memory_mib is not None or room >= ask.compute):
        return Code.GPU_MEMORY
    return Code.FITS if room >= ask.compute else Code.GPU_COMPUTE


def fit_together(card: Card, use: CardUse, grants: Sequence[Grant]) -> bool:
    """Whether one pod's grants on a card, each of which fits it alone, also fit it together.

    They are in spec order, init containers first, and their slices do not overlap.
    """
    (charge,) = charges(grants)
    if use.slots + charge.slots > card.slots:
        return False
    if charge.slices:
        return True
    if charge.compute > use.compute_room(card):
        return False
    free_mib = use.free_memory_mib(card)
    if charge.memory_mib <= free_mib:
        return True
    # Only a container that has the whole card may count the card's idle memory as its own.
    shares = [grant for grant in grants if grant.compute < FULL_COMPUTE]
    return charge.memory_mib <= card.memory_mib and all(
        each.memory_mib <= free_mib for each in charges(shares)
    )
