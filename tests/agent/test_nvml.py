"""What only real drivers do, through the real pynvml."""

import ctypes.util
import json
import os
import subprocess
import sys

import pynvml
import pytest

from gpuctl.agent.gpu.base import DeviceNode
from gpuctl.core.model.inventory import MigSlice
from tests.agent.rigs import NvmlRig, build_double
from tests.agent.test_drivers import make_slice, opened


@pytest.mark.parametrize("far_end", [2, 255], ids=["a switch", "unidentified, as in a VM"])
def test_cards_behind_a_switch_are_all_linked_61(tmp_path, far_end):
    rig = NvmlRig(tmp_path, "8xh100")
    for index in range(8):
        rig.poke(index, "switch_type", far_end)
    rig.poke(7, "switch_links", 16)
    links = opened(rig).links(rig.uuids)
    pairs = [links[a][b] for a in range(8) for b in range(a)]
    assert pairs == ["NV18"] * 21 + ["NV16"] * 7


def test_links_that_differ_by_direction_count_as_the_weaker(tmp_path, caplog):
    rig = NvmlRig(tmp_path, "4xt4")
    rig.poke(0, "links_to", 0, 2, 1)
    rig.poke(1, "links_to", 1)
    links = opened(rig).links(rig.uuids)
    assert (links[0], links[1][0]) == (("X", "NV1", "PHB", "PHB"), "NV1")
    assert "differ by direction" in caplog.text


def test_links_that_cannot_carry_peer_traffic_do_not_count(tmp_path):
    rig = NvmlRig(tmp_path, "4xa100-pairs")
    rig.poke(0, "p2p_status", pynvml.NVML_P2P_STATUS_NOT_SUPPORTED)
    links = opened(rig).links(rig.uuids)
    assert (links[1][0], links[2][3]) == ("SYS", "NV12")


def test_a_card_that_shares_the_hosts_memory_has_no_size(tmp_path):
    rig = NvmlRig(tmp_path, "1xt4")
    rig.poke(0, "total_mib", 0)
    driver = rig.driver()
    assert driver.cards()[0].memory_mib == 0
    assert driver.sample(rig.uuids[0]).used_mib is None


def test_mig_mode_that_is_only_pending_does_not_count(tmp_path):
    rig = NvmlRig(tmp_path, "2xa100-mig")
    rig.poke(0, "mig", 0)
    assert [card.mig is not None for card in rig.driver().cards()] == [False, True]


def test_compute_instances_smaller_than_their_gpu_instance_are_named_so(tmp_path):
    rig = NvmlRig(tmp_path, "2xa100-mig")
    driver = opened(rig)
    instance_id = driver.create_instance(rig.uuids[0], MigSlice("3g.40gb", 0, 4))
    instance = pynvml.nvmlDeviceGetGpuInstanceById(
        pynvml.nvmlDeviceGetHandleByIndex(0), instance_id
    )
    for number in (0, 1):
        profile = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, number, 0, 1)
        pynvml.nvmlGpuInstanceCreateComputeInstance(instance, profile.id)
    [found] = driver.instances(rig.uuids[0])
    assert [each.name for each in found.compute] == ["1c.3g.40gb", "2c.3g.40gb"]


def test_a_slice_is_never_named_by_its_cards_uuid(tmp_path):
    rig = NvmlRig(tmp_path, "2xa100-mig")
    driver, card = opened(rig), rig.uuids[0]
    for start in (2, 5):
        make_slice(driver, card, MigSlice("1g.10gb", start, 1))
    expected = driver.instances(card)
    rig.poke(0, "ci_names_parent", 1)
    assert driver.instances(card) == expected


def test_device_nodes_follow_the_minor_number_and_the_kernels_tables(tmp_path):
    rig = NvmlRig(tmp_path, "2xa100-mig")
    driver, card = opened(rig), rig.uuids[0]  # index 0, minor 1
    make_slice(driver, card, MigSlice("1g.10gb", 0, 1))  # GPU instance 3
    assert driver.device_nodes(card, driver.instances(card)[0])[:5] == [
        DeviceNode("/dev/nvidia1", 195, 1, "/dev/nvidia1"),
        DeviceNode("/dev/nvidia-caps/nvidia-cap165", 238, 165, None),
        DeviceNode("/dev/nvidia-caps/nvidia-cap166", 238, 166, None),
        DeviceNode("/dev/nvidiactl", 195, 255, "/dev/nvidiactl"),
        DeviceNode("/dev/nvidia-uvm", 509, 0, None),
    ]


def in_fresh_process(code, **environment):
    preamble = "from gpuctl.agent.gpu.nvml import Nvml\nimport json, pathlib\nd = Nvml()\n"
    command = [sys.executable, "-c", preamble + code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("preset", ["2xa30-mig", "8xh100-mig", "8xh100", "dgx1-v100"])
def test_an_old_driver_yields_the_same_machine(tmp_path, preset):
    rig = NvmlRig(tmp_path, preset)
    done = in_fresh_process(
        "cards = d.cards(); first = cards[0]\n"
        "names = sorted(p.name for p in first.mig.profiles) if first.mig else None\n"
        "limits = d.has_memory_limits(first.uuid, pathlib.Path('/'))\n"
        "print(json.dumps([first.memory_mib, names, d.links([c.uuid for c in cards])[0], limits]))",
        LD_LIBRARY_PATH=str(build_double("-DOLD_DRIVER")),
        NVML_DOUBLE_STATE=str(rig.state),
    )
    first = rig.machine.cards[0]
    names = sorted(profile.name for profile in first.mig.profiles) if first.mig else None
    assert json.loads(done.stdout) == [first.memory_mib, names, [*rig.machine.links[0]], False]


def test_without_a_driver_the_error_says_what_is_missing():
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this host has an NVIDIA driver")
    error = in_fresh_process("d.cards()").stderr.splitlines()[-1]
    assert "libnvidia-ml.so.1 is missing" in error
    assert "--emulate" in error
