"""Results go to stdout, and everything else to stderr."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import click

from gpuctl.text import printable

T = TypeVar("T")

_QUIET_S = 1.0
_LOG_EVERY_S = 5.0


def show(text: str) -> None:
    """In colour only on a terminal."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    encoding = sys.stdout.encoding or "utf-8"
    safe = text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)
    click.echo(safe, color=False if plain else None)


def show_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=1))


def show_page(page: str) -> None:
    click.echo(page.encode(), nl=False)


def warn(warnings: list[str], most: int | None = 20) -> None:
    for warning in warnings[:most]:
        click.echo(f"warning: {printable(warning)}", err=True)
    if most and len(warnings) > most:
        click.echo(f"warning: and {len(warnings) - most:,} more, which -o json lists", err=True)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Nothing is shown for a quick run. A terminal gets one line that changes, a log a few."""
    interactive, shown = sys.stderr.isatty(), False
    due = time.monotonic() + (_QUIET_S if interactive else _LOG_EVERY_S)

    def tell(line: str) -> None:
        nonlocal due, shown
        if time.monotonic() > due:
            click.echo(f"\r{line}\033[K" if interactive else line, err=True, nl=not interactive)
            due, shown = time.monotonic() + (0.2 if interactive else _LOG_EVERY_S), True

    yield tell
    if shown and interactive:
        click.echo("\r\033[K", err=True, nl=False)


def with_progress(items: list[T], label: str) -> Iterable[T]:
    with progress() as tell:
        for number, item in enumerate(items):
            if not number % 64:
                tell(f"{label}: {number:,} of {len(items):,} pods")
            yield item
