"""`gpuctl plan`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from gpuctl.cli import output, safety, sources, views, what_if
from gpuctl.cli.options import settings_options
from gpuctl.cli.periods import period_of, period_options, prometheus_of
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.common import AccessSettings
from gpuctl.text import quoted

if TYPE_CHECKING:
    from gpuctl.inputs.dump import Dump
    from gpuctl.planner.options import PlanOptions

_FILE = click.Path(allow_dash=True)


def _a_number(_: click.Context, __: click.Parameter, value: float) -> float:
    """A range lets `nan` through, since no comparison with it is true."""
    if math.isnan(value):
        raise click.BadParameter("nan is not a number; write one from 0.01 to 1000")
    return value


def _named(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[tuple[str, str]]:
    pairs = [(name, path) for name, _, path in (each.partition("=") for each in values)]
    for value, pair in zip(values, pairs, strict=True):
        if not all(pair):
            raise click.BadParameter(f"{quoted(value)} is not NAME=FILE; write such as eu=eu.json")
    return pairs


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=_FILE)
@click.option(
    "--cluster",
    "clusters",
    metavar="NAME=FILE",
    multiple=True,
    callback=_named,
    help="A file of one of several clusters, which are planned apart and added up.",
)
@click.option(
    "--prices",
    metavar="FILE",
    type=_FILE,
    multiple=True,
    help="A CSV of type,hourly, or a provider's price list. Without one a card costs 1.",
)
@period_options
@click.option(
    "--history", metavar="FOLDER", type=click.Path(), help="Price the period of these dumps."
)
@safety.allow_option
@click.option(
    "--further/--no-further",
    default=True,
    help="Whether to price the riskier steps and the blockers, which takes up to as long again.",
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
@safety.max_busy_option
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
    help="wide adds every move, and each action's commands.",
)
@settings_options(AccessSettings)
def plan(files: tuple[str, ...], clusters: list[tuple[str, str]], form: str, **flags: Any) -> None:
    """Find the cheapest fleet that safely holds every pod, and the way to it. It changes nothing.

    A FILE is as for `gpuctl simulate`. With none, it reads the newest dump of --history, or else
    the live cluster.
    """
    from gpuctl.planner.main import plan_clusters

    load_policy_plugins()
    options = _options(flags)
    if options.history and not (files or clusters):
        files = tuple(options.history.newest())
    with output.progress() as tell:
        report = plan_clusters(_dumps(files, clusters, flags), options, tell)
    if form == "json":
        output.show_json(report)
    elif form == "html":
        from gpuctl.report import page

        output.show_page(page.render_plan(report))
    elif form == "csv":
        from gpuctl.report import plan_figures, spreadsheet

        output.show(spreadsheet.render(plan_figures.figures(report)))
    else:
        from gpuctl.report import plan_text

        output.show(plan_text.render(report, everything=form == "wide"))
    output.warn(report["warnings"], None if form == "wide" else 20)


def _options(flags: dict[str, Any]) -> "PlanOptions":
    """Takes its own out of the flags, and reads the files that they name."""
    import dataclasses

    from gpuctl.inputs.history.from_dumps import Folder
    from gpuctl.inputs.prices.reading import read_prices
    from gpuctl.planner.options import PlanOptions
    from gpuctl.simulator.peaks import read_peaks

    prices, usage, folder = (flags.pop(name) for name in ("prices", "usage", "history"))
    is_limited = bool(flags["since_s"] or flags["until_s"])
    period, prometheus = period_of(flags, of_all=bool(folder)), prometheus_of(flags)
    if prometheus and folder:
        raise click.UsageError("--prometheus and --history both give the period; keep one.")
    if is_limited and not (prometheus or folder):
        raise click.UsageError("--since and --until need --prometheus URL or --history FOLDER.")
    if flags["patches"] and not (usage or prometheus):
        raise click.UsageError("--patches writes the sizes that --usage FILE finds; add that.")
    names = (each.name for each in dataclasses.fields(PlanOptions))
    return PlanOptions(
        prices=read_prices(prices) if prices else None,
        usage=read_peaks(usage) if usage else None,
        history=Folder(folder, period if is_limited else None) if folder else None,
        prometheus=prometheus,
        period=period,
        **{name: flags.pop(name) for name in names if name in flags},
    )


def _dumps(
    files: tuple[str, ...], clusters: list[tuple[str, str]], flags: dict[str, Any]
) -> "Sequence[Dump]":
    if files or clusters:
        from gpuctl.inputs.clusters import read_clusters

        return read_clusters(files, clusters)
    from gpuctl.inputs.live_extras import read_for_planning

    return [sources.on_cluster(flags, read_for_planning)]
