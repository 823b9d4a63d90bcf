"""Taking the mark off the guests whose cards are kept for nobody any more."""

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.objects import names
from gpuctl.scheduling.decisions import Settle
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor


class Lodgers:
    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        self._queue = executor.queue("settle-guest", self._unmark)

    def settle(self, decision: Settle) -> None:
        for uid in decision.uids:
            self._queue.add(uid)

    async def _unmark(self, uid: str) -> None:
        if pod := self._state.pods.get(uid):
            patch = {"metadata": {"uid": uid, "annotations": {names.LODGER: None}}}
            with tolerate(404, 409):
                await self._executor.patch(paths.pods(pod.namespace, pod.name), patch)
