"""Quotas on what GPU pods hold, while the replicas' watches lag and calls fail."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuctl.config.serve import ServeSettings
from gpuctl.hardware.machine import machine_from
from gpuctl.kube import paths
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.webhook import quotas
from gpuctl.server.webhook.review import Admission, review
from gpuctl.server.webhook.steps import Webhook
from tests.fake_api import PODS, FakeApi
from tests.testbed import specs
from tests.virtual_time import now_s, on_virtual_time, running

QUOTAS = paths.path("/api/v1", "resourcequotas", "default")
GPU, MEMORY = "nvidia.com/gpu", "gpuctl.io/memory"
WHOLE = {"gpuctl.io/gpu": "1"}
T4, A100 = (
    replace(machine_from({"model": model, "count": 2}), labels={"pool": model}).node(model)
    for model in ("T4", "A100-SXM4-80GB")
)


@pytest.fixture(autouse=True)
def _virtual_wall_clock(monkeypatch):
    monkeypatch.setattr(quotas, "time", SimpleNamespace(time=now_s))


class Api(FakeApi):
    """Its watches show a change after `lag_s`."""

    def __init__(self, hard, lag_s=0.0):
        self.history, self.lag_s = [], lag_s
        super().__init__()
        self.store(paths.namespaces(), {"metadata": {"name": "default"}})
        hard = {f"requests.{name}": str(amount) for name, amount in hard.items()}
        self.store(
            QUOTAS, {"metadata": {"name": "old", "namespace": "default"}, "spec": {"hard": hard}}
        )

    def _tell(self, collection, raw, *, gone):
        if collection == PODS:
            event = {"type": "DELETED" if gone else "MODIFIED", "object": raw}
            self.history.append((now_s() + self.lag_s, json.dumps(event).encode()))

    def _answer(self, method, path, body):
        if path.endswith("/resourcequotas"):
            return {"metadata": {"resourceVersion": "1"}, "items": [self.objects[f"{QUOTAS}/old"]]}
        reply = super()._answer(method, path, body)
        return reply | {"metadata": {"resourceVersion": "1"}} if path == paths.pods() else reply

    async def lines(self, path, params, timeout_s):
        sent = 0
        while True:
            await self.request("GET", path)  # so that `fail` breaks the stream too
            yield b""
            history = self.history if path == paths.pods() else []
            while sent < len(history) and history[sent][0] <= now_s():
                yield self.history[sent][1]
                sent += 1
            await asyncio.sleep(0.1)


@contextlib.asynccontextmanager
async def replicas(api, count=1, nodes=(), **settings):
    state = ClusterState()
    for each in nodes:
        state.ledger.set_node(each)
    webhooks = [Webhook(ServeSettings(**settings), api, state) for _ in range(count)]
    async with running(*(each.quotas.run() for each in webhooks)):
        await asyncio.sleep(0.1)
        yield webhooks


def limited(name, limits, **fields):
    return specs.container(name, gpu=None, **fields) | {"resources": {"limits": limits}}


async def create(api, webhook, name, limits=None, *, lands=True, **more):
    """The refusal's code and message, or None."""
    pod = specs.pod(name, limited("main", limits or {GPU: "1"}), **more)
    if name.endswith("-"):
        pod["metadata"]["generateName"] = pod["metadata"].pop("name")

    async def step(asked):
        """The API server calls `/admit` again when a later webhook has changed the pod."""
        is_own = any(name.startswith("gpuctl.io/") for name in limits or ())
        warnings = await webhook.steps()["/admit" if is_own else "/translate"](asked)
        await webhook.steps()["/admit"](asked)
        if lands:
            api.store(PODS, asked.object)
        return warnings

    response = await review(Admission("u", pod, "default"), step)
    return None if response["allowed"] else "{code} {message}".format(**response["status"])


@pytest.mark.parametrize("lag_s", [0, 5])
@on_virtual_time
async def test_two_replicas_admit_exactly_the_quota_in_few_writes(lag_s):
    api = Api({GPU: 50}, lag_s)
    async with replicas(api, 2) as both:

        async def arrive(number):
            await asyncio.sleep(number // 20 * 0.7)
            return await create(api, both[number % 2], f"p{number}")

        refusals = await asyncio.gather(*map(arrive, range(200)))
        assert refusals.count(None) == len(api.pods) == 50
        assert api.count("PUT") < 15
        await asyncio.sleep(100)
        assert "exceeded quota: old" in await create(api, both[0], "later")
    async with replicas(api) as (restarted,):
        assert "used: requests.nvidia.com/gpu=50," in await create(api, restarted, "later")


@on_virtual_time
async def test_a_deleted_pod_gives_its_room_back_at_once():
    api = Api({GPU: 1})
    async with replicas(api) as (webhook,):
        for name in "abc":
            assert await create(api, webhook, name) is None
            api.remove(f"{PODS}/{name}")
            await asyncio.sleep(1)


@on_virtual_time
async def test_a_pod_that_a_later_check_refused_holds_its_room_briefly_and_may_try_again():
    api = Api({GPU: 1})
    async with replicas(api) as (webhook,):
        assert await create(api, webhook, "a", lands=False) is None
        assert await create(api, webhook, "a", lands=False) is None
        assert "1 for pods still being created" in await create(api, webhook, "b")
        await asyncio.sleep(41)
        assert await create(api, webhook, "b") is None


@on_virtual_time
async def test_a_pod_stuck_in_deletion_stops_counting():
    api = Api({GPU: 1})
    async with replicas(api) as (webhook,):
        await create(api, webhook, "a")
        api.change(f"{PODS}/a", {"metadata": {"deletionTimestamp": "1970-01-01T00:01:00Z"}})
        await asyncio.sleep(80)
        assert "exceeded quota" in await create(api, webhook, "b")
        await asyncio.sleep(20)
        assert await create(api, webhook, "b") is None


@pytest.mark.parametrize(
    ("resource", "limits", "init", "asked"),
    [
        (GPU, {GPU: "1"}, [limited("first", {GPU: "3"})], 3),
        (GPU, {GPU: "2"}, [limited("side", {GPU: "2"}, restartPolicy="Always")], 4),
        ("nvidia.com/gpumem", {GPU: "1", "nvidia.com/gpumem": "3k"}, [], 3000),
        ("nvidia.com/mig-1g.10gb", {"nvidia.com/mig-1g.10gb": "3"}, [], 3),
    ],
)
@on_virtual_time
async def test_a_pod_counts_as_kubernetes_would_have_counted_it(resource, limits, init, asked):
    api = Api({resource: 2})
    async with replicas(api) as (webhook,):
        refusal = await create(api, webhook, "a", limits, init=init)
    assert refusal.startswith(f"403 exceeded quota: old, requested: requests.{resource}={asked},")


@pytest.mark.parametrize(
    ("hard", "limits", "admitted"),
    [
        ({GPU: 0}, {MEMORY: "1Mi"}, 0),
        ({GPU: 0, MEMORY: "1Gi"}, {"gpuctl.io/gpu": "2"}, 0),
        ({GPU: 3}, {"gpuctl.io/gpu": "2"}, 1),
        ({GPU: 1}, {MEMORY: "4Gi"}, 3),
        ({GPU: 1}, {MEMORY: "1Gi", "gpuctl.io/compute": "25"}, 4),
        ({GPU: 1}, {"aliyun.com/gpu-mem": "7"}, 2),
        ({MEMORY: "30Gi"}, WHOLE, 2),
        ({MEMORY: "30Gi"}, {GPU: "1"}, 2),
        ({MEMORY: "30Gi"}, {MEMORY: "1Gi", "gpuctl.io/compute": "100"}, 2),
        ({MEMORY: "15Gi"}, {"gpuctl.io/compute": "30"}, 3),
        ({MEMORY: "3G"}, {MEMORY: "1G"}, 3),
    ],
)
@on_virtual_time
async def test_a_quota_counts_what_a_pod_holds_whatever_it_wrote(hard, limits, admitted):
    api = Api(hard)
    async with replicas(api, nodes=[T4]) as (webhook,):
        refusals = [await create(api, webhook, "web-", limits) for _ in range(admitted + 1)]
    assert refusals[:-1] == [None] * admitted and "403 exceeded quota: old" in refusals[-1]
    assert len(api.pods) == api.count("PUT") + api.count("POST") == admitted


@on_virtual_time
async def test_a_pod_counts_the_most_that_it_could_get_until_it_is_bound():
    api = Api({MEMORY: "90Gi"})
    async with replicas(api, nodes=[T4, A100]) as (webhook,):
        assert await create(api, webhook, "a", WHOLE) is None
        assert "a nodeSelector narrows that" in await create(api, webhook, "b", WHOLE)
        pod = api.pods["a"]
        device = {"uuid": T4.cards[0].uuid, "memoryMiB": 14972, "compute": 100}
        record = {"version": 1, "podUID": pod["metadata"]["uid"], "node": "T4"}
        text = json.dumps(record | {"containers": {"main": [device]}})
        bound = {"annotations": {"gpuctl.io/allocation": text}}
        api.change(f"{PODS}/a", {"metadata": bound, "spec": {"nodeName": "T4"}})
        await asyncio.sleep(1)
        assert f"used: requests.{MEMORY}=14972Mi" in await create(api, webhook, "b", WHOLE)
        assert await create(api, webhook, "b", WHOLE, nodeSelector={"pool": "T4"}) is None
        model = {"gpuctl.io/model": "T4"}
        assert await create(api, webhook, "c", WHOLE, annotations=model) is None


@on_virtual_time
async def test_with_no_node_yet_a_pod_counts_its_pools_card_or_the_largest_that_would_do():
    api = Api({MEMORY: "40Gi"})
    async with replicas(api) as (webhook,):
        assert "exceeded quota" in await create(api, webhook, "a", WHOLE)
        model = {"gpuctl.io/model": "T4"}
        assert await create(api, webhook, "a", WHOLE, annotations=model) is None
    async with replicas(api, pools=[specs.pool("t4")]) as (webhook,):
        assert await create(api, webhook, "b", WHOLE) is None


@on_virtual_time
async def test_another_pods_ticket_admits_nobody():
    api = Api({GPU: 1}, lag_s=5)
    async with replicas(api) as (webhook,):
        assert await create(api, webhook, "web-", WHOLE) is None
        (first,) = api.pods.values()
        copied = first["metadata"]["annotations"]
        assert "exceeded quota" in await create(api, webhook, "web-", WHOLE, annotations=copied)


@on_virtual_time
async def test_a_forged_note_gives_no_credit():
    api = Api({GPU: 3})
    for name, note in {"minus": f'{{"{GPU}": -5}}', "junk": "{"}.items():
        api.create_pod(specs.pod(name, annotations={"gpuctl.io/translated-from": note}))
    async with replicas(api) as (webhook,):
        assert await create(api, webhook, "a") is None
        assert "exceeded quota" in await create(api, webhook, "b")


@on_virtual_time
async def test_pods_under_no_quota_cost_no_call():
    api = Api({"cpu": 1})
    async with replicas(api) as (webhook,):
        api.calls.clear()
        assert await create(api, webhook, "a", WHOLE) is None
    assert {path for _, path in api.calls} <= {paths.path("/api/v1", "resourcequotas")}


@pytest.mark.parametrize(
    "fault",
    [("GET", "resourcequotas", "hang"), ("PUT", "leases", 500), ("GET", paths.pods(), 500)],
)
@on_virtual_time
async def test_a_quota_that_cannot_be_checked_admits_nothing_until_it_can(fault):
    api = Api({GPU: 2})
    async with replicas(api) as (webhook,):
        await create(api, webhook, "a")
        api.fail(*fault)
        await asyncio.sleep(20)
        assert (await create(api, webhook, "b")).startswith(
            "503 cannot check the quotas of default"
        )
        assert now_s() < 30
        api.heal()
        await asyncio.sleep(10)
        assert await create(api, webhook, "b") is None
