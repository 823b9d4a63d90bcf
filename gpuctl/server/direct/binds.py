"""Writing the Bindings of the direct pods for which the cycle has found room."""

import asyncio
import contextlib

from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects import names
from gpuctl.scheduling.decisions import Start
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.extender.bind import Binder
from gpuctl.server.extender.permit import Permit

_WRITES_AT_ONCE = 32
_PACE_S = 0.25  # Bindings that hang must not stop the cycle
_LULL_S, _LATEST_EVENT_S = 0.05, 60.0


class Binds:
    """A pod whose Bindings keep failing backs off until its reservation expires, and then rests."""

    def __init__(
        self, executor: Executor, state: ClusterState, binder: Binder, permit: Permit
    ) -> None:
        self._state, self._binder, self._permit = state, binder, permit
        self._events = Events(executor, names.DIRECT_SCHEDULER)
        self._binds = executor.queue("bind", self._bind, workers=_WRITES_AT_ONCE)
        self._notices = executor.queue("scheduled-event", self._tell, workers=8)
        self._has_new, self._under_way, self._one_ended = False, 0, asyncio.Event()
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

    async def keep_pace(self) -> bool:
        """Keep the cycle from running far ahead of the writes. True if it has yielded."""
        has_new, self._has_new = self._has_new, False
        if has_new:
            await asyncio.sleep(0)
            if self._under_way == _WRITES_AT_ONCE:
                self._one_ended.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._one_ended.wait(), _PACE_S)
        return has_new

    def _add(self, uid: str) -> None:
        if (pod := self._state.pods.get(uid)) and pod.direct:
            self._binds.add(uid)
            self._has_new = True

    def _follow(self, pod: PodState) -> None:
        if pod.direct and pod.manifest is None:
            self._binds.forget(pod.uid)

    async def _bind(self, uid: str) -> None:
        pod = self._state.pods.get(uid)
        if pod is None or not (pod.pending and pod.reservation and pod.reservation.is_ready):
            return
        if (booking := pod.booking) is None or not self._permit.lets_through(pod):
            return
        self._under_way += 1
        try:
            await self._binder.bind(pod.namespace, pod.name, uid, booking.node)
        finally:
            self._under_way -= 1
            self._one_ended.set()
        self._notices.add((pod.namespace, pod.name, uid, booking.node, self._state.wall_s()))

    async def _tell(self, bound: tuple[str, str, str, str, float]) -> None:
        namespace, name, uid, node, at_s = bound
        while self._under_way and self._state.wall_s() < at_s + _LATEST_EVENT_S:
            await asyncio.sleep(_LULL_S)
        message = f"Successfully assigned {namespace}/{name} to {node}"
        about = pod_reference(namespace, name, uid)
        await self._events.emit(about, "Scheduled", message, warning=False)
