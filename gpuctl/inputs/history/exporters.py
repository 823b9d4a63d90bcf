"""Nodes and demand as kube-state-metrics tells them, or else gpuctl's own series.

https://github.com/kubernetes/kube-state-metrics/tree/main/docs/metrics
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.errors import InputError
from gpuctl.inputs.history.series import CAPACITY, CARDS, Names, Source, label_name, sanitised
from gpuctl.objects import capacity
from gpuctl.objects.quantity import MIB

_LIMITS, _REQUESTS = "kube_pod_container_resource_limits", "kube_pod_container_resource_requests"
_BOOKED = "gpuctl_container_booked_memory_bytes"
_GPUS = 'resource=~"nvidia_com_.*|gpuctl_io_.*"'
_SLICE = re.compile(r"nvidia_com_mig_([0-9])g_([0-9]+)gb(_me)?(_shared)?")
_RESOURCES = {
    sanitised(name): name
    for name in (
        "nvidia.com/gpu",
        "nvidia.com/gpu.shared",
        "gpuctl.io/gpu",
        "gpuctl.io/memory",
        "gpuctl.io/compute",
    )
}
_NODE_LABELS = (
    *(capacity.INSTANCE_TYPE, capacity.ZONE, capacity.REGION, capacity.ARCH),
    *capacity.CAPACITY_LABELS,
    *("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"),
)


class Held(NamedTuple):
    """Cards that are held on one node."""

    node: str
    at: Ints
    """Positions among the times that were asked for."""
    cards: Floats
    is_gpuctls: bool = True
    team: tuple[str, ...] = ()
    """The values of a `Split`'s labels."""


class Split(NamedTuple):
    """Which pods count, and the labels by which they are summed."""

    pods: Callable[[str], str]
    """Wraps a query whose series are each of one pod, and have plain names."""
    labels: tuple[str, ...]

    def team(self, labels: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(labels.get(key, "") for key in self.labels)


@dataclass
class PastNode:
    """What the series say of a node."""

    labels: dict[str, str] = field(default_factory=dict)
    capacity: dict[str, float] = field(default_factory=dict)
    cards: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By UUID, the model and its MiB."""


@dataclass
class PastPod:
    namespace: str
    name: str
    node: str
    owner: tuple[str, str] | None = None
    limits: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Of GPUs, summed over its containers."""
    requests: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Of CPU and memory."""


class Exporter(Protocol):
    name: str
    sees_all_pods: bool
    """Whether it also tells of pods with no GPU, and of owners."""

    def present(self) -> str:
        """A query with one series for each node that exists."""

    def node_label(self) -> str: ...
    def nodes(self) -> dict[str, PastNode]: ...
    def cards_held(
        self,
        times_s: Floats,
        nodes: Mapping[str, Node],
        past: Mapping[str, PastNode],
        split: Split | None = None,
    ) -> Iterator[Held]: ...
    def waiting(self) -> str:
        """A query for the number of GPU pods that have no node."""

    def pods_at(self, time_s: float) -> list[PastPod]: ...


def find_exporter(source: Source, nodes: list[str]) -> Exporter:
    """Also narrows the source to the cluster that has these nodes."""
    for metric, selector in ((CAPACITY, f'{CAPACITY}{{resource="cpu"}}'), (CARDS, CARDS)):
        if probed := source.probe(selector):
            node_label = Names.among(probed[1].metric).node
            source.narrow_to(selector, node_label, nodes)
            source.measure_interval(metric, *probed)
            return (
                KubeStateMetrics(source, node_label)
                if metric == CAPACITY
                else Own(source, node_label)
            )
    raise InputError(
        f"Prometheus at {source.prometheus.url} has neither {CAPACITY} nor {CARDS} in that period; "
        "have it scrape kube-state-metrics or gpuctl, or check --since and --until"
    )


def _resource(written: str) -> str:
    if cut := _SLICE.fullmatch(written):
        extras = (".me" if cut[3] else "") + (".shared" if cut[4] else "")
        return f"nvidia.com/mig-{cut[1]}g.{cut[2]}gb{extras}"
    return _RESOURCES.get(written) or written.replace("nvidia_com_", "nvidia.com/")


class KubeStateMetrics:
    name, sees_all_pods = "kube-state-metrics", True

    def __init__(self, source: Source, node_label: str) -> None:
        self._source, self._node = source, node_label
        if (probed := source.probe(source.select(_LIMITS))) is None:
            raise InputError(
                f"Prometheus at {source.prometheus.url} has no {_LIMITS} in that period, so the "
                "demand is unknown; let kube-state-metrics report pods"
            )
        names = self._names = Names.among(probed[1].metric)
        self._pod = f"{names.namespace},{names.pod}"
        ended = source.select("kube_pod_status_phase", 'phase=~"Succeeded|Failed"')
        self._not_ended = f"unless on ({self._pod}) ({ended} == 1)"

    def node_label(self) -> str:
        return self._node

    def present(self) -> str:
        cpus = self._source.select(CAPACITY, 'resource="cpu"')
        return f"count by ({self._node}) ({cpus})"

    def nodes(self) -> dict[str, PastNode]:
        source, node, found = self._source, self._node, defaultdict[str, PastNode](PastNode)
        amounts = source.select(CAPACITY, 'resource=~"cpu|memory|nvidia_com_.*|gpuctl_io_.*"')
        for series in source.ever(f"max by ({node},resource) (max_over_time({amounts}[WINDOW]))"):
            known = found[series.metric.get(node, "")].capacity
            resource = _resource(series.metric["resource"])
            known[resource] = max(series.figure, known.get(resource, 0))
        keys = {label_name(key): key for key in _NODE_LABELS}
        labels = f"last_over_time({source.select('kube_node_labels')}[WINDOW])"
        for series in reversed(source.ever(f"count by ({node},{','.join(keys)}) ({labels})")):
            if past := found.get(series.metric.get(node, "")):
                past.labels |= {keys[k]: v for k, v in series.metric.items() if k in keys}
        cards = f"last_over_time({source.select('DCGM_FI_DEV_FB_USED')}[WINDOW])"
        for series in source.ever(f"count by (Hostname,hostname,node,modelName) ({cards})"):
            names = (series.metric.get(key, "") for key in ("Hostname", "hostname", "node"))
            past = next(filter(None, map(found.get, names)), None)
            if past and (model := series.metric.get("modelName")):
                past.labels.setdefault("nvidia.com/gpu.product", model.replace(" ", "-"))
        if any("gpuctl.io/gpu" in each.capacity for each in found.values()):
            probed = source.probe(source.select(CARDS))
            own = Own(source, Names.among(probed[1].metric).node).nodes() if probed else {}
            for name in own.keys() & found.keys():
                found[name].cards = own[name].cards
        return dict(found)

    def _of_containers(self, metric: str, resources: str) -> str:
        """Two replicas of the exporter report each container twice."""
        by = f"{self._pod},{self._names.container},{self._names.node},resource"
        return f"(max by ({by}) ({self._source.select(metric, resources)}) {self._not_ended})"

    def cards_held(
        self,
        times_s: Floats,
        nodes: Mapping[str, Node],
        past: Mapping[str, PastNode],
        split: Split | None = None,
    ) -> Iterator[Held]:
        source, node_label = self._source, "node" if split else self._names.node
        by = ",".join((node_label, "resource", *(split.labels if split else ())))

        def sums(query: str) -> Iterator[tuple[Node, str, Held]]:
            pods = split.pods(source.plain(query, _LIMITS)) if split else query
            summed = f"sum by ({by}) ({pods})"
            for labels, at, figures in source.prometheus.over(summed, times_s, source.lookback_s):
                if (node := nodes.get(labels.get(node_label, ""))) and node.cards:
                    held = Held(node.name, at, figures, team=split.team(labels) if split else ())
                    yield node, _resource(labels.get("resource", "")), held

        for node, resource, held in sums(self._of_containers(_LIMITS, 'resource=~"nvidia_com_.*"')):
            cards = held.cards * _cards_a_unit(node, resource, past[node.name].capacity)
            yield held._replace(cards=cards, is_gpuctls=False)
        if not any("gpuctl.io/gpu" in each.capacity for each in past.values()):
            return
        memory, compute, count = (
            self._of_containers(_LIMITS, f'resource="gpuctl_io_{each}"')
            for each in ("memory", "compute", "gpu")
        )
        same = f"on ({self._pod},{self._names.container})"
        # A container that names neither memory nor compute has whole cards.
        unsized = f"{compute} unless {same} {memory} or {same} {count} unless {same} {memory}"
        for _, resource, held in sums(unsized):
            unit = FULL_COMPUTE if resource.endswith("compute") else 1
            yield held._replace(cards=held.cards / unit)
        shares: dict[tuple[str, tuple[str, ...]], Floats] = defaultdict(
            lambda: np.zeros(len(times_s))
        )
        for query in (memory, f"{compute} and {same} {memory}"):
            for node, resource, held in sums(query):
                card_bytes = max(node.cards[0].memory_mib, 1) * MIB
                parts = held.cards / (FULL_COMPUTE if resource.endswith("compute") else card_bytes)
                larger = shares[node.name, held.team]
                larger[held.at] = np.maximum(larger[held.at], parts)
        for (name, team), cards in shares.items():
            yield Held(name, np.arange(len(times_s)), cards, team=team)

    def waiting(self) -> str:
        unbound = self._of_containers(_LIMITS, f'{_GPUS},{self._names.node}=""')
        return f"count(count by ({self._pod}) ({unbound}))"

    def pods_at(self, time_s: float) -> list[PastPod]:
        source, names, pods = self._source, self._names, dict[tuple[str, str], PastPod]()
        for metric, resources in ((_LIMITS, _GPUS), (_REQUESTS, 'resource=~"cpu|memory"')):
            containers = self._of_containers(metric, resources)
            query = f"sum by ({self._pod},{names.node},resource) ({containers})"
            for series in source.prometheus.at(query, time_s, source.lookback_s):
                namespace, name, node = (
                    series.metric.get(k, "") for k in (names.namespace, names.pod, names.node)
                )
                if node:
                    pod = pods.setdefault((namespace, name), PastPod(namespace, name, node))
                    amounts = pod.limits if metric == _LIMITS else pod.requests
                    amounts[_resource(series.metric["resource"])] = series.figure
        owners = f"count by ({self._pod},owner_kind,owner_name) ({source.select('kube_pod_owner')})"
        for series in source.prometheus.at(owners, time_s, source.lookback_s):
            key = series.metric.get(names.namespace, ""), series.metric.get(names.pod, "")
            kind = series.metric.get("owner_kind", "").strip("<>")
            if key in pods and kind not in ("", "none"):
                pods[key].owner = kind, series.metric.get("owner_name", "")
        return list(pods.values())


def _cards_a_unit(node: Node, resource: str, offered: Mapping[str, float]) -> float:
    """A unit may be a card, one of its replicas, or a slice."""

    def slices(name: str) -> int:
        return int(name.removeprefix("nvidia.com/mig-")[0]) if "/mig-" in name else 0

    cut = sum(card.mig is not None for card in node.cards)
    if slices(resource):
        return cut * slices(resource) / max(sum(slices(k) * n for k, n in offered.items()), 1)
    if resource not in _RESOURCES.values():
        return 0
    return (len(node.cards) - cut or cut) / max(offered.get(resource, 0), 1)


class Own:
    """They tell only of the nodes that gpuctl serves."""

    name, sees_all_pods = "gpuctl's series", False

    def __init__(self, source: Source, node_label: str) -> None:
        self._source, self._node = source, node_label
        self._sizes_bytes: dict[str, float] = {}

    def node_label(self) -> str:
        return self._node

    def present(self) -> str:
        return f"count by ({self._node}) ({self._source.select(CARDS)})"

    def nodes(self) -> dict[str, PastNode]:
        found, cards = defaultdict[str, PastNode](PastNode), self._source.select(CARDS)
        query = f"max by ({self._node},uuid,model) (max_over_time({cards}[WINDOW]))"
        for series in self._source.ever(query):
            uuid, size = series.metric.get("uuid", ""), series.figure
            self._sizes_bytes[uuid] = size
            own = found[series.metric.get(self._node, "")].cards
            own[uuid] = series.metric.get("model", ""), int(size // MIB)
        return dict(found)

    def cards_held(
        self,
        times_s: Floats,
        nodes: Mapping[str, Node],
        past: Mapping[str, PastNode],
        split: Split | None = None,
    ) -> Iterator[Held]:
        source = self._source
        if split:
            yield from self._held_by_pods(times_s, split)
            return
        size, memory, compute = (
            f"max by ({self._node},uuid) ({source.select(metric)})"
            for metric in (
                CARDS,
                "gpuctl_card_booked_memory_bytes",
                "gpuctl_card_booked_compute_ratio",
            )
        )
        part = f"({memory} / {size})"
        query = f"sum by ({self._node}) ({part} > {compute} or {compute} or {part})"
        for labels, at, figures in source.prometheus.over(query, times_s, source.lookback_s):
            yield Held(labels.get(self._node, ""), at, figures)

    def _held_by_pods(self, times_s: Floats, split: Split) -> Iterator[Held]:
        """The agents tell a container's memory, and not its compute."""
        source, by = self._source, ",".join(("node", *split.labels))
        booked = split.pods(source.plain(source.select(_BOOKED), _BOOKED))
        sizes = f"max by (uuid) ({source.select(CARDS)})"
        parts = f"max by ({by},pod,container,exported_container,uuid) ({booked})"
        query = f"sum by ({by}) ({parts} / on (uuid) group_left () {sizes})"
        for labels, at, figures in source.prometheus.over(query, times_s, source.others_lookback_s):
            yield Held(labels.get("node", ""), at, figures, team=split.team(labels))

    def waiting(self) -> str:
        return f"max({self._source.select('gpuctl_waiting_pods')})"

    def pods_at(self, time_s: float) -> list[PastPod]:
        pods: dict[tuple[str, str], PastPod] = {}
        booked = self._source.select(_BOOKED)
        seen = set()
        for series in self._source.prometheus.at(booked, time_s, self._source.others_lookback_s):
            names, labels = Names.among(series.metric), series.metric
            namespace, name, container, node = (labels.get(key, "") for key in names)
            if (key := (namespace, name, container, labels.get("uuid", ""))) in seen:
                continue
            seen.add(key)
            pod = pods.setdefault((namespace, name), PastPod(namespace, name, node))
            pod.limits["gpuctl.io/gpu"] += 1
            if series.figure < self._sizes_bytes.get(key[-1], 0) * 0.99:
                pod.limits["gpuctl.io/memory"] += series.figure
        return list(pods.values())
