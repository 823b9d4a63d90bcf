"""Making a kubelet try a pod again, once an agent has the cards that it could not get before.

By itself the kubelet repeats a failed DRA call after 60 to 80 s, but at once if the pod changes.
The controller makes that change, so that no agent needs the right to edit pods.
"""

from gpuctl.controller.reports import pod_of
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.requeue import touch
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.gpupods import GpuPod

# One try can fall into the moment in which a kubelet registers a new agent for the second time.
_PAUSES_S = (3.0, 10.0)


class Retries:
    """Touches a pod a few times while its GpuPod asks for that. Keyed by the GpuPod's UID."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._asking: dict[str, tuple[GpuPod, list[float]]] = {}  # with the pauses that are left
        self.queue = WorkQueue[str]("kubelet-retry", self._reconcile, workers=4, last_retry_s=10)

    def set_report(self, uid: str, report: GpuPod) -> None:
        if not report.retry:
            self.remove_report(uid)
        elif uid not in self._asking:
            self._asking[uid] = report, list(_PAUSES_S)
            self.queue.add(uid)

    def remove_report(self, uid: str) -> None:
        self._asking.pop(uid, None)
        self.queue.forget(uid)

    async def _reconcile(self, uid: str) -> float | None:
        if uid not in self._asking:
            return None
        report, pauses_s = self._asking[uid]
        if (pod := await pod_of(self._client, report)) is None:
            return None
        with tolerate(404):
            await touch(self._client, pod)
        return pauses_s.pop(0) if pauses_s else None
