"""Clearing a `nominatedNodeName` that no reservation stands behind, or that is in the way.

kube-scheduler counts a nominated pod as present on that node for all pods of its priority or lower,
and keeps the nomination for as long as a pod of lower priority is terminating there. So after a
victim has hung, or a guarantee has taken the room, nobody else could be bound to the node.
While a slow victim stops, it counts both pods, and so takes free cards there for used:
https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/framework/plugins/defaultpreemption/default_preemption.go
"""

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import PROMPT_S, Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

_SETTLE_S = 3.0  # for the cycle to reserve the room again, as after a failover


class StaleNominations:
    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        self._queue = executor.queue("stale-nomination", self._clear_if_stale, workers=4)
        self._in_the_way = executor.queue("slow-nomination", self._clear, workers=4)
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        if _is_stale(pod):
            self._queue.add(pod.uid, _SETTLE_S)
        else:
            self._queue.forget(pod.uid)
        if self._state.leaving and pod.booking and _is_called(pod):
            for other in filter(self._waits_long, self._state.on(pod.booking.node)):
                self._in_the_way.add(other.uid)

    def _waits_long(self, pod: PodState) -> bool:
        reserved, soon_s = pod.reservation, self._state.wall_s() + PROMPT_S
        is_slow = reserved is not None and not reserved.is_ready and reserved.expected_s > soon_s
        return is_slow and bool(_nominated_node(pod))

    async def _clear_if_stale(self, uid: str) -> None:
        if (pod := self._state.pods.get(uid)) and _is_stale(pod):
            await self._clear(uid)

    async def _clear(self, uid: str) -> None:
        if (pod := self._state.pods.get(uid)) and pod.manifest and _nominated_node(pod):
            metadata = {"resourceVersion": pod.manifest.metadata.resource_version}
            patch = {"metadata": metadata, "status": {"nominatedNodeName": None}}
            with tolerate(404):
                await self._executor.patch(f"{paths.pods(pod.namespace, pod.name)}/status", patch)


def _nominated_node(pod: PodState) -> str:
    """The one that gpuctl's kube-scheduler has named for a waiting GPU pod."""
    node = pod.manifest.status.nominated_node_name if pod.manifest else ""
    return node if node and pod.uses_gpu and pod.pending and pod.tried and not pod.direct else ""


def _is_called(pod: PodState) -> bool:
    """Whether the cycle has found it free room, which kube-scheduler has yet to pass."""
    reserved = pod.reservation
    is_ready = reserved is not None and reserved.is_ready and reserved.reason is not Reason.HELD
    return is_ready and not pod.direct


def _is_stale(pod: PodState) -> bool:
    if not (node := _nominated_node(pod)):
        return False
    reserved, booking = pod.reservation, pod.booking
    return not (
        reserved and booking and reserved.reason is not Reason.KEPT and booking.node == node
    )
