"""What the agent needs of each API through which the kubelet asks for devices."""

from collections.abc import Callable, Sequence
from typing import Protocol

from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.pods import Pod

LastReport = Callable[[Pod], GpuPod | None]
"""The stored GpuPod of that very pod, if there is one."""


class FrontEnd(Protocol):
    """It answers the kubelet by calling the `Preparer`, and knows whom it has served.

    Usage, limits, the watchdog, GpuPods and `unprepare` all follow from its holdings.
    """

    def holdings(self, pods: Sequence[Pod], last: LastReport) -> list[GpuPod]:
        """A report without measurements on each of these live pods that asks it for a device."""
