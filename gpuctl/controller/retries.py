"""Making a kubelet try a pod again, once an agent has the cards that it could not get before.

By itself the kubelet repeats a failed DRA call after 60 to 80 s, but at once if the pod changes.
The controller makes that change, so that no agent needs the right to edit pods.
"""

from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.requeue import touch
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.meta import Loose, Metadata
from gpuctl.objects.pods import Pod

# One try can fall into the moment in which a kubelet registers a new agent for the second time.
_PAUSES_S = (3.0, 10.0)


class Retries:
    """Touches a pod a few times while its GpuPod asks for that. Keyed by the GpuPod's UID."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._asking: dict[str, tuple[Metadata, list[float]]] = {}  # with the pauses that are left
        self.queue = WorkQueue[str]("kubelet-retry", self._reconcile, workers=4, last_retry_s=10)

    def set_gpupod(self, raw: Loose) -> None:
        uid = raw.metadata.uid
        if raw.status.get("retry") is not True:
            self.remove_gpupod(uid)
        elif uid not in self._asking:
            self._asking[uid] = raw.metadata, list(_PAUSES_S)
            self.queue.add(uid)

    def remove_gpupod(self, uid: str) -> None:
        self._asking.pop(uid, None)
        self.queue.forget(uid)

    async def _reconcile(self, uid: str) -> float | None:
        if uid not in self._asking:
            return None
        metadata, pauses_s = self._asking[uid]
        with tolerate(404):
            await touch(self._client, Pod(metadata))  # a GpuPod is named after its pod
        return pauses_s.pop(0) if pauses_s else None
