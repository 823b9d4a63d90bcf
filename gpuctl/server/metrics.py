"""What `serve` tells Prometheus. `docs/metrics.rst` lists the names."""

import asyncio
from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuctl.core.ledger.card_fit import in_service
from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.model.refusal import Code
from gpuctl.kube.watch import Watch
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.quantity import MIB
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.decisions import Cause
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.card_seconds import CardSeconds
from gpuctl.server.queue_metrics import QueueMetrics

_NODES_PER_TURN = 100
_ASSUMED = "reserved"  # the stage of a pod whose Binding has been sent
_CARD_LABELS = ("node", "gpu", "uuid", "model")
_CARD_GAUGES = {
    "gpuctl_card_memory_bytes": "Usable memory of a card.",
    "gpuctl_card_booked_memory_bytes": "Memory promised on a card.",
    "gpuctl_card_booked_compute_ratio": "Compute promised on a card, from 0 to 1.",
    "gpuctl_card_pods": "Pods that hold part of a card.",
    "gpuctl_card_in_service": "1 if a card is healthy, enabled and on an open node.",
}


class Metrics(Collector):
    """Counters that the parts add to, and gauges that are read off the state at each scrape."""

    def __init__(self, state: ClusterState, not_leader: Probe) -> None:
        self.registry = registry = CollectorRegistry()
        self.call_seconds = Histogram(
            "gpuctl_extender_call_seconds",
            "Time to answer kube-scheduler.",
            ["verb"],
            buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10),
            registry=registry,
        )
        self.filters = Counter(
            "gpuctl_filters", "Filter calls, by outcome.", ["outcome"], registry=registry
        )
        self.binds = Counter("gpuctl_binds", "Bind calls.", ["result"], registry=registry)
        self.evictions = Counter(
            "gpuctl_preemption_evictions", "Pods that serve evicted.", registry=registry
        )
        self.wakes = Counter("gpuctl_wakes", "Refused pods touched for retry.", registry=registry)
        for result in ("bound", "refused"):
            self.binds.labels(result)
        self.watches: Sequence[Watch[Any]] = ()
        self.queues: Sequence[WorkQueue[Any]] = ()
        self._state, self._not_leader = state, not_leader
        self.reasons: dict[str, str] = {}
        """By UID, the outcome of a waiting pod's latest refusal."""
        state.pod_listeners.append(lambda pod: pod.manifest or self.reasons.pop(pod.uid, None))
        self._card_seconds = CardSeconds(state, not_leader)
        self.promises = QueueMetrics(state, not_leader, registry)
        self._loops: list[Metric] = []
        self._cards: list[tuple[tuple[str, ...], tuple[float, ...]]] = []
        self._totals: dict[tuple[str, str], int] = {}
        self._assumed: Tally[str] = Tally()
        ProcessCollector(registry=registry)
        registry.register(self)

    def evicted(self, cause: Cause) -> None:
        self.evictions.inc()
        self.promises.evicted(cause)

    async def snapshot(self) -> None:
        """Copy the figures a few nodes at a time, so that a scrape never delays a filter call."""
        state, overbooked = self._state, 0
        cards: list[tuple[tuple[str, ...], tuple[float, ...]]] = []
        for number, node in enumerate(list(state.ledger.nodes())):
            if number % _NODES_PER_TURN == 0:
                await asyncio.sleep(0)
            books = state.ledger.books(node.name)
            # A nomination overlaps its victims by design.
            if not any(pod.reservation for pod in state.on(node.name)):
                overbooked += len({each.uuid for each in overbookings(books)})
            for card in node.cards:
                use = books.use(card.uuid)
                serving = in_service(node, card)
                sizes = (card.memory_mib * MIB, use.memory_mib * MIB)
                values = (*sizes, use.compute / 100, len(use.charges), serving)
                cards.append(((node.name, str(card.index), card.uuid, card.model), values))
        unrecorded = state.unrecorded.values()
        unbound = (pod for pod in unrecorded if pod.watched and not pod.bound)
        waiting = [pod for pod in unbound if pod.manifest and pod.manifest.names_gpuctl]
        unsettled = sum(pod.bound.unsettled for pod in unrecorded if pod.bound)
        self._loops = [*self._loop_families(), *self._tenant_families(waiting)]
        self._loops += self.promises.families()
        self._cards = cards
        self._assumed = Tally({_ASSUMED: sum(pod.assumed is not None for pod in unrecorded)})
        for each in state.reservations:
            self._assumed[each.reason.value] += len(each.bookings)
        self._totals = {
            ("gpuctl_active", "1 on the replica that binds."): int(self._not_leader() is None),
            ("gpuctl_waiting_pods", "GPU pods with no node."): len(waiting),
            ("gpuctl_unsettled_pods", "Running GPU pods with no record."): unsettled,
            ("gpuctl_overbooked_cards", "Cards promised more than they have."): overbooked,
        }

    def _loop_families(self) -> Iterator[Metric]:
        silence = GaugeMetricFamily(
            "gpuctl_watch_silent_seconds", "Time since a watch was heard.", labels=["resource"]
        )
        unreadable = GaugeMetricFamily(
            "gpuctl_unreadable_objects", "Objects that are skipped.", labels=["resource"]
        )
        for watch in self.watches:
            resource = [watch.path.rpartition("/")[2]]
            silence.add_metric(resource, watch.silent_s())
            unreadable.add_metric(resource, len(watch.unreadable))
        failures = CounterMetricFamily(
            "gpuctl_work_failures_total", "Work that failed and is retried.", labels=["queue"]
        )
        for queue in self.queues:
            failures.add_metric([queue.name], queue.failures)
        yield from (silence, unreadable, failures)

    def _tenant_families(self, waiting: Sequence[PodState]) -> Iterator[Metric]:
        used = CounterMetricFamily(
            "gpuctl_card_seconds_total",
            "Cards booked, over time. A share counts by the larger of its two fractions.",
            labels=["namespace", "queue", "model"],
        )
        for labels, seconds in self._card_seconds.totals().items():
            used.add_metric(labels, seconds)
        pending = GaugeMetricFamily(
            "gpuctl_pending_pods", "GPU pods with no node, and why.", labels=["namespace", "reason"]
        )
        active = waiting if self._not_leader() is None else ()
        for key, count in Tally((pod.namespace, self._reason(pod)) for pod in active).items():
            pending.add_metric(key, count)
        yield from (used, pending)

    def _reason(self, pod: PodState) -> str:
        if pod.problem is not None:
            return pod.problem.code
        why = pod.reservation.reason if pod.reservation else None
        if pod.assumed or why not in (None, Reason.KEPT):
            return "nominated" if why is Reason.NOMINATED else "binding"
        if reason := self.reasons.get(pod.uid):
            return reason
        if self._state.groups.gathering(pod.uid):
            return Code.GROUP.label
        if pod.manifest and pod.manifest.spec.scheduling_gates:
            return Code.GATED.label
        return "kube-scheduler" if pod.manifest and pod.manifest.status.conditions else "untried"

    def collect(self) -> Iterator[Metric]:
        yield from self._loops
        for (name, text), value in self._totals.items():
            yield GaugeMetricFamily(name, text, value)
        claims = GaugeMetricFamily("gpuctl_claims", "Cards kept for unbound pods.", None, ["stage"])
        for stage in (*(each.value for each in Reason), _ASSUMED):
            claims.add_metric([stage], self._assumed[stage])
        yield claims
        for position, (name, text) in enumerate(_CARD_GAUGES.items()):
            family = GaugeMetricFamily(name, text, labels=_CARD_LABELS)
            for labels, values in self._cards:
                family.add_metric(labels, values[position])
            yield family
