"""A card in MIG mode: its profiles, and listing, making and destroying its instances."""

import ctypes
from typing import Any

import pynvml as nv

from gpuctl.agent.gpu.base import ComputeInstance, DriverError, Instance
from gpuctl.agent.gpu.nvml.calls import call, filled, optional
from gpuctl.core.model.inventory import MigProfile, MigSlice
from gpuctl.hardware.models import mig_profile_name

_PROFILE_SUFFIXES = {7: "+me", 8: "+me", 13: "-me", 14: "-me", 15: "+me.all", 16: "+me.all"}
_PROFILE_SUFFIXES |= dict.fromkeys((10, 11, 12, 17), "+gfx")


def read_profiles(handle: Any, total_mib: int) -> dict[int, MigProfile]:
    """The card's profiles by ID, which is not the number that a profile is looked up by."""
    profiles = {}
    for number in range(nv.NVML_GPU_INSTANCE_PROFILE_COUNT):
        info = optional(nv.nvmlDeviceGetGpuInstanceProfileInfo, handle, number)
        info = info or optional(nv.nvmlDeviceGetGpuInstanceProfileInfo, handle, number, 1)
        if info is None:
            continue
        placements, count = nv.nvmlDeviceGetGpuInstancePossiblePlacements, ctypes.c_uint()
        call(placements, handle, info.id, None, ctypes.byref(count))
        item = nv.c_nvmlGpuInstancePlacement_t
        if not (places := filled(placements, handle, info.id, item, count.value)):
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


class Instances:
    """One card's MIG instances. Each survey makes a new one, so nothing is remembered for long.

    The GPU instances are read on every listing. What is inside one costs most of the calls, which
    can take seconds under load, so it is read once and again only after a change.
    """

    def __init__(self, handle: Any, profiles: dict[int, MigProfile]) -> None:
        self._handle, self._profiles = handle, profiles
        self._finished: dict[int, Instance] = {}

    def listed(self) -> list[Instance]:
        """All of them, whoever made them, by start."""
        found = []
        uuids: dict[tuple[int, int], str] = {}
        for profile_id, profile in self._profiles.items():
            listing, item = nv.nvmlDeviceGetGpuInstances, nv.c_nvmlGpuInstance_t
            for handle in filled(listing, self._handle, profile_id, item, profile.max_count):
                info = call(nv.nvmlGpuInstanceGetInfo, handle)
                place = MigSlice(profile.name, info.placement.start, info.placement.size)
                instance = self._finished.get(info.id)
                if instance is None or instance.place != place:
                    instance = Instance(
                        info.id, place, self._inside(handle, info.id, profile, uuids)
                    )
                found.append(instance)
        self._finished = {each.id: each for each in found if each.compute}
        return sorted(found, key=lambda instance: instance.place.start)

    def _inside(
        self, handle: Any, instance_id: int, profile: MigProfile, uuids: dict[tuple[int, int], str]
    ) -> tuple[ComputeInstance, ...]:
        compute = []
        for slices, each in _compute_instances(handle):
            info = call(nv.nvmlComputeInstanceGetInfo, each)
            # The header calls `device` the parent, whose UUID would give a container the whole
            # card. Then one walk over the MIG devices serves the whole listing.
            uuid = call(nv.nvmlDeviceGetUUID, info.device)
            if not uuid.startswith("MIG-"):
                if (instance_id, info.id) not in uuids:
                    uuids.update(self._device_uuids())
                if not (uuid := uuids.get((instance_id, info.id))):
                    raise DriverError(f"no MIG device belongs to GPU instance {instance_id}")
            prefix = f"{slices}c." if slices < profile.compute_slices else ""
            compute.append(ComputeInstance(info.id, uuid, prefix + profile.name))
        return tuple(compute)

    def _device_uuids(self) -> dict[tuple[int, int], str]:
        """Each MIG device's UUID, by the IDs of its GPU instance and compute instance."""
        uuids = {}
        for index in range(call(nv.nvmlDeviceGetMaxMigDeviceCount, self._handle)):
            if device := optional(nv.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, index):
                outer = call(nv.nvmlDeviceGetGpuInstanceId, device)
                inner = call(nv.nvmlDeviceGetComputeInstanceId, device)
                uuids[outer, inner] = call(nv.nvmlDeviceGetUUID, device)
        return uuids

    def _to_change(self, instance_id: int) -> Any:
        self._finished.pop(instance_id, None)
        return call(nv.nvmlDeviceGetGpuInstanceById, self._handle, instance_id)

    def create(self, place: MigSlice) -> int:
        ids = {profile.name: key for key, profile in self._profiles.items()}
        if place.profile not in ids:
            raise DriverError(f"the card has no profile {place.profile}")
        at = ctypes.byref(nv.c_nvmlGpuInstancePlacement_t(place.start, place.size))
        create = nv.nvmlDeviceCreateGpuInstanceWithPlacement
        made = call(nv.nvmlGpuInstanceGetInfo, call(create, self._handle, ids[place.profile], at))
        self._finished.pop(made.id, None)
        return int(made.id)

    def create_compute(self, instance_id: int) -> None:
        instance = self._to_change(instance_id)
        if not (profiles := _compute_profiles(instance)):
            raise DriverError(f"GPU instance {instance_id} offers no compute instance")
        largest = max(profiles, key=lambda info: (info.sliceCount, info.multiprocessorCount))
        call(nv.nvmlGpuInstanceCreateComputeInstance, instance, largest.id)

    def destroy_compute(self, instance_id: int) -> None:
        for _, each in _compute_instances(self._to_change(instance_id)):
            call(nv.nvmlComputeInstanceDestroy, each)

    def destroy(self, instance_id: int) -> None:
        call(nv.nvmlGpuInstanceDestroy, self._to_change(instance_id))


def _compute_profiles(instance: Any) -> list[Any]:
    lookup = nv.nvmlGpuInstanceGetComputeInstanceProfileInfo
    numbers = range(nv.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    return [info for n in numbers if (info := optional(lookup, instance, n, 0, 1))]


def _compute_instances(instance: Any) -> list[tuple[int, Any]]:
    listing, item = nv.nvmlGpuInstanceGetComputeInstances, nv.c_nvmlComputeInstance_t
    return [
        (info.sliceCount, each)
        for info in _compute_profiles(instance)
        for each in filled(listing, instance, info.id, item, info.instanceCount)
    ]
