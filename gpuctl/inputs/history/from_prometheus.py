"""A cluster's history, from its Prometheus and from how the cluster looks today."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.history.exporters import Exporter, Held, Split, find_exporter
from gpuctl.inputs.history.measured_use import read_usage
from gpuctl.inputs.history.model import Classify, History, NodeSeries
from gpuctl.inputs.history.prometheus import Prometheus
from gpuctl.inputs.history.rebuilding import Rebuilder
from gpuctl.inputs.history.series import Source
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.usage import Span

_MOST_MOMENTS, _LEAST_MOMENTS, _MOST_POINTS, _LEAST_STEP_S = 8760, 730, 1_000_000, 15


class Timeline:
    """Which nodes a cluster had at evenly spaced moments. `series` has no cards held yet."""

    def __init__(
        self, prometheus: Prometheus, period: Span, dump: Dump, today: Snapshot, classify: Classify
    ) -> None:
        source = self.source = Source(prometheus, period)
        exporter = self.exporter = find_exporter(source, [n.name for n in today.ledger.nodes()])
        self._past = exporter.nodes()
        self.rebuilder = Rebuilder(dump, today, self._past, sees_all_pods=exporter.sees_all_pods)
        self.times_s, self.step_s = _moments(source, exporter)
        self.series: dict[Hashable, NodeSeries] = {}
        self.class_of = {name: classify(node) for name, node in self.rebuilder.nodes.items()}
        for name, key in self.class_of.items():
            if key not in self.series:
                self.series[key] = NodeSeries.blank(self.rebuilder.nodes[name], len(self.times_s))
        self._present: dict[str, list[Ints]] = defaultdict(list)
        for labels, at, _ in prometheus.over(exporter.present(), self.times_s, source.lookback_s):
            if (name := labels.get(exporter.node_label(), "")) in self.class_of:
                self.series[self.class_of[name]].count[at] += 1
                self._present[name].append(at.astype(np.int16))
        self.has_data: Bools = np.sum([each.count for each in self.series.values()], axis=0) > 0
        if not self.has_data.any():
            raise InputError(
                f"Prometheus at {prometheus.url} has too few samples in that period; check --since"
            )
        self.hours: Floats = np.where(self.has_data, self.step_s / 3600, 0)
        self.name = f"{exporter.name} in Prometheus"

    @property
    def warnings(self) -> list[str]:
        said = (f"Prometheus says: {each}" for each in self.source.prometheus.warnings)
        return [*self.rebuilder.warnings, *said]

    def cards_held(self, split: Split | None = None) -> Iterator[Held]:
        found = self.exporter.cards_held(self.times_s, self.rebuilder.nodes, self._past, split)
        return (each for each in found if each.node in self.class_of)

    def cluster_at(self, moment: int) -> tuple[Dump, Snapshot]:
        names = [n for n, parts in self._present.items() if any(moment in at for at in parts)]
        return self.rebuilder.cluster(names, self.exporter.pods_at(float(self.times_s[moment])))


def read_history(
    prometheus: Prometheus, period: Span, dump: Dump, today: Snapshot, classify: Classify
) -> History:
    timeline = Timeline(prometheus, period, dump, today, classify)
    source, times_s = timeline.source, timeline.times_s
    for each in timeline.cards_held():
        timeline.series[timeline.class_of[each.node]].cards_held[each.at] += each.cards
    waiting = np.zeros(len(times_s))
    for _, at, pods in prometheus.over(timeline.exporter.waiting(), times_s, source.lookback_s):
        waiting[at] = pods
    usage = read_usage(source, _stretches(times_s, timeline.step_s, timeline.has_data))
    warnings = timeline.warnings
    if not usage:
        warnings.append(
            "Prometheus has no pod's use of GPU memory, so nothing is sized; have it scrape "
            "gpuctl's agents, or NVIDIA's exporter with its Kubernetes labels"
        )
    return History(
        timeline.name,
        times_s,
        timeline.hours,
        timeline.series,
        waiting,
        timeline.cluster_at,
        (period[1] - period[0]) / 3600,
        usage,
        warnings,
    )


def _moments(source: Source, exporter: Exporter) -> tuple[Floats, float]:
    """As many as a reply can bear, over the part of the period that has data.

    Unless it is that of the scrapes, their step is seldom a round time, so they do not fall in with
    an hourly job.
    """
    start_s, end_s = source.period
    rough_s = max(math.ceil((end_s - start_s) / _LEAST_MOMENTS), 1)
    times_s, most_nodes = np.arange(end_s, start_s, -rough_s)[::-1], 1.0
    lookback_s, seen = max(rough_s, source.lookback_s or 0), list[int]()
    for _, at, nodes in source.prometheus.over(
        f"count({exporter.present()})", times_s, source.lookback_s
    ):
        most_nodes = max(most_nodes, nodes.max(initial=0))
        seen += at.tolist()
    if len(seen) > 1:
        start_s = max(start_s, times_s[min(seen)] - 2 * lookback_s)
        end_s = min(end_s, times_s[max(seen)] + 2 * lookback_s)
    count = min(max(_MOST_POINTS // most_nodes, _LEAST_MOMENTS), _MOST_MOMENTS)
    step_s = max(math.ceil((end_s - start_s) / count), _LEAST_STEP_S, round(source.interval_s))
    return np.arange(end_s - step_s // 2, start_s, -step_s)[::-1].astype(float), step_s


def _stretches(times_s: Floats, step_s: float, has_data: Bools) -> list[Span]:
    edges = np.flatnonzero(np.diff(has_data, prepend=False, append=False)).reshape(-1, 2)
    middles_s = times_s.tolist()
    return [(middles_s[a] - step_s / 2, middles_s[b - 1] + step_s / 2) for a, b in edges.tolist()]
