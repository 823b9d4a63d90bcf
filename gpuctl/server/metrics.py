"""What `serve` tells Prometheus. `docs/metrics.rst` lists the names."""

import asyncio
from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.objects.quantity import MIB
from gpuctl.server.view import ClusterView, Stage

_NODES_PER_BREATH = 100
_CARD_LABELS = ("node", "gpu", "uuid", "model")
_CARD_GAUGES = {
    "gpuctl_card_memory_bytes": "Usable memory of a card.",
    "gpuctl_card_booked_memory_bytes": "Memory promised on a card.",
    "gpuctl_card_booked_compute_ratio": "Compute promised on a card, from 0 to 1.",
    "gpuctl_card_pods": "Pods that hold part of a card.",
    "gpuctl_card_in_service": "1 if a card is healthy, enabled and on a Ready node.",
}


class Metrics(Collector):
    def __init__(self, view: ClusterView, is_active: Callable[[], bool]) -> None:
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
        self.planned = Counter(
            "gpuctl_planned_pods", "Queued pods told their node early.", registry=registry
        )
        self.wakes = Counter("gpuctl_wakes", "Refused pods touched for retry.", registry=registry)
        for result in ("bound", "refused"):
            self.binds.labels(result)
        Gauge("gpuctl_active", "1 on the replica that binds.", registry=registry).set_function(
            is_active
        )
        self._view = view
        self._cards: list[tuple[tuple[str, ...], tuple[float, ...]]] = []
        self._totals: dict[tuple[str, str], int] = {}
        self._claims: Tally[Stage] = Tally()
        ProcessCollector(registry=registry)
        registry.register(self)

    async def snapshot(self) -> None:
        """Copy the figures a few nodes at a time, so that a scrape never delays a filter call."""
        view, overbooked = self._view, 0
        cards: list[tuple[tuple[str, ...], tuple[float, ...]]] = []
        for number, node in enumerate(list(view.ledger.nodes())):
            if number % _NODES_PER_BREATH == 0:
                await asyncio.sleep(0)
            books = view.ledger.books(node.name)
            # A nomination overlaps its victims by design.
            if view.nominations.keys().isdisjoint(books.bookings):
                overbooked += len({each.uuid for each in overbookings(books)})
            for card in node.cards:
                use = books.use(card.uuid)
                serving = card.healthy and not card.disabled and node.ready and node.cards_ready
                sizes = (card.memory_mib * MIB, use.memory_mib * MIB)
                values = (*sizes, use.compute / 100, len(use.charges), serving)
                cards.append(((node.name, str(card.index), card.uuid, card.model), values))
        waiting = sum(not entry.pod.spec.node_name for entry in view.unplaced.values())
        self._cards = cards
        self._claims = Tally(claim.stage for claim in view.claims.values())
        self._totals = {
            ("gpuctl_waiting_pods", "GPU pods with no node."): waiting,
            ("gpuctl_unsettled_pods", "Running GPU pods with no record."): len(view.unsettled),
            ("gpuctl_overbooked_cards", "Cards promised more than they have."): overbooked,
        }

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for (name, text), value in self._totals.items():
            yield GaugeMetricFamily(name, text, value)
        claims = GaugeMetricFamily("gpuctl_claims", "Cards kept for unbound pods.", None, ["stage"])
        for stage in Stage:
            claims.add_metric([stage.value], self._claims[stage])
        yield claims
        for position, (name, text) in enumerate(_CARD_GAUGES.items()):
            family = GaugeMetricFamily(name, text, labels=_CARD_LABELS)
            for labels, values in self._cards:
                family.add_metric(labels, values[position])
            yield family
