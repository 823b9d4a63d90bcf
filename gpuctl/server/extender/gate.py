"""Lifting the gates of pods whose turn has come, and telling the others why they wait.

A gated pod that fits, or could preempt, is the cycle's to find, like any other.
"""

from collections.abc import Callable

from gpuctl.core.model import messages
from gpuctl.core.model.refusal import Refused
from gpuctl.kube.events import pod_reference
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.extender.backlog import Backlog, may_be_gated
from gpuctl.server.extender.requeue import Requeue
from gpuctl.server.pacing import Pace

_SETTLE_S = 0.25


class GatedPods:
    """`size` is that of the backlog, and `explained` is told each pod's refusal code."""

    def __init__(
        self,
        executor: Executor,
        state: ClusterState,
        size: int,
        requeue: Requeue,
        explained: Callable[[str, str], object],
    ) -> None:
        self._events, self._state, self._backlog = executor.events, state, Backlog(state, size)
        self._requeue, self._explained = requeue, explained
        self._told: set[str] = set()
        self._passes = executor.queue("gated", self._pass)
        self._notices = executor.queue("gated-event", self._tell)
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        if not pod.gated or pod.manifest is None or pod.terminating:
            self._told.discard(pod.uid)
        elif not may_be_gated(pod) or pod.obstacle:
            self._requeue.wake(pod.uid)
        elif pod.uid not in self._told:
            self._told.add(pod.uid)
            self._notices.add(pod.uid, _SETTLE_S)
        if self._backlog.has_gated:
            self._passes.add("all", _SETTLE_S)

    async def _pass(self, _: str) -> None:
        for uid in self._backlog.due():
            self._requeue.wake(uid)

    async def _tell(self, uid: str) -> None:
        pod = self._state.pods.get(uid)
        if pod is None or pod.request is None or not (pod.gated and pod.waiting):
            return
        pace = Pace()
        if isinstance(outcome := judge(self._state, pod.request), Refused):
            self._explained(uid, outcome.nearest.code.label)
            message = f"It is gated until there is room for it: {messages.describe(outcome)}"
            await pace.rest()
            await self._events.emit(pod_reference(pod.namespace, pod.name, uid), "Gated", message)
