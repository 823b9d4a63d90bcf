"""Asking for the nodes that waiting pods need, and steering the pods onto them when they come."""

import logging
import math
from collections.abc import Callable

from msgspec.structs import replace

from gpuctl.config.serve import ServeSettings
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects import names
from gpuctl.objects.meta import epoch_s
from gpuctl.objects.pods import Pod
from gpuctl.objects.pools import read_pools
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.grow import PATIENCE_S, Growth, grow
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.supply import Supplier, has_tenants, is_up
from gpuctl.server.autoscaling.placeholders import Placeholders, order_of
from gpuctl.server.autoscaling.pod_marks import PodMarks
from gpuctl.server.executor import NOMINATION_S
from gpuctl.server.pacing import Pace

log = logging.getLogger(__name__)

_SETTLE_S, _LOOK_AGAIN_S = 0.5, 5.0
_FIRST_BACKOFF_S, _LAST_BACKOFF_S = 600.0, 7200.0


class Grower:
    """Each pass works out all that is needed from the waiting pods, so a crash loses nothing."""

    def __init__(
        self,
        settings: ServeSettings,
        client: Client,
        state: ClusterState,
        events: Events,
        wake: Callable[[str], object],
        why_not: Probe,
    ) -> None:
        self._state, self._events, self._wake, self._why_not = state, events, wake, why_not
        self._timeout_s = settings.scale_up_timeout_seconds
        self.supplier = Supplier(read_pools(settings.pools), settings.tolerate_taints)
        self.placeholders = Placeholders(client, state, settings)
        self._marks = PodMarks(client, state, why_not)
        self._since_s: dict[str, float] = {}  # by UID, since when a pod has waited or been awaited
        self._backoffs: dict[str, tuple[float, float]] = {}  # by pool: until when, and for how long
        self.grown_s = -math.inf
        """When a placeholder was last seen on a node."""
        self._up: set[str] = set()
        self._ended: dict[str, Pod] = {}
        self._last: tuple[object, Growth] = (None, Growth())
        self._told: dict[str, str] = {}
        self._passes = WorkQueue[str]("grow", self._pass, last_retry_s=10)
        self.queues = (self._passes, self._marks.queue)
        state.pod_listeners.append(self._follow)
        if self.supplier.pools:
            state.pod_listeners.append(self._marks.follow)
            state.node_listeners.append(self._node_changed)
            state.rule_listeners.append(self._soon)

    def may_help(self, uid: str) -> bool:
        """Whether a node is coming for the pod, or may yet."""
        return bool(self.supplier.pools) and uid not in self._last[1].reasons

    def pod_ended(self, pod: Pod) -> None:
        if names.PLACEHOLDER in pod.metadata.labels and self.placeholders.is_own(pod.namespace):
            self._ended[pod.uid] = pod
            self._soon()

    def _soon(self) -> None:
        self._passes.add("all", _SETTLE_S)

    def _follow(self, pod: PodState) -> None:
        is_placeholder = self.placeholders.follow(pod)
        if is_placeholder and pod.bound:
            self.grown_s = self._state.now_s()
        if not (is_placeholder or (self.supplier.pools and pod.uses_gpu)):
            return
        if pod.uid in self._state.pods and (is_placeholder or pod.bound is None):
            self._since_s.setdefault(pod.uid, self._state.now_s())
        else:
            self._since_s.pop(pod.uid, None)
        self._soon()

    def _node_changed(self, name: str) -> None:
        """A node that has just come gets the pods that it was bought for, as they were packed."""
        state, node = self._state, self._state.ledger.node(name)
        if node is None or not is_up(node):
            self._up.discard(name)
        elif name not in self._up:
            self._up.add(name)
            if self._last[1].pools and not self._why_not():
                for booking in self._plan().bookings:
                    if booking.node == name and state.groups.gathering(booking.uid) is None:
                        state.assume(
                            Assumed(Stage.NOMINATED, booking, state.now_s() + NOMINATION_S)
                        )
                        self._wake(booking.uid)
        self._soon()

    def _plan(self) -> Growth:
        state, now_s = self._state, self._state.now_s()
        pods = (pod for pod in state.unrecorded.values() if pod.watched and not pod.bound)
        waiting = [pod for pod in pods if pod.uses_gpu and pod.stage in (None, Stage.KEPT)]
        # Pods that come together are bought for together, and so packed together.
        since_s = min((self._since_s.get(pod.uid, now_s) for pod in waiting), default=now_s)
        if now_s - since_s < PATIENCE_S and not self.placeholders.pods:
            return Growth()
        resting = frozenset(p for p, (until_s, _) in self._backoffs.items() if now_s < until_s)
        circumstances = state.ledger.version, state.hopeless, resting, [p.request for p in waiting]
        if circumstances != self._last[0]:
            supplies = self.supplier.supplies(state)
            for supply in supplies:
                if supply.problem and self._told.get(supply.pool.name) != supply.problem:
                    log.warning(
                        "a pool is not used pool=%s error=%s", supply.pool.name, supply.problem
                    )
                self._told[supply.pool.name] = supply.problem
            why = "it is backed off, as it did not deliver a node that its pods could use"
            supplies = [replace(s, problem=why) if s.pool.name in resting else s for s in supplies]
            waiting = [pod for pod in waiting if not pod.terminating]
            self._last = circumstances, grow(state, waiting, supplies)
        return self._last[1]

    async def _pass(self, _: str) -> float | None:
        placeholders, pace = self.placeholders, Pace()
        if self._why_not():
            return _LOOK_AGAIN_S if self._since_s or self._ended else None
        for uid, ended in list(self._ended.items()):
            await placeholders.clear_away(ended)
            del self._ended[uid]
        await self._judge_pools()
        growth = self._plan() if self.supplier.pools else Growth()
        if growth is not self._last[1]:
            self._last = None, growth
        self._marks.tell(growth)
        for pod in placeholders.arrived():
            if self._is_done(pod, growth):
                await placeholders.delete(pod)
        if growth is self._last[1]:  # or a node has come meanwhile, and another pass is due
            await placeholders.settle(growth.nodes, self.supplier.pools)
        await pace.rest(at_end=True)
        return _LOOK_AGAIN_S if self._since_s else None

    def _is_done(self, pod: PodState, growth: Growth) -> bool:
        """Deleted any sooner, it would leave its node to a sibling, whose own is on its way."""
        assert pod.bound is not None
        state, node = self._state, pod.bound.node
        others = [state.pods[uid] for uid in state.ledger.books(node).bookings if uid != pod.uid]
        if any(each.bound and names.TENANT in each.labels for each in others):
            self._backoffs.pop(order_of(pod)[0], None)
            return True
        expected = any(each.node == node for each in growth.bookings)
        return not (expected or (self.supplier.pools and any(each.uses_gpu for each in others)))

    async def _judge_pools(self) -> None:
        """Back a pool off if its node is overdue, or takes none of the pods that it came for."""
        state, placeholders = self._state, self.placeholders
        for pod in placeholders.awaited():
            created_s = epoch_s(pod.created)
            age_s = state.now_s() - self._since_s.get(pod.uid, state.now_s())
            if max(age_s, state.wall_s() - created_s if created_s else 0) >= self._timeout_s:
                what = "no node"
                if pod.bound:
                    what = f"{pod.bound.node}, but no cards (are its nodes adopted?),"
                await self._back_off(pod, f"delivered {what} within {self._timeout_s:g} s")
        for pod in placeholders.arrived() if self.supplier.pools else ():
            assert pod.bound is not None
            node, growth = pod.bound.node, self._plan()
            idle = not has_tenants(state, node) and not state.ledger.books(node).uses
            if idle and order_of(pod) in growth.nodes and self._is_done(pod, growth):
                await self._back_off(
                    pod, f"has the empty node {node}, which takes none of its pods"
                )

    async def _back_off(self, pod: PodState, problem: str) -> None:
        pool, now_s = order_of(pod)[0], self._state.now_s()
        until_s, length_s = self._backoffs.get(pool, (0, 0))
        if now_s < until_s:
            return
        length_s = min(max(2 * length_s, _FIRST_BACKOFF_S), _LAST_BACKOFF_S)
        self._backoffs[pool] = now_s + length_s, length_s
        message = f"The pool {pool} {problem}. It is backed off for {length_s / 60:g} minutes."
        log.warning("a pool is backed off pool=%s reason=%s", pool, problem)
        served = (uid for uid, name in self._last[1].pools.items() if name == pool)
        for each in [pod, *filter(None, map(self._state.pods.get, served))][:6]:
            about = pod_reference(each.namespace, each.name, each.uid)
            await self._events.emit(about, "PoolBackedOff", message)
