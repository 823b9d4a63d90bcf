"""Keeping the CPU and memory that another scheduler has made free for a pod of its own.

As in kube-scheduler, only a pod of a higher priority may take that room.
"""

from gpuctl.core.model.booking import Booking, Placement
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Level, Rank, Reason, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

_LONGEST_S = 3600.0


class Nominees:
    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._state = state
        self._nodes: dict[str, str] = {}  # by UID. Room that was taken is not reserved again
        self._queue = executor.queue("nominee", self._reserve, always=True)
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        if _nominated_node(pod) != self._nodes.get(pod.uid, ""):
            self._queue.add(pod.uid)

    async def _reserve(self, uid: str) -> None:
        state, pod = self._state, self._state.pods.get(uid)
        node = _nominated_node(pod) if pod else ""
        if self._nodes.pop(uid, None) and pod and pod.reservation:
            state.forget(uid)
        if pod and pod.request and node:
            self._nodes[uid] = node
            if state.ledger.node(node):
                rank = Rank(Level.ORDINARY, -pod.request.priority)
                booking = Booking.of(pod.request, Placement(node, ()))
                state.reserve(
                    Reservation(Reason.HELD, rank, state.wall_s() + _LONGEST_S), [booking]
                )


def _nominated_node(pod: PodState) -> str:
    if pod.manifest is None or pod.uses_gpu or pod.direct or pod.group or not pod.pending:
        return ""
    return pod.manifest.status.nominated_node_name
