"""`pools`, through all of `serve` and against a stand-in for Cluster Autoscaler."""

import contextlib
from asyncio import sleep

import pytest

from gpuctl.config.serve import ServeSettings
from tests.running import simulate
from tests.server.autoscaler import GPU_LABEL, KEPT, Autoscaler
from tests.server.crowd import crowded
from tests.server.rig import NODES
from tests.testbed import specs
from tests.testbed.specs import member, pool
from tests.virtual_time import on_virtual_time, running


@contextlib.asynccontextmanager
async def scaled(*pools, cloud=None):
    async with crowded(ServeSettings(pools=pools or (pool("t4"),))) as (rig, crowd):
        autoscaler = Autoscaler(rig, **({"t4": (2,)} if cloud is None else cloud))
        async with running(autoscaler.run()):
            yield rig, crowd, autoscaler


def note(rig, name):
    return rig.api.pods[name]["metadata"]["annotations"].get("gpuctl.io/scale-up", "")


def annotations(rig, node):
    return rig.api.objects[f"{NODES}/{node}"]["metadata"].get("annotations", {})


@pytest.mark.parametrize("crash_s", [None, 5, 12, 70, 107])
@on_virtual_time
async def test_it_buys_the_nodes_needed_from_zero_and_gives_them_back(crash_s):
    async with scaled() as (rig, crowd, autoscaler):
        crowd.job("p", 5, memory="12Gi")
        if crash_s:
            await sleep(crash_s)
            await crowd.crash()
        await sleep(200)
        assert (autoscaler.bought, len(crowd.bound("p-"))) == (["t4"] * 3, 5)
        assert (autoscaler.placeholders(), autoscaler.unready()) == ({}, [])
        writes = rig.writes()
        await sleep(900)
        assert (autoscaler.removed, rig.writes()) == ([], writes)
        crowd.delete(*crowd.bound())
        await sleep(700)
        assert (rig.nodes(), autoscaler.stranded) == ([], [])


@on_virtual_time
async def test_pods_land_as_they_were_packed_where_best_fit_would_need_a_node_more():
    async with scaled() as (rig, crowd, autoscaler):
        for number, size in enumerate((4, 4, 5, 5, 7, 7)):
            rig.create(f"p-{number}", memory=f"{size}Gi")
        await sleep(300)
        assert (autoscaler.bought, len(crowd.bound("p-"))) == (["t4"], 6)


@on_virtual_time
async def test_a_group_gets_all_its_nodes_or_none():
    async with scaled(pool("t4", maxNodes=3)) as (rig, crowd, autoscaler):
        crowd.job("large", 7, **member("large", 7))
        await sleep(60)
        assert "no more than its maxNodes of 3" in note(rig, "large-0")
        crowd.job("fair", 5, **member("fair", 5))
        await sleep(30)
        assert note(rig, "fair-4") == "a node of the pool t4 is coming for it"
        await sleep(200)
        assert (autoscaler.bought, len(crowd.bound("fair"))) == (["t4"] * 3, 5)


@on_virtual_time
async def test_nothing_is_bought_for_a_pod_that_a_node_would_not_help():
    async with scaled() as (rig, _, autoscaler):
        rig.add_queue("red", {"limit": 0})
        reasons = {
            "larger than any card": {"memory": "40Gi"},
            "needs model H100": {"annotations": {"gpuctl.io/model": "H100"}},
            "its group is not complete": member("g", 2),
            "scheduling gate": {"schedulingGates": [{"name": "x"}]},
            "its queue is at its limit": {"namespace": "red"},
            "does not match disk=ssd": {"nodeSelector": {"disk": "ssd"}},
            "its priority is below": {"priority": -11},
        }
        for number, written in enumerate(reasons.values()):
            rig.create(f"p{number}", **written)
        await sleep(60)
        assert autoscaler.placeholders() == {}
        assert [why for n, why in enumerate(reasons) if why not in note(rig, f"p{n}")] == []


@on_virtual_time
async def test_a_placeholder_goes_with_its_demand_and_follows_a_pods_zone():
    async with scaled(cloud={}) as (rig, crowd, autoscaler):
        zone = {"topology.kubernetes.io/zone": "b"}
        rig.add_node("cpu", [], labels=zone)
        rig.create("p", nodeSelector=zone)
        await sleep(20)
        (placeholder,) = autoscaler.placeholders().values()
        assert placeholder["spec"]["nodeSelector"] == {"pool": "t4"} | zone
        rig.change(placeholder["metadata"]["name"], status={"phase": "Failed"})
        await sleep(20)
        assert [each.get("status") for each in autoscaler.placeholders().values()] == [None]
        crowd.delete("p")
        await sleep(5)
        assert autoscaler.placeholders() == {}


@on_virtual_time
async def test_a_pool_that_does_not_deliver_is_backed_off_and_the_next_is_tried():
    async with scaled(pool("spot"), pool("t4")) as (rig, crowd, autoscaler):
        rig.create("p")
        await sleep(1150)
        assert list(autoscaler.placeholders()) == ["placeholder-spot-0"]
        await sleep(250)
        assert (crowd.bound(), rig.api.events("p")) == ({"p": "t4-0"}, ["PoolBackedOff"])


@on_virtual_time
async def test_a_pool_whose_node_is_not_as_described_is_named_and_buys_no_more():
    async with scaled(cloud={"t4": (1,)}) as (rig, _, autoscaler):
        rig.create("p", gpu=2)
        await sleep(400)
        assert (autoscaler.bought, autoscaler.placeholders()) == (["t4"], {})
        assert "matches t4-0, which has 1 of Tesla T4, but its machine has 2" in note(rig, "p")


@on_virtual_time
async def test_only_its_own_marks_are_removed():
    async with scaled(cloud={}) as (rig, crowd, _):
        for name in ("own", "theirs"):
            rig.add_node(name, specs.devices(name, 1))
        rig.api.change(f"{NODES}/theirs", {"metadata": {"annotations": {KEPT: "true"}}})
        crowd.job("p", 2)
        await sleep(5)
        assert annotations(rig, "own")[KEPT] == annotations(rig, "theirs")[KEPT] == "true"
        await rig.stop()
        crowd.delete("p-0", "p-1")
        await crowd.crash()
        await sleep(5)
        assert (annotations(rig, "own"), annotations(rig, "theirs")) == ({}, {KEPT: "true"})


@on_virtual_time
async def test_without_pools_nothing_is_marked_and_the_readiness_remedy_works_alone():
    async with crowded(ServeSettings(ready_for_autoscaler=False)) as (rig, crowd):
        autoscaler = Autoscaler(rig)
        rig.add_node("a", specs.devices("a", 2), labels={GPU_LABEL: "t4"})
        crowd.job("p", 3)
        await sleep(60)
        assert (rig.writes(), len(autoscaler.unready())) == (2, 1)
        for ready in (True, False):
            rig.settings = ServeSettings(ready_for_autoscaler=ready)
            await crowd.crash()
            await sleep(5)
            assert len(autoscaler.unready()) == (not ready)
        assert annotations(rig, "a") == {}


def taints(rig, node):
    return [each["key"] for each in rig.api.objects[f"{NODES}/{node}"]["spec"].get("taints", ())]


@on_virtual_time
async def test_a_node_that_never_offers_cards_is_given_up_and_another_is_bought():
    async with scaled() as (rig, crowd, autoscaler):
        autoscaler.duds.add("t4-0")
        rig.create("p")
        await sleep(1300)
        assert taints(rig, "t4-0") == ["gpuctl.io/no-cards"]
        warnings = simulate(objects=rig.all(NODES))["warnings"]
        assert any("t4-0 offered no cards in time" in each for each in warnings)
        await sleep(700)
        assert (autoscaler.bought, crowd.bound()) == (["t4", "t4"], {"p": "t4-1"})


@on_virtual_time
async def test_pods_that_fit_nowhere_keep_no_empty_node_of_karpenters_and_others_still_get_it():
    async with scaled() as (rig, crowd, autoscaler):
        autoscaler.labels["karpenter.sh/nodepool"] = "t4"
        rig.create("first")
        rig.create("huge", memory="20Gi")
        await sleep(150)
        assert taints(rig, "t4-0") == []
        crowd.delete("first")
        await sleep(10)
        assert taints(rig, "t4-0") == ["gpuctl.io/unneeded"]
        rig.create("next")
        await sleep(10)
        assert (autoscaler.bought, crowd.bound()) == (["t4"], {"next": "t4-0"})
