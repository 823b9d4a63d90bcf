"""A queue of keys to reconcile, with backoff for each, after client-go's rate-limited work queue.

A reconciler is given a key and never an event, and works out the rest from current state. So a key
that is added many times runs once, and a failure needs no more than running the key again later.
See https://pkg.go.dev/k8s.io/client-go/util/workqueue.

Time is the event loop's, which tests replace with a virtual one.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from gpuctl.errors import InputError, RunError

log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)

Reconcile = Callable[[K], Awaitable[float | None]]
"""Returns None when done, or the seconds after which to look again. Raises to back off."""


class WorkQueue(Generic[K]):
    """Runs `reconcile` for each added key. A key never runs twice at once, nor harms another.

    `gate` is awaited before each run, and so can hold all work back.
    """

    def __init__(
        self,
        name: str,
        reconcile: Reconcile[K],
        *,
        workers: int = 1,
        gate: Callable[[], Awaitable[object]] | None = None,
        first_retry_s: float = 0.25,
        last_retry_s: float = 60.0,
    ) -> None:
        self.name = name
        self.failures = 0
        """How many runs have raised, in all."""
        self._reconcile, self._workers = reconcile, workers
        self._gate = gate
        self._first_retry_s, self._last_retry_s = first_retry_s, last_retry_s
        self._due: dict[K, None] = {}  # in order of arrival
        self._running: dict[K, float] = {}  # to when its run began
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._backoff: dict[K, tuple[float, str]] = {}  # the last delay, and the last complaint
        self._idle: list[asyncio.Future[None]] = []  # one for each worker that sleeps

    def __len__(self) -> int:
        """How many keys are due, running or waiting for their time."""
        return len(self._due.keys() | self._running.keys() | self._timers.keys())

    def add(self, key: K, after_s: float = 0.0) -> None:
        """Run the key soon, or after a delay. The earliest request wins, but for a backoff.

        A key that has failed waits out its backoff however often it is added, or a stream of
        events would turn one broken object into a stream of failing calls.
        """
        if key in self._backoff and key in self._timers:
            return
        if after_s > 0:
            self._set_timer(key, after_s)
        else:
            self._make_due(key)

    def forget(self, key: K) -> None:
        """Drop all that is kept for a key whose object is gone."""
        if self._timers or self._due or self._backoff:
            self._cancel_timer(key)
            self._due.pop(key, None)
            self._backoff.pop(key, None)

    def longest_run_s(self) -> float:
        """For how long the oldest unfinished run has lasted, which a liveness probe can judge."""
        now = asyncio.get_running_loop().time()
        return now - min(self._running.values(), default=now)

    async def run(self) -> None:
        """Work until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._workers):
                    group.create_task(self._work())
        finally:
            for key in list(self._timers):
                self._cancel_timer(key)

    async def _work(self) -> None:
        while True:
            if self._gate is not None and self._due:
                await self._gate()
            # Of the keys that are due, at most `workers` are running, so this looks at few.
            for key in self._due:
                if key not in self._running:
                    del self._due[key]
                    await self._attempt(key)
                    if self._due:  # a reconciler that never waits must not hog the loop
                        await asyncio.sleep(0)
                    break
            else:
                self._idle.append(woken := asyncio.get_running_loop().create_future())
                await woken

    async def _attempt(self, key: K) -> None:
        self._running[key] = asyncio.get_running_loop().time()
        try:
            again_s = await self._reconcile(key)
        except Exception as error:  # a bug that one object provokes must not end the service
            self._back_off(key, error)
        else:
            self._backoff.pop(key, None)
            if again_s is not None:
                self.add(key, again_s)
        finally:
            del self._running[key]

    def _back_off(self, key: K, error: Exception) -> None:
        self.failures += 1
        last_s, complaint = self._backoff.get(key, (0.0, None))
        if str(error) != complaint:
            expected = isinstance(error, InputError | RunError | OSError)
            log.warning(
                "will retry work=%s key=%s error=%s", self.name, key, error, exc_info=not expected
            )
        delay_s = min(max(2 * last_s, self._first_retry_s), self._last_retry_s)
        self.forget(key)
        self._backoff[key] = delay_s, str(error)
        self._set_timer(key, max(delay_s, getattr(error, "retry_after_s", 0.0)))

    def _make_due(self, key: K) -> None:
        self._cancel_timer(key)
        self._due[key] = None
        while self._idle:
            if not (woken := self._idle.pop()).cancelled():
                woken.set_result(None)
                break

    def _set_timer(self, key: K, after_s: float) -> None:
        if key in self._due:
            return
        loop = asyncio.get_running_loop()
        when, earlier = loop.time() + after_s, self._timers.get(key)
        if earlier is None or when < earlier.when():
            self._cancel_timer(key)
            self._timers[key] = loop.call_at(when, self._make_due, key)

    def _cancel_timer(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
