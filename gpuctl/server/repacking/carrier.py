"""Making one move: reserve the destination, evict, and see the replacement ready."""

import asyncio
import math
from collections.abc import Callable

from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.eviction import evict
from gpuctl.objects.pods import Pod
from gpuctl.objects.repack_lease import OrderedMove
from gpuctl.scheduling.moves import Mover, usable_rows
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.state import ClusterState

POLL_S = 0.5
_BUDGET_S = 60.0  # for a disruption budget to notice that the last replacement is ready
_REPLACEMENT_S = 60.0  # for a controller to make one, once the old pod has gone
_STEPS = 10_000


class Stopped(RunError):
    """No more moves are to be made. The message says why."""


class Carrier:
    """Holds at most one reservation, and only in memory, so none outlasts a crash."""

    def __init__(self, client: Client, state: ClusterState, events: Events) -> None:
        self._client, self._state, self._events = client, state, events
        self._old: PodState | None = None
        self._new: PodState | None = None
        self._known: set[str] = set()  # the old pod's siblings, none of which replaces it
        self._reserved: Booking | None = None
        state.pod_listeners.append(self._follow)

    async def move(
        self,
        move: OrderedMove,
        timeout_s: float,
        check: Callable[[], object],
        say: Callable[[str], object],
    ) -> None:
        """Raises `Stopped`, as `check` may. An evicted pod's room is kept regardless."""
        state = self._state
        deadline_s, pod = state.now_s() + timeout_s, state.pods.get(move.uid)
        if pod is None or pod.bound is None:
            raise Stopped("the cluster has changed: a pod that was to move has gone")
        source = pod.bound.node
        try:
            await self._evict(pod, move, check, say)
            say(f"{pod.key} is evicted, and its replacement is awaited")
            new = await self._replacement(pod, deadline_s)
            if new.bound and new.bound.node == source != move.node:
                raise Stopped(f"{new.key} has come back to {source}, whose taints it tolerates")
        finally:
            self._release()
        say(f"{new.key} is starting on {new.bound.node if new.bound else move.node}")
        while pod.uid in state.pods or not await self._is_ready(new):
            check()
            if state.now_s() > deadline_s:
                late = (
                    f"{pod.key} has not stopped"
                    if pod.uid in state.pods
                    else f"{new.key} is not ready"
                )
                raise Stopped(f"{late} after {timeout_s:g} s")
            await asyncio.sleep(POLL_S)

    async def _evict(
        self,
        pod: PodState,
        move: OrderedMove,
        check: Callable[[], object],
        say: Callable[[str], object],
    ) -> None:
        state, until_s = self._state, self._state.now_s() + _BUDGET_S
        while True:
            check()
            if state.disruptions.allow([pod]):
                self._reserve(pod, move)
                if await self._try_eviction(pod):
                    about = pod_reference(pod.namespace, pod.name, pod.uid)
                    message = f"Evicted so that its replacement can run on {move.node}."
                    await self._events.emit(about, "Repacked", message, warning=False)
                    return
                self._release()
            if state.now_s() > until_s:
                raise Stopped(f"the disruption budget of {pod.key} allows no eviction")
            say(f"{pod.key} waits for its disruption budget")
            await asyncio.sleep(2 * POLL_S)

    async def _try_eviction(self, pod: PodState) -> bool:
        try:
            return await evict(self._client, namespace=pod.namespace, name=pod.name, uid=pod.uid)
        except ApiError as error:
            await asyncio.sleep(4 * POLL_S if error.transient else 0)  # it may have landed
            if pod.terminating or pod.uid not in self._state.pods:
                return True
            if error.transient or error.status == 409:
                return False
            raise Stopped(f"cannot evict {pod.key}: {error}") from error

    def _reserve(self, pod: PodState, move: OrderedMove) -> None:
        """Judge the move again in the live state, and book its destination."""
        state = self._state
        if pod.uid not in state.pods or pod.bound is None:
            raise Stopped(f"the cluster has changed: {pod.key} has gone")
        with state.ledger.trial():
            mover = Mover(state, WorkBudget(_STEPS))
            if tie := mover.tie(pod.uid):
                raise Stopped(f"{pod.key} must stay: {tie.reason}")
            if pod.uses_gpu:
                found = mover.move_onto(pod.uid, move.node, move.cards)
            else:  # its own scheduler chooses, and any node will do
                found = mover.move(pod.uid, usable_rows(state))
        if found is None or pod.request is None:
            raise Stopped(f"the cluster has changed: {pod.key} no longer fits on {move.node}")
        self._old, self._new = pod, None
        self._known = {uid for uid, each in state.pods.items() if _same_owner(each, pod)}
        self._reserved = replace(found.after, uid=f"replacement of {pod.uid}")
        state.add(PodState(self._reserved.uid, pod.namespace, pod.name))
        state.assume(Assumed(Stage.NOMINATED, self._reserved, math.inf, firm=True))

    def _follow(self, pod: PodState) -> None:
        """Hand the reservation to the replacement, before filter can be asked about it."""
        state, old, reserved = self._state, self._old, self._reserved
        if old is None or reserved is None or self._new is not None or pod.uid not in state.pods:
            return
        if pod.uid in self._known or not _same_owner(pod, old):
            return
        self._new = pod
        state.discard(reserved.uid)
        alike = pod.request and old.request and pod.request.shape.asks == old.request.shape.asks
        if pod.waiting and pod.uses_gpu and pod.request and alike:
            booking = replace(reserved, uid=pod.uid, name=pod.name)
            basis = state.ledger.node(booking.node), pod.request.shape
            state.assume(Assumed(Stage.NOMINATED, booking, math.inf, basis=basis, firm=True))

    async def _replacement(self, old: PodState, deadline_s: float) -> PodState:
        """Wait until it is bound."""
        state, gone_s = self._state, math.inf
        while self._new is None or self._new.bound is None:
            gone_s = gone_s if old.uid in state.pods else min(gone_s, state.now_s())
            if self._new is not None and self._new.uid not in state.pods:
                raise Stopped(f"the cluster has changed: {self._new.key} has gone")
            if state.now_s() > min(deadline_s, gone_s + _REPLACEMENT_S):
                late = f"{self._new.key} was not bound" if self._new else "no replacement came"
                raise Stopped(f"{old.key} was evicted, but {late} in time")
            await asyncio.sleep(POLL_S)
        return self._new

    def _release(self) -> None:
        reserved, new, self._old, self._reserved = self._reserved, self._new, None, None
        if reserved is not None:
            self._state.discard(reserved.uid)
        if new is not None and new.nominated:
            self._state.forget(new.uid)

    async def _is_ready(self, pod: PodState) -> bool:
        if pod.uid not in self._state.pods:
            raise Stopped(f"the replacement {pod.key} has ended")
        try:
            live = await self._client.find(paths.pods(pod.namespace, pod.name), Pod)
        except ApiError:
            return False
        conditions = live.status.conditions if live else ()
        return any((each.type, each.status) == ("Ready", "True") for each in conditions)


def _same_owner(one: PodState, other: PodState) -> bool:
    return (one.namespace, one.owner_kind, one.owner_name) == (
        other.namespace,
        other.owner_kind,
        other.owner_name,
    )
