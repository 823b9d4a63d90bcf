"""A plan over a period: what the fleet cost, and what it could have if it had followed the demand.

Planning every moment would take too long. So the most unlike moments are planned for real, and
each other moment gets a fleet between those planned for the next lower and higher demand.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import date

import numpy as np

from gpuctl.core.ledger.arrays import Floats
from gpuctl.inputs.history.model import History
from gpuctl.inputs.prices.commitments import bill
from gpuctl.inputs.prices.model import HOURS_A_MONTH
from gpuctl.objects.capacity import COMMITTED, SPOT
from gpuctl.objects.meta import Json
from gpuctl.planner.carry_out import applied
from gpuctl.planner.costs import money
from gpuctl.planner.demand import Demand
from gpuctl.planner.fleet import Terms
from gpuctl.planner.greedy import emptied_commitments
from gpuctl.planner.market import Pricing
from gpuctl.planner.node_kinds import NodeKind, as_kind, day_of, fleet_hourly, kind_of, written_time
from gpuctl.planner.search import Limits
from gpuctl.planner.solving import Tell, fleet_of, solve
from gpuctl.scheduling.move_rules import MODEL, same_model

_MOST_PLANNED, _LEAST_PLANNED, _NODES_IN_ALL = 24, 5, 3000
_TIMELINE_POINTS = 120


def price_period(
    history: History, pricing: Pricing, terms: Terms, limits: Limits, tell: Tell
) -> Json:
    pricing.tariffs.require([each.node for each in history.nodes.values()], history.warnings)
    at = np.flatnonzero(history.hours)
    times_s, hours = history.times_s[at], history.hours[at]
    actual = {as_kind(key): each.count[at] for key, each in history.nodes.items()}
    held = {as_kind(key): each.cards_held[at] for key, each in history.nodes.items()}
    pool_of = _Pools(merged=MODEL in terms.allow)
    demand = _summed(held, pool_of)
    spent = _summed({k: n * _usual_hourly(k) for k, n in actual.items()}, pool_of)

    most = max(
        min(
            _NODES_IN_ALL // max(int(np.sum(list(actual.values()), axis=0).max()), 1), _MOST_PLANNED
        ),
        _LEAST_PLANNED,
    )
    features, needs = _features(demand, spent), dict[int, Counter[NodeKind]]()
    chosen = _most_unlike(features, most)
    share = replace(limits, max_moves=None, steps=limits.steps // (4 * len(chosen)))
    for number, moment in enumerate(chosen, 1):
        tell(f"planning moment {number} of {len(chosen)}")
        needs[moment] = _needed(history, int(at[moment]), pricing, terms, share)

    needed = _estimated(needs, demand, pool_of, len(at))
    billed = {
        kind: count for kind, count in needed.items() if kind.tariff.capacity_type not in COMMITTED
    }
    # Nothing is claimed from nodes with no GPU, whose pods the series may not show.
    billed |= {
        k: n for k, n in actual.items() if not k.model or k.tariff.capacity_type in COMMITTED
    }
    cost = fleet_hourly(actual, times_s, pricing.shares)
    possible = np.minimum(fleet_hourly(billed, times_s, pricing.shares), cost)
    peaks = {pool: int(each.argmax()) for pool, each in demand.items()}
    fixed = {
        k: np.full(len(at), n[peaks[pool_of(k)]])
        if k.model and k.tariff.capacity_type not in COMMITTED
        else n
        for k, n in billed.items()
    }
    saving, by_model = float((cost - possible) @ hours), _summed(held, _Pools(merged=False))
    cards = np.sum([np.zeros(len(at)), *by_model.values()], axis=0)
    return {
        "source": history.source,
        "from": written_time(times_s[0]),
        "to": written_time(times_s[-1]),
        "askedHours": history.asked_hours and round(history.asked_hours, 2),
        "hours": round(float(hours.sum()), 2),
        "gapHours": round(
            max(float(times_s[-1] - times_s[0]) / 3600 - float(hours[:-1].sum()), 0), 2
        ),
        "moments": len(at),
        "plannedMoments": len(chosen),
        "cost": money(float(cost @ hours)),
        "possibleCost": money(float(possible @ hours)),
        "fixedFleetCost": money(float(fleet_hourly(fixed, times_s, pricing.shares) @ hours)),
        "saving": money(saving),
        "monthlySaving": money(saving / float(hours.sum()) * HOURS_A_MONTH),
        "cardsHeld": _range(cards, hours),
        "hourly": _range(cost, hours),
        "possibleHourly": _range(possible, hours),
        "waitingPods": _range(history.waiting_pods[at], hours),
        "byModel": [
            {"model": m, "cardsHeld": _range(by_model[m], hours)} for m in sorted(by_model)
        ],
        "reserve": _worth_reserving(needed, actual, hours, pricing, day_of(times_s[-1])),
        "timeline": [
            {"time": written_time(times_s[part[0]])}
            | {
                name: money(float(np.average(each[part], weights=hours[part])))
                for name, each in (
                    ("hourly", cost),
                    ("possibleHourly", possible),
                    ("cardsHeld", cards),
                )
            }
            for part in np.array_split(np.arange(len(at)), min(_TIMELINE_POINTS, len(at)))
        ],
    }


def _range(values: Floats, hours: Floats) -> Json:
    figures = values.min(), np.average(values, weights=hours), values.max()
    return {k: money(float(v)) for k, v in zip(("trough", "mean", "peak"), figures, strict=True)}


def _usual_hourly(kind: NodeKind) -> float:
    tariff = kind.tariff
    return tariff.hourly or next((row.hourly for row in tariff.commitments), 0)


class _Pools:
    """Names the nodes between which pods may move: those of one model, or all if `merged`."""

    def __init__(self, *, merged: bool) -> None:
        self._merged, self._models = merged, list[str]()

    def __call__(self, kind: NodeKind) -> str:
        if self._merged and kind.model:
            return "any"
        if not any(same_model(each, kind.model) for each in self._models):
            self._models.append(kind.model)
        return next(each for each in self._models if same_model(each, kind.model))


def _summed(series: Mapping[NodeKind, Floats], pool_of: _Pools) -> dict[str, Floats]:
    """By pool, without the nodes that have no GPU."""
    sums: dict[str, Floats] = {}
    for kind, values in series.items():
        if kind.model:
            sums[pool_of(kind)] = sums.get(pool_of(kind), 0) + values
    return sums


def _features(demand: Mapping[str, Floats], spent: Mapping[str, Floats]) -> Floats:
    """``[moment, pool]``: the demand, in about the money that it takes."""
    columns = [
        each * max(spent[pool].sum(), 1e-9) / max(each.sum(), 1e-9) for pool, each in demand.items()
    ]
    return np.array(columns).T


def _most_unlike(features: Floats, most: int) -> list[int]:
    """The peak, and then always the moment that is farthest from those chosen."""
    if len(features) <= most:
        return list(range(len(features)))
    chosen = [int(features.sum(axis=1).argmax())]
    distances = np.full(len(features), np.inf)
    while len(chosen) < most:
        distances = np.minimum(distances, np.abs(features - features[chosen[-1]]).sum(axis=1))
        if distances.max() < 1e-9:
            break
        chosen.append(int(distances.argmax()))
    # Equal demand may be laid out in different ways, so spare turns go to other times.
    evenly = np.linspace(0, len(features) - 1, min(most - len(chosen), 4)).astype(int).tolist()
    return list(dict.fromkeys(chosen + evenly))


def _needed(
    history: History, moment: int, pricing: Pricing, terms: Terms, limits: Limits
) -> Counter[NodeKind]:
    """The nodes that the pods of that moment need. A committed one counts only if it is needed."""
    dump, snapshot = history.cluster_at(moment)
    snapshot.keep_untranslated()
    snapshot.kept_nodes |= {
        n.name: "as having no GPU" for n in snapshot.ledger.nodes() if not n.cards
    }
    market = pricing.market(dump, snapshot, day_of(history.times_s[moment]))
    fleet = fleet_of(Demand.of_running(dump, snapshot), market, terms)
    sim = applied(fleet, solve(fleet, limits, lambda _: None, proves=False).answer.plan)
    freed = set(emptied_commitments(sim))
    nodes = (
        node
        for node in sim.ledger.nodes()
        if node.name not in freed and node.name not in snapshot.unseen_nodes
    )
    return Counter(kind_of(pricing.tariffs, node) for node in nodes)


def _estimated(
    needs: Mapping[int, Counter[NodeKind]],
    demand: Mapping[str, Floats],
    pool_of: _Pools,
    moments: int,
) -> dict[NodeKind, Floats]:
    """The nodes for every moment. Of two plans for one demand, the dearer counts."""
    kinds: dict[str, list[NodeKind]] = defaultdict(list)
    for kind in dict.fromkeys(kind for each in needs.values() for kind in each if kind.model):
        kinds[pool_of(kind)].append(kind)
    found: dict[NodeKind, Floats] = {}
    for pool, own in kinds.items():
        held, prices = demand.get(pool, np.zeros(moments)), np.array(list(map(_usual_hourly, own)))
        plans = {moment: np.array([need[k] for k in own], float) for moment, need in needs.items()}
        by_cost = sorted(plans, key=lambda moment: float(plans[moment] @ prices))
        by_level = {round(float(held[moment]), 6): plans[moment] for moment in by_cost}
        levels = np.array(sorted(by_level))
        counts = np.array([by_level[level] for level in levels.tolist()])
        between = np.array([np.interp(held, levels, column) for column in counts.T]).T
        between *= np.maximum(held / max(levels[-1], 1e-9), 1)[:, None] if levels[-1] else 1
        between = np.ceil(between - 1e-6)
        upper = counts[np.minimum(np.searchsorted(levels, held - 1e-6), len(levels) - 1)]
        is_cheaper = (upper @ prices < between @ prices) & (held <= levels[-1] + 1e-6)
        estimate = np.where(is_cheaper[:, None], upper, between)
        for moment, plan in plans.items():
            estimate[moment] = plan
        found |= dict(zip(own, estimate.T, strict=True))
    return found


def _worth_reserving(
    needed: Mapping[NodeKind, Floats],
    actual: Mapping[NodeKind, Floats],
    hours: Floats,
    pricing: Pricing,
    day: date,
) -> list[Json]:
    """A node is worth reserving if it is needed for more of the time than the two prices' ratio."""
    by_type: dict[tuple[str, str], list[NodeKind]] = defaultdict(list)
    for kind in dict.fromkeys((*needed, *actual)):
        if kind.model and kind.tariff.capacity_type != SPOT:
            by_type[kind.tariff.type, kind.tariff.region].append(kind)
    entries = []
    for (name, _), kinds in sorted(by_type.items()):
        counts = np.sum([needed.get(kind, 0 * hours) for kind in kinds], axis=0)
        parts = [
            float(hours[counts >= n].sum() / hours.sum()) for n in range(1, int(counts.max()) + 1)
        ]
        now = bill(
            [(k.tariff, int(actual[k][-1])) for k in kinds if k in actual], day, pricing.shares
        )
        tariff = kinds[0].tariff
        entry: Json = {
            "type": name,
            "alwaysNeeded": int(counts.min()),
            "peak": int(counts.max()),
            "committed": sum(c.nodes for c in now.charges if c.committed) + now.unused.total(),
            "hourly": tariff.hourly,
            "reservedHourly": tariff.reserved_hourly,
            "worthReserving": None,
            "monthlySaving": None,
        }
        if tariff.hourly and tariff.reserved_hourly is not None:
            gains = [
                g for part in parts if (g := part * tariff.hourly - tariff.reserved_hourly) > 1e-9
            ]
            entry |= {
                "worthReserving": len(gains),
                "monthlySaving": money(sum(gains) * HOURS_A_MONTH),
            }
        entries.append(entry)
    return entries
