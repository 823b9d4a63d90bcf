"""A pod's way through the agent: prepared, reported, limited, watched and unprepared."""

import asyncio
import json
import os
import sys

import pytest

from gpuctl.agent.deviceplugin.checkpoint import Entry
from gpuctl.agent.deviceplugin.cri import describe
from gpuctl.agent.deviceplugin.kubelet_api import missing_right
from gpuctl.agent.deviceplugin.plugin import pod_resources
from gpuctl.agent.deviceplugin.stamp import read_stamp
from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.emulator import Workload
from gpuctl.config.agent import AgentSettings
from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.objects.meta import Loose
from tests.agent.rigs import cgroup_tree, container_cgroup
from tests.agent.whole import NODE, Node
from tests.fake_api import PODS
from tests.testbed import hosts, specs
from tests.virtual_time import now_s, on_virtual_time

SLICE = {"mig": {"profile": "1g.10gb", "start": 6, "size": 1}, "memory_mib": 9728}


def refusal(name, reply):
    return read_stamp((name, "main"), Entry(frozenset(), reply)).refusal


def enforcement(node, name):
    return node.gpupod(name)["containers"][0]["devices"][0]["enforcement"]


def uses(node, monkeypatch, name, memory_mib):
    """This process stands for one of the pod's."""
    monkeypatch.setattr(cgroups, "container_in", lambda _: (name, f"id-{name}"))
    node.rig.run(0, Workload(memory_mib, os.getpid()))


@on_virtual_time
async def test_a_gpupod_lasts_as_long_as_its_pod_whatever_befalls_another(tmp_path):
    node = Node(tmp_path)
    node.api.fail("PATCH", "/gpupods/stuck", 500)
    async with node.agent():
        await node.run("stuck")
        reply = await node.run("a", card=2)
        assert reply.envs["NVIDIA_VISIBLE_DEVICES"] == node.rig.uuids[2]
        assert reply.envs["GPUCTL_MEMORY_MIB"] == "1024"
        assert node.gpupod("a")["state"] == "Holding"
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(1)
        assert node.gpupod("a") is None


@on_virtual_time
async def test_a_pod_that_is_nested_too_deep_to_decode_harms_no_other(tmp_path):
    node = Node(tmp_path)
    node.api.create_pod(specs.pod("odd", gpu=None, nodeName=NODE, deep="here"))
    answer, depth = node.api.request, sys.getrecursionlimit() + 100

    async def deepened(*arguments, **options):
        return (await answer(*arguments, **options)).replace(b'"here"', b"[" * depth + b"]" * depth)

    node.api.request = deepened
    async with node.agent():
        assert not refusal("a", await node.run("a"))
        assert node.gpupod("a")["state"] == "Holding"


@on_virtual_time
async def test_a_pod_with_no_record_keeps_the_kubelet_waiting_only_once(tmp_path):
    node = Node(tmp_path)
    containers = [specs.container(f"c{number}") for number in range(20)]
    async with node.agent():
        uid = node.api.create_pod(specs.pod("a", *containers, nodeName=NODE))["metadata"]["uid"]
        began = now_s()
        for each in containers:
            reply = await node.kubelet.allocate(uid, each["name"])
            assert reply.envs["NVIDIA_VISIBLE_DEVICES"] == "void"
        assert now_s() - began < 6
        await asyncio.sleep(3)
        assert node.gpupod("a")["state"] == "Refused"


@on_virtual_time
async def test_a_pod_that_asks_the_kubelet_for_no_card_is_left_alone(tmp_path):
    node = Node(tmp_path)
    async with node.agent():
        node.api.create_pod(specs.pod("none", gpu=0, memory="4Gi", nodeName=NODE))
        node.start("none")
        assert not refusal("a", await node.run("a"))
        assert node.gpupod("none") is None


@on_virtual_time
async def test_a_pod_that_would_miss_nvidias_runtime_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuctl.agent.devices.delivery.toolkit_mounted_nvml", lambda: True)
    node = Node(tmp_path)
    handlers = {"defaultRuntimeName": "runc", "runtimes": {"runc": {}, "nvidia": {}}}
    node.runtime = describe("containerd", "1.6.20", json.dumps({"containerd": handlers}))
    hosts.toolkit(node.host)
    async with node.agent():
        assert not refusal("named", await node.run("named", runtimeClassName="nvidia"))
        assert "runtimeClassName" in refusal("plain", await node.run("plain"))


@on_virtual_time
async def test_preparing_again_makes_no_second_slice_and_the_pods_end_takes_it(tmp_path):
    node = Node(tmp_path, "2xa100-mig")
    async with node.agent():
        first = await node.run("a", **SLICE)
    node.kubelet.checkpoint.unlink()
    async with node.agent():
        assert await node.kubelet.allocate("a", "main") == first
        await node.kubelet.handlers.check_start(frozenset({"slot-a"}))
        assert [each.compute[0].uuid for each in node.slices()] == [
            first.envs["NVIDIA_VISIBLE_DEVICES"]
        ]
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(2)
        assert node.slices() == [] and "ownSlices" not in node.status()


@pytest.mark.parametrize("route", ["cdi", "variable"])
@on_virtual_time
async def test_after_a_reboot_a_slice_is_made_anew_where_the_route_allows(tmp_path, route):
    node = Node(tmp_path, "2xa100-mig", delivery=route)
    async with node.agent():
        await node.run("a", **SLICE)
    for lost in (tmp_path / "slices-0.json", node.state / "slices.json", *tmp_path.glob("cdi/*")):
        lost.unlink()
    async with node.agent():
        start = node.kubelet.handlers.check_start(frozenset({"slot-a"}))
        if route == "cdi":
            await start
            assert len(node.slices()) == len(list(tmp_path.glob("cdi/*"))) == 1
        else:
            with pytest.raises(RunError, match="made anew"):
                await start
        await asyncio.sleep(3)
        assert node.gpupod("a")["state"] == {"cdi": "Holding", "variable": "Refused"}[route]


@on_virtual_time
async def test_no_slice_is_made_before_the_journal_has_it(tmp_path):
    node = Node(tmp_path, "2xa100-mig")
    async with node.agent():
        (node.state / ".slices.json.draft").mkdir()  # so that each write fails
        assert "cannot write" in refusal("a", await node.run("a", **SLICE))
        assert node.slices() == []


@on_virtual_time
async def test_a_slice_whose_variable_is_pinned_gets_the_drivers_files_mounted(tmp_path):
    node = Node(tmp_path, "2xa100-mig")
    hosts.driver(node.host, hosts.LIBRARIES, "the host")
    async with node.agent():
        reply = await node.run("a", annotations={"devices.gpuctl.io/main": "void"}, **SLICE)
    assert f"{hosts.LIBRARIES}/libcuda.so.1" in [each.container_path for each in reply.mounts]
    assert sum("nvidia-cap" in each.container_path for each in reply.devices) == 2


@on_virtual_time
async def test_a_missing_cgroup_is_told_and_looked_for_again(tmp_path):
    node = Node(tmp_path)
    node.rig.offer_limits()
    async with node.agent():
        assert (await node.run("a")).envs["NVIDIA_GPU_MEMORY_LIMIT"] == "1024"
        await asyncio.sleep(10)
        assert (enforcement(node, "a"), node.api.events("a")) == ("watchdog", ["GpuLimitNotSet"])
        (node.cgroups / "kubepods/id-a").mkdir(parents=True)
        await asyncio.sleep(12)
        assert enforcement(node, "a") == "cgroup"


@on_virtual_time
async def test_a_limit_that_came_after_the_memory_is_never_called_hard(tmp_path, monkeypatch):
    node = Node(tmp_path)
    node.rig.offer_limits()
    (node.cgroups / "id-a").mkdir(parents=True)
    uses(node, monkeypatch, "a", 500)
    async with node.agent():
        await node.run("a")
        await asyncio.sleep(3)
        assert (enforcement(node, "a"), node.api.events("a")) == ("watchdog", ["GpuLimitLate"])
        assert "id-a" in (node.state / "late-limits.json").read_text()
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(2)
        assert "id-a" not in (node.state / "late-limits.json").read_text()


@on_virtual_time
async def test_lasting_overuse_is_reported_for_the_controller_to_evict(tmp_path, monkeypatch):
    node = Node(tmp_path)
    async with node.agent():
        await node.run("a")
        uses(node, monkeypatch, "a", 2000)
        await asyncio.sleep(25)
        assert node.api.events("a") == ["GpuMemoryOveruse"] and "eviction" not in node.gpupod("a")
        # A long grace period is no shelter.
        node.api.change(f"{PODS}/a", {"metadata": {"deletionTimestamp": "2999-01-01T00:00:00Z"}})
        await asyncio.sleep(15)
        assert node.gpupod("a")["eviction"]["reason"] == "Overuse"
        assert node.gpupod("a")["containers"][0]["devices"][0]["usedMemoryMiB"] == 2000
        assert node.api.count("POST", "eviction") == node.api.count("DELETE", "/pods/") == 0


@pytest.mark.parametrize(
    ("setting", "xid", "asked"), [("evict", 79, True), ("warn", 79, False), ("evict", 94, False)]
)
@on_virtual_time
async def test_a_dead_cards_tenants_are_reported_at_once(tmp_path, setting, xid, asked):
    node = Node(tmp_path, on_fatal_fault=setting, sample_seconds=30)
    async with node.agent():
        await node.run("a")
        await node.run("b", card=1)
        node.rig.emit(0, xid)
        await asyncio.sleep(0.7)
        assert ["eviction" in node.gpupod(name) for name in "ab"] == [asked, False]


@pytest.mark.parametrize(
    ("fault", "after_s", "is_dead"),
    [
        pytest.param(lambda rig: rig.emit(0, 79), 3, True, id="Xid 79"),
        pytest.param(lambda rig: rig.ask_for_recovery(0, 1), 4, True, id="it asks for a reset"),
        pytest.param(lambda rig: rig.ask_for_recovery(0, 3), 300, False, id="it asks for less"),
        pytest.param(lambda rig: rig.set_lost(0, True), 25, False, id="just lost"),
        pytest.param(lambda rig: rig.set_lost(0, True), 35, True, id="lost"),
        pytest.param(lambda rig: rig.set_down(True), 300, False, id="the driver is down"),
    ],
)
@on_virtual_time
async def test_the_node_and_the_tenants_are_marked_for_a_dead_card(
    tmp_path, fault, after_s, is_dead
):
    def condition():
        (only,) = node.api.objects[paths.nodes(NODE)]["status"]["conditions"]
        return only

    node = Node(tmp_path)
    async with node.agent():
        await node.run("a")
        assert (condition()["type"], condition()["status"]) == ("GpuUnhealthy", "False")
        fault(node.rig)
        await asyncio.sleep(after_s)
        assert ("eviction" in node.gpupod("a"), condition()["status"]) == (is_dead, str(is_dead))
        assert condition()["message"].startswith("GPU 0 (GPU-") == is_dead


@on_virtual_time
async def test_another_nodes_gpupod_of_the_same_name_is_left_alone(tmp_path):
    node = Node(tmp_path)
    theirs = {"metadata": {"name": "a"}, "spec": {"podUID": "former", "nodeName": "other"}}
    async with node.agent():
        node.api.objects[paths.gpupods("default", "a")] = theirs  # which its watch does not show
        await node.run("a")
        assert node.api.count("DELETE") == 0 and node.gpupod("a") is None
        del node.api.objects[paths.gpupods("default", "a")]
        await asyncio.sleep(2)
        assert node.gpupod("a")["state"] == "Holding"


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@on_virtual_time
async def test_the_hooks_limit_is_found_on_the_workloads_own_cgroup(tmp_path, monkeypatch, runtime):
    node = Node(tmp_path)
    node.rig.offer_limits()
    own = container_cgroup(cgroup_tree(tmp_path), "id-a", runtime)
    uses(node, monkeypatch, "a", 500)
    async with node.agent():
        node.driver.set_memory_limit(node.rig.uuids[0], own, 1024)
        await node.run("a")
        await asyncio.sleep(3)
        assert (enforcement(node, "a"), node.api.events("a")) == ("cgroup", [])
        assert node.driver.memory_limit_mib(node.rig.uuids[0], own.parent) is None


@on_virtual_time
async def test_a_limit_that_the_driver_would_not_apply_is_not_claimed(tmp_path):
    node = Node(tmp_path)
    node.rig.offer_limits()
    own = container_cgroup(cgroup_tree(tmp_path), "id-a")
    (own.parent / "cgroup.subtree_control").write_text("cpu memory\n")
    async with node.agent():
        await node.run("a")
        await asyncio.sleep(3)
        assert (enforcement(node, "a"), node.api.events("a")) == ("watchdog", ["GpuLimitNotSet"])
        assert "misc controller" in node.api.all_events[-1]["message"]


@on_virtual_time
async def test_a_whole_card_loses_a_limit_that_an_earlier_container_left(tmp_path):
    node = Node(tmp_path)
    node.rig.offer_limits()
    own = container_cgroup(cgroup_tree(tmp_path), "id-a")
    async with node.agent():
        node.driver.set_memory_limit(node.rig.uuids[0], own, 4096)
        await node.run("a", memory_mib=14972, compute=100)
        assert node.driver.memory_limit_mib(node.rig.uuids[0], own) is None
        assert node.api.events("a") == []


@on_virtual_time
async def test_a_stopping_agent_serves_the_pod_that_is_on_its_way(tmp_path):
    async def admit_late():
        await asyncio.sleep(4)
        reply = await node.kubelet.allocate("late", "main")
        node.start("late")
        return reply

    node = Node(tmp_path)
    async with node.agent():
        node.bind("late")
        admission, began = asyncio.create_task(admit_late()), now_s()
    assert not refusal("late", admission.result()) and now_s() - began < 5
    assert paths.gpupods("default", "late") in node.api.objects


@pytest.mark.parametrize(
    "version, right", [("v1.31.4", "--oldest-kubelet 1.31"), ("v1.33.0-eks-1", "nodes/pods")]
)
def test_a_kubelet_that_refuses_gets_the_advice_for_its_version(version, right):
    assert right in missing_right(Loose(status={"nodeInfo": {"kubeletVersion": version}}))


def test_the_pod_resources_folder_can_move_apart_from_the_plugins(tmp_path):
    assert AgentSettings(kubelet_dir="/k").pod_resources_folder == "/k/pod-resources"
    assert AgentSettings(kubelet_dir="/k", pod_resources_dir="/p").pod_resources_folder == "/p"
    with pytest.raises(RunError, match="set podResourcesDir"):
        asyncio.run(pod_resources(tmp_path))
