"""What the controller does about an agent's request to evict, on a virtual clock."""

import asyncio
import contextlib

import pytest

from gpuctl.controller.dead_cards import DeadCards, Pace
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

    def add(self, name, finalizers=(), owner="", node="a", **spec):
        pod = specs.pod(name, nodeName=node, **spec)
        pod["metadata"]["ownerReferences"] = [{"kind": owner, "controller": True}] if owner else []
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
    dead_cards = DeadCards(api, Events(api, "test"), pace := Pace(), lambda: None)
    reports = Reports(api, [evictions, dead_cards])
    api.follow("gpunodes", Loose, pace.set_gpunode, None)
    api.follow(
        "gpupods", Loose, reports.set_gpupod, lambda o: reports.remove_gpupod(o.metadata.uid)
    )
    async with running(evictions.queue.run(), dead_cards.queue.run(), reports.queue.run()):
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


def cards(api, node, *healthy):
    devices = [
        d | {"healthy": h} for d, h in zip(specs.devices(node, len(healthy)), healthy, strict=True)
    ]
    api.store(paths.gpunodes(), specs.gpunode(node, devices))


@on_virtual_time
async def test_a_dead_card_loses_the_pods_that_have_an_owner_uncounted_and_within_their_budgets():
    async with controller() as api:
        api.fail("POST", "/guarded/eviction", 429)
        owners = {"job": "Job", "guarded": "Job", "web": "ReplicaSet", "static": "Node", "bare": ""}
        for name, owner in owners.items():
            api.add(name, [JOB_TRACKING] if owner == "Job" else [], owner)
            api.report(name, CARD_FAULT)
        await asyncio.sleep(3600)
        assert (api.evicted, api.deletions) == (["job", "web"], [])
        finalizers = [api.pods[name]["metadata"]["finalizers"] for name in ("job", "guarded")]
        assert finalizers == [[], [JOB_TRACKING]]
        assert api.events("bare") == ["GpuFault"] == api.events("guarded")[:1]
        api.heal()
        await asyncio.sleep(11)
        assert api.evicted[2:] == ["guarded"]


@pytest.mark.parametrize("stated_by", ["members", "PodGroup"])
@pytest.mark.parametrize(
    ("minimum", "dead", "evicted"), [(3, "a", "abc"), (2, "a", "a"), (2, "ab", "abc")]
)
@on_virtual_time
async def test_a_group_goes_whole_where_it_would_fall_below_its_minimum(
    stated_by, minimum, dead, evicted
):
    async with controller() as api:
        if stated_by == "members":
            labels = {"gpuctl.io/group": "g", "gpuctl.io/group-min": str(minimum)}
        else:
            labels = {"scheduling.x-k8s.io/pod-group": "g"}
            groups = paths.path("/apis/scheduling.x-k8s.io/v1alpha1", "podgroups", "default")
            api.store(groups, {"metadata": {"name": "g"}, "spec": {"minMember": minimum}})
        for name in "abc":
            api.add(name, [JOB_TRACKING], "Job", "a" if name in dead else "b", labels=labels)
        api.add("other", [JOB_TRACKING], "Job", labels={"gpuctl.io/group": "h"})
        for name in dead:
            api.report(name, CARD_FAULT)
        await asyncio.sleep(3600)
    assert "".join(sorted(api.evicted)) == evicted
    assert all(api.pods[name]["metadata"]["finalizers"] == [] for name in evicted)


@on_virtual_time
async def test_nodes_lose_their_tenants_in_turn_and_none_does_while_most_cards_are_unhealthy():
    async with controller() as api:
        for node in "abc":
            cards(api, node, False, False, False, True)
            for name in (f"{node}1", f"{node}2"):
                api.add(name, owner="ReplicaSet", node=node)
                api.report(name, CARD_FAULT, node)
        await asyncio.sleep(3600)
        assert api.evicted == [] and "common cause" in api.all_events[0]["message"]
        for node in "abc":
            cards(api, node, False, True, True, True)
        for nodes in (1, 2, 3):
            await asyncio.sleep(15 if nodes == 1 else 70)
            assert (len(api.evicted), len({name[0] for name in api.evicted})) == (2 * nodes, nodes)


@pytest.mark.parametrize("reason", [OVERUSE, CARD_FAULT])
@on_virtual_time
async def test_a_report_from_another_node_harms_nobody_and_is_deleted(reason):
    async with controller() as api:
        api.add("a", [JOB_TRACKING], "Job")
        api.report("a", reason, node="elsewhere")
        await asyncio.sleep(3600)
    assert (api.evicted, api.deletions, list(api.objects)) == ([], [], [f"{PODS}/a"])
