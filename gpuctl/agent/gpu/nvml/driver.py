"""The `Driver` for real cards."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pynvml as nv
from msgspec import Struct

from gpuctl.agent.gpu import devfiles
from gpuctl.agent.gpu.base import (
    EXCLUSIVE_MODE,
    MIB,
    NO_UVM,
    OLDEST_DRIVER,
    PROHIBITED_MODE,
    Advice,
    CardEvent,
    CardLost,
    DeviceNode,
    DriverError,
    DriverReport,
    Instance,
    Sample,
)
from gpuctl.agent.gpu.nvml import limits
from gpuctl.agent.gpu.nvml.calls import call, optional, reading
from gpuctl.agent.gpu.nvml.events import EventSet
from gpuctl.agent.gpu.nvml.links import read_links
from gpuctl.agent.gpu.nvml.mig import Instances, read_profiles
from gpuctl.agent.gpu.nvml.samples import Sampler, lists_processes, read_memory
from gpuctl.agent.gpu.nvml.session import Session
from gpuctl.core.model.inventory import Card, Mig, MigProfile, MigSlice
from gpuctl.hardware.matrix import Links

log = logging.getLogger(__name__)

# A DGX Station's card for its monitor, which NVIDIA's own tools skip by these names:
# https://github.com/NVIDIA/go-nvlib/blob/main/pkg/nvlib/device/api.go
_DISPLAY_CARDS = ("DGX Display", "NVIDIA DGX Display")
_GUEST = nv.NVML_GPU_VIRTUALIZATION_MODE_VGPU
_MIG_BACKED_VGPU = Advice(
    "it is a MIG-backed vGPU, in which no slice can be made",
    "give the VM a time-sliced vGPU or the whole card",
)
_NO_PROFILES = Advice(
    "it is in MIG mode, but its driver lists no MIG profile",
    "turn MIG off with `nvidia-smi -i INDEX -mig 0`, or upgrade the driver",
)


class _Device(Struct):
    """What is kept of a card between calls."""

    handle: Any
    instances: Instances
    sampler: Sampler


class Nvml:
    """A `Driver`. Handles cannot be compared or hashed, so they are kept by UUID.

    `library` is the path of libnvidia-ml.so.1, where the loader would not find it by itself.
    `load_uvm` is called whenever the cards are read and that kernel module is missing.
    """

    def __init__(
        self,
        *,
        library: Path | None = None,
        load_uvm: Callable[[], object] = lambda: None,
        proc: Path = Path("/proc"),
        sysfs: Path = Path("/sys"),
    ) -> None:
        self._proc, self._sysfs, self._load_uvm = proc, sysfs, load_uvm
        self._session, self._events = Session(library), EventSet()
        self._devices: dict[str, _Device] = {}
        self._report = DriverReport()
        self._limits_proved: set[str] = set()
        self._warned_of_links: set[object] = set()

    def cards(self) -> list[Card]:
        self._session.open()
        if devfiles.lacks_uvm(self._proc):
            self._load_uvm()
        with self._session.use():
            version = reading(nv.nvmlSystemGetDriverVersion) or self._report.version
            cuda = reading(nv.nvmlSystemGetCudaDriverVersion)
            report = DriverReport(version, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "")
            cards = []
            for index in range(call(nv.nvmlDeviceGetCount)):
                try:
                    if card := self._card(index, report):
                        cards.append(card)
                except DriverError as error:
                    report.silent[index] = Advice(error.problem, error.fix)
                    if index not in self._report.silent:
                        log.warning("a card does not answer index=%d error=%s", index, error)
            self._report = report
            self._events.watch({card.uuid: self._devices[card.uuid].handle for card in cards})
            return cards

    def report(self) -> DriverReport:
        return self._report

    def close(self, wait_s: float) -> None:
        def forget_handles() -> None:
            self._devices, self._limits_proved = {}, set()
            self._events.close()

        self._session.close(wait_s, forget_handles)

    def _card(self, index: int, report: DriverReport) -> Card | None:
        handle = call(nv.nvmlDeviceGetHandleByIndex, index)
        if (model := call(nv.nvmlDeviceGetName, handle)) in _DISPLAY_CARDS:
            report.display_cards += 1
            return None
        uuid = call(nv.nvmlDeviceGetUUID, handle)
        memory = read_memory(handle)
        total, reserved = (memory.total, getattr(memory, "reserved", 0)) if memory else (0, 0)
        in_mig = (optional(nv.nvmlDeviceGetMigMode, handle) or [0])[0] == nv.NVML_DEVICE_MIG_ENABLE
        profiles: dict[int, MigProfile] = {}
        fault = whole_only = None
        if not in_mig:
            fault, whole_only = _restrictions(handle, report.version)
        elif reading(nv.nvmlDeviceGetVirtualizationMode, handle) == _GUEST:
            fault = _MIG_BACKED_VGPU
        elif not (profiles := read_profiles(handle, total // MIB)):
            fault = _NO_PROFILES
        # A card with no device node of its own, as under WSL, is not reached through that module.
        has_node = reading(nv.nvmlDeviceGetMinorNumber, handle) is not None
        if not fault and has_node and devfiles.lacks_uvm(self._proc):
            fault = NO_UVM
        if advice := fault or whole_only:
            report.restricted[uuid] = advice
        earlier = self._devices.get(uuid)
        sampler = earlier.sampler if earlier else Sampler()
        self._devices[uuid] = _Device(handle, Instances(handle, profiles), sampler)
        return Card(
            uuid=uuid,
            index=index,
            model=model,
            memory_mib=(total - reserved) // MIB,
            reserved_mib=total // MIB - (total - reserved) // MIB,
            healthy=not fault,
            fault=str(fault or ""),
            numa_node=self._numa_node(handle),
            mig=Mig(tuple(profiles.values())) if in_mig else None,
            whole_only=bool(whole_only),
            enforcement="mig" if in_mig else "watchdog",
        )

    def _numa_node(self, handle: Any) -> int | None:
        pci = reading(nv.nvmlDeviceGetPciInfo, handle)
        if pci is None:
            return None
        device = f"{pci.domain:04x}:{pci.busId.partition(':')[2].lower()}"
        try:
            node = int((self._sysfs / "bus/pci/devices" / device / "numa_node").read_text())
        except (OSError, ValueError):
            return None
        return node if node >= 0 else None

    @contextlib.contextmanager
    def _using(self, uuid: str) -> Iterator[_Device]:
        with self._session.use():
            if uuid not in self._devices:
                raise CardLost("the driver does not list this card")
            yield self._devices[uuid]

    def links(self, uuids: Sequence[str]) -> Links:
        with self._session.use():
            devices = [self._devices.get(uuid) for uuid in uuids]
            handles = [each and each.handle for each in devices]
            matrix, denied = read_links(handles, self._warned_of_links)
        self._report.denied_pairs = {frozenset((uuids[a], uuids[b])) for a, b in denied}
        return matrix

    def sample(self, uuid: str) -> Sample:
        with self._using(uuid) as device:
            listable = lists_processes(self._report.version)
            return device.sampler.sample(device.handle, with_processes=listable)

    def next_event(self, timeout_ms: int) -> CardEvent | None:
        with self._session.use():
            return self._events.next(timeout_ms)

    def device_nodes(self, uuid: str, instance: Instance | None) -> list[DeviceNode]:
        with self._using(uuid) as device:
            minor = optional(nv.nvmlDeviceGetMinorNumber, device.handle)
        return [] if minor is None else devfiles.device_nodes(self._proc, minor, instance)

    def instances(self, uuid: str) -> list[Instance]:
        with self._using(uuid) as device:
            return device.instances.listed()

    def create_instance(self, uuid: str, place: MigSlice) -> int:
        with self._using(uuid) as device:
            return device.instances.create(place)

    def create_compute_instance(self, uuid: str, instance_id: int) -> None:
        with self._using(uuid) as device:
            device.instances.create_compute(instance_id)

    def destroy_compute_instances(self, uuid: str, instance_id: int) -> None:
        with self._using(uuid) as device:
            device.instances.destroy_compute(instance_id)

    def destroy_instance(self, uuid: str, instance_id: int) -> None:
        with self._using(uuid) as device:
            device.instances.destroy(instance_id)

    def probe_memory_limits(self, uuid: str, cgroup_root: Path) -> None:
        with self._using(uuid) as device:
            if uuid not in self._limits_proved:
                limits.probe_limits(device.handle, cgroup_root)
                self._limits_proved.add(uuid)

    def memory_limit_mib(self, uuid: str, cgroup: Path) -> int | None:
        with self._using(uuid) as device:
            return limits.read_limit_mib(device.handle, cgroup)

    def set_memory_limit(self, uuid: str, cgroup: Path, limit_mib: int | None) -> None:
        with self._using(uuid) as device:
            limits.set_limit(device.handle, cgroup, limit_mib)


def _restrictions(handle: Any, version: str) -> tuple[Advice | None, Advice | None]:
    """Why a card that is not in MIG mode can serve nobody, and why it cannot be shared."""
    mode = reading(nv.nvmlDeviceGetComputeMode, handle)
    if mode == nv.NVML_COMPUTEMODE_PROHIBITED:
        return PROHIBITED_MODE, None
    if mode in (nv.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, nv.NVML_COMPUTEMODE_EXCLUSIVE_THREAD):
        return None, EXCLUSIVE_MODE
    if not lists_processes(version):
        problem = f"driver {version} cannot list processes rightly, so no share could be watched"
        return None, Advice(problem, f"upgrade to driver {OLDEST_DRIVER} or later")
    return None, None
