"""What the agent needs of each API through which the kubelet asks for devices."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from gpuctl.errors import RunError
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.pods import Pod

T = TypeVar("T")

LastReport = Callable[[Pod], GpuPod | None]
"""The stored GpuPod of that very pod, if there is one."""


class FrontEnd(Protocol):
    """It answers the kubelet by calling the `Preparer`, and knows whom it has served.

    Usage, limits, the watchdog, GpuPods and `unprepare` all follow from its holdings.
    """

    def holdings(self, pods: Sequence[Pod], last: LastReport) -> list[GpuPod]:
        """A report without measurements on each of these live pods that asks it for a device."""


async def persist(attempt: Callable[[], Awaitable[T]], limit_s: float) -> T:
    """Try once, and again while it raises `RunError`, but never for much longer than the limit."""
    failure = RunError(f"the API server, kubelet or driver did not answer in {limit_s + 2:g} s")
    clock = asyncio.get_running_loop().time
    deadline = clock() + limit_s
    try:
        async with asyncio.timeout(limit_s + 2):  # an attempt under way may finish
            while True:
                try:
                    return await attempt()
                except RunError as error:
                    if clock() >= deadline:
                        raise
                    failure = error
                await asyncio.sleep(0.1)
    except TimeoutError:
        raise failure from None
