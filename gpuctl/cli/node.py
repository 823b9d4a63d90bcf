"""`gpuctl node adopt` and `gpuctl node release`."""

from typing import Any

import click

from gpuctl.cli import sources
from gpuctl.cli.options import settings_options
from gpuctl.config.common import AccessSettings, ClusterSettings

_dry_run = click.option(
    "--dry-run", is_flag=True, help="Say what would happen, and change nothing."
)


@click.group()
def node() -> None:
    """Hand a node's cards to gpuctl, or take them back."""


@node.command()
@click.argument("name", metavar="NODE")
@_dry_run
@settings_options(AccessSettings)
def adopt(name: str, dry_run: bool, **flags: Any) -> None:
    """Start the agent on a node. Exit 1 if another system is in the way."""
    from gpuctl.operations import membership

    sources.change_cluster(
        flags, lambda client, say: membership.adopt(client, name, say, dry_run=dry_run)
    )


@node.command()
@click.argument("name", metavar="NODE")
@_dry_run
@settings_options(ClusterSettings)
def release(name: str, dry_run: bool, **flags: Any) -> None:
    """Stop the agent, and remove gpuctl's capacity and slices. Exit 1 if pods are in the way."""
    from gpuctl.config.load import load
    from gpuctl.operations import membership

    namespace = load(ClusterSettings, flags).namespace
    sources.change_cluster(
        flags, lambda client, say: membership.release(client, name, namespace, say, dry_run=dry_run)
    )
