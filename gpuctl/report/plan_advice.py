"""What a plan assumes, what to do, what is left to gain, and its period."""

from collections import defaultdict
from collections.abc import Iterator

from gpuctl.inputs.prices.model import HOURS_A_MONTH
from gpuctl.objects.meta import Json
from gpuctl.report import phrases
from gpuctl.report.grids import Cell, Grid, Money
from gpuctl.report.planning import (
    a_month,
    joined,
    month_of,
    monthly,
    monthly_saving,
    total_of,
    unit,
)
from gpuctl.text import counted, listed

_RISKS = {
    "model": ("keep their GPU model", "Pods may run on another GPU model"),
    "arch": ("keep their CPU architecture", "Pods may run on another CPU architecture"),
    "spot": ("stay off spot nodes", "Pods may run on spot nodes"),
    "spread": ("keep their service's spread", "Services may have fewer zones and nodes"),
    "stateful": ("", "A StatefulSet's only pod may be restarted"),
}
_CAUSES = {
    "local-data": "Pods with data on the node",
    "job": "Running jobs",
    "no-owner": "Pods with no controller",
    "do-not-disrupt": "Pods marked against disruption",
    "disruption-budget": "Disruption budgets",
    "unknown-owner": "Pods of an unknown operator",
    "unknown": "Rules that the input does not settle",
    "unreadable": "Unreadable requests",
    "stateful": "A StatefulSet's only pod",
    "node-kept": "Nodes marked to stay",
    "committed": "Committed nodes",
    "autoscaled": "Room for an autoscaler's maximum",
    "cron-job": "Room for a CronJob",
    "suspended": "Room for suspended jobs",
    "gated": "Room for gated pods",
    "refused": "Room for pods that a quota or a claim holds back",
    "group": "Room for an incomplete group",
    "taint": "Room for pods that lack a toleration",
    "reserve": "Spare room",
    "spread": "Services' spread",
    "pod-rules": "Rules between pods",
    "host": "CPU or memory runs out first",
    "busy": "Compute runs out before memory",
    "max-moves": "The limit on moves",
    "remainder": "No smaller node is on offer",
}


def assumptions(plan: Json) -> list[str]:
    assumed, period = plan["assumptions"], plan["period"]
    if period:
        lines = list(_of_period(period))
    elif assumed["demand"] == "trace":
        lines = [
            "The fleet holds every moment of the trace, and is paid for all month (730 hours)."
        ]
    else:
        lines = [
            "Demand stays as it is now for a month of 730 hours; --prometheus prices a real one."
        ]
    if plan["ignored"]:
        lines.append(
            f"Nothing is planned for {counted(len(plan['ignored']), 'waiting pod')} (--no-waiting)."
        )
    kept = [words for risk, (words, _) in _RISKS.items() if words and risk not in assumed["allow"]]
    lines += [f"Running pods {joined(kept)}."] if kept else []
    lines += [f"{_RISKS[risk][1]} (--allow {risk})." for risk in assumed["allow"]]
    if not plan["priced"]:
        lines.append("There are no prices, so a card costs 1; give yours with --prices FILE.")
    else:
        unpriced = assumed["unpricedNodes"]
        but = f", which leave out {counted(unpriced, 'node')} with no GPU" if unpriced else ""
        lines.append(f"Prices are those of {assumed['prices']}{but}. Only cash counts as a saving.")
    limits = [
        not assumed["buy"] and "no node is added",
        assumed["maxMoves"] is not None
        and f"it moves at most {counted(assumed['maxMoves'], 'pod')}",
        assumed["sparePercent"] and f"{assumed['sparePercent']}% of the cards stay empty",
    ]
    if asked := [each for each in limits if each]:
        lines.append(f"As asked, {joined(asked)}.")
    if plan["resize"]:
        days = assumed["measuredDays"]
        over = f"{days:g} days" if days else "a period that the data does not state"
        lines.append(
            f"Sizes are peaks over {over}, plus {assumed['headroomPercent']}%. No card is planned "
            f"above {assumed['maxBusyPercent']}% of measured compute."
        )
    return lines


def how_much_data(period: Json) -> str:
    had = phrases.duration(period["hours"] * 3600)
    words = f"There were {had} of data, from {period['from'][:10]} to {period['to'][:10]}"
    if (asked := period["askedHours"]) and period["hours"] < 0.99 * asked:
        words += f", of the {phrases.duration(asked * 3600)} asked for"
    if period["gapHours"] >= 0.01 * period["hours"]:
        words += f", with gaps of {phrases.duration(round(period['gapHours'] * 3600))}"
    return f"{words} ({period['source']})."


def _of_period(period: Json) -> Iterator[str]:
    yield how_much_data(period)
    words = (
        "The saving needs nodes to come and go with the pods that ran, at the sizes they asked for"
    )
    if period["plannedMoments"] < period["moments"]:
        planned = f"{period['plannedMoments']} of {period['moments']:,} moments"
        words += f"; {planned} were planned, and the rest estimated"
    yield f"{words}."


def period_findings(plan: Json) -> list[str]:
    if not (period := plan["period"]):
        return []
    lines = [
        f"A fixed fleet for the peak would have cost {total_of(plan, period['fixedFleetCost'])}."
    ]
    if most := round(period["waitingPods"]["peak"]):
        lines.append(f"Up to {counted(most, 'pod')} waited, and the period buys nothing for them.")
    return lines


def period_grids(plan: Json) -> list[Grid]:
    if not (period := plan["period"]):
        return []
    levels = ("trough", "mean", "peak")
    an_hour = f"{plan['currency'] or 'cost'} an hour" if plan["priced"] else "cards"
    ranges = [
        (f"Cost, {an_hour}", period["hourly"]),
        (f"Could have cost, {an_hour}", period["possibleHourly"]),
        ("Cards held", period["cardsHeld"]),
    ]
    if len(period["byModel"]) > 1:
        ranges += [(f"of them {each['model']}", each["cardsHeld"]) for each in period["byModel"]]
    rows: list[tuple[Cell, ...]] = [(name, *(Money(r[k]) for k in levels)) for name, r in ranges]
    reserve: list[tuple[Cell, ...]] = [
        (
            *(each[key] for key in ("type", "alwaysNeeded", "peak", "committed", "worthReserving")),
            each["monthlySaving"] and month_of(plan, each["monthlySaving"] / HOURS_A_MONTH),
        )
        for each in period["reserve"]
    ]
    header = (
        "type",
        "always needed",
        "at the peak",
        "committed",
        "worth reserving",
        f"saves, {unit(plan)}",
    )
    title = "Nodes worth reserving"
    if all(each["worthReserving"] is None for each in period["reserve"]):
        title += " (the prices have no reserved row)"
    return [Grid("Over the period", ("", *levels), rows), Grid(title, header, reserve)]


def action_savings(plan: Json) -> list[float]:
    """They add up to the headline's figure."""
    return monthly(plan, [each["hourlySaving"] for each in plan["actions"]], monthly_saving(plan))


def actions(plan: Json) -> Grid:
    rows: list[tuple[Cell, ...]] = [
        (f"{number}. {each['title']}", saving, each["risk"], listed(each["owners"], 3))
        for number, (each, saving) in enumerate(
            zip(plan["actions"], action_savings(plan), strict=True), 1
        )
    ]
    rows += [("Total", monthly_saving(plan), "", "")] if len(rows) > 1 else []
    return Grid(f"Actions, in order, in {unit(plan)}", ("action", "saves", "risk", "owners"), rows)


def further(plan: Json) -> Grid:
    entries = [*plan["further"], *filter(None, [plan.get("furtherTogether")])]
    rows: list[tuple[Cell, ...]] = [
        (
            _RISKS[each["allow"]][1] if each["allow"] in _RISKS else "Several risks together",
            month_of(plan, each["hourlySaving"]),
            each["pods"],
            f"--allow {each['allow']}",
        )
        for each in entries
    ]
    header = ("risk", "would save more", "pods", "flag")
    return Grid(f"Riskier steps, each alone, in {unit(plan)}", header, rows)


def idle(plan: Json) -> Grid:
    """One row for each cause, with its owners in the order of their parts."""
    entries: dict[str, list[Json]] = defaultdict(list)
    for each in plan["idle"]:
        entries[each["code"]].append(each)
    gains = {each["code"]: each["hourly"] for each in plan["blockers"]}
    fixes = {each["code"]: each["fix"] for each in (*plan["blockers"], *plan["idle"])}
    for each in plan["blockers"]:
        if each["hourly"] and each["code"] not in entries:  # their nodes are full, but dear
            entries[each["code"]] = [{"owner": owner, "hourly": 0} for owner in each["owners"]]
    hourlies = {code: sum(each["hourly"] for each in own) for code, own in entries.items()}
    codes = sorted(hourlies, key=lambda code: -hourlies[code])
    total = month_of(plan, plan["byTeam"]["idle"]["planned"])
    rows: list[tuple[Cell, ...]] = [
        (
            _CAUSES.get(code, code),
            cost,
            None if gains.get(code) is None else month_of(plan, gains[code]),
            listed([each["owner"] for each in entries[code] if each["owner"]], 3) or "platform",
            fixes[code],
        )
        for code, cost in zip(
            codes, monthly(plan, [hourlies[c] for c in codes], total), strict=True
        )
    ]
    rows += [("Total", total, None, "", "")] if len(rows) > 1 else []
    header = ("cause", "idle", "moving them saves", "owners", "fix")
    return Grid(f"Why idle cards remain, in {unit(plan)}", header, rows)


def standby(plan: Json) -> Grid:
    keys = ("workload", "pods", "roomKeptFor", "reason")
    rows = [tuple(each[key] for key in keys) for each in plan["standby"]]
    return Grid("Pods that may come", ("workload", "pods", "room kept for", "why"), rows)


def barely_used(plan: Json) -> Grid:
    rows: list[tuple[Cell, ...]] = [
        (each["workload"], each["busyPercent"], month_of(plan, each["hourly"]))
        for each in plan["barelyUsed"]
    ]
    return Grid("Cards that are held and hardly used", ("workload", "busy %", unit(plan)), rows)


def clusters(report: Json) -> Grid:
    total, plans = report["plan"], [each["plan"] for each in report["clusters"]]
    now, planned = (monthly(total, [p["hourlyCost"][k] for p in plans]) for k in ("now", "planned"))
    names = [*(plan["cluster"] for plan in plans), "Total"]
    rows: list[tuple[Cell, ...]] = [
        (name, before, after, round(before - after, 2))
        for name, before, after in zip(
            names, [*now, sum(now)], [*planned, sum(planned)], strict=True
        )
    ]
    return Grid(f"By cluster, in {unit(total)}", ("cluster", "now", "planned", "saves"), rows)


def action_heading(plan: Json, number: int) -> str:
    """`number` counts from 1."""
    action = plan["actions"][number - 1]
    verb = "saves" if action["hourlySaving"] >= 0 else "costs"
    saving = abs(action_savings(plan)[number - 1])
    hourly = saving / HOURS_A_MONTH if plan["priced"] else saving
    return f"{number}. {action['title']}: {verb} {a_month(plan, hourly)}"
