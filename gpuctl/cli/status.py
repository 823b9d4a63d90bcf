"""`gpuctl status`."""

from typing import Any

import click

from gpuctl.cli import sources, views
from gpuctl.cli.options import settings_options
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.common import AccessSettings


@click.command()
@views.view_options
@click.option("-n", "--namespace", help="What to show if you may not list every namespace's pods.")
@sources.from_option
@settings_options(AccessSettings)
def status(by: str, form: str, namespace: str | None, files: tuple[str, ...], **flags: Any) -> None:
    """Show what is held, what is really used, and what is only asked for."""
    from gpuctl.diagnose.status import status as report_on
    from gpuctl.inputs.snapshots import snapshot_of

    load_policy_plugins()
    policy = sources.chosen_policy(None, flags["config"])
    snapshot = snapshot_of(sources.read(files, flags, own_namespace=namespace or ""))
    views.show_report(report_on(snapshot, policy), snapshot, by, form)
