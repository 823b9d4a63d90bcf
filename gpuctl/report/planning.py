"""A plan in sentences, and its plainest tables, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuctl.inputs.prices.model import HOURS_A_MONTH
from gpuctl.objects.meta import Json
from gpuctl.report import phrases
from gpuctl.report.grids import Cell, Grid
from gpuctl.text import counted, listed

_STEPS = {"idle": "Remove idle nodes", "pack": "Pack as requested", "share": "Share and right-size"}


def amount(plan: Json, value: float, *, whole: bool = False) -> str:
    """Money, or a number of cards if there are no prices."""
    if not plan["priced"]:
        return f"{round(value, 1):,g}"
    sign, figures = plan["currency"] or "", f"{abs(value):,.{0 if whole else 2}f}"
    written = f"{figures} {sign}" if sign[-1:].isalpha() else f"{sign}{figures}"
    return f"-{written}" if round(value, 2) < 0 else written


def rate(plan: Json, hourly: float) -> str:
    if plan["priced"]:
        return f"{amount(plan, hourly)} an hour"
    return amount(plan, hourly) + (" card" if hourly == 1 else " cards")


def a_month(plan: Json, hourly: float) -> str:
    if not plan["priced"]:
        return rate(plan, hourly)
    return f"{amount(plan, hourly * HOURS_A_MONTH, whole=True)} a month"


def unit(plan: Json) -> str:
    """For the heading of a column of `monthly` figures."""
    return f"{plan['currency'] or 'money'} a month" if plan["priced"] else "cards"


def monthly(plan: Json, hourlies: Sequence[float], total: float | None = None) -> list[float]:
    """Whole amounts a month, rounded so that they add up to their rounded total."""
    if not plan["priced"]:
        return [round(each, 2) if each % 1 else int(each) for each in hourlies]
    return list(rounded_to_add_up([each * HOURS_A_MONTH for each in hourlies], total))


def rounded_to_add_up(exact: Sequence[float], total: float | None = None) -> list[int]:
    """Whole numbers whose sum is the rounded total."""
    rounded = [round(each) for each in exact]
    lacking = round(sum(exact) if total is None else total) - sum(rounded)
    step = 1 if lacking > 0 else -1
    order = sorted(range(len(exact)), key=lambda n: (not exact[n], step * (rounded[n] - exact[n])))
    for n in order[: abs(lacking)]:
        rounded[n] += step
    return rounded


def month_of(plan: Json, hourly: float) -> float:
    return monthly(plan, [hourly])[0]


def monthly_saving(plan: Json) -> float:
    """The difference of the two figures that the reader sees."""
    cost = plan["hourlyCost"]
    return round(month_of(plan, cost["now"]) - month_of(plan, cost["planned"]), 2)


def headline(report: Json) -> str:
    plan = report["plan"]
    return _of_period(report) if plan["period"] else of_today(report)


def of_today(report: Json) -> str:
    plan, clusters = report["plan"], report.get("clusters", [report])
    now, planned = plan["hourlyCost"]["now"], plan["hourlyCost"]["planned"]
    is_trace = clusters[0]["plan"]["assumptions"]["demand"] == "trace"
    when = "At the trace's busiest moment" if is_trace else "At this moment's demand"
    if len(clusters) > 1:
        when += f" in {len(clusters)} clusters"
    if ignored := sum(len(each["plan"]["ignored"]) for each in clusters):
        when += f", without {counted(ignored, 'waiting pod')}"
    if (change := abs(now - planned)) < 1e-6:
        return f"{when}, the plan keeps the cost at {rate(plan, now)}."
    size = rate(plan, change)
    if plan["priced"]:
        size = f"{amount(plan, abs(monthly_saving(plan)), whole=True)} a month"
    size += f" ({change / now:.0%})" if now else ""
    verb = "saves" if planned < now else "adds"
    return f"{when}, the plan {verb} {size}: from {amount(plan, now)} to {rate(plan, planned)}."


def total_of(plan: Json, value: float) -> str:
    """The cost of a period."""
    if plan["priced"]:
        return amount(plan, value, whole=True)
    return f"{value:,.0f} card-hours"


def _of_period(report: Json) -> str:
    plan, clusters = report["plan"], report.get("clusters", ())
    period = plan["period"]
    whose = f"{len(clusters)} clusters" if clusters else "the fleet"
    length = "the period" if clusters else phrases.duration(period["hours"] * 3600)
    first = f"Over {length}, {whose} cost {total_of(plan, period['cost'])}"
    if period["saving"] < 1e-6:
        return f"{first}, and no saving was found."
    return (
        f"{first} and could have cost {total_of(plan, period['possibleCost'])}: "
        f"{period['saving'] / period['cost']:.0%} less, or "
        f"{a_month(plan, period['monthlySaving'] / HOURS_A_MONTH)}."
    )


def findings(report: Json) -> list[str]:
    plan = report["plan"]
    lines = [of_today(report)] if plan["period"] else []
    lines += [_changes(report), *_of_waiting(report), *_of_commitments(plan), _bound(plan)]
    cost = plan["hourlyCost"]
    if (steered := cost["unsteered"] - cost["planned"]) > 1e-6:
        lines.append(
            f"Each pod must go to its planned card; left to a scheduler that spreads them, the "
            f"fleet needs {a_month(plan, steered)} more."
        )
    if any(each["unproven"] for each in plan["resize"]):
        lines.append(phrases.UNPROVEN)
    if survive := plan["survive"]:
        lost = len({each["pod"] for each in survive["unsaved"]})
        but = f", but for {counted(lost, 'pod')}" if lost else ""
        lines.append(f"It survives the loss of any one {survive['key']}{but}.")
        lines += map(phrases.settled_by, survive.get("unknown", ()))
    for model, number in plan["lackingSpareGpus"].items():
        lines.append(f"The caps leave it short of {counted(number, 'spare card')} of {model}.")
    if any(pod["state"] == "placed" and "unknown" in pod for pod in report["pods"]):
        lines.append("Some pods fit only if rules that the input does not settle allow it.")
    lines += map(phrases.settled_by, plan.get("unknown", ()))
    if plan["cutShort"] and cost["planned"] > cost["lowerBound"] + 1e-6:
        lines.append("The search used up its budget; a larger --effort may find more.")
    return lines


def joined(words: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _waited(report: Json) -> int:
    return sum(pod["state"] == "placed" and "movedFrom" not in pod for pod in report["pods"])


def _changes(report: Json) -> str:
    plan = report["plan"]
    counts = (
        ("removes", len(plan["remove"]), "node"),
        ("adds", sum(each["count"] for each in plan["add"]), "node"),
        ("adopts", len(plan["adopt"]), "node"),
        ("moves", len(plan["moves"]), "pod"),
        ("resizes", len(plan["resize"]), "workload"),
        ("places", _waited(report), "waiting pod"),
    )
    changes = [f"{verb} {counted(number, noun)}" for verb, number, noun in counts if number]
    return f"It {joined(changes) or 'changes nothing'}."


def _of_waiting(report: Json) -> Iterator[str]:
    plan, cost = report["plan"], report["plan"]["hourlyCost"]
    if extra := cost["forWaiting"]:
        words = f"Nodes that it adds or keeps for waiting pods cost {a_month(plan, extra)}"
        if (rest := cost["now"] - cost["planned"] + extra) > 1e-6:
            words += f"; without them, it saves {a_month(plan, rest)}"
        yield f"{words}."
    if left := len(plan["unplaced"]):
        why = "; the nodes allowed cannot suffice for them all" if plan["cannotSuffice"] else ""
        if plan["capsReached"]:
            why += f"; it is held to the {listed(plan['capsReached'], 2)}"
        yield f"It leaves out {counted(left, 'waiting pod')}{why}."
    if standby := plan["standby"]:
        pods, kept = (sum(each[key] for each in standby) for key in ("pods", "roomKeptFor"))
        names = listed(list(dict.fromkeys(each["workload"] for each in standby)), 3)
        yield (
            f"It keeps room for {kept:,} of {counted(pods, 'pod')} that may come, and buys none "
            f"for them: {names}."
        )


def _of_commitments(plan: Json) -> Iterator[str]:
    if not (committed := plan["commitments"]):
        return
    yield (
        f"Committed, and paid for whether used or not: {counted(committed['nodes'], 'node')} at "
        f"{a_month(plan, committed['hourly'])}"
    ) + (f", of which {committed['notRunning']:,} not running." if committed["notRunning"] else ".")
    if (freed := committed["freed"])["nodes"]:
        how = f"With {counted(freed['moves'], 'more move')}, " if freed["moves"] else ""
        until = f" before {freed['until']}" if freed["until"] else ""
        yield (
            f"{how}{len(freed['nodes']):,} of them ({counted(freed['gpus'], 'card')}, "
            f"{a_month(plan, freed['hourly'])}) can be free for other work, which saves no "
            f"cash{until}."
        )


def _bound(plan: Json) -> str:
    cost, assumed = plan["hourlyCost"], plan["assumptions"]
    terms = ["the types on offer" if assumed["buy"] else "today's nodes"]
    if plan["left"]:
        terms.append(f"{counted(len(plan['left']), 'pod')} left in place")
    if len(assumed["allow"]) < 5:
        terms.append("the rules for a safe move")
    if plan["commitments"]:
        terms.append("the commitments")
    less = "less"
    if cost["planned"] - cost["lowerBound"] > 1e-6:
        less = f"less than {a_month(plan, cost['lowerBound'])}"
    return f"Given {joined(terms)}, no fleet for these pods costs {less}."


def type_name(entry: Json) -> str:
    usual = entry["capacityType"] == "on-demand"
    return f"{entry['type']}" if usual else f"{entry['type']} ({entry['capacityType']})"


def steps(plan: Json) -> Grid:
    now = month_of(plan, plan["hourlyCost"]["now"])
    rows: list[tuple[Cell, ...]] = [
        (
            _STEPS[each["step"]] + (" (unproven)" if each.get("unproven") else ""),
            round(now - month_of(plan, each["hourly"]), 2),
            month_of(plan, each["hourly"]),
            len(each["remove"]),
            sum(entry["count"] for entry in each["add"]),
            each["podsDisrupted"],
        )
        for each in plan["steps"]
    ]
    header = ("step", "saves", "costs", "nodes removed", "added", "pods disrupted")
    return Grid(f"Step by step, in {unit(plan)}; each includes those above it", header, rows)


def purchases(plan: Json) -> Grid:
    costs = monthly(plan, [each["hourly"] * each["count"] for each in plan["add"]])
    rows: list[tuple[Cell, ...]] = [
        (type_name(each), each["count"], cost, each["zone"] or "", each["like"] or "")
        for each, cost in zip(plan["add"], costs, strict=True)
    ]
    return Grid("Add", ("type", "nodes", unit(plan), "zone", "like"), rows)


def before_and_after(plan: Json, by: str) -> Grid:
    """`by` is pool or zone."""
    entries, times = plan[f"by{by.capitalize()}"], ("now", "planned")
    costs = [monthly(plan, [each[when]["hourly"] for each in entries]) for when in times]
    rows: list[tuple[Cell, ...]] = []
    for each, now, planned in zip(entries, *costs, strict=True):
        counts = (each[when][key] for key in ("nodes", "gpus") for when in times)
        is_priced = now or planned or each["now"]["gpus"] or each["planned"]["gpus"]
        rows.append(
            (each["name"] or "(none)", *((now, planned) if is_priced else (None, None)), *counts)
        )
    sums = (sum(each[when][key] for each in entries) for key in ("nodes", "gpus") for when in times)
    rows.append(("Total", *(round(sum(each), 2) for each in costs), *sums))
    names = (f"{key} {when}" for key in ("cost", "nodes", "cards") for when in times)
    is_telling = entries and (by == "pool" or any(each["name"] for each in entries))
    return Grid(f"By {by}, in {unit(plan)}", (by, *names), rows if is_telling else [])


def teams(plan: Json) -> Grid:
    split = plan["byTeam"]
    entries = [*split["teams"], {"name": "(idle)"} | split["idle"]]

    def column(when: str) -> list[float]:
        total, idle = month_of(plan, plan["hourlyCost"][when]), month_of(plan, split["idle"][when])
        return [*monthly(plan, [each[when] for each in split["teams"]], total - idle), idle, total]

    names = [*(each["name"] or "(none)" for each in entries), "Total"]
    by = split["by"].removeprefix("label:")
    rows: list[tuple[Cell, ...]] = list(zip(names, column("now"), column("planned"), strict=True))
    return Grid(f"Cost by {by}, in {unit(plan)}", (by, "now", "planned"), rows)


def sizes(plan: Json) -> list[Grid]:
    def row(each: Json) -> tuple[Cell, ...]:
        measured = f"{each['measuredPods']} of {each['replicas']}"
        if each["replacedPods"]:
            measured += f", and {each['replacedPods']} replaced"
        keys = ("workload", "fromMiB", "peakMiB", "memoryMiB", "busyPercent", "days")
        return (*map(each.get, keys), measured)

    header = ("workload", "from MiB", "peak MiB", "to MiB", "busy %", "days", "pods measured")
    held_back = [(*row(each), each["code"]) for each in plan["heldBack"]]
    return [
        Grid("Resize", header, list(map(row, plan["resize"]))),
        Grid("Larger than measured, and not resized", (*header, "why"), held_back),
    ]


def unsaved(plan: Json) -> list[tuple[str, list[str]]]:
    pods: dict[str, list[str]] = defaultdict(list)
    for each in plan["survive"]["unsaved"] if plan["survive"] else ():
        pods[f"without {each['value']}, {each['reason']}"].append(each["pod"])
    return list(pods.items())
