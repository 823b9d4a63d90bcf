"""A plan for the terminal: the answer first, then what it assumes, then what to do."""

from collections.abc import Iterator

import click

from gpuctl.objects.meta import Json
from gpuctl.report import grids, plan_advice, planning
from gpuctl.report.terminal import not_known, reasons, table, wrap

_MOST_ROWS = 20


def render(report: Json, *, everything: bool = False) -> str:
    """`everything` adds each action's commands, and leaves out no row."""
    if "clusters" not in report:
        return "\n".join(_cluster(report, everything))
    lines = [*_bold(planning.headline(report)), *table(plan_advice.clusters(report))]
    for each in report["clusters"]:
        lines += ["", *_bold(f"== {each['plan']['cluster']} =="), *_cluster(each, everything)]
    return "\n".join(lines)


def _bold(text: str) -> list[str]:
    return [click.style(line, bold=True) for line in wrap(text)]


def _cluster(report: Json, everything: bool) -> Iterator[str]:
    plan, most = report["plan"], None if everything else _MOST_ROWS
    yield from _bold(planning.headline(report))
    for finding in (*plan_advice.period_findings(plan), *planning.findings(report)):
        yield from wrap(finding)
    yield from ("", *_bold("It assumes"))
    for assumption in plan_advice.assumptions(plan):
        yield from wrap(f"- {assumption}")
    for grid in (*plan_advice.period_grids(plan), plan_advice.actions(plan)):
        yield from table(grid, most)
    if plan["actions"] and not everything:
        yield "Add -o wide for each action's risks and commands."
    for grid in (
        plan_advice.further(plan),
        plan_advice.idle(plan),
        plan_advice.standby(plan),
        plan_advice.barely_used(plan),
        planning.steps(plan),
        planning.before_and_after(plan, "pool"),
        planning.before_and_after(plan, "zone"),
        planning.teams(plan),
        planning.purchases(plan),
        *planning.sizes(plan),
    ):
        yield from table(grid, most)
    yield from reasons("Not saved from a loss", planning.unsaved(plan), most)
    yield from reasons("Left where they are", grids.by_reason(plan["left"]), most)
    stuck = [(reason, pods, f" ({state})") for state, reason, pods in grids.stuck(report)]
    yield from reasons("Not placed", stuck, most)
    yield from not_known(report, most)
    if everything:
        yield from table(grids.moves(plan["moves"]))
        yield from _scripts(plan)


def _scripts(plan: Json) -> Iterator[str]:
    """Commands are not folded, so that they can be pasted."""
    for number, action in enumerate(plan["actions"], 1):
        yield from ("", *_bold(plan_advice.action_heading(plan, number)))
        for risk in action["risks"]:
            yield from wrap(risk)
        yield from (f"    {command}" for command in action["commands"])
