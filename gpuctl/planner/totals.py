"""The reports of several clusters, added up."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gpuctl.objects.meta import Json
from gpuctl.planner.costs import money

_JOINED = (
    "remove",
    "add",
    "moves",
    "resize",
    "heldBack",
    "unplaced",
    "adopt",
    "actions",
    "standby",
)
_OF_PERIODS = ("cost", "possibleCost", "saving", "monthlySaving")


def added_up(reports: Sequence[Json]) -> Json:
    """`clusters` has each whole report. Names may repeat, so each entry says whose it is."""
    plans = [report["plan"] for report in reports]

    def joined(lists: Iterable[list[object]]) -> list[object]:
        return [
            each | {"cluster": plan["cluster"]} if isinstance(each, dict) else each
            for plan, entries in zip(plans, lists, strict=True)
            for each in entries
        ]

    def total(figures: Iterable[float | None]) -> float | None:
        known = list(figures)
        return None if None in known else money(sum(filter(None, known)))

    periods = [plan["period"] for plan in plans]
    plan: Json = {
        "cluster": None,
        "priced": plans[0]["priced"],
        "currency": plans[0]["currency"],
        "hourlyCost": {k: total(p["hourlyCost"][k] for p in plans) for k in plans[0]["hourlyCost"]},
        "further": _merged((each for p in plans for each in p["further"]), "allow", "hourlySaving"),
        "blockers": _merged((each for p in plans for each in p["blockers"]), "code", "hourly"),
        "period": {k: total(p[k] for p in periods) for k in _OF_PERIODS} if all(periods) else None,
    }
    return {
        "version": reports[0]["version"],
        "clusters": list(reports),
        "plan": plan | {key: joined(each[key] for each in plans) for key in _JOINED},
        **{key: joined(each[key] for each in reports) for key in ("nodes", "pods")},
        "warnings": [f"{r['plan']['cluster']}: {line}" for r in reports for line in r["warnings"]],
    }


def _merged(entries: Iterable[Json], name: str, amount: str) -> list[Json]:
    alike: dict[str, list[Json]] = defaultdict(list)
    for each in entries:
        alike[each[name]].append(each)
    merged = []
    for first, *others in alike.values():
        entry = dict(first)
        for key in entry.keys() & {amount, "pods", "owners"}:
            for other in others:
                entry[key] = None if entry[key] is None else entry[key] + other[key]
        merged.append(entry)
    return sorted(merged, key=lambda each: -(each[amount] or 0))
