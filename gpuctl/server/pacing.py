"""Keeping background work from crowding out the calls that somebody is waiting for."""

import asyncio
import contextlib
import math
from collections.abc import Iterator

_SLICE_S = 0.005
_REST_PER_WORK = 2  # so one kind of search takes at most a third of the event loop's time
_LULL_S, _LONGEST_S = 0.05, 30.0


class Pace:
    """Await `rest` between the steps of a long computation that has no other reason to wait.

    Yielding for one turn of the loop would not do: answering an HTTP call takes several.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began_s = asyncio.get_running_loop().time()

    def worked_s(self) -> float:
        return asyncio.get_running_loop().time() - self._began_s

    async def rest(self, at_end: bool = False) -> None:
        """Pause in proportion to the work since the last pause, if that is enough to matter."""
        if (worked_s := self.worked_s()) >= _SLICE_S or at_end:
            await asyncio.sleep(worked_s * _REST_PER_WORK)
            self.restart()


class Rush:
    """A run of Bindings with no lull between them. What only reports waits for its end."""

    def __init__(self) -> None:
        self.under_way = 0
        self._began_s = self._lull_s = -math.inf

    @contextlib.contextmanager
    def binding(self) -> Iterator[None]:
        time = asyncio.get_running_loop().time
        if not self.under_way and (now_s := time()) >= self._lull_s:
            self._began_s = now_s
        self.under_way += 1
        try:
            yield
        finally:
            self.under_way -= 1
            self._lull_s = time() + _LULL_S

    def is_on(self) -> bool:
        """One that goes on and on holds nothing back any more."""
        now_s = asyncio.get_running_loop().time()
        return bool(self.under_way or now_s < self._lull_s) and now_s < self._began_s + _LONGEST_S

    async def until_lull(self) -> None:
        while self.is_on():
            await asyncio.sleep(_LULL_S)
