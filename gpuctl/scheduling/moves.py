"""Moving pods to make room for one that waits."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.allocator.placement import place
from gpuctl.core.allocator.victims import Victims, plan_preemption
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Policy

_PLANS_TRIED = 25


class Move(Struct, frozen=True):
    before: Booking
    after: Booking


class Rearrangement(Struct, frozen=True):
    placement: Placement
    moves: tuple[Move, ...]


def relocate(
    ledger: Ledger,
    leaving: Iterable[Booking],
    requests: Mapping[str, Request],
    policy: Policy,
    candidates: Sequence[str] | None = None,
) -> list[Move] | None:
    """Book pods that were released somewhere else, largest first. On failure nothing is booked."""
    moves: list[Move] = []
    for before in sorted(leaving, key=_size, reverse=True):
        outcome = place(ledger, requests[before.uid], candidates, policy)
        if not isinstance(outcome, Placement):
            for move in moves:
                ledger.release(move.after.uid)
            return None
        moves.append(Move(before, Booking.of(requests[before.uid], outcome)))
        ledger.book(moves[-1].after)
    return moves


def _size(booking: Booking) -> tuple[int, int, int]:
    grants = booking.grants
    return len(grants), sum(g.memory_mib for g in grants), sum(g.compute for g in grants)


def make_room(
    ledger: Ledger,
    request: Request,
    movable: Mapping[str, Request],
    policy: Policy,
    candidates: Sequence[str] | None = None,
) -> Rearrangement | None:
    """The fewest pods of one node to move so that the request fits, and where they all fit too."""
    # A move is a preemption whose victims find another place, and to which priority is nothing.
    planning, trial = ledger.fork(), ledger.fork()
    for booking in ledger.bookings():
        planning.book(replace(booking, priority=0 if booking.uid in movable else 1))
    urgent = replace(request, priority=1)

    def attempt(victims: Victims) -> tuple[bool, Rearrangement | None]:
        """Whether their leaving makes room, and the whole plan if they can also be rehoused."""
        originals = [booking for each in victims if (booking := trial.release(each.uid))]
        outcome, moves = place(trial, request, [victims[0].node], policy), None
        if isinstance(outcome, Placement):
            trial.book(Booking.of(request, outcome))
            moves = relocate(trial, originals, movable, policy, candidates)
            trial.release(request.uid)
        for booking in originals:
            trial.book(booking)
        if isinstance(outcome, Placement) and moves is not None:
            return True, Rearrangement(outcome, tuple(moves))
        return isinstance(outcome, Placement), None

    def permitted(victims: Victims) -> bool:
        enough, plan = attempt(victims) if victims else (False, None)
        return plan is not None or not enough

    names = [node.name for node in ledger.nodes()] if candidates is None else list(candidates)
    for _ in range(_PLANS_TRIED):
        found = plan_preemption(planning, urgent, policy, names, permitted)
        if found is None or not found.victims:
            break
        if plan := attempt(found.victims)[1]:
            return plan
        names.remove(found.placement.node)
    return None
