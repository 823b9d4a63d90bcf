"""A trace in time: pods arrive, wait if they must, run for as long as they did, and leave."""

import heapq
from collections import deque

import numpy as np

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import Shape
from gpuctl.errors import InputError
from gpuctl.inputs.model import Entry, Snapshot
from gpuctl.inputs.queue import Queue
from gpuctl.objects.meta import Json
from gpuctl.simulator.placing import Progress

_POINTS = 100


def replay(snapshot: Snapshot, policy_name: str, progress: Progress = iter) -> Json:
    """A pod that fits starts at once, even if an earlier one still waits, as in Kubernetes."""
    arrivals = snapshot.waiting()
    untimed = next((entry for entry in arrivals if entry.created_s is None), None)
    if untimed or not arrivals:
        who = f"{untimed.name} has none" if untimed else "the input has no such pod"
        raise InputError(
            f"--replay needs a trace CSV with creation_time and deletion_time, and {who}; "
            "add those columns, or leave the flag out"
        )
    queue = Queue(snapshot, policy_name)
    run = _Run(queue)
    for entry in progress(sorted(arrivals, key=lambda each: each.created_s or 0)):
        run.arrive(entry)
    run.advance(float("inf"))
    queue.close()
    gpus = sum(len(node.cards) for node in snapshot.ledger.nodes())
    return _figures([e.waited_s for e in arrivals if e.waited_s is not None], run.steps, gpus)


class _Run:
    def __init__(self, queue: Queue) -> None:
        self.steps: list[tuple[int, float, int]] = []
        """At each change: the time, the GPUs in use and the pods that wait."""
        self._queue = queue
        self._lines: dict[Shape, deque[Entry]] = {}
        self._endings: list[tuple[int, int, Entry]] = []
        self._used = self._waiting = self._started = 0

    def arrive(self, entry: Entry) -> None:
        assert entry.request is not None
        now_s = entry.created_s or 0
        self.advance(now_s)
        if self._queue.offer(entry):
            self._start(entry, now_s)
        else:
            self._lines.setdefault(entry.request.shape, deque()).append(entry)
            self._waiting += 1
        self.steps.append((now_s, self._used / FULL_COMPUTE, self._waiting))

    def advance(self, until_s: float) -> None:
        ledger = self._queue.snapshot.ledger
        while self._endings and self._endings[0][0] <= until_s:
            now_s, _, entry = heapq.heappop(self._endings)
            entry.last_booking = ledger.release(entry.uid)
            self._used -= _compute(entry.last_booking)
            self._retry(now_s, entry.node or "")
            self.steps.append((now_s, self._used / FULL_COMPUTE, self._waiting))

    def _retry(self, now_s: int, freed_node: str) -> None:
        """Oldest first. Pods of one shape fail together, so only each line's head is tried."""
        books = self._queue.snapshot.ledger.books(freed_node)
        heads = [
            (line[0].created_s, n, shape) for n, (shape, line) in enumerate(self._lines.items())
        ]
        heapq.heapify(heads)
        while heads and books.node:
            _, number, shape = heapq.heappop(heads)
            line = self._lines[shape]
            hopeless = books.cpu_milli + shape.host.cpu_milli > books.node.cpu_milli or any(
                sum(
                    books.use(card.uuid).compute_room(card) >= ask.compute
                    for card in books.node.cards
                )
                < ask.count
                for ask in shape.asks
            )
            if hopeless or not self._queue.offer(line[0], first_time=False):
                continue
            self._start(line.popleft(), now_s)
            self._waiting -= 1
            if line:
                heapq.heappush(heads, (line[0].created_s, number, shape))
            else:
                del self._lines[shape]

    def _start(self, entry: Entry, now_s: int) -> None:
        entry.waited_s = now_s - (entry.created_s or 0)
        self._used += _compute(self._queue.snapshot.ledger.booking(entry.uid))
        self._started += 1
        if entry.lifetime_s is not None:
            heapq.heappush(self._endings, (now_s + entry.lifetime_s, self._started, entry))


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
