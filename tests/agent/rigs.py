"""Two benches with the same controls: the emulator, and real pynvml over the C test library."""

import asyncio
import ctypes
import functools
import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path

import pynvml
import pytest

from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.emulator import CardFaults, Emulator, Faults, Workload
from gpuctl.agent.gpu.nvml import Nvml
from gpuctl.hardware.machine import load_machine


class InlineWorkers:
    """`Workers` for the virtual clock, which does not wait for threads."""

    async def call(self, name, function, *args):
        if name != "events":
            return function(*args)
        if (event := function(0)) is None:
            await asyncio.sleep(args[0] / 1000)
        return event


class EmulatedRig:
    def __init__(self, directory, preset, node="node-1"):
        self.directory = directory
        self.machine = load_machine(preset).node(node)
        self.uuids = [card.uuid for card in self.machine.cards]

    def driver(self):
        """A fresh client, as after a restart of the agent."""
        return Emulator(self.machine, self.directory)

    def _edit(self, index=None, **changes):
        faults = read_json(self.directory / "faults.json", Faults)
        target = faults if index is None else faults.cards.setdefault(index, CardFaults())
        for name, value in changes.items():
            setattr(target, name, value(getattr(target, name)) if callable(value) else value)
        write_json(self.directory / "faults.json", faults)

    def set_down(self, down):
        self._edit(driver_down=down)

    def offer_limits(self):
        self._edit(memory_limits=True)

    def set_lost(self, index, lost):
        self._edit(index, lost=lost)

    def fail_remap(self, index):
        self._edit(index, remap_failed=True)

    def ask_for_recovery(self, index, action):
        self._edit(index, recovery_action=action)

    def set_idle(self, index, mib):
        self._edit(index, idle_memory_mib=mib)

    def set_compute_mode(self, index, mode):
        self._edit(index, compute_mode=mode)

    def set_fabric(self, up):
        self._edit(links_down=not up)

    def emit(self, index, event):
        self._edit(index, events=lambda events: [*events, event])

    def run(self, index, *workloads):
        self._edit(index, processes=list(workloads))

    def fail(self, index, *calls):
        self._edit(index, fail=list(calls))

    def hang(self, index, *calls):
        self._edit(index, hang=list(calls))


@functools.cache
def _build_directory():
    return tempfile.TemporaryDirectory(prefix="nvml-double-")


@functools.cache
def build_double(*flags):
    """The directory that holds the compiled libnvidia-ml.so.1."""
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations if package else []
    headers = [path for root in roots for path in Path(root).glob("*/include/nvml.h")]
    if not shutil.which("cc") or not headers:
        pytest.skip("the NVML test library needs a C compiler and the nvidia-nvml-dev package")
    directory = Path(tempfile.mkdtemp(dir=_build_directory().name))
    source = Path(__file__).with_name("nvml_double.c")
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libnvidia-ml.so.1"]
    output = ["-o", directory / "libnvidia-ml.so.1"]
    subprocess.run([*command, *flags, f"-I{headers[0].parent}", source, *output], check=True)
    return directory


C_CALLS = {
    "sample": "nvmlDeviceGetMemoryInfo_v2",
    "create_instance": "nvmlDeviceCreateGpuInstanceWithPlacement",
    "create_compute_instance": "nvmlGpuInstanceCreateComputeInstance",
    "destroy_instance": "nvmlGpuInstanceDestroy",
    "set_memory_limit": "nvmlDeviceSetMemoryLimits_v1",
}
# Look-up number and profile ID, by compute slices, memory slices and media extensions.
SEVEN_WAY = {(1, 1, 0): (0, 19), (1, 1, 1): (7, 20), (1, 2, 0): (9, 15), (2, 2, 0): (1, 14)}
SEVEN_WAY |= {(3, 4, 0): (2, 9), (4, 4, 0): (3, 5), (7, 8, 0): (4, 0)}
A30 = {(1, 1, 0): (0, 14), (1, 1, 1): (7, 21), (2, 2, 0): (1, 5), (2, 2, 1): (8, 6)}
A30 |= {(4, 4, 0): (3, 0)}
PCIE_LEVELS = {"PIX": 10, "PXB": 20, "PHB": 30, "NODE": 40}
TEXT_BYTES = 96
IDLE_MIB = 4  # no real card idles at zero
COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}


def cgroup_tree(directory, controllers="cpu memory misc"):
    """A folder that looks like the root of cgroup v2."""
    (root := directory / "cgroup").mkdir()
    (root / "cgroup.controllers").write_text(f"{controllers}\n")
    (root / "cgroup.subtree_control").write_text("cpu memory misc\n")
    return root


def container_cgroup(
    root, container_id, runtime="runc", uid="24d2e42d_27ba_4f14_acb1_1df7d54a8e03"
):
    """The cgroup in which a container's process runs, under systemd. Returns it.

    runc enables every controller on the way: `CreateCgroupPath` in fs2/create.go of
    https://github.com/opencontainers/cgroups. crun adds a child, and knows no `dmem`:
    `read_available_controllers` in src/libcrun/cgroup-utils.c of https://github.com/containers/crun.
    """
    scope = root / f"kubepods.slice/kubepods-pod{uid}.slice/crio-{container_id}.scope"
    (own := scope if runtime == "runc" else scope / "container").mkdir(parents=True)
    (own / "cgroup.procs").write_text("4242\n")
    enabled = (root / "cgroup.controllers").read_text()
    for folder in own.parents[: len(own.relative_to(root).parts) - 1]:
        text = enabled if runtime == "runc" else enabled.replace("dmem", "")
        (folder / "cgroup.subtree_control").write_text(text)
    return own


class NvmlRig:
    def __init__(self, directory, preset, node="node-1"):
        self.directory = directory
        self.machine = load_machine(preset).node(node)
        self.uuids = [card.uuid for card in self.machine.cards]
        self.state = directory / "nvml-state"
        # Once it is loaded, pynvml finds this library by its soname.
        self.library = ctypes.CDLL(build_double() / "libnvidia-ml.so.1")
        self.library.double_field.restype = ctypes.c_void_p
        self.library.double_open(bytes(self.state))
        self.poke(0, "count", len(self.uuids))
        self.write(0, "version", "615.71.09")
        for card in self.machine.cards:
            self._install(card)
        self._write_kernel_tables()

    def driver(self, **options):
        return Nvml(proc=self.directory / "proc", sysfs=self.directory / "sys", **options)

    def ints(self, index, field):
        address = self.library.double_field(index, field.encode())
        return ctypes.cast(address, ctypes.POINTER(ctypes.c_int))

    def poke(self, index, field, *values, at=0):
        for offset, value in enumerate(values):
            self.ints(index, field)[at + offset] = value

    def write(self, index, field, text, row=0):
        address = self.library.double_field(index, field.encode()) + row * TEXT_BYTES
        ctypes.memmove(address, text.encode() + b"\0", len(text) + 1)

    def _install(self, card):
        index = card.index
        self.write(index, "device.uuid", card.uuid)
        self.write(index, "name", card.model)
        self.poke(index, "device.card", index)
        self.poke(index, "minor", len(self.uuids) - 1 - index)
        self.poke(index, "total_mib", card.memory_mib + card.reserved_mib)
        self.poke(index, "reserved_mib", card.reserved_mib)
        self.set_idle(index, IDLE_MIB)
        self.poke(index, "mig", card.mig is not None)
        row = self.machine.links[index]
        counts = [int(link[2:]) if link.startswith("NV") else 0 for link in row]
        self.poke(index, "pcie_level", *(PCIE_LEVELS.get(link, 50) for link in row))
        self.poke(index, "switch_type", 2)
        if sum(counts) > 18:  # more than a card has, so they go through a switch
            self.poke(index, "switch_links", max(counts))
        else:
            self.poke(index, "links_to", *counts)
        for p in card.mig.profiles if card.mig else ():
            numbering = A30 if "A30" in card.model else SEVEN_WAY
            number, profile_id = numbering[p.compute_slices, p.size, "+me" in p.name]
            mask = sum(1 << start for start in p.starts)
            values = (profile_id, p.compute_slices, p.max_count, p.memory_mib, p.size, mask)
            self.poke(index, "profiles", *values, at=number * len(values))
            self.write(index, "profile_names", p.name, row=number)
        device = self.directory / f"sys/bus/pci/devices/0000:{0x0A + index:02x}:00.0"
        device.mkdir(parents=True)
        (device / "numa_node").write_text(f"{-1 if card.numa_node is None else card.numa_node}\n")

    def _write_kernel_tables(self):
        proc = self.directory / "proc"
        (proc / "driver/nvidia-caps").mkdir(parents=True)
        self.set_uvm(509)
        rows = ["config", "monitor"] + [
            f"gpu{gpu}/gi{gi}/{part}access"
            for gpu in range(len(self.uuids))
            for gi in range(15)
            for part in ["", *(f"ci{ci}/" for ci in range(8))]
        ]
        table = "".join(f"{row} {minor}\n" for minor, row in enumerate(rows, start=1))
        (proc / "driver/nvidia-caps/mig-minors").write_text(table)
        (proc / "1/root/dev").mkdir(parents=True)
        for name in ["ctl", *range(len(self.uuids))]:
            (proc / f"1/root/dev/nvidia{name}").touch()

    def set_uvm(self, major):
        """Loads that kernel module, which takes any free major number. None unloads it."""
        table = "Character devices:\n  1 mem\n195 nvidia\n238 nvidia-caps\n"
        uvm = f"{major} nvidia-uvm\n" if major else ""
        (self.directory / "proc/devices").write_text(table + uvm)

    def set_down(self, down):
        self.poke(0, "down", down)

    def offer_limits(self):
        self.poke(0, "limits", 1)

    def set_lost(self, index, lost):
        self.poke(index, "lost", lost)

    def fail_remap(self, index):
        self.poke(index, "remap_failed", 1)

    def ask_for_recovery(self, index, action):
        self.poke(index, "recovery_action", action)

    def set_idle(self, index, mib):
        self.poke(index, "idle_mib", mib)

    def set_compute_mode(self, index, mode):
        self.poke(index, "compute_mode", COMPUTE_MODES[mode])

    def set_fabric(self, up):
        """Until Fabric Manager has run, links are active but peer access is denied."""
        for index in range(len(self.uuids)):
            self.poke(index, "p2p_status", 0 if up else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED)

    def emit(self, index, event):
        kind = {"single-bit-ecc": 1, "double-bit-ecc": 2}.get(event)
        count = self.ints(index, "event_count")[0]
        self.poke(index, "events", *((kind, 0) if kind else (8, event)), at=2 * count)
        self.poke(index, "event_count", count + 1)

    def run(self, index, *workloads: Workload):
        for row, w in enumerate(workloads):
            start = -1 if w.slice_start is None else w.slice_start
            values = (w.pid, w.memory_mib, w.utilization, start, w.graphics, 0)
            self.poke(index, "processes", *values, at=len(values) * row)
        self.poke(index, "process_count", len(workloads))

    def fail(self, index, *calls):
        self.write(index, "fail", " ".join(C_CALLS[call] for call in calls))

    def hang(self, index, *calls):
        self.write(index, "hang", " ".join(C_CALLS[call] for call in calls))
