"""Seeing to it that every pod which the webhook has gated gets its turn."""

from collections.abc import Callable, Hashable

from gpuctl.core.model import messages
from gpuctl.core.model.refusal import Refused
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.backlog import Backlog, may_be_gated, prospect
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.pacing import Pace
from gpuctl.server.reconcilers.requeue import Requeue

_SETTLE_S = 0.25
_STANDBY_S = 2.0
SWEEP_S = 300.0  # kube-scheduler's own, for changes that free no room, such as a volume's arrival


class GatedPods:
    """Stands in for filter, which is not called for them. `Requeue` then lifts their gates.

    `explained` is told each pod's refusal code.
    """

    def __init__(
        self,
        state: ClusterState,
        backlog: Backlog,
        requeue: Requeue,
        events: Events,
        why_not: Probe,
        explained: Callable[[str, str], object],
    ) -> None:
        self._state, self._backlog, self._requeue = state, backlog, requeue
        self._events, self._why_not, self._explained = events, why_not, explained
        self._unjudged: dict[str, None] = {}
        self._told: set[str] = set()
        self._passes = WorkQueue[str]("gated", self._pass)
        self._sweeps = WorkQueue[str]("gated-sweep", self._sweep)
        self._notices = WorkQueue[str]("gated-event", self._tell)
        self.queues = (self._passes, self._sweeps, self._notices)
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        if pod.gated and pod.manifest is not None and not pod.terminating:
            self._unjudged[pod.uid] = None
            self._sweeps.add("all", SWEEP_S)
        else:
            self._unjudged.pop(pod.uid, None)
            self._told.discard(pod.uid)
        if self._backlog.has_gated:
            self._passes.add("all", _SETTLE_S)

    async def _sweep(self, _: str) -> float | None:
        self._unjudged = dict.fromkeys(self._backlog.gated())
        self._passes.add("all")
        return SWEEP_S if self._unjudged else None

    async def _pass(self, _: str) -> float | None:
        if self._why_not():
            return _STANDBY_S if self._backlog.has_gated else None
        due, pace, prospects = self._backlog.due(), Pace(), dict[Hashable, Plan | NoPlan]()
        for uid in due:
            self._unjudged.pop(uid, None)
            self._requeue.wake(uid)
        for uid in list(self._unjudged):
            if uid in self._unjudged:
                del self._unjudged[uid]
                self._judge(self._state.pods[uid], prospects)
            await pace.rest()
        return None

    def _judge(self, pod: PodState, prospects: dict[Hashable, Plan | NoPlan]) -> None:
        """Room may have come since the webhook looked, or that replica's watch was behind."""
        state = self._state
        if pod.request is None or pod.assumed is not None or not may_be_gated(pod):
            self._requeue.wake(pod.uid)
            return
        kind = pod.namespace, pod.preempts, Workload((pod.request,)).kind(state.rules)
        if (key := (kind, state.ledger.version)) not in prospects:
            prospects[key] = prospect(state, pod)
        if isinstance(found := prospects[key], NoPlan) and found.ran_out:
            self._requeue.wake(pod.uid)
            return
        # The room is not simply given to this pod: many may be waiting for it.
        self._requeue.refused(pod, found.bookings[0].node if isinstance(found, Plan) else None)
        if pod.uid not in self._told:
            self._told.add(pod.uid)
            self._notices.add(pod.uid)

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
