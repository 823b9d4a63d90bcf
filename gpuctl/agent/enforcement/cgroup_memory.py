"""The driver's cgroup memory limits: set, read back and repaired."""

import asyncio
import logging
from collections.abc import Iterable
from pathlib import Path

from gpuctl.agent.enforcement.cgroups import find_cgroup
from gpuctl.agent.enforcement.usage import Tenancy
from gpuctl.agent.gpu.base import Driver, DriverError
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.gpu.workers import Workers
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects.gpupods import GpuPod

log = logging.getLogger(__name__)


class Limits:
    def __init__(
        self, cgroup_root: Path, cards: Cards, driver: Driver, workers: Workers, events: Events
    ) -> None:
        self._root, self._cards, self._events = cgroup_root, cards, events
        self._driver, self._workers = driver, workers
        self._confirmed: set[Tenancy] = set()
        self._cgroups: dict[str, Path | None] = {}

    def enforcement(self, tenancy: Tenancy) -> str:
        """`cgroup` only for a limit that has been read back."""
        card = self._cards.known.get(tenancy[2])
        if card is not None and card.mig:
            return "mig"
        return "cgroup" if tenancy in self._confirmed else "watchdog"

    async def apply(self, pods: Iterable[GpuPod]) -> None:
        limited = {u for u, card in self._cards.known.items() if card.enforcement == "cgroup"}
        confirmed, cgroups = set(), {}
        for pod in pods:
            for each in pod.containers:
                run = each.container_id.rpartition("/")[2]
                shares = [d for d in each.devices if d.uuid in limited and d.compute < FULL_COMPUTE]
                if not run or not shares:
                    continue
                # A run has an ID only once its cgroup exists, so one search settles it.
                if run not in self._cgroups:
                    self._cgroups[run] = await asyncio.to_thread(find_cgroup, self._root, run)
                cgroup = cgroups[run] = self._cgroups[run]
                for share in shares:
                    if cgroup and await self._hold(pod, share.uuid, cgroup, share.memory_mib):
                        confirmed.add((pod.pod_uid, each.name, share.uuid))
        self._confirmed, self._cgroups = confirmed, cgroups

    async def _hold(self, pod: GpuPod, uuid: str, cgroup: Path, limit_mib: int) -> bool:
        def repair() -> int | None:
            if self._driver.memory_limit_mib(uuid, cgroup) != limit_mib:
                self._driver.set_memory_limit(uuid, cgroup, limit_mib)
            return self._driver.memory_limit_mib(uuid, cgroup)

        try:
            if (found_mib := await self._workers.call(uuid, repair)) == limit_mib:
                return True
            problem = f"it reads back as {found_mib}"
        except DriverError as error:
            problem = str(error)
        if await asyncio.to_thread(cgroup.exists):  # else the container has just ended
            await self._events.emit(
                pod_reference(pod.namespace, pod.name, pod.pod_uid),
                "GpuLimitNotSet",
                f"The limit of {limit_mib} MiB on {uuid} is not set, so only the watchdog "
                f"holds it: {problem}.",
            )
        return False
