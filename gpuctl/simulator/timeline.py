"""The clock of a replay: pods arrive, the cycle decides, and they run for as long as they did."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.errors import RunError
from gpuctl.scheduling.cycle import Cycle, Options
from gpuctl.scheduling.decisions import Evict, Start
from gpuctl.scheduling.pods import Assumed, PodState, Problem
from gpuctl.scheduling.quotas import Line
from gpuctl.scheduling.ranks import unit_of, workload_of
from gpuctl.scheduling.timers import Timers
from gpuctl.simulator.run import MOST_EVICTIONS, DryRun

GRACE_S = 30
"""How long an evicted pod takes to stop: Kubernetes' default."""


class Timeline:
    """The `arrivals` are out of the state until they come, and again once they have gone."""

    def __init__(self, dry_run: DryRun, arrivals: Sequence[PodState], options: Options) -> None:
        self.state, self.outcomes = (state := dry_run.state), dry_run.snapshot.outcomes
        self._dry_run, self._everybody = dry_run, list(state.pods.values())
        self.now_s = self.first_s = min(self.outcomes[pod.uid].created_s or 0 for pod in arrivals)
        self.steps: list[tuple[int, float, int]] = []
        """At each change: the time, the GPUs in use and the pods that wait."""
        self.evictions = self.gave_up = 0
        self.useful_s = self.lost_s = 0.0
        """Card-seconds of the pods that ran to their end, and of those that were evicted."""
        self.held_s = defaultdict[str, float](float)
        """By namespace, all card-seconds, lost ones too."""
        self.entitled: set[str] = set()
        """The UIDs of the pods that a guarantee covered when they arrived, after earlier ones."""
        self.handlers: dict[type, Callable[[Any], object]] = {}
        """For the decisions about nodes and moves."""
        self.rests_until_s: Callable[[PodState], float | None] = lambda _: None
        """For a pod that is evicted while it is idle: when it is needed again."""
        self._events, self._used = Timers(), 0
        self._running: dict[str, tuple[int, object]] = {}  # by UID: since when, and which run
        self._waiting: dict[str, PodState] = {}
        self._evicted = Counter[str]()
        state.now_s, state.epoch_s, state.timers = lambda: self.now_s, 0.0, Timers()
        state.shares.restart()
        for pod in self._everybody:
            pod.endless = dry_run.snapshot.outcome(pod).lifetime_s is None
        for pod in arrivals:
            state.discard(pod.uid)
        self.cycle = Cycle(state, options, lambda pod: pod.uid in self._waiting)

    def at(self, time_s: int, action: Callable[[], object]) -> None:
        self._events.at(time_s, action)

    def arrive(self, pod: PodState) -> None:
        self._advance(created_s := self.outcomes[pod.uid].created_s or 0)
        self.now_s = created_s
        self._evicted.clear()
        self._enter(pod)
        self._settle(has_changed=True)

    def waiting(self) -> Iterable[PodState]:
        """Oldest first."""
        return self._waiting.values()

    def close(self) -> None:
        """Run until nothing more happens. The pods that never end then count as placed."""
        state = self.state
        self._advance(math.inf)
        self.now_s = self.steps[-1][0]
        self.cycle.close()
        for uid in list(self._running):
            self._stop(state.pods[uid])
        self._dry_run.reasons.note(self.waiting())
        for reservation in list(state.reservations):
            state.cancel(reservation)
        for pod in self._everybody:
            if pod.uid not in state.pods:
                pod.group = None
                state.add(pod)
            state.pods[pod.uid] = state.pods.pop(pod.uid)

    def _advance(self, until_s: float) -> None:
        events, cycle = self._events, self.cycle
        while (next_s := min(events.next_s, cycle.next_s)) <= until_s and next_s < math.inf:
            if is_event := events.next_s <= math.ceil(next_s):
                self.now_s = int(events.next_s)
                events.run_next()
            else:
                self.now_s = max(math.ceil(next_s), self.now_s)
            self._settle(has_changed=is_event)

    def _settle(self, *, has_changed: bool) -> None:
        for decision in self.cycle.run():
            has_changed = True
            if isinstance(decision, Start):
                self._start(decision)
            elif isinstance(decision, Evict):
                for victim in (each for unit in decision.victims for each in unit):
                    self._evict(self.state.pods[victim.booking.uid])
            elif handler := self.handlers.get(type(decision)):
                handler(decision)
        if has_changed:
            self.steps.append((self.now_s, self._used / FULL_COMPUTE, len(self._waiting)))

    def _enter(self, pod: PodState) -> None:
        state, outcome = self.state, self.outcomes[pod.uid]
        pod.turn, pod.tried, self._waiting[pod.uid] = None, True, pod
        state.add(pod)
        if outcome.waited_s is None and state.queues.of(pod.namespace):
            self._note_entitlement(pod)
        if outcome.max_wait_s is not None:
            self.at(self.now_s + outcome.max_wait_s, partial(self._give_up, pod, pod.first_seen))

    def _note_entitlement(self, pod: PodState) -> None:
        """What else waits in its queue takes its part of the guarantee first."""
        state, queues, owed = self.state, self.state.queues, Counter[Line]()
        if (own := workload_of(state, unit_of(state, pod))) is None or not own.is_entitled:
            return
        seen: set[Hashable] = {unit_of(state, pod)}
        for other in self.waiting():
            is_counted = other.reservation and not other.reservation.is_tentative
            if queues.of(other.namespace) is queues.of(pod.namespace) and not is_counted:
                unit = unit_of(state, other)
                if unit not in seen and (earlier := workload_of(state, unit)):
                    core = earlier.core
                    owed.update(queues.owed(core.requests, core.least, owed) or {})
                seen.add(unit)
        if queues.owed(own.core.requests, own.core.least, owed):
            self.entitled.update(request.uid for request in own.requests)

    def _start(self, start: Start) -> None:
        self._dry_run.start(start)
        self.cycle.started(start)
        for booking in start.plan.bookings:
            pod, outcome = self._waiting.pop(booking.uid), self.outcomes[booking.uid]
            if outcome.waited_s is None:
                outcome.waited_s = self.now_s - (outcome.created_s or 0)
            self._used += _compute(booking)
            self._running[pod.uid] = self.now_s, (run := object())
            if outcome.lifetime_s is not None:
                self.at(self.now_s + outcome.lifetime_s, partial(self._end, pod, run))

    def move(self, booking: Booking) -> None:
        """A pod that is moved goes on running."""
        self.evictions += 1
        if self.state.pods[booking.uid].bound:
            self.state.set_binding(booking.uid, booking)
        else:
            self.state.assume(Assumed(booking))

    def _stop(self, pod: PodState) -> float:
        """Returns the card-seconds of its run."""
        if (running := self._running.pop(pod.uid, None)) is None:
            return 0
        self._used -= _compute(pod.held)
        card_s = _compute(pod.held) / FULL_COMPUTE * (self.now_s - running[0])
        self.held_s[pod.namespace] += card_s
        return card_s

    def _end(self, pod: PodState, run: object) -> None:
        if self._running.get(pod.uid, (0, None))[1] is run:
            self.useful_s += self._stop(pod)
            self.outcomes[pod.uid].last_booking = pod.held
            self._evicted.clear()
            if group := self.state.groups.of(pod.uid):
                group.finished += 1
            self.state.discard(pod.uid)

    def _evict(self, pod: PodState) -> None:
        """It holds its cards while it stops, and then starts again from nothing."""
        if (back_s := self.rests_until_s(pod)) is None:
            self.lost_s += self._stop(pod)
        else:
            self.useful_s += self._stop(pod)
            self._evicted[pod.uid] = 0
        self.evictions += 1
        self._evicted[pod.uid] += 1
        if self._evicted[pod.uid] > MOST_EVICTIONS:
            raise RunError(
                f"the replay cannot end: by {self.now_s:,} s, {pod.name} was evicted "
                f"{MOST_EVICTIONS} times with no pod coming or ending; please report this input"
            )
        pod.terminating, pod.ends_s = True, self.now_s + GRACE_S
        self.state.refresh(pod)
        self.at(self.now_s + GRACE_S, partial(self._stopped, pod, back_s or 0))

    def _stopped(self, pod: PodState, back_s: float) -> None:
        is_replayed = pod.uid in self.outcomes and self.outcomes[pod.uid].created_s is not None
        if back_s == math.inf:
            self.outcomes[pod.uid].last_booking = pod.held
        self.state.discard(pod.uid)
        pod.terminating, pod.ends_s, pod.condemned_until_s = False, math.inf, 0.0
        pod.entitled_s = pod.reclaim_by_s = None
        if back_s == math.inf:
            return
        if back_s > self.now_s:
            self.at(int(back_s), partial(self._enter, pod))
        elif is_replayed:
            self._enter(pod)
        else:
            self.outcomes[pod.uid].refusal = Problem("evicted", "it was evicted in the replay")

    def _give_up(self, pod: PodState, arrival: int) -> None:
        if pod.uid in self._waiting and pod.first_seen == arrival:
            del self._waiting[pod.uid]
            self.gave_up += 1
            waited_s = self.outcomes[pod.uid].max_wait_s
            pod.problem = Problem("gave-up", f"it left after waiting {waited_s:,} s")
            self.state.discard(pod.uid)
            pod.request = None


def _compute(booking: Booking | None) -> int:
    return sum(grant.compute for grant in booking.grants) if booking else 0
