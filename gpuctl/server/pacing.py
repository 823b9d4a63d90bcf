"""Keeping background searches from crowding out the calls that somebody is waiting for."""

import asyncio

_SLICE_S = 0.005
_REST_PER_WORK = 2  # so one kind of search takes at most a third of the event loop's time


class Pace:
    """Await `rest` between the steps of a long computation that has no other reason to wait.

    Yielding for one turn of the loop would not do: answering an HTTP call takes several.
    """

    def __init__(self) -> None:
        self._began_s = asyncio.get_running_loop().time()

    async def rest(self, *, at_end: bool = False) -> None:
        """Pause in proportion to the work since the last pause, if that is enough to matter."""
        loop = asyncio.get_running_loop()
        if (worked_s := loop.time() - self._began_s) >= _SLICE_S or at_end:
            await asyncio.sleep(worked_s * _REST_PER_WORK)
            self._began_s = loop.time()
