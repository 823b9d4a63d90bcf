"""Flags for the rules that advice keeps, which `plan`, `repack` and `simulate` share."""

import click

from gpuctl.text import quoted

_RISKS = ("model", "arch", "spot", "spread", "stateful")


def _risks(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> frozenset[str]:
    names = {name.strip().lower() for value in values for name in value.split(",")} - {""}
    if unknown := sorted(names.difference(_RISKS)):
        raise click.BadParameter(f"{quoted(unknown[0])}; write some of {','.join(_RISKS)}")
    return frozenset(names)


allow_option = click.option(
    "--allow",
    metavar="RISKS",
    multiple=True,
    callback=_risks,
    shell_complete=lambda _, __, typed: [each for each in _RISKS if each.startswith(typed)],
    help=f"Lift rules for a safe move: any of {','.join(_RISKS)}.",
)
max_busy_option = click.option(
    "--max-busy",
    "max_busy_percent",
    metavar="PERCENT",
    type=click.IntRange(1, 100),
    default=70,
    help="Share no card beyond so much measured compute.  [default: 70]",
)
