"""`gpuctl usage`: what each team booked, used and left idle over a period, and what that cost.

Samples say who held what, where and at what price. Where `serve` has counted a namespace's
card-hours itself, that count stands, and the samples only divide it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gpuctl.core.ledger.arrays import Floats
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.history.exporters import Held
from gpuctl.inputs.history.from_prometheus import Timeline
from gpuctl.inputs.history.prometheus import Prometheus
from gpuctl.inputs.history.teams import COUNTER, Counted, Teams, read_counter
from gpuctl.inputs.prices.model import PriceList
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.inputs.usage import Span
from gpuctl.objects.meta import Json
from gpuctl.planner.costs import money
from gpuctl.planner.market import tariffs_of
from gpuctl.planner.node_kinds import as_kind, hourly_by_kind, kind_of, written_time
from gpuctl.report.document import VERSION

_Team = tuple[str, ...]
"""A namespace, and perhaps a label's value."""
_FIELDS = BOOKED, COST, USED, IDLE = range(4)


@dataclass
class Question:
    prometheus: Prometheus
    period: Span
    by: str = "namespace"
    prices: PriceList | None = None


def bill(question: Question, dump: Dump, tell: Callable[[str], None]) -> Json:
    """The dump may be empty. It lends today's labels to the nodes of the period."""
    today, by, prices = snapshot_of(dump), question.by, question.prices
    tariffs = tariffs_of(prices, dump, today)
    tell("reading the nodes")
    timeline = Timeline(
        question.prometheus, question.period, dump, today, lambda node: kind_of(tariffs, node)
    )
    warnings = list(prices.warnings if prices else ())
    tariffs.require([each.node for each in timeline.series.values()], warnings)
    teams = Teams(timeline, by.removeprefix("label:") if by.startswith("label:") else None)
    counted = read_counter(timeline)
    if by == "queue" and not counted.hours:
        raise InputError(
            f"--by queue: Prometheus has no {COUNTER} in that period; have it scrape `gpuctl "
            "serve`, or use --by namespace"
        )
    tell("reading the pods")
    books = _Books(timeline, counted)
    books.enter(teams)
    rows = _by_queue(books.rows, counted) if by == "queue" else _by_last(books.rows, by)
    if not teams.is_measured:
        warnings.append(
            "Prometheus has no pod's use of compute, so used and idle are unknown; have it scrape "
            "gpuctl's agents, or NVIDIA's exporter with its Kubernetes labels"
        )

    def entry(figures: Floats) -> Json:
        booked, cost, used, idle = map(money, figures.tolist())
        return {
            "bookedCardHours": booked,
            "usedCardHours": used if teams.is_measured else None,
            "idleCardHours": idle if teams.is_measured else None,
            "cost": cost if prices else None,
        }

    booked = np.sum([np.zeros(len(_FIELDS)), *rows.values()], axis=0)
    free_hours = max(float(books.cards @ books.hours - booked[BOOKED]), 0)
    free_cost = max(float(books.hourly @ books.hours - booked[COST]), 0)
    names = sorted(rows, key=lambda name: (-rows[name][COST], -rows[name][BOOKED], name))
    times_s = timeline.times_s[timeline.has_data]
    return {
        "version": VERSION,
        "cluster": today.origin.cluster or None,
        "by": by,
        "priced": prices is not None,
        "prices": prices.label if prices else None,
        "currency": (prices.currency or None) if prices else None,
        "period": {
            "source": timeline.name,
            "from": written_time(times_s[0]),
            "to": written_time(times_s[-1]),
            "askedHours": round((question.period[1] - question.period[0]) / 3600, 2),
            "hours": round(float(timeline.hours.sum()), 2),
            "gapHours": round(float(books.gap_hours.sum()), 2),
            "gapCost": money(float(books.hourly @ books.gap_hours)) if prices else None,
            "counted": bool(counted.hours),
        },
        "teams": [{"name": name or None} | entry(rows[name]) for name in names],
        "notBooked": {"cardHours": money(free_hours), "cost": money(free_cost) if prices else None},
        "total": entry(booked + np.array([0, free_cost, 0, 0])),
        "warnings": [*warnings, *timeline.warnings],
    }


class _Books:
    """Each team's row has its `_FIELDS`."""

    def __init__(self, timeline: Timeline, counted: Counted) -> None:
        self._timeline, self._counted = timeline, counted
        # A gap is taken to be like the moments on either side of it.
        at, self.gap_hours = np.flatnonzero(timeline.has_data), np.zeros(len(timeline.times_s))
        halves = (np.diff(at) - 1) * timeline.step_s / 3600 / 2
        self.gap_hours[at[:-1]] += halves
        self.gap_hours[at[1:]] += halves
        self.hours: Floats = timeline.hours + self.gap_hours
        counts = {as_kind(key): each.count for key, each in timeline.series.items()}
        by_kind = hourly_by_kind(counts, timeline.times_s, {})
        self.hourly: Floats = np.sum(list(by_kind.values()), axis=0)
        self.cards: Floats = np.sum([n * kind.cards for kind, n in counts.items()], axis=0)
        self._card_hourly = {
            kind: by_kind[kind] / np.maximum(n * kind.cards, 1) for kind, n in counts.items()
        }
        gpu_cost = sum(float(by_kind[kind] @ self.hours) for kind in counts if kind.cards)
        self._mean_hourly = gpu_cost / max(float(self.cards @ self.hours), 1e-9)
        self.rows: dict[_Team, Floats] = defaultdict(lambda: np.zeros(len(_FIELDS)))
        self._sampled: dict[_Team, Floats] = defaultdict(lambda: np.zeros(len(_FIELDS)))
        """The part of each row that `serve` has counted too."""
        self._in_gaps: dict[str, float] = defaultdict(float)

    def enter(self, teams: Teams) -> None:
        self._enter_held(teams.booked(), BOOKED)
        self._enter_held(teams.idle(), IDLE)
        for team, at, cards in teams.used():
            if team in self.rows:
                self.rows[team][USED] += cards @ self.hours[at]
        self._follow_the_counter()

    def _enter_held(self, found: Iterable[Held], field: int) -> None:
        for each in found:
            amounts = {field: each.cards}
            if field == BOOKED:
                kind = as_kind(self._timeline.class_of[each.node])
                amounts[COST] = each.cards * self._card_hourly[kind][each.at]
            is_counted = self._counted.covered[each.at] & each.is_gpuctls
            hours = self.hours[each.at]
            for key, amount in amounts.items():
                self.rows[each.team][key] += amount @ hours
                self._sampled[each.team][key] += amount[is_counted] @ hours[is_counted]
            if field == BOOKED:
                gap_hours = self.gap_hours[each.at]
                self._in_gaps[each.team[0]] += float(each.cards[is_counted] @ gap_hours[is_counted])

    def _follow_the_counter(self) -> None:
        counted: dict[str, Floats] = {}
        for (namespace, _), hours in self._counted.hours.items():
            counted[namespace] = counted.get(namespace, 0) + hours
        sampled: dict[str, dict[_Team, Floats]] = defaultdict(dict)
        for team, row in self._sampled.items():
            sampled[team[0]][team] = row
        for namespace, hours in counted.items():
            total = self._card_hours(namespace, hours)
            if (seen := sum(row[BOOKED] for row in sampled[namespace].values())) > 1e-9:
                for team, row in sampled[namespace].items():
                    self.rows[team] += row * (total / seen - 1)
            elif total:  # its pods came and went between the samples
                self.rows[namespace,] += total, total * self._mean_hourly, 0, 0

    def _card_hours(self, namespace: str, hours: Floats) -> float:
        """Where a replica's count was lost in a gap, the samples on either side may say more."""
        total = float(hours.sum())
        if not self._counted.has_lost_some:
            return total
        by_gaps = (self.gap_hours > 0) | ~self._timeline.has_data
        step_hours, gap_hours = self._timeline.hours[by_gaps].sum(), self.gap_hours.sum()
        expected = self._in_gaps[namespace] * (1 + step_hours / max(gap_hours, 1e-9))
        return total + max(float(expected - hours[by_gaps].sum()), 0)


def _by_last(rows: dict[_Team, Floats], by: str) -> dict[str, Floats]:
    """By namespace, or by a label's value across the namespaces."""
    found: dict[str, Floats] = {}
    for team, row in rows.items():
        name = team[0] if by == "namespace" else "".join(team[1:])
        found[name] = found.get(name, 0) + row
    return found


def _by_queue(rows: dict[_Team, Floats], counted: Counted) -> dict[str, Floats]:
    """A namespace that has changed its queue is divided as it was counted."""
    queues: dict[str, dict[str, float]] = defaultdict(dict)
    for (namespace, queue), hours in counted.hours.items():
        if total := float(hours.sum()):
            queues[namespace][queue] = total
    found: dict[str, Floats] = {}
    for (namespace,), row in rows.items():
        parts = queues[namespace] or {"": 1}
        for queue, part in parts.items():
            found[queue] = found.get(queue, 0) + row * part / sum(parts.values())
    return found
