"""Placing a workload in the room that is free now."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates, place
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.core.model.request import HostNeeds, Request
from gpuctl.objects.gpuqueues import cards
from gpuctl.scheduling.choose import choose
from gpuctl.scheduling.gang import Packer
from gpuctl.scheduling.quotas import Bound, Line
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Plan, Workload

_NO_HOST = HostNeeds(pods=0)


def admit(
    state: ClusterState,
    workload: Workload,
    nodes: Candidates | None = None,
    bound: Bound = Bound.LIMIT,
) -> Plan | None:
    """A place for enough of its pods among these nodes (default: all), by all of the rules.

    None says only that no place was found: `judge` says why, which costs more.
    """
    if not workload.is_single:
        return Packer(state, workload, bound).pack(nodes)
    (request,) = workload.requests
    verdict = state.rules.judge(request.uid)
    if verdict.refusal is not None:
        return None
    if (found := choose(state, request, nodes, verdict.excluded, bound=bound)) is None:
        return None
    unknown = {request.uid: verdict.unknown} if verdict.unknown else {}
    return Plan((Booking.of(request, found),), (), unknown)


def judge(
    state: ClusterState, request: Request, nodes: Sequence[str] | None = None
) -> Placement | Refused:
    """Where one pod would go by all of the scheduler's rules, or why it goes nowhere."""
    verdict = state.rules.judge(request.uid)
    if verdict.refusal is not None:
        return Refused(verdict.refusal, {})
    return _place(state, request, nodes, verdict.excluded)


def judge_offered(
    state: ClusterState, request: Request, offered: Sequence[str]
) -> tuple[Placement | Refused, Request]:
    """`judge`, among nodes that kube-scheduler has passed. Also returns the request as judged.

    kube-scheduler is the authority on all but the cards. CPU and memory still steer the choice, but
    a state that lags behind kube-scheduler's own never refuses a pod for them.
    """
    request = replace(request, constraints=None)
    outcome = _place(state, request, offered, None)
    if isinstance(outcome, Refused) and outcome.nearest.code.about_host:
        request = cards_only(request)
        outcome = _place(state, request, offered, None)
    return outcome, request


def cards_only(request: Request) -> Request:
    """The request without all that kube-scheduler checks."""
    return replace(request, shape=replace(request.shape, host=_NO_HOST), constraints=None)


def over_limit(state: ClusterState, line: Line, cost: int) -> str:
    """Why a queue cannot take so much more."""
    queues = state.queues
    limit, holders = queues.words(line, queues.quota(line).limit or 0), queues.holders[line]
    reserved = sum(holders.get(uid, 0) for each in state.reservations for uid in each.bookings)
    used = f"uses {cards(queues.used[line] - reserved):,} of its {limit}"
    if reserved:
        used += f", has {cards(reserved):,} reserved for pods that wait,"
    return (
        f"{queues.name_of(line)} {used} and this needs {cards(cost):,} more; "
        "wait for its pods to end, or raise the limit of that GpuQueue"
    )


def _place(
    state: ClusterState, request: Request, nodes: Sequence[str] | None, excluded: Exclusions | None
) -> Placement | Refused:
    nodes = nodes if isinstance(nodes, Candidates | None) else Candidates(nodes)
    if found := choose(state, request, nodes, excluded):
        return found
    queues, policy = state.queues, state.policies.for_request(request)
    # Choosing has searched already, and what it has shown is remembered.
    outcome = place(state.ledger, request, nodes, policy, excluded=excluded)
    if isinstance(outcome, Placement):
        costs = queues.costs(booking := Booking.of(request, outcome))
        full = [(line, costs[line]) for line in queues.passed(booking, Bound.LIMIT)]
    elif outcome.nearest.code.eviction_could_help and not queues.within(request, Bound.LIMIT):
        full = list(filter(None, queues.short(request, Bound.LIMIT).values()))
    else:
        full = []
    if full:
        return Refused(Refusal(code=Code.QUEUE, subject=over_limit(state, *full[0])), {})
    return outcome
