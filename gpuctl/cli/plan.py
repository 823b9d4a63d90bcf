"""`gpuctl plan`."""

import math
from typing import Any

import click

from gpuctl.cli import output, sources, views, what_if
from gpuctl.cli.options import settings_options
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.common import AccessSettings

_FILE = click.Path(allow_dash=True)


def _a_number(_: click.Context, __: click.Parameter, value: float) -> float:
    """A range lets `nan` through, since no comparison with it is true."""
    if math.isnan(value):
        raise click.BadParameter("nan is not a number; write one from 0.01 to 1000")
    return value


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=_FILE)
@click.option(
    "--prices",
    metavar="FILE",
    type=_FILE,
    help="CSV of type,hourly and perhaps capacity_type,max_nodes. Without it a card costs 1.",
)
@click.option(
    "--type",
    "types",
    metavar="MACHINE",
    multiple=True,
    help="Also offer this preset or machine file.",
)
@click.option("--buy/--no-buy", default=True, help="Whether nodes may be added.")
@click.option("--waiting/--no-waiting", default=True, help="Whether to plan for pods that wait.")
@what_if.adopt_option
@click.option(
    "--usage", metavar="FILE", type=_FILE, help="Peak GPU memory by pod, to size each workload by."
)
@what_if.headroom_option
@click.option(
    "--patches", metavar="DIR", type=click.Path(), help="Write a patch for each resized workload."
)
@click.option(
    "--survive",
    metavar="KEY",
    help="Still hold everything after losing any one value of this node label, or zone, or node.",
)
@click.option(
    "--spare",
    "spare_percent",
    metavar="PERCENT",
    type=click.IntRange(0, 90),
    default=0,
    help="Keep this part of each model's cards empty.",
)
@click.option("--max-moves", metavar="N", type=click.IntRange(0), help="Move no more pods.")
@click.option(
    "--effort",
    metavar="FACTOR",
    type=click.FloatRange(0.01, 1000),
    callback=_a_number,
    default=1,
    help="Multiplies the budget of work.  [default: 1]",
)
@click.option(
    "--by",
    metavar="TEAMS",
    default="namespace",
    callback=views.rows_of,
    help="Split the cost by namespace (the default), owner or label:KEY.",
)
@click.option(
    "-o",
    "--output",
    "form",
    type=click.Choice(views.FORMS),
    default="table",
    help="wide lists every move, however many.",
)
@settings_options(AccessSettings)
def plan(
    files: tuple[str, ...], prices: str | None, usage: str | None, form: str, **flags: Any
) -> None:
    """Find the cheapest fleet that holds every pod, and the steps to it. It changes nothing.

    A FILE is as for `gpuctl simulate`. With none, it reads the live cluster.
    """
    import dataclasses

    from gpuctl.planner import main
    from gpuctl.planner.prices import read_prices
    from gpuctl.report import planning
    from gpuctl.simulator.peaks import read_peaks

    if flags["patches"] and not usage:
        raise click.UsageError("--patches writes the sizes that --usage FILE finds; add that.")
    load_policy_plugins()
    fields = (each.name for each in dataclasses.fields(main.PlanOptions))
    question = main.PlanOptions(**{name: flags.pop(name) for name in fields if name in flags})
    question.prices = read_prices(prices) if prices else None
    question.peaks_mib = read_peaks(usage) if usage else None
    with output.progress() as tell:
        report = main.plan(sources.read(files, flags), question, tell)
    if form == "json":
        output.show_json(report)
    elif form == "html":
        from gpuctl.report import page

        output.show_page(page.render_plan(report))
    elif form == "csv":
        from gpuctl.report import spreadsheet

        output.show(spreadsheet.render(planning.figures(report)))
    else:
        from gpuctl.report import terminal

        output.show(terminal.render_plan(report, everything=form == "wide"))
    output.warn(report["warnings"], None if form == "wide" else 20)
