"""What each team's pods held and used at each moment, and what `serve` itself counted for them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.errors import InputError
from gpuctl.inputs.history.exporters import Held, Split
from gpuctl.inputs.history.from_prometheus import Timeline
from gpuctl.inputs.history.measured_use import METERS
from gpuctl.inputs.history.series import Names, label_name
from gpuctl.text import quoted

COUNTER = "gpuctl_card_seconds_total"
IDLE_S = 300
"""A pod is idle at a moment if it has shown no activity for so long."""
_POD = "namespace,pod"
_LABELS, _DELETED, _TAINT = "kube_pod_labels", "kube_pod_deletion_timestamp", "kube_node_spec_taint"
_UNREACHABLE = 'key="node.kubernetes.io/unreachable"'


@dataclass
class Counted:
    """The card-hours that `serve` counted around each moment. It counts through a gap too."""

    hours: dict[tuple[str, str], Floats] = field(default_factory=dict)
    """By namespace and queue. A gap's hours are at the first moment after it."""
    covered: Bools = field(default_factory=lambda: np.zeros(0, np.bool_))
    """The moments from its first sample to its last."""
    has_lost_some: bool = False
    """A replica restarted or went during a gap, and took its count with it."""


class Teams:
    """A team is a namespace, or with a `label` a namespace and its pods' value of that."""

    def __init__(self, timeline: Timeline, label: str | None) -> None:
        self._timeline, self._source = timeline, timeline.source
        self._label = label_name(label) if label else ""
        self._labels = tuple(filter(None, ("namespace", self._label)))
        source = self._source
        labelled = source.select(_LABELS, f'{self._label}!=""')
        if label and not source.probe(labelled):
            raise InputError(
                f"--by: Prometheus has no pod with the label {quoted(label)} in that period; check "
                "its spelling, and name it in kube-state-metrics' --metric-labels-allowlist"
            )
        self._meters = [each for each in METERS if source.probe(source.select(each.busy))]
        self._labelled = source.plain(labelled, _LABELS) if label else ""
        # A pod counts until its grace period has run out, or its node is lost.
        deleted, lost = source.select(_DELETED), source.select(_TAINT, _UNREACHABLE)
        self._unless = ""
        if source.probe(deleted):
            self._unless += f" unless on ({_POD}) ({source.plain(deleted, _DELETED)} < time())"
        if source.probe(lost):
            self._unless += f" unless on (node) {source.plain(lost, _TAINT)}"

    @property
    def is_measured(self) -> bool:
        return bool(self._meters)

    def booked(self) -> Iterator[Held]:
        return self._timeline.cards_held(Split(self._counting, self._labels))

    def idle(self) -> Iterator[Held]:
        """What cannot be measured is busy."""
        if not self._meters:
            return iter(())
        window_s = max(IDLE_S, self._source.others_lookback_s)
        idle = f"({self._busy('max', window_s)} == 0)"
        split = Split(lambda pods: f"({self._counting(pods)} and on ({_POD}) {idle})", self._labels)
        return self._timeline.cards_held(split)

    def used(self) -> Iterator[tuple[tuple[str, ...], Ints, Floats]]:
        """By team, how many cards' worth of compute its pods used."""
        if not self._meters:
            return
        source, timeline = self._source, self._timeline
        busy = self._counting(self._busy("avg", max(timeline.step_s, source.others_lookback_s)))
        query = f"sum by ({','.join(self._labels)}) ({busy})"
        for labels, at, cards in source.prometheus.over(
            query, timeline.times_s, source.others_lookback_s
        ):
            yield tuple(labels.get(key, "") for key in self._labels), at, cards

    def _busy(self, how: str, window_s: float) -> str:
        """For each pod that is there, its cards' recent use. gpuctl's own series count first."""
        parts = []
        for meter in reversed(self._meters):
            series = self._source.select(meter.busy)
            past = f"({how}_over_time({series}[{window_s:.0f}s]) and {series})"
            by_card = f"max by ({_POD},node,uuid,UUID,container,exported_container)"
            cards = f"{by_card} ({self._source.plain(past, meter.busy)})"
            parts.append(f"sum by ({_POD},node) ({cards}) / {meter.full:g}")
        return f"({f' or on ({_POD}) '.join(parts)})"

    def _counting(self, pods: str) -> str:
        """Those of the series whose pods count, with the teams' label."""
        pods = f"(({pods}){self._unless})"
        if not self._label:
            return pods
        values = f"topk by ({_POD}) (1, max by ({_POD},{self._label}) ({self._labelled}))"
        joined = f"{pods} * on ({_POD}) group_left ({self._label}) {values}"
        return f"({joined} or ({pods} unless on ({_POD}) {self._labelled}))"


def read_counter(timeline: Timeline) -> Counted:
    """Prometheus' `increase` would guess at both ends, and miss each series' first sample."""
    source, step_s, moments = timeline.source, timeline.step_s, len(timeline.times_s)
    edges_s = np.append(timeline.times_s - step_s / 2, timeline.times_s[-1] + step_s / 2)
    window_s = max(step_s, source.others_lookback_s)
    query = f"last_over_time({source.select(COUNTER)}[{window_s:.0f}s])"
    series: dict[frozenset[tuple[str, str]], list[tuple[Ints, Floats]]] = defaultdict(list)
    for labels, at, seconds in source.prometheus.over(query, edges_s):
        series[frozenset(labels.items())] += [(at, seconds)] if len(at) else []
    whole = {k: tuple(map(np.concatenate, zip(*v, strict=True))) for k, v in series.items() if v}
    found = Counted(covered=np.zeros(moments, np.bool_))
    if not whole:
        return found
    seen = np.unique(np.concatenate([at for at, _ in whole.values()]))
    found.covered[seen[0] : seen[-1]] = True
    before_gaps = seen[:-1][np.diff(seen) > 1]
    for key, (at, seconds) in whole.items():
        labels, rises = dict(key), np.diff(seconds, prepend=0)
        restarts = rises < 0
        rises[restarts] = seconds[restarts]
        found.has_lost_some |= bool(np.isin(before_gaps, [at[-1], *at[:-1][restarts[1:]]]).any())
        team = labels.get(Names.among(labels).namespace, ""), labels.get("queue", "")
        hours = found.hours.setdefault(team, np.zeros(moments))
        later = at > seen[0]  # what the first samples hold is from before the period
        hours[at[later] - 1] += rises[later] / 3600
    return found
