"""Named steps that are repeated for ever, so that one that fails or waits holds up no other."""

from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct

from gpuctl.kube.workqueue import WorkQueue

_GATHER_S = 0.05  # lets a burst of changes share one run
_LAST_RETRY_S = 2.0  # each of these guards the node, so none may stay away for long


class Loop(Struct, frozen=True):
    """A step, and the pause between its runs."""

    step: Callable[[], Awaitable[object]]
    period_s: float
    on_change: bool = False
    """It also runs soon after a watched object changes."""


class Loops:
    """A work queue whose keys are the names of its loops."""

    def __init__(self, name: str, loops: Mapping[str, Loop]) -> None:
        self._loops = loops
        self.queue = WorkQueue(name, self._step, workers=len(loops), last_retry_s=_LAST_RETRY_S)

    def changed(self) -> None:
        for name, loop in self._loops.items():
            if loop.on_change:
                self.queue.add(name, _GATHER_S)

    async def run(self) -> None:
        """Work until cancelled."""
        for name in self._loops:
            self.queue.add(name)
        await self.queue.run()

    async def _step(self, name: str) -> float:
        await self._loops[name].step()
        return self._loops[name].period_s
