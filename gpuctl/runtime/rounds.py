"""Work that is repeated for ever, and that a failed call only postpones."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from gpuctl.errors import InputError, RunError

log = logging.getLogger(__name__)

_BREATH_S = 0.05  # lets a burst of changes share one round


class Rounds:
    def __init__(self) -> None:
        self._hurried: list[asyncio.Event] = []

    def hurry(self, *_: object) -> None:
        """Start the next round of all `hurried` work now."""
        for event in self._hurried:
            event.set()

    async def repeat(
        self, work: Callable[[], Awaitable[object]], pause_s: float, *, hurried: bool = False
    ) -> None:
        early, complaint = asyncio.Event(), ""
        if hurried:
            self._hurried.append(early)
        while True:
            early.clear()
            try:
                await work()
                complaint = ""
            except (InputError, RunError, OSError) as error:
                if str(error) != complaint:
                    log.warning("will retry work=%s error=%s", work.__name__.strip("_"), error)
                complaint = str(error)
            await asyncio.sleep(min(_BREATH_S, pause_s))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(pause_s - _BREATH_S, 0)):
                    await early.wait()
