"""What `serve` does between kube-scheduler's calls: waking pods, booking strays, closing nodes."""

import asyncio

from gpuctl.kube import paths
from gpuctl.objects import names
from gpuctl.server.controllers import dead_agents
from tests.server.rig import GPUNODES, serving
from tests.testbed import auditor
from tests.virtual_time import on_virtual_time


def disable(rig, node, *indexes):
    uuids = [f"GPU-{node}-{index}" for index in indexes]
    rig.api.change(f"{GPUNODES}/{node}", {"spec": {"disabledDevices": uuids}})


@on_virtual_time
async def test_a_card_that_returns_wakes_as_many_pods_as_it_holds_highest_priority_first():
    async with serving(a=(1,)) as rig:
        disable(rig, "a", 0)
        for priority in range(5):
            rig.filter(rig.create(f"p{priority}", memory="8Gi", priority=priority))
        disable(rig, "a")
        await asyncio.sleep(1)
        assert [rig.touches(f"p{number}") for number in range(5)] == [0, 0, 0, 1, 1]


@on_virtual_time
async def test_a_pod_that_cannot_be_patched_backs_off_and_starves_no_other():
    async with serving(a=(1,)) as rig:
        disable(rig, "a", 0)
        rig.api.fail("PATCH", "pods/locked", 403)
        for name in ("locked", "next"):
            rig.filter(rig.create(name))
        disable(rig, "a")
        await asyncio.sleep(60)
        assert rig.touches("next") == 1
        assert rig.touches("locked") < 10


@on_virtual_time
async def test_churn_does_not_wake_pods_that_a_rule_keeps_waiting():
    term = {
        "labelSelector": {"matchLabels": {"app": "db"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    beside = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    async with serving(a=(1,)) as rig:
        await rig.run("tenant")
        for number in range(50):
            rig.filter(rig.create(f"p{number}", memory="1Gi", affinity=beside))
        for _ in range(6):
            rig.delete("tenant")
            await asyncio.sleep(10)
            await rig.run("tenant")
        assert rig.api.count("PATCH") == 0


@on_virtual_time
async def test_nothing_is_kept_of_deleted_pods_on_a_leader_or_a_standby():
    async with serving(a=(1,)) as rig:
        await rig.run("tenant")
        for number in range(40):
            rig.why_not = "this replica is a standby" if number % 2 else None
            rig.filter(rig.create(f"refused{number}", priority=number % 3 - 2))
            rig.create(f"stray{number}", nodeName="a")
            await asyncio.sleep(2)
            rig.delete(f"refused{number}", f"stray{number}")
        rig.why_not = None
        await asyncio.sleep(600)
        assert [pod.name for pod in rig.state.pods.values()] == ["tenant"]
        assert len(rig.serve.driver.cycle.pending) == 0
        assert [queue.name for queue in rig.queues if len(queue)] == []


@on_virtual_time
async def test_a_pod_that_went_around_the_scheduler_is_booked_once_it_fits():
    async with serving(a=(1,)) as rig:
        await rig.run("tenant")
        rig.create("stray", nodeName="a", memory="1Gi")
        await asyncio.sleep(1)
        assert auditor.record_of(rig.api.pods["stray"]) == {}
        assert "NotBooked" in rig.api.events("stray")
        rig.delete("tenant")
        await asyncio.sleep(11)
        assert auditor.record_of(rig.api.pods["stray"])["main"][0]["memoryMiB"] == 1024


def beat(rig, node, stamp):
    path = paths.leases("gpuctl-system", names.heartbeat_lease(node))
    collection, _, name = path.rpartition("/")
    rig.api.store(collection, {"metadata": {"name": name}, "spec": {"renewTime": stamp}})


async def turned_away(rig, node):
    assert await rig.schedule(rig.create("failed", memory="1Gi"), [node])
    rig.change("failed", status={"phase": "Failed", "reason": "UnexpectedAdmissionError"})


@on_virtual_time
async def test_a_node_gets_no_pod_from_its_first_admission_failure_until_its_agent_is_heard():
    async with serving(a=(1,), b=(1,)) as rig:
        beat(rig, "a", "first")
        await rig.run("tenant", "a", memory="1Gi")
        await turned_away(rig, "a")
        await asyncio.sleep(60)
        assert await rig.schedule(rig.create("replacement", memory="1Gi")) == "b"
        assert not rig.filter(rig.create("tied", memory="1Gi"), ["a"]).nodes
        beat(rig, "a", "second")
        await asyncio.sleep(2)
        assert (rig.touches("tied"), await rig.schedule("tied", ["a"])) == (1, "a")


@on_virtual_time
async def test_an_admission_failure_closes_no_node_for_ever_nor_again_after_a_restart():
    async with serving(a=(1,)) as rig:
        await turned_away(rig, "a")
        await asyncio.sleep(dead_agents.LONGEST_S + 2)
        assert rig.filter(rig.create("p")).nodes
        await rig.start()
        assert rig.filter("p").nodes
