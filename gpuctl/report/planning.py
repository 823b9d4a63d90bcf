"""A plan in sentences and grids, for the terminal, the page and CSV alike."""

from collections import defaultdict

from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases
from gpuctl.report.grids import Cell, Grid
from gpuctl.text import counted

HOURS_A_MONTH = 730
_STEPS = {"idle": "Remove idle nodes", "pack": "Pack as requested", "share": "Share and right-size"}


def amount(plan: Json, value: float, *, whole: bool = False) -> str:
    """Money, or a number of cards if there are no prices."""
    if not plan["priced"]:
        return f"{round(value, 1):,g}"
    sign, figures = plan["currency"] or "", f"{abs(value):,.{0 if whole else 2}f}"
    written = f"{figures} {sign}" if sign[-1:].isalpha() else f"{sign}{figures}"
    return "-" * (round(value, 2) < 0) + written


def rate(plan: Json, value: float) -> str:
    unit = " an hour" if plan["priced"] else " card" + "s" * (value != 1)
    return amount(plan, value) + unit


def headline(report: Json) -> str:
    plan = report["plan"]
    now, planned = plan["hourlyCost"]["now"], plan["hourlyCost"]["planned"]
    change = abs(now - planned)
    if change < 1e-6:
        return f"The plan keeps the cost at {rate(plan, now)}."
    size = rate(plan, change)
    if plan["priced"]:
        size = f"{amount(plan, change * HOURS_A_MONTH, whole=True)} a month"
    size += f" ({change / now:.0%})" if now else ""
    verb = "saves" if planned < now else "adds"
    return f"The plan {verb} {size}: from {amount(plan, now)} to {rate(plan, planned)}."


def findings(report: Json) -> list[str]:
    plan = report["plan"]
    cost, added = plan["hourlyCost"], sum(each["count"] for each in plan["add"])
    waited = sum(p["state"] == "placed" and "movedFrom" not in p for p in report["pods"])
    changes = [
        f"{verb} {counted(number, noun)}"
        for verb, number, noun in (
            ("removes", len(plan["remove"]), "node"),
            ("adds", added, "node"),
            ("moves", len(plan["moves"]), "pod"),
            ("resizes", len(plan["resize"]), "workload"),
            ("places", waited, "waiting pod"),
        )
        if number
    ]
    *others, last = changes or ["changes nothing"]
    lines = [f"It {' and '.join(filter(None, (', '.join(others), last)))}."]
    if left := len(plan["unplaced"]):
        proof = "; the nodes allowed cannot suffice for them all" * plan["cannotSuffice"]
        lines.append(f"It leaves out {counted(left, 'waiting pod')}{proof}.")
    if cost["planned"] - cost["lowerBound"] < 1e-6:
        lines.append("No fleet that holds the same pods costs less.")
    else:
        lines.append(
            f"No fleet that holds the same pods costs less than {rate(plan, cost['lowerBound'])}."
        )
    if (steered := cost["unsteered"] - cost["planned"]) > 1e-6:
        lines.append(
            f"Each pod must go to its planned card; left to a scheduler that spreads them, the "
            f"fleet needs {rate(plan, steered)} more."
        )
    if plan["resize"]:
        lines.append("Sharing needs gpuctl on those nodes, and goes by memory alone, not compute.")
    if survive := plan["survive"]:
        lost = len({each["pod"] for each in survive["unsaved"]})
        but = f", but for {counted(lost, 'pod')}" * bool(lost)
        lines.append(f"It survives the loss of any one {survive['key']}{but}.")
        lines += map(phrases.settled_by, survive.get("unknown", ()))
    for model, number in plan["lackingSpareGpus"].items():
        lines.append(f"The caps leave it short of {counted(number, 'spare card')} of {model}.")
    if any(pod["state"] == "placed" and "unknown" in pod for pod in report["pods"]):
        lines.append("Some pods fit only if rules that the input does not settle allow it.")
    lines += map(phrases.settled_by, plan.get("unknown", ()))
    if plan["cutShort"]:
        lines.append("The search used up its budget; a larger --effort may find more.")
    if not plan["priced"]:
        lines.append("There are no prices, so a card costs 1; give yours with --prices FILE.")
    return lines


def actions(plan: Json) -> list[str]:
    """The most money first."""
    return [
        f"{each['action'].capitalize()} {each['count']:,} x {_type(each)}"
        + f" in the pool {each['pool']}" * bool(each["pool"])
        + f": {'saves' if each['action'] == 'remove' else 'costs'} {rate(plan, each['hourly'])}"
        for each in plan["actions"]
    ]


def _type(entry: Json) -> str:
    usual = entry["capacityType"] == "on-demand"
    return f"{entry['type']}" if usual else f"{entry['type']} ({entry['capacityType']})"


def _cost(plan: Json) -> str:
    return "hourly" if plan["priced"] else "cost"


def steps(plan: Json) -> Grid:
    rows: list[tuple[Cell, ...]] = [
        (
            _STEPS[each["step"]],
            grids.Money(each["hourlySaving"]),
            grids.Money(each["hourly"]),
            len(each["remove"]),
            sum(entry["count"] for entry in each["add"]),
            each["podsDisrupted"],
        )
        for each in plan["steps"]
    ]
    header = ("step", "saves", _cost(plan), "nodes removed", "added", "pods disrupted")
    return Grid("Step by step; each includes those above it", header, rows)


def purchases(plan: Json) -> Grid:
    rows: list[tuple[Cell, ...]] = [
        (
            _type(each),
            each["count"],
            grids.Money(each["hourly"] * each["count"]),
            each["zone"] or "",
            each["like"] or "",
        )
        for each in plan["add"]
    ]
    return Grid("Add", ("type", "nodes", _cost(plan), "zone", "like"), rows)


def before_and_after(plan: Json, by: str) -> Grid:
    """`by` is pool or zone."""
    rows: list[tuple[Cell, ...]] = [
        (
            each["name"] or "(none)",
            *(each[when][key] for key in ("nodes", "gpus") for when in ("now", "planned")),
            *(grids.Money(each[when]["hourly"]) for when in ("now", "planned")),
        )
        for each in plan[f"by{by.capitalize()}"]
    ]
    names = (
        f"{key} {when}" for key in ("nodes", "cards", _cost(plan)) for when in ("now", "planned")
    )
    return Grid(
        f"By {by}",
        (by, *names),
        rows if by == "pool" or any(e["name"] for e in plan["byZone"]) else [],
    )


def teams(plan: Json) -> Grid:
    split = plan["byTeam"]
    entries = [*split["teams"], {"name": "(idle)"} | split["idle"]]
    rows: list[tuple[Cell, ...]] = [
        (each["name"] or "(none)", grids.Money(each["now"]), grids.Money(each["planned"]))
        for each in entries
    ]
    by = split["by"].removeprefix("label:")
    return Grid(f"Cost by {by}", (by, f"{_cost(plan)} now", f"{_cost(plan)} planned"), rows)


def sizes(plan: Json) -> list[Grid]:
    def rows(entries: list[Json]) -> list[tuple[Cell, ...]]:
        return [
            (
                *(each[key] for key in ("workload", "fromMiB", "peakMiB", "memoryMiB")),
                f"{each['measuredPods']} of {each['replicas']}"
                + f", and {each['replacedPods']} replaced" * bool(each["replacedPods"]),
                *([each["code"]] if "code" in each else []),
            )
            for each in entries
        ]

    header = ("workload", "from MiB", "peak MiB", "to MiB", "pods measured")
    return [
        Grid("Resize", header, rows(plan["resize"])),
        Grid(
            "Could be resized, but must not be disturbed", (*header, "why"), rows(plan["heldBack"])
        ),
    ]


def unsaved(plan: Json) -> list[tuple[str, list[str]]]:
    pods: dict[str, list[str]] = defaultdict(list)
    for each in plan["survive"]["unsaved"] if plan["survive"] else ():
        pods[f"without {each['value']}, {each['reason']}"].append(each["pod"])
    return list(pods.items())


def figures(report: Json) -> Grid:
    """One table of all the page's figures. A cost is for an hour."""
    plan = report["plan"]
    cost, split = plan["hourlyCost"], plan["byTeam"]
    header = ("section", "name", "hourly now", "hourly planned", "nodes now", "nodes planned")
    header2 = ("cards now", "cards planned", "nodes removed", "nodes added", "pods disrupted")
    rows: list[dict[str, Cell]] = []

    def row(
        section: str, name: str | None, now: float | None, planned: float | None, **more: Cell
    ) -> None:
        first = dict(zip(header, (section, name or "(none)", now, planned), strict=False))
        rows.append(first | {key.replace("_", " "): value for key, value in more.items()})

    row("total", "fleet", cost["now"], cost["planned"])
    row("total", "lower bound", None, cost["lowerBound"])
    row("total", "unsteered", None, cost["unsteered"])
    for each in plan["steps"]:
        added = sum(entry["count"] for entry in each["add"])
        counts = {"nodes_removed": len(each["remove"]), "nodes_added": added}
        row(
            "step",
            each["step"],
            cost["now"],
            each["hourly"],
            **counts,
            pods_disrupted=each["podsDisrupted"],
        )
    for each in plan["actions"]:
        name = " ".join(filter(None, (_type(each), each["pool"])))
        if each["action"] == "remove":
            row("remove", name, each["hourly"], 0, nodes_removed=each["count"])
        else:
            row("add", name, 0, each["hourly"], nodes_added=each["count"])
    for by in ("pool", "zone"):
        for each in plan[f"by{by.capitalize()}"]:
            now, planned = each["now"], each["planned"]
            counts = {"nodes_now": now["nodes"], "nodes_planned": planned["nodes"]}
            counts |= {"cards_now": now["gpus"], "cards_planned": planned["gpus"]}
            row(by, each["name"], now["hourly"], planned["hourly"], **counts)
    for each in split["teams"]:
        row("team", each["name"], each["now"], each["planned"])
    row("idle", "idle", split["idle"]["now"], split["idle"]["planned"])
    return Grid("Plan", header + header2, [tuple(map(each.get, header + header2)) for each in rows])
