"""A trace in time: pods arrive, wait if they must, run for as long as they did, and leave."""

import heapq

import numpy as np

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.errors import InputError
from gpuctl.inputs.dry_run import DryRun
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.scheduling.pods import PodState
from gpuctl.simulator.backlog import Backlog
from gpuctl.simulator.placing import Progress

_POINTS = 100


def replay(snapshot: Snapshot, policy_name: str, progress: Progress = iter) -> Json:
    """A pod that fits starts at once, even if an earlier one still waits, as in Kubernetes."""
    arrivals, outcome = snapshot.waiting(), snapshot.outcome
    untimed = next((pod for pod in arrivals if outcome(pod).created_s is None), None)
    if untimed or not arrivals:
        who = f"{untimed.name} has none" if untimed else "the input has no such pod"
        raise InputError(
            f"--replay needs a trace CSV with creation_time and deletion_time, and {who}; "
            "add those columns, or leave the flag out"
        )
    dry_run = DryRun(snapshot, policy_name)
    run = _Run(dry_run)
    for pod in progress(sorted(arrivals, key=lambda each: outcome(each).created_s or 0)):
        run.arrive(pod)
    run.advance(float("inf"))
    dry_run.close()
    gpus = sum(len(node.cards) for node in snapshot.ledger.nodes())
    waits_s = [waited_s for pod in arrivals if (waited_s := outcome(pod).waited_s) is not None]
    return _figures(waits_s, run.steps, gpus)


class _Run:
    def __init__(self, dry_run: DryRun) -> None:
        self.steps: list[tuple[int, float, int]] = []
        """At each change: the time, the GPUs in use and the pods that wait."""
        self._dry_run, self._outcomes = dry_run, dry_run.snapshot.outcomes
        self._backlog = Backlog()
        self._endings: list[tuple[int, int, PodState]] = []
        self._used = self._started = self._now_s = 0

    def arrive(self, pod: PodState) -> None:
        self.advance(self._created_s(pod))
        self._now_s = self._created_s(pod)
        if not self._start(pod):
            self._backlog.add(pod)
        self._note()

    def advance(self, until_s: float) -> None:
        state = self._dry_run.state
        while self._endings and self._endings[0][0] <= until_s:
            self._now_s, _, pod = heapq.heappop(self._endings)
            booking = self._outcomes[pod.uid].last_booking = pod.booking
            state.forget(pod.uid)
            self._used -= _compute(booking)
            if booking is not None and self._backlog:
                self._backlog.retry(state.ledger.books(booking.node), self._start)
            self._note()

    def _created_s(self, pod: PodState) -> int:
        return self._outcomes[pod.uid].created_s or 0

    def _note(self) -> None:
        self.steps.append((self._now_s, self._used / FULL_COMPUTE, len(self._backlog)))

    def _start(self, pod: PodState) -> bool:
        if not self._dry_run.offer(pod):
            return False
        outcome = self._outcomes[pod.uid]
        outcome.waited_s = self._now_s - self._created_s(pod)
        self._used += _compute(pod.booking)
        self._started += 1
        if outcome.lifetime_s is not None:
            heapq.heappush(self._endings, (self._now_s + outcome.lifetime_s, self._started, pod))
        return True


def _compute(booking: Booking | None) -> int:
    return sum(grant.compute for grant in booking.grants) if booking else 0


def _figures(waits_s: list[int], steps: list[tuple[int, float, int]], gpus: int) -> Json:
    times_s, used, waiting = np.array(steps).T
    span_s = times_s[-1] - times_s[0]
    mean_used = (used[:-1] * np.diff(times_s)).sum() / span_s if span_s else used[-1]
    moments_s = np.unique(np.linspace(times_s[0], times_s[-1], _POINTS).round())
    latest = np.searchsorted(times_s, moments_s, side="right") - 1
    waits = np.array(waits_s or [0])
    return {
        "started": len(waits_s),
        "neverStarted": int(waiting[-1]),
        "waited": int((waits > 0).sum()),
        "waitSeconds": {
            "mean": round(float(waits.mean()), 1),
            "p50": int(np.quantile(waits, 0.5, method="inverted_cdf")),
            "p95": int(np.quantile(waits, 0.95, method="inverted_cdf")),
            "max": int(waits.max()),
        },
        "spanSeconds": int(span_s),
        "meanGpusUsed": round(float(mean_used), 2),
        "peakGpusUsed": float(used.max()),
        "gpus": gpus,
        "timeline": [
            {"seconds": int(moment), "gpusUsed": float(used[i]), "waiting": int(waiting[i])}
            for moment, i in zip(moments_s, latest, strict=True)
        ],
    }
