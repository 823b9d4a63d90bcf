"""Keeping each pod's GpuPod current, without flooding the API server."""

import logging
import time
from collections.abc import Container, Iterable, Mapping

from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.objects.gpupods import GpuPod, HeldDevice, encode_gpupod, parse_gpupod
from gpuctl.objects.meta import Loose

log = logging.getLogger(__name__)

_NOTABLE_PERCENT = 5


class Reports:
    def __init__(self, client: Client, stored: Mapping[str, Loose], usage_period_s: float) -> None:
        """`stored` holds this node's GpuPods by namespace and name."""
        self._client, self._stored, self._usage_period_s = client, stored, usage_period_s
        self._written_at: dict[str, float] = {}

    def last(self, key: str, pod_uid: str) -> GpuPod | None:
        try:
            found = parse_gpupod(self._stored[key])
        except (KeyError, InputError):
            return None
        return found if found.pod_uid == pod_uid else None

    async def publish(self, reports: Iterable[GpuPod], live_uids: Container[str]) -> None:
        now = time.monotonic()
        self._written_at = {uid: at for uid, at in self._written_at.items() if uid in live_uids}
        for raw in list(self._stored.values()):
            if raw.spec.get("podUID") not in live_uids:
                path = paths.gpupods(raw.metadata.namespace, raw.metadata.name)
                await self._client.delete(path, uid=raw.metadata.uid)
        for report in reports:
            last = self.last(report.key, report.pod_uid)
            rested = now - self._written_at.get(report.pod_uid, 0) >= self._usage_period_s
            if last is None or _facts(last) != _facts(report) or (rested and _moved(last, report)):
                try:
                    await self._write(report, exists=last is not None)
                    self._written_at[report.pod_uid] = now
                except ApiError as error:
                    if error.transient:
                        raise
                    # Such as a namespace that is being deleted. The other pods must not suffer.
                    log.debug("cannot write the GpuPod of pod=%s error=%s", report.key, error)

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
    return report.state, report.message, runs, devices


def _moved(last: GpuPod, report: GpuPod) -> bool:
    def differ(old: int | None, new: int | None, whole: int) -> bool:
        if old is None or new is None or (old > whole) != (new > whole):
            return old != new
        return abs(old - new) * 100 >= _NOTABLE_PERCENT * max(whole, 1)

    return any(
        differ(old.used_memory_mib, new.used_memory_mib, new.memory_mib)
        or differ(old.utilization, new.utilization, 100)
        for old, new in zip(_devices(last), _devices(report), strict=True)
    )
