"""The ledger as a collection of Gpu objects that can be listed and watched.

A resourceVersion is a time in microseconds, so that one from the other replica makes sense too.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator

import msgspec

from gpuctl.objects.gpus import API_VERSION, encode_gpus
from gpuctl.objects.meta import Json
from gpuctl.scheduling.state import ClusterState

Selector = Callable[[Json], bool]

_NODES_PER_TURN = 50  # then other calls get the event loop
_POLL_S = 0.2


def now_version() -> int:
    return time.time_ns() // 1000


class GpuFeed:
    """Lists the cards, and tells each watcher of those that change."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._changed_at: dict[str, int] = {}
        self._watchers: list[set[str]] = []
        state.node_listeners.append(self._changed)

    def _changed(self, node: str) -> None:
        if self._state.ledger.node(node) is None:
            self._changed_at.pop(node, None)
        else:
            self._changed_at[node] = now_version()
        for dirty in self._watchers:
            dirty.add(node)

    def _is_unbound(self, uid: str) -> bool:
        pod = self._state.pods.get(uid)
        return pod is not None and bool(pod.assumed or pod.reservation)

    def _of(self, node: str, selector: Selector) -> Iterator[Json]:
        state = self._state
        for gpu in filter(selector, encode_gpus(state.ledger.books(node), self._is_unbound)):
            gpu["metadata"]["resourceVersion"] = str(self._changed_at.get(node, 1))
            yield gpu

    async def items(self, selector: Selector) -> list[Json]:
        found: list[Json] = []
        for number, name in enumerate(sorted(node.name for node in self._state.ledger.nodes())):
            if number % _NODES_PER_TURN == 0:
                await asyncio.sleep(0)
            found += self._of(name, selector)
        return found

    async def events(
        self, selector: Selector, since: int, *, mark_end: bool = False
    ) -> AsyncGenerator[tuple[str, Json] | None, None]:
        """The changes after version `since`, as (type, object). None is a moment of quiet.

        With no version, every card is first reported as added. `mark_end` closes those with the
        bookmark for which an informer waits before it counts as loaded. See
        https://kubernetes.io/docs/reference/using-api/api-concepts/#streaming-lists.
        """
        dirty: set[str] = set()
        known: dict[str, dict[str, int]] = {}  # by node and name, a hash of what was last sent
        self._watchers.append(dirty)
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget, dirty)
            version = now_version()
            for gpu in await self.items(selector):
                known.setdefault(gpu["spec"]["nodeName"], {})[gpu["metadata"]["name"]] = _hash(gpu)
                if int(gpu["metadata"]["resourceVersion"]) > since:
                    yield "MODIFIED" if since else "ADDED", gpu
            if mark_end:
                yield "BOOKMARK", _end_of_initial_events(version)
            while True:
                while dirty:
                    node = dirty.pop()
                    before = known.pop(node, {})
                    for gpu in list(self._of(node, selector)):
                        name = gpu["metadata"]["name"]
                        known.setdefault(node, {})[name] = _hash(gpu)
                        if (old := before.pop(name, None)) != known[node][name]:
                            yield "ADDED" if old is None else "MODIFIED", gpu
                    for name in before:
                        yield "DELETED", _tombstone(node, name)
                yield None
                await asyncio.sleep(_POLL_S)

    def _forget(self, dirty: set[str]) -> None:
        self._watchers = [each for each in self._watchers if each is not dirty]


def _hash(gpu: Json) -> int:
    return hash(msgspec.json.encode((gpu["spec"], gpu["status"])))


def _end_of_initial_events(version: int) -> Json:
    marked = {"resourceVersion": str(version), "annotations": {"k8s.io/initial-events-end": "true"}}
    return {"apiVersion": API_VERSION, "kind": "Gpu", "metadata": marked}


def _tombstone(node: str, name: str) -> Json:
    amounts = dict.fromkeys(("memoryMiB", "bookedMemoryMiB", "bookedCompute"), 0)
    return {
        "apiVersion": API_VERSION,
        "kind": "Gpu",
        "metadata": {"name": name, "resourceVersion": str(now_version())},
        "spec": {"nodeName": node, "uuid": "", "model": ""},
        "status": {"health": "Gone", "fault": "", "enforcement": "", "pods": [], **amounts},
    }
