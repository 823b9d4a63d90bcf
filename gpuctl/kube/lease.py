"""Leader election on a Lease. Other machines' clocks are never compared with ours."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.objects.meta import Json, Loose, micro_time

log = logging.getLogger(__name__)


class Election:
    """Campaigns for a Lease, and runs the leader's work while it is held.

    A Lease does not fence, so that work must be harmless if briefly done twice. See
    https://pkg.go.dev/k8s.io/client-go/tools/leaderelection.
    """

    def __init__(
        self, client: Client, namespace: str, name: str, identity: str, duration_s: int = 15
    ) -> None:
        self.leading = False
        self._client, self._namespace, self._name = client, namespace, name
        self._identity, self._duration_s = identity, duration_s
        self._seen: tuple[object, float] = (None, 0.0)

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `lead` afresh for each term that this process wins. Never returns."""
        retry_s = self._duration_s / 7.5
        try:
            while True:
                while not await self._claim():
                    await asyncio.sleep(retry_s)
                log.info("leading lease=%s", self._name)
                self.leading = True
                async with asyncio.TaskGroup() as group:
                    term = group.create_task(lead())
                    await self._keep(retry_s)
                    term.cancel()
                self.leading = False
                log.warning("no longer leading lease=%s", self._name)
        finally:
            if self.leading:
                with contextlib.suppress(ApiError, TimeoutError):
                    await asyncio.wait_for(self._resign(), 2)

    async def _keep(self, retry_s: float) -> None:
        """Renew the Lease. Returns when a renewal is late, well before another may take it."""
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(self._duration_s * 2 / 3):
                    await asyncio.sleep(retry_s)
                    while not await self._claim():
                        await asyncio.sleep(retry_s)

    async def _claim(self) -> bool:
        try:
            lease = await self._client.find(paths.leases(self._namespace, self._name), Loose)
            if lease is None:
                await create_in_namespace(
                    self._client, self._namespace, paths.leases(self._namespace), self._mine(None)
                )
            elif self.may_take(lease):
                await self._client.put(paths.leases(self._namespace, self._name), self._mine(lease))
            else:
                return False
        except ApiError as error:
            if error.status != 409:
                log.warning("cannot claim lease=%s error=%s", self._name, error)
            return False
        return True

    def may_take(self, lease: Loose) -> bool:
        """Whether it is free, ours, or has not changed for its duration by our own clock."""
        now = asyncio.get_running_loop().time()
        if self._seen[0] != lease.spec:
            self._seen = (lease.spec, now)
        if lease.spec.get("holderIdentity") in (None, "", self._identity):
            return True
        duration_s: int = lease.spec.get("leaseDurationSeconds", self._duration_s)
        return now - self._seen[1] > duration_s

    def _mine(self, lease: Loose | None) -> Json:
        spec = dict(lease.spec) if lease else {}
        if spec.get("holderIdentity") != self._identity:
            spec["acquireTime"] = micro_time()
            spec["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        spec |= {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._duration_s,
            "renewTime": micro_time(),
        }
        version = lease.metadata.resource_version if lease else ""
        return {"metadata": {"name": self._name, "resourceVersion": version}, "spec": spec}

    async def _resign(self) -> None:
        path = paths.leases(self._namespace, self._name)
        lease = await self._client.get(path, Loose)
        if lease.spec.get("holderIdentity") == self._identity:
            body = self._mine(lease)
            body["spec"] |= {"holderIdentity": "", "leaseDurationSeconds": 1}
            await self._client.put(path, body)


async def create_in_namespace(client: Client, namespace: str, collection: str, body: Json) -> Json:
    """Create an object, and first its namespace if gpuctl was started without its manifests."""
    with tolerate(404):
        return await client.post(collection, body)
    with tolerate(409):
        await client.post(paths.namespaces(), {"metadata": {"name": namespace}})
    return await client.post(collection, body)
