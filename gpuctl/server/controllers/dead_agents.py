"""Closing a node as soon as its kubelet turns a GPU pod away.

The kubelet fails each GPU pod that it admits while no agent is registered. The controller needs a
grace period to call that agent silent, and until then every replacement would be sent to the same
node, since packing prefers it and the failed pod has freed its room.
"""

import logging
from collections.abc import Callable

from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects import names
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.state import ClusterState

log = logging.getLogger(__name__)

# https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/kubelet/lifecycle/predicate.go
_TURNED_AWAY = ("UnexpectedAdmissionError", f"OutOf{names.GPU}")
_POLL_S = 1.0
LONGEST_S = 120.0  # by then the controller has judged the agent, if there is a controller


class DeadAgents:
    """The nodes that are closed until their agent renews its Lease. `changed` is told of each."""

    def __init__(
        self, client: Client, state: ClusterState, namespace: str, changed: Callable[[str], object]
    ) -> None:
        self._client, self._state, self._namespace = client, state, namespace
        self._changed = changed
        self._closed_at_s: dict[str, float] = {}
        self._last_beat: dict[str, object] = {}
        self.queue = WorkQueue[str]("dead-agent", self._reconcile, workers=8, last_retry_s=5)

    def __contains__(self, node: str) -> bool:
        return node in self._closed_at_s

    def pod_ended(self, pod: Pod) -> None:
        """Call it while the state still has the pod: one that failed long ago proves nothing."""
        known, node = self._state.pods.get(pod.uid), pod.spec.node_name
        if pod.status.reason not in _TURNED_AWAY or node in self:
            return
        if known is not None and known.booking is not None and known.booking.grants:
            log.warning("node closed until its agent is heard node=%s pod=%s", node, pod.key)
            self._closed_at_s[node] = self._state.now_s()
            self._changed(node)
            self.queue.add(node)

    async def _reconcile(self, node: str) -> float | None:
        if self._state.now_s() - self._closed_at_s[node] < LONGEST_S:
            path, beat = paths.leases(self._namespace, names.heartbeat_lease(node)), None
            with tolerate(404):
                beat = (await self._client.get(path, Loose)).spec.get("renewTime")
            if self._last_beat.setdefault(node, beat) == beat:
                return _POLL_S
        log.info("node opened again node=%s", node)
        del self._closed_at_s[node]
        self._last_beat.pop(node, None)
        self._changed(node)
        return None
