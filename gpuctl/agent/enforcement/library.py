"""The `library` level: HAMi-core, preloaded into a container, refuses what passes its share."""

import logging
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.edits import Edits
from gpuctl.agent.enforcement import library_contract as contract
from gpuctl.agent.enforcement.base import RunningContainer
from gpuctl.agent.enforcement.library_files import LibraryFiles
from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.gpu.workers import Workers
from gpuctl.agent.tenants import Owner
from gpuctl.config.driver import DriverSettings
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.kube.events import Events, node_reference, pod_reference
from gpuctl.objects import names, variables
from gpuctl.objects.gpupods import HeldDevice
from gpuctl.objects.meta import Metadata

log = logging.getLogger(__name__)

_THREAD = "library"

_Key = tuple[str, str]
"""A pod's UID and a container's name."""


class _Run(Struct):
    id: str
    limited: bool = False
    escapes: dict[int, bool] = {}
    """For each process on its cards, whether it is the container's and lacks the library."""


class LibraryLimit:
    """The `Enforcer` for shares on cards that have nothing stronger.

    `local` gives the path at which the agent can open a file of the host.
    """

    level = "library"

    def __init__(
        self,
        settings: DriverSettings,
        local: Callable[[str], Path],
        cards: Cards,
        workers: Workers,
        events: Events,
        namespace: Callable[[str], Awaitable[Metadata]],
        container_of: Callable[[int], tuple[str, str] | None] = cgroups.container_of,
    ) -> None:
        self._source, self._local = settings.limit_library_file, local
        self._files = LibraryFiles(settings.limit_library_dir, local(settings.limit_library_dir))
        self._cards, self._workers, self._events = cards, workers, events
        self._namespace, self._container_of = namespace, container_of
        self._runs: dict[_Key, _Run] = {}
        self._left_out: dict[_Key, str] = {}
        self._told_problem = ""

    async def prepare(
        self, owner: Owner, grants: Sequence[Grant], annotations: Mapping[str, str]
    ) -> Edits:
        """Without a usable library the container starts as it would with the setting off."""
        key = owner.uid, grants[0].container
        applies = self._source and any(map(self._applies, grants))
        wanted = await self._allowed_wish(owner, annotations) if applies else "false"
        if wanted == "false":
            self._files.remove(*key)  # under DRA an earlier call may have decided otherwise
            return Edits()
        if problem := await self._workers.call(_THREAD, self._make_files, key):
            self._left_out[key] = problem
            return Edits()
        self._left_out.pop(key, None)
        limits = contract.variables(
            cards=len(grants),
            memory_mib=min(grant.memory_mib for grant in grants),
            compute=0 if wanted == "memory" else min(grant.compute for grant in grants),
            cache=contract.INSIDE[contract.CACHE],
        )
        # The library has CUDA report the share as the card's size.
        return Edits(env=limits | {variables.FRACTION: "1"}, mounts=self._files.mounts(*key))

    async def prepare_again(self, owner: Owner, container: str, earlier: Edits) -> None:
        """The kubelet mounts the same files, whatever the setting and the annotation are by now."""
        key = owner.uid, container
        if contract.is_preloaded(earlier):
            await self._workers.call(_THREAD, self._restore_files, key)

    async def enforce(self, container: RunningContainer) -> None:
        if not any(map(self._applies, container.devices)):
            return
        key = container.pod.uid, container.name
        problem = self._left_out.get(key) or await self._workers.call(
            _THREAD, self._inspect, container, self._pids(container.devices)
        )
        if problem:
            pod = container.pod
            await self._events.emit(
                pod_reference(pod.namespace, pod.name, pod.uid),
                "GpuLimitNotSet",
                f"Only the watchdog holds container {container.name}: {problem}.",
            )

    def holds(self, container_id: str, uuid: str) -> bool:
        return any(run.id == container_id and run.limited for run in self._runs.copy().values())

    def release(self, owner: Owner) -> None:
        for kept in (self._runs, self._left_out):
            for key in [key for key in kept.copy() if key[0] == owner.uid]:
                del kept[key]
        self._files.remove(owner.uid)

    async def tend(self, node: str, live_uids: Container[str]) -> None:
        """Puts an event on the Node while the library is unusable, and clears up after old pods."""
        if problem := self._source and await self._workers.call(_THREAD, self._problem):
            message = f"New containers get no limit library: {problem}."
            await self._events.emit(node_reference(node), "GpuLimitLibraryUnusable", message)
        if problem and problem != self._told_problem:
            log.warning("new containers get no limit library reason=%s", problem)
        self._told_problem = problem
        await self._workers.call(_THREAD, self._files.remove_orphans, live_uids)

    async def _allowed_wish(self, owner: Owner, annotations: Mapping[str, str]) -> str:
        """What the pod declines, where an administrator has let its namespace do so."""
        wish = annotations.get(names.LIBRARY_LIMIT, "")
        if wish not in ("false", "memory"):
            return ""
        if (await self._namespace(owner.namespace)).labels.get(names.MAY_DECLINE_LIBRARY) == "true":
            return wish
        await self._events.emit(
            pod_reference(owner.namespace, owner.name, owner.uid),
            "GpuLimitKept",
            f"{names.LIBRARY_LIMIT} is ignored, since the namespace lacks the label "
            f"{names.MAY_DECLINE_LIBRARY}=true.",
        )
        return ""

    def _applies(self, share: Grant | HeldDevice) -> bool:
        card = self._cards.known.get(share.uuid)
        weakest = card is not None and card.enforcement == "watchdog"
        return weakest and share.compute < FULL_COMPUTE and share.memory_mib > 0

    def _problem(self) -> str:
        advice = contract.why_unusable(self._local(self._source), self._files.local)
        return f"{self._source} {advice}" if advice else ""

    def _make_files(self, key: _Key) -> str:
        """Returns what is wrong, if the container cannot have the library."""
        has_copy = self._files.has_library(*key)
        if not has_copy and (problem := self._problem()):
            return problem
        try:
            self._files.make(*key, None if has_copy else self._local(self._source))
        except OSError as error:
            if not has_copy:
                self._files.remove(*key)
            return f"the limit library's files cannot be made: {error}"
        return ""

    def _restore_files(self, key: _Key) -> None:
        usable = self._source and not self._problem()
        self._files.make(*key, self._local(self._source) if usable else None)

    def _pids(self, devices: Sequence[HeldDevice]) -> set[int]:
        samples = filter(None, (self._cards.samples.get(each.uuid) for each in devices))
        return {each.pid for sample in samples for each in sample.processes if each.compute}

    def _inspect(self, container: RunningContainer, pids: set[int]) -> str:
        """Updates the verdict on a container, and returns what is wrong with it. It blocks."""
        key = container.pod.uid, container.name
        cache, run = self._files.cache(*key), self._runs.get(key)
        if not cache.is_file():
            self._runs.pop(key, None)
            return ""
        self._files.trim(*key)
        if run is None or run.id != container.id:
            if run:  # with DRA, nothing is prepared before a restart
                contract.empty_if_unused(cache)
            run = self._runs[key] = _Run(container.id)
        own = container.pod.uid, container.id.rpartition("/")[2]
        run.escapes = {
            pid: run.escapes[pid]
            if pid in run.escapes
            else self._container_of(pid) == own and contract.is_counted(pid, cache) is False
            for pid in pids
        }
        stated = contract.stated_limits_mib(cache)
        problem = _against(container.devices, stated, escapes=any(run.escapes.values()))
        run.limited = stated is not None and not problem
        return problem


def _against(devices: Sequence[HeldDevice], stated: list[int] | None, *, escapes: bool) -> str:
    if escapes:
        return (
            "a process uses the GPU without the limit library, as happens if the library cannot "
            "be loaded in this image, or if the process has lost the container's environment"
        )
    share_mib = min(each.memory_mib for each in devices)
    if stated and not all(0 < mib <= share_mib for mib in stated[: len(devices)]):
        return (
            f"the limit library does not have the share of {share_mib} MiB as its limit; remove "
            "CUDA_DEVICE_MEMORY_LIMIT variables from the pod"
        )
    return ""
