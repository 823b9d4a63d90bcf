"""A report as one self-contained HTML page: what a manager needs first, and the detail last."""

from collections.abc import Iterable

import jinja2
from markupsafe import Markup

from gpuctl.inputs.model import Origin
from gpuctl.objects.meta import Json
from gpuctl.report import bill, grids, phrases, plan_advice, planning
from gpuctl.report.grids import Grid
from gpuctl.text import printable

_MOST_ROWS = 2000


def render(report: Json, origin: Origin) -> str:
    """For `simulate` and `status`."""
    savings = phrases.savings(report)
    left = grids.by_reason(report.get("repack", {}).get("left", ()))
    return _page(
        "simulate.html",
        report,
        cluster=origin.cluster,
        day=origin.newest_day,
        headline=phrases.headline(report),
        findings=sorted(phrases.findings(report), key=lambda line: line not in savings),
        overview=[
            grids.by_place(report, "pool"),
            grids.by_place(report, "zone"),
            _cards_by_namespace(report),
            grids.by_queue(report),
            grids.fair_shares(report),
            grids.against(report),
            grids.idle(report),
        ],
        details=[
            grids.by_namespace(report),
            grids.by_model(report),
            *grids.changes(report),
            _reasons("Left where they are", left),
        ],
    )


def _cards_by_namespace(report: Json) -> Grid:
    """What is asked for, held or not, is easily taken for what is held. So that comes later."""
    keys = ("name", "heldGpus", "waitingWholeCards", "pods", "waiting")
    header = ("namespace", "cards held", "whole cards waited for", "pods", "pods waiting")
    rows = [tuple(each[key] for key in keys) for each in report["namespaces"]]
    return Grid("By namespace", header, rows)


def render_plan(report: Json) -> str:
    """For one cluster, or for several with their total first."""
    clusters = report.get("clusters", [report])
    is_one, plans = len(clusters) == 1, [each["plan"] for each in clusters]
    assumed = (line for plan in plans for line in plan_advice.assumptions(plan))
    return _page(
        "plan.html",
        report,
        cluster=", ".join(filter(None, (plan["cluster"] for plan in plans))),
        day=max(plan["inputDate"] or "" for plan in plans),
        headline=planning.headline(report),
        figures=_figures(report["plan"]),
        assumptions=list(dict.fromkeys(assumed)),
        findings=_findings(report) if is_one else [],
        by_cluster=Grid("", (), []) if is_one else plan_advice.clusters(report),
        parts=list(map(_part, clusters)),
    )


def render_bill(report: Json) -> str:
    return _template("bill.html").render(
        report=report,
        cluster=report["cluster"],
        day=report["period"]["to"][:10],
        headline=bill.headline(report),
        findings=bill.notes(report),
        overview=[bill.teams(report)],
        problems=[],
        details=[],
    )


def _figures(plan: Json) -> list[tuple[str, float, str, str]]:
    """Each has a label, a value, that value in words, and a note."""
    if period := plan["period"]:
        costs = (("It cost", period["cost"]), ("It could have cost", period["possibleCost"]))
        return [(k, cost, planning.total_of(plan, cost), "over the period") for k, cost in costs]
    figures = []
    for label, key in (("Now", "now"), ("Planned", "planned")):
        hourly = plan["hourlyCost"][key]
        shown = planning.amount(plan, planning.month_of(plan, hourly), whole=True)
        note = f"a month; {planning.rate(plan, hourly)}" if plan["priced"] else "cards"
        figures.append((label, hourly, shown, note))
    return figures


def _findings(report: Json) -> list[str]:
    return [*plan_advice.period_findings(report["plan"]), *planning.findings(report)]


def _part(report: Json) -> Json:
    plan = report["plan"]
    timeline = plan["period"]["timeline"] if plan["period"] else []
    return {
        "name": plan["cluster"],
        "headline": planning.headline(report),
        "findings": _findings(report),
        "timeline": timeline,
        "top": planning.rate(plan, max((each["hourly"] for each in timeline), default=0)),
        "grids": [
            *plan_advice.period_grids(plan),
            plan_advice.actions(plan),
            plan_advice.further(plan),
            plan_advice.idle(plan),
            plan_advice.barely_used(plan),
            planning.teams(plan),
            planning.before_and_after(plan, "pool"),
        ],
        "scripts": [
            (plan_advice.action_heading(plan, number), action)
            for number, action in enumerate(plan["actions"], 1)
        ],
        "details": [
            planning.steps(plan),
            planning.before_and_after(plan, "zone"),
            plan_advice.standby(plan),
            _reasons("Not saved from a loss", planning.unsaved(plan)),
            planning.purchases(plan),
            *planning.sizes(plan),
            grids.moves(plan["moves"]),
            _reasons("Left where they are", grids.by_reason(plan["left"])),
        ],
    }


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuctl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared = {"phrases": phrases, "written": grids.written, "most_rows": _MOST_ROWS}
    return environment.get_template(name, globals=shared)


def _page(template: str, report: Json, **values: object) -> str:
    nodes = (node for node in report["nodes"] if node["devices"])
    stuck = [(f"{reason} ({state})", pods) for state, reason, pods in grids.stuck(report)]
    doubts = [(phrases.settled_by(rule), pods) for rule, pods in grids.not_known(report)]
    return _template(template).render(
        report=report,
        nodes=sorted(nodes, key=lambda node: (node["pool"] or "", node["zone"] or "")),
        problems=[_reasons("Not placed", stuck), _reasons("Answers that may not hold", doubts)],
        **values,
    )


def _reasons(title: str, groups: Iterable[tuple[str, list[str]]]) -> Grid:
    return Grid(title, ("pods", "why"), [(" ".join(pods), reason) for reason, pods in groups])
