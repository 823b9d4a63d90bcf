"""A report as one self-contained HTML page: what a manager needs first, and the detail last."""

import functools
from collections.abc import Iterable

import jinja2
from markupsafe import Markup

from gpuctl.inputs.model import Origin
from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases, planning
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
            grids.by_namespace(report),
        ],
        details=[
            grids.by_model(report),
            *grids.changes(report),
            _reasons("Left where they are", left),
        ],
    )


def render_plan(report: Json) -> str:
    plan = report["plan"]
    removed: list[tuple[grids.Cell, ...]] = [(name,) for name in plan["remove"]]
    return _page(
        "plan.html",
        report,
        cluster=plan["cluster"],
        day=plan["inputDate"],
        headline=planning.headline(report),
        findings=planning.findings(report),
        amount=functools.partial(planning.amount, plan),
        hours=planning.HOURS_A_MONTH,
        actions=planning.actions(plan)[:3],
        overview=[
            planning.steps(plan),
            planning.before_and_after(plan, "pool"),
            planning.before_and_after(plan, "zone"),
            planning.teams(plan),
        ],
        details=[
            _reasons("Not saved from a loss", planning.unsaved(plan)),
            planning.purchases(plan),
            *planning.sizes(plan),
            grids.moves(plan["moves"]),
            Grid("Remove, after the moves", ("node",), removed),
            _reasons("Left where they are", grids.by_reason(plan["left"])),
        ],
    )


def _page(template: str, report: Json, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuctl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    nodes = (node for node in report["nodes"] if node["devices"])
    stuck = [(f"{reason} ({state})", pods) for state, reason, pods in grids.stuck(report)]
    doubts = [(phrases.settled_by(rule), pods) for rule, pods in grids.not_known(report)]
    return environment.get_template(template).render(
        report=report,
        nodes=sorted(nodes, key=lambda node: (node["pool"] or "", node["zone"] or "")),
        phrases=phrases,
        written=grids.written,
        most_rows=_MOST_ROWS,
        problems=[_reasons("Not placed", stuck), _reasons("Answers that may not hold", doubts)],
        **values,
    )


def _reasons(title: str, groups: Iterable[tuple[str, list[str]]]) -> Grid:
    return Grid(title, ("pods", "why"), [(" ".join(pods), reason) for reason, pods in groups])
