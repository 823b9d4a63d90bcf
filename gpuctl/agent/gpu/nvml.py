"""Real cards, through NVML. The only module that imports `pynvml`.

pynvml declares no argument types, so a wrong one crashes the interpreter: every call here is
covered by the tests that run against a C library built from NVIDIA's header.
"""

import ctypes
import logging
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pynvml as nv

from gpuctl.agent.gpu import devfiles
from gpuctl.agent.gpu.base import (
    MIB,
    CardEvent,
    CardLost,
    ComputeInstance,
    DeviceNode,
    DriverError,
    Instance,
    InUse,
    Process,
    Sample,
)
from gpuctl.agent.gpu.nvlink import Ports, link_matrix
from gpuctl.core.model.inventory import Card, Mig, MigProfile, MigSlice
from gpuctl.hardware.matrix import Links
from gpuctl.hardware.models import mig_profile_name

log = logging.getLogger(__name__)

# The ways in which a driver or card says "I have no such thing".
_ABSENT = (
    nv.NVML_ERROR_NOT_SUPPORTED,
    nv.NVML_ERROR_FUNCTION_NOT_FOUND,
    nv.NVML_ERROR_INVALID_ARGUMENT,
    nv.NVML_ERROR_NOT_FOUND,
    nv.NVML_SUCCESS,  # pynvml raises this for an empty list of utilisation samples
)
_ERRORS = {
    nv.NVML_ERROR_GPU_IS_LOST: CardLost,
    nv.NVML_ERROR_RESET_REQUIRED: CardLost,
    nv.NVML_ERROR_IN_USE: InUse,
}
_ADVICE = {
    nv.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 is missing. Install the NVIDIA driver (in a pod, use the NVIDIA "
        "container runtime), or try gpuctl without GPUs with --emulate 4xt4"
    ),
    nv.NVML_ERROR_DRIVER_NOT_LOADED: "the kernel module is not loaded; run `modprobe nvidia`",
    nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "libnvidia-ml and the kernel module differ in version; finish the upgrade and reboot"
    ),
    nv.NVML_ERROR_NO_PERMISSION: "permission denied; run the agent as root, privileged",
}
_EVENT_KINDS = {
    nv.nvmlEventTypeXidCriticalError: "xid",
    nv.nvmlEventTypeDoubleBitEccError: "double-bit-ecc",
    nv.nvmlEventTypeSingleBitEccError: "single-bit-ecc",
}
_PROFILE_SUFFIXES = {7: "+me", 8: "+me", 13: "-me", 14: "-me", 15: "+me.all", 16: "+me.all"}
_PROFILE_SUFFIXES |= dict.fromkeys((10, 11, 12, 17), "+gfx")


def _call(function: Callable[..., Any], *args: Any, absent: Sequence[int] = ()) -> Any:
    try:
        return function(*args)
    except nv.NVMLError as error:
        if error.value in absent:
            return None
        message = f"{function.__name__}: {_ADVICE.get(error.value) or error}"
        raise _ERRORS.get(error.value, DriverError)(message) from error


def _optional(function: Callable[..., Any], *args: Any) -> Any:
    return _call(function, *args, absent=_ABSENT)


def _reading(function: Callable[..., Any], *args: Any) -> Any:
    """A measurement, which a card in MIG mode may also deny."""
    return _call(function, *args, absent=(*_ABSENT, nv.NVML_ERROR_NO_PERMISSION))


def _filled(function: Callable[..., Any], owner: Any, key: int, item: Any, room: int) -> list[Any]:
    array, count = (item * room)(), ctypes.c_uint(room)
    _call(function, owner, key, array, ctypes.byref(count))
    return list(array[: count.value])


class Nvml:
    """A `Driver`. Handles cannot be compared or hashed, so they are kept by UUID."""

    def __init__(self, *, proc: Path = Path("/proc"), sysfs: Path = Path("/sys")) -> None:
        self._proc, self._sysfs = proc, sysfs
        self._opened = False
        self._events: Any = None
        self._handles: dict[str, Any] = {}
        self._profile_ids: dict[str, dict[int, MigProfile]] = {}
        self._sampled_us: dict[str, int] = {}

    def cards(self) -> list[Card]:
        if not self._opened:
            _call(nv.nvmlInit)
            self._events = _optional(nv.nvmlEventSetCreate)
            self._opened = True
        cards = []
        for index in range(_call(nv.nvmlDeviceGetCount)):
            try:
                cards.append(self._card(index))
            except DriverError as error:
                log.warning("a card does not answer index=%d error=%s", index, error)
        return cards

    def _card(self, index: int) -> Card:
        handle = _call(nv.nvmlDeviceGetHandleByIndex, index)
        uuid = _call(nv.nvmlDeviceGetUUID, handle)
        if uuid not in self._handles and self._events:
            kinds = sum(_EVENT_KINDS) & (
                _optional(nv.nvmlDeviceGetSupportedEventTypes, handle) or 0
            )
            _optional(nv.nvmlDeviceRegisterEvents, handle, kinds, self._events)
        self._handles[uuid] = handle
        memory = self._memory(handle)
        total, reserved = (memory.total, getattr(memory, "reserved", 0)) if memory else (0, 0)
        mig = None
        if (_optional(nv.nvmlDeviceGetMigMode, handle) or [0])[0] == nv.NVML_DEVICE_MIG_ENABLE:
            self._profile_ids[uuid] = self._profiles(handle, total // MIB)
            mig = Mig(tuple(self._profile_ids[uuid].values()))
        else:
            self._profile_ids[uuid] = {}
        return Card(
            uuid=uuid,
            index=index,
            model=_call(nv.nvmlDeviceGetName, handle),
            memory_mib=(total - reserved) // MIB,
            reserved_mib=total // MIB - (total - reserved) // MIB,
            numa_node=self._numa_node(handle),
            mig=mig,
            enforcement="mig" if mig else "watchdog",
        )

    def _handle(self, uuid: str) -> Any:
        if uuid not in self._handles:
            raise CardLost("the driver does not list this card")
        return self._handles[uuid]

    @staticmethod
    def _memory(handle: Any) -> Any:
        """None on parts that share the host's memory."""
        current = _optional(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)
        return current or _optional(nv.nvmlDeviceGetMemoryInfo, handle)

    def _numa_node(self, handle: Any) -> int | None:
        pci = _optional(nv.nvmlDeviceGetPciInfo, handle)
        if pci is None:
            return None
        device = f"{pci.domain:04x}:{pci.busId.partition(':')[2].lower()}"
        try:
            node = int((self._sysfs / "bus/pci/devices" / device / "numa_node").read_text())
        except (OSError, ValueError):
            return None
        return node if node >= 0 else None

    def links(self, uuids: Sequence[str]) -> Links:
        handles = [self._handles.get(uuid) for uuid in uuids]

        def nvlink_works(a: int, b: int) -> bool:
            index = nv.NVML_P2P_CAPS_INDEX_NVLINK
            return not _optional(nv.nvmlDeviceGetP2PStatus, handles[a], handles[b], index)

        return link_matrix(
            [self._ports(handle) if handle else None for handle in handles],
            lambda a, b: _optional(nv.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b]),
            nvlink_works,
        )

    @staticmethod
    def _ports(handle: Any) -> Ports | None:
        try:
            ports = Ports(_call(nv.nvmlDeviceGetPciInfo, handle).busId, Counter(), Counter())
            for link in range(nv.NVML_NVLINK_MAX_LINKS):
                if not _optional(nv.nvmlDeviceGetNvLinkState, handle, link):
                    continue
                kind = _optional(nv.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
                peer = _optional(nv.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
                if peer and kind == nv.NVML_NVLINK_DEVICE_TYPE_GPU:
                    ports.to_cards[peer.busId] += 1
                elif kind != nv.NVML_NVLINK_DEVICE_TYPE_IBMNPU:
                    ports.to_others[peer.busId if peer else ""] += 1
        except DriverError:
            return None
        return ports

    def sample(self, uuid: str) -> Sample:
        handle = self._handle(uuid)
        memory = self._memory(handle)
        held: dict[int, int | None] = {}
        # The unversioned calls raise an error of another family on a driver that lacks them.
        for listing in (
            nv.nvmlDeviceGetComputeRunningProcesses_v3,
            nv.nvmlDeviceGetGraphicsRunningProcesses_v3,
            nv.nvmlDeviceGetMPSComputeRunningProcesses_v3,
        ):
            own: dict[int, int | None] = {}
            for each in _reading(listing, handle) or ():  # once per slice that it uses
                size = each.usedGpuMemory
                own[each.pid] = None if size is None else (own.get(each.pid) or 0) + size // MIB
            held = own | held
        rates = _reading(nv.nvmlDeviceGetUtilizationRates, handle)
        busy = self._utilization_by_pid(uuid) if rates else None
        remapped = _reading(nv.nvmlDeviceGetRemappedRows, handle)
        return Sample(
            used_mib=memory.used // MIB if memory else None,
            utilization=rates.gpu if rates else None,
            processes=tuple(
                Process(pid, mib, None if busy is None else busy.get(pid, 0))
                for pid, mib in held.items()
            ),
            remap_failed=bool(remapped and remapped[3]),
        )

    def _utilization_by_pid(self, uuid: str) -> dict[int, int]:
        since_us = self._sampled_us.get(uuid, 0)
        samples = _reading(nv.nvmlDeviceGetProcessUtilization, self._handle(uuid), since_us) or ()
        self._sampled_us[uuid] = max((each.timeStamp for each in samples), default=since_us)
        return {
            pid: round(statistics.mean(each.smUtil for each in samples if each.pid == pid))
            for pid in {each.pid for each in samples}
        }

    def next_event(self, timeout_ms: int) -> CardEvent | None:
        if not self._events:
            raise DriverError("the driver reports no events")
        event = _call(nv.nvmlEventSetWait, self._events, timeout_ms, absent=[nv.NVML_ERROR_TIMEOUT])
        if event is None or event.eventType not in _EVENT_KINDS:
            return None
        # A card that fell off the bus cannot be asked for its UUID, so match the handle's address.
        address = ctypes.cast(event.device, ctypes.c_void_p).value
        known = {ctypes.cast(h, ctypes.c_void_p).value: u for u, h in list(self._handles.items())}
        uuid = known.get(address) or _call(nv.nvmlDeviceGetUUID, event.device)
        kind = _EVENT_KINDS[event.eventType]
        return CardEvent(uuid, kind, event.eventData if kind == "xid" else 0)

    def device_nodes(self, uuid: str, instance: Instance | None) -> list[DeviceNode]:
        minor = _optional(nv.nvmlDeviceGetMinorNumber, self._handle(uuid))
        return [] if minor is None else devfiles.device_nodes(self._proc, minor, instance)

    @staticmethod
    def _profiles(handle: Any, total_mib: int) -> dict[int, MigProfile]:
        """By profile ID, which is not the number that a profile is looked up by."""
        profiles = {}
        for number in range(nv.NVML_GPU_INSTANCE_PROFILE_COUNT):
            info = _optional(nv.nvmlDeviceGetGpuInstanceProfileInfo, handle, number)
            info = info or _optional(nv.nvmlDeviceGetGpuInstanceProfileInfo, handle, number, 1)
            if info is None:
                continue
            placements, count = nv.nvmlDeviceGetGpuInstancePossiblePlacements, ctypes.c_uint()
            _call(placements, handle, info.id, None, ctypes.byref(count))
            item = nv.c_nvmlGpuInstancePlacement_t
            if not (places := _filled(placements, handle, info.id, item, count.value)):
                continue
            name = getattr(info, "name", "").removeprefix("MIG ") or (
                mig_profile_name(info.sliceCount, info.memorySizeMB, total_mib)
                + _PROFILE_SUFFIXES.get(number, "")
            )
            starts = tuple(sorted(place.start for place in places))
            profiles[info.id] = MigProfile(
                name, info.memorySizeMB, info.sliceCount, places[0].size, starts, info.instanceCount
            )
        return profiles

    def instances(self, uuid: str) -> list[Instance]:
        handle, found = self._handle(uuid), []
        for profile_id, profile in self._profile_ids.get(uuid, {}).items():
            item, room = nv.c_nvmlGpuInstance_t, profile.max_count
            for instance in _filled(nv.nvmlDeviceGetGpuInstances, handle, profile_id, item, room):
                info = _call(nv.nvmlGpuInstanceGetInfo, instance)
                compute = []
                for slices, each in self._compute_instances(instance):
                    own = _call(nv.nvmlComputeInstanceGetInfo, each)
                    prefix = f"{slices}c." if slices < profile.compute_slices else ""
                    device_uuid = self._slice_uuid(handle, info.id, own)
                    compute.append(ComputeInstance(own.id, device_uuid, prefix + profile.name))
                place = MigSlice(profile.name, info.placement.start, info.placement.size)
                found.append(Instance(info.id, place, tuple(compute)))
        return sorted(found, key=lambda instance: instance.place.start)

    @staticmethod
    def _slice_uuid(parent: Any, instance_id: int, compute_info: Any) -> str:
        """Some drivers put the parent card in a compute instance's `device`. Giving a container
        that UUID would give it the whole card, so then look the slice up among the MIG devices."""
        uuid: str = _call(nv.nvmlDeviceGetUUID, compute_info.device)
        if uuid.startswith("MIG-"):
            return uuid
        for index in range(_call(nv.nvmlDeviceGetMaxMigDeviceCount, parent)):
            device = _optional(nv.nvmlDeviceGetMigDeviceHandleByIndex, parent, index)
            if (
                device
                and _call(nv.nvmlDeviceGetGpuInstanceId, device) == instance_id
                and _call(nv.nvmlDeviceGetComputeInstanceId, device) == compute_info.id
            ):
                return str(_call(nv.nvmlDeviceGetUUID, device))
        raise DriverError(f"no MIG device belongs to GPU instance {instance_id}")

    @staticmethod
    def _compute_profiles(instance: Any) -> list[Any]:
        lookup = nv.nvmlGpuInstanceGetComputeInstanceProfileInfo
        numbers = range(nv.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
        return [info for n in numbers if (info := _optional(lookup, instance, n, 0, 1))]

    def _compute_instances(self, instance: Any) -> list[tuple[int, Any]]:
        listing, item = nv.nvmlGpuInstanceGetComputeInstances, nv.c_nvmlComputeInstance_t
        return [
            (info.sliceCount, each)
            for info in self._compute_profiles(instance)
            for each in _filled(listing, instance, info.id, item, info.instanceCount)
        ]

    def _instance(self, uuid: str, instance_id: int) -> Any:
        return _call(nv.nvmlDeviceGetGpuInstanceById, self._handle(uuid), instance_id)

    def create_instance(self, uuid: str, place: MigSlice) -> int:
        handle = self._handle(uuid)
        ids = {profile.name: key for key, profile in self._profile_ids.get(uuid, {}).items()}
        if place.profile not in ids:
            raise DriverError(f"the card has no profile {place.profile}")
        at = ctypes.byref(nv.c_nvmlGpuInstancePlacement_t(place.start, place.size))
        instance = _call(
            nv.nvmlDeviceCreateGpuInstanceWithPlacement, handle, ids[place.profile], at
        )
        return int(_call(nv.nvmlGpuInstanceGetInfo, instance).id)

    def create_compute_instance(self, uuid: str, instance_id: int) -> None:
        instance = self._instance(uuid, instance_id)
        if not (profiles := self._compute_profiles(instance)):
            raise DriverError(f"GPU instance {instance_id} offers no compute instance")
        largest = max(profiles, key=lambda info: (info.sliceCount, info.multiprocessorCount))
        _call(nv.nvmlGpuInstanceCreateComputeInstance, instance, largest.id)

    def destroy_compute_instances(self, uuid: str, instance_id: int) -> None:
        for _, each in self._compute_instances(self._instance(uuid, instance_id)):
            _call(nv.nvmlComputeInstanceDestroy, each)

    def destroy_instance(self, uuid: str, instance_id: int) -> None:
        _call(nv.nvmlGpuInstanceDestroy, self._instance(uuid, instance_id))

    def has_memory_limits(self, uuid: str, cgroup_root: Path) -> bool:
        try:
            self.memory_limit_mib(uuid, cgroup_root)
        except DriverError:
            return False
        return True

    def memory_limit_mib(self, uuid: str, cgroup: Path) -> int | None:
        limits = nv.c_nvmlGetMemoryLimits_v1_t(nameSpace=bytes(cgroup))
        unset = [nv.NVML_ERROR_NOT_FOUND]
        _call(nv.nvmlDeviceGetMemoryLimits_v1, self._handle(uuid), limits, absent=unset)
        hard: int = limits.hardLimit
        return None if hard in (0, nv.NVML_DEVICE_MEMORY_LIMIT_MAX) else hard // MIB

    def set_memory_limit(self, uuid: str, cgroup: Path, limit_mib: int) -> None:
        # A soft limit is added to the cgroup's ancestors, and outlives the container there.
        limits = nv.c_nvmlSetMemoryLimits_v1_t(bytes(cgroup), 0, limit_mib * MIB)
        _call(nv.nvmlDeviceSetMemoryLimits_v1, self._handle(uuid), limits)
