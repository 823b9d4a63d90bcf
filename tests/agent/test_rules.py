"""The agent's rules, in the cases that a real kubelet cannot be steered into."""

import asyncio
import json

import pytest

from gpuctl.agent.deviceplugin import podresources_pb2 as pb
from gpuctl.agent.deviceplugin.conflicts import contested
from gpuctl.agent.deviceplugin.identify import identify
from gpuctl.agent.devices.edits import Delivery, Device
from gpuctl.agent.enforcement.cgroups import container_in
from gpuctl.agent.gpu.base import ComputeInstance, DeviceNode, Instance
from gpuctl.agent.status.gpunode import totals
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import MigSlice
from gpuctl.errors import RunError
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from tests.making import node
from tests.testbed.specs import container, pod

STARTED = {"startTime": "2026-01-01T00:00:00Z"}


def made(name, *containers, status=None, **written):
    return typed(pod(name, *containers, **written) | {"status": status or {}}, Pod, "")


def whose(pods, served=(), count=1, gone=()):
    async def reread(each):
        return None if each.metadata.name in gone else each

    keys = {(f"default/{name}", part) for name, part in served}
    found, name = asyncio.run(identify(pods, keys, count, reread))
    return found.metadata.name, name


def test_the_call_is_for_the_first_container_without_an_entry_6_24_28():
    two = made(
        "two", container(), container("idle", gpu=None), container("last"), init=[container("init")]
    )
    assert whose([two]) == ("two", "init")
    assert whose([two], [("two", "init"), ("two", "main")]) == ("two", "last")
    assert whose([two, made("next")], [("two", "init")], gone=["two"]) == ("next", "main")
    assert whose([made("rejected", status={"phase": "Failed"}), made("next")]) == ("next", "main")
    assert whose([made("unserved", status=STARTED), made("next")]) == ("next", "main")


@pytest.mark.parametrize(
    "pods",
    [
        [],
        [made("a"), made("b")],
        [made("a", gpu=2)],
        [made("a", status=STARTED), made("b", status=STARTED)],
    ],
)
def test_without_exactly_one_match_there_is_no_guess(pods):
    with pytest.raises(RunError):
        whose(pods)


PLACE = MigSlice("1g.10gb+me", 6, 1)
GRANT = Grant("main", "n-0", 9728, 14, PLACE)


def sliced(uuid, minor):
    nodes = [
        DeviceNode("/dev/nvidia0", 195, 0, "/dev/nvidia0"),
        DeviceNode(f"/dev/nvidia-caps/nvidia-cap{minor}", 508, minor, None),
    ]
    return Device(
        node("n", 81100).cards[0], nodes, Instance(1, PLACE, (ComputeInstance(0, uuid, "1g.10gb"),))
    )


def test_delivery_by_variable_and_by_mount():
    by_variable = Delivery(AgentSettings())
    reply = by_variable.reply([GRANT], [sliced("MIG-1", 12)])
    assert dict(reply.envs) == {"NVIDIA_VISIBLE_DEVICES": "MIG-1", "GPUCTL_MEMORY_MIB": "9728"}
    assert [each.host_path for each in reply.devices] == ["/dev/nvidia0"]
    assert by_variable.revive(reply, ["MIG-1"], [sliced("MIG-1", 12)])
    assert not by_variable.revive(reply, ["MIG-1"], [sliced("MIG-2", 12)])
    reply = Delivery(AgentSettings(delivery="volume-mounts")).reply([GRANT], [sliced("MIG-1", 12)])
    assert [each.container_path for each in reply.mounts] == [
        reply.envs["NVIDIA_VISIBLE_DEVICES"] + "/MIG-1"
    ]


def test_a_cdi_name_is_on_disk_follows_a_new_slice_and_goes_with_it_41_47(tmp_path):
    (tmp_path / "nvidia.yaml").write_text("{kind: nvidia.com/gpu, containerEdits: {env: [A=1]}}")
    delivery = Delivery(
        AgentSettings(delivery="cdi", cdi_dirs=(str(tmp_path), str(tmp_path / "run")))
    )
    reply = delivery.reply([GRANT], [sliced("MIG-1", 12)])

    def on_disk():
        (spec,) = (json.loads(path.read_text()) for path in (tmp_path / "run").iterdir())
        (device,) = spec["devices"]
        assert [f"{spec['kind']}={device['name']}"] == [each.name for each in reply.cdi_devices]
        assert spec["containerEdits"] == {"env": ["A=1"]}
        return [each["minor"] for each in device["containerEdits"]["deviceNodes"]]

    assert on_disk() == [0, 12]
    assert delivery.revive(reply, ["MIG-1"], [sliced("MIG-2", 21)]) and on_disk() == [0, 21]
    delivery.specs.remove("n-0", PLACE)
    assert list((tmp_path / "run").iterdir()) == []


UID, RUN = "24d2e42d-27ba-4f14-acb1-1df7d54a8e03", "5e" * 32


@pytest.mark.parametrize(
    "line",
    [
        f"4:memory:/kubepods/besteffort/pod{UID}/{RUN}",
        f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{RUN}.scope",
        f"0::/../../kubepods-pod{UID.replace('-', '_')}.slice/crio-{RUN}.scope/{'0' * 64}",
    ],
)
def test_a_process_is_traced_to_its_container_in_either_cgroup_version(line):
    assert container_in(f"9:cpuset:/\n{line}\n") == (UID, RUN)
    assert container_in("0::/system.slice/gdm.service") is None


def test_a_card_that_another_plugin_offers_or_holds_is_not_offered():
    def offered(resource, *ids):
        return pb.Allocatable(devices=[pb.Devices(resource_name=resource, ids=ids)])

    cards, nobody = ["GPU-a", "GPU-b"], pb.PodList()
    assert contested(cards, offered("gpuctl.io/gpu", "slot-0"), nobody, ()) == {}
    assert list(contested(cards, offered("nvidia.com/gpu", "GPU-b::1"), nobody, ())) == ["GPU-b"]
    assert list(contested(cards, offered("tencent.com/vcuda-core", "core-1"), nobody, ())) == cards
    holder = pb.Container(devices=offered("nvidia.com/gpu", "GPU-a").devices)
    held = pb.PodList(pods=[pb.Pod(namespace="ml", name="old", containers=[holder])])
    assert "ml/old" in contested(cards, pb.Allocatable(), held, {"ml/old"})["GPU-a"]
    assert contested(cards, pb.Allocatable(), held, ()) == {}


def test_totals_never_fall_below_what_bound_pods_request():
    pods = [made(name, memory="10Gi", compute=80) for name in "ab"]
    assert totals(node("n", 16384).cards, pods) == {
        "gpuctl.io/memory": 20 * 2**30,
        "gpuctl.io/compute": 160,
    }
    assert totals(node("n", 16384, 16384).cards, pods) == {
        "gpuctl.io/memory": 32 * 2**30,
        "gpuctl.io/compute": 200,
    }
