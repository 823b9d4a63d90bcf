"""A cluster's history, from its Prometheus and from how the cluster looks today."""

import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.history.exporters import Exporter, find_exporter
from gpuctl.inputs.history.measured_use import read_usage
from gpuctl.inputs.history.model import Classify, History, NodeSeries
from gpuctl.inputs.history.prometheus import Prometheus
from gpuctl.inputs.history.rebuilding import Rebuilder
from gpuctl.inputs.history.series import Source
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.usage import Span

_MOST_MOMENTS, _LEAST_MOMENTS, _MOST_POINTS, _LEAST_STEP_S = 8760, 730, 1_000_000, 15


def read_history(
    prometheus: Prometheus, period: Span, dump: Dump, today: Snapshot, classify: Classify
) -> History:
    source = Source(prometheus, period)
    exporter = find_exporter(source, [node.name for node in today.ledger.nodes()])
    past = exporter.nodes()
    rebuilder = Rebuilder(dump, today, past, sees_all_pods=exporter.sees_all_pods)
    nodes = rebuilder.nodes
    times_s, step_s = _moments(source, exporter)

    series: dict[Hashable, NodeSeries] = {}
    series_of = {}
    for name, node in nodes.items():
        if (key := classify(node)) not in series:
            series[key] = NodeSeries.blank(node, len(times_s))
        series_of[name] = series[key]
    present: dict[str, list[Ints]] = defaultdict(list)
    for labels, at, _ in prometheus.over(exporter.present(), times_s, source.lookback_s):
        if (name := labels.get(exporter.node_label(), "")) in nodes:
            series_of[name].count[at] += 1
            present[name].append(at.astype(np.int16))
    for name, at, cards in exporter.cards_held(times_s, nodes, past):
        if name in nodes:
            series_of[name].cards_held[at] += cards
    waiting = np.zeros(len(times_s))
    for _, at, pods in prometheus.over(exporter.waiting(), times_s, source.lookback_s):
        waiting[at] = pods
    has_data: Bools = np.sum([each.count for each in series.values()], axis=0) > 0
    if not has_data.any():
        raise InputError(
            f"Prometheus at {prometheus.url} has too few samples in that period; check --since"
        )

    def cluster_at(moment: int) -> tuple[Dump, Snapshot]:
        names = [name for name, parts in present.items() if any(moment in at for at in parts)]
        return rebuilder.cluster(names, exporter.pods_at(float(times_s[moment])))

    usage = read_usage(source, _stretches(times_s, step_s, has_data))
    warnings = rebuilder.warnings + [f"Prometheus says: {each}" for each in prometheus.warnings]
    if not usage:
        warnings.append(
            "Prometheus has no pod's use of GPU memory, so nothing is sized; have it scrape "
            "gpuctl's agents, or NVIDIA's exporter with its Kubernetes labels"
        )
    return History(
        f"{exporter.name} in Prometheus",
        times_s,
        np.where(has_data, step_s / 3600, 0),
        series,
        waiting,
        cluster_at,
        (period[1] - period[0]) / 3600,
        usage,
        warnings,
    )


def _moments(source: Source, exporter: Exporter) -> tuple[Floats, float]:
    """As many as a reply can bear, over the part of the period that has data.

    Their step is seldom a round time, so they do not fall in with an hourly job.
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
    step_s = max(math.ceil((end_s - start_s) / count), _LEAST_STEP_S)
    return np.arange(end_s - step_s // 2, start_s, -step_s)[::-1].astype(float), step_s


def _stretches(times_s: Floats, step_s: float, has_data: Bools) -> list[Span]:
    edges = np.flatnonzero(np.diff(has_data, prepend=False, append=False)).reshape(-1, 2)
    middles_s = times_s.tolist()
    return [(middles_s[a] - step_s / 2, middles_s[b - 1] + step_s / 2) for a, b in edges.tolist()]
