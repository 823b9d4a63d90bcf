"""`gpuctl usage`."""

from typing import Any

import click

from gpuctl.cli import output
from gpuctl.cli.periods import period_of, period_options, prometheus_of
from gpuctl.text import quoted

_FILE = click.Path(allow_dash=True)


def _teams(_: click.Context, __: click.Parameter, by: str) -> str:
    by = by.replace("label=", "label:", 1)
    if by not in ("namespace", "queue") and not (by.startswith("label:") and by != "label:"):
        raise click.BadParameter(f"{quoted(by)}; write namespace, queue or label:KEY")
    return by


@click.command()
@period_options
@click.option(
    "--by",
    metavar="TEAMS",
    default="namespace",
    callback=_teams,
    help="namespace (the default), queue, or label:KEY of the pods.",
)
@click.option("--prices", metavar="FILE", type=_FILE, multiple=True, help="As for `gpuctl plan`.")
@click.option(
    "--from",
    "files",
    metavar="FILE",
    type=_FILE,
    multiple=True,
    help="A dump of the nodes, if Prometheus lacks their labels or has several clusters.",
)
@click.option(
    "-o", "--output", "form", type=click.Choice(["table", "json", "csv", "html"]), default="table"
)
def usage(
    by: str, prices: tuple[str, ...], files: tuple[str, ...], form: str, **flags: Any
) -> None:
    """Show what each team booked, used and left idle over a period, and what that cost."""
    from gpuctl.inputs.clusters import ClusterDump, read_parts
    from gpuctl.inputs.prices.reading import read_prices
    from gpuctl.planner.bill import Question, bill
    from gpuctl.report import bill as shown

    period, prometheus = period_of(flags), prometheus_of(flags)
    if prometheus is None:
        raise click.UsageError("Give --prometheus URL, such as http://localhost:9090.")
    question = Question(prometheus, period, by, read_prices(prices) if prices else None)
    with output.progress() as tell:
        report = bill(question, ClusterDump.of(read_parts(files)), tell)
    if form == "json":
        output.show_json(report)
    elif form == "html":
        from gpuctl.report import page

        output.show_page(page.render_bill(report))
    elif form == "csv":
        from gpuctl.report import spreadsheet

        output.show(spreadsheet.render(shown.figures(report)))
    else:
        output.show(shown.render(report))
    output.warn(report["warnings"])
