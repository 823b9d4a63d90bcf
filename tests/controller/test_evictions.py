"""What the controller does about an agent's request to evict, on a virtual clock."""

import asyncio
import contextlib

import pytest

from gpuctl.controller.evictions import Evictions
from gpuctl.controller.reports import Reports
from gpuctl.kube import paths
from gpuctl.kube.events import Events
from gpuctl.kube.eviction import JOB_TRACKING
from gpuctl.objects.gpupods import CARD_FAULT, OVERUSE, Eviction, GpuPod, encode_gpupod
from gpuctl.objects.meta import Loose
from tests.fake_api import PODS, FakeApi
from tests.testbed import specs
from tests.virtual_time import now_s, on_virtual_time, running


class Api(FakeApi):
    """A deleted pod stays for its grace period. `deletions` has the time, name and new period."""

    def __init__(self):
        super().__init__()
        self.deletions = []

    def _answer(self, method, path, body):
        if method != "DELETE" or not path.startswith(PODS):
            return super()._answer(method, path, body)
        self.deletions.append((round(now_s()), path.split("/")[-1], body.get("gracePeriodSeconds")))
        own_s = self.objects[path]["spec"]["terminationGracePeriodSeconds"]
        grace_s = body.get("gracePeriodSeconds", own_s)
        leaving = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
        return self.change(path, {"metadata": leaving | {"deletionGracePeriodSeconds": grace_s}})

    def add(self, name, finalizers=(), **spec):
        pod = specs.pod(name, nodeName="a", **spec)
        pod["metadata"] |= {"uid": name, "finalizers": list(finalizers)}
        self.create_pod(pod)

    def report(self, name, reason, node="a"):
        eviction = Eviction(reason, "Facts") if reason else None
        made = GpuPod(namespace="default", name=name, pod_uid=name, node=node, eviction=eviction)
        raw = encode_gpupod(made)
        raw["metadata"]["uid"] = f"report-{name}"
        self.store(paths.gpupods("default"), raw)


@contextlib.asynccontextmanager
async def controller():
    api = Api()
    evictions = Evictions(api, Events(api, "test"), lambda: None)
    reports = Reports(api, [evictions])
    api.follow(
        "gpupods", Loose, reports.set_gpupod, lambda o: reports.remove_gpupod(o.metadata.uid)
    )
    async with running(evictions.queue.run(), reports.queue.run()):
        yield api


@on_virtual_time
async def test_overusers_are_deleted_one_by_one_and_their_jobs_still_count_them():
    async with controller() as api:
        for name in "ab":
            api.add(name, [JOB_TRACKING])
            api.report(name, OVERUSE)
        await asyncio.sleep(3600)
    assert api.deletions == [(0, "a", None), (2, "b", None)]
    assert api.evicted == [] and api.pods["a"]["metadata"]["finalizers"] == [JOB_TRACKING]
    assert api.events("a") == ["GpuMemoryEviction"]


@pytest.mark.parametrize("answer", [429, 500], ids=["a budget", "two budgets"])
@on_virtual_time
async def test_budgets_and_a_grace_period_keep_an_overuser_for_ten_minutes(answer):
    async with controller() as api:
        api.fail("POST", "/a/eviction", answer)
        for name in "ab":
            api.add(name, terminationGracePeriodSeconds=86400)
            api.report(name, OVERUSE)
        await asyncio.sleep(3600)
    assert sorted(api.deletions) == [
        (0, "b", None),
        (600, "a", None),
        (600, "b", 30),
        (610, "a", 30),
    ]
    assert api.events("a")[0] == "GpuMemoryOveruse"


@on_virtual_time
async def test_a_pause_in_overuse_stops_the_clock_and_does_not_reset_it():
    async with controller() as api:
        api.fail("POST", "eviction", 429)
        api.add("a")
        for reason, seconds in ((OVERUSE, 500), (None, 1000), (OVERUSE, 500)):
            api.report("a", reason)
            await asyncio.sleep(seconds)
    assert api.deletions == [(1600, "a", None)]


@on_virtual_time
async def test_a_dead_card_loses_its_jobs_pods_uncounted_and_within_their_budgets():
    async with controller() as api:
        api.fail("POST", "/guarded/eviction", 429)
        for name, finalizers in {
            "job": [JOB_TRACKING],
            "guarded": [JOB_TRACKING],
            "bare": [],
        }.items():
            api.add(name, finalizers)
            api.report(name, CARD_FAULT)
        await asyncio.sleep(3600)
    assert (api.evicted, api.deletions) == (["job"], [])
    assert [api.pods[name]["metadata"]["finalizers"] for name in ("job", "guarded")] == [
        [],
        [JOB_TRACKING],
    ]


@pytest.mark.parametrize("reason", [OVERUSE, CARD_FAULT])
@on_virtual_time
async def test_a_report_from_another_node_harms_nobody_and_is_deleted(reason):
    async with controller() as api:
        api.add("a", [JOB_TRACKING])
        api.report("a", reason, node="elsewhere")
        await asyncio.sleep(3600)
    assert (api.evicted, api.deletions, list(api.objects)) == ([], [], [f"{PODS}/a"])
