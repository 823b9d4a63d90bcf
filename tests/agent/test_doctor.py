"""`gpuctl doctor`, on the C stand-in for NVML and a folder that is laid out as a host."""

import json
import socket

import pynvml
import pytest

from gpuctl.agent.gpu.emulator import Workload
from tests.agent.rigs import EmulatedRig, NvmlRig, cgroup_tree
from tests.gpu import doubles
from tests.running import run

GKE_DRIVER = "home/kubernetes/bin/nvidia/lib64/libcuda.so.1"
NO_PROCESS = 2**22 + 1  # above Linux's greatest PID


class Patient:
    """A host on which all is well, until a test changes it."""

    def __init__(self, directory, preset="4xt4"):
        self.rig = NvmlRig(directory, preset)
        self.rig.offer_limits()
        self.root, self.state = directory / "host", directory / "state"
        self.cgroups = cgroup_tree(directory)
        self.write(GKE_DRIVER, "")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def plug_in(self, count, driver="nvidia"):
        for number in range(count):
            device = f"sys/bus/pci/devices/0000:{number:02x}:00.0"
            self.write(f"{device}/vendor", "0x10de\n")
            self.write(f"{device}/class", "0x030200\n")
            (self.root / device / "driver").symlink_to(f"../../drivers/{driver}")

    def doctor(self, *flags):
        folders = ["--host-root", self.root, "--state-dir", self.state]
        return run("doctor", *folders, "--cgroup-root", self.cgroups, *flags)

    def report(self, *flags):
        result = self.doctor("-o", "json", *flags)
        report = json.loads(result.stdout)
        failed = [each for each in report["checks"] if each["status"] == "fail"]
        assert (result.exit_code, report["ok"]) == ((1, False) if failed else (0, True))
        assert all(each["fix"] for each in failed)
        return report

    def complaint(self, *flags):
        """The one check that is not well: its status, its subject, and all its words."""
        [check] = [c for c in self.report(*flags)["checks"] if c["status"] in ("warn", "fail")]
        subject = check["name"] if check["gpu"] is None else check["gpu"]
        return check["status"], subject, f"{check['found']}. {check['fix']}"


@pytest.fixture
def patient(tmp_path):
    return Patient(tmp_path)


def test_a_sound_host_passes_and_its_report_names_no_host(patient):
    patient.plug_in(4)
    report = patient.report()
    assert [(each["name"], each["status"]) for each in report["checks"]] == [
        (name, "ok") for name in ["driver", *["card"] * 4, "links", "limits", "processes", "route"]
    ]
    assert (report["driverVersion"], report["route"]) == ("615.71.09", "driver-folder")
    assert [(c["uuid"], c["memoryMiB"], c["enforcement"]) for c in report["cards"]] == [
        (card.uuid, card.memory_mib, "cgroup") for card in patient.rig.machine.cards
    ]
    assert f'"{socket.gethostname()}"' not in json.dumps(report)


def test_it_leaves_the_cards_and_the_host_as_they_were(tmp_path):
    patient = Patient(tmp_path, "2xa100-mig")
    patient.rig.poke(0, "mig", 0)
    files = set(tmp_path.rglob("*"))
    assert [card["enforcement"] for card in patient.report()["cards"]] == ["cgroup", "mig"]
    assert set(tmp_path.rglob("*")) == files
    assert patient.rig.library.double_limit_count(0) == 0
    assert patient.rig.ints(0, "clients")[0] == 0


@pytest.mark.parametrize(
    ("harm", "status", "words"),
    [
        (lambda rig: rig.set_lost(2, True), "fail", "does not answer"),
        (lambda rig: rig.ask_for_recovery(2, 1), "fail", "nvidia-smi -r -i 2"),
        (lambda rig: rig.fail_remap(2), "fail", "have the card replaced"),
        (lambda rig: rig.set_compute_mode(2, "prohibited"), "fail", "nvidia-smi -i 2 -c DEFAULT"),
        (lambda rig: rig.set_compute_mode(2, "exclusive"), "warn", "offered only whole"),
        (lambda rig: rig.run(2, Workload(900, NO_PROCESS)), "warn", "outside any pod hold 900 MiB"),
    ],
)
def test_a_cards_trouble_is_named_with_its_fix(patient, harm, status, words):
    harm(patient.rig)
    found_status, subject, text = patient.complaint()
    assert (found_status, subject) == (status, 2)
    assert words in text


def test_a_card_with_no_size_is_a_warning_until_it_is_given_one(tmp_path):
    patient = Patient(tmp_path, "1xt4")
    patient.rig.poke(0, "total_mib", 0)
    report = patient.report()
    assert report["cards"][0]["memoryMiB"] is None
    assert "--unified-memory-mib" in report["checks"][1]["fix"]
    assert patient.report("--unified-memory-mib", 90000)["checks"][1]["status"] == "ok"


def test_a_host_on_which_cuda_could_not_start_fails(tmp_path, monkeypatch):
    patient = Patient(tmp_path, "1xt4")
    patient.rig.set_uvm(None)
    monkeypatch.setattr("gpuctl.agent.gpu.nvml.Nvml", lambda library, **_: patient.rig.driver())
    status, _, text = patient.complaint()
    assert (status, text.count("nvidia-uvm is not loaded")) == ("fail", 1)


def test_a_desktop_is_no_trouble(patient):
    patient.rig.run(0, Workload(400, NO_PROCESS, graphics=True))
    assert {each["status"] for each in patient.report()["checks"]} == {"ok"}


def test_a_fault_that_only_the_agent_saw_is_shown(patient):
    patient.state.mkdir()
    faults = {"fatal": {patient.rig.uuids[1]: "Xid 79: it fell off the bus"}}
    (patient.state / "faults.json").write_text(json.dumps(faults))
    status, subject, text = patient.complaint()
    assert (status, subject, "Xid 79" in text) == ("fail", 1, True)


def test_a_card_on_the_bus_that_the_driver_does_not_list_is_missed(patient):
    patient.plug_in(5)
    assert "has 5 NVIDIA GPUs, and the driver lists 4" in patient.complaint()[2]


def test_a_display_card_is_not_missed(patient):
    patient.plug_in(4)
    patient.rig.write(2, "name", "NVIDIA DGX Display")
    assert {each["status"] for each in patient.report()["checks"]} == {"ok"}


def test_a_driver_with_no_card_fails(patient):
    patient.rig.poke(0, "count", 0)
    assert patient.complaint()[:2] == ("fail", "cards")


def test_another_kernel_driver_on_the_cards_is_named(patient):
    patient.rig.set_down(True)
    patient.plug_in(2, driver="nouveau")
    status, subject, text = patient.complaint()
    assert (status, subject, "blacklist nouveau" in text) == ("fail", "driver", True)


def test_a_half_finished_upgrade_names_the_loaded_module(patient):
    patient.rig.poke(0, "init_code", pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    patient.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64  570.86.15  Thu")
    assert "570.86.15 is loaded. finish the upgrade" in patient.complaint()[2]


def test_a_driver_that_is_too_old_fails(patient):
    patient.rig.write(0, "version", "535.86.10")
    driver = patient.report()["checks"][0]
    assert (driver["status"], driver["fix"]) == ("fail", "upgrade to driver 535.104 or later")


def test_nvlinks_that_wait_for_fabric_manager_are_a_warning(tmp_path):
    patient = Patient(tmp_path, "8xh100")
    patient.rig.set_fabric(False)
    status, subject, text = patient.complaint()
    assert (status, subject) == ("warn", "links")
    assert "denied for 28 pairs" in text and "nvidia-fabricmanager" in text


def test_it_says_why_there_is_no_hard_limit(patient):
    (patient.cgroups / "cgroup.controllers").unlink()
    status, subject, text = patient.complaint()
    assert (status, subject, "is not cgroup v2" in text) == ("warn", "limits", True)


def test_another_pid_namespace_is_a_warning(patient):
    (patient.root / "proc/self/ns").mkdir(parents=True)
    (patient.root / "proc/self/ns/pid").symlink_to("pid:[4026532999]")
    assert patient.complaint()[:2] == ("warn", "processes")


def test_a_host_with_no_route_fails(patient):
    (patient.root / GKE_DRIVER).unlink()
    status, subject, text = patient.complaint()
    assert (status, subject, "nvidia-ctk cdi generate" in text) == ("fail", "route", True)


def test_a_route_that_was_set_and_that_nothing_confirms_is_a_warning(patient):
    status, subject, text = patient.complaint("--delivery", "variable")
    assert (status, subject, "may get no driver library" in text) == ("warn", "route", True)


def test_a_card_that_hangs_fails_alone(tmp_path):
    rig = EmulatedRig(tmp_path / "emulator", "4xt4")
    rig.hang(1, "sample")
    folders = ["--host-root", tmp_path, "--state-dir", tmp_path]
    result = run("doctor", "--emulate", "4xt4", "--driver-timeout-seconds", 1, *folders)
    rig.hang(1)
    assert result.exit_code == 1
    assert [line[:11] for line in result.stdout.splitlines() if line[:4] == "fail"] == [
        "fail  GPU 1"
    ]


def test_the_text_puts_the_fix_under_the_finding_and_keeps_the_drivers_words_as_text(patient):
    patient.rig.write(0, "name", "Tesla \x1b[2JT4")
    patient.rig.fail_remap(3)
    text = patient.doctor().stdout
    assert "\x1b" not in text
    assert "could not be remapped\n                Fix: have the card replaced\n" in text
    assert text.endswith("\n1 check failed.\n")


def test_a_bad_setting_is_bad_usage():
    result = run("doctor", "--emulate", "4xt5")
    assert (result.exit_code, "4xt5" in result.stderr) == (2, True)


def test_a_limit_library_is_loaded_once_and_a_broken_one_fails(patient):
    patient.rig.poke(0, "limits", 0)
    library, flags = patient.root / "libvgpu.so", ("--limit-library", "/libvgpu.so")

    def checks():
        found = patient.report(*flags)["checks"]
        return {each["name"]: (each["status"], each["found"]) for each in found}

    assert checks()["library"] == ("fail", "/libvgpu.so is missing")
    whole = doubles.limit_library_double().read_bytes()
    library.write_bytes(whole.replace(b"libcuda.so.1", b"libelse.so.1"))
    assert "does not load" in checks()["library"][1]
    assert checks()["limits"][1].startswith("watchdog")
    library.write_bytes(whole)
    assert checks()["library"][0] == "ok" and "with glibc 2." in checks()["library"][1]
    assert checks()["limits"][1].startswith("library")


def test_dra_fails_where_no_runtime_says_that_it_honours_cdi(patient):
    status, subject, words = patient.complaint("--hand-off", "dra")
    assert (status, subject) == ("fail", "dra") and "honours CDI" in words
