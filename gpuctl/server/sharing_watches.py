"""The watches of GpuQueues and of other schedulers' PodGroups. A cluster may serve neither."""

import asyncio
import logging
from functools import partial

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.watch import Watch, by_name
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.gpuqueues import GpuQueue, parse_gpuqueue, read_history
from gpuctl.objects.groups import NATIVE, POD_GROUP_VERSIONS, read_pod_group
from gpuctl.objects.meta import Loose
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState

log = logging.getLogger(__name__)

_DISCOVER_S = 5.0


class SharingWatches:
    """A kind of PodGroup is watched from the moment that a GPU pod refers to one."""

    def __init__(self, client: Client, state: ClusterState) -> None:
        self._client, self._state = client, state
        self.stored: dict[str, Loose] = {}
        self.problems: dict[str, str] = {}
        """By name, why a queue's latest spec is not in force. Its last good one still is."""
        self.native: dict[tuple[str, str], tuple[str, Loose]] = {}
        """By namespace and name, Kubernetes' own PodGroups, each with its API's path."""
        self._parsed: dict[str, GpuQueue] = {}
        self._unrecalled: dict[str, Loose] = {}  # those whose stored history is yet to be read
        self.gpuqueues = Watch(
            client,
            paths.gpuqueues(),
            Loose,
            changed=self.set_gpuqueue,
            deleted=self.remove_gpuqueue,
            key=by_name,
            optional=True,
        )
        self._referred: set[str] = set()
        self._served: asyncio.Queue[str] = asyncio.Queue()
        self.queue = WorkQueue[str]("pod-groups", self._discover)
        state.groups.complete = True
        state.pod_listeners.append(self._follow)
        state.sync_listeners.append(self._apply)

    async def run(self) -> None:
        """Follow each kind of PodGroup that has been found."""
        async with asyncio.TaskGroup() as group:
            while True:
                prefix = await self._served.get()
                watch = Watch(
                    self._client,
                    paths.path(prefix, "podgroups"),
                    Loose,
                    changed=partial(self.set_pod_group, prefix=prefix),
                    deleted=self.remove_pod_group,
                    key=lambda raw: f"{raw.metadata.namespace}/{raw.metadata.name}",
                    optional=True,
                )
                group.create_task(watch.run())

    def set_gpuqueue(self, raw: Loose) -> None:
        name = raw.metadata.name
        earlier, self.stored[name] = self.stored.get(name), raw
        if earlier is not None and earlier.spec == raw.spec:
            return
        try:
            self._parsed[name] = parse_gpuqueue(raw)
            self.problems.pop(name, None)
        except InputError as error:
            log.warning("a queue is not accepted error=%s", error)
            self.problems[name] = str(error)
        if earlier is None:
            self._unrecalled[name] = raw
        if self._state.synced:
            self._apply()

    def remove_gpuqueue(self, name: str) -> None:
        for known in (self.stored, self.problems, self._parsed, self._unrecalled):
            known.pop(name, None)
        if self._state.synced:
            self._apply()

    def _apply(self) -> None:
        """The first list is taken whole, as each change costs a pass over all queues and pods."""
        self._state.set_queues(self._parsed.values())
        while self._unrecalled:
            name, raw = self._unrecalled.popitem()
            self._state.shares.recall(name, read_history(raw))

    def set_pod_group(self, raw: Loose, prefix: str = "") -> None:
        if prefix.startswith(f"/apis/{NATIVE}/"):
            self.native[raw.metadata.namespace, raw.metadata.name] = prefix, raw
        self._state.set_pod_group(raw.metadata.namespace, raw.metadata.name, read_pod_group(raw))

    def remove_pod_group(self, key: str) -> None:
        namespace, _, name = key.partition("/")
        self.native.pop((namespace, name), None)
        self._state.set_pod_group(namespace, name, None)

    def _follow(self, pod: PodState) -> None:
        api_group = pod.group.api_group if pod.group and pod.uses_gpu else ""
        if api_group and api_group not in self._referred:
            self._referred.add(api_group)
            self.queue.add(api_group)

    async def _discover(self, api_group: str) -> float | None:
        for version in POD_GROUP_VERSIONS[api_group]:
            prefix = f"/apis/{api_group}/{version}"
            if await self._client.find(prefix, Loose) is not None:
                self._served.put_nowait(prefix)
                return None
        return _DISCOVER_S
