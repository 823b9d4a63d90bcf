"""Where a command gets its cluster and its policy from."""

import functools
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuctl.cli import output
from gpuctl.errors import InputError, RunError
from gpuctl.text import printable

if TYPE_CHECKING:
    from gpuctl.config.serve import ServeSettings
    from gpuctl.inputs.dump import Dump
    from gpuctl.kube.client import Client

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def from_option(command: F) -> F:
    described = "Read this dump and not the cluster. May be repeated."
    kind = click.Path(allow_dash=True)
    return click.option(
        "--from", "files", metavar="FILE", multiple=True, type=kind, help=described
    )(command)


def serve_settings(config: str | None, **flags: object) -> "ServeSettings | None":
    """The schema is slow to load, so it is consulted only if there is something to check."""
    if not (config or os.environ.get("GPUCTL_CONFIG") or os.environ.get("GPUCTL_POOLS")):
        return None
    from gpuctl.config.load import load
    from gpuctl.config.serve import ServeSettings

    return load(ServeSettings, {"config": config, **flags})


def chosen_policy(flag: str | None, config: str | None) -> str:
    from gpuctl.core.policies import DEFAULT_POLICY

    if settings := serve_settings(config, policy=flag):
        flag = settings.chosen_policy
    return flag or os.environ.get("GPUCTL_POLICY") or DEFAULT_POLICY


def on_cluster(flags: Mapping[str, Any], work: Callable[["Client"], Awaitable[T]]) -> T:
    """Run `work` with a client for the cluster that the flags, or else kubectl's rules, select."""
    import asyncio

    from gpuctl.config.common import AccessSettings
    from gpuctl.config.load import load
    from gpuctl.kube.access import find_access
    from gpuctl.kube.client import Client

    settings = load(AccessSettings, flags)
    access = find_access(settings.kubeconfig, settings.context)

    async def connected() -> T:
        async with Client(access, patient=True) as client:
            return await work(client)

    return asyncio.run(connected())


def change_cluster(
    flags: Mapping[str, Any], work: Callable[["Client", Callable[[str], None]], Awaitable[T]]
) -> T:
    """Run a command that writes. `work` gets a way to print, which first names the context."""
    from gpuctl.kube.client import ApiError

    async def announced(client: "Client") -> T:
        access = client.access

        @functools.cache
        def name_context() -> None:
            where = f"context {access.context}" if access.context else "this pod's cluster"
            click.echo(printable(f"using {where} ({access.server})"), err=True)

        def say(line: str) -> None:
            name_context()
            output.show(printable(line))

        try:
            return await work(client, say)
        except (InputError, RunError) as error:
            # "There is no such node" is often a wrong context. An unreachable one is named already.
            if not (isinstance(error, ApiError) and error.status == 0):
                name_context()
            raise

    return on_cluster(flags, announced)


def read(
    files: Sequence[str],
    flags: Mapping[str, Any],
    *,
    ledger: bool = False,
    own_namespace: str | None = None,
) -> "Dump":
    """`own_namespace` is as in `read_cluster`; a blank one stands for the context's."""
    if files:
        from gpuctl.inputs.dump import read_dump

        return read_dump(files)
    from gpuctl.inputs.live import read_cluster

    def listing(client: "Client") -> Awaitable["Dump"]:
        namespace = client.access.namespace if own_namespace == "" else own_namespace
        return read_cluster(client, ledger=ledger, own_namespace=namespace)

    return on_cluster(flags, listing)
