"""`gpuctl node adopt`, `switch` and `release`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuctl.cli import output, sources
from gpuctl.cli.cordon import dry_run_option, require_some_nodes, selector_option, timeout_option
from gpuctl.cli.options import settings_options
from gpuctl.config.common import ClusterSettings

if TYPE_CHECKING:
    from gpuctl.kube.client import Client
    from gpuctl.operations.progress import Say

F = TypeVar("F", bound=Callable[..., Any])


def _nodes(command: F) -> F:
    return selector_option(dry_run_option(settings_options(ClusterSettings)(command)))


def _namespace(named: tuple[str, ...], selector: str, flags: dict[str, Any]) -> str:
    """gpuctl's own namespace, once the arguments are known to choose some nodes."""
    from gpuctl.config.load import load

    require_some_nodes(named, selector)
    return load(ClusterSettings, flags).namespace


@click.group()
def node() -> None:
    """Hand nodes' cards to gpuctl, or take them back."""


@node.command()
@click.option(
    "--probe", is_flag=True, help="Then run a pod on each, and check its card and its driver."
)
@click.option(
    "--probe-image",
    default="",
    metavar="IMAGE",
    help="Probe with this image, which needs a shell; else with the agent's.",
)
@timeout_option("How long a probe waits for the agent, and then for its pod.")
@_nodes
def adopt(
    named: tuple[str, ...],
    selector: str,
    dry_run: bool,
    probe: bool,
    probe_image: str,
    timeout_s: float,
    **flags: Any,
) -> None:
    """Start the agent on nodes. Exit 1 if another system is in the way, or a probe fails."""
    from gpuctl.operations import membership
    from gpuctl.operations.probe import ProbeOptions

    namespace = _namespace(named, selector, flags)
    options = ProbeOptions(namespace=namespace, image=probe_image, timeout_s=timeout_s)

    async def work(client: "Client", say: "Say") -> None:
        await membership.adopt(
            client,
            await membership.select_nodes(client, named, selector),
            namespace,
            say,
            lambda line: output.warn([line]),
            dry_run=dry_run,
            probing=options if probe or probe_image else None,
        )

    sources.change_cluster(flags, work)


@node.command()
@click.option(
    "--to",
    "wanted",
    type=click.Choice(["device-plugin", "dra"]),
    required=True,
    help="The hand-off that the nodes should have.",
)
@timeout_option("How long to wait for a node. Going to dra takes over five minutes.", 480)
@_nodes
def switch(
    named: tuple[str, ...],
    selector: str,
    dry_run: bool,
    wanted: str,
    timeout_s: float,
    **flags: Any,
) -> None:
    """Change how nodes hand cards over. Exit 1 if one has GPU pods, or cannot do it."""
    from gpuctl.operations import hand_off, membership

    _namespace(named, selector, flags)

    async def work(client: "Client", say: "Say") -> None:
        nodes = await membership.select_nodes(client, named, selector)
        await hand_off.switch(client, nodes, wanted, say, dry_run=dry_run, timeout_s=timeout_s)

    sources.change_cluster(flags, work)


@node.command()
@_nodes
def release(named: tuple[str, ...], selector: str, dry_run: bool, **flags: Any) -> None:
    """Stop the agent, and remove gpuctl's capacity and slices. Exit 1 if pods are in the way."""
    from gpuctl.operations import membership

    namespace = _namespace(named, selector, flags)

    async def work(client: "Client", say: "Say") -> None:
        nodes = await membership.select_nodes(client, named, selector)
        await membership.release(client, nodes, namespace, say, dry_run=dry_run)

    sources.change_cluster(flags, work)
