"""`gpuctl status`."""

from typing import Any

import click

from gpuctl.cli import sources, views
from gpuctl.cli.durations import duration_s
from gpuctl.cli.options import settings_options
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.common import AccessSettings


@click.command()
@views.view_options
@click.option("-n", "--namespace", help="What to show if you may not list every namespace's pods.")
@click.option(
    "--idle",
    "idle_s",
    metavar="DURATION",
    callback=duration_s(),
    help="List only the pods that have not used their cards for so long, such as 1h.",
)
@click.option(
    "--prices", metavar="FILE", type=click.Path(), multiple=True, help="For the cost of idle pods."
)
@sources.from_option
@settings_options(AccessSettings)
def status(
    by: str,
    form: str,
    namespace: str | None,
    idle_s: float | None,
    prices: tuple[str, ...],
    files: tuple[str, ...],
    **flags: Any,
) -> None:
    """Show what is held, what is really used, and what is only asked for."""
    from gpuctl.diagnose.status import status as report_on
    from gpuctl.inputs.snapshots import snapshot_of

    load_policy_plugins()
    policy = sources.chosen_policy(None, flags["config"])
    dump = sources.read(files, flags, own_namespace=namespace or "")
    report = report_on(snapshot := snapshot_of(dump), policy)
    if prices:
        from gpuctl.inputs.prices.reading import read_prices
        from gpuctl.planner.idle_costs import price_idle_pods

        price_idle_pods(report, dump, snapshot, read_prices(prices))
    if idle_s is None:
        views.show_report(report, snapshot, by, form)
    else:
        report["pods"] = [each for each in report["pods"] if each.get("idleSeconds", -1) >= idle_s]
        views.show_idle(report, snapshot, form)
