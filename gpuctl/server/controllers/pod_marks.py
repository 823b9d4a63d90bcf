"""What GPU pods carry while there are pools: a label once bound, and annotations until then."""

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.objects import names
from gpuctl.objects.autoscalers import NO_SCALE_UP
from gpuctl.objects.meta import Json
from gpuctl.scheduling.new_nodes import Growth
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

_SETTLE_S = 0.2


class PodMarks:
    """The label keeps placeholders off its node. On a waiting pod it would keep that off theirs."""

    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        self._growth = Growth()
        self._queue = executor.queue("mark-pod", self._mark, workers=4)

    def follow(self, pod: PodState) -> None:
        if pod.uid not in self._state.pods:
            self._queue.forget(pod.uid)
        elif self._patch(pod):
            self._queue.add(pod.uid, _SETTLE_S)

    def tell(self, growth: Growth) -> None:
        """Say on each waiting pod whether a node is coming for it, which `explain` passes on."""
        if growth is not self._growth:
            self._growth = growth
            for pod in filter(None, map(self._state.pods.get, (*growth.pools, *growth.reasons))):
                self.follow(pod)

    def _patch(self, pod: PodState) -> Json | None:
        if pod.terminating or not pod.uses_gpu or not pod.watched:
            return None
        if pod.bound is not None:
            if names.TENANT in pod.labels:
                return None
            return {"labels": {names.TENANT: "true"}, "annotations": {names.SCALE_UP: None}}
        if pod.manifest is None or pod.assumed or (pod.reservation and pod.reservation.is_ready):
            return None
        present, patch = pod.manifest.metadata.annotations, dict[str, Json]()
        wanted = {key: value for key, value in NO_SCALE_UP.items() if key not in present}
        if (said := self._growth.words(pod.uid)) and said != present.get(names.SCALE_UP):
            wanted[names.SCALE_UP] = said
        patch |= {"annotations": wanted} if wanted else {}
        return patch | ({"labels": {names.TENANT: None}} if names.TENANT in pod.labels else {})

    async def _mark(self, uid: str) -> float | None:
        pod = self._state.pods.get(uid)
        if pod is None or not (patch := self._patch(pod)):
            return None
        with tolerate(404, 409):
            path = paths.pods(pod.namespace, pod.name)
            await self._executor.patch(path, {"metadata": {"uid": uid, **patch}})
        return None
