"""The filter and prioritize verbs. They write nothing to the cluster."""

import time
from collections.abc import Callable, Sequence
from itertools import compress, repeat

import numpy as np
from msgspec import Struct

from gpuctl.core.allocator.placement import Candidates, rank, refusal_codes
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.refusal import Code, Refused
from gpuctl.core.model.request import Request
from gpuctl.errors import InputError, RunError
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_request
from gpuctl.server.choice import cards_only, choose
from gpuctl.server.view import ClusterView, Unplaced

_TOP_SCORE = 10
_BRIEFS = [messages.brief(code) for code in Code]
_RESOLVABLE = [code.eviction_could_help for code in Code]


class Verdict(Struct):
    outcome: str
    """`placed`, `invalid`, or the label of the nearest refusal."""
    nodes: Sequence[str] = ()
    failed: dict[str, str] = {}
    """Reasons by node, where evictions could help."""
    unresolvable: dict[str, str] = {}


class Filter:
    def __init__(self, view: ClusterView, hold_s: float) -> None:
        self._view, self._hold_s = view, hold_s
        self.call_listeners: list[Callable[[Pod], object]] = []
        self.refusal_listeners: list[Callable[[Pod, Request, Verdict], object]] = []

    def filter(self, pod: Pod, nodes: Sequence[str]) -> Verdict:
        """Raises `RunError` where kube-scheduler should simply try again."""
        view = self._view
        for told in self.call_listeners:
            told(pod)
        try:
            request = read_request(pod, offline=False)
        except InputError as error:
            return Verdict("invalid", unresolvable=dict.fromkeys(nodes, str(error)))
        if not request.shape.needs_gpu:
            return Verdict("placed", nodes)
        if view.is_bound(pod.uid):
            raise RunError(f"{pod.key} is already bound")
        if pod.uid in view.claims and not view.is_hold(pod.uid):
            raise RunError(f"an earlier Binding of {pod.key} may still land; waiting for it")

        entry, nodes = view.meet(pod), Candidates(nodes)
        only_hinted = nodes == (entry.hint,)  # if that is refused, the full pass follows at once
        entry.pod, entry.filtered, entry.hint = pod, True, ""
        deadline = time.monotonic() + self._hold_s
        if view.is_planned(pod.uid):
            node = view.claims[pod.uid].booking.node
            if node in nodes and (booking := view.checked_hold(pod, node)):
                view.hold(pod, booking, deadline)
                return Verdict("placed", [node])
        view.observe(request)
        verdict, placement = self._decide(entry, request, nodes)
        # A pod is never refused for the sake of those behind it in the queue.
        if verdict.failed and not only_hinted and view.withdraw_plans():
            verdict, placement = self._decide(entry, request, nodes)

        if placement is not None:
            view.hold(pod, Booking.of(request, placement), deadline)
        elif pod.uid not in view.nominations:
            view.withdraw(pod.uid)
        if not verdict.nodes and not only_hinted:
            for listener in self.refusal_listeners:
                listener(pod, request, verdict)
        return verdict

    def _decide(
        self, entry: Unplaced, request: Request, nodes: Candidates
    ) -> tuple[Verdict, Placement | None]:
        """There is no placement if the pod is refused, or if kube-scheduler is left to choose."""
        view = self._view
        policy = view.policies.for_request(request)
        with view.as_seen_by(request) as ledger:
            outcome, judged = choose(ledger, request, nodes, policy)
            if isinstance(outcome, Refused):
                return _refuse(ledger, judged, nodes, outcome), None
            settled = entry.lost_bind or request.uid in view.nominations
            if not settled and view.has_preferences(entry.pod, nodes):
                several = [name for name, _ in rank(ledger, cards_only(request), nodes, policy)]
                if len(several) > 1:
                    return Verdict("placed", several), None
        return Verdict("placed", [outcome.node]), outcome

    def prioritize(self, pod: Pod, nodes: Sequence[str]) -> dict[str, int]:
        """The policy's choice gets the top score, and the others fall evenly by rank."""
        scores = dict.fromkeys(nodes, 0)
        try:
            request = read_request(pod, offline=False)
        except InputError:
            return scores
        if request.shape.needs_gpu:
            with self._view.as_seen_by(request) as ledger:
                ranked = rank(ledger, request, nodes, self._view.policies.for_request(request))
            last = max(ranked[-1][1], 1) if ranked else 1
            scores |= {name: _TOP_SCORE * (last - place) // last for name, place in ranked}
        return scores


def _refuse(ledger: Ledger, request: Request, nodes: Sequence[str], refused: Refused) -> Verdict:
    """kube-scheduler counts nodes by equal wording, so only the nearest one gets the figures."""
    nearest = refused.nearest
    verdict = Verdict(nearest.code.label)
    codes = refusal_codes(ledger, request, nodes)
    for code in np.bincount(codes).nonzero()[0].tolist():
        reasons = verdict.failed if _RESOLVABLE[code] else verdict.unresolvable
        reasons.update(zip(compress(nodes, (codes == code).tobytes()), repeat(_BRIEFS[code])))
    for reasons in (verdict.failed, verdict.unresolvable):
        if nearest.node in reasons:
            reasons[nearest.node] = messages.describe_node(nearest)
    return verdict
