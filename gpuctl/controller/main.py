"""`gpuctl controller`. Each term of leadership starts from fresh lists and remembers nothing."""

import asyncio
import os
import socket

from gpuctl.config.controller import ControllerSettings
from gpuctl.controller.dead_cards import DeadCards, Pace
from gpuctl.controller.evictions import Evictions
from gpuctl.controller.metrics import Metrics
from gpuctl.controller.node_lifecycle import NodeLifecycle, node_of
from gpuctl.controller.reports import Reports
from gpuctl.controller.retries import Retries
from gpuctl.controller.terminate import Terminator
from gpuctl.kube import paths
from gpuctl.kube.access import find_access
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events
from gpuctl.kube.lease import Election
from gpuctl.kube.watch import Watch, by_name
from gpuctl.objects import names
from gpuctl.objects.meta import Loose, Object
from gpuctl.runtime.health import Health
from gpuctl.runtime.http import listening, probe_routes


async def main(settings: ControllerSettings) -> None:
    """Campaign, and reconcile while leading."""
    metrics, health = Metrics(), Health()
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
        probes = probe_routes(metrics.registry, ready=lambda: None, healthy=health.problem)
        async with listening(settings.metrics_listen, probes):
            await election.run(lambda: _lead(settings, client, metrics, health))


async def _lead(
    settings: ControllerSettings, client: Client, metrics: Metrics, health: Health
) -> None:
    events = Events(client, "gpuctl-controller")
    nodes = NodeLifecycle(settings, client, events, metrics, lambda: leases.connected)
    pace = Pace()

    def set_gpunode(gpunode: Loose) -> None:
        nodes.set_gpunode(gpunode)
        pace.set_gpunode(gpunode)

    def remove_gpunode(name: str) -> None:
        nodes.remove_gpunode(name)
        pace.remove_gpunode(name)

    followers = (
        Terminator(client, events, metrics.failed.inc),
        Evictions(client, events, metrics.overuse_evictions.inc),
        DeadCards(client, events, pace, metrics.fault_evictions.inc),
        Retries(client),
    )
    reports = Reports(client, followers)
    leases: Watch[Loose] = Watch(
        client,
        paths.leases(settings.namespace),
        Loose,
        changed=lambda lease: nodes.set_lease(lease, news=leases.synced.is_set()),
        deleted=nodes.remove_lease,
        key=node_of,
        params={"labelSelector": names.HEARTBEAT_LABEL},
    )
    watches = (
        leases,
        Watch(
            client,
            paths.nodes(),
            Object,
            changed=nodes.set_node,
            deleted=nodes.remove_node,
            key=by_name,
        ),
        Watch(
            client,
            paths.gpunodes(),
            Loose,
            changed=set_gpunode,
            deleted=remove_gpunode,
            key=by_name,
        ),
        Watch(
            client,
            paths.gpupods(),
            Loose,
            changed=reports.set_gpupod,
            deleted=reports.remove_gpupod,
        ),
    )
    health.watches = watches
    health.queues = (*nodes.queues, reports.queue, *(each.queue for each in followers))
    try:
        async with asyncio.TaskGroup() as group:
            for watch in watches:
                group.create_task(watch.run())
            for watch in watches:
                await watch.synced.wait()
            for queue in health.queues:
                group.create_task(queue.run())
    finally:
        health.watches = health.queues = ()
        metrics.nodes.clear()
        metrics.suspicion.set(0)
