"""What only real drivers do, through the real pynvml."""

import contextlib
import ctypes.util
import json
import os
import subprocess
import sys
import threading

import pynvml
import pytest

from gpuctl.agent.gpu.base import (
    CardEvent,
    CardLost,
    DeviceNode,
    DriverError,
    InUse,
    LibraryUnusable,
)
from gpuctl.agent.gpu.emulator import Workload
from gpuctl.agent.gpu.nvml import Nvml
from gpuctl.core.model.inventory import MigSlice
from tests.agent.rigs import NvmlRig, build_double, cgroup_tree, container_cgroup
from tests.agent.test_drivers import make_slice, opened
from tests.testbed.waiting import eventually


@pytest.mark.parametrize("far_end", [2, 255], ids=["a switch", "unidentified, as in a VM"])
def test_cards_behind_a_switch_are_all_linked(tmp_path, far_end):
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
    driver = opened(rig)
    links = driver.links(rig.uuids)
    assert (links[0], links[1][0]) == (("X", "NV1", "PHB", "PHB"), "NV1")
    driver.links(rig.uuids)
    assert caplog.text.count("differ by direction") == 2  # once for each pair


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
    assert len({each.compute[0].uuid for each in expected if "MIG-" in each.compute[0].uuid}) == 2
    rig.poke(0, "ci_names_slice", 1)
    assert opened(rig).instances(card) == expected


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


def test_the_probe_for_limits_leaves_no_cgroup_and_no_limit_and_runs_once(tmp_path):
    rig, root = NvmlRig(tmp_path, "1xt4"), cgroup_tree(tmp_path)
    rig.offer_limits()
    driver, before = opened(rig), set(root.iterdir())
    driver.probe_memory_limits(rig.uuids[0], root)
    assert set(root.iterdir()) == before
    assert rig.library.double_limit_count(0) == 0
    assert calls_made(rig, lambda: driver.probe_memory_limits(rig.uuids[0], root)) == 0


def test_cgroup_v1_has_no_limits_and_is_not_written_to(tmp_path):
    rig = NvmlRig(tmp_path, "1xt4")
    rig.offer_limits()
    (root := tmp_path / "v1").mkdir()
    with pytest.raises(DriverError, match="is not cgroup v2"):
        opened(rig).probe_memory_limits(rig.uuids[0], root)
    assert list(root.iterdir()) == []


def test_a_limit_that_does_not_read_back_is_not_claimed(tmp_path):
    rig, root = NvmlRig(tmp_path, "1xt4"), cgroup_tree(tmp_path)
    rig.offer_limits()
    rig.write(0, "fail", "nvmlDeviceGetMemoryLimits_v1")
    rig.poke(0, "fail_code", pynvml.NVML_ERROR_NOT_SUPPORTED)
    with pytest.raises(DriverError, match="reads back as None"):
        opened(rig).probe_memory_limits(rig.uuids[0], root)
    assert rig.library.double_limit_count(0) == 0


def test_a_dmem_controller_that_is_off_is_named(tmp_path):
    rig, root = NvmlRig(tmp_path, "1xt4"), cgroup_tree(tmp_path, "cpu memory dmem")
    rig.poke(0, "limits", 2)
    driver, control = opened(rig), root / "cgroup.subtree_control"
    with pytest.raises(DriverError) as failed:
        driver.probe_memory_limits(rig.uuids[0], root)
    assert failed.value.fix.endswith(f"echo +dmem > {control}")
    control.write_text("cpu memory dmem")
    driver.probe_memory_limits(rig.uuids[0], root)


@pytest.mark.parametrize(
    ("controller", "runtime", "works"),
    [("misc", "runc", 1), ("misc", "crun", 1), ("dmem", "runc", 1), ("dmem", "crun", 0)],
)
def test_limits_are_probed_where_a_container_would_be(tmp_path, controller, runtime, works):
    rig, root = NvmlRig(tmp_path, "1xt4"), cgroup_tree(tmp_path, f"cpu misc {controller}")
    rig.poke(0, "limits", 2 if controller == "dmem" else 1)
    (root / "cgroup.subtree_control").write_text(f"cpu misc {controller}")
    container_cgroup(root, "5e" * 32, runtime)
    refused = pytest.raises(DriverError, match="dmem controller does not reach")
    with contextlib.nullcontext() if works else refused:
        opened(rig).probe_memory_limits(rig.uuids[0], root)
    assert list(root.rglob("gpuctl-probe-*")) == []


OPTIONAL_CALLS = [
    "nvmlDeviceGetUtilizationRates",
    "nvmlDeviceGetProcessUtilization",
    "nvmlDeviceGetRemappedRows",
    "nvmlDeviceGetFieldValues",
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetGraphicsRunningProcesses_v3",
    "nvmlDeviceGetComputeMode",
    "nvmlDeviceGetPciInfo_v3",
    "nvmlDeviceGetTopologyCommonAncestor",
    "nvmlDeviceGetNvLinkState",
    "nvmlDeviceGetP2PStatus",
    "nvmlDeviceRegisterEvents",
]


@pytest.mark.parametrize("call", OPTIONAL_CALLS)
def test_an_optional_call_that_fails_does_not_take_the_card_out(tmp_path, call):
    rig = NvmlRig(tmp_path, "4xa100-pairs")
    rig.run(0, Workload(900, 1, 30))
    rig.write(0, "fail", call)
    driver = rig.driver()
    assert [card.healthy for card in driver.cards()] == [True] * 4
    assert driver.links(rig.uuids)[2][3] == "NV12"
    sample = driver.sample(rig.uuids[0])
    assert sample.processes_known == ("ComputeRunning" not in call)
    expected = [(900, None if "Utilization" in call else 30)] if sample.processes_known else []
    assert [(each.memory_mib, each.utilization) for each in sample.processes] == expected


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED])
def test_an_optional_call_can_still_say_that_the_card_is_lost(tmp_path, code):
    rig = NvmlRig(tmp_path, "1xt4")
    rig.write(0, "fail", "nvmlDeviceGetRemappedRows")
    rig.poke(0, "fail_code", code)
    with pytest.raises(CardLost):
        opened(rig).sample(rig.uuids[0])


def test_a_driver_without_the_recovery_field_states_no_action(tmp_path):
    rig = NvmlRig(tmp_path, "1xt4")
    rig.ask_for_recovery(0, -1)
    assert opened(rig).sample(rig.uuids[0]).recovery_action is None


@pytest.mark.parametrize(
    ("version", "shared"),
    [
        ("470.256.02", False),
        ("525.147.05", True),
        ("535.54.03", False),
        ("535.98", False),
        ("535.104.05", True),
        ("615.71.09", True),
    ],
)
def test_a_driver_that_misreports_processes_serves_whole_cards_only(tmp_path, version, shared):
    rig = NvmlRig(tmp_path, "1xt4")
    rig.write(0, "version", version)
    rig.run(0, *(Workload(100, pid) for pid in (11, 12, 13, 14)))
    driver = rig.driver()
    [card] = driver.cards()
    sample = driver.sample(card.uuid)
    assert (card.healthy, card.whole_only, sample.processes_known) == (True, not shared, shared)
    assert [each.pid for each in sample.processes] == ([11, 12, 13, 14] if shared else [])


def test_a_mig_card_that_can_make_no_slice_has_a_fault(tmp_path):
    rig = NvmlRig(tmp_path, "8xh100-mig")
    rig.poke(0, "virtualization", pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU)
    rig.write(1, "fail", "nvmlDeviceGetGpuInstanceProfileInfoV")  # and so the older call too
    rig.poke(1, "fail_code", pynvml.NVML_ERROR_NOT_SUPPORTED)
    rig.poke(2, "virtualization", pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH)
    guest, bare, passed_through = rig.driver().cards()[:3]
    assert not guest.healthy and "MIG-backed vGPU" in guest.fault
    assert not bare.healthy and "no MIG profile" in bare.fault
    assert passed_through.healthy


def test_a_dgx_stations_display_card_is_not_offered(tmp_path):
    rig = NvmlRig(tmp_path, "4xt4")
    rig.write(2, "name", "NVIDIA DGX Display")
    driver = rig.driver()
    assert [card.index for card in driver.cards()] == [0, 1, 3]
    assert driver.report().silent == {}


def test_a_lost_card_does_not_hide_the_events_of_others(tmp_path):
    rig = NvmlRig(tmp_path, "4xt4")
    driver = opened(rig)
    rig.set_lost(1, True)
    with pytest.raises(CardLost):
        driver.next_event(0)
    assert driver.next_event(0) is None
    rig.emit(3, 48)
    assert driver.next_event(0) == CardEvent(rig.uuids[3], "xid", 48)
    rig.set_lost(1, False)
    driver.cards()
    rig.emit(1, 74)
    assert driver.next_event(0) == CardEvent(rig.uuids[1], "xid", 74)


def calls_made(rig, work):
    rig.poke(0, "calls", 0)
    work()
    return rig.ints(0, "calls")[0]


def test_listing_slices_again_costs_little_and_still_sees_changes(tmp_path):
    rig = NvmlRig(tmp_path, "8xh100-mig")
    driver, other, card = opened(rig), opened(rig), rig.uuids[0]
    ids = [make_slice(other, card, MigSlice("1g.10gb", start, 1)) for start in range(7)]
    first = driver.instances(card)
    assert calls_made(rig, lambda: driver.instances(card)) == 7 + 7  # profiles and instances

    other.destroy_compute_instances(card, ids[6])
    other.destroy_instance(card, ids[6])
    assert driver.instances(card) == first[:6]
    driver.destroy_compute_instances(card, ids[0])
    driver.create_compute_instance(card, ids[0])
    other.destroy_compute_instances(card, ids[1])
    assert driver.instances(card)[0] == other.instances(card)[0] != first[0]
    driver.cards()
    assert driver.instances(card)[1].compute == ()


def test_the_driver_is_never_closed_under_a_call(tmp_path):
    rig = NvmlRig(tmp_path, "1xt4")
    driver = opened(rig)
    rig.write(0, "hang", "nvmlDeviceGetRemappedRows")
    rig.poke(0, "calls", 0)
    sampling = threading.Thread(target=driver.sample, args=rig.uuids, daemon=True)
    sampling.start()
    eventually(lambda: rig.ints(0, "calls")[0])
    with pytest.raises(InUse):
        driver.close(0)
    assert rig.ints(0, "clients")[0] == 1
    rig.hang(0)
    driver.close(60)
    sampling.join()
    assert rig.ints(0, "clients")[0] == 0


def test_the_library_can_come_from_a_driver_folder(tmp_path):
    rig, library = NvmlRig(tmp_path, "4xt4"), build_double() / "libnvidia-ml.so.1"
    code = f"print(len(Nvml(library=pathlib.Path({str(library)!r})).cards()))"
    assert in_fresh_process(code, NVML_DOUBLE_STATE=str(rig.state)).stdout == "4\n"
    with pytest.raises(LibraryUnusable, match="nowhere"):
        Nvml(library=tmp_path / "nowhere/libnvidia-ml.so.1").cards()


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
        "try: d.probe_memory_limits(first.uuid, pathlib.Path('/nonexistent'))\n"
        "except Exception as error: limits = error.fix\n"
        "assert d.sample(first.uuid).recovery_action is None\n"
        "print(json.dumps([first.memory_mib, names, d.links([c.uuid for c in cards])[0], limits]))",
        LD_LIBRARY_PATH=str(build_double("-DOLD_DRIVER")),
        NVML_DOUBLE_STATE=str(rig.state),
    )
    first = rig.machine.cards[0]
    names = sorted(profile.name for profile in first.mig.profiles) if first.mig else None
    fix = "upgrade to driver 615 or later"
    assert json.loads(done.stdout) == [first.memory_mib, names, [*rig.machine.links[0]], fix]


def test_without_a_driver_the_error_says_what_is_missing():
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this host has an NVIDIA driver")
    error = in_fresh_process("d.cards()").stderr.splitlines()[-1]
    assert "libnvidia-ml.so.1 is missing" in error
    assert "--emulate" in error
