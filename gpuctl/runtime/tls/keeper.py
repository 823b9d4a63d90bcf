"""Keeping the certificate in service current, and trusted."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from datetime import timedelta

from gpuctl.config.tls import TlsSettings
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.watch import Watch
from gpuctl.objects import installation
from gpuctl.objects.meta import Object
from gpuctl.runtime.tls.bundles import holders, publish_ca
from gpuctl.runtime.tls.identity import Identity
from gpuctl.runtime.tls.sources import KeptSecret, SuppliedFiles

log = logging.getLogger(__name__)

_FILE_POLL_S = 2.0
_RETRY_S = 2.0
_LONGEST_WAIT_S = 600.0


async def keep_certificate(settings: TlsSettings, client: Client, identity: Identity) -> None:
    """Keep `identity` loaded and its CA published, until cancelled."""
    alarm = _Alarm()
    async with asyncio.TaskGroup() as tasks:
        if settings.tls_cert_file:
            watched = holders(settings) if settings.tls_ca_file else {}
            tasks.create_task(_keep_supplied(settings, client, identity, alarm))
        else:
            lifetime = timedelta(seconds=settings.tls_lifetime_seconds)
            host = f"{installation.SERVICE}.{settings.namespace}.svc"
            secret = KeptSecret(client, settings.namespace, settings.tls_secret, [host], lifetime)
            watched = holders(settings) | {secret.collection: secret.name}
            tasks.create_task(_keep_own(settings, secret, client, identity, alarm))
        for collection, name in watched.items():
            only = {"fieldSelector": f"metadata.name={name}"}
            watch = Watch(
                client, collection, Object, changed=alarm.ring, deleted=alarm.ring, params=only
            )
            tasks.create_task(watch.run())


class _Alarm:
    """Rings when a watched object changes, and soon after a failed call."""

    def __init__(self) -> None:
        self._ringing = asyncio.Event()

    def ring(self, _: object = None) -> None:
        self._ringing.set()

    async def wait(self, limit_s: float) -> bool:
        """Whether it rang."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await self._ringing.wait()
        rang = self._ringing.is_set()
        self._ringing.clear()
        return rang

    @contextlib.contextmanager
    def retrying(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.status != 409:  # the other replica was first
                log.warning("certificate upkeep failed, retrying error=%s", error)
            asyncio.get_running_loop().call_later(_RETRY_S, self.ring)


async def _keep_own(
    settings: TlsSettings, secret: KeptSecret, client: Client, identity: Identity, alarm: _Alarm
) -> None:
    every_s = min(settings.tls_lifetime_seconds / 20, _LONGEST_WAIT_S)
    while True:
        with alarm.retrying():
            await secret.refresh(identity)
            await publish_ca(client, settings, identity.material.ca, keep_others=False)
        await alarm.wait(every_s)


async def _keep_supplied(
    settings: TlsSettings, client: Client, identity: Identity, alarm: _Alarm
) -> None:
    files = SuppliedFiles(settings.tls_cert_file, settings.tls_key_file, settings.tls_ca_file)
    rang, published = False, b""
    while True:
        files.refresh(identity)
        if identity.material.ca and (rang or identity.material.ca != published):
            published = identity.material.ca
            with alarm.retrying():
                await publish_ca(client, settings, published, keep_others=True)
        rang = await alarm.wait(_FILE_POLL_S)
