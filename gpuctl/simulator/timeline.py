"""The clock of a replay: pods arrive, wait if they must, run for as long as they did, and leave."""

import heapq
import itertools
from collections.abc import Callable, Iterable

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.inputs.dry_run import DryRun
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.simulator.backlog import Backlog


class Timeline:
    """A pod that fits starts at once, even if an earlier one still waits, as in Kubernetes."""

    def __init__(self, dry_run: DryRun) -> None:
        self.dry_run, self.state = dry_run, dry_run.state
        self.outcomes = dry_run.snapshot.outcomes
        self.now_s = 0
        self.steps: list[tuple[int, float, int]] = []
        """At each change: the time, the GPUs in use and the pods that wait."""
        self.evictions = self.gave_up = 0
        self.useful_s = self.lost_s = 0.0
        """Card-seconds of the pods that ran to their end, and of those that were evicted."""
        self.running: dict[str, int] = {}
        """By UID, since when."""
        self.listeners: list[Callable[[], object]] = []
        """Called after each change."""
        self._backlog = Backlog()
        self._events: list[tuple[int, int, Callable[[], object]]] = []
        self._numbers, self._used = itertools.count(), 0
        self._runs: dict[str, int] = {}  # by UID, a number that tells one run from the next
        self.state.now_s, self.state.epoch_s = lambda: self.now_s, 0.0

    def at(self, time_s: int, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time_s, next(self._numbers), action))

    def arrive(self, pod: PodState) -> None:
        self.advance(created_s := self.outcomes[pod.uid].created_s or 0)
        self.now_s = created_s
        self.enter(pod)
        self._note()

    def advance(self, until_s: float) -> None:
        while self._events and self._events[0][0] <= until_s:
            self.now_s, _, action = heapq.heappop(self._events)
            action()
            self._note()

    def close(self) -> None:
        """Run until nothing more happens. The pods that never end then count as placed."""
        self.advance(float("inf"))
        for pod in map(self.state.pods.__getitem__, self.running):
            if booking := pod.bound:
                self.state.set_binding(pod.uid, None)
                self.state.assume(Assumed(Stage.RESERVED, booking))

    def waiting(self) -> Iterable[PodState]:
        """Oldest first."""
        return self._backlog

    def enter(self, pod: PodState) -> None:
        """Start a pod, or let it wait."""
        if not self._try(pod):
            self._backlog.add(pod)

    def gained(self, node: str) -> None:
        """There is more room on this node."""
        if self._backlog:
            self._backlog.retry(self.state.ledger.books(node), self._try)

    def started(self, pod: PodState) -> None:
        """Run a pod that has just been booked."""
        outcome, number = self.outcomes[pod.uid], next(self._numbers)
        if outcome.waited_s is None:
            outcome.waited_s = self.now_s - (outcome.created_s or 0)
        self._used += _compute(pod.booking)
        self.running[pod.uid], self._runs[pod.uid] = self.now_s, number
        if outcome.lifetime_s is not None:
            self.at(self.now_s + outcome.lifetime_s, lambda: self._end(pod, number))

    def stop(self, pod: PodState, *, done: bool) -> Booking | None:
        """Take a running pod off its cards. Returns what it held."""
        booking, since_s = pod.booking, self.running.pop(pod.uid, self.now_s)
        work_s = _compute(booking) / FULL_COMPUTE * (self.now_s - since_s)
        self.useful_s, self.lost_s = (
            self.useful_s + work_s * done,
            self.lost_s + work_s * (not done),
        )
        self._used -= _compute(booking) * (self._runs.pop(pod.uid, None) is not None)
        self.state.set_binding(pod.uid, None)
        return booking

    def ended(self, pod: PodState) -> None:
        """It has run for as long as it did in the trace."""
        booking = self.outcomes[pod.uid].last_booking = self.stop(pod, done=True)
        if booking is not None:
            self.gained(booking.node)

    def _end(self, pod: PodState, number: int) -> None:
        if self._runs.get(pod.uid) == number:
            self.ended(pod)

    def _try(self, pod: PodState) -> bool:
        if placed := self.dry_run.offer(pod):
            self.started(pod)
        return placed

    def _count_waiting(self) -> int:
        return len(self._backlog)

    def _note(self) -> None:
        self.steps.append((self.now_s, self._used / FULL_COMPUTE, self._count_waiting()))
        for listener in self.listeners:
            listener()


def _compute(booking: Booking | None) -> int:
    return sum(grant.compute for grant in booking.grants) if booking else 0
