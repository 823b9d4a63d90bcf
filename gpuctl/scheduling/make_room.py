"""Moving pods to make room for one that waits."""

from collections.abc import Mapping

from msgspec import Struct

from gpuctl.core.allocator import preemption
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.allocator.preemption import Victims, plan_preemption
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.request import Request
from gpuctl.objects.ties import Tie
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.move_rules import MoveRules
from gpuctl.scheduling.moves import Move, Mover, largest_first, usable_rows
from gpuctl.scheduling.reservations import Owner
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import NoPlan, Workload

ROOM_STEPS = 200_000


class Rearrangement(Struct, frozen=True):
    """Make these moves, in this order, and the waiting pod fits there."""

    booking: Booking
    moves: tuple[Move, ...]


class NoRoom(NoPlan, frozen=True):
    """No moves were found."""

    in_the_way: tuple[tuple[Booking, Tie], ...] = ()
    """Pods that must stay, among those whose leaving would make room."""


def make_room(
    state: ClusterState,
    request: Request,
    *,
    pinned: Mapping[Owner, Tie] | None = None,
    budget: WorkBudget | None = None,
    rules: MoveRules | None = None,
) -> Rearrangement | NoRoom:
    """The fewest pods of one node to move so that the request fits. The state is left as it was."""
    budget, rules = budget or WorkBudget(ROOM_STEPS), rules or MoveRules(state)
    search = _Search(mover := Mover(state, budget, pinned=pinned, rules=rules), request)
    if (found := search.victims(movable=True)) and (plan := search.attempt(found)[1]):
        return plan
    ran_out = mover.budget.ran_out
    ties = ((each, mover.tie(each.uid)) for each in search.victims(movable=False))
    return NoRoom(ran_out, tuple((each, tie) for each, tie in ties if tie))


class _Search:
    """A move is a preemption whose victims find another place, and to which priority is nothing."""

    def __init__(self, mover: Mover, request: Request) -> None:
        self.mover, self._state, self._request = mover, mover.state, request
        self._rows = usable_rows(mover.state)

    def victims(self, *, movable: bool) -> Victims:
        """The fewest whose leaving makes room: of those that can be rehoused, or else of all."""
        state, request = self._state, self._request

        def may_evict(booking: Booking) -> bool:
            if movable:
                return self.mover.tie(booking.uid) is None
            return not state.pods[booking.uid].belongs_to_node

        def permitted(victims: Victims) -> bool:
            enough, plan = self.attempt(victims) if movable and victims else (False, None)
            return plan is not None or not enough

        found = plan_preemption(
            state.ledger,
            request,
            state.policies.for_request(request),
            may_evict=may_evict,
            permitted=permitted,
            by_priority=False,
            excluded=lambda: state.rules.judge(request.uid).excluded,
            budget=self.mover.budget,
        )
        return found.victims if isinstance(found, preemption.Preemption) else ()

    def attempt(self, victims: Victims) -> tuple[bool, Rearrangement | None]:
        """Whether their leaving makes room, and the whole plan if they can also be rehoused."""
        ledger, mover, node = self._state.ledger, self.mover, victims[0].node
        with ledger.trial():
            for each in victims:
                ledger.release(each.uid)
            if (wanted := self._admit(node)) is None:
                return False, None
        proposed = []
        with ledger.trial():
            ledger.book(wanted)  # over its victims, so that none of them takes its room
            for each in sorted(victims, key=largest_first):
                if (move := mover.move(each.uid, self._rows)) is None:
                    return True, None
                proposed.append(move)
        with ledger.trial():  # as it will really go, with the waiting pod last
            moves = tuple(filter(None, (mover.move_to(each.after) for each in proposed)))
            wanted = self._admit(node) if len(moves) == len(proposed) else None
        return True, Rearrangement(wanted, moves) if wanted else None

    def _admit(self, node: str) -> Booking | None:
        plan = admit(self._state, Workload((self._request,)), Candidates((node,)))
        return plan.bookings[0] if plan else None
