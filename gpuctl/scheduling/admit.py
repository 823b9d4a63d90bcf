"""Placing a workload in the room that is free now."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates, find, place
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.refusal import Refused
from gpuctl.core.model.request import HostNeeds, Request
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.state import ClusterState

_NO_HOST = HostNeeds(pods=0)


def admit(state: ClusterState, workload: Workload, nodes: Candidates | None = None) -> Plan | None:
    """A place for every pod among these nodes (default: all), by all of the scheduler's rules.

    None says only that no place was found: `judge` says why, which costs more.
    """
    first, *others = workload.requests
    if not others:
        return _admit_one(state, first, nodes, WorkBudget())
    plans, budget = [], WorkBudget()
    with state.ledger.trial():
        for request in workload.requests:
            if (plan := _admit_one(state, request, nodes, budget)) is None:
                return None
            state.ledger.book(plan.bookings[0])
            plans.append(plan)
    unknown = {uid: rules for plan in plans for uid, rules in plan.unknown.items()}
    return Plan(tuple(plan.bookings[0] for plan in plans), unknown=unknown)


def _admit_one(
    state: ClusterState, request: Request, nodes: Candidates | None, budget: WorkBudget
) -> Plan | None:
    verdict = state.rules.judge(request.uid)
    if verdict.refusal is not None:
        return None
    policy = state.policies.for_request(request)
    found = find(state.ledger, request, nodes, policy, excluded=verdict.excluded, budget=budget)
    if found is None:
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
    policy = state.policies.for_request(request)
    return place(state.ledger, request, nodes, policy, excluded=verdict.excluded)


def judge_offered(
    state: ClusterState, request: Request, offered: Sequence[str]
) -> tuple[Placement | Refused, Request]:
    """`judge`, among nodes that kube-scheduler has passed. Also returns the request as judged.

    kube-scheduler is the authority on all but the cards. CPU and memory still steer the choice, but
    a state that lags behind kube-scheduler's own never refuses a pod for them.
    """
    request, policy = replace(request, constraints=None), state.policies.for_request(request)
    outcome = place(state.ledger, request, offered, policy)
    if isinstance(outcome, Refused) and outcome.nearest.code.about_host:
        request = cards_only(request)
        outcome = place(state.ledger, request, offered, policy)
    return outcome, request


def cards_only(request: Request) -> Request:
    """The request without all that kube-scheduler checks."""
    return replace(request, shape=replace(request.shape, host=_NO_HOST), constraints=None)
