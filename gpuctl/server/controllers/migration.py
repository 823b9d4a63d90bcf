"""Making one move: reserve the destination, evict, and see the replacement ready.

With a surge, the eviction comes last.
"""

import asyncio
import math
from collections.abc import Callable

from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.errors import RunError
from gpuctl.kube.client import ApiError
from gpuctl.kube.events import pod_reference
from gpuctl.kube.eviction import disrupt
from gpuctl.objects.repack_lease import OrderedMove
from gpuctl.scheduling.heirs import reserve_for_heir
from gpuctl.scheduling.moves import Mover, usable_rows
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.repack import tenants
from gpuctl.scheduling.reservations import Level, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.surge import Surges, can_surge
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
        self._surges = Surges(executor, state)
        self._owner: tuple[str, str, str] | None = None  # whose next pod is awaited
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
        *,
        surge: bool = False,
    ) -> None:
        """Raises `Stopped`, as `check` may. An evicted pod's room is kept regardless."""
        state = self._state
        deadline_s, pod = state.now_s() + timeout_s, state.pods.get(move.uid)
        if pod is None or pod.bound is None:
            raise Stopped("the cluster has changed: a pod that was to move has gone")
        source, self.harmed = pod.bound.node, None
        if surge and can_surge(pod):
            try:
                await self._surge(pod, move, timeout_s, check, say)
            finally:
                self._release()
                self._surges.end()
            return
        try:
            await self._evict(pod, move, check, say, lambda: self._reserve(pod, move, timeout_s))
            self.harmed = pod
            say(f"{pod.key} is evicted, and its replacement is awaited")
            new = await self._replacement(pod, deadline_s)
            if new.bound and new.bound.node == source != move.node:
                raise Stopped(f"{new.key} has come back to {source}, whose taints it tolerates")
            astray = new.bound.node if new.bound and new.bound.node != move.node else ""
            if astray and new.uses_gpu and len(tenants(state, astray)) == 1:
                raise Stopped(f"{new.key} has gone to {astray}, which was empty")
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

    async def _surge(
        self,
        pod: PodState,
        move: OrderedMove,
        timeout_s: float,
        check: Callable[[], object],
        say: Callable[[str], object],
    ) -> None:
        """The old pod serves until the new one is ready, and stays if that never is."""
        state, deadline_s = self._state, self._state.now_s() + timeout_s

        async def until(is_done: Callable[[], object], late: str) -> None:
            while not is_done():
                check()
                if state.now_s() > deadline_s:
                    raise Stopped(f"{late} after {timeout_s:g} s")
                await asyncio.sleep(POLL_S)

        check()
        self._reserve(pod, move, timeout_s, beside=True)
        try:
            await self._surges.begin(pod)
        except ApiError as error:
            raise Stopped(f"cannot have {pod.key} replaced: {error}") from error
        say(f"{pod.key} runs on until its replacement is ready")
        late = f"{pod.key} stays, as no replacement was ready"
        await until(lambda: self._new and self._is_ready(self._new), late)
        if self._new and self._new.bound and pod.bound and self._new.bound.node == pod.bound.node:
            raise Stopped(
                f"{self._new.key} has come to {pod.bound.node}, whose taints it tolerates"
            )
        if pod.uid in state.pods:
            await self._evict(pod, move, check, say, lambda: None)
        deadline_s = state.now_s() + timeout_s
        say(f"{pod.key} is evicted")
        await until(lambda: pod.uid not in state.pods, f"{pod.key} has not stopped")

    async def _evict(
        self,
        pod: PodState,
        move: OrderedMove,
        check: Callable[[], object],
        say: Callable[[str], object],
        reserve: Callable[[], object],
    ) -> None:
        state, until_s = self._state, self._state.now_s() + _BUDGET_S
        while True:
            check()
            if state.disruptions.allow([pod]):
                reserve()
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

    def _reserve(
        self, pod: PodState, move: OrderedMove, timeout_s: float, *, beside: bool = False
    ) -> None:
        """Judge the move again in the live state, and hold its destination.

        With `beside`, the replacement must also be able to start while the pod runs.
        """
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
        if beside:
            self._check_beside(pod, found.after)
        self._reserved = reserve_for_heir(state, pod, found.after, Level.HELD, timeout_s)
        self._reserved.steers = True
        self._owner, self._new, self._seen = _owner_of(pod), None, state.seen

    def _check_beside(self, pod: PodState, place: Booking) -> None:
        state, fix = self._state, "run it without --surge"
        if state.queues.passed(replace(place, uid=f"beside {pod.uid}"), Bound.LIMIT):
            raise Stopped(f"the queue of {pod.key} has no room for one more pod; {fix}")
        excluded = state.rules.judge(pod.uid).excluded
        if excluded and excluded.bars(state.ledger.table().rows[place.node]):
            raise Stopped(f"{pod.key} keeps its own replacement off {place.node}; {fix}")

    def _follow(self, pod: PodState) -> None:
        is_new = pod.first_seen > self._seen and pod.uid in self._state.pods
        if self._new is None and is_new and _owner_of(pod) == self._owner:
            self._new, pod.has_earned = pod, True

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
        reserved, self._owner, self._reserved = self._reserved, None, None
        self._state.cancel(reserved)

    def _is_ready(self, pod: PodState) -> bool:
        if pod.uid not in self._state.pods:
            raise Stopped(f"the replacement {pod.key} has ended")
        return pod.ready


def _owner_of(pod: PodState) -> tuple[str, str, str]:
    return pod.namespace, pod.owner_kind, pod.owner_name
