"""`gpuctl serve`: its parts, wired together."""

import asyncio
import socket
import time

import msgspec
from aiohttp import web

from gpuctl.config.addresses import require_loopback
from gpuctl.config.serve import ServeSettings
from gpuctl.core.policies import DEFAULT_POLICY
from gpuctl.kube.access import find_access
from gpuctl.kube.client import Client
from gpuctl.objects.entries import encode_entries
from gpuctl.objects.installation import OWN_HOST_NAME
from gpuctl.objects.resource_claims import DRA
from gpuctl.runtime.health import Health
from gpuctl.runtime.http import listening, probe_routes
from gpuctl.runtime.scrapers import Scrapers
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.claims import require_api
from gpuctl.server.extender.protocol import Extender
from gpuctl.server.informers import Informers
from gpuctl.server.leadership import Leadership
from gpuctl.server.metrics import Metrics
from gpuctl.server.scheduler import Scheduler
from gpuctl.server.tls_ports import serve_tls


async def main(settings: ServeSettings) -> None:
    """Watch the cluster, answer kube-scheduler, and work off the queues."""
    require_loopback(settings.listen)
    state = ClusterState(settings.chosen_policy or DEFAULT_POLICY, asyncio.get_running_loop().time)
    state.epoch_s = time.time() - state.now_s()
    async with Client(find_access(settings.kubeconfig, settings.context)) as client:
        if settings.hand_off == DRA:
            await require_api(client)
        informers, health = Informers(client, state, settings.namespace), Health()
        replica = settings.replica_name.replace(OWN_HOST_NAME, socket.gethostname())
        leadership = Leadership(client, state, informers.pods, settings.namespace, replica)

        def not_leader() -> str | None:
            return leadership.problem() or informers.problem()

        metrics = Metrics(state, not_leader)
        scheduler = Scheduler(
            settings, client, state, informers, metrics, not_leader, leadership.until_active
        )
        health.queues = metrics.queues = (*scheduler.queues, *informers.queues)
        health.watches, metrics.watches = informers.vital, informers.watches
        uses_tls, tls_open = settings.tls_secret or settings.tls_cert_file, asyncio.Event()

        def ready() -> str | None:
            if uses_tls and not tls_open.is_set():
                return "it has no certificate yet"
            # A standby is ready too: it answers the webhook, and a rollout waits for it.
            return None if settings.replica_name and state.synced else not_leader()

        async def ledger(_: web.Request) -> web.Response:
            bound = (pod.bound for pod in state.pods.values() if pod.bound)
            body = msgspec.json.encode(encode_entries(bound))
            return web.Response(body=body, content_type="application/json")

        probes = probe_routes(
            metrics.registry,
            ready=ready,
            healthy=health.problem,
            snapshot=metrics.snapshot,
            scrapers=Scrapers(settings, client),
        )
        extender = Extender(scheduler, metrics, leadership.until_active, informers.until_resumed)
        routes = [*probes, *extender.routes(), web.get("/ledger", ledger)]
        async with (
            asyncio.TaskGroup() as group,
            listening(settings.listen, routes),
            listening(settings.metrics_listen, probes),
        ):
            group.create_task(leadership.run())
            group.create_task(scheduler.repacker.run())
            group.create_task(scheduler.repacker.watch.run())
            if scheduler.mirror:
                group.create_task(scheduler.mirror.watch.run())
            if uses_tls:
                group.create_task(serve_tls(settings, client, state, metrics.registry, tls_open))
            for queue in health.queues:
                group.create_task(queue.run())
            await informers.run()
