"""What the agent tells Prometheus. `docs/metrics.rst` lists the names."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuctl.agent.gpu.base import Sample
from gpuctl.core.model.inventory import Card
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.quantity import MIB

_CARD_LABELS = ("node", "gpu", "uuid", "model")
_CARD_GAUGES = {
    "gpuctl_card_healthy": "1 if the agent offers the card.",
    "gpuctl_card_used_memory_bytes": "Memory in use on a card.",
    "gpuctl_card_foreign_memory_bytes": "Memory held by processes that have no booking.",
    "gpuctl_card_utilization_ratio": "Share of the time that a card was busy.",
}
_CONTAINER_LABELS = ("node", "namespace", "pod", "container", "uuid", "enforcement")
_CONTAINER_GAUGES = {
    "gpuctl_container_booked_memory_bytes": "A container's share of a card's memory.",
    "gpuctl_container_used_memory_bytes": "What a container uses of a card's memory.",
    "gpuctl_container_utilization_ratio": "Share of a card's time that a container used.",
    "gpuctl_container_idle": "1 while the container's pod has been idle for a minute or more.",
}

Figures = tuple[Sequence[Card], Mapping[str, Sample], Sequence[GpuPod]]


class Metrics(Collector):
    """Counters that others raise, and gauges that are read from `figures` at each scrape."""

    def __init__(self, node: str, figures: Callable[[], Figures]) -> None:
        self.registry = registry = CollectorRegistry()
        self.handoffs = Counter(
            "gpuctl_handoffs", "Calls from the kubelet.", ["result"], registry=registry
        )
        self.card_events = Counter(
            "gpuctl_card_events", "Xid and ECC events.", ["uuid", "kind", "xid"], registry=registry
        )
        for result in ("served", "refused", "start-refused"):
            self.handoffs.labels(result)
        self._node, self._figures = node, figures
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        cards, samples, pods = self._figures()
        rows: dict[tuple[str, ...], tuple[float | None, ...]] = {}
        for card in cards:
            sample = samples.get(card.uuid) or Sample(None, None)
            rows[self._node, str(card.index), card.uuid, card.model] = (
                card.healthy,
                _times(sample.used_mib, MIB),
                card.foreign_memory_mib * MIB,
                _times(sample.utilization, 0.01),
            )
        yield from _families(_CARD_GAUGES, _CARD_LABELS, rows)
        rows = {}
        for pod in pods:
            for each in pod.containers:
                for device in each.devices:
                    who = (self._node, pod.namespace, pod.name, each.name)
                    rows[*who, device.uuid, device.enforcement] = (
                        sum(d.memory_mib for d in each.devices if d.uuid == device.uuid) * MIB,
                        _times(device.used_memory_mib, MIB),
                        _times(device.utilization, 0.01),
                        bool(pod.idle_since),
                    )
        yield from _families(_CONTAINER_GAUGES, _CONTAINER_LABELS, rows)


def _times(value: int | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _families(
    gauges: Mapping[str, str],
    labels: Sequence[str],
    rows: Mapping[tuple[str, ...], Sequence[float | None]],
) -> Iterator[GaugeMetricFamily]:
    for position, (name, text) in enumerate(gauges.items()):
        family = GaugeMetricFamily(name, text, labels=labels)
        for label_values, values in rows.items():
            if (value := values[position]) is not None:
                family.add_metric(label_values, value)
        yield family
