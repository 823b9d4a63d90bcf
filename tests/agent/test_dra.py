"""The agent as a DRA plugin: whom it serves, what it writes, and how a node changes hand-off."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from gpuctl.agent.deviceplugin.cri import describe
from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from tests.agent.whole import NODE, Node
from tests.fake_api import PODS
from tests.testbed import hosts, specs
from tests.virtual_time import on_virtual_time

SLICE = {"mig": {"profile": "1g.10gb", "start": 6, "size": 1}, "memory_mib": 9728}
LABEL = "gpuctl.io/hand-off"


def dra_node(folder, preset="4xt4", **settings):
    return Node(folder, preset, hand_off="dra", **settings)


def label(node, value):
    node.api.change(paths.nodes(NODE), {"metadata": {"labels": {LABEL: value}}})


def slots(node):
    return node.api.objects[paths.nodes(NODE)]["status"]["allocatable"].get("gpuctl.io/gpu")


def remember_the_plugin(node, remembers=True):
    registered = {"gpuctl.io/gpu": None} if remembers else {}
    data = {"PodDeviceEntries": None, "RegisteredDevices": registered}
    node.kubelet.checkpoint.write_text(json.dumps({"Data": data}, separators=(",", ":")))


@on_virtual_time
async def test_a_pod_gets_its_record_with_no_checkpoint_and_no_device_plugin(tmp_path):
    node = dra_node(tmp_path)
    node.kubelet.checkpoint.write_text("of an unknown form")
    node.kubelet.streams = 0
    async with node.agent() as agent:
        env = (await node.prepare("a", card=2))["env"]
        assert (env["NVIDIA_VISIBLE_DEVICES"], env["GPUCTL_MEMORY_MIB"]) == (
            node.rig.uuids[2],
            "1024",
        )
        node.start("a")
        await asyncio.sleep(3)
        assert node.gpupod("a").keys() == {"state", "message", "containers"}
        assert node.gpupod("a")["state"] == "Holding"
        assert (node.status()["handOff"], slots(node), node.faults()) == ("dra", "128", [""] * 4)
        assert (node.kubelet.streams, agent.not_ready()) == (0, None)
        # A kubelet that finds this folder empty zeroes the node's totals.
        assert [each.name for each in node.kubelet.checkpoint.parent.glob("*dra")]
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(3)
        assert node.edits("a") is None


@on_virtual_time
async def test_the_spec_holds_the_drivers_files_and_only_the_pods_card(tmp_path):
    node = dra_node(tmp_path)
    hosts.operator(node.host)
    node.runtime = describe("containerd", "2.0.4", "")
    async with node.agent():
        await node.prepare("other", card=0)
        edits = await node.prepare("a", card=1)
    assert [each["path"] for each in edits["deviceNodes"]] == [
        "/dev/nvidia1",
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
    ]
    assert any("libcuda.so" in each["containerPath"] for each in edits["mounts"])
    assert (len(edits["hooks"]), edits["env"]["NVIDIA_VISIBLE_DEVICES"]) == (1, "void")


@on_virtual_time
async def test_a_slice_that_is_made_anew_keeps_its_cdi_name(tmp_path):
    node = dra_node(tmp_path, "2xa100-mig")
    async with node.agent():
        first = await node.prepare("a", **SLICE)
        node.start("a")
    async with node.agent():
        assert await node.prepare("a", **SLICE) == first
    for path in [*tmp_path.glob("**/slices*.json"), *node.cdi.iterdir()]:  # a reboot
        path.unlink()
    async with node.agent():
        again = await node.prepare("a", **SLICE)
        assert first != again
        assert again["env"]["NVIDIA_VISIBLE_DEVICES"] == node.slices()[0].compute[0].uuid
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(3)
        assert node.slices() == []


@pytest.mark.parametrize("state", ["waiting", "terminated"], ids=["new", "after a reboot"])
@on_virtual_time
async def test_a_pod_that_the_kubelet_could_not_ask_for_is_retried_once_ready(tmp_path, state):
    node = dra_node(tmp_path)
    async with node.agent():
        pass
    node.bind("a", claim=(claim := node.claim("a")))
    main = {"name": "main", "state": {state: {}}}
    node.api.change(f"{PODS}/a", {"status": {"containerStatuses": [main]}})
    async with node.agent():
        await asyncio.sleep(3)
        assert node.edits("a") and node.gpupod("a")["retry"] is True
        await node.dra.handlers.prepare("default", claim, claim)
        await asyncio.sleep(2)
        assert "retry" not in node.gpupod("a")


@on_virtual_time
async def test_a_lost_spec_comes_back_and_an_unprepared_one_does_not(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        edits = await node.prepare("a")
        node.start("a")
        for path in node.cdi.iterdir():
            path.unlink()
        await asyncio.sleep(5)
        assert node.edits("a") == edits
        node.dra.handlers.unprepare("default", node.claim("a"))
        await asyncio.sleep(5)
        assert node.edits("a") is None


@on_virtual_time
async def test_of_two_records_for_one_cards_memory_only_one_is_served(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        both = (node.prepare(name, memory_mib=10000) for name in "ab")
        outcomes = await asyncio.gather(*both, return_exceptions=True)
        winner, loser = "ab" if isinstance(outcomes[0], dict) else "ba"
        assert sum("are booked of" in str(each) for each in outcomes) == 1
        await asyncio.sleep(15)
        assert (node.gpupod(winner)["state"], node.gpupod(loser)["state"]) == ("Holding", "Refused")
        assert node.edits(winner) and node.edits(loser) is None


@on_virtual_time
async def test_room_that_the_watch_has_not_shown_yet_counts(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        await node.prepare("old", memory_mib=10000)
        await asyncio.sleep(2)
        del node.api.objects[f"{PODS}/old"]  # with no event
        assert await node.prepare("new", memory_mib=10000)


@pytest.mark.parametrize("fault", ["no claim", "another's claim", "no GPU", "no results"])
@on_virtual_time
async def test_a_pod_that_did_not_come_by_its_own_claim_is_failed(tmp_path, fault):
    node = dra_node(tmp_path)
    async with node.agent():
        await node.prepare("owner")
        match fault:
            case "no claim":
                node.bind("a")
            case "another's claim":
                node.bind("a", claim=node.claim("owner"))
            case "no GPU":
                node.bind("a", claim=node.claim("owner"), gpu=None)
            case "no results":
                node.bind("a", claim=node.claim("a", results=()))
        node.start("a")
        await asyncio.sleep(6)
        assert [node.gpupod(name)["state"] for name in ("owner", "a")] == ["Holding", "Unserved"]
        assert node.edits("a") is None


@on_virtual_time
async def test_a_claim_is_served_only_for_its_owner_on_this_node(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        claim = node.claim("a")
        with pytest.raises(InputError, match="belongs to no pod on this node"):
            await node.dra.handlers.prepare("default", claim, claim)
        node.bind("a", claim=claim)
        with pytest.raises(InputError, match="is gone"):
            await node.dra.handlers.prepare("default", claim, "the UID of an earlier one")


@on_virtual_time
async def test_a_pod_whose_card_died_before_it_was_handed_over_is_evicted(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        node.rig.set_lost(1, True)
        with pytest.raises(RunError):
            await node.prepare("a", card=1)
        await asyncio.sleep(60)
        report = node.gpupod("a")
        assert (report["state"], report["eviction"]["reason"]) == ("Waiting", "CardFault")


@on_virtual_time
async def test_a_failed_prepare_fails_no_pod(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        node.api.fail("GET", "/resourceclaims/", 503)
        with pytest.raises(RunError):
            await node.prepare("a")
        await asyncio.sleep(600)
        assert node.gpupod("a")["state"] == "Waiting"
        node.api.heal()
        await asyncio.sleep(6)
        assert node.gpupod("a")["retry"] is True


@pytest.mark.parametrize(
    "obstacle, reason",
    [
        ("runtime", "containerd 1.6.20 ignores CDI"),
        ("kubelet", "its kubelet is v1.33.4"),
        ("sockets", "check kubeletDir"),
        ("setting", "install gpuctl with the setting handOff: dra"),
        ("label", "write device-plugin or dra"),
    ],
)
@on_virtual_time
async def test_a_node_that_cannot_do_it_keeps_the_device_plugin(tmp_path, obstacle, reason):
    node = Node(tmp_path) if obstacle == "setting" else dra_node(tmp_path)
    label(node, "DRA" if obstacle == "label" else "dra")
    if obstacle == "runtime":
        node.runtime = describe("containerd", "1.6.20", "")
    if obstacle == "kubelet":
        node.api.change(paths.nodes(NODE), {"status": {"nodeInfo": {"kubeletVersion": "v1.33.4"}}})
    if obstacle == "sockets":
        node.dra.problem = "check kubeletDir"
    async with node.agent():
        await asyncio.sleep(20)
        assert (node.status()["handOff"], node.faults()) == ("device-plugin", [""] * 4)
        assert reason in node.status()["handOffRefusal"]
        assert node.api.events(NODE) == ["GpuHandOff"]


@on_virtual_time
async def test_a_node_switches_only_when_empty_and_outwaits_the_kubelet(tmp_path):
    node = dra_node(tmp_path)
    label(node, "device-plugin")
    async with node.agent() as agent:
        await node.run("a")
        label(node, "dra")
        await asyncio.sleep(60)
        assert (node.status()["handOff"], node.faults()) == ("device-plugin", [""] * 4)
        remember_the_plugin(node)
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(2)
        assert (node.faults()[0], node.kubelet.streams) == ("switching to dra", 1)
        await asyncio.sleep(60)
        assert (node.status()["handOff"], node.kubelet.streams, slots(node)) == ("dra", 0, None)
        assert agent.not_ready() is None
    async with node.agent():
        assert "five minutes" in node.faults()[0]
        remember_the_plugin(node, False)
        await asyncio.sleep(6)
        assert (node.faults(), slots(node)) == ([""] * 4, "128")
        label(node, "device-plugin")
        await asyncio.sleep(12)
        assert (node.status()["handOff"], node.kubelet.streams) == ("device-plugin", 1)
        assert node.faults() == [""] * 4 and len(node.kubelet.slots) == 128


@on_virtual_time
async def test_a_binding_that_lands_during_a_switch_calls_it_off(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        label(node, "device-plugin")
        await asyncio.sleep(2)
        late = specs.pod("late", nodeName=NODE)
        node.api.objects[f"{PODS}/late"] = late  # which the watch has yet to show
        await asyncio.sleep(20)
        assert node.status()["handOff"] == "dra"
        del node.api.objects[f"{PODS}/late"]
        await node.prepare("a")
        await asyncio.sleep(6)
        assert (node.status()["handOff"], node.faults()) == ("dra", [""] * 4)


@on_virtual_time
async def test_a_node_keeps_dra_under_its_pods_when_the_setting_is_taken_back(tmp_path):
    node = dra_node(tmp_path)
    async with node.agent():
        await node.prepare("a")
        node.start("a")
    node.settings = replace(node.settings, hand_off="device-plugin")
    async with node.agent():
        await asyncio.sleep(20)
        assert (node.status()["handOff"], node.gpupod("a")["state"]) == ("dra", "Holding")
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(12)
        assert (node.status()["handOff"], node.faults()) == ("device-plugin", [""] * 4)
