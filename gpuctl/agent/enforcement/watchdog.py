"""Naming, and then evicting, a container that uses more GPU memory than it booked."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from gpuctl.agent.enforcement.usage import Tenancy
from gpuctl.config.driver import DriverSettings
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.eviction import evict
from gpuctl.objects import names
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.meta import Object

log = logging.getLogger(__name__)

_HELD = {"cgroup": "enforced by the driver", "library": "kept by a library that has missed some"}


class Watchdog:
    """Warns a container that is over its share, and evicts its pod if that lasts.

    It also watches limited containers: the driver does not count what they took before its limit
    was set, and the library counts only what passes through it.
    """

    def __init__(
        self,
        settings: DriverSettings,
        client: Client,
        events: Events,
        evicted: Callable[[], object],
    ) -> None:
        self._settings, self._client, self._events = settings, client, events
        self._evicted = evicted
        self._since: dict[Tenancy, float] = {}

    async def check(self, pods: Iterable[GpuPod]) -> None:
        """Judges the latest measurements. `pods` must leave out those that are being deleted."""
        over = {
            (pod.pod_uid, each.name, device.uuid): (pod, device)
            for pod in pods
            for each in pod.containers
            for device in each.devices
            if device.mig is None
            and device.compute < FULL_COMPUTE
            and device.memory_mib  # 0 on a card of unknown size, where no amount was booked
            and (device.used_memory_mib or 0) > device.memory_mib
        }
        now, earlier = asyncio.get_running_loop().time(), self._since
        self._since = {tenancy: earlier.get(tenancy, now) for tenancy in over}
        for tenancy, (pod, device) in over.items():
            facts = (
                f"Container {tenancy[1]} uses {device.used_memory_mib} MiB of {device.uuid} "
                f"and booked {device.memory_mib} MiB"
            )
            about = pod_reference(pod.namespace, pod.name, pod.pod_uid)
            if tenancy not in earlier:
                held = _HELD.get(device.enforcement, "advisory")
                message = f"{facts}; the limit is {held}. Raise {names.MEMORY}, or use less."
                await self._events.emit(about, "GpuMemoryOveruse", message)
            elif now - earlier[tenancy] >= self._settings.overuse_seconds:
                self._since[tenancy] = now  # whatever the outcome, the next look is a period away
                if await self._action(pod.namespace) == "evict":
                    await self._evict(pod, facts)

    async def _action(self, namespace: str) -> str:
        metadata = (await self._client.get(paths.namespaces(namespace), Object)).metadata
        action = (metadata.annotations | metadata.labels).get(names.OVERUSE, self._settings.overuse)
        if action not in ("warn", "evict"):
            log.warning(
                "only warning: namespace=%s has %s=%s; write warn or evict",
                *(namespace, names.OVERUSE, action),
            )
        return action

    async def _evict(self, pod: GpuPod, facts: str) -> None:
        about = pod_reference(pod.namespace, pod.name, pod.pod_uid)
        if await evict(self._client, namespace=pod.namespace, name=pod.name, uid=pod.pod_uid):
            log.warning("evicted for overuse pod=%s", pod.key)
            self._evicted()
            await self._events.emit(about, "GpuMemoryEviction", f"{facts}, so it is evicted.")
        else:
            message = "It overuses GPU memory, but a disruption budget forbids its eviction."
            await self._events.emit(about, "GpuMemoryOveruse", message)
