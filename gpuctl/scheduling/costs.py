"""What a pod counts as, in parts of a card, towards its queue, its share and its bill."""

import functools
from collections.abc import Mapping

from gpuctl.core.ledger.card_fit import Kind, kind_fits
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Booking, charges, peak
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Shape
from gpuctl.objects.gpuqueues import CARD


def cost_by_model(booking: Booking, node: Node | None) -> Mapping[str, int]:
    """In millionths of a card: on each card, the larger of its memory and compute fractions."""
    by_uuid = {card.uuid: card for card in node.cards} if node else {}
    found: dict[str, int] = {}
    for charge in charges(booking.grants):
        model, size_mib = (c.model, c.memory_mib) if (c := by_uuid.get(charge.uuid)) else ("", 0)
        found[model] = found.get(model, 0) + _cost(charge.memory_mib, charge.compute, size_mib)
    return found


def _cost(memory_mib: int, compute: int, card_mib: int) -> int:
    # Rounded down, or three thirds would be more than a card.
    return max(memory_mib * CARD // card_mib if card_mib else 0, compute * CARD // FULL_COMPUTE)


@functools.lru_cache(maxsize=16_384)
def least_cost(shape: Shape, kind: Kind) -> int | None:
    """What the pod costs at the least on cards of this kind. None if it cannot use them."""
    memory, compute = [], []
    for ask in shape.asks or next((asks for _, asks in shape.foreign), ()):
        code, wanted_mib = kind_fits(kind, ask, shape.cards)
        if code is Code.FITS:
            profile = mig.profile_for(kind.mig, ask) if kind.mig else None
            percent = kind.mig.compute_of(profile) if kind.mig and profile else ask.compute
            memory.append((ask.role, wanted_mib * ask.count))
            compute.append((ask.role, percent * ask.count))
    return _cost(peak(memory), peak(compute), kind.memory_mib) if memory else None


@functools.lru_cache(maxsize=4096)
def least_by_model(shape: Shape, kinds: tuple[Kind, ...]) -> tuple[tuple[str, int], ...]:
    """The models among these kinds that the pod can use, each with its least cost."""
    least: dict[str, int] = {}
    for kind in kinds:
        if (cost := least_cost(shape, kind)) is not None:
            least[kind.model] = min(cost, least.get(kind.model, cost))
    return tuple(least.items())
