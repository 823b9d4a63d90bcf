"""When a service should be restarted: a watch that stays dead, or work that never ends."""

from collections.abc import Sequence
from typing import Any

from gpuctl.kube.watch import Watch
from gpuctl.kube.workqueue import WorkQueue

# Long, because a restart cannot mend an API server that is down, and every call has a timeout.
LIMIT_S = 300.0


class Health:
    """The liveness probe of a service, over the watches and queues that it runs just now."""

    def __init__(self) -> None:
        self.watches: Sequence[Watch[Any]] = ()
        self.queues: Sequence[WorkQueue[Any]] = ()

    def problem(self) -> str | None:
        """What a restart might mend, or None."""
        for watch in self.watches:
            if watch.silent_s() > LIMIT_S:
                return f"the watch of {watch.path} has been dead for {watch.silent_s():.0f} s"
        for queue in self.queues:
            if queue.longest_run_s() > LIMIT_S:
                return f"the work queue {queue.name} has hung for {queue.longest_run_s():.0f} s"
        return None
