"""Who uses how much of each card. No I/O but the lookup that it is given."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.agent.gpu.base import Sample
from gpuctl.objects.gpupods import GpuPod, HeldDevice

_STEP_MIB = 64  # figures are rounded up to this, so that jitter does not rewrite the GpuNode

Tenancy = tuple[str, str, str]
"""A pod's UID, a container's name and a card's UUID."""

_Tenants = dict[str, dict[str, str]]
"""The containers booked on one card: their IDs, by pod UID and name."""


class _Unbooked(Struct):
    """The memory in one sample of a card that belongs to no booking."""

    sample: Sample | None = None
    foreign_mib: int = 0
    idle_mib: int = 0
    unlisted_mib: int = 0
    """The part of `idle_mib` that the driver attributes to no process."""


class Usage:
    """Divides each card's memory and time among its tenants, and finds what is nobody's."""

    def __init__(
        self, container_of: Callable[[int], tuple[str, str] | None], ignored_mib: int = 64
    ) -> None:
        self.foreign_mib: dict[str, int] = {}
        """By card, memory of compute processes that belong to no booking."""
        self.idle_mib: dict[str, int] = {}
        """By card, memory that no compute process holds: a desktop, or pages left on Grace."""
        self._container_of, self._ignored_mib = container_of, ignored_mib
        self._unbooked: dict[str, _Unbooked] = {}
        self._measured: set[str] = set()
        self._memory: Counter[Tenancy] = Counter()
        self._utilization: dict[Tenancy, int | None] = {}

    def measure(self, samples: Mapping[str, Sample], pods: Iterable[GpuPod]) -> None:
        """Takes in each card's latest sample, which may be the same one as last time."""
        tenants: dict[str, _Tenants] = {uuid: {} for uuid in samples}
        for pod in pods:
            for each in pod.containers:
                container_id = each.container_id.rpartition("/")[2]
                for device in each.devices:
                    on_card = tenants.get(device.uuid, {})
                    on_card.setdefault(pod.pod_uid, {})[each.name] = container_id
        self._memory, self._utilization = Counter(), {}
        self._measured = {uuid for uuid, sample in samples.items() if sample.processes_known}
        for uuid, sample in samples.items():
            last = self._unbooked.get(uuid, _Unbooked())
            now = self._attribute(uuid, sample, tenants[uuid], last)
            if sample is not last.sample:
                # A process that has just ended cannot be traced, so a stranger must be seen twice.
                self.foreign_mib[uuid] = self._rounded(min(now.foreign_mib, last.foreign_mib))
                self.idle_mib[uuid] = self._rounded(min(now.idle_mib, last.idle_mib))
                self._unbooked[uuid] = now

    def _rounded(self, mib: int) -> int:
        return -(-mib // _STEP_MIB) * _STEP_MIB if mib >= self._ignored_mib else 0

    def _attribute(
        self, uuid: str, sample: Sample, tenants: _Tenants, last: _Unbooked
    ) -> _Unbooked:
        if not sample.processes_known and tenants:
            return replace(last, sample=sample)
        found = _Unbooked(sample)
        for process in sample.processes:
            pod_uid, container_id = self._container_of(process.pid) or ("", "")
            if pod_uid in tenants:
                ids = tenants[pod_uid]
                # The pod's status may not name a restarted container yet, or the container has no
                # booking. The last one then answers for it, as an init container may have ended.
                names = [name for name in ids if ids[name] == container_id] or list(ids)
                self._charge((pod_uid, names[-1], uuid), process.memory_mib, process.utilization)
            elif process.compute:
                found.foreign_mib += process.memory_mib or 0
            else:
                found.idle_mib += process.memory_mib or 0
        listed_mib = sum(process.memory_mib or 0 for process in sample.processes)
        rest_mib = max((sample.used_mib or 0) - listed_mib, 0)
        if not sample.processes_known:  # it may be anybody's, so it bars the whole card
            found.foreign_mib = rest_mib
        else:
            # What grows beside tenants may be theirs, and is then booked already.
            found.unlisted_mib = min(rest_mib, last.unlisted_mib) if tenants else rest_mib
            found.idle_mib += found.unlisted_mib
        return found

    def _charge(self, tenancy: Tenancy, memory_mib: int | None, utilization: int | None) -> None:
        self._memory[tenancy] += memory_mib or 0
        earlier = self._utilization.get(tenancy) or 0
        self._utilization[tenancy] = (
            None if utilization is None else min(earlier + utilization, 100)
        )

    def added_to(self, pod: GpuPod, enforcement: Callable[[Tenancy], str]) -> GpuPod:
        """The pod with what each container uses. What was not measured is None, never zero."""

        def measured(name: str, device: HeldDevice) -> HeldDevice:
            tenancy, known = (pod.pod_uid, name, device.uuid), device.uuid in self._measured
            at_rest = 0 if known and not device.mig else None
            return replace(
                device,
                enforcement=enforcement(tenancy),
                used_memory_mib=self._memory[tenancy] if known else None,
                utilization=self._utilization.get(tenancy, at_rest),
            )

        containers = tuple(
            replace(each, devices=tuple(measured(each.name, d) for d in each.devices))
            for each in pod.containers
        )
        return replace(pod, containers=containers)
