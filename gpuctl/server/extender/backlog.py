"""Which waiting pods kube-scheduler is shown, and which stay behind gpuctl's scheduling gate.

After any event, such as a bind, kube-scheduler tries again every pod that an extender has refused,
by priority, so thousands of them starve all that they outrank. It never tries a gated pod:
https://github.com/kubernetes/kubernetes/issues/122019
"""

import math
from collections import Counter
from itertools import islice

from gpuctl.core.model.budget import WorkBudget
from gpuctl.scheduling.actions.preempt import may_preempt, preempt
from gpuctl.scheduling.choose import choose
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import as_seen_by
from gpuctl.scheduling.reservations import Level, Rank
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import NoPlan, Workload


def is_hopeless(state: ClusterState, pod: PodState) -> bool:
    """Whether a pod that is being created is shown to fit nowhere, even if it preempted."""
    assert pod.request is not None
    request, verdict, budget = pod.request, state.rules.judge(pod.uid), WorkBudget()
    workload = Workload((request,), rank=Rank(Level.ORDINARY, -request.priority))
    with as_seen_by(state, workload):
        if choose(state, request, None, verdict.excluded, budget=budget) or budget.ran_out:
            return False
    return not may_preempt(state, pod) or preempt(state, workload) == NoPlan()


class Backlog:
    """The GPU pods that have no node. With a `size` of 0, none is to be gated.

    A pod is gated only behind `size` ungated ones of its own namespace, of its priority or higher.
    So kube-scheduler, and an autoscaler, always see each tenant's most urgent pods.
    """

    def __init__(self, state: ClusterState, size: int) -> None:
        self._state, self._size = state, size or math.inf
        self._places: dict[str, tuple[int, bool]] = {}  # by UID: its priority, and if it is gated
        self._ungated: dict[str, Counter[int]] = {}  # by namespace and priority
        self._gated: dict[tuple[str, int], dict[str, None]] = {}  # the same, oldest first
        for pod in state.unrecorded.values():
            self._follow(pod)
        state.pod_listeners.append(self._follow)

    @property
    def has_gated(self) -> bool:
        return bool(self._gated)

    def is_long(self, namespace: str) -> bool:
        """Whether a pod of some priority would be gated there, if it fitted nowhere."""
        return not self._room(namespace, -math.inf)

    def should_gate(self, pod: PodState) -> bool:
        """For a pod that is being created. A search that is cut short gates nothing."""
        if not self._state.synced or pod.request is None or not may_be_gated(pod):
            return False
        return not self._room(pod.namespace, pod.request.priority) and is_hopeless(self._state, pod)

    def due(self) -> list[str]:
        """The gated pods whose turn has come, whether or not they fit."""
        found: dict[str, list[str]] = {}
        for (namespace, priority), line in sorted(self._gated.items(), reverse=True):
            own = found.setdefault(namespace, [])
            own += islice(
                line, int(min(max(self._room(namespace, priority) - len(own), 0), len(line)))
            )
        return [uid for own in found.values() for uid in own]

    def _room(self, namespace: str, priority: float) -> float:
        ungated = self._ungated.get(namespace, Counter()).items()
        return max(self._size - sum(count for each, count in ungated if each >= priority), 0)

    def _follow(self, pod: PodState) -> None:
        place = None
        if pod.manifest is not None and pod.bound is None and not pod.terminating:
            spec = pod.manifest.spec
            if pod.gated or (pod.uses_gpu and not (spec.scheduling_gates or pod.direct)):
                place = spec.priority or 0, pod.gated
        if (before := self._places.get(pod.uid)) == place:
            return
        if before is not None:
            self._leave(pod, *before)
        if place is not None:
            self._enter(pod, *place)

    def _enter(self, pod: PodState, priority: int, gated: bool) -> None:
        self._places[pod.uid] = priority, gated
        if gated:
            self._gated.setdefault((pod.namespace, priority), {})[pod.uid] = None
        else:
            self._ungated.setdefault(pod.namespace, Counter())[priority] += 1

    def _leave(self, pod: PodState, priority: int, gated: bool) -> None:
        del self._places[pod.uid]
        if gated:
            del self._gated[line := (pod.namespace, priority)][pod.uid]
            if not self._gated[line]:
                del self._gated[line]
        else:
            self._ungated[pod.namespace] -= Counter({priority: 1})
            if not self._ungated[pod.namespace]:
                del self._ungated[pod.namespace]


def may_be_gated(pod: PodState) -> bool:
    """A group must be seen whole, and another's gate has an owner who expects the pod to go on."""
    if pod.request is None or not pod.uses_gpu or pod.group is not None or pod.direct:
        return False
    return pod.request.constraints is None or not pod.request.constraints.gates
