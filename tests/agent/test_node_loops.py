"""The loops that keep the GpuNode, the Node's totals and the kubelet's slots current."""

import asyncio
import json

from gpuctl.agent.deviceplugin import podresources_pb2 as pb
from gpuctl.agent.deviceplugin.cri import describe
from gpuctl.agent.gpu.base import LibraryUnusable
from gpuctl.agent.gpu.cards import RESTING
from gpuctl.agent.gpu.emulator import Emulator
from gpuctl.agent.status.gpunode import Publisher
from gpuctl.kube import paths
from gpuctl.objects.gpunodes import read_gpunode
from gpuctl.objects.meta import Loose, typed
from gpuctl.operations.cordon import cordon, uncordon
from tests.agent.whole import NODE, Node
from tests.fake_api import PODS
from tests.testbed import hosts, specs
from tests.virtual_time import on_virtual_time


def heartbeats(node):
    return node.api.count("PATCH", "/leases/")


@on_virtual_time
async def test_an_idle_agent_writes_nothing_but_its_heartbeat(tmp_path):
    node = Node(tmp_path)
    async with node.agent() as agent:
        assert (node.faults(), node.status()["delivery"]) == ([""] * 4, "variable")
        assert (agent.not_ready(), agent.not_alive()) == (None, None)
        assert list(node.kubelet.slots.values()) == [True] * 4 * 32
        node.api.calls.clear()
        await asyncio.sleep(60)
        assert len(node.api.calls) == heartbeats(node) >= 60 / node.settings.heartbeat_seconds - 1
    lease = node.api.objects[paths.leases("gpuctl-system", f"node.{NODE}")]
    assert lease["spec"]["holderIdentity"] == ""


@on_virtual_time
async def test_a_new_agent_opens_its_node_only_once_the_kubelet_listens_to_it(tmp_path):
    node = Node(tmp_path)
    node.kubelet.streams, node.kubelet.run = 0, asyncio.Event().wait
    async with node.agent():
        await asyncio.sleep(60)
        assert (node.faults(), heartbeats(node)) == ([""] * 4, 0)
        node.kubelet.streams = 1
        await asyncio.sleep(1)
        assert heartbeats(node) == 1


@on_virtual_time
async def test_a_lost_gpunode_comes_back_with_its_cordons(tmp_path):
    node = Node(tmp_path)
    async with node.agent():
        node.api.change(paths.gpunodes(NODE), spec := {"spec": {"disabledDevices": ["GPU-x"]}})
        await asyncio.sleep(1)
        node.api.remove(paths.gpunodes(NODE))
        await asyncio.sleep(1)
        assert node.api.objects[paths.gpunodes(NODE)].items() >= spec.items()
        assert node.faults() == [""] * 4


@on_virtual_time
async def test_cards_are_withheld_until_a_route_works(tmp_path):
    node = Node(tmp_path, emulate="")
    node.runtime = describe("containerd", "2.1.0", "")
    async with node.agent() as agent:
        assert node.status()["delivery"] == "none"
        assert all("would get no driver library" in fault for fault in node.faults())
        assert "nvidia-ctk cdi generate" in agent.not_ready()
        assert node.api.events(NODE) == ["GpuDelivery"]
        hosts.operator(node.host)
        await asyncio.sleep(11)
        assert (node.status()["delivery"], node.faults()) == ("cdi", [""] * 4)
        assert "management.nvidia.com" in node.status()["deliveryMessage"]


@on_virtual_time
async def test_cards_are_withheld_until_the_kubelet_says_who_else_has_them(tmp_path):
    node = Node(tmp_path)
    node.kubelet.problem = "no socket"
    async with node.agent():
        assert node.faults() == ["no socket"] * 4
        node.kubelet.problem = ""
        theirs = pb.Devices(resource_name="nvidia.com/gpu", ids=[node.rig.uuids[1]])
        node.kubelet.offered = pb.Allocatable(devices=[theirs])
        await asyncio.sleep(5)
        assert [bool(fault) for fault in node.faults()] == [False, True, False, False]


@on_virtual_time
async def test_slots_are_unhealthy_while_the_checkpoint_cannot_be_read(tmp_path):
    node = Node(tmp_path)
    async with node.agent():
        node.kubelet.checkpoint.write_text('{"Version": 9}')
        await asyncio.sleep(2)
        assert not any(node.kubelet.slots.values()) and all(node.faults())
        node.kubelet.checkpoint.unlink()
        await asyncio.sleep(2)
        assert all(node.kubelet.slots.values()) and not any(node.faults())


@on_virtual_time
async def test_absurd_pods_and_refused_totals_do_not_stop_the_heartbeat(tmp_path):
    node = Node(tmp_path)
    huge = [specs.container(f"c{number}", memory="7Pi") for number in range(80)]
    async with node.agent():
        totals = node.api.objects[paths.nodes(NODE)]["status"]
        node.api.create_pod(specs.pod("huge", *huge, nodeName=NODE))
        await asyncio.sleep(2)
        assert node.api.objects[paths.nodes(NODE)]["status"] == totals
        node.api.fail("PATCH", f"/nodes/{NODE}/status", 422)
        node.api.change(paths.nodes(NODE), {"status": None})
        before = heartbeats(node)
        await asyncio.sleep(3 * node.settings.heartbeat_seconds)
        assert heartbeats(node) >= before + 2
        node.api.heal()
        await asyncio.sleep(3)
        status = node.api.objects[paths.nodes(NODE)]["status"]
        assert all(status[key] == totals[key] for key in ("capacity", "allocatable"))


@on_virtual_time
async def test_a_bug_in_one_loop_ends_no_other_and_is_retried(tmp_path, monkeypatch):
    node = Node(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Publisher, "node_totals", None)
        async with node.agent():
            assert node.faults() == [""] * 4
            patch.undo()
            await asyncio.sleep(3)
            capacity = node.api.objects[paths.nodes(NODE)]["status"]["capacity"]
            assert capacity["gpuctl.io/compute"] == "400"


@on_virtual_time
async def test_liveness_fails_for_a_loop_that_is_stuck(tmp_path):
    node = Node(tmp_path, sample_seconds=30)
    node.api.fail("PATCH", f"/nodes/{NODE}/status", "hang")
    async with node.agent() as agent:
        assert agent.not_alive() is None
        await asyncio.sleep(601)
        assert "stuck" in agent.not_alive()


@on_virtual_time
async def test_liveness_fails_once_the_library_has_been_missing_for_a_minute(tmp_path, monkeypatch):
    def no_library(_):
        raise LibraryUnusable("no libnvidia-ml.so.1")

    node = Node(tmp_path)
    async with node.agent():
        pass
    monkeypatch.setattr(Emulator, "cards", no_library)
    async with node.agent() as agent:
        assert agent.not_alive() is None and all(node.faults())
        await asyncio.sleep(60)
        assert agent.not_alive() == "no libnvidia-ml.so.1"


@on_virtual_time
async def test_the_driver_is_let_go_once_all_cards_are_cordoned_and_empty(tmp_path):
    node, said = Node(tmp_path), []
    async with node.agent() as agent:
        await node.run("tenant")
        node.rig.emit(0, 79)
        node.api.change(paths.gpunodes(NODE), {"spec": {"disabledDevices": node.rig.uuids}})
        await asyncio.sleep(5)
        assert node.faults()[1] == ""
        assert node.api.events("tenant") == node.api.events(NODE) == ["GpuUnhealthy"]
        node.api.remove(f"{PODS}/tenant")
        await asyncio.sleep(5)
        assert node.faults()[1] == RESTING and agent.not_ready() is None
        await uncordon(node.api, NODE, list("123"), said.append)
        await asyncio.sleep(5)
        assert node.faults() == ["Xid 79: it fell off the bus", "", "", ""]
        await uncordon(node.api, NODE, ["0"], said.append)
        await asyncio.sleep(5)
        assert node.faults() == [""] * 4
        assert node.api.events(NODE) == ["GpuUnhealthy", "GpuRecovered"]


@on_virtual_time
async def test_a_fatal_fault_outlasts_the_nodes_maintenance_until_it_is_cleared(tmp_path):
    node, said = Node(tmp_path), []
    async with node.agent():
        node.rig.emit(1, 79)
        await asyncio.sleep(2)
        await cordon(node.api, NODE, [], "driver upgrade", said.append)
        await asyncio.sleep(5)
        await uncordon(node.api, NODE, [], said.append)
        await asyncio.sleep(5)
        assert [bool(fault) for fault in node.faults()] == [False, True, False, False]
        assert said[-3].startswith(f"{NODE} GPU 1 stays out: it has a fatal fault (Xid 79")
    await uncordon(node.api, NODE, ["1"], said.append)  # while no agent runs
    async with node.agent():
        assert node.faults() == [""] * 4
        node.rig.emit(1, 79)
        await asyncio.sleep(5)
        assert "Xid 79" in node.faults()[1]


@on_virtual_time
async def test_a_node_that_is_adopted_again_has_the_cordons_that_its_release_kept(tmp_path):
    node = Node(tmp_path)
    kept = {"gpuctl.io/cordoned-cards": json.dumps({node.rig.uuids[2]: "fan"})}
    node.api.change(paths.nodes(NODE), {"metadata": {"annotations": kept}})
    async with node.agent():
        cards = read_gpunode(typed(node.api.objects[paths.gpunodes(NODE)], Loose, "")).cards
    assert [(card.index, card.fault) for card in cards if card.disabled] == [(2, "fan")]


@on_virtual_time
async def test_the_gpunode_says_whether_the_node_has_tenants(tmp_path):
    node = Node(tmp_path)
    async with node.agent():
        await node.run("a")
        assert node.status()["hasTenants"] is True
        node.api.remove(f"{PODS}/a")
        await asyncio.sleep(1)
        assert "hasTenants" not in node.status()


@on_virtual_time
async def test_idle_memory_and_cards_that_cannot_be_shared_reach_the_scheduler(tmp_path):
    node = Node(tmp_path)
    node.rig.set_idle(0, 211)
    node.rig.set_compute_mode(1, "exclusive")
    async with node.agent():
        await asyncio.sleep(3)
        cards = read_gpunode(typed(node.api.objects[paths.gpunodes(NODE)], Loose, "")).cards
    assert [(c.idle_memory_mib, c.foreign_memory_mib, c.whole_only) for c in cards[:2]] == [
        (256, 0, False),
        (0, 0, True),
    ]
