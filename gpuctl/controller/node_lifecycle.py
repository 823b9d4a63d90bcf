"""Keeping each GpuNode's Ready condition true, and removing what a deleted Node leaves behind."""

import asyncio
import logging
from collections.abc import Callable

from gpuctl.config.controller import ControllerSettings
from gpuctl.controller.liveness import Liveness
from gpuctl.controller.metrics import Metrics
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.events import Events, node_reference
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects import names
from gpuctl.objects.gpunodes import readiness
from gpuctl.objects.meta import Loose, Object, second_time

log = logging.getLogger(__name__)

_WRITES_AT_ONCE = 16
_RECHECK_S = 5.0


def node_of(lease: Object) -> str:
    """The node whose agent renews this Lease."""
    return lease.metadata.name.removeprefix(names.HEARTBEAT_PREFIX)


class NodeLifecycle:
    """Is told of Nodes, GpuNodes and Leases by their watches, and reconciles node by node."""

    def __init__(
        self,
        settings: ControllerSettings,
        client: Client,
        events: Events,
        metrics: Metrics,
        hears_leases: Callable[[], bool],
    ) -> None:
        self._settings, self._client, self._events = settings, client, events
        self._metrics, self._hears_leases = metrics, hears_leases
        self._liveness = Liveness(settings.grace_seconds, asyncio.get_running_loop().time)
        self._nodes: set[str] = set()
        self._leased: set[str] = set()
        self._ready: dict[str, bool | None] = {}
        self._changes: dict[str, bool] = {}
        # Silence is no event, so it is judged by the clock, for all nodes together.
        self._judging = WorkQueue[str]("judge", self._judge, last_retry_s=_RECHECK_S)
        self._writing = WorkQueue[str](
            "readiness", self._write_ready, workers=_WRITES_AT_ONCE, last_retry_s=_RECHECK_S
        )
        self._cleaning = WorkQueue[str]("clean-up", self._clean_up)
        self._judging.add("nodes")
        self.queues = (self._judging, self._writing, self._cleaning)

    def set_node(self, node: Object) -> None:
        self._nodes.add(node.metadata.name)

    def remove_node(self, name: str) -> None:
        self._nodes.discard(name)
        self._cleaning.add(name)

    def set_gpunode(self, gpunode: Loose) -> None:
        name = gpunode.metadata.name
        self._ready[name] = readiness(gpunode)
        if name not in self._nodes:
            self._cleaning.add(name)

    def remove_gpunode(self, name: str) -> None:
        self._ready.pop(name, None)
        self._writing.forget(name)

    def set_lease(self, lease: Loose, *, news: bool) -> None:
        """`news` is false for the first list, whose Leases may be of any age."""
        node = node_of(lease)
        self._leased.add(node)
        self._liveness.see(node, lease.spec.get("renewTime"), news=news)
        if lease.spec.get("holderIdentity") == "":
            self._liveness.stopped.add(node)
        if node not in self._nodes:
            self._cleaning.add(node)

    def remove_lease(self, node: str) -> None:
        self._leased.discard(node)
        if node not in self._ready:
            self._liveness.forget(node)

    async def _judge(self, _: str) -> float:
        liveness, suspected = self._liveness, self._liveness.suspects_api_server
        self._changes = liveness.judge(self._ready, connected=self._hears_leases())
        if liveness.suspects_api_server and not suspected:
            log.warning(
                "most heartbeats are late at once; suspecting the API server, not the nodes"
            )
        self._metrics.suspicion.set(liveness.suspects_api_server)
        ready = sum(map(bool, self._ready.values()))
        self._metrics.nodes.labels("true").set(ready)
        self._metrics.nodes.labels("false").set(len(self._ready) - ready)
        for node in self._changes:
            self._writing.add(node)
        return min(0.5, self._settings.grace_seconds / 8)

    async def _write_ready(self, node: str) -> None:
        ready = self._changes.get(node)
        if ready is None or ready == self._ready.get(node):
            return
        if ready:
            reason, message = "AgentAlive", "The agent renews its Lease."
        elif node in self._liveness.stopped:
            reason, message = "AgentStopped", "The agent has given up its Lease."
        else:
            reason = "AgentSilent"
            message = f"The agent has been silent for {self._settings.grace_seconds:g} s."
        condition = {
            "type": "Ready",
            "status": str(ready),
            "reason": reason,
            "message": message,
            "lastTransitionTime": second_time(),
        }
        with tolerate(404):
            patch = {"status": {"conditions": [condition]}}
            await self._client.patch(f"{paths.gpunodes(node)}/status", patch)
            log.info("readiness changed node=%s ready=%s", node, ready)
            if reason == "AgentSilent":
                await self._events.emit(node_reference(node), "GpuAgentSilent", message)

    async def _clean_up(self, node: str) -> float | None:
        client = self._client
        if node in self._nodes or not (node in self._ready or node in self._leased):
            return None
        if await client.find(paths.nodes(node), Object):  # the watch of Nodes is behind
            return _RECHECK_S
        log.info("removing the objects of a deleted node=%s", node)
        here = {"fieldSelector": f"spec.nodeName={node}"}
        for each in await client.items(paths.gpupods(), Object, here):
            path = paths.gpupods(each.metadata.namespace, each.metadata.name)
            await client.delete(path, uid=each.metadata.uid)
        await client.delete(paths.gpunodes(node))
        await client.delete(paths.leases(self._settings.namespace, names.heartbeat_lease(node)))
        self._liveness.forget(node)
        return None
