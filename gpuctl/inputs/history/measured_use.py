"""Each pod's peak memory and its use of compute, from gpuctl's series or NVIDIA's exporter."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuctl.inputs.history.series import Source
from gpuctl.inputs.usage import BUSY_QUANTILE, NAMESPACE_LABELS, POD_LABELS, Span, Usage, pod_key
from gpuctl.objects.quantity import MIB

_SPAN_STEP_S = 1800


class Meter(NamedTuple):
    """An exporter's metrics of what pods use."""

    memory: str
    unit_bytes: int
    busy: str
    full: float
    """The figure of a card that is always busy."""


# gpuctl's own series come last and so count, since they tell a shared card's tenants apart.
METERS = (
    Meter("DCGM_FI_DEV_FB_USED", MIB, "DCGM_FI_DEV_GPU_UTIL", 100),
    Meter("gpuctl_container_used_memory_bytes", 1, "gpuctl_container_utilization_ratio", 1),
)


def read_usage(source: Source, with_data: list[Span]) -> Usage:
    """`with_data` has the stretches of the period in which Prometheus was scraping."""
    usage = Usage()
    for exporter in METERS:
        own = _of_exporter(source, exporter, with_data)
        usage.update(own)
        usage.busy_percent |= own.busy_percent
        usage.mean_busy_percent |= own.mean_busy_percent
        usage.spans |= own.spans
    return usage


def _of_exporter(source: Source, exporter: Meter, with_data: list[Span]) -> Usage:
    usage, by = Usage(), ",".join((*POD_LABELS, *NAMESPACE_LABELS))
    memory, busy = source.select(exporter.memory), source.select(exporter.busy)

    def figures(how: str, query: Callable[[str], str]) -> Callable[[float, str], dict[str, float]]:
        def ask(end_s: float, length: str) -> dict[str, float]:
            found: dict[str, float] = {}
            for series in source.prometheus.at(f"{how} by ({by}) ({query(length)})", end_s):
                if (key := pod_key(series.metric)) and math.isfinite(series.figure):
                    pick = min if how == "min" else max
                    found[key] = pick(series.figure, found.get(key, series.figure))
            return found

        return ask

    def each(how: str, query: Callable[[str], str]) -> Iterator[tuple[Span, str, float]]:
        for span, found in source.prometheus.in_windows(source.period, figures(how, query)):
            yield from ((span, key, figure) for key, figure in found.items())

    for _, key, peak in each("max", lambda w: f"max_over_time({memory}[{w}])"):
        usage.note_peak(key, math.ceil(max(peak, 0) * exporter.unit_bytes / MIB))
    if not usage:
        return usage
    scale = 100 / exporter.full
    for _, key, figure in each(
        "max", lambda w: f"quantile_over_time({BUSY_QUANTILE}, {busy}[{w}])"
    ):
        usage.note_busy(key, min(max(figure * scale, 0), 100))
    means: dict[str, list[float]] = {}
    for _, key, figure in each("avg", lambda w: f"avg_over_time({busy}[{w}])"):
        means.setdefault(key, []).append(figure * scale)
    usage.mean_busy_percent = {key: sum(found) / len(found) for key, found in means.items()}

    step_s = int(min(_SPAN_STEP_S, max((source.period[1] - source.period[0]) / 200, 1)))
    seen = f"(0 * last_over_time({memory}[{step_s}s]) + time())"

    def spans(end_s: float, length: str) -> list[dict[str, float]]:
        first = figures("min", lambda w: f"min_over_time({seen}[{w}:{step_s}s])")
        last = figures("max", lambda w: f"max_over_time({seen}[{w}:{step_s}s])")
        return [first(end_s, length), last(end_s, length)]

    usage.spans = {key: [(0, 0)] for key in usage}  # a pod that fell between the steps
    for _, (firsts, lasts) in source.prometheus.in_windows(source.period, spans):
        for key in firsts.keys() & lasts.keys() & usage.keys():
            start_s, end_s = firsts[key] - step_s, lasts[key]
            parts = ((max(start_s, a), min(end_s, b)) for a, b in with_data)
            usage.spans[key] += [(a, b) for a, b in parts if a < b]
    return usage
