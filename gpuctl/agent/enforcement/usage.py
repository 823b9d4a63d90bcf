"""Who uses how much of each card. No I/O but the lookup that it is given."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from gpuctl.agent.gpu.base import Sample
from gpuctl.objects.gpupods import GpuPod, HeldDevice

_NOISE_MIB = 64  # a display server or a monitor must not keep a card from being booked whole

Tenancy = tuple[str, str, str]
"""A pod's UID, a container's name and a card's UUID."""


class Usage:
    def __init__(self, container_of: Callable[[int], tuple[str, str] | None]) -> None:
        self.foreign_mib: dict[str, int] = {}
        """By card, memory that belongs to no booking."""
        self._container_of = container_of
        self._cards: dict[str, tuple[Sample, int]] = {}
        self._memory: Counter[Tenancy] = Counter()
        self._utilization: dict[Tenancy, int] = {}

    def measure(self, samples: Mapping[str, Sample], pods: Iterable[GpuPod]) -> None:
        tenants: dict[str, dict[str, dict[str, str]]] = {uuid: {} for uuid in samples}
        for pod in pods:
            for each in pod.containers:
                run = each.container_id.rpartition("/")[2]
                for device in each.devices:
                    tenants.get(device.uuid, {}).setdefault(pod.pod_uid, {})[each.name] = run
        self._memory, self._utilization = Counter(), {}
        earlier, self._cards = self._cards, {}
        for uuid, sample in samples.items():
            foreign_mib = self._attribute(uuid, sample, tenants[uuid])
            last_sample, last_mib = earlier.get(uuid, (None, 0))
            if sample is last_sample:
                foreign_mib = last_mib
            else:
                # A process that has just ended cannot be traced, so a stranger must be seen twice.
                steady_mib = min(foreign_mib, last_mib)
                rounded_mib = -(-steady_mib // _NOISE_MIB) * _NOISE_MIB
                self.foreign_mib[uuid] = rounded_mib if steady_mib >= _NOISE_MIB else 0
            self._cards[uuid] = (sample, foreign_mib)

    def _attribute(self, uuid: str, sample: Sample, tenants: Mapping[str, dict[str, str]]) -> int:
        foreign_mib = 0
        for process in sample.processes:
            pod_uid, run = self._container_of(process.pid) or ("", "")
            if pod_uid not in tenants:
                foreign_mib += process.memory_mib or 0
                continue
            runs = tenants[pod_uid]
            # The pod's status may not name a new run yet.
            names = [name for name in runs if runs[name] == run] or list(runs)
            if len(names) == 1:
                tenancy = (pod_uid, names[0], uuid)
                self._memory[tenancy] += process.memory_mib or 0
                if process.utilization is not None:
                    busy = self._utilization.get(tenancy, 0) + process.utilization
                    self._utilization[tenancy] = min(busy, 100)
        if not tenants:  # the driver may hide processes of other PID namespaces
            return max(foreign_mib, sample.used_mib or 0)
        return foreign_mib

    def added_to(self, pod: GpuPod, enforcement: Callable[[Tenancy], str]) -> GpuPod:
        def measured(name: str, device: HeldDevice) -> HeldDevice:
            tenancy = (pod.pod_uid, name, device.uuid)
            sample = self._cards.get(device.uuid, (None, 0))[0]
            idle = 0 if sample and tenancy not in self._memory and not device.mig else None
            return replace(
                device,
                enforcement=enforcement(tenancy),
                used_memory_mib=self._memory[tenancy] if sample else None,
                utilization=self._utilization.get(tenancy, idle),
            )

        containers = tuple(
            replace(each, devices=tuple(measured(each.name, d) for d in each.devices))
            for each in pod.containers
        )
        return replace(pod, containers=containers)
