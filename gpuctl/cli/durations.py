"""Lengths of time on the command line, such as ``90m`` or ``1h30m``."""

import re
from collections.abc import Callable

import click

from gpuctl.text import quoted

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)([smhdw])")


def duration_s(
    fix: str = "write a time with its unit, such as 90m or 4h",
    least_s: float = 0,
    most_s: float = float("inf"),
) -> Callable[[click.Context, click.Parameter, str | None], float | None]:
    """The callback of an option whose value is a length of time."""

    def parse(_: click.Context, __: click.Parameter, written: str | None) -> float | None:
        if written is None:
            return None
        seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _PART.findall(written))
        is_time = written == "0" or (written.strip() and not _PART.sub("", written).strip())
        if not (is_time and least_s <= seconds <= most_s):
            raise click.BadParameter(f"{quoted(written)}; {fix}")
        return seconds

    return parse
