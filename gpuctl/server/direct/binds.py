"""Writing the Bindings of the direct pods for which the cycle has found room."""

import asyncio
import contextlib

from gpuctl.kube.client import WRITES_AT_ONCE
from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects import names
from gpuctl.scheduling.decisions import Start
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.extender.bind import Binder
from gpuctl.server.extender.permit import Permit
from gpuctl.server.pacing import Pace

_BATCH, _BATCH_S = 32, 0.02
_PACE_S = 0.25  # Bindings that hang must not stop the cycle


class Binds:
    """A pod whose Bindings keep failing backs off until its reservation expires, and then rests."""

    def __init__(
        self, executor: Executor, state: ClusterState, binder: Binder, permit: Permit
    ) -> None:
        self._state, self._binder, self._permit = state, binder, permit
        self._events = Events(executor, names.DIRECT_SCHEDULER)
        self._binds = executor.queue("bind", self._bind, workers=WRITES_AT_ONCE)
        self._notices = executor.report_queue("scheduled-event", self._tell, workers=8)
        self._rush, self._one_ended = executor.rush, asyncio.Event()
        self._new = 0  # Bindings that no worker has had the chance to send
        permit.cleared_listeners.append(self._add)
        state.pod_listeners.append(self._follow)

    def start(self, start: Start, group: Group | None) -> None:
        """Its cards have been reserved. Members pass the barrier, as kube-scheduler's must."""
        pods = [self._state.pods[each.uid] for each in start.plan.bookings]
        direct = [pod for pod in pods if pod.direct]
        if direct and group:
            self._permit.come_together(group, direct)
        elif direct:
            self._add(direct[0].uid)

    async def keep_pace(self, pace: Pace, at_end: bool) -> None:
        """Between two steps of the cycle, which must not run far ahead of the writes.

        Bindings that are sent together cost both `serve` and the API server far less. Work that
        ends in a Binding earns no rest, which would only hold up the next pod.
        """
        if not self._new:
            await pace.rest(at_end)
        elif at_end or self._new >= _BATCH or pace.worked_s() >= _BATCH_S:
            await self._send()
            pace.restart()

    async def _send(self) -> None:
        self._new = 0
        # The workers need one turn of the loop, and the tasks in which aiohttp writes need another.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PACE_S):
                while self._rush.under_way > WRITES_AT_ONCE - _BATCH:
                    self._one_ended.clear()
                    await self._one_ended.wait()

    def _add(self, uid: str) -> None:
        if (pod := self._state.pods.get(uid)) and pod.direct:
            self._binds.add(uid)
            self._new += 1

    def _follow(self, pod: PodState) -> None:
        if pod.direct and pod.manifest is None:
            self._binds.forget(pod.uid)

    async def _bind(self, uid: str) -> None:
        pod, self._new = self._state.pods.get(uid), 0
        if pod is None or not (pod.pending and pod.reservation and pod.reservation.is_ready):
            return
        if (booking := pod.booking) is None or not self._permit.lets_through(pod):
            return
        try:
            with self._rush.binding():
                await self._binder.bind(pod.namespace, pod.name, uid, booking.node)
        finally:
            self._one_ended.set()
        self._notices.add((pod.namespace, pod.name, uid, booking.node))

    async def _tell(self, bound: tuple[str, str, str, str]) -> None:
        namespace, name, uid, node = bound
        message = f"Successfully assigned {namespace}/{name} to {node}"
        about = pod_reference(namespace, name, uid)
        await self._events.emit(about, "Scheduled", message, warning=False)
