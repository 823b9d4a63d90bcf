"""Having a queue's idle pods give way to any workload that waits, where the queue says so."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial

import numpy as np

from gpuctl.core.allocator.least_loss import GONE, STAYS
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.objects.rooms import Room, digest
from gpuctl.scheduling.actions.claim import Claim, hurried
from gpuctl.scheduling.decisions import Cause, WarnIdle
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.reservations import SOON_S, Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import Figures
from gpuctl.scheduling.victims import Clearing, within_budgets
from gpuctl.scheduling.workloads import Workload

NOTICE_S = 60.0
"""From the warning until a pod may go."""
_REPLACED_S = 420.0  # after the reservation's deadline, for its owner to make the next pod


class IdlePods:
    """Warns those that have been idle for their queue's time, and knows when each may go.

    A dump does not show the warning, so unless `is_live` it is taken to have been on time.
    """

    def __init__(self, state: ClusterState, pending: Pending, is_live: bool) -> None:
        self._state, self._pending, self._is_live = state, pending, is_live
        self._warned: dict[str, tuple[float, float]] = {}  # by UID: idle since, and warned at
        self._due: dict[str, None] = {}
        self._gave_way: dict[str, list[tuple[str, int, float]]] = {}
        """By an owner's digest: for whom, how many pods had been seen, and until when."""
        self._awaited: set[str] = set()  # the UIDs of the pods that others wait `behind`
        self.review()

    def review(self) -> None:
        """The queues have changed."""
        self._due |= dict.fromkeys(self._state.idle)

    def follow(self, pod: PodState) -> None:
        if pod.uid in self._state.idle or pod.uid in self._warned:
            group = self._state.groups.of(pod.uid)
            self._due |= dict.fromkeys((pod.uid, *(group.placed if group else ())))
        if self._gave_way and pod.pending and not pod.behind:
            self._line_up(pod, _digest_of(pod))
        if pod.behind and self._state.is_behind(pod):
            self._awaited.add(pod.behind)
        if pod.uid in self._awaited and pod.uid not in self._state.pods:
            self._awaited.remove(pod.uid)
            self._pending.wake_all()

    def step(self) -> WarnIdle | None:
        state, now_s = self._state, self._state.wall_s()
        while self._due:
            pod = state.pods.get(uid := self._due.popitem()[0])
            queue = state.queues.of(pod.namespace) if pod else None
            since_s = state.tenants.idle_since_s(pod) if pod and pod.runs else math.inf
            if pod is None or queue is None or queue.idle is None or since_s == math.inf:
                self._warned.pop(uid, None)
            elif now_s < (warn_s := since_s + queue.idle.after_s):
                self._warned.pop(uid, None)
                state.timers.at(warn_s, partial(self._due.__setitem__, uid, None))
            elif self._warned.get(uid, (None,))[0] != since_s:
                self._warned[uid] = since_s, now_s if self._is_live else warn_s
                for after_s in (NOTICE_S, NOTICE_S + SOON_S) if queue.idle.reclaims else ():
                    state.timers.at(self._warned[uid][1] + after_s, partial(self._offer, uid))
                return WarnIdle(uid, since_s, queue.idle.reclaims)
        return None

    def claim(self, workload: Workload, nodes: Candidates | None) -> Claim | None:
        """The least harmful evictions of pods that have had their notice."""
        state = self._state
        overdue_s = {uid: s for uid in self._warned if (s := self._overdue_s(uid)) >= 0}
        if not overdue_s or not (plan := _Idle(state, workload, overdue_s).run(nodes)):
            return None
        is_blocked = not within_budgets(state, plan.evictions)
        victims = [hurried(state, each, int(SOON_S), force=is_blocked) for each in plan.evictions]
        return Claim(plan, Cause.IDLE, tuple(victims)) if victims else None

    def gave_way(self, room: Room, replaced: Iterable[str] = ()) -> None:
        """The victims' owners' next pods must not take the room back from the pod that has waited.

        `replaced` has an owner's digest for each such pod that it has made already.
        """
        state, owners = self._state, Counter(room.gave_way)
        for pod in [p for p in state.pods.values() if p.pending] if owners else ():
            is_served = pod.reservation and pod.reservation.reason is not Reason.KEPT
            if _digest_of(pod) in owners and not (is_served or state.is_behind(pod)):
                pod.wait_behind(room.uid)
                state.refresh(pod)
        for owner in (owners - Counter(replaced)).elements():
            entry = room.uid, state.seen, room.until_s + _REPLACED_S
            self._gave_way.setdefault(owner, []).append(entry)
            state.timers.at(entry[2], partial(self._forget, owner, entry))

    def resume(self, room: Room) -> None:
        """`gave_way`, for what a predecessor has decided."""
        state = self._state
        is_known = any(each[0] == room.uid for some in self._gave_way.values() for each in some)
        if state.wall_s() < room.until_s + _REPLACED_S and not is_known:
            newer = (pod for pod in state.pods.values() if pod.created_s >= room.at_s)
            self.gave_way(room, map(_digest_of, newer))

    def passed_on(self, claim: Claim) -> None:
        """If a pod that others wait behind is evicted, they wait behind whoever gets its room."""
        state = self._state
        if awaited := self._awaited.intersection(each.booking.uid for each in claim.victims):
            for pod in [p for p in state.pods.values() if p.pending and p.behind in awaited]:
                pod.wait_behind(claim.plan.bookings[0].uid)
                state.refresh(pod)

    def _line_up(self, pod: PodState, owner: str) -> None:
        for entry in self._gave_way.get(owner, ()):
            if pod.first_seen > entry[1] and entry[0] in self._state.pods:
                pod.wait_behind(entry[0])
                self._forget(owner, entry)
                return

    def _forget(self, owner: str, entry: tuple[str, int, float]) -> None:
        if entry in (entries := self._gave_way.get(owner, [])):
            entries.remove(entry)
            if not entries:
                del self._gave_way[owner]

    def _overdue_s(self, uid: str) -> float:
        """For how long it has been free to go. Negative if it is not."""
        state, (since_s, warned_s) = self._state, self._warned[uid]
        pod = state.pods.get(uid)
        queue = state.queues.of(pod.namespace) if pod else None
        if not (pod and pod.runs and queue and queue.idle and queue.idle.reclaims):
            return -1
        is_same = state.tenants.idle_since_s(pod) == since_s
        return state.wall_s() - warned_s - NOTICE_S if is_same else -1

    def _offer(self, uid: str) -> None:
        if uid in self._warned:
            self._pending.wake_all()


def owners_of(state: ClusterState, claim: Claim) -> tuple[str, ...]:
    """For `Room.gave_way`."""
    return tuple(filter(None, (_digest_of(state.pods[each.uid]) for each in claim.plan.evictions)))


def _digest_of(pod: PodState) -> str:
    return digest(*pod.owner) if pod.owner else ""


class _Idle(Clearing):
    def __init__(
        self, state: ClusterState, workload: Workload, overdue_s: dict[str, float]
    ) -> None:
        super().__init__(state, workload, Bound.LIMIT)
        self._overdue_s = overdue_s

    def is_gone(self, pod: PodState) -> bool:
        return pod.leaves_soon

    def tiers(self, figures: Figures) -> Floats:
        tiers = np.where(figures.leaves_soon, GONE, STAYS)
        entries = self.state.tenants.holdings.entries(self._overdue_s)
        tiers[entries] = figures.tier[entries]
        return tiers

    def permits(self, sets: list[list[Booking]]) -> bool:
        """As for any borrower, a budget delays it by ten minutes at most."""
        state, overdue_s = self.state, self._overdue_s
        pods = [state.pods[each.uid] for unit in sets for each in unit]
        if any(map(state.disruptions.is_spared, pods)):
            return False
        if not all(pod.uid in overdue_s or not pod.uses_gpu for pod in pods):
            return False
        recent = (p.held for p in pods if p.held and overdue_s.get(p.uid, SOON_S) < SOON_S)
        return within_budgets(state, list(recent))
