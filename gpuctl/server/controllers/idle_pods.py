"""Warning idle pods, and marking the successors of one that has given way."""

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.kube.events import pod_reference
from gpuctl.objects import names
from gpuctl.scheduling.decisions import WarnIdle
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor


class IdleNotices:
    """The mark tells a successor, and `explain`, that the pod is not to take its guarantee back."""

    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        self._warnings = executor.queue("idle-warning", self._warn)
        self._marks = executor.queue("waits-behind", self._mark)
        state.pod_listeners.append(self._follow)

    def warn(self, decision: WarnIdle) -> None:
        self._warnings.add(decision)

    async def _warn(self, decision: WarnIdle) -> None:
        if (pod := self._state.pods.get(decision.uid)) is None:
            return
        minutes = int(self._state.wall_s() - decision.since_s) // 60
        message = f"It has not used its cards for {minutes:,} min."
        if decision.may_go:
            message += " From a minute on, it gives way to any pod that waits for them."
        about = pod_reference(pod.namespace, pod.name, pod.uid)
        await self._executor.events.emit(about, "Idle", message)

    def _follow(self, pod: PodState) -> None:
        marks = pod.manifest.metadata.annotations if pod.behind and pod.manifest else None
        if marks is not None and marks.get(names.BEHIND) != pod.behind:
            self._marks.add(pod.uid)

    async def _mark(self, uid: str) -> None:
        if (pod := self._state.pods.get(uid)) and pod.pending:
            metadata = {"uid": uid, "annotations": {names.BEHIND: pod.behind}}
            with tolerate(404, 409):
                await self._executor.patch(
                    paths.pods(pod.namespace, pod.name), {"metadata": metadata}
                )
