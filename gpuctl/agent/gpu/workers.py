"""Driver calls, off the event loop.

Each card has one thread, so changes to a card never interleave and a call that hangs stalls that
card alone. A hung call cannot be interrupted; the threads are daemons so that the agent can exit.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuctl.agent.gpu.base import DriverError

T = TypeVar("T")


class Hung(DriverError):
    """A call has outlasted the limit."""


class _Worker:
    """A thread that runs its jobs in order."""

    def __init__(self, name: str) -> None:
        self.jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self.jobs = queue.SimpleQueue()
        self.busy_since: float | None = None
        threading.Thread(target=self._work, name=f"driver {name}", daemon=True).start()

    def _work(self) -> None:
        while job := self.jobs.get():
            future, function = job
            if not future.set_running_or_notify_cancel():
                continue
            self.busy_since = time.monotonic()
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            finally:
                self.busy_since = None


class Workers:
    """Threads by name: one for each card, one for surveys and one for events."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._workers: dict[str, _Worker] = {}

    async def call(self, name: str, function: Callable[..., T], *args: Any) -> T:
        """Runs `function` on that thread. Once started it ends, even if nobody waits."""
        if name not in self._workers:
            self._workers[name] = _Worker(name)
        worker = self._workers[name]
        hung = Hung(f"the driver has not answered for {self._timeout_seconds:g} s")
        busy_since = worker.busy_since
        if busy_since is not None and time.monotonic() - busy_since > self._timeout_seconds:
            raise hung
        future: Future[T] = Future()
        worker.jobs.put((future, lambda: function(*args)))
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise hung from None

    def close(self) -> None:
        for worker in self._workers.values():
            worker.jobs.put(None)
