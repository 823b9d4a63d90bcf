"""Listening, probes and metrics."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from gpuctl.config.addresses import split_address
from gpuctl.errors import RunError
from gpuctl.runtime.scrapers import Scrapers, WithoutTenants

Probe = Callable[[], str | None]
"""Returns what is wrong, or None."""

_LARGEST_BODY_BYTES = 256 * 2**20  # a filter call may carry thousands of whole Node objects
_DRAIN_S = 5.0


def probe_routes(
    registry: CollectorRegistry,
    *,
    ready: Probe,
    healthy: Probe = lambda: None,
    snapshot: Callable[[], Awaitable[None]] | None = None,
    scrapers: Scrapers | None = None,
) -> list[web.RouteDef]:
    """`/healthz`, `/readyz` and `/metrics`.

    A large registry is rendered in a thread, from what `snapshot` has copied for its collectors.
    A program whose series name tenants passes `scrapers`.
    """

    def probe(path: str, check: Probe) -> web.RouteDef:
        async def answer(_: web.Request) -> web.Response:
            problem = check()
            return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

        return web.get(path, answer)

    async def metrics(request: web.Request) -> web.Response:
        shown: Collector = registry
        if scrapers and not await scrapers.may_see_tenants(request):
            shown = WithoutTenants(registry)
        if snapshot is None:
            body = generate_latest(shown)
        else:
            await snapshot()
            body = await asyncio.to_thread(generate_latest, shown)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return [probe("/healthz", healthy), probe("/readyz", ready), web.get("/metrics", metrics)]


@contextlib.asynccontextmanager
async def listening(
    address: str, routes: list[web.RouteDef], tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serve the routes inside the block, then finish the calls in flight. No address, no port."""
    if not address:
        yield
        return
    host, port = split_address(address)
    app = web.Application(client_max_size=_LARGEST_BODY_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_DRAIN_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port, ssl_context=tls, backlog=1024).start()
        except OSError as error:
            raise RunError(f"cannot listen on {address}: {error.strerror}") from error
        yield
    finally:
        await runner.cleanup()
