"""The filter and prioritize verbs. They write nothing to the cluster."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates, rank, refusal_codes
from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.refusal import Code, Refused
from gpuctl.core.model.request import Request
from gpuctl.errors import RunError
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import has_soft_preferences
from gpuctl.scheduling.actions.fit import fit_at, inherit
from gpuctl.scheduling.actions.preempt import may_preempt
from gpuctl.scheduling.admit import cards_only, judge_offered
from gpuctl.scheduling.pods import Offered, PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import as_seen_by, displace, workload_of, yielding
from gpuctl.scheduling.reservations import Reason, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload
from gpuctl.server.driver import Driver
from gpuctl.server.extender.holds import Holds
from gpuctl.server.extender.permit import Permit

_TOP_SCORE = 10


class Verdict(Struct):
    """Filter's answer."""

    outcome: str
    """`placed`, `invalid`, or the label of the nearest refusal."""
    nodes: Sequence[str] = ()
    failed: dict[str, str] = {}
    """Reasons by node, where evictions could help."""
    unresolvable: dict[str, str] = {}


class Filter:
    """Gives a pod its reservation, or makes one among the nodes that kube-scheduler has passed.

    `explained` is told the UID of each pod that is refused, and the outcome.
    """

    def __init__(
        self,
        state: ClusterState,
        driver: Driver,
        holds: Holds,
        permit: Permit,
        explained: Callable[[str, str], object],
    ) -> None:
        self._state, self._driver, self._holds = state, driver, holds
        self._permit, self._explained = permit, explained

    def filter(self, manifest: Pod, nodes: Sequence[str]) -> Verdict:
        """The one best node, every node that fits a pod with preferences, or each node's refusal.

        kube-scheduler filters the next pod before it binds the last, so a single node's cards are
        held. Raises `RunError` where kube-scheduler should simply try again.
        """
        state, nodes = self._state, Candidates(nodes)
        if not manifest.names_gpuctl:
            return Verdict("placed", nodes)
        pod = state.meet(manifest)
        if pod is None or pod.terminating:
            return Verdict("deleted", unresolvable=dict.fromkeys(nodes, "the pod is deleted"))
        if pod.bound:
            raise RunError(f"{pod.key} is already bound")
        if pod.problem is not None or pod.request is None or pod.obstacle:
            self._driver.refused(pod)
            reason = pod.problem.reason if pod.problem else pod.obstacle or ""
            return Verdict("invalid", unresolvable=dict.fromkeys(nodes, reason))
        if not pod.request.shape.needs_gpu:
            return Verdict("placed", nodes)
        if pod.assumed:
            raise RunError(f"an earlier Binding of {pod.key} may still land; waiting for it")
        if group := self._permit.group_of(pod):
            if isinstance(answer := self._permit.filter(pod, group, nodes), str):
                return Verdict("placed", [answer])
            self._explained(pod.uid, answer.code)
            return Verdict(answer.code, unresolvable=dict.fromkeys(nodes, answer.reason))
        verdict = self._filter_single(pod, manifest, nodes)
        if not verdict.nodes:
            self._explained(pod.uid, verdict.outcome)
            if verdict.failed and pod.preempts:
                pod.refusal = Offered(state.wall_s(), verdict.failed.keys())
            self._driver.refused(pod)
        return _without_futile_preemption(verdict) if may_preempt(state, pod) else verdict

    def _filter_single(self, pod: PodState, manifest: Pod, nodes: Candidates) -> Verdict:
        state, workload = self._state, self._driver.catch_up(pod)
        if workload.offered:  # this call's nodes are newer
            workload = replace(workload, offered={})
        state.observe(pod)
        request, own, held = workload.requests[0], pod.reservation, self._holds.valid(pod)
        is_settled = pod.lost_bind or (own is not None and own.evicted_at is not None)
        has_choice = not is_settled and (
            has_soft_preferences(manifest) or state.taints.discourage(request.constraints, nodes)
        )
        if held and held.node in nodes and own and own.reason is not Reason.HELD and not has_choice:
            self._holds.hold(manifest, held, workload.rank)
            return Verdict("placed", [held.node])
        lifted = yielding(state, workload, borrows=True)
        booking: Booking | None
        made = inherit(state, workload, lifted)
        if not (made or has_choice) and own and own.reason is Reason.NOMINATED:
            made = fit_at(state, workload, own.bookings.values(), Bound.LIMIT)
        if made and made.bookings[0].node in nodes:
            verdict, booking = Verdict("placed", [made.bookings[0].node]), made.bookings[0]
        else:
            verdict, booking = self._decide(workload, nodes, has_choice, ())
        # A pod is never refused for the sake of those that it outranks.
        if not verdict.nodes and lifted:
            verdict, booking = self._decide(workload, nodes, has_choice, lifted)
        if booking is not None:
            self._holds.hold(manifest, booking, workload.rank)
            displace(state, workload, [booking], lifted)
        elif own is not None and own.reason is Reason.HELD:
            state.forget(pod.uid)
        elif own is not None and own.is_ready and not verdict.nodes:
            self._holds.not_passed(pod, nodes) if held else state.forget(pod.uid)
        return verdict

    def _decide(
        self, workload: Workload, nodes: Candidates, has_choice: bool, lifted: Sequence[Reservation]
    ) -> tuple[Verdict, Booking | None]:
        """The verdict, and the cards to hold unless kube-scheduler is left to choose."""
        state, (request,) = self._state, workload.requests
        with as_seen_by(state, workload, lifted):
            outcome, judged = judge_offered(state, request, nodes)
            if isinstance(outcome, Refused):
                return _refuse(state, judged, nodes, outcome), None
            if has_choice:
                policy = state.policies.for_request(request)
                allowed = state.queues.within(request, Bound.LIMIT) or request
                ranked = rank(state.ledger, cards_only(allowed), nodes, policy)
                if len(ranked) > 1:
                    return Verdict("placed", [name for name, _ in ranked]), None
        return Verdict("placed", [outcome.node]), Booking.of(request, outcome)

    def prioritize(self, manifest: Pod, nodes: Sequence[str]) -> dict[str, int]:
        """Each node's score: the policy's choice gets the top one, and the others fall by rank."""
        state, scores = self._state, dict.fromkeys(nodes, 0)
        pod = state.meet(manifest) if manifest.names_gpuctl else None
        if pod and pod.request and pod.uses_gpu and (workload := workload_of(state, pod)):
            request = replace(pod.request, constraints=None)
            with as_seen_by(state, workload):
                ranked = rank(state.ledger, request, nodes, state.policies.for_request(request))
            last = max(ranked[-1][1], 1) if ranked else 1
            scores |= {name: _TOP_SCORE * (last - place) // last for name, place in ranked}
        return scores


def _refuse(
    state: ClusterState, request: Request, nodes: Sequence[str], refused: Refused
) -> Verdict:
    """Every node's reason. kube-scheduler counts equal wordings, so only one gets the figures."""
    nearest = refused.nearest
    verdict = Verdict(nearest.code.label)
    allowed, reason = state.queues.within(request, Bound.LIMIT), messages.describe_node(nearest)
    if allowed is None or (nearest.code is Code.QUEUE and allowed is request):
        return Verdict(verdict.outcome, unresolvable=dict.fromkeys(nodes, reason))
    numbers = refusal_codes(state.ledger, allowed, nodes)
    if allowed is not request:  # it is the queue that rules some models out
        unbounded = refusal_codes(state.ledger, request, nodes)
        numbers[(numbers == Code.MODEL) & (unbounded != Code.MODEL)] = Code.QUEUE
    for code in map(Code, np.bincount(numbers).nonzero()[0].tolist()):
        reasons = verdict.failed if code.eviction_could_help else verdict.unresolvable
        named = compress(nodes, (numbers == code.value).tobytes())
        reasons.update(zip(named, repeat(messages.brief(code))))
    for reasons in (verdict.failed, verdict.unresolvable):
        if nearest.node in reasons:
            reasons[nearest.node] = reason
    return verdict


def _without_futile_preemption(verdict: Verdict) -> Verdict:
    """Keep kube-scheduler's own preemption off the nodes that only their cards refuse.

    Its filters pass there with no victim, which it reports as an error, node by node in random
    order. Each new message is a write, and each write requeues the pod, for ever. `serve` preempts
    on such nodes itself. See "expected at least one victim" in
    https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/preemption/preemption.go
    """
    if not verdict.failed:
        return verdict
    return Verdict(verdict.outcome, unresolvable=verdict.unresolvable | verdict.failed)
