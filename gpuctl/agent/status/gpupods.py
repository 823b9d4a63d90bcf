"""Keeping each pod's GpuPod current, without flooding the API server."""

import asyncio
import math
from collections.abc import Mapping

from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.objects.gpupods import GpuPod, HeldDevice, encode_gpupod, parse_gpupod
from gpuctl.objects.meta import Loose

_NOTABLE_PERCENT = 5


class Reports:
    """Writes GpuPods: a change of facts at once, and a change of usage now and then."""

    def __init__(self, client: Client, stored: Mapping[str, Loose], usage_period_s: float) -> None:
        """`stored` holds this node's GpuPods by namespace and name."""
        self._client, self._stored, self._usage_period_s = client, stored, usage_period_s
        self._written_at: dict[str, float] = {}

    def last(self, key: str, pod_uid: str) -> GpuPod | None:
        """What is stored about that very pod, if it can be read."""
        try:
            found = parse_gpupod(self._stored[key])
        except (KeyError, InputError):
            return None
        return found if found.pod_uid == pod_uid else None

    async def publish(self, key: str, report: GpuPod | None) -> None:
        """Make the GpuPod of this namespace and name say `report`. With None, delete it."""
        raw = self._stored.get(key)
        if raw and (report is None or raw.spec.get("podUID") != report.pod_uid):
            path = paths.gpupods(raw.metadata.namespace, raw.metadata.name)
            await self._client.delete(path, uid=raw.metadata.uid)
        if report is None:
            self._written_at.pop(key, None)
            return
        now, last = asyncio.get_running_loop().time(), self.last(key, report.pod_uid)
        due = now - self._written_at.get(key, -math.inf) >= self._usage_period_s
        if last is None or _facts(last) != _facts(report) or (due and _moved(last, report)):
            await self._write(report, exists=last is not None)
            self._written_at[key] = now

    async def _write(self, report: GpuPod, *, exists: bool) -> None:
        body, path = encode_gpupod(report), paths.gpupods(report.namespace, report.name)
        if not exists:
            found = None
            try:
                await self._client.post(paths.gpupods(report.namespace), body)
            except ApiError as error:
                if error.status != 409:
                    raise
                found = await self._client.find(path, Loose)
            if found and found.spec.get("nodeName") != report.node:
                return  # it is not this agent's to delete, and the controller soon will
            if found and found.spec.get("podUID") != report.pod_uid:
                # The name's former pod. The next round creates ours.
                await self._client.delete(path, uid=found.metadata.uid)
                return
        with tolerate(404):
            await self._client.patch(f"{path}/status", {"status": body["status"]})


def _devices(report: GpuPod) -> list[HeldDevice]:
    return [device for each in report.containers for device in each.devices]


def _facts(report: GpuPod) -> object:
    """All but the measurements."""
    devices = [replace(d, used_memory_mib=None, utilization=None) for d in _devices(report)]
    runs = [(each.name, each.container_id) for each in report.containers]
    return replace(report, containers=()), runs, devices


def _moved(last: GpuPod, report: GpuPod) -> bool:
    """Whether a measurement has changed notably, or has crossed what was booked."""

    def differ(old: int | None, new: int | None, whole: int) -> bool:
        if old is None or new is None or (old > whole) != (new > whole):
            return old != new
        return abs(old - new) * 100 >= _NOTABLE_PERCENT * max(whole, 1)

    return any(
        differ(old.used_memory_mib, new.used_memory_mib, new.memory_mib)
        or differ(old.utilization, new.utilization, 100)
        for old, new in zip(_devices(last), _devices(report), strict=True)
    )
