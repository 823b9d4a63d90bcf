"""Which series of a Prometheus describe one cluster, and what their labels are called."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuctl.errors import InputError
from gpuctl.inputs.history.prometheus import Prometheus, Series, literal
from gpuctl.inputs.usage import NAMESPACE_LABELS, POD_LABELS, Span
from gpuctl.text import listed

CAPACITY, CARDS = "kube_node_status_capacity", "gpuctl_card_memory_bytes"
CLUSTER_LABELS = ("cluster", "cluster_name", "k8s_cluster", "k8s_cluster_name")
_ALIASES = (
    *(("namespace", each) for each in reversed(NAMESPACE_LABELS[:-1])),
    *(("pod", each) for each in reversed(POD_LABELS[:-1])),
    ("node", "exported_node"),
)
"""Other names for a label. Of two that a series has, the later counts."""


class OtherCluster(InputError):
    """Prometheus knows none of the cluster's nodes."""


def sanitised(name: str) -> str:
    """A resource's or a label's name as kube-state-metrics writes it."""
    return re.sub("[^a-zA-Z0-9_]", "_", name)


def label_name(key: str) -> str:
    """What kube-state-metrics calls an object's label. It writes camelCase as snake_case."""
    return "label_" + re.sub("(?<=[a-z0-9])([A-Z])", r"_\1", sanitised(key)).lower()


class Names(NamedTuple):
    """A scrape that does not honour a target's labels puts `exported_` before them."""

    namespace: str = "namespace"
    pod: str = "pod"
    container: str = "container"
    node: str = "node"

    @classmethod
    def among(cls, labels: Collection[str]) -> "Names":
        return cls(*(f"exported_{n}" if f"exported_{n}" in labels else n for n in cls._fields))


@dataclass
class Source:
    """One cluster's part of a Prometheus, over one period."""

    prometheus: Prometheus
    period: Span
    matchers: list[str] = field(default_factory=list)
    """What picks the cluster out."""
    lookback_s: float | None = None
    """For so long after its last sample, a series still counts."""
    interval_s: float = 0
    """Between two scrapes."""
    _aliases: dict[str, list[tuple[str, str]]] = field(default_factory=dict)

    @property
    def others_lookback_s(self) -> float:
        """For the exporters on the nodes, which have scrapes of their own."""
        return max(self.lookback_s or 0, 120)

    def select(self, metric: str, *matchers: str) -> str:
        return f"{metric}{{{','.join((*matchers, *self.matchers))}}}"

    def plain(self, query: str, metric: str) -> str:
        """A query of that metric, with the workload's own `namespace`, `pod` and `node`."""
        if metric not in self._aliases:
            used = (e for e in _ALIASES if self.probe(self.select(metric, f'{e[1]}!=""')))
            self._aliases[metric] = list(used)
        for name, alias in self._aliases[metric]:
            query = f'label_replace({query}, "{name}", "$1", "{alias}", "(.+)")'
        return query

    def ever(self, template: str) -> list[Series]:
        """What a query over a `[WINDOW]` gives for each part of the period, the latest first."""
        windows = self.prometheus.in_windows(
            self.period, lambda end_s, length: self.prometheus.at(_in(template, length), end_s)
        )
        return [series for _, found in windows for series in found]

    def probe(self, selector: str) -> tuple[Span, Series] | None:
        """The latest window that has such a series, and the one with the most samples there."""
        query = f"topk(1, count_over_time({selector}[WINDOW]))"
        windows = self.prometheus.in_windows(
            self.period, lambda end_s, length: self.prometheus.at(_in(query, length), end_s)
        )
        return next(((span, found[0]) for span, found in windows if found), None)

    def narrow_to(self, metric: str, node_label: str, nodes: Collection[str]) -> None:
        """Keep to the cluster that has these nodes."""
        by = ",".join((node_label, *CLUSTER_LABELS))
        found = self.ever(f"count by ({by}) (last_over_time({metric}[WINDOW]))")
        known: dict[tuple[str, ...], set[str]] = {}
        for series in found:
            cluster = tuple(series.metric.get(key, "") for key in CLUSTER_LABELS)
            known.setdefault(cluster, set()).add(series.metric.get(node_label, ""))
        if not nodes and len(known) > 1:
            raise InputError(
                f"Prometheus at {self.prometheus.url} has the series of {len(known)} clusters; "
                "give a dump of the one that is meant"
            )
        own = max(known, key=lambda cluster: len(known[cluster].intersection(nodes)))
        if nodes and known[own].isdisjoint(nodes):
            theirs = listed(sorted(set().union(*known.values())), 2)
            raise OtherCluster(
                f"Prometheus at {self.prometheus.url} knows none of this cluster's nodes, only "
                f"{theirs}; give this cluster's Prometheus, or a dump of that one"
            )
        if len(known) > 1:
            pairs = zip(CLUSTER_LABELS, own, strict=True)
            self.matchers = [f"{key}={literal(value)}" for key, value in pairs]

    def measure_interval(self, metric: str, span: Span, series: Series) -> None:
        """Five minutes is too long to look back if scrapes are frequent, and too short if rare."""
        own = (f"{k}={literal(v)}" for k, v in series.metric.items() if k == sanitised(k))
        selector = f"{metric}{{{','.join(own)}}}"
        windows = self.prometheus.in_windows(
            span, lambda end_s, length: self.prometheus.at(f"{selector}[{length}]", end_s)
        )
        for _, found in windows:
            if found and len(found[0].values) > 2:
                gaps_s = np.diff([time_s for time_s, _ in found[0].values])
                self.interval_s = float(np.median(gaps_s))
                self.lookback_s = max(1.5 * self.interval_s, 2)
                return


def _in(template: str, length: str) -> str:
    return template.replace("[WINDOW", f"[{length}")
