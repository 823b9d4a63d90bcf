"""Flags that `simulate` and `plan` share, so that both ask about the same cluster."""

import click

adopt_option = click.option(
    "--adopt",
    metavar="SELECTOR",
    multiple=True,
    help="As if gpuctl served these nodes; all for every GPU node.",
)
headroom_option = click.option(
    "--headroom",
    "headroom_percent",
    metavar="PERCENT",
    type=click.IntRange(0, 1000),
    default=20,
    help="Added to each peak of --usage.  [default: 20]",
)
