"""GpuQueues through all of `serve`: borrowing, limits, reclaim, statuses and metrics."""

from asyncio import sleep

import pytest

from tests.server.crowd import crowded
from tests.server.rig import GPUQUEUES, serving
from tests.testbed import specs
from tests.testbed.specs import member
from tests.virtual_time import on_virtual_time


def status(rig, name):
    return rig.api.objects[f"{GPUQUEUES}/{name}"]["status"]


@on_virtual_time
async def test_an_owner_takes_back_its_guarantee_from_the_youngest_whatever_its_priority():
    async with crowded(a=(4,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 2})
        rig.add_queue("blue", {"guaranteed": 2})
        for number in range(4):
            rig.create(f"blue-{number}", namespace="blue", compute=100, priority=100)
            await sleep(100)
        crowd.job("red", 3, namespace="red", compute=100)  # the totals are full, so no filter call
        await sleep(60)
        assert sorted(rig.api.evicted) == ["blue-2", "blue-3"]
        assert (len(crowd.bound("red")), rig.api.events("blue-3")) == (2, ["Reclaimed"])
        figures = [status(rig, "red")[k] for k in ("used", "borrowed", "waiting", "waitingPods")]
        assert figures == [2, 0, 1, 1]
        writes = rig.writes()
        await sleep(300)
        assert rig.writes() == writes


@on_virtual_time
async def test_reclaim_goes_card_by_card_and_loses_the_least_work():
    async with crowded(a=(1,), b=(1,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 1})
        await rig.run("old", "a", memory="12Gi")
        await sleep(1000)
        for number in range(4):
            await rig.run(f"young-{number}", "b", memory="4Gi")
            await sleep(10)
        rig.create("owner", namespace="red", memory="8Gi")
        await sleep(30)
        assert (sorted(rig.api.evicted), crowd.bound()["owner"]) == (["young-2", "young-3"], "b")


@on_virtual_time
async def test_a_borrower_has_its_minimum_run_time_and_no_new_one_takes_the_room_meanwhile():
    async with crowded(a=(2,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 2})
        rig.add_queue("blue", minRuntimeSeconds=300)
        await rig.run("borrower", namespace="blue")
        await sleep(100)
        rig.create("owner", namespace="red", gpu=2)
        await sleep(5)
        rig.create("latecomer", namespace="blue", priority=100)
        await sleep(190)
        assert (rig.api.evicted, list(crowd.bound())) == ([], ["borrower"])
        await sleep(15)
        assert list(crowd.bound()) == ["owner"]


@on_virtual_time
async def test_reclaim_keeps_to_disruption_budgets():
    async with crowded(a=(2,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 2})
        rig.add_budget("web", {"app": "web"}, 0)
        await rig.run("older")
        await sleep(100)
        await rig.run("guarded", labels={"app": "web"})
        crowd.job("red", 2, namespace="red")
        await sleep(60)
        assert rig.api.evicted == ["older"]
        rig.add_budget("web", {"app": "web"}, 1)
        await sleep(30)
        assert len(crowd.bound("red")) == 2


@on_virtual_time
async def test_a_group_reclaims_whole_and_only_within_its_guarantee():
    async with crowded(a=(2,), b=(2,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 3})
        crowd.job("guest", 4)
        await sleep(5)
        crowd.job("large", 4, namespace="red", **member("large", 4))
        await sleep(60)
        assert rig.api.evicted == []
        crowd.job("fair", 3, namespace="red", **member("fair", 3))
        await sleep(30)
        assert (len(rig.api.evicted), len(crowd.bound("fair"))) == (3, 3)


@on_virtual_time
async def test_priority_takes_only_what_another_queue_has_borrowed():
    async with crowded(a=(2,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 1})
        crowd.job("red", 2, namespace="red")
        await sleep(5)
        crowd.job("urgent", 2, priority=100)
        await sleep(60)
        assert (len(crowd.bound("red")), len(crowd.bound("urgent"))) == (1, 1)
        (survivor,) = crowd.bound("red")
        rig.create("another", priority=100, compute=100)
        assert rig.propose("another", a=[survivor]) == {}


@on_virtual_time
async def test_a_limit_counts_holds_and_survives_a_failover_and_lifts_by_itself():
    async with crowded(a=(1,), b=(2,)) as (rig, crowd):
        rig.add_queue("red", {"limit": 1.5})
        crowd.job("red", 4, namespace="red", compute=50)
        await sleep(5)
        await crowd.crash()
        await sleep(5)
        assert sorted(crowd.bound()) == ["red-0", "red-1", "red-2"]
        assert "red uses 1.5 of its 1.5 cards and this needs 0.5 more" in crowd.reasons["red-3"]
        rig.add_queue("red", {"limit": 2})
        await sleep(5)
        assert len(crowd.bound()) == 4


@on_virtual_time
async def test_a_limit_holds_at_bind():
    async with serving(a=(2,)) as rig:
        rig.add_queue("red", {"limit": 1})
        for name in "pq":
            rig.create(name, namespace="red")
        assert rig.filter("p").nodes == ["a"]
        assert "its queue is at its limit" in await rig.bind("q", "a")
        rig.add_queue("red", {"limit": 0.5})
        assert "its queue is at its limit" in await rig.bind("p", "a")


@on_virtual_time
async def test_a_pod_goes_to_the_model_on_which_its_queue_has_headroom():
    async with crowded() as (rig, crowd):
        rig.add_node("h", specs.devices("h", 4, 81000, "NVIDIA H100 80GB HBM3"))
        rig.add_node("t", specs.devices("t", 2))
        rig.add_queue("red", {"model": "H100", "guaranteed": 1, "limit": 1}, {"limit": 1})
        crowd.job("red", 3, namespace="red")
        await sleep(5)
        assert crowd.bound() == {"red-0": "h", "red-1": "t"}


@on_virtual_time
async def test_a_pod_that_never_comes_for_its_room_evicts_ever_more_rarely():
    async with crowded(a=(1,)) as (rig, crowd):
        rig.add_queue("red", {"guaranteed": 1})
        crowd.vetoes["ghost"] = ["a"]
        rig.create("ghost", namespace="red")
        for number in range(120):
            if not [name for name in rig.api.pods if name != "ghost"]:
                rig.create(f"guest-{number}")
            await sleep(30)
        assert len(rig.api.evicted) <= 12


@on_virtual_time
async def test_a_status_names_a_conflict_and_guarantees_above_capacity():
    async with serving(a=(2,)) as rig:
        rig.add_queue("first", {"guaranteed": 2}, namespaces=["shared"])
        rig.add_queue("second", {"guaranteed": 1}, namespaces=["shared", "own"])
        rig.add_queue("broken", {"guaranteed": 2, "limit": 1})
        await sleep(5)
        assert "add up to 3 and the cluster has 2" in status(rig, "first")["warning"]
        assert "shared is in the GpuQueues first and second" in status(rig, "second")["warning"]
        assert "below its guarantee" in status(rig, "broken")["warning"]


@on_virtual_time
async def test_card_seconds_and_pending_pods_are_by_namespace():
    async with crowded(a=(1,)) as (rig, crowd):
        rig.add_queue("research", {"limit": 0.25}, namespaces=["ml"])
        await rig.run("share", namespace="ml", memory="4Gi")
        rig.create("over", namespace="ml", memory="4Gi")
        rig.create("lonely", **member("g", 2))
        await sleep(100)
        await rig.metrics.snapshot()
        value = rig.metrics.registry.get_sample_value
        assert value("gpuctl_pending_pods", {"namespace": "ml", "reason": "queue"}) == 1
        assert value("gpuctl_pending_pods", {"namespace": "default", "reason": "group"}) == 1
        crowd.delete("over", "share")
        await sleep(100)
        await rig.metrics.snapshot()
        labels = {"namespace": "ml", "queue": "research", "model": "Tesla T4"}
        assert value("gpuctl_card_seconds_total", labels) == pytest.approx(25, abs=0.01)
        assert value("gpuctl_waiting_pods") == 1
