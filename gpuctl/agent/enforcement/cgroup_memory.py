"""The driver's cgroup memory limits: set, read back and repaired."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.edits import Edits
from gpuctl.agent.enforcement.base import RunningContainer
from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.base import Driver, DriverError
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.gpu.workers import Workers
from gpuctl.agent.tenants import Owner
from gpuctl.config.driver import DriverSettings
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.errors import RunError
from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects import variables
from gpuctl.objects.gpupods import HeldDevice

log = logging.getLogger(__name__)

LIMIT_VARIABLE, REQUEST_VARIABLE = "NVIDIA_GPU_MEMORY_LIMIT", "NVIDIA_GPU_MEMORY_REQUEST"

# A pod's status can say "running" for a few seconds after the container and its cgroup have gone.
_SEARCHES_BEFORE_EVENT = 4


class _Run(Struct):
    id: str
    cgroup: Path | None = None
    failed_searches: int = 0
    limited: set[str] = set()
    """The cards on which its limit was last read back."""
    cleared: set[str] = set()
    """Its whole cards on which it has been seen to have no limit."""


class _Late(Struct):
    """The driver counts from zero when a cgroup first gets a limit, and never sees older memory.

    See memacct.c in https://github.com/NVIDIA/open-gpu-kernel-modules, from 615 on.
    """

    by_pod: dict[str, set[tuple[str, str]]] = {}
    """The container IDs and cards for which a limit may have come too late."""


class CgroupMemory:
    """The `Enforcer` for driver 615 and later."""

    level = "cgroup"

    def __init__(
        self,
        settings: DriverSettings,
        cards: Cards,
        driver: Driver,
        workers: Workers,
        events: Events,
        container_of: Callable[[int], tuple[str, str] | None] = cgroups.container_of,
    ) -> None:
        self._root, self._cards, self._events = Path(settings.cgroup_root), cards, events
        self._driver, self._workers, self._container_of = driver, workers, container_of
        self._late_path = Path(settings.state_dir, "late-limits.json")
        self._late = read_json(self._late_path, _Late)
        self._runs: dict[tuple[str, str], _Run] = {}  # by pod UID and container name

    async def prepare(
        self, owner: Owner, grants: Sequence[Grant], annotations: Mapping[str, str]
    ) -> Edits:
        """The toolkit's hook applies these variables before the workload starts.

        It takes one figure for all cards; `enforce` then lowers each card's to its own.
        """
        if not all(map(self._applies, grants)):
            return Edits()
        limit_mib = max(grant.memory_mib for grant in grants)
        limits = {LIMIT_VARIABLE: str(limit_mib), REQUEST_VARIABLE: "0"}
        # The driver has CUDA report the limit as the card's size.
        return Edits(env=limits | {variables.FRACTION: "1"})

    async def prepare_again(self, owner: Owner, container: str, earlier: Edits) -> None:
        """The variables are all that it needs."""

    async def enforce(self, container: RunningContainer) -> None:
        key = container.pod.uid, container.name
        shares = list(filter(self._applies, container.devices))
        whole = [d.uuid for d in container.devices if self._limitable(d) and d not in shares]
        if not shares and not whole:
            self._runs.pop(key, None)
            return
        if key not in self._runs or self._runs[key].id != container.id:
            self._runs[key] = _Run(container.id)
        run = self._runs[key]
        cgroup = run.cgroup = run.cgroup or await self._find_cgroup(
            container, run, tell=bool(shares)
        )
        for uuid in set(whole) - run.cleared:
            await self._clear_inherited(uuid, cgroup)
            run.cleared.add(uuid)
        for share in shares:
            if await self._hold(container, share, cgroup):
                run.limited.add(share.uuid)
            else:
                run.limited.discard(share.uuid)

    def holds(self, container_id: str, uuid: str) -> bool:
        return any(run.id == container_id and uuid in run.limited for run in self._runs.values())

    def release(self, owner: Owner) -> None:
        self._runs = {key: run for key, run in self._runs.items() if key[0] != owner.uid}
        if self._late.by_pod.pop(owner.uid, None):
            write_json(self._late_path, self._late)

    def _limitable(self, share: Grant | HeldDevice) -> bool:
        card = self._cards.known.get(share.uuid)
        return card is not None and card.enforcement == self.level

    def _applies(self, share: Grant | HeldDevice) -> bool:
        # A share of a card with no known size has no memory figure.
        return self._limitable(share) and share.compute < FULL_COMPUTE and share.memory_mib > 0

    async def _clear_inherited(self, uuid: str, cgroup: Path) -> None:
        """memacct.c keeps a limit by its cgroup's address, which a later cgroup may be given."""
        if await self._workers.call(uuid, self._driver.memory_limit_mib, uuid, cgroup) is not None:
            await self._workers.call(uuid, self._driver.set_memory_limit, uuid, cgroup, None)

    async def _find_cgroup(self, container: RunningContainer, run: _Run, *, tell: bool) -> Path:
        found = await self._workers.call("cgroups", cgroups.find_cgroup, self._root, _bare(run.id))
        if found is not None:
            log.info(
                "found pod=%s container=%s cgroup=%s", container.pod.name, container.name, found
            )
            return found
        problem = f"no cgroup of container {container.name} is under {self._root}; check cgroupRoot"
        run.failed_searches += 1
        if tell and run.failed_searches >= _SEARCHES_BEFORE_EVENT:
            message = f"Its memory limit is not set, so only the watchdog holds it: {problem}."
            await self._tell(container, "GpuLimitNotSet", message)
        raise RunError(problem)

    async def _hold(self, container: RunningContainer, share: HeldDevice, cgroup: Path) -> bool:
        uuid, limit = share.uuid, f"The limit of {share.memory_mib} MiB on {share.uuid}"
        try:
            problem = await self._repair(container, share, cgroup)
        except DriverError as error:
            problem = str(error)
        if problem:
            if await self._workers.call("cgroups", cgroup.exists):  # else it has just ended
                message = f"{limit} is not set, so only the watchdog holds it: {problem}."
                await self._tell(container, "GpuLimitNotSet", message)
            return False
        if (container.id, uuid) in self._late.by_pod.get(container.pod.uid, ()):
            message = (
                f"{limit} was set after container {container.name} had taken memory, which only "
                "the watchdog counts. A container toolkit with the limit hook sets it in time."
            )
            await self._tell(container, "GpuLimitLate", message)
            return False
        return True

    async def _repair(self, container: RunningContainer, share: HeldDevice, cgroup: Path) -> str:
        """Returns what is wrong, if the limit does not read back."""
        uuid, driver, call = share.uuid, self._driver, self._workers.call
        if advice := await call("cgroups", cgroups.why_unaccounted, self._root, cgroup):
            return str(advice)  # a limit would read back, and hold nothing
        found_mib = await call(uuid, driver.memory_limit_mib, uuid, cgroup)
        if found_mib == share.memory_mib:
            return ""
        # The hook's figure is that of the largest share. Any other is an ancestor's, or none.
        if first := found_mib not in [each.memory_mib for each in container.devices]:
            self._note_late(container, uuid, late=True)  # first, in case the agent is killed
        await call(uuid, driver.set_memory_limit, uuid, cgroup, share.memory_mib)
        if first:
            sample = await call(uuid, driver.sample, uuid)
            own = container.pod.uid, _bare(container.id)
            late = any(self._container_of(each.pid) == own for each in sample.processes)
            self._note_late(container, uuid, late=late)
        found_mib = await call(uuid, driver.memory_limit_mib, uuid, cgroup)
        return "" if found_mib == share.memory_mib else f"it reads back as {found_mib}"

    def _note_late(self, container: RunningContainer, uuid: str, *, late: bool) -> None:
        entry, entries = (container.id, uuid), self._late.by_pod.get(container.pod.uid, set())
        if late != (entry in entries):
            by_pod = self._late.by_pod | {container.pod.uid: entries ^ {entry}}
            noted = _Late({uid: each for uid, each in by_pod.items() if each})
            write_json(self._late_path, noted)
            self._late = noted

    async def _tell(self, container: RunningContainer, reason: str, message: str) -> None:
        pod = container.pod
        await self._events.emit(pod_reference(pod.namespace, pod.name, pod.uid), reason, message)


def _bare(container_id: str) -> str:
    return container_id.rpartition("/")[2]
