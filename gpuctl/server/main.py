"""`gpuctl serve`: its parts, wired together."""

import asyncio
import contextlib
import ipaddress

import msgspec
from aiohttp import web

from gpuctl.config.serve import ServeSettings
from gpuctl.core.policies import DEFAULT_POLICY, Policies
from gpuctl.errors import InputError
from gpuctl.kube.access import find_access
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events
from gpuctl.objects.entries import encode_entries
from gpuctl.runtime.http import listening, probe_routes, split_address
from gpuctl.runtime.rounds import Rounds
from gpuctl.server.extender.bind import Binder
from gpuctl.server.extender.filter import Filter
from gpuctl.server.extender.preempt import Preemptor
from gpuctl.server.extender.protocol import Extender
from gpuctl.server.informers import Feed
from gpuctl.server.leadership import Leadership
from gpuctl.server.metrics import Metrics
from gpuctl.server.reconcilers.direct_binds import Adopter
from gpuctl.server.reconcilers.early_nomination import Planner
from gpuctl.server.reconcilers.requeue import Retries
from gpuctl.server.tls_ports import serve_tls
from gpuctl.server.view import ClusterView

_ROUND_S = 0.25
_PLAN_S = 0.1
_SWEEP_S = 60.0


async def main(settings: ServeSettings) -> None:
    _require_loopback(settings.listen)
    view = ClusterView(Policies(settings.policy or DEFAULT_POLICY))
    async with Client(find_access(settings.kubeconfig, settings.context)) as client:
        events = Events(client, "gpuctl-serve")
        feed = Feed(client, view)
        leadership = Leadership(client, view, feed.pods, settings.namespace, settings.replica_name)
        metrics = Metrics(view, leadership.is_active)
        filtering = Filter(view, settings.hold_seconds)
        binder = Binder(client, view, leadership.is_active)
        retries = Retries(client, view)
        rounds = Rounds()
        adopter = Adopter(client, view, binder, events, rounds.hurry)
        preemptor = Preemptor(client, view, feed.budgets.items, events, evicts=settings.preemption)
        filtering.refusal_listeners += [
            lambda pod, request, _: retries.refused(pod, request),
            preemptor.refused,
        ]
        planner = Planner(client, view, settings.hold_seconds) if settings.plan_ahead else None
        if planner:
            filtering.call_listeners.append(planner.reached)

        uses_tls, tls_open = settings.tls_secret or settings.tls_cert_file, asyncio.Event()

        def ready() -> str | None:
            if uses_tls and not tls_open.is_set():
                return "it has no certificate yet"
            # A standby is ready too: it answers the webhook, and a rollout waits for it.
            return None if settings.replica_name and view.synced else leadership.problem()

        async def ledger(_: web.Request) -> web.Response:
            body = msgspec.json.encode(encode_entries(view.settled_bookings()))
            return web.Response(body=body, content_type="application/json")

        async def tidy() -> None:
            view.lapse()
            await binder.settle()

        async def wake() -> None:
            if leadership.is_active():
                metrics.wakes.inc(await retries.wake())

        async def preempt() -> None:
            if leadership.is_active():
                metrics.evictions.inc(await preemptor.preempt())

        async def plan() -> None:
            if planner and leadership.is_active():
                metrics.planned.inc(await planner.plan())

        async def adopt() -> None:
            if leadership.is_active():
                await adopter.adopt()

        async def sweep() -> None:
            view.forget_strangers()

        probes = probe_routes(metrics.registry, ready=ready, snapshot=metrics.snapshot)
        extender = Extender(filtering, binder, preemptor, leadership, metrics)
        routes = [*probes, *extender.routes(), web.get("/ledger", ledger)]
        async with (
            asyncio.TaskGroup() as group,
            listening(settings.listen, routes),
            listening(settings.metrics_listen, probes),
        ):
            group.create_task(feed.run())
            group.create_task(leadership.run())
            if uses_tls:
                group.create_task(serve_tls(settings, client, view, metrics.registry, tls_open))
            for work in (tidy, wake, preempt):
                group.create_task(rounds.repeat(work, _ROUND_S))
            group.create_task(rounds.repeat(plan, _PLAN_S))
            group.create_task(rounds.repeat(adopt, _ROUND_S, hurried=True))
            await rounds.repeat(sweep, _SWEEP_S)


def _require_loopback(address: str) -> None:
    host, port = split_address(address)
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return
    raise InputError(
        f"--listen {address} would let anyone on the network bind pods; use 127.0.0.1:{port}, "
        "and --metrics-listen for probes and metrics"
    )
