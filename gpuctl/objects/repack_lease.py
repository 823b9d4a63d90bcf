"""The Lease through which `gpuctl repack --apply` asks `serve` to empty one node at a time.

Only `serve` can reserve cards, so it makes the moves. The command renews the Lease, and all that
`serve` has closed or reserved lapses when it stops doing so.
"""

from typing import TypeVar

import msgspec
from msgspec import Struct

from gpuctl.objects import names
from gpuctl.objects.meta import Object

T = TypeVar("T")

NAME = "gpuctl-repack"
LAPSE_S = 15.0
ORDER, PROGRESS = f"{names.PREFIX}order", f"{names.PREFIX}progress"
"""Its annotations, as are the next two."""
EVICTIONS = f"{names.PREFIX}evictions"
"""The times of those that `consolidate` made in the past hour."""
FAILED = f"{names.PREFIX}failed-owners"
"""The namespace and name of each owner whose moved pod was not replaced by a ready one."""


class OrderedMove(Struct, frozen=True):
    uid: str
    node: str
    cards: tuple[str, ...] = ()


class Order(Struct, frozen=True, rename="camel", omit_defaults=True):
    """Written by the command."""

    run: str
    node: str
    moves: tuple[OrderedMove, ...]
    timeout_seconds: float
    surge: bool = False


class Progress(Struct, frozen=True):
    """Written by `serve`, about the order of that run and node."""

    run: str
    node: str
    moved: int = 0
    doing: str = ""
    problem: str = ""
    """Why it has stopped."""
    done: bool = False


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def read(lease: Object | None, key: str, kind: type[T]) -> T | None:
    """One annotation. None if it is absent or unreadable."""
    try:
        return msgspec.json.decode(
            lease.metadata.annotations.get(key, "") if lease else "", type=kind
        )
    except msgspec.DecodeError:
        return None
