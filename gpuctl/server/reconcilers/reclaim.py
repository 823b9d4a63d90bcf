"""Taking guarantees back for the pods that wait within them."""

from collections.abc import Hashable

from gpuctl.kube.workqueue import WorkQueue
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.reclaim import is_entitled, reclaim
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.gatherer import Gatherer
from gpuctl.server.pacing import Pace

_SETTLE_S = 0.25
_STANDBY_S = 2.0
_LAST_REST_S = 900.0


class Reclaimer:
    """Starts from the pod watch, since filter is not called for a pod that fits no node's totals.

    Victims that have not had their minimum run time are left to run, but their cards are nominated
    at once. Otherwise new borrowers could keep a large pod from a whole node for ever.
    """

    def __init__(
        self,
        state: ClusterState,
        gatherer: Gatherer,
        executor: Executor,
        why_not: Probe,
    ) -> None:
        self._state, self._gatherer, self._executor = state, gatherer, executor
        self._why_not = why_not
        self._refused: set[str] = set()
        self._due_s: dict[str, float] = {}  # by the first pod of a plan that waits for its victims
        self._claims: dict[str, tuple[int, float]] = {}  # how many so far, and when the next may be
        self.queue = WorkQueue[str]("reclaim", self._pass)
        state.pod_listeners.append(self._follow)
        state.node_listeners.append(lambda _: self._soon())
        state.rule_listeners.append(self._soon)

    def refused(self, pod: PodState) -> None:
        """Filter has found no room for it."""
        if self._state.queues.of(pod.namespace):
            self._refused.add(pod.uid)
            self._soon()

    def _soon(self) -> None:
        if self._state.queues or self._due_s:
            self.queue.add("all", _SETTLE_S)

    def _follow(self, pod: PodState) -> None:
        if pod.manifest is None:
            self._refused.discard(pod.uid)
            self._claims.pop(pod.uid, None)
        if not pod.nominated:
            self._due_s.pop(pod.uid, None)
        if pod.bound is None:
            self._soon()

    async def _pass(self, _: str) -> float | None:
        state, pace, tried = self._state, Pace(), set[Hashable]()
        if self._why_not():
            return _STANDBY_S if state.queues else None
        for uid in list(self._due_s):
            if uid in self._due_s and self._is_over(state.pods[uid]):
                self._refused.add(uid)
                state.forget(uid)
                self._claim(state.pods[uid], tried)
        claimants = [pod for pod in state.unrecorded.values() if self._may_claim(pod)]
        claimants.sort(key=lambda p: (-p.request.priority if p.request else 0, p.created or ""))
        for pod in claimants:
            if self._may_claim(pod) and pod.uid in state.pods and not self._why_not():
                self._claim(pod, tried)
            await pace.rest()
        await pace.rest(at_end=True)
        return max(min(self._due_s.values()) - state.now_s(), 0.001) if self._due_s else None

    def _may_claim(self, pod: PodState) -> bool:
        """Some scheduler has turned it down, so one will come back for it."""
        if pod.bound or pod.terminating or pod.stage not in (None, Stage.KEPT) or not pod.watched:
            return False
        tried = pod.uid in self._refused or bool(pod.manifest and pod.manifest.status.conditions)
        return tried and pod.uses_gpu and self._state.queues.of(pod.namespace) is not None

    def _is_over(self, pod: PodState) -> bool:
        """Whether its victims have had their time, or are no longer needed."""
        state = self._state
        if self._due_s[pod.uid] <= state.now_s() or (workload := self._workload(pod)) is None:
            return True
        with state.as_seen_by(*workload.requests):
            return not is_entitled(state, workload) or admit(state, workload) is not None

    def _workload(self, pod: PodState) -> Workload | None:
        group = self._state.groups.gathering(pod.uid)
        return self._gatherer.workload(group) if group else self._state.workload_of(pod)

    def _claim(self, pod: PodState, tried: set[Hashable]) -> None:
        state, group = self._state, self._state.groups.gathering(pod.uid)
        if group in tried or (group and _has_nominations(group)):
            return
        if (workload := self._workload(pod)) is None:
            return
        kind = group or (state.queues.of(pod.namespace), workload.kind(state.rules))
        if kind in tried:
            return
        with state.as_seen_by(*workload.requests):
            free = admit(state, workload) if is_entitled(state, workload) else None
            plan = free or reclaim(state, workload)
        if not isinstance(plan, Plan) or plan.unknown:
            tried.add(kind)
        elif free and group:
            tried.add(kind)
            self._gatherer.gather(group)
        else:
            self._start(plan)

    def _start(self, plan: Plan) -> None:
        """A pod that does not come for its room must not go on evicting, or keep that room."""
        uid, now_s = plan.bookings[0].uid, self._state.now_s()
        claims, rest_until_s = self._claims.get(uid, (0, 0.0))
        if now_s < rest_until_s:
            self.queue.add("all", rest_until_s - now_s)
            return
        self._executor.start(plan)
        if plan.wait_s:
            self._due_s[uid] = now_s + plan.wait_s
        else:
            self._claims[uid] = claims + 1, now_s + min(60.0 * (claims - 1), _LAST_REST_S)


def _has_nominations(group: Group) -> bool:
    return any(pod.nominated for pod in group.waiting.values())
