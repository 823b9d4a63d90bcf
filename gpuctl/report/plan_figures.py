"""A plan's figures as one table, for CSV. A cost is for an hour."""

from collections.abc import Iterator

from gpuctl.objects.meta import Json
from gpuctl.report.grids import Cell, Grid
from gpuctl.report.planning import type_name

_HEADER = (
    *("section", "name", "hourly now", "hourly planned", "nodes now", "nodes planned"),
    *("cards now", "cards planned", "nodes removed", "nodes added", "pods disrupted"),
    *("hourly saving", "owner", "cluster"),
)
_Row = dict[str, Cell]


def figures(report: Json) -> Grid:
    cost, rows = report["plan"]["hourlyCost"], list[_Row]()
    if "clusters" in report:
        rows.append(_row("total", "all clusters", cost["now"], cost["planned"]))
    for each in report.get("clusters", [report]):
        rows += (row | {"cluster": each["plan"]["cluster"]} for row in _rows(each["plan"]))
    return Grid("Plan", _HEADER, [tuple(map(row.get, _HEADER)) for row in rows])


def _row(
    section: str, name: str | None, now: float | None, planned: float | None, **more: Cell
) -> _Row:
    first: _Row = dict(zip(_HEADER, (section, name or "(none)", now, planned), strict=False))
    return first | {key.replace("_", " "): value for key, value in more.items()}


def _rows(plan: Json) -> Iterator[_Row]:
    cost, split = plan["hourlyCost"], plan["byTeam"]
    yield _row("total", "fleet", cost["now"], cost["planned"])
    yield _row("total", "lower bound", None, cost["lowerBound"])
    yield _row("total", "unsteered", None, cost["unsteered"])
    for level in ("trough", "mean", "peak") if (period := plan["period"]) else ():
        hourly = period["hourly"][level], period["possibleHourly"][level]
        yield _row("period", level, *hourly, cards_now=period["cardsHeld"][level])
    for each in plan["steps"]:
        added = sum(entry["count"] for entry in each["add"])
        counts = {"nodes_removed": len(each["remove"]), "nodes_added": added}
        counts |= {"pods_disrupted": each["podsDisrupted"], "hourly_saving": each["hourlySaving"]}
        yield _row("step", each["step"], cost["now"], each["hourly"], **counts)
    for each in plan["actions"]:
        counts = {"nodes_removed": len(each["remove"]), "nodes_added": len(each["add"])}
        counts |= {"pods_disrupted": each["podsDisrupted"], "hourly_saving": each["hourlySaving"]}
        yield _row("action", each["title"], None, None, **counts, owner=" ".join(each["owners"]))
    for each in plan["add"]:
        yield _row(
            "add", type_name(each), 0, each["hourly"] * each["count"], nodes_added=each["count"]
        )
    for each in plan["further"]:
        yield _row("further", each["allow"], None, None, hourly_saving=each["hourlySaving"])
    for each in plan["blockers"]:
        yield _row(
            "blocker",
            each["code"],
            None,
            None,
            hourly_saving=each["hourly"],
            owner=" ".join(each["owners"]),
        )
    for each in plan["idle"]:
        yield _row("cause", each["code"], None, each["hourly"], owner=each["owner"])
    for by in ("pool", "zone"):
        for each in plan[f"by{by.capitalize()}"]:
            now, planned = each["now"], each["planned"]
            counts = {"nodes_now": now["nodes"], "nodes_planned": planned["nodes"]}
            counts |= {"cards_now": now["gpus"], "cards_planned": planned["gpus"]}
            yield _row(by, each["name"], now["hourly"], planned["hourly"], **counts)
    for each in split["teams"]:
        yield _row("team", each["name"], each["now"], each["planned"])
    yield _row("idle", "idle", split["idle"]["now"], split["idle"]["planned"])
