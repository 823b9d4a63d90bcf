"""Starting a group whole: hold cards for enough members, then let their binds through together.

An extender has no Permit hook, but kube-scheduler binds asynchronously, so the bind verb can wait.
A member that has reached it has passed all of kube-scheduler's own checks, volumes included. Only
when enough have is the first Binding written.
"""

import asyncio
import contextlib
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.errors import RunError
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.scheduling.admit import admit, judge_offered
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.plan import Workload
from gpuctl.scheduling.pods import PodState, Problem, Stage
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.shortfall import why_group_waits
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.holds import VOLUME_BINDING_S, Holds, claim_names
from gpuctl.server.reconcilers.requeue import Requeue

ATTEMPT_S = 30.0
"""How long the holds last after the latest member has come forward."""
BARRIER_S = 20.0  # within the shipped extender timeout
_FIRST_REST_S, _LAST_REST_S = 10.0, 300.0
_REPLAN_S, _REWORD_S = 0.25, 2.0


@dataclass
class Waiting:
    """What is remembered of a group for as long as it has members."""

    asked_s: float = -math.inf
    """When kube-scheduler last called about a member."""
    refused: set[str] = field(default_factory=set)
    offered: dict[str, tuple[float, Candidates]] = field(default_factory=dict)
    """For a member whose planned node kube-scheduler refused: when, and the nodes it passed."""
    failed: tuple[float, Hashable] = (-math.inf, None)
    """When planning last failed, and in what circumstances."""
    reason: tuple[float, Hashable, Problem] | None = None
    seen: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)
    """In this attempt, the members that have come to filter, and those that have come to bind."""
    deadline_s: float = 0.0
    verdict: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when this attempt is let through or given up."""
    is_open: bool = False
    rest_s: float = 0.0
    rest_until_s: float = 0.0


class Gatherer:
    """The filter and bind verbs, for the members of groups."""

    def __init__(self, state: ClusterState, holds: Holds, requeue: Requeue) -> None:
        self._state, self._holds, self._requeue = state, holds, requeue
        self._waiting: dict[Group, Waiting] = {}
        self._groups: dict[str, Group] = {}  # by member, which `state` forgets before we are told
        self._cut_short: set[Group] = set()
        self.queue = WorkQueue[Group]("gather", self._tend)
        state.pod_listeners.append(self._follow)

    def group_of(self, pod: PodState) -> Group | None:
        """The pod's group, if its cards are chosen here."""
        groups = self._state.groups
        return groups.of(pod.uid) if pod.stage is Stage.GATHERED else groups.gathering(pod.uid)

    def of(self, group: Group) -> Waiting:
        return self._waiting.get(group) or self._waiting.setdefault(group, Waiting())

    def workload(self, group: Group) -> Workload | None:
        """Its waiting members, with what kube-scheduler has lately said of their nodes."""
        workload, waiting, now_s = group.workload(), self.of(group), self._state.now_s()
        if workload is None or now_s < waiting.rest_until_s:
            return None
        waiting.offered = {u: o for u, o in waiting.offered.items() if now_s - o[0] < ATTEMPT_S}
        return replace(workload, offered={u: nodes for u, (_, nodes) in waiting.offered.items()})

    def finish_first(self) -> None:
        """Hold the cards that partly bound groups lack, before anybody else is given them."""
        for group in list(self._cut_short):
            self.gather(group)

    def gather(self, group: Group) -> bool:
        """Hold cards for enough of its waiting members, or for none. Returns whether it did."""
        state, waiting = self._state, self.of(group)
        if waiting.failed[1] == self._circumstances(group):
            return False
        plan = None
        if workload := self.workload(group):
            for request in workload.requests:
                state.observe(state.pods[request.uid])
            with state.as_seen_by(*workload.requests):
                plan = admit(state, workload)
        if plan is None:
            if 0 < len(group.held) < group.needed and not group.placed:
                self._give_up(group)
                return self.gather(group)
            waiting.failed = state.now_s(), self._circumstances(group)
            return False
        if not group.held:
            waiting.seen, waiting.passed, waiting.is_open = set(), set(), False
            waiting.verdict = asyncio.Event()
        for booking in plan.bookings:
            self._hold(state.pods[booking.uid], booking, waiting)
        for uid in [uid for uid, pod in group.waiting.items() if pod.assumed]:
            state.forget(uid)
        self._progress(group, waiting)
        return True

    def filter(self, pod: PodState, group: Group, nodes: Candidates) -> str | Problem:
        """The member's node, or why it must wait."""
        state, waiting = self._state, self.of(group)
        waiting.asked_s = now_s = state.now_s()
        waiting.refused.discard(pod.uid)
        if pod.stage is not Stage.GATHERED and now_s - waiting.failed[0] >= _REPLAN_S:
            self.gather(group)
        if pod.assumed and pod.stage is Stage.GATHERED and pod.assumed.booking.node not in nodes:
            waiting.offered[pod.uid] = now_s, nodes
            state.forget(pod.uid)
            self.gather(group)
        if pod.assumed is None or pod.stage is not Stage.GATHERED:
            waiting.refused.add(pod.uid)
            return self._reason(group, waiting)
        if pod.uid not in waiting.seen:
            waiting.seen.add(pod.uid)
            self._progress(group, waiting, pod)
        return pod.assumed.booking.node

    async def permit(self, pod: PodState, node: str) -> None:
        """Return once the pod may be bound there, or raise `RunError`. It keeps its hold."""
        if (group := self.group_of(pod)) is None:
            return
        waiting = self.of(group)
        if self._is_held(pod, node):
            if pod.uid not in waiting.passed:
                waiting.passed.add(pod.uid)
                self._progress(group, waiting, pod)
            self._open(group, waiting)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(waiting.verdict.wait(), BARRIER_S)
        if not (waiting.is_open and self._is_held(pod, node)):
            raise RunError(
                f"{pod.key} waits for its group {group.name}, which is not ready to bind"
            )

    def bind_failed(self, uid: str) -> None:
        """Its hold is gone, and its group may be partly bound: take cards again at once."""
        if group := self._state.groups.gathering(uid):
            self.gather(group)

    def _is_held(self, pod: PodState, node: str) -> bool:
        return bool(
            pod.assumed and pod.stage is Stage.GATHERED and pod.assumed.booking.node == node
        )

    def _open(self, group: Group, waiting: Waiting) -> None:
        """Let the binds through, if enough have come and all of their holds are still good."""
        if waiting.is_open or len(waiting.passed) < group.needed:
            return
        if stale := [uid for uid, pod in group.held.items() if not self._is_sound(pod)]:
            for uid in stale:
                self._state.forget(uid)
            self.gather(group)
        elif not group.terms.problem:
            waiting.is_open, waiting.rest_s = True, 0.0
            waiting.verdict.set()

    def _is_sound(self, pod: PodState) -> bool:
        state, request, booking = self._state, pod.request, pod.booking
        if request is None or booking is None or state.queues.passed(booking, Bound.LIMIT):
            return False
        if self._holds.valid(pod):
            return True
        with state.as_seen_by(request):
            return isinstance(judge_offered(state, request, [booking.node])[0], Placement)

    def _hold(self, pod: PodState, booking: Booking, waiting: Waiting) -> None:
        assert pod.manifest is not None
        self._holds.hold(pod.manifest, booking, Stage.GATHERED)
        if pod.uid in waiting.refused or pod.manifest.status.conditions:
            self._requeue.wake(pod.uid)

    def _progress(self, group: Group, waiting: Waiting, pod: PodState | None = None) -> None:
        slow = pod is not None and pod.manifest is not None and any(claim_names(pod.manifest))
        deadline_s = self._state.now_s() + ATTEMPT_S + VOLUME_BINDING_S * slow
        waiting.deadline_s = max(waiting.deadline_s, deadline_s)
        self.queue.add(group, ATTEMPT_S)

    def _give_up(self, group: Group) -> None:
        waiting = self.of(group)
        waiting.is_open, waiting.deadline_s = False, 0.0
        waiting.verdict.set()
        for uid in list(group.held):
            self._state.forget(uid)

    def _circumstances(self, group: Group) -> Hashable:
        """All that could make a failed plan succeed."""
        state, waiting, now_s = self._state, self.of(group), self._state.now_s()
        offered = tuple(at_s for at_s, _ in waiting.offered.values() if now_s - at_s < ATTEMPT_S)
        members = len(group.waiting), len(group.held), group.needed, group.terms
        world = state.ledger.last_gain, state.rules.version, state.hopeless
        return world, members, offered, now_s < waiting.rest_until_s

    def _reason(self, group: Group, waiting: Waiting) -> Problem:
        """Kept for a while: it is dear to work out, and each new wording costs a write."""
        state, now_s = self._state, self._state.now_s()
        members = group.needed <= len(group.waiting) + len(group.held), group.terms
        if (
            not waiting.reason
            or now_s - waiting.reason[0] > _REWORD_S
            or waiting.reason[1] != members
        ):
            with state.as_seen_by(*(pod.request for pod in group.waiting.values() if pod.request)):
                problem = why_group_waits(state, group)
            words = f"waits for its group {group.name}"
            if any(pod.nominated for pod in group.waiting.values()):
                problem = replace(problem, reason=f"{words}: room is being made for it")
            elif now_s < waiting.rest_until_s or waiting.offered:
                why = "kube-scheduler did not pass all members for their planned nodes"
                problem = replace(problem, reason=f"{words}: {why}; see the events of each")
            waiting.reason = now_s, members, problem
        return waiting.reason[2]

    def _follow(self, pod: PodState) -> None:
        old, group = self._groups.pop(pod.uid, None), self._state.groups.of(pod.uid)
        if group is not None:
            self._groups[pod.uid] = group
        for each in filter(None, {old, group}):
            if each.placed and each.waiting and not each.started and each.lacking:
                self._cut_short.add(each)
            else:
                self._cut_short.discard(each)
            if (waiting := self._waiting.get(each)) and pod.uid not in each.held:
                waiting.passed.discard(pod.uid)
                if each.held and pod.uid not in each.placed:
                    self.queue.add(each)
            if waiting and not each.members:
                del self._waiting[each]
                waiting.verdict.set()
        if pod.stage is Stage.GATHERED and (group is None or pod.uid not in group.held):
            self._state.forget(pod.uid)

    async def _tend(self, group: Group) -> float | None:
        """Replace a member that has dropped out, and end an attempt that has stalled."""
        state, waiting = self._state, self._waiting.get(group)
        if waiting is None or not group.held:
            return None
        if len(group.held) < group.needed or group.terms.problem:
            self.gather(group)
        self._open(group, waiting)
        if (left_s := waiting.deadline_s - state.now_s()) > 0:
            return left_s if group.held else None
        # Without a rest, a group that kube-scheduler never passes would keep its cards for good.
        waiting.rest_s = min(max(2 * waiting.rest_s, _FIRST_REST_S), _LAST_REST_S)
        waiting.rest_until_s = state.now_s() + waiting.rest_s
        self._give_up(group)
        return None
