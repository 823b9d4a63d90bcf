"""A pod that holds a share, and as much of a cluster as the watchdog talks to."""

from gpuctl.agent.enforcement.watchdog import Watchdog
from gpuctl.config.driver import DriverSettings
from gpuctl.objects.gpupods import GpuPod, HeldContainer, HeldDevice
from gpuctl.objects.meta import typed
from tests.virtual_time import now_s


def tenant(name, **device):
    """Its UID is ``uid-NAME`` and its container's ID is ``id-NAME``."""
    held = HeldDevice(**{"uuid": "GPU-a", "memory_mib": 1024, "compute": 0} | device)
    main = HeldContainer(name="main", devices=(held,), container_id=f"containerd://id-{name}")
    return GpuPod(namespace="ml", name=name, pod_uid=f"uid-{name}", node="n", containers=(main,))


class FakeCluster:
    """The watchdog's client and events. `happened` has the time, the pod and what it met."""

    def __init__(self, labels=None, **settings):
        self.happened, self.labels = [], labels or {}
        self.watchdog = Watchdog(DriverSettings(**settings), self, self)

    async def check(self, pods):
        earlier = self.watchdog.verdicts
        await self.watchdog.check(pods)
        for uid in self.watchdog.verdicts.keys() - earlier.keys():
            self.happened.append((now_s(), uid.removeprefix("uid-"), "verdict"))

    async def get(self, path, shape):
        return typed({"metadata": {"name": "ml", "labels": self.labels}}, shape, "")

    async def emit(self, about, reason, message):
        self.happened.append((now_s(), about["name"], reason))
