"""Making one move: reserve the destination, evict, and see the replacement ready."""

import asyncio
import math
from collections.abc import Callable

from gpuctl.core.model.budget import WorkBudget
from gpuctl.errors import RunError
from gpuctl.kube.client import ApiError
from gpuctl.kube.events import pod_reference
from gpuctl.kube.eviction import disrupt
from gpuctl.objects.repack_lease import OrderedMove
from gpuctl.scheduling.heirs import reserve_for_heir
from gpuctl.scheduling.moves import Mover, usable_rows
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Level, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

POLL_S = 0.5
_BUDGET_S = 60.0  # for a disruption budget to notice that the last replacement is ready
_REPLACEMENT_S = 60.0  # for a controller to make one, once the old pod has gone
_STEPS = 10_000


class Stopped(RunError):
    """No more moves are to be made. The message says why."""


class Migration:
    """Holds at most one reservation, and only in memory, so none outlasts a crash."""

    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        self.harmed: PodState | None = None
        """The last pod that was evicted, until its replacement is ready."""
        self._old: PodState | None = None
        self._new: PodState | None = None
        self._seen = 0  # the old pod's siblings were seen before, and none of them replaces it
        self._reserved: Reservation | None = None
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
        source, self.harmed = pod.bound.node, None
        try:
            await self._evict(pod, move, timeout_s, check, say)
            self.harmed = pod
            say(f"{pod.key} is evicted, and its replacement is awaited")
            new = await self._replacement(pod, deadline_s)
            if new.bound and new.bound.node == source != move.node:
                raise Stopped(f"{new.key} has come back to {source}, whose taints it tolerates")
        finally:
            self._release()
        say(f"{new.key} is starting on {new.bound.node if new.bound else move.node}")
        while pod.uid in state.pods or not self._is_ready(new):
            check()
            if state.now_s() > deadline_s:
                late = (
                    f"{pod.key} has not stopped"
                    if pod.uid in state.pods
                    else f"{new.key} is not ready"
                )
                raise Stopped(f"{late} after {timeout_s:g} s")
            await asyncio.sleep(POLL_S)
        self.harmed = None

    async def _evict(
        self,
        pod: PodState,
        move: OrderedMove,
        timeout_s: float,
        check: Callable[[], object],
        say: Callable[[str], object],
    ) -> None:
        state, until_s = self._state, self._state.now_s() + _BUDGET_S
        while True:
            check()
            if state.disruptions.allow([pod]):
                self._reserve(pod, move, timeout_s)
                if await self._try_eviction(pod):
                    state.condemn(pod)
                    about = pod_reference(pod.namespace, pod.name, pod.uid)
                    message = f"Evicted so that its replacement can run on {move.node}."
                    await self._executor.events.emit(about, "Repacked", message, warning=False)
                    return
                self._release()
            if state.now_s() > until_s:
                raise Stopped(f"the disruption budget of {pod.key} allows no eviction")
            say(f"{pod.key} waits for its disruption budget")
            await asyncio.sleep(2 * POLL_S)

    async def _try_eviction(self, pod: PodState) -> bool:
        try:
            return await disrupt(
                self._executor, namespace=pod.namespace, name=pod.name, uid=pod.uid
            )
        except ApiError as error:
            await asyncio.sleep(4 * POLL_S if error.transient else 0)  # it may have landed
            if pod.terminating or pod.uid not in self._state.pods:
                return True
            if error.transient or error.status == 409:
                return False
            raise Stopped(f"cannot evict {pod.key}: {error}") from error

    def _reserve(self, pod: PodState, move: OrderedMove, timeout_s: float) -> None:
        """Judge the move again in the live state, and hold its destination."""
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
        if found is None:
            raise Stopped(f"the cluster has changed: {pod.key} no longer fits on {move.node}")
        self._reserved = reserve_for_heir(state, pod, found.after, Level.HELD, timeout_s)
        self._reserved.steers = True
        self._old, self._new, self._seen = pod, None, state.seen

    def _follow(self, pod: PodState) -> None:
        old = self._old
        is_new = pod.first_seen > self._seen and pod.uid in self._state.pods
        if old is not None and self._new is None and is_new and _same_owner(pod, old):
            self._new = pod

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
        reserved, self._old, self._reserved = self._reserved, None, None
        self._state.cancel(reserved)

    def _is_ready(self, pod: PodState) -> bool:
        if pod.uid not in self._state.pods:
            raise Stopped(f"the replacement {pod.key} has ended")
        return pod.ready


def _same_owner(one: PodState, other: PodState) -> bool:
    return (one.namespace, one.owner_kind, one.owner_name) == (
        other.namespace,
        other.owner_kind,
        other.owner_name,
    )
