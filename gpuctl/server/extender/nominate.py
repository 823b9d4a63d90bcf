"""Sparing kube-scheduler its pass over all nodes during a burst.

It tries a pod's `nominatedNodeName` first, alone, and makes the full pass only if that fails. So
the pods next in its queue get their holds early, in its order, and are told the node.

Upstream reserves that field for the scheduler, and counts a nominated pod as present on its node
before any extender is asked:
https://github.com/kubernetes/enhancements/tree/master/keps/sig-scheduling/5278-nominated-node-name-for-expectation
So where nominations keep another pod from a node, they are taken back.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.objects.meta import Json
from gpuctl.objects.requests import has_soft_preferences
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload
from gpuctl.server.executor import Executor
from gpuctl.server.extender.holds import Holds
from gpuctl.server.extender.requeue import ITSELF_S, Requeue

FEWEST_NODES = 400  # about where the pass costs as much as the write that spares it
AHEAD_PODS = 192
HEAD_PODS = 16  # kube-scheduler would reach these before their nominations
_GATHER_S = 0.1
_WRITES_AT_ONCE = 16


class EarlyNomination:
    """Mirrors kube-scheduler's queue, and plans the pods in it for as long as that order holds."""

    def __init__(
        self,
        executor: Executor,
        state: ClusterState,
        holds: Holds,
        requeue: Requeue,
        count: Callable[[], object],
    ) -> None:
        self._executor, self._state, self._holds, self._requeue = executor, state, holds, requeue
        self._count = count
        # Pods that kube-scheduler has yet to try, by its name and their priority, oldest first.
        self._lines: dict[tuple[str, int], OrderedDict[str, None]] = {}
        self._line_of: dict[str, tuple[str, int] | None] = {}  # None once a pod has left its line
        self._told: dict[str, str] = {}  # the node that a pod was told, until it is filtered
        self._rounds = executor.queue("plan-ahead", self._plan, last_retry_s=1)
        self._writes = executor.queue("nominate", self._nominate, workers=_WRITES_AT_ONCE)
        self._blocked = executor.queue("unblock", self._unblock)

    def follow(self, pod: PodState) -> None:
        """A listener of the state. Without it, no pod is ever planned."""
        uid, manifest = pod.uid, pod.manifest
        if manifest is None or pod.bound:
            self._leave_line(uid)
            self._line_of.pop(uid, None)
            self._told.pop(uid, None)
        elif manifest.status.conditions or pod.terminating:
            if self._leave_line(uid):  # kube-scheduler turned it down without asking the extender
                if _is_planned(pod):
                    self._state.forget(uid)
                if self._told:
                    self._blocked.add(uid)
        elif pod.watched and uid not in self._line_of:
            line = self._line_of[uid] = manifest.spec.scheduler_name, manifest.spec.priority or 0
            self._lines.setdefault(line, OrderedDict())[uid] = None

    def reached(self, pod: PodState) -> str | None:
        """kube-scheduler has come to this pod. Returns the node that it was told, if any."""
        if line := self._line_of.get(pod.uid):
            if pod.uid in islice(self._queue(line[0]), HEAD_PODS):
                self._rounds.add(line[0], _GATHER_S)
            else:
                self._rounds.forget(line[0])
            self._leave_line(pod.uid)
        elif self._line_of:
            self._line_of[pod.uid] = None  # or the watch, which is behind, would line it up
        return self._told.pop(pod.uid, None)

    def _planned(self) -> list[str]:
        planned = (each for each in self._state.reservations if each.reason is Reason.PLANNED)
        return [uid for each in planned for uid in each.bookings]

    def _leave_line(self, uid: str) -> bool:
        if (line := self._line_of.get(uid)) is not None:
            self._line_of[uid] = None
            del self._lines[line][uid]
            if not self._lines[line]:
                del self._lines[line]
        return line is not None

    def _queue(self, scheduler: str) -> Iterator[str]:
        for line in sorted(self._lines, reverse=True):
            if line[0] == scheduler:
                yield from self._lines[line]

    async def _plan(self, scheduler: str) -> None:
        state = self._state
        if len(state.ledger.table().rows) < FEWEST_NODES:
            return
        ahead = list(islice(self._queue(scheduler), AHEAD_PODS))
        if len(ahead) <= HEAD_PODS or not all(each.is_ready for each in state.reservations):
            return
        for uid in ahead:
            if self._line_of.get(uid) and state.pods[uid].booking is None:
                if not self._hold(state.pods[uid]):
                    break  # or the pods behind it could take its room
                await asyncio.sleep(0)
        for uid in islice(self._queue(scheduler), HEAD_PODS, AHEAD_PODS):
            if _is_planned(state.pods[uid]) and uid not in self._told:
                self._writes.add(uid)

    def _hold(self, pod: PodState) -> bool:
        """Hold the pod's cards, if nothing that only kube-scheduler knows decides its node."""
        state, manifest, request = self._state, pod.manifest, pod.request
        if manifest is None or request is None or not pod.uses_gpu or pod.obstacle:
            return False
        if pod.group or state.queues or pod.uid in self._told:
            return False
        if manifest.status.nominated_node_name:
            return False
        if state.rules.signature(pod.uid) is not None or pod.has_other_claims:
            return False
        if has_soft_preferences(manifest) or state.discourages(request):
            return False
        state.observe(pod)
        if plan := admit(state, Workload((request,))):
            self._holds.plan(plan.bookings[0])
        return plan is not None

    async def _nominate(self, uid: str) -> None:
        pod = self._state.pods.get(uid)
        if pod is None or pod.manifest is None or pod.booking is None or uid in self._told:
            return
        if _is_planned(pod):
            node = self._told[uid] = pod.booking.node
            metadata = {"resourceVersion": pod.manifest.metadata.resource_version}
            if await self._write(pod, metadata, node):
                self._count()

    async def _unblock(self, uid: str) -> None:
        """If the pod would fit but for the nominations on some node, take those back."""
        state, pod = self._state, self._state.pods.get(uid)
        if pod is None or pod.request is None or not pod.waiting:
            return
        with state.ledger.trial():
            for each in self._planned():
                state.ledger.release(each)
            plan = admit(state, Workload((pod.request,)))
        node = plan.bookings[0].node if plan else None
        in_the_way = [state.pods[each] for each, told in self._told.items() if told == node]
        for other in in_the_way:
            self._leave_line(other.uid)
            if _is_planned(other):
                state.forget(other.uid)
            await self._write(other, {"uid": other.uid}, None)
            self._told.pop(other.uid, None)
        if in_the_way:
            self._requeue.wake(uid, ITSELF_S)

    async def _write(self, pod: PodState, metadata: Json, node: str | None) -> bool:
        patch = {"metadata": metadata, "status": {"nominatedNodeName": node}}
        with tolerate(404, 409):
            await self._executor.patch(f"{paths.pods(pod.namespace, pod.name)}/status", patch)
            return True
        return False


def _is_planned(pod: PodState) -> bool:
    return pod.reservation is not None and pod.reservation.reason is Reason.PLANNED
