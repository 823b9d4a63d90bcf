"""Telling idle pods from busy ones. Whatever cannot be measured, or attributed, is busy.

A pod is idle while none of its processes is active on any engine or changes its memory. Nothing
here outlasts the agent: the time for which it was down is a gap, after which every pod is busy.
"""

import asyncio
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from gpuctl.agent.gpu.base import Sample
from gpuctl.objects.gpupods import HOLDING, GpuPod
from gpuctl.objects.meta import second_time

REPORTED_AFTER_S = 60.0
_LEAST_GAP_S, _SAMPLES_IN_A_GAP = 10.0, 3
_NOBODYS = ""


class _Card(Struct):
    sampled_s: float
    all_busy_s: float
    """When something last made all of its tenants busy."""
    memory: dict[str, dict[int, int | None]]
    """By pod UID and PID."""


class _Tenant(Struct):
    busy_s: float
    reported: tuple[float, str] | None = None
    """The start of its idleness and its wall time, which must not shift from call to call."""


class Idleness:
    """Give it every sample. `container_of` finds the pod's UID and container's ID of a process."""

    def __init__(
        self, container_of: Callable[[int], tuple[str, str] | None], sample_s: float
    ) -> None:
        self._container_of = container_of
        self._gap_s = max(_LEAST_GAP_S, _SAMPLES_IN_A_GAP * sample_s)
        self._cards: dict[str, _Card] = {}
        self._tenants: dict[str, _Tenant] = {}

    def take(self, uuid: str, sample: Sample | None) -> None:
        """None is a sample that failed."""
        last, now_s = self._cards.pop(uuid, None), _now_s()
        if sample is None or not (sample.processes_known and sample.activity_known):
            return
        if last is None or now_s - last.sampled_s > self._gap_s:
            last = _Card(now_s, now_s, {})
        memory: dict[str, dict[int, int | None]] = {}
        busy = set()
        for process in sample.processes:
            owner, _ = self._container_of(process.pid) or (_NOBODYS, "")
            memory.setdefault(owner, {})[process.pid] = process.memory_mib
            if process.active is not False or process.memory_mib is None:
                busy.add(owner)
        busy |= {uid for uid in {*memory, *last.memory} if memory.get(uid) != last.memory.get(uid)}
        for uid in busy & self._tenants.keys():
            self._tenants[uid].busy_s = now_s
        # A process that cannot be traced may be any tenant's, as where host PIDs are hidden.
        self._cards[uuid] = _Card(now_s, now_s if _NOBODYS in busy else last.all_busy_s, memory)

    def follow(self, pods: Iterable[GpuPod]) -> None:
        """Takes in the node's pods. Each is busy until all of its containers have their cards."""
        known, holding = self._tenants, (pod.pod_uid for pod in pods if pod.state == HOLDING)
        self._tenants = {uid: known.get(uid) or _Tenant(_now_s()) for uid in holding}

    def since(self, pod: GpuPod) -> str:
        """When the pod was last busy, if that is a minute ago or more. Else it is empty."""
        tenant, now_s = self._tenants.get(pod.pod_uid), _now_s()
        uuids = {device.uuid for each in pod.containers for device in each.devices}
        if tenant is None or not uuids or not uuids <= self._cards.keys():
            return ""
        cards = [self._cards[uuid] for uuid in uuids]
        sampled_s = min(card.sampled_s for card in cards)
        busy_s = max(tenant.busy_s, *(card.all_busy_s for card in cards))
        if now_s - sampled_s > self._gap_s or sampled_s - busy_s < REPORTED_AFTER_S:
            return ""
        if tenant.reported is None or tenant.reported[0] != busy_s:
            # The fraction of a second is cut off, so one is added.
            moment = datetime.now(UTC) - timedelta(seconds=now_s - busy_s - 1)
            tenant.reported = busy_s, second_time(moment)
        return tenant.reported[1]


def _now_s() -> float:
    return asyncio.get_running_loop().time()
