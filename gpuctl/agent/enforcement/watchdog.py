"""Finding the containers that use more GPU memory than they booked. The controller evicts them."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuctl.agent.enforcement.usage import Tenancy
from gpuctl.config.driver import DriverSettings
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects import names
from gpuctl.objects.gpupods import GpuPod, HeldDevice
from gpuctl.objects.meta import Object

log = logging.getLogger(__name__)

LIBRARY_MARGIN_MIB = 512
"""HAMi-core counts no loaded module, so a container at its limit is over it by the driver's count.

See https://github.com/Project-HAMi/HAMi/issues/1026.
"""
_PERIODS_IN_WINDOW = 4
_HELD = {"cgroup": "enforced by the driver", "library": "kept by a library that has missed some"}


@dataclass
class _Overuse:
    """One container's recent time over its share of one card."""

    facts: str = ""
    is_over: bool = False
    spans: deque[tuple[float, float]] = field(default_factory=deque)
    """When each ended, and its length in seconds."""
    action: str = ""
    action_read_at_s: float = -math.inf


class Watchdog:
    """Warns a container that is over its share, and asks for its eviction if that lasts.

    It also watches limited containers: the driver does not count what they took before its limit
    was set, and the library counts only what passes through it.
    """

    def __init__(self, settings: DriverSettings, client: Client, events: Events) -> None:
        self.verdicts: dict[str, str] = {}
        """By UID, why a pod should be evicted."""
        self._settings, self._client, self._events = settings, client, events
        self._overuses: dict[Tenancy, _Overuse] = {}
        self._checked_at_s = 0.0

    async def check(self, pods: Iterable[GpuPod]) -> None:
        """Judges the latest measurements."""
        now_s, by_uid = asyncio.get_running_loop().time(), {pod.pod_uid: pod for pod in pods}
        over = {
            (pod.pod_uid, each.name, device.uuid): device
            for pod in by_uid.values()
            for each in pod.containers
            for device in each.devices
            if _is_over(device)
        }
        new = over.keys() - self._overuses.keys()
        self._advance(over, now_s)
        for tenancy in new:
            pod, held = by_uid[tenancy[0]], _HELD.get(over[tenancy].enforcement, "advisory")
            await self._events.emit(
                pod_reference(pod.namespace, pod.name, pod.pod_uid),
                "GpuMemoryOveruse",
                f"{self._overuses[tenancy].facts}; the limit is {held}. "
                f"Raise {names.MEMORY}, or use less.",
            )
        verdicts = {}
        for (uid, _, _), overuse in self._overuses.items():
            over_s = sum(length_s for _, length_s in overuse.spans)
            lasted = uid in by_uid and over_s >= self._settings.overuse_seconds
            if lasted and await self._action(overuse, by_uid[uid].namespace, now_s) == "evict":
                # The first wording stays, or every sample would rewrite the GpuPod.
                verdicts[uid] = self.verdicts.get(uid, overuse.facts)
        self.verdicts = verdicts

    def _advance(self, over: dict[Tenancy, HeldDevice], now_s: float) -> None:
        """Adds up time over a share within a window, so that a short dip starts nothing anew."""
        passed_s, self._checked_at_s = now_s - self._checked_at_s, now_s
        oldest_s = now_s - _PERIODS_IN_WINDOW * self._settings.overuse_seconds
        for tenancy, overuse in list(self._overuses.items()):
            if overuse.is_over and tenancy in over:
                overuse.spans.append((now_s, passed_s))
            elif overuse.is_over:  # one sample vouches for no longer, however late this check is
                overuse.spans.append((now_s, min(passed_s, self._settings.sample_seconds)))
            while overuse.spans and overuse.spans[0][0] <= oldest_s:
                overuse.spans.popleft()
            overuse.is_over = False
            if not overuse.spans:
                del self._overuses[tenancy]
        for tenancy, device in over.items():
            overuse = self._overuses.setdefault(tenancy, _Overuse())
            overuse.is_over = True
            overuse.facts = (
                f"Container {tenancy[1]} uses {device.used_memory_mib} MiB of {device.uuid} "
                f"and booked {device.memory_mib} MiB"
            )

    async def _action(self, overuse: _Overuse, namespace: str, now_s: float) -> str:
        """What overuse leads to in that namespace. It is read again once a period."""
        if now_s - overuse.action_read_at_s >= self._settings.overuse_seconds:
            overuse.action_read_at_s = now_s  # first, so that a failure holds up no other pod
            metadata = (await self._client.get(paths.namespaces(namespace), Object)).metadata
            marks = metadata.annotations | metadata.labels
            overuse.action = marks.get(names.OVERUSE, self._settings.overuse)
            if overuse.action not in ("warn", "evict"):
                log.warning(
                    "only warning: namespace=%s has %s=%s; write warn or evict",
                    *(namespace, names.OVERUSE, overuse.action),
                )
        return overuse.action


def _is_over(device: HeldDevice) -> bool:
    # A share of a card of unknown size has no amount.
    if device.mig or device.compute >= FULL_COMPUTE or not device.memory_mib:
        return False
    margin_mib = LIBRARY_MARGIN_MIB if device.enforcement == "library" else 0
    return (device.used_memory_mib or 0) > device.memory_mib + margin_mib
