"""How an operation tells of its progress, and waits."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gpuctl.errors import RunError

T = TypeVar("T")

Say = Callable[[str], object]
"""Prints one line."""

POLL_S = 1.0


class GaveUp(RunError):
    """What was waited for did not happen in time."""


async def wait_for(look: Callable[[], Awaitable[T | None]], limit_s: float, what: str) -> T:
    """Poll until `look` returns something true, and return that. Raises `GaveUp` at the limit."""
    now = asyncio.get_running_loop().time
    deadline = now() + limit_s
    while not (found := await look()):
        if now() >= deadline:
            raise GaveUp(f"waited {limit_s:g} s for {what}")
        await asyncio.sleep(POLL_S)
    return found
