"""`gpuctl status`."""

from typing import Any

import click

from gpuctl.cli import output, sources
from gpuctl.cli.options import settings_options
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.common import AccessSettings


@click.command()
@click.option("--by", type=click.Choice(["card", "pod", "namespace"]), default="card", help="Rows.")
@click.option(
    "-o",
    "--output",
    "form",
    type=click.Choice(["table", "wide", "json", "csv", "html"]),
    default="table",
    help="wide lists every card and pod, however many.",
)
@sources.from_option
@settings_options(AccessSettings)
def status(by: str, form: str, files: tuple[str, ...], **flags: Any) -> None:
    """Show what is booked and what is really used."""
    from gpuctl.diagnose.status import status as report_on
    from gpuctl.inputs.build import build
    from gpuctl.report import grids, page, spreadsheet, terminal

    load_policy_plugins()
    policy = sources.chosen_policy(None, flags["config"])
    report = report_on(build(sources.read(files, flags)), policy)
    if form == "json":
        output.show_json(report)
    elif form == "html":
        output.show_page(page.render(report))
    elif form == "csv":
        output.show(spreadsheet.render(grids.VIEWS[by](report)))
    elif by == "card":
        output.show(terminal.render(report, everything=form == "wide"))
    else:
        output.show("\n".join(terminal.table(grids.VIEWS[by](report))[1:]) or "No pod uses a GPU.")
    output.warn(report["warnings"])
