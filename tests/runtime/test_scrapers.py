"""Who gets the series that name a tenant."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuctl.config.common import ServiceSettings
from gpuctl.kube.client import ApiError
from gpuctl.runtime.http import probe_routes
from gpuctl.runtime.scrapers import Scrapers
from tests.virtual_time import on_virtual_time


class Reviewer:
    """Tokens are their users' names."""

    def __init__(self, setting="token"):
        self.allowed, self.is_down, self.calls = {"prometheus"}, False, 0
        registry = CollectorRegistry()
        Gauge("used", "", ["namespace"], registry=registry).labels("secret-team").set(1)
        Gauge("share", "", ["queue"], registry=registry).labels("secret-queue").set(1)
        Counter("gpuctl_work_failures", "", ["queue"], registry=registry).labels("bind").inc()
        scrapers = Scrapers(ServiceSettings(metrics_auth=setting), self)
        self._handler = probe_routes(registry, ready=lambda: None, scrapers=scrapers)[-1].handler

    async def post(self, path, body):
        self.calls, spec = self.calls + 1, body["spec"]
        if self.is_down:
            raise ApiError(0, "down")
        if path.endswith("tokenreviews"):
            known = spec["token"] != "forged"
            return {"status": {"authenticated": known, "user": {"username": spec["token"]}}}
        return {"status": {"allowed": spec["user"] in self.allowed}}

    async def scrape(self, token=None):
        """The number of tenants that are named, or the status of a refusal."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            reply = await self._handler(make_mocked_request("GET", "/metrics", headers))
        except web.HTTPException as refusal:
            return refusal.status
        assert b'queue="bind"' in reply.body
        return reply.body.count(b"secret-")


@pytest.mark.parametrize(
    ("token", "answer"),
    [(None, 0), ("prometheus", 2), ("tenant", 403), ("forged", 401), ("é", 401)],
)
@on_virtual_time
async def test_tenants_are_named_only_to_a_token_with_the_right(token, answer):
    assert await Reviewer().scrape(token) == answer
    assert await Reviewer("auto").scrape(token) == 2


@on_virtual_time
async def test_a_right_is_remembered_for_a_minute_and_through_an_outage():
    api = Reviewer()
    assert [await api.scrape("prometheus") for _ in range(5)] == [2] * 5 and api.calls == 2
    api.is_down = True
    await asyncio.sleep(600)
    assert (await api.scrape("prometheus"), await api.scrape("tenant")) == (2, 503)
    api.is_down, api.allowed = False, set()
    assert await api.scrape("prometheus") == 403
    api.is_down = True
    assert await api.scrape("prometheus") == 503
