"""The one way in which the scheduler changes the cluster, behind the one check of leadership."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.events import Events
from gpuctl.kube.workqueue import Reconcile, WorkQueue
from gpuctl.runtime.http import Probe
from gpuctl.server.pacing import Rush

K = TypeVar("K", bound=Hashable)
Wait = Callable[[], Awaitable[object]]

_STANDBY_S = 0.5
_LOCKED = 423  # a final answer, like any other 4xx: nothing was sent, so nothing can land


class NotLeader(ApiError):
    def __init__(self, problem: str) -> None:
        super().__init__(_LOCKED, f"gpuctl is not ready: {problem}")


class Executor(Client):
    """A client that writes only while this replica leads. `problem` says why it does not.

    Controllers get their work queues from it, and those hold their work until it leads.
    `until_active` spares a standby's workers their polling.
    """

    def __init__(self, client: Client, problem: Probe, until_active: Wait | None = None) -> None:
        self._client, self.problem, self._until_active = client, problem, until_active
        self.events = Events(self, "gpuctl-serve")
        self.rush = Rush()
        self.queues: list[WorkQueue[Any]] = []

    def require_leader(self) -> None:
        if problem := self.problem():
            raise NotLeader(problem)

    async def until_leader(self) -> None:
        while self.problem():
            if self._until_active:
                await self._until_active()
            await asyncio.sleep(_STANDBY_S)

    async def request(self, method: str, path: str, body: object = None, **options: Any) -> bytes:
        if method != "GET":
            self.require_leader()
        return await self._client.request(method, path, body, **options)

    def queue(
        self, name: str, reconcile: Reconcile[K], *, always: bool = False, **options: Any
    ) -> WorkQueue[K]:
        """With `always`, it runs on a standby too."""
        gate: Callable[[], Any] | None = None if always else self.until_leader
        self.queues.append(queue := WorkQueue(name, reconcile, gate=gate, **options))
        return queue

    def report_queue(self, name: str, reconcile: Reconcile[K], **options: Any) -> WorkQueue[K]:
        """For work that only tells people how things stand, and so delays no Binding."""
        self.queues.append(queue := WorkQueue(name, reconcile, gate=self._until_free, **options))
        return queue

    async def _until_free(self) -> None:
        await self.rush.until_lull()
        await self.until_leader()
