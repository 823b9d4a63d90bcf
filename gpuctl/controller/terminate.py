"""Ending a pod that can never get its cards, or that runs without having been served."""

import logging
from collections.abc import Callable

from gpuctl.controller.reports import pod_of
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.gpupods import GpuPod

log = logging.getLogger(__name__)


class Terminator:
    """Ends each pod whose GpuPod says that it must fail. Keyed by the GpuPod's UID."""

    def __init__(self, client: Client, events: Events, count: Callable[[], object]) -> None:
        self._client, self._events, self._count = client, events, count
        self._reports: dict[str, GpuPod] = {}
        self._ended: set[str] = set()
        self.queue = WorkQueue[str]("terminate", self._reconcile, workers=4, last_retry_s=10)

    def set_report(self, uid: str, report: GpuPod) -> None:
        self._reports.pop(uid, None)
        if report.doomed:
            self._reports[uid] = report
            self.queue.add(uid)

    def remove_report(self, uid: str) -> None:
        self._reports.pop(uid, None)
        self._ended.discard(uid)
        self.queue.forget(uid)

    async def _reconcile(self, uid: str) -> None:
        if uid in self._reports and uid not in self._ended:
            if await _terminate(self._client, self._events, self._reports[uid]):
                self._count()
            if uid in self._reports:
                self._ended.add(uid)


async def _terminate(client: Client, events: Events, report: GpuPod) -> bool:
    """Make the kubelet stop and fail the pod. Returns whether there was a pod to end.

    Writing the phase would free its cards while it may still run. A deadline that has passed makes
    the kubelet stop the pod first, and then report it Failed.
    """
    path = paths.pods(report.namespace, report.name)
    pod = await pod_of(client, report)
    if pod is None or pod.terminal or pod.metadata.deletion_timestamp:
        return False
    owned = any(owner.controller for owner in pod.metadata.owner_references)
    fate = "It is deleted, for its owner to replace." if owned else "It is failed; create it again."
    about = pod_reference(pod.namespace, pod.metadata.name, pod.uid)
    await events.emit(about, f"Gpu{report.state}", f"Container {report.message}. {fate}")
    log.warning("failing pod=%s reason=%s", pod.key, report.message)
    with tolerate(404):
        await client.patch(
            path, {"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": 1}}
        )
    if owned:
        await client.delete(path, uid=pod.uid)
    return True
