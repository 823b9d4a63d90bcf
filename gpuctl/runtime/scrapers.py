"""Keeping the series that name a tenant from all but those who may get `/metrics`."""

import asyncio
import hashlib
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuctl.config.common import ServiceSettings
from gpuctl.kube.client import ApiError, Client

_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_TENANT_LABELS = frozenset({"namespace", "pod", "container", "queue"})
_WORK_QUEUES = "gpuctl_work_failures_total"  # its `queue` is one of the program's own

_REMEMBER_S = 60.0
_OUTAGE_S = 3600.0  # metrics matter most while the API server is down
_REMEMBERED = 256


class WithoutTenants(Collector):
    """A registry's metrics, but for those that name a tenant."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            is_public = all(_TENANT_LABELS.isdisjoint(each.labels) for each in family.samples)
            if is_public or f"{family.name}_total" == _WORK_QUEUES:
                yield family


class Scrapers:
    """Asks the API server who a scraper is, and whether it may read everything."""

    def __init__(self, settings: ServiceSettings, client: Client) -> None:
        self._client, self._needs_token = client, settings.metrics_auth == "token"
        self._allowed_at_s: dict[bytes, float] = {}  # by the token's digest
        # Anybody can call, and must not use up the program's own share of the API server.
        self._one_review = asyncio.Lock()

    async def may_see_tenants(self, request: web.Request) -> bool:
        """False with no token. A token that does not do is refused, so that somebody notices."""
        if not self._needs_token:
            return True
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            return False
        if not token.isascii():
            raise web.HTTPUnauthorized(text="the token is not valid\n")
        key, now_s = hashlib.sha256(token.encode()).digest(), asyncio.get_running_loop().time()
        age_s = now_s - self._allowed_at_s.get(key, -_OUTAGE_S)
        if age_s < _REMEMBER_S:
            return True
        try:
            if key in self._allowed_at_s:
                await self._review(token)
            else:
                async with self._one_review:
                    await self._review(token)
        except ApiError as error:
            if age_s < _OUTAGE_S:
                return True
            raise web.HTTPServiceUnavailable(text="the token cannot be checked now\n") from error
        except web.HTTPException:
            self._allowed_at_s.pop(key, None)
            raise
        if len(self._allowed_at_s) >= _REMEMBERED:
            del self._allowed_at_s[min(self._allowed_at_s, key=self._allowed_at_s.__getitem__)]
        self._allowed_at_s[key] = now_s
        return True

    async def _review(self, token: str) -> None:
        """Raises the answer to a token that may not."""
        found = (await self._client.post(_TOKEN_REVIEWS, {"spec": {"token": token}}))["status"]
        if not found.get("authenticated"):
            raise web.HTTPUnauthorized(text="the token is not valid\n")
        user = found["user"]
        spec = {key: user.get(key) for key in ("uid", "groups", "extra")} | {
            "user": user["username"],
            "nonResourceAttributes": {"path": "/metrics", "verb": "get"},
        }
        if not (await self._client.post(_ACCESS_REVIEWS, {"spec": spec}))["status"]["allowed"]:
            raise web.HTTPForbidden(
                text=f"{user['username']} may not get /metrics; bind it to the ClusterRole "
                "gpuctl-metrics\n"
            )
