"""`gpuctl controller`. Each term of leadership starts from fresh lists and remembers nothing."""

import asyncio
import logging
import os
import socket

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from gpuctl.config.controller import ControllerSettings
from gpuctl.controller.liveness import Liveness
from gpuctl.controller.terminate import fail
from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.access import find_access
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.events import Events, node_reference
from gpuctl.kube.lease import Election
from gpuctl.kube.watch import Watch, by_name
from gpuctl.objects import names
from gpuctl.objects.gpunodes import readiness
from gpuctl.objects.gpupods import GpuPod, parse_gpupod
from gpuctl.objects.meta import Loose, Object, second_time
from gpuctl.runtime.http import listening, probe_routes
from gpuctl.runtime.rounds import Rounds

log = logging.getLogger(__name__)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leading = Gauge("gpuctl_controller_leading", "1 on the leader.", registry=registry)
        self.nodes = Gauge("gpuctl_nodes", "GpuNodes, by readiness.", ["ready"], registry=registry)
        self.suspicion = Gauge(
            "gpuctl_heartbeats_stalled", "1 while most Leases are late at once.", registry=registry
        )
        self.failed = Counter(
            "gpuctl_failed_pods", "Pods ended because they had no cards.", registry=registry
        )


async def main(settings: ControllerSettings) -> None:
    metrics = Metrics()
    async with Client(find_access(settings.kubeconfig, settings.context)) as client:
        identity = f"{socket.gethostname()}_{os.urandom(4).hex()}"
        election = Election(
            client,
            settings.namespace,
            names.CONTROLLER_LEASE,
            identity,
            settings.leader_lease_seconds,
        )
        metrics.leading.set_function(lambda: election.leading)
        probes = probe_routes(metrics.registry, ready=lambda: None)
        async with listening(settings.metrics_listen, probes):
            await election.run(lambda: _Term(settings, client, metrics).run())


class _Term:
    def __init__(self, settings: ControllerSettings, client: Client, metrics: Metrics) -> None:
        self._settings, self._client, self._metrics = settings, client, metrics
        self._events, self._rounds = Events(client, "gpuctl-controller"), Rounds()
        self._liveness = Liveness(settings.grace_seconds)
        self._nodes: set[str] = set()
        self._beating: set[str] = set()
        self._ready: dict[str, bool | None] = {}
        self._doomed: dict[str, GpuPod] = {}
        self._ended: set[str] = set()
        self._leases = Watch(
            client,
            paths.leases(settings.namespace),
            Loose,
            changed=self._lease,
            deleted=self._lease_gone,
            key=lambda lease: lease.metadata.name.removeprefix(names.HEARTBEAT_PREFIX),
            params={"labelSelector": names.HEARTBEAT_LABEL},
        )

    async def run(self) -> None:
        client = self._client
        watches = (
            self._leases,
            Watch(
                client,
                paths.nodes(),
                Object,
                changed=lambda node: self._nodes.add(node.metadata.name),
                deleted=self._nodes.discard,
                key=by_name,
            ),
            Watch(
                client,
                paths.gpunodes(),
                Loose,
                changed=self._gpunode,
                deleted=lambda name: self._ready.pop(name, None),
                key=by_name,
            ),
            Watch(client, paths.gpupods(), Loose, changed=self._gpupod, deleted=self._gpupod_gone),
        )
        pause_s = min(0.5, self._settings.grace_seconds / 8)
        try:
            async with asyncio.TaskGroup() as group:
                for watch in watches:
                    group.create_task(watch.run())
                for watch in watches:
                    await watch.synced.wait()
                for work in (self._judge, self._clean_up, self._fail_pods):
                    group.create_task(self._rounds.repeat(work, pause_s))
        finally:
            self._metrics.nodes.clear()
            self._metrics.suspicion.set(0)

    def _lease(self, lease: Loose) -> None:
        node = lease.metadata.name.removeprefix(names.HEARTBEAT_PREFIX)
        self._beating.add(node)
        self._liveness.see(node, lease.spec.get("renewTime"), news=self._leases.synced.is_set())
        if lease.spec.get("holderIdentity") == "":
            self._liveness.stopped.add(node)

    def _lease_gone(self, node: str) -> None:
        self._beating.discard(node)
        if node not in self._ready:
            self._liveness.forget(node)

    def _gpunode(self, gpunode: Loose) -> None:
        self._ready[gpunode.metadata.name] = readiness(gpunode)

    def _gpupod(self, raw: Loose) -> None:
        self._doomed.pop(raw.metadata.uid, None)
        try:
            if (gpupod := parse_gpupod(raw)).doomed:
                self._doomed[raw.metadata.uid] = gpupod
        except InputError as error:
            log.warning("%s", error)

    def _gpupod_gone(self, uid: str) -> None:
        self._doomed.pop(uid, None)
        self._ended.discard(uid)

    async def _judge(self) -> None:
        liveness, suspected = self._liveness, self._liveness.suspects_api_server
        changes = liveness.judge(self._ready, connected=self._leases.connected)
        if liveness.suspects_api_server and not suspected:
            log.warning(
                "most heartbeats are late at once; suspecting the API server, not the nodes"
            )
        self._metrics.suspicion.set(liveness.suspects_api_server)
        ready = sum(map(bool, self._ready.values()))
        self._metrics.nodes.labels("true").set(ready)
        self._metrics.nodes.labels("false").set(len(self._ready) - ready)
        await asyncio.gather(*(self._set_ready(node, value) for node, value in changes.items()))

    async def _set_ready(self, node: str, ready: bool) -> None:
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

    async def _clean_up(self) -> None:
        client = self._client
        for node in (self._ready.keys() | self._beating) - self._nodes:
            if await client.find(paths.nodes(node), Object):  # our watch of Nodes is behind
                continue
            log.info("removing the objects of a deleted node=%s", node)
            here = {"fieldSelector": f"spec.nodeName={node}"}
            for each in await client.items(paths.gpupods(), Object, here):
                path = paths.gpupods(each.metadata.namespace, each.metadata.name)
                await client.delete(path, uid=each.metadata.uid)
            await client.delete(paths.gpunodes(node))
            await client.delete(paths.leases(self._settings.namespace, names.heartbeat_lease(node)))
            self._liveness.forget(node)

    async def _fail_pods(self) -> None:
        for uid, doomed in list(self._doomed.items()):
            try:
                if uid not in self._ended:
                    self._metrics.failed.inc(await fail(self._client, self._events, doomed))
                    self._ended.add(uid)
            except ApiError as error:
                log.warning("cannot fail pod=%s error=%s", doomed.key, error)
