"""`gpuctl cordon`, `uncordon` and `drain`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuctl.cli import sources
from gpuctl.cli.options import settings_options
from gpuctl.config.common import AccessSettings

if TYPE_CHECKING:
    from gpuctl.kube.client import Client
    from gpuctl.operations.progress import Say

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
    described = "A card's index or UUID. May be repeated; without it, the whole node."
    command = settings_options(AccessSettings)(command)
    command = click.option("--gpu", "gpus", metavar="N", multiple=True, help=described)(command)
    return click.argument("node")(command)


@click.command()
@_reason
@_cards
def cordon(node: str, gpus: tuple[str, ...], reason: str, **flags: Any) -> None:
    """Keep new pods off a node's cards, or off one. Their tenants stay."""
    from gpuctl.operations import cordon as marks

    sources.change_cluster(flags, lambda client, say: marks.cordon(client, node, gpus, reason, say))


@click.command()
@_cards
def uncordon(node: str, gpus: tuple[str, ...], **flags: Any) -> None:
    """Lift a node's cordon. With --gpu, lift a card's own and forget its fatal fault."""
    from gpuctl.operations import cordon as marks

    sources.change_cluster(flags, lambda client, say: marks.uncordon(client, node, gpus, say))


@click.command()
@_reason
@click.option("--force", is_flag=True, help="Also evict pods that nothing would replace.")
@click.option(
    "--delete-emptydir-data", is_flag=True, help="Also evict pods that would lose an emptyDir."
)
@click.option("--ignore-daemonsets", is_flag=True, help="Leave DaemonSets' pods, and succeed.")
@dry_run_option
@timeout_option("When to give up and exit 1.")
@_cards
def drain(
    node: str, gpus: tuple[str, ...], reason: str, dry_run: bool, timeout_s: float, **flags: Any
) -> None:
    """Cordon cards and evict their tenants. Exit 1 if kubectl drain would refuse one."""
    from gpuctl.operations import drain as draining

    allowed = draining.Allowed(
        force=flags.pop("force"),
        delete_emptydir_data=flags.pop("delete_emptydir_data"),
        ignore_daemonsets=flags.pop("ignore_daemonsets"),
    )

    async def work(client: "Client", say: "Say") -> None:
        if dry_run:
            await draining.rehearse(client, node, gpus, allowed, say)
        else:
            await draining.drain(client, node, gpus, reason, allowed, timeout_s, say)

    sources.change_cluster(flags, work)
