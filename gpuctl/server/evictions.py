"""Evicting the victims that the cycle has chosen, with the live state checked again before each."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial

from gpuctl.core.model.booking import Booking
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, tolerate
from gpuctl.kube.events import pod_reference
from gpuctl.kube.eviction import disrupt, evict, track_again
from gpuctl.objects import names
from gpuctl.objects.pods import Pod
from gpuctl.objects.rooms import Room, encode_room
from gpuctl.scheduling.decisions import Announce, Cause, Evict, Note, Victim
from gpuctl.scheduling.groups import EVICTING
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Line
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import spares_guarantees
from gpuctl.server.executor import Executor

log = logging.getLogger(__name__)

SPARED_S, _BRIEFLY_SPARED_S = 60.0, 15.0
_UNTRACKED_S = 10.0


async def mark(executor: Executor, member: Booking, word: str) -> None:
    """Note on a bound member what a successor must know of its group."""
    await _annotate(executor, member, names.GROUP_STATE, f"{word}:{member.uid}")


class Evictions:
    """`count` is called for each pod that is evicted."""

    def __init__(
        self, executor: Executor, state: ClusterState, count: Callable[[Cause], object]
    ) -> None:
        self._executor, self._state, self._count = executor, state, count
        self._decided: dict[int, Evict] = {}
        self._evictions = executor.queue("evict", self._carry_out, workers=4, always=True)
        self._notices = executor.queue("announce", self._announce, workers=4)
        self._rooms = executor.queue("note-room", self._note)
        self._untracked = executor.queue("track-again", self._track_again)
        state.pod_listeners.append(self._follow)

    def start(self, decision: Evict) -> None:
        self._decided[id(decision)] = decision
        self._evictions.add(id(decision))

    def note(self, decision: Note) -> None:
        self._rooms.add(decision.room)

    def announce(self, decision: Announce) -> None:
        for booking in decision.pods:
            self._notices.add(booking.uid)

    async def evict(self, victim: Victim, cause: Cause, message: str) -> bool:
        """Whether it is leaving. Its event has the message."""
        booking = victim.booking
        if (pod := self._state.pods.get(booking.uid)) is not None:
            self._state.condemn(pod)
        if not await self._evict(victim):
            if pod is not None:
                self._state.reprieve(pod)
            return False
        self._count(cause)
        log.info("evicted pod=%s reason=%s", booking.key, cause.reason)
        about = pod_reference(booking.namespace, booking.name, booking.uid)
        await self._executor.events.emit(about, cause.reason, message, warning=False)
        return True

    async def _carry_out(self, key: int) -> None:
        """Evict while the plan holds. A group's minimum, once begun, is finished."""
        if (decision := self._decided.pop(key, None)) is None:
            return
        state, left = self._state, list(decision.victims)
        try:
            # Nobody is evicted in vain because a later victim turns out not to be evictable.
            for victim in [each for unit in left for each in unit][1:]:
                if not victim.force and not await self._evict(victim, dry_run=True):
                    return
            await self._note(decision.room)
            while left and await self._is_wanted(decision) and self._are_borrowed(decision, left):
                if len(unit := left[0]) > 1:
                    await mark(self._executor, unit[-1].booking, EVICTING)
                for victim in unit:
                    if not await self.evict(victim, decision.cause, _why(decision, victim)):
                        return  # `GroupRepair` sees to what is left of a group
                    left[0] = tuple(each for each in left[0] if each is not victim)
                del left[0]
        finally:
            for victim in (each for unit in left for each in unit):
                if pod := state.pods.get(victim.booking.uid):
                    state.reprieve(pod)
            if left:
                state.cancel(decision.reservation)

    async def _note(self, room: Room) -> None:
        """Only a successor needs it, so nothing is held up if it fails."""
        if (pod := self._state.pods.get(room.uid)) and pod.pending and pod.booking:
            try:
                await _annotate(self._executor, pod.booking, names.ROOM, encode_room(room))
            except ApiError as error:
                log.warning("cannot note the room of pod=%s error=%s", pod.key, error)

    async def _is_wanted(self, decision: Evict) -> bool:
        """Whether its pods still wait for this room. The API server vouches for the first."""
        if (first := next(iter(decision.reservation.bookings.values()), None)) is None:
            return False
        live = await self._executor.find(paths.pods(first.namespace, first.name), Pod)
        if (
            live is None
            or live.uid != first.uid
            or live.metadata.deletion_timestamp
            or live.terminal
        ):
            self._state.remove_pod(first.uid) if live is None else self._unwatch(first.uid)
            return False
        self._executor.require_leader()
        return not live.spec.node_name and bool(decision.reservation.bookings)

    def _unwatch(self, uid: str) -> None:
        """Our copy is out of date, so nobody is evicted for it until the watch has caught up."""
        if pod := self._state.pods.get(uid):
            pod.watched = False
            self._state.refresh(pod)

    def _are_borrowed(self, decision: Evict, left: Sequence[Sequence[Victim]]) -> bool:
        """A queue's other pods may have ended since the plan was made."""
        state, running = self._state, Counter[Line](self._state.queues.running)
        if decision.cause is Cause.BROKEN:
            return True
        if decision.cause is Cause.IDLE:  # it may have woken since
            uids = (each.booking.uid for unit in left for each in unit)
            return all(u in state.idle for u in uids if u in state.pods and state.pods[u].uses_gpu)
        sets = []
        for unit in left:
            pods = (state.pods.get(each.booking.uid) for each in unit)
            sets.append([pod.held for pod in pods if pod and pod.held and not pod.terminating])
            for booking in sets[-1]:
                state.condemn(state.pods[booking.uid])
                running.update(state.queues.guaranteed_costs(booking))
        namespace = next(iter(decision.reservation.bookings.values())).namespace
        return spares_guarantees(state, sets, running, namespace, straddles=decision.straddles)

    async def _evict(self, victim: Victim, *, dry_run: bool = False) -> bool:
        """Whether it is leaving, or would. One that is not is passed over by the next plans."""
        state, booking, spared_s = self._state, victim.booking, SPARED_S
        namespace, name, uid = booking.namespace, booking.name, booking.uid
        try:
            if dry_run:
                call = partial(evict, dry_run=True)
            else:
                call = partial(disrupt, grace_s=victim.grace_s, force=victim.force)
            if await call(self._executor, namespace=namespace, name=name, uid=uid):
                return True
        except ApiError as error:
            log.warning("cannot evict pod=%s error=%s", booking.key, error)
            if error.transient and not dry_run and await self._may_be_leaving(booking):
                return True
            spared_s = _BRIEFLY_SPARED_S if error.transient else SPARED_S
        state.disruptions.spare(uid)
        state.timers.at(state.wall_s() + spared_s, partial(state.disruptions.stop_sparing, uid))
        return False

    async def _may_be_leaving(self, victim: Booking) -> bool:
        """After an eviction with no clear answer. In doubt, a new plan must not evict another."""
        try:
            live = await self._executor.find(paths.pods(victim.namespace, victim.name), Pod)
        except ApiError:
            return True
        return live is None or live.uid != victim.uid or bool(live.metadata.deletion_timestamp)

    async def _announce(self, uid: str) -> None:
        """The annotation tells its owner, `explain`, and this replica's successor."""
        pod = self._state.pods.get(uid)
        if pod is None or pod.held is None or pod.reclaim_by_s is None:
            return
        by = datetime.fromtimestamp(pod.reclaim_by_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        message = (
            "It runs on borrowed cards, which another queue needs. Its disruption budget and its "
            f"grace period hold until {by} at the latest."
        )
        about = pod_reference(pod.namespace, pod.name, uid)
        await self._executor.events.emit(about, "ReclaimScheduled", message)
        if pod.held is not None:
            await _annotate(self._executor, pod.held, names.RECLAIM_BY, by)

    def _follow(self, pod: PodState) -> None:
        if pod.untracked and not pod.terminating and pod.uid in self._state.pods:
            self._untracked.add(pod.uid, _UNTRACKED_S)
        elif pod.untracked:
            self._untracked.forget(pod.uid)

    async def _track_again(self, uid: str) -> float | None:
        """Its eviction was cut short, here or in a command, and its Job must count it again."""
        pod = self._state.pods.get(uid)
        if pod is None or not pod.untracked or pod.terminating:
            return None
        if pod.leaving:
            return _UNTRACKED_S
        await track_again(self._executor, namespace=pod.namespace, name=pod.name, uid=uid)
        return None


def _why(decision: Evict, victim: Victim) -> str:
    """It names no other tenant."""
    if decision.cause is Cause.RECLAIMED:
        return "Evicted from borrowed cards, which another queue is guaranteed."
    if decision.cause is Cause.FAIR_SHARE:
        return "Evicted from cards that its queue had borrowed beyond its fair share."
    if decision.cause is Cause.IDLE:
        return "It was idle for longer than its queue allows, and another pod waited for its cards."
    if decision.cause is Cause.GUEST:
        return "It is a guest, and the workload for which its cards were kept can start now."
    if decision.cause is Cause.BROKEN:
        return "Its group has been below its minimum for ten minutes, and others can use its cards."
    return f"Evicted to free GPU room on {victim.booking.node} for a pod of higher priority."


async def _annotate(executor: Executor, pod: Booking, key: str, value: str) -> None:
    metadata = {"uid": pod.uid, "annotations": {key: value}}
    with tolerate(404, 409):
        await executor.patch(paths.pods(pod.namespace, pod.name), {"metadata": metadata})
