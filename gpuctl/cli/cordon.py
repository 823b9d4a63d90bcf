"""`gpuctl cordon`, `uncordon` and `drain`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuctl.cli import sources
from gpuctl.cli.durations import duration_s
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


def selector_option(command: F) -> F:
    described = "Act on the nodes whose labels match, as in pool=t4, in place of named ones."
    option = click.option("-l", "--selector", default="", metavar="SELECTOR", help=described)
    return click.argument("named", metavar="[NODE]...", nargs=-1)(option(command))


def require_some_nodes(named: tuple[str, ...], selector: str) -> None:
    if bool(named) == bool(selector.strip()):
        raise click.UsageError("give either the nodes' names or -l SELECTOR")


def _cards(command: F) -> F:
    described = "A card's index or UUID. May be repeated; without it, the whole node."
    command = settings_options(AccessSettings)(command)
    return click.option("--gpu", "gpus", metavar="N", multiple=True, help=described)(command)


@click.command()
@_reason
@click.argument("node")
@_cards
def cordon(node: str, gpus: tuple[str, ...], reason: str, **flags: Any) -> None:
    """Keep new pods off a node's cards, or off one. Their tenants stay."""
    from gpuctl.operations import cordon as marks

    sources.change_cluster(flags, lambda client, say: marks.cordon(client, node, gpus, reason, say))


@click.command()
@click.argument("node")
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
@click.option(
    "--wait-for-jobs",
    "wait_for_jobs_s",
    metavar="DURATION",
    default="0",
    callback=duration_s(),
    help="First let pods that end by themselves run for this long, such as 4h.",
)
@click.option(
    "--max-unavailable",
    metavar="N",
    type=click.IntRange(min=1),
    help="Keep at most N of the nodes out of service: the next waits until you uncordon one.",
)
@dry_run_option
@timeout_option("When to give up on a node's pods and exit 1. If given, also on a node's turn.")
@selector_option
@_cards
def drain(
    named: tuple[str, ...],
    selector: str,
    gpus: tuple[str, ...],
    reason: str,
    max_unavailable: int | None,
    dry_run: bool,
    timeout_s: float,
    **flags: Any,
) -> None:
    """Cordon cards and evict their tenants. Exit 1 if kubectl drain would refuse one."""
    from gpuctl.operations import drain as draining
    from gpuctl.operations import pool_drain
    from gpuctl.operations.membership import select_nodes

    require_some_nodes(named, selector)
    if gpus and len(named) != 1:
        raise click.UsageError("--gpu names a card of one node; give that node's name alone")
    allowed = draining.Allowed(
        force=flags.pop("force"),
        delete_emptydir_data=flags.pop("delete_emptydir_data"),
        ignore_daemonsets=flags.pop("ignore_daemonsets"),
        wait_for_jobs_s=flags.pop("wait_for_jobs_s"),
    )
    # The work on a node takes as long as it takes, so only a timeout that was given applies.
    source = click.get_current_context().get_parameter_source("timeout_s")
    patience_s = math.inf if source is click.core.ParameterSource.DEFAULT else timeout_s
    turns = pool_drain.Turns(max_unavailable, patience_s) if max_unavailable else None

    async def one(client: "Client", say: "Say") -> None:
        if dry_run:
            await draining.rehearse(client, named[0], gpus, allowed, say)
        else:
            await draining.drain(client, named[0], gpus, reason, allowed, timeout_s, say)

    async def several(client: "Client", say: "Say") -> None:
        nodes = [node.metadata.name for node in await select_nodes(client, named, selector)]
        if dry_run:
            await pool_drain.rehearse_nodes(client, nodes, allowed, turns, say)
        else:
            await pool_drain.drain_nodes(client, nodes, reason, allowed, timeout_s, turns, say)

    sources.change_cluster(flags, one if len(named) == 1 else several)
