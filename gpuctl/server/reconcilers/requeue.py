"""Getting kube-scheduler to try refused pods again.

It cannot see a hold expire or a card recover, and it may retry a pod just before our watch shows
the room. Left alone, such a pod would wait for its five-minute sweep.
"""

from collections.abc import Callable
from itertools import islice

from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.requeue import touch, ungate
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.wake import within_limits, worth_retrying
from gpuctl.server.pacing import Pace

_GATHER_S = 0.25  # lets a burst of gains share one pass, and kube-scheduler retry by itself first
_LOOK_AGAIN_S = 2.0
_NODES_PER_PASS = 100
_PODS_PER_PASS = 64


class Requeue:
    """Touches or ungates a refused pod if that should help, at most once for each refusal."""

    def __init__(
        self,
        client: Client,
        state: ClusterState,
        why_not: Probe,
        count: Callable[[], object],
        *,
        evicts: bool,
    ) -> None:
        self._client, self._state, self._why_not, self._count = client, state, why_not, count
        self._evicts = evicts
        self._refused: dict[str, PodState] = {}
        self._gained: dict[str, None] = {}
        self._passes = WorkQueue[str]("wake", self._find_pods)
        self._touches = WorkQueue[str]("touch", self._touch, workers=8)
        self.queues = (self._passes, self._touches)
        state.gain_listeners.append(self._gain)
        state.pod_listeners.append(self._follow)
        state.rule_listeners.append(self._reconsider_all)

    def __len__(self) -> int:
        """How many refused pods it remembers."""
        return len(self._refused)

    def refused(self, pod: PodState, hopeful_node: str | None = None) -> None:
        """The pod has no node. One that may take it is looked at as if it had just gained room."""
        self._refused[pod.uid] = pod
        if hopeful_node is not None:
            self._gain(hopeful_node)

    def wake(self, uid: str) -> None:
        """Have the pod tried again. One that cannot be touched is retried alone, with backoff."""
        self._refused.pop(uid, None)
        self._touches.add(uid)

    def _follow(self, pod: PodState) -> None:
        if pod.manifest is None or pod.bound or pod.stage in (Stage.HELD, Stage.RESERVED):
            self._refused.pop(pod.uid, None)
            self._touches.forget(pod.uid)

    def _gain(self, node: str) -> None:
        if self._refused:
            self._gained[node] = None
            self._passes.add("gains", _GATHER_S)

    def _reconsider_all(self) -> None:
        for node in self._state.ledger.table().rows:
            self._gain(node)

    async def _find_pods(self, _: str) -> float | None:
        gained = list(islice(self._gained, _NODES_PER_PASS))
        for node in gained:
            del self._gained[node]
        woken, pace = 0, Pace()
        state, refused = self._state, list(self._refused.values())
        limited = [pod for pod in refused if state.queues.limits(pod.namespace)]
        for lifted in within_limits(state, limited, _PODS_PER_PASS - 1):
            self.wake(lifted)
            woken += 1
        refused = [pod for pod in refused if pod.uid in self._refused]
        for uid in worth_retrying(self._state, refused, gained, evicts=self._evicts):
            if uid is not None:
                self.wake(uid)
                if (woken := woken + 1) == _PODS_PER_PASS:
                    break
            await pace.rest()
        await pace.rest(at_end=True)
        backlog = bool(self._gained)
        if woken and self._refused:  # in case those that were woken leave the room unused
            self._gained |= dict.fromkeys(gained)
        if not self._gained:
            return None
        return _GATHER_S if backlog or woken == _PODS_PER_PASS else _LOOK_AGAIN_S

    async def _touch(self, uid: str) -> float | None:
        pod = self._state.pods.get(uid)
        if pod is None or pod.manifest is None or pod.bound:
            return None
        if self._why_not():
            return _LOOK_AGAIN_S
        with tolerate(404):
            await (ungate if pod.gated else touch)(self._client, pod.manifest)
            self._count()
        return None
