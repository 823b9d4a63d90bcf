"""Which waiting pods kube-scheduler is shown, and which stay behind gpuctl's scheduling gate.

After any event, such as a bind, kube-scheduler tries again every pod that an extender has refused,
by priority, so thousands of them starve all that they outrank. It never tries a gated pod:
https://github.com/kubernetes/kubernetes/issues/122019
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.scheduling.choose import choose
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.preempt import may_preempt, preempt
from gpuctl.scheduling.state import ClusterState


def prospect(state: ClusterState, pod: PodState) -> Plan | NoPlan:
    """How the pod could start now, with any evictions that kube-scheduler itself might make."""
    assert pod.request is not None
    request, verdict, budget = pod.request, state.rules.judge(pod.uid), WorkBudget()
    with state.as_seen_by(request):
        found = choose(state, request, None, verdict.excluded, budget=budget)
    if found is not None:
        return Plan((Booking.of(request, found),))
    if budget.ran_out or not may_preempt(state, pod):
        return NoPlan(budget.ran_out)
    return preempt(state, Workload((request,)), within_budgets=False)


class Backlog:
    """The GPU pods that have no node. With a `size` of 0, none is to be gated.

    A pod is gated only behind `size` ungated ones of its own priority or higher, so the most urgent
    pods are always kube-scheduler's to try, and an autoscaler's to see.
    """

    def __init__(self, state: ClusterState, size: int) -> None:
        self._state, self._size = state, size or math.inf
        self._places: dict[str, tuple[int, bool]] = {}  # by UID: its priority, and if it is gated
        self._ungated = Counter[int]()
        self._gated: dict[int, dict[str, None]] = {}  # by priority, oldest first
        for pod in state.unrecorded.values():
            self._follow(pod)
        state.pod_listeners.append(self._follow)

    def gated(self) -> Iterator[str]:
        """The UIDs of the gated pods, the most urgent first."""
        for priority in sorted(self._gated, reverse=True):
            yield from self._gated[priority]

    @property
    def has_gated(self) -> bool:
        return bool(self._gated)

    @property
    def is_long(self) -> bool:
        """Whether a pod of some priority would be gated, if it fitted nowhere."""
        return self._ungated.total() >= self._size

    def should_gate(self, pod: PodState) -> bool:
        """For a pod that is being created. A search that is cut short gates nothing."""
        if not self._state.synced or pod.request is None or not may_be_gated(pod):
            return False
        return not self._room(pod.request.priority) and prospect(self._state, pod) == NoPlan()

    def due(self) -> list[str]:
        """The gated pods whose turn has come, whether or not they fit."""
        found: list[str] = []
        for priority in sorted(self._gated, reverse=True):
            line = self._gated[priority]
            found += islice(line, int(min(max(self._room(priority) - len(found), 0), len(line))))
        return found

    def _room(self, priority: int) -> float:
        ahead = sum(count for each, count in self._ungated.items() if each >= priority)
        return max(self._size - ahead, 0)

    def _follow(self, pod: PodState) -> None:
        place = None
        if pod.manifest is not None and pod.bound is None and not pod.terminating:
            spec = pod.manifest.spec
            if pod.gated or (pod.uses_gpu and not spec.scheduling_gates):
                place = spec.priority or 0, pod.gated
        if (before := self._places.get(pod.uid)) == place:
            return
        if before is not None:
            self._leave(pod.uid, *before)
        if place is not None:
            self._enter(pod.uid, *place)

    def _enter(self, uid: str, priority: int, gated: bool) -> None:
        self._places[uid] = priority, gated
        if gated:
            self._gated.setdefault(priority, {})[uid] = None
        else:
            self._ungated[priority] += 1

    def _leave(self, uid: str, priority: int, gated: bool) -> None:
        del self._places[uid]
        if gated:
            del self._gated[priority][uid]
            if not self._gated[priority]:
                del self._gated[priority]
        else:
            self._ungated -= Counter({priority: 1})


def may_be_gated(pod: PodState) -> bool:
    """A group must be seen whole, and another's gate has an owner who expects the pod to go on."""
    if pod.request is None or not pod.uses_gpu or pod.group is not None:
        return False
    return pod.request.constraints is None or not pod.request.constraints.gates
