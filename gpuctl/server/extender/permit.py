"""Starting a group whole: its members' binds are let through together.

An extender has no Permit hook, but kube-scheduler binds asynchronously, so the bind verb can wait.
A member that has reached it has passed all of kube-scheduler's own checks, volumes included. Only
when enough have is the first Binding written.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.booking import Placement
from gpuctl.errors import RunError
from gpuctl.scheduling.admit import judge_offered
from gpuctl.scheduling.decisions import Start
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pods import Offered, PodState, Problem
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import as_seen_by, workload_of
from gpuctl.scheduling.reservations import Level, Rank, Reason, Reservation
from gpuctl.scheduling.shortfall import why_group_waits
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload
from gpuctl.server.driver import Driver
from gpuctl.server.executor import Executor
from gpuctl.server.extender.holds import VOLUME_BINDING_S, Holds, claim_names, held_rank
from gpuctl.server.extender.requeue import Requeue

ATTEMPT_S = 30.0
"""How long the cards are held after the latest member has come forward."""
BARRIER_S = 20.0  # within the shipped extender timeout
_REWORD_S = 2.0
_REPLAN_S, _FEW_MEMBERS = 0.25, 64  # a large group is not packed again for each member's call


@dataclass
class _Attempt:
    """It lasts for as long as its reservation does."""

    reservation: Reservation
    seen: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)
    """The members that have come to filter, and those that have come to bind."""
    verdicts: dict[str, asyncio.Event] = field(default_factory=lambda: defaultdict(asyncio.Event))
    """By member, set when it is let through or the attempt is given up."""
    cleared: set[str] = field(default_factory=set)
    is_open: bool = False
    """Whether the minimum has been let through. A further segment still waits to be whole."""


@dataclass
class _Wait:
    planned_s: float = -math.inf
    reason: tuple[float, Hashable, Problem] | None = None


class Permit:
    """The filter and bind verbs, for the members of groups."""

    def __init__(
        self,
        executor: Executor,
        state: ClusterState,
        driver: Driver,
        holds: Holds,
        requeue: Requeue,
    ) -> None:
        self._state, self._driver, self._holds, self._requeue = state, driver, holds, requeue
        self._attempts: dict[Group, _Attempt] = {}
        self._waits: dict[Group, _Wait] = {}
        self._groups: dict[str, Group] = {}  # by member, which `state` forgets before we are told
        self.cleared_listeners: list[Callable[[str], object]] = []
        """Called with the UID of each member that is let through."""
        self._queue = executor.queue("permit", self._tend, always=True)
        state.pod_listeners.append(self._follow)

    def group_of(self, pod: PodState) -> Group | None:
        """The pod's group, if it must wait for the others."""
        groups = self._state.groups
        return groups.of(pod.uid) if _is_gathered(pod) else groups.gathering(pod.uid)

    def gather(self, group: Group, start: Start) -> None:
        """Hold the cards that the cycle has found, beside any that its other members have."""
        state, deadline_s = self._state, self._state.wall_s() + ATTEMPT_S
        if (attempt := self._attempts.get(group)) is None:
            reservation = Reservation(Reason.GATHERED, held_rank(start.rank), deadline_s)
            reservation.evicted_at = start.evicted_at
            attempt = _Attempt(reservation)
        attempt.reservation.deadline_s = max(attempt.reservation.deadline_s, deadline_s)
        state.reserve(attempt.reservation, start.plan.bookings)
        self._attempts[group] = attempt
        for booking in start.plan.bookings:
            if state.pods[booking.uid].tried:
                self._requeue.wake(booking.uid)

    def filter(self, pod: PodState, group: Group, nodes: Candidates) -> str | Problem:
        """The member's node, or why it must wait."""
        state, now_s = self._state, self._state.wall_s()
        wait = self._waits.setdefault(group, _Wait())
        if not _is_gathered(pod):
            pod.refusal = Offered(now_s, ())
            self._driver.refused(pod)
            if len(group.waiting) <= _FEW_MEMBERS or now_s - wait.planned_s >= _REPLAN_S:
                wait.planned_s = now_s
                self._driver.reach(group)
        if _is_gathered(pod) and pod.booking and pod.booking.node not in nodes:
            pod.passed, pod.tried = Offered(now_s, nodes), True
            state.forget(pod.uid)
            self._driver.reach(group)
        if not (_is_gathered(pod) and pod.booking):
            return self._reason(group, wait)
        self._requeue.reached(pod.uid)
        pod.refusal = None
        self._come_forward(pod, self._attempts[group].seen)
        return pod.booking.node

    async def wait(self, pod: PodState, node: str) -> None:
        """Return once the pod may be bound there, or raise `RunError`. It keeps its cards."""
        if (group := self.group_of(pod)) is None:
            return
        attempt = self._attempts.get(group)
        if attempt and _is_held(pod, node) and pod.uid not in attempt.cleared:
            self._come_forward(pod, attempt.passed)
            self._open(group, attempt)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(attempt.verdicts[pod.uid].wait(), BARRIER_S)
        if not (attempt and pod.uid in attempt.cleared and _is_held(pod, node)):
            pod.tried = True
            raise RunError(
                f"{pod.key} waits for its group {group.name}, which is not ready to bind"
            )

    def come_together(self, group: Group, pods: Iterable[PodState]) -> None:
        """For members that `serve` binds itself, of which none need wait in a call."""
        attempt = self._attempts[group]
        for pod in pods:
            self._come_forward(pod, attempt.passed)
        self._open(group, attempt)

    def lets_through(self, pod: PodState) -> bool:
        """Whether `wait` would return at once."""
        if (group := self.group_of(pod)) is None:
            return True
        return group in self._attempts and pod.uid in self._attempts[group].cleared

    def _come_forward(self, pod: PodState, those: set[str]) -> None:
        if pod.uid not in those and pod.reservation and pod.manifest:
            those.add(pod.uid)
            for_s = ATTEMPT_S + (VOLUME_BINDING_S if any(claim_names(pod.manifest)) else 0)
            deadline_s = self._state.wall_s() + for_s
            pod.reservation.deadline_s = max(pod.reservation.deadline_s, deadline_s)

    def _open(self, group: Group, attempt: _Attempt) -> None:
        """Let the binds through, if enough have come and all of their cards are still good."""
        if attempt.is_open and not group.terms.is_nested:
            ready: Collection[str] = attempt.passed
        else:
            ready = () if group.terms.problem else group.startable(attempt.passed)
        if ready and not attempt.is_open:
            stale = [uid for uid, pod in group.held.items() if not self._is_sound(pod)]
            for uid in stale:
                self._state.forget(uid)
            if stale:
                return
            attempt.is_open, attempt.reservation.rank = True, Rank(Level.BINDING)
        for uid in sorted(set(ready) - attempt.cleared):
            attempt.cleared.add(uid)
            attempt.verdicts[uid].set()
            for listener in self.cleared_listeners:
                listener(uid)

    def _is_sound(self, pod: PodState) -> bool:
        state, request, booking = self._state, pod.request, pod.booking
        if request is None or booking is None or state.queues.passed(booking, Bound.LIMIT):
            return False
        if self._holds.valid(pod):
            return True
        if pod.direct:
            return False
        with as_seen_by(state, Workload((request,)), ()):
            return isinstance(judge_offered(state, request, [booking.node])[0], Placement)

    def _reason(self, group: Group, wait: _Wait) -> Problem:
        """Kept for a while: it is dear to work out, and each new wording costs a write."""
        state, now_s = self._state, self._state.wall_s()
        members = group.has_enough, group.terms
        if not wait.reason or now_s - wait.reason[0] > _REWORD_S or wait.reason[1] != members:
            workload, pods = workload_of(state, group), list(group.waiting.values())
            with as_seen_by(state, workload) if workload else contextlib.nullcontext():
                problem = why_group_waits(state, group, names_queues=False)
            words, misses = f"waits for its group {group.name}", self._driver.cycle.misses
            if any(p.reservation and p.reservation.reason is Reason.NOMINATED for p in pods):
                problem = replace(problem, reason=f"{words}: room is being made for it")
            elif workload and (workload.offered or misses.rests_until_s(pods[0]) > now_s):
                why = "kube-scheduler did not pass all members for their planned nodes"
                problem = replace(problem, reason=f"{words}: {why}; see the events of each")
            wait.reason = now_s, members, problem
        return wait.reason[2]

    def _follow(self, pod: PodState) -> None:
        old, group = self._groups.pop(pod.uid, None), self._state.groups.of(pod.uid)
        if group is not None:
            self._groups[pod.uid] = group
        for each in filter(None, {old: None, group: None}):
            if not each.members:
                self._waits.pop(each, None)
            if (attempt := self._attempts.get(each)) is None:
                continue
            if not attempt.reservation.bookings:
                del self._attempts[each]
                for verdict in attempt.verdicts.values():
                    verdict.set()
            elif pod.uid not in each.held:
                attempt.passed.discard(pod.uid)
                if pod.uid in attempt.cleared:
                    attempt.cleared.remove(pod.uid)
                    del attempt.verdicts[pod.uid]
                if pod.uid not in each.placed:
                    self._queue.add(each)
        if _is_gathered(pod) and (group is None or pod.uid not in group.held):
            self._state.forget(pod.uid)

    async def _tend(self, group: Group) -> None:
        """A member has dropped out. The cycle finds cards for another, if there is one."""
        if (attempt := self._attempts.get(group)) is None:
            return
        if (group.terms.problem or not group.has_enough) and not group.placed:
            self._state.cancel(attempt.reservation)
        else:
            self._open(group, attempt)


def _is_gathered(pod: PodState) -> bool:
    return pod.reservation is not None and pod.reservation.reason is Reason.GATHERED


def _is_held(pod: PodState, node: str) -> bool:
    return _is_gathered(pod) and pod.booking is not None and pod.booking.node == node
