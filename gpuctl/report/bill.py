"""The answer of `gpuctl usage`, for the terminal, the page and CSV."""

import click

from gpuctl.objects.meta import Json
from gpuctl.report import phrases
from gpuctl.report.grids import Cell, Grid, Money
from gpuctl.report.plan_advice import how_much_data
from gpuctl.report.planning import amount, rounded_to_add_up
from gpuctl.report.terminal import table, wrap

_HOURS = ("bookedCardHours", "usedCardHours", "idleCardHours")


def headline(report: Json) -> str:
    period, total = report["period"], report["total"]
    length = phrases.duration(round((period["hours"] + period["gapHours"]) * 3600))
    words = f"Over {length}, pods booked {total['bookedCardHours']:,.0f} card-hours"
    if total["usedCardHours"] is not None:
        words += f", used {total['usedCardHours']:,.0f} and left {total['idleCardHours']:,.0f} idle"
    if report["priced"]:
        words += f". The fleet cost {amount(report, total['cost'])}"
    return f"{words}."


def notes(report: Json) -> list[str]:
    period = report["period"]
    lines = [how_much_data(period)]
    if period["gapHours"]:
        words = "In the gaps, the nodes and pods on either side are taken to have run"
        if period["counted"]:
            words = "In the gaps, gpuctl went on counting, and the nodes on either side are billed"
        if report["priced"]:
            words += f": {amount(report, period['gapCost'])} of the cost, which a plan leaves out"
        lines.append(f"{words}.")
    if report["total"]["usedCardHours"] is not None:
        lines.append("Used is the compute that pods did. Idle is booked with no activity at all.")
    if report["priced"]:
        lines.append(f"A card costs its part of its node, at the prices of {report['prices']}.")
    else:
        lines.append("Add --prices FILE for what that cost.")
    return lines


def teams(report: Json) -> Grid:
    """Each column adds up to its total."""
    entries, total = report["teams"], report["total"]

    def column(values: list[float], whole: float | None) -> list[Cell]:
        if whole is None:
            return [None] * (len(values) + 1)
        hundredths = rounded_to_add_up([each * 100 for each in values], whole * 100)
        return [Money(each / 100) for each in (*hundredths, sum(hundredths))]

    names: list[Cell] = [*(each["name"] or "(none)" for each in entries), "Total"]
    columns = [names, *(column([each[key] for each in entries], total[key]) for key in _HOURS)]
    by = report["by"].removeprefix("label:")
    header, title = (by, "booked", "used", "idle"), f"By {by}, in card-hours"
    if not report["priced"]:
        return Grid(title, header, list(zip(*columns, strict=True)))
    for each, cell in zip(columns, ("(not booked)", None, None, None), strict=True):
        each.insert(-1, cell)
    costs = column([each["cost"] for each in (*entries, report["notBooked"])], total["cost"])
    title += f" and {report['currency'] or 'money'}"
    return Grid(title, (*header, "cost"), list(zip(*columns, costs, strict=True)))


def figures(report: Json) -> Grid:
    """For CSV. It has no total, so that a spreadsheet's own sum is right."""
    grid = teams(report)
    header = ("name", "booked card hours", "used card hours", "idle card hours", "cost")
    return Grid(grid.title, header[: len(grid.header)], grid.rows[:-1])


def render(report: Json) -> str:
    first = [click.style(line, bold=True) for line in wrap(headline(report))]
    return "\n".join(
        [*first, *(x for note in notes(report) for x in wrap(note)), *table(teams(report))]
    )
