"""Having a Deployment make a pod's replacement while that pod still runs.

Without its revision label the pod leaves its ReplicaSet, which makes another, and Services go on
selecting it. The Deployment is not edited, so an autoscaler or a GitOps tool has nothing to undo.
https://kubernetes.io/docs/concepts/workloads/controllers/replicaset/#isolating-pods-from-a-replicaset
"""

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.objects import names
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

_REVISION = "pod-template-hash"


def can_surge(pod: PodState) -> bool:
    return pod.owner_kind == "ReplicaSet" and _REVISION in pod.labels


class Surges:
    """Gives back any such pod whose move is not under way, as after a failure or a crash.

    Its ReplicaSet then has one too many, and deletes one that is not ready before any that is.
    """

    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state, self._current = executor, state, ""
        self._queue = executor.queue("surge", self._give_back)
        state.pod_listeners.append(self._follow)

    async def begin(self, pod: PodState) -> None:
        """Raises `ApiError`. Call `end` whatever comes of it."""
        self._current = pod.uid
        await self._relabel(pod, {_REVISION: None, names.SURGING: pod.labels[_REVISION]})

    def end(self) -> None:
        if self._current:
            self._queue.add(self._current)
        self._current = ""

    def _follow(self, pod: PodState) -> None:
        if names.SURGING in pod.labels and pod.uid != self._current:
            self._queue.add(pod.uid)

    async def _give_back(self, uid: str) -> None:
        pod = self._state.pods.get(uid)
        if pod and pod.runs and names.SURGING in pod.labels and uid != self._current:
            with tolerate(404):
                await self._relabel(
                    pod, {_REVISION: pod.labels[names.SURGING], names.SURGING: None}
                )

    async def _relabel(self, pod: PodState, labels: dict[str, str | None]) -> None:
        patch = {"metadata": {"uid": pod.uid, "labels": labels}}
        await self._executor.patch(paths.pods(pod.namespace, pod.name), patch)
