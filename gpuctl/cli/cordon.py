"""`gpuctl cordon`, `uncordon` and `drain`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gpuctl.cli import sources
from gpuctl.cli.options import settings_options
from gpuctl.config.common import AccessSettings

F = TypeVar("F", bound=Callable[..., Any])

_reason = click.option("--reason", default="", help="Why, for whoever looks next.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Say what would happen, and change nothing."
)


def timeout_option(described: str, default_s: int = 300) -> Callable[[F], F]:
    return click.option(
        "--timeout",
        "timeout_s",
        metavar="SECONDS",
        type=click.FloatRange(0, 86400),
        default=default_s,
        help=f"{described}  [default: {default_s}]",
    )


def _cards(command: F) -> F:
    described = "A card's index or UUID. May be repeated; without it, all of the node's cards."
    command = settings_options(AccessSettings)(command)
    command = click.option("--gpu", "gpus", metavar="N", multiple=True, help=described)(command)
    return click.argument("node")(command)


@click.command()
@_reason
@_cards
def cordon(node: str, gpus: tuple[str, ...], reason: str, **flags: Any) -> None:
    """Keep new pods off a card. Its tenants stay."""
    from gpuctl.operations.cordon import set_cordon

    sources.change_cluster(flags, lambda client, say: set_cordon(client, node, gpus, reason, say))


@click.command()
@_cards
def uncordon(node: str, gpus: tuple[str, ...], **flags: Any) -> None:
    """Put a cordoned card back in service, and forget its fatal fault."""
    from gpuctl.operations.cordon import set_cordon

    sources.change_cluster(flags, lambda client, say: set_cordon(client, node, gpus, None, say))


@click.command()
@_reason
@dry_run_option
@timeout_option("When to give up and exit 1.")
@_cards
def drain(
    node: str, gpus: tuple[str, ...], reason: str, dry_run: bool, timeout_s: float, **flags: Any
) -> None:
    """Cordon a card and evict its tenants, within their disruption budgets."""
    from gpuctl.operations import drain as draining

    if dry_run:
        sources.change_cluster(
            flags, lambda client, say: draining.rehearse(client, node, gpus, say)
        )
    else:
        sources.change_cluster(
            flags, lambda client, say: draining.drain(client, node, gpus, reason, timeout_s, say)
        )
