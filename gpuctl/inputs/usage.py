"""What pods were measured to use, and when that is enough to size them by."""

import math
from collections.abc import Iterable, Mapping

from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.objects.ties import Tie

CUDA_CONTEXT_MIB = 500
LEAST_DAYS = 7
MAX_BUSY_PERCENT = 70
DAY_S = 86400
MAX_REPLY_BYTES = 2**28
POD_LABELS = ("exported_pod", "pod_name", "pod")
NAMESPACE_LABELS = ("exported_namespace", "pod_namespace", "namespace")
BUSY_QUANTILE = 0.95
"""A pod's use of compute is what it stays below for this part of the time."""
_NEARLY = 0.98  # a week's samples never span quite a week

Span = tuple[float, float]
"""From when to when, in seconds since 1970."""

NO_SAVING = Tie("no-saving", "a smaller size would free nothing")


class Usage(dict[str, int]):
    """The peak MiB on each pod's fullest card, by ``namespace/name`` or by name alone.

    The other measures have the same keys, and may lack any.
    """

    def __init__(self) -> None:
        super().__init__()
        self.busy_percent: dict[str, float] = {}
        """How much of its card's compute it uses when it works."""
        self.mean_busy_percent: dict[str, float] = {}
        self.spans: dict[str, list[Span]] = {}
        """When it was measured."""

    def note_peak(self, key: str, peak_mib: int) -> None:
        self[key] = max(peak_mib, self.get(key, 0))

    def note_busy(self, key: str, percent: float) -> None:
        self.busy_percent[key] = max(percent, self.busy_percent.get(key, 0))

    def days(self, keys: Iterable[str]) -> float | None:
        """For how long any of these pods was measured. None if the data does not say."""
        spans = sorted(span for key in keys for span in self.spans.get(key, ()))
        total_s, reached_s = 0.0, -math.inf
        for start_s, end_s in spans:
            total_s += max(end_s - max(start_s, reached_s), 0)
            reached_s = max(reached_s, end_s)
        return total_s / DAY_S if spans else None

    def busiest(self, keys: Iterable[str]) -> float | None:
        return max((self.busy_percent[k] for k in keys if k in self.busy_percent), default=None)


def pod_key(labels: Mapping[str, str]) -> str | None:
    """Where the exporter's own pod took the plain labels, the workload's have other names."""
    pod = next(filter(None, map(labels.get, POD_LABELS)), None)
    namespace = next(filter(None, map(labels.get, NAMESPACE_LABELS)), None)
    return f"{namespace}/{pod}" if pod and namespace else pod


def with_headroom(peak_mib: int, headroom_percent: int) -> int:
    return -(-peak_mib * (100 + headroom_percent) // 100)


def compute_weight(busy_percent: float, max_busy_percent: int) -> int:
    """The compute to book, so that a card that is booked full is busy `max_busy_percent`."""
    return min(math.ceil(busy_percent * FULL_COMPUTE / max_busy_percent - 1e-9), FULL_COMPUTE)


def why_no_size(
    peak_mib: int, days: float | None, busy_percent: float | None, max_busy_percent: int
) -> Tie | None:
    """Why these measures give no size to share a card by. None if they do."""
    if peak_mib < CUDA_CONTEXT_MIB:
        reason = f"its peak of {peak_mib:,} MiB is less than a CUDA context takes"
        return Tie("not-measured", f"{reason}, so it did no work while it was measured")
    if days is not None and days < LEAST_DAYS * _NEARLY:
        return Tie(
            "too-little-data", f"it was measured for {days:.1f} days; a size needs {LEAST_DAYS}"
        )
    if busy_percent is not None and compute_weight(busy_percent, max_busy_percent) >= FULL_COMPUTE:
        return Tie(
            "busy", f"it keeps its card {busy_percent:.0f}% busy, which leaves no room to share"
        )
    return None
