"""Opening the two TLS ports."""

import asyncio

from prometheus_client import CollectorRegistry, Gauge

from gpuctl.config.serve import ServeSettings
from gpuctl.kube.client import Client
from gpuctl.runtime.http import listening
from gpuctl.runtime.tls.identity import Identity
from gpuctl.runtime.tls.keeper import keep_certificate
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.usage_api.api import UsageApi
from gpuctl.server.usage_api.auth import FrontProxy
from gpuctl.server.webhook import review
from gpuctl.server.webhook.steps import Webhook


async def serve_tls(
    settings: ServeSettings,
    client: Client,
    state: ClusterState,
    registry: CollectorRegistry,
    opened: asyncio.Event,
) -> None:
    """Serve the webhook and the usage API until cancelled. Sets `opened` once they listen."""
    identity, proxy = Identity(), FrontProxy(client)
    webhook = Webhook(settings, client, state)
    async with asyncio.TaskGroup() as group:
        keeper = group.create_task(keep_certificate(settings, client, identity))
        group.create_task(webhook.quotas.run())
        if settings.usage_listen:
            group.create_task(proxy.config.run())
        await identity.loaded.wait()
        Gauge(
            "gpuctl_certificate_expiry_timestamp_seconds",
            "When the certificate in service expires.",
            registry=registry,
        ).set_function(lambda: identity.expires.timestamp() if identity.expires else 0)
        admission = review.routes(webhook.steps(), registry)
        usage = UsageApi(state, proxy).routes() if settings.usage_listen else []
        async with (
            listening(settings.webhook_listen, admission, identity.port()),
            listening(settings.usage_listen, usage, identity.port(proxy.cas)),
        ):
            opened.set()
            await keeper
