"""The filter and prioritize verbs. They write nothing to the cluster."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates, rank, refusal_codes
from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.refusal import Code, Refused
from gpuctl.core.model.request import Request
from gpuctl.errors import RunError
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import has_soft_preferences
from gpuctl.scheduling.admit import cards_only, judge_offered
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.preempt import may_preempt
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.gatherer import Gatherer
from gpuctl.server.holds import Holds
from gpuctl.server.reconcilers.early_nomination import EarlyNomination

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
    """Chooses a pod's cards among the nodes that kube-scheduler has passed, and holds them."""

    def __init__(
        self,
        state: ClusterState,
        holds: Holds,
        early: EarlyNomination,
        gatherer: Gatherer,
        refused: Callable[[PodState, Verdict], object],
        claim_refusal: Callable[[Pod], str],
    ) -> None:
        self._state, self._holds, self._early, self._refused = state, holds, early, refused
        self._gatherer = gatherer
        self._claim_refusal = claim_refusal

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
        # If its early nomination is refused, kube-scheduler's full pass follows at once.
        is_last_word = nodes != (self._early.reached(pod),)
        if pod.bound:
            raise RunError(f"{pod.key} is already bound")
        if pod.problem is not None or (request := pod.request) is None:
            reason = pod.problem.reason if pod.problem else ""
            return Verdict("invalid", unresolvable=dict.fromkeys(nodes, reason))
        if reason := self._claim_refusal(manifest):
            return Verdict("invalid", unresolvable=dict.fromkeys(nodes, reason))
        if not request.shape.needs_gpu:
            return Verdict("placed", nodes)
        if pod.stage is Stage.RESERVED:
            raise RunError(f"an earlier Binding of {pod.key} may still land; waiting for it")

        self._gatherer.finish_first()
        if group := self._gatherer.group_of(pod):
            if isinstance(answer := self._gatherer.filter(pod, group, nodes), str):
                return Verdict("placed", [answer])
            verdict = Verdict(answer.code, unresolvable=dict.fromkeys(nodes, answer.reason))
            self._refused(pod, verdict)
            return verdict
        is_told = pod.stage in (Stage.PLANNED, Stage.NOMINATED)  # as a moved pod's replacement is
        if is_told and (held := self._holds.valid(pod)) and held.node in nodes:
            self._holds.hold(manifest, held)
            return Verdict("placed", [held.node])
        state.observe(pod)
        verdict, placement = self._decide(pod, manifest, request, nodes)
        # A pod is never refused for the sake of those behind it in the queue.
        if verdict.failed and is_last_word and self._early.give_way():
            verdict, placement = self._decide(pod, manifest, request, nodes)

        if placement is not None:
            self._holds.hold(manifest, Booking.of(request, placement))
        elif pod.stage is not Stage.NOMINATED:
            state.forget(pod.uid)
        if not verdict.nodes and is_last_word:
            self._refused(pod, verdict)
        return _without_futile_preemption(verdict) if may_preempt(state, pod) else verdict

    def _decide(
        self, pod: PodState, manifest: Pod, request: Request, nodes: Candidates
    ) -> tuple[Verdict, Placement | None]:
        """The verdict, and the placement to hold unless kube-scheduler is left to choose."""
        state = self._state
        with state.as_seen_by(request):
            outcome, judged = judge_offered(state, request, nodes)
            if isinstance(outcome, Refused):
                return _refuse(state, judged, nodes, outcome), None
            settled = pod.lost_bind or pod.stage is Stage.NOMINATED
            if not settled and (
                has_soft_preferences(manifest) or state.discourages(request, nodes)
            ):
                policy = state.policies.for_request(request)
                allowed = state.queues.within(request, Bound.LIMIT) or request
                ranked = rank(state.ledger, cards_only(allowed), nodes, policy)
                if len(ranked) > 1:
                    return Verdict("placed", [name for name, _ in ranked]), None
        return Verdict("placed", [outcome.node]), outcome

    def prioritize(self, manifest: Pod, nodes: Sequence[str]) -> dict[str, int]:
        """Each node's score: the policy's choice gets the top one, and the others fall by rank."""
        state, scores = self._state, dict.fromkeys(nodes, 0)
        pod = state.meet(manifest) if manifest.names_gpuctl else None
        if pod is not None and pod.request is not None and pod.uses_gpu:
            request = replace(pod.request, constraints=None)
            with state.as_seen_by(request):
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
