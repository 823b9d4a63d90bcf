"""Evicting the pods that an agent reports for overuse, once they are seen to be on its node."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gpuctl.controller.reports import pod_of
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.eviction import evict
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.gpupods import OVERUSE, GpuPod
from gpuctl.objects.pods import Pod

log = logging.getLogger(__name__)

_LONGEST_DELAY_S = 600.0
"""How long a disruption budget and a grace period, which the tenant writes, keep an overuser."""
_LAST_GRACE_S = 30
_RETRY_S = 10.0
_BUDGET_LAG_S = 2.0  # a deletion spends no budget until Kubernetes has counted the pods again


@dataclass
class _Request:
    report: GpuPod
    since_s: float
    earlier_s: float = 0.0
    """How long it stood before, as a pod that pauses its overuse must not win a new delay."""

    def stood_s(self, now_s: float) -> float:
        return self.earlier_s + (now_s - self.since_s if self.report.eviction else 0.0)


async def budget_allows(client: Client, pod: Pod) -> bool:
    """Whether the pod could be evicted now. It is not."""
    name = pod.metadata.name
    try:
        return await evict(client, namespace=pod.namespace, name=name, uid=pod.uid, dry_run=True)
    except ApiError as error:
        if error.status != 500:  # as for a pod under two budgets
            raise
        return False


class Evictions:
    """Evicts the pods whose GpuPod says `Overuse`. Keyed by the GpuPod's UID."""

    def __init__(self, client: Client, events: Events, count_overuse: Callable[[], object]) -> None:
        self._client, self._events, self._count_overuse = client, events, count_overuse
        self._now = asyncio.get_running_loop().time
        self._requests: dict[str, _Request] = {}
        self._deleted_at_s: dict[str, float] = {}  # by namespace
        # One worker, so that two overusers never spend the same part of a budget.
        self.queue = WorkQueue[str]("evict", self._reconcile, workers=1, last_retry_s=_RETRY_S)

    def set_report(self, uid: str, report: GpuPod) -> None:
        if report.eviction and report.eviction.reason != OVERUSE:
            report = replace(report, eviction=None)
        known, now_s = self._requests.get(uid), self._now()
        if known or report.eviction:
            self._requests[uid] = _Request(report, now_s, known.stood_s(now_s) if known else 0.0)
            self.queue.add(uid)

    def remove_report(self, uid: str) -> None:
        self._requests.pop(uid, None)
        self.queue.forget(uid)

    async def _reconcile(self, uid: str) -> float | None:
        request = self._requests.get(uid)
        if request is None or (eviction := request.report.eviction) is None:
            return None
        pod = await pod_of(self._client, request.report)
        if pod is None or pod.terminal:
            return None
        left_s = _LONGEST_DELAY_S - request.stood_s(self._now())
        return await self._end_overuse(pod, eviction.message, left_s)

    async def _end_overuse(self, pod: Pod, facts: str, left_s: float) -> float | None:
        """It is deleted and not evicted, so that its Job counts a failure.

        The Eviction API would add the condition DisruptionTarget, which many Jobs ignore.
        """
        path = paths.pods(pod.namespace, pod.metadata.name)
        if pod.metadata.deletion_timestamp:
            if left_s > 0:
                return left_s
            if (pod.metadata.deletion_grace_period_seconds or 0) > _LAST_GRACE_S:
                options = {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": _LAST_GRACE_S}
                with tolerate(404, 409):
                    await self._client.request("DELETE", path, options)
            return None
        if left_s > 0:
            if lag_s := self._budget_lag_s(pod.namespace):
                return lag_s
            if not await budget_allows(self._client, pod):
                await self._tell(
                    pod,
                    "GpuMemoryOveruse",
                    "It overuses GPU memory. A disruption budget delays its eviction, for "
                    f"{_LONGEST_DELAY_S / 60:g} minutes at most.",
                )
                return min(_RETRY_S, left_s)
        await self._tell(pod, "GpuMemoryEviction", f"{facts}, so it is evicted.")
        await self._client.delete(path, uid=pod.uid)
        self._deleted_at_s[pod.namespace] = self._now()
        log.warning("evicted for overuse pod=%s", pod.key)
        self._count_overuse()
        return _RETRY_S

    def _budget_lag_s(self, namespace: str) -> float:
        now_s, deleted = self._now(), self._deleted_at_s.items()
        self._deleted_at_s = {name: at_s for name, at_s in deleted if now_s - at_s < _BUDGET_LAG_S}
        return _BUDGET_LAG_S if namespace in self._deleted_at_s else 0.0

    async def _tell(self, pod: Pod, reason: str, message: str) -> None:
        about = pod_reference(pod.namespace, pod.metadata.name, pod.uid)
        await self._events.emit(about, reason, message)
