"""Running a test's coroutine on a clock that jumps, so that an hour of waiting takes no time.

::

    @on_virtual_time
    async def test_it_retries():
        async with running(queue.run()):
            await asyncio.sleep(3600)

The clock is the event loop's own `time()`. It jumps whenever nothing is ready, so it does not wait
for sockets or threads: give the code under test fakes that need neither.
"""

import asyncio
import contextlib
import functools
import selectors


class _JumpingSelector(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        ready = super().select(None if timeout is None else 0)
        if not ready and timeout:
            self.now_s += timeout
        return ready


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now_s


def run(coroutine):
    """Its result. A task that it leaves behind, or an error that nobody awaited, is a failure."""
    lost = []

    async def checked():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: lost.append(context))
        result = await coroutine
        await asyncio.sleep(0)  # lets tasks that were just cancelled end
        leaked = asyncio.all_tasks() - {asyncio.current_task()}
        assert not leaked, f"tasks were left running: {leaked}"
        return result

    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        result = runner.run(checked())
    assert not lost, f"errors were lost: {lost}"
    return result


def on_virtual_time(test):
    """Makes an ``async def`` test an ordinary one."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        run(test(*args, **kwargs))

    return wrapper


def now_s():
    return asyncio.get_running_loop().time()


@contextlib.asynccontextmanager
async def running(*loops):
    """Keeps endless coroutines going inside the block. One that fails, fails the test."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in loops]
        yield
        for task in tasks:
            task.cancel()
