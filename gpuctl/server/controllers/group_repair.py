"""Leaving no group half started or half evicted, although Bindings and Evictions are not atomic.

A group that reaches its minimum is marked as started, on its members. One that is short and has no
such mark was cut short. The cycle tries to finish it, and after a minute it is undone here.
"""

from gpuctl.kube import paths
from gpuctl.kube.events import pod_reference
from gpuctl.objects import names
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.decisions import Cause, Victim
from gpuctl.scheduling.finished import count_finished
from gpuctl.scheduling.groups import EVICTING, STARTED, Group
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.evictions import Evictions, mark
from gpuctl.server.executor import Executor

UNDO_S = 60.0
_SETTLE_S = 1.0
_LOOKUP_S = 10.0


class GroupRepair:
    """One key for each group, added whenever a member changes."""

    def __init__(self, executor: Executor, state: ClusterState, evictions: Evictions) -> None:
        self._executor, self._state, self._evictions = executor, state, evictions
        self._short: dict[Group, tuple[float, int]] = {}  # since when, with how many placed
        self._looked: dict[Group, tuple[float, frozenset[str]]] = {}  # when, and at which members
        self._groups: dict[str, Group] = {}
        self._told: dict[Group, dict[str, list[str]]] = {}  # by member, of which terms
        self._queue = executor.queue("group-repair", self._reconcile, workers=4)
        state.pod_listeners.append(self._follow)
        state.rule_listeners.append(self._look_at_all)

    def _follow(self, pod: PodState) -> None:
        old, group = self._groups.pop(pod.uid, None), self._state.groups.of(pod.uid)
        if group is not None:
            self._groups[pod.uid] = group
        for each in filter(None, {old: None, group: None}):
            self._queue.add(each, _SETTLE_S)

    def _look_at_all(self) -> None:
        for group in self._state.groups:
            self._queue.add(group, _SETTLE_S)

    async def _reconcile(self, group: Group) -> float | None:
        if not (group.placed or group.waiting or group.marks[EVICTING]):
            self._short.pop(group, None)
            self._looked.pop(group, None)
            self._told.pop(group, None)
            return None
        await self._name_unfollowed(group)
        if not group.lacking:
            self._short.pop(group, None)
            # The rest of a waiting member's segment may have succeeded.
            is_stuck = group.terms.is_nested and group.waiting and group.workload() is None
            again_s = await self._count_finished(group) if is_stuck else None
            return await self._mark_started(group) or again_s
        if group.marks[EVICTING]:
            running = [pod for pod in group.members.values() if pod.runs]
            return await self._evict(running, "Part of its group was evicted.")
        again_s = await self._count_finished(group)
        if group.started or not group.placed or not self._is_ours(group):
            self._short.pop(group, None)
            return again_s
        now_s = self._state.now_s()
        since_s, placed = self._short.get(group, (now_s, 0))
        # A large group is still being bound, or we have not been the one to finish it.
        if len(group.placed) > placed or now_s > since_s + UNDO_S + _LOOKUP_S:
            self._short[group] = since_s, placed = now_s, len(group.placed)
        if (left_s := since_s + UNDO_S - now_s) > 0 or again_s:
            return max(left_s, again_s or 0)
        why = f"Its group was still {group.lacking} short of its minimum after {UNDO_S:g} s."
        return await self._evict(list(group.placed.values()), why)

    async def _name_unfollowed(self, group: Group) -> None:
        """A member that starts has no reason for waiting in which to say so."""
        if not (terms := group.terms.unfollowed):
            return
        message = f"gpuctl does not follow these terms of its group: {', '.join(terms)}."
        pods = [pod for pod in group.members.values() if pod.uses_gpu]
        told, self._told[group] = self._told.get(group, {}), {pod.uid: terms for pod in pods}
        for pod in pods:
            if told.get(pod.uid) != terms:
                about = pod_reference(pod.namespace, pod.name, pod.uid)
                await self._executor.events.emit(about, "GroupTermNotFollowed", message)

    def _is_ours(self, group: Group) -> bool:
        """Another scheduler may have started it, long ago, and some of its members have ended."""
        own = any(each.marker == names.GROUP_LABEL for each in +group.said)
        return own or bool(group.waiting or group.held)

    async def _mark_started(self, group: Group) -> float | None:
        minimum, bound = group.terms.minimum, [pod for pod in group.placed.values() if pod.bound]
        if roster := group.roster:
            if not roster.can_spare([uid for uid, pod in group.placed.items() if not pod.bound]):
                return None
        elif minimum <= 1 or len(bound) + len(group.hosts) < minimum:
            return None
        if group.marks[EVICTING] and any(pod.leaving for pod in group.members.values()):
            return _LOOKUP_S
        for pod in list(group.members.values()):
            wanted = pod.uid in group.placed or pod.group_mark == EVICTING
            if pod.bound and wanted and pod.group_mark != STARTED:
                await mark(self._executor, pod.bound, STARTED)
        return None

    async def _count_finished(self, group: Group) -> float | None:
        """The watch leaves out pods that have succeeded, and they count. Returns when to look."""
        state, now_s = self._state, self._state.now_s()
        too_few = len(group.waiting) + len(group.held) < group.lacking or not group.has_enough
        at_s, members = self._looked.get(group, (now_s - _LOOKUP_S, None))
        if (group.started and group.placed and not group.waiting) or not (too_few or group.placed):
            return None
        if members == (present := frozenset(group.members)):
            return None
        if now_s - at_s < _LOOKUP_S:
            return at_s + _LOOKUP_S - now_s
        before = group.finished
        pods = await self._executor.items(paths.pods(group.key[0]), Pod, paths.SUCCEEDED_PODS)
        self._looked[group] = now_s, present
        count_finished({group.key: group}, pods)
        if group.finished != before:
            state.group_changed(group)
        return None

    async def _evict(self, members: list[PodState], why: str) -> float | None:
        """The member that bears the mark goes last."""
        bound = [pod.bound for pod in sorted(members, key=lambda p: p.group_mark == EVICTING)]
        for booking in filter(None, bound):
            # What is left is of no use, so a borrower's budget has nothing to protect.
            victim = Victim(booking, force=self._state.queues.of(booking.namespace) is not None)
            if not await self._evictions.evict(victim, Cause.BROKEN, why):
                return _LOOKUP_S
        return None
