"""Getting kube-scheduler to try a pod again.

It cannot see a hold expire or a card recover, and it may retry a pod just before our watch shows
the room. Left alone, such a pod would wait for its five-minute sweep.
"""

from collections.abc import Callable

from gpuctl.kube.client import tolerate
from gpuctl.kube.events import pod_reference
from gpuctl.kube.requeue import touch, ungate
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

ITSELF_S = 0.2
"""After most changes kube-scheduler comes back by itself within this time, which saves a write."""


class Requeue:
    """Touches a pod, or lifts its gate. `count` is called for each."""

    def __init__(
        self, executor: Executor, state: ClusterState, count: Callable[[], object]
    ) -> None:
        self._executor, self._state, self._count = executor, state, count
        self._touches = executor.queue("touch", self._touch, workers=8)
        self._notices = executor.queue("search-limit", self._tell)
        self.reached = self._touches.forget
        """Call it with the UID of a pod that kube-scheduler has come to by itself."""
        state.pod_listeners.append(self._follow)

    def wake(self, uid: str, after_s: float = 0.0) -> None:
        """A pod that cannot be touched is retried alone, with backoff."""
        if (pod := self._state.pods.get(uid)) and (pod.gated or not pod.direct):
            self._touches.add(uid, after_s)

    def cut_short(self, uid: str) -> None:
        self._notices.add(uid)

    def _follow(self, pod: PodState) -> None:
        is_held = pod.reservation is not None and pod.reservation.reason is Reason.HELD
        if pod.manifest is None or pod.held or is_held:
            self._touches.forget(pod.uid)

    async def _touch(self, uid: str) -> None:
        pod = self._state.pods.get(uid)
        if pod is not None and pod.manifest is not None and not pod.bound:
            with tolerate(404):
                await (ungate if pod.gated else touch)(self._executor, pod.manifest)
                self._count()

    async def _tell(self, uid: str) -> None:
        if pod := self._state.pods.get(uid):
            message = "The search for pods to evict was cut short, so some may exist."
            about = pod_reference(pod.namespace, pod.name, uid)
            await self._executor.events.emit(about, "PreemptionSearchLimit", message)
