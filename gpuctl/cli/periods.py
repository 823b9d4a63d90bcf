"""Flags that name a Prometheus and a period."""

import os
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuctl.cli.durations import duration_s
from gpuctl.text import quoted

if TYPE_CHECKING:
    from gpuctl.inputs.history.prometheus import Prometheus

F = TypeVar("F", bound=Callable[..., Any])
_USUAL_S, _SHORTEST_S, _LONGEST_S = 30 * 86400, 600, 400 * 86400


def _time_s(_: click.Context, __: click.Parameter, written: str | None) -> float | None:
    from gpuctl.objects.meta import epoch_s

    if written is not None and (epoch_s(written) or 0) <= _LONGEST_S:
        raise click.BadParameter(f"{quoted(written)}; write a time such as 2027-02-01T00:00:00Z")
    return epoch_s(written)


def _headers(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    found = [re.fullmatch(r"([\w-]+):\s*(.+)", each, re.ASCII) for each in values]
    if not all(found):  # the value may be a secret, so it is not shown
        raise click.BadParameter("write NAME: VALUE, such as X-Scope-OrgID: team-a")
    return {each[1]: each[2] for each in found if each}


_OPTIONS = (
    click.option(
        "--prometheus", metavar="URL", help="Read the period's nodes, pods and use from it."
    ),
    click.option(
        "--since",
        "since_s",
        metavar="TIME",
        callback=duration_s("write a time from 10m to 400d, such as 30d", _SHORTEST_S, _LONGEST_S),
        help="The period's length.  [default: 30d]",
    ),
    click.option(
        "--until",
        "until_s",
        metavar="DATE",
        callback=_time_s,
        help="Its end, in UTC.  [default: now]",
    ),
    click.option(
        "--prometheus-token-file",
        metavar="FILE",
        type=click.Path(),
        help="A bearer token, which may also be in GPUCTL_PROMETHEUS_TOKEN.",
    ),
    click.option(
        "--prometheus-header",
        metavar="HEADER",
        multiple=True,
        callback=_headers,
        help="Such as 'X-Scope-OrgID: team-a'.",
    ),
)


def period_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def period_of(flags: dict[str, Any], *, of_all: bool = False) -> tuple[float, float]:
    """Takes its flags out. With no `--since`, a period is 30 days, or `of_all` time before."""
    end_s, length_s = flags.pop("until_s") or float(int(time.time())), flags.pop("since_s")
    return end_s - (length_s or (end_s if of_all else _USUAL_S)), end_s


def prometheus_of(flags: dict[str, Any]) -> "Prometheus | None":
    """Takes its flags out."""
    from gpuctl.files.encoding import read_utf8
    from gpuctl.inputs.history.prometheus import TOKEN_VARIABLE, Prometheus

    url, file, headers = (flags.pop(f"prometheus{end}") for end in ("", "_token_file", "_header"))
    if url is None:
        return None
    token = (
        read_utf8(file, most_bytes=2**20).decode() if file else os.environ.get(TOKEN_VARIABLE, "")
    )
    return Prometheus(url, token.strip().removeprefix("Bearer "), headers)
