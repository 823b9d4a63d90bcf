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
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.meta import Json
from gpuctl.objects.requests import has_soft_preferences
from gpuctl.objects.resource_claims import other_claims
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.plan import Workload
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.holds import Holds
from gpuctl.server.reconcilers.requeue import Requeue

FEWEST_NODES = 400  # about where the pass costs as much as the write that spares it
AHEAD_PODS = 192
HEAD_PODS = 16  # kube-scheduler would reach these before their nominations
_GATHER_S = 0.1
_WRITES_AT_ONCE = 16


class EarlyNomination:
    """Mirrors kube-scheduler's queue, and plans the pods in it for as long as that order holds."""

    def __init__(
        self,
        client: Client,
        state: ClusterState,
        holds: Holds,
        requeue: Requeue,
        why_not: Probe,
        count: Callable[[], object],
    ) -> None:
        self._client, self._state, self._holds, self._requeue = client, state, holds, requeue
        self._why_not, self._count = why_not, count
        # Pods that kube-scheduler has yet to try, by its name and their priority, oldest first.
        self._lines: dict[tuple[str, int], OrderedDict[str, None]] = {}
        self._line_of: dict[str, tuple[str, int] | None] = {}  # None once a pod has left its line
        self._told: dict[str, str] = {}  # the node that a pod was told, until it is filtered
        self._rounds = WorkQueue[str]("plan-ahead", self._plan, last_retry_s=1)
        self._writes = WorkQueue[str]("nominate", self._nominate, workers=_WRITES_AT_ONCE)
        self._blocked = WorkQueue[str]("unblock", self._unblock)
        self.queues = (self._rounds, self._writes, self._blocked)

    def follow(self, pod: PodState) -> None:
        """A listener of the state. Without it, no pod is ever planned."""
        uid, manifest = pod.uid, pod.manifest
        if manifest is None or pod.bound:
            self._leave_line(uid)
            self._line_of.pop(uid, None)
            self._told.pop(uid, None)
        elif manifest.status.conditions or pod.terminating:
            if self._leave_line(uid):  # kube-scheduler turned it down without asking the extender
                if pod.stage is Stage.PLANNED:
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

    def give_way(self) -> bool:
        """Drop the holds of all planned pods. Returns whether there were any."""
        planned = self._planned()
        for uid in planned:
            self._state.forget(uid)
        return bool(planned)

    def _planned(self) -> list[str]:
        return [uid for uid, each in self._state.assumed.items() if each.stage is Stage.PLANNED]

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
        if self._why_not() or len(state.ledger.table().rows) < FEWEST_NODES:
            return
        ahead = list(islice(self._queue(scheduler), AHEAD_PODS))
        if len(ahead) <= HEAD_PODS:
            return
        for uid in ahead:
            if self._line_of.get(uid) and uid not in state.assumed:
                if not self._hold(state.pods[uid]):
                    break  # or the pods behind it could take its room
                await asyncio.sleep(0)
        for uid in islice(self._queue(scheduler), HEAD_PODS, AHEAD_PODS):
            if state.pods[uid].stage is Stage.PLANNED and uid not in self._told:
                self._writes.add(uid)

    def _hold(self, pod: PodState) -> bool:
        """Hold the pod's cards, if nothing that only kube-scheduler knows decides its node."""
        state, manifest, request = self._state, pod.manifest, pod.request
        if manifest is None or request is None or not pod.uses_gpu or state.nominations:
            return False
        if pod.group or state.queues or pod.uid in self._told:
            return False
        if manifest.status.nominated_node_name:
            return False
        if state.rules.signature(pod.uid) is not None or other_claims(manifest):
            return False
        if has_soft_preferences(manifest) or state.discourages(request):
            return False
        state.observe(pod)
        if plan := admit(state, Workload((request,))):
            self._holds.hold(manifest, plan.bookings[0], Stage.PLANNED)
        return plan is not None

    async def _nominate(self, uid: str) -> None:
        pod = self._state.pods.get(uid)
        if pod is None or pod.manifest is None or pod.assumed is None or uid in self._told:
            return
        if pod.stage is Stage.PLANNED:
            node = self._told[uid] = pod.assumed.booking.node
            metadata = {"resourceVersion": pod.manifest.metadata.resource_version}
            if await self._write(pod, metadata, node):
                self._count()

    async def _unblock(self, uid: str) -> None:
        """If the pod would fit but for the nominations on some node, take those back."""
        state, pod = self._state, self._state.pods.get(uid)
        if pod is None or pod.request is None or not pod.waiting or self._why_not():
            return
        with state.ledger.trial():
            for each in self._planned():
                state.ledger.release(each)
            plan = admit(state, Workload((pod.request,)))
        node = plan.bookings[0].node if plan else None
        in_the_way = [state.pods[each] for each, told in self._told.items() if told == node]
        for other in in_the_way:
            self._leave_line(other.uid)
            if other.stage is Stage.PLANNED:
                state.forget(other.uid)
            await self._write(other, {"uid": other.uid}, None)
            self._told.pop(other.uid, None)
        if in_the_way:
            self._requeue.wake(uid)

    async def _write(self, pod: PodState, metadata: Json, node: str | None) -> bool:
        patch = {"metadata": metadata, "status": {"nominatedNodeName": node}}
        with tolerate(404, 409):
            await self._client.patch(f"{paths.pods(pod.namespace, pod.name)}/status", patch)
            return True
        return False
