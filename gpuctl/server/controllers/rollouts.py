"""Telling a rollout's new pod that it waits for its own old replicas, which will never go first."""

from gpuctl.kube.events import pod_reference
from gpuctl.scheduling.obstacles import STALLED_ROLLOUT, waits_for_own_replicas
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import workload_of
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

_STALLED_S = 20.0  # by then its controller has removed any old replica that it may


class StalledRollouts:
    """Each pod is looked at once, a while after kube-scheduler has turned it down."""

    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._events, self._state = executor.events, state
        self._queue, self._seen = executor.queue("stalled-rollout", self._tell), set[str]()
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        if not (pod.pending and pod.uid in self._state.pods):
            if pod.uid in self._seen:
                self._seen.remove(pod.uid)
                self._queue.forget(pod.uid)
        elif pod.tried and pod.service and pod.uid not in self._seen:
            self._seen.add(pod.uid)
            self._queue.add(pod.uid, _STALLED_S)

    async def _tell(self, uid: str) -> None:
        state, pod = self._state, self._state.pods.get(uid)
        if pod is None or not pod.pending:
            return
        if pod.reservation is None or pod.reservation.reason is Reason.KEPT:
            workload = workload_of(state, pod)
            if workload and waits_for_own_replicas(state, workload):
                message = f"{STALLED_ROLLOUT[0].upper()}{STALLED_ROLLOUT[1:]}."
                about = pod_reference(pod.namespace, pod.name, uid)
                await self._events.emit(about, "RolloutStalled", message)
