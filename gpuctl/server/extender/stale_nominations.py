"""Clearing a `nominatedNodeName` that no reservation stands behind.

kube-scheduler counts a nominated pod as present on that node for all pods of its priority or lower,
and keeps the nomination for as long as a pod of lower priority is terminating there. So after a
victim has hung, or a guarantee has taken the room, nobody else could be bound to the node:
https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/defaultpreemption/default_preemption.go
"""

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

_SETTLE_S = 3.0  # for the cycle to reserve the room again, as after a failover


class StaleNominations:
    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        self._queue = executor.queue("stale-nomination", self._clear, workers=4)
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        if _is_stale(pod):
            self._queue.add(pod.uid, _SETTLE_S)
        elif len(self._queue):
            self._queue.forget(pod.uid)

    async def _clear(self, uid: str) -> None:
        if (pod := self._state.pods.get(uid)) and pod.manifest and _is_stale(pod):
            metadata = {"resourceVersion": pod.manifest.metadata.resource_version}
            patch = {"metadata": metadata, "status": {"nominatedNodeName": None}}
            with tolerate(404):
                await self._executor.patch(f"{paths.pods(pod.namespace, pod.name)}/status", patch)


def _is_stale(pod: PodState) -> bool:
    node = pod.manifest.status.nominated_node_name if pod.manifest else ""
    if not (node and pod.uses_gpu and pod.pending and pod.tried) or pod.direct:
        return False
    reserved, booking = pod.reservation, pod.booking
    return not (
        reserved and booking and reserved.reason is not Reason.KEPT and booking.node == node
    )
