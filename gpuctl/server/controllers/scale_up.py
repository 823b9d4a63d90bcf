"""Keeping a placeholder for each node that the cycle asks for, and checking what pools deliver."""

import logging

from gpuctl.config.serve import ServeSettings
from gpuctl.kube.events import pod_reference
from gpuctl.objects import names
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.actions.grow import Provisioner
from gpuctl.scheduling.new_nodes import Growth
from gpuctl.scheduling.node_template import has_tenants
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.node_marks import NodeMarks
from gpuctl.server.controllers.placeholders import Placeholders, order_of
from gpuctl.server.controllers.pod_marks import PodMarks
from gpuctl.server.executor import Executor

log = logging.getLogger(__name__)

_SETTLE_S, _LOOK_AGAIN_S = 0.1, 5.0
_NO_CARDS = "is it adopted, and does its driver's DaemonSet tolerate the startup taint?"


class ScaleUp:
    """Placeholders that outlast the setting `pools` are cleared away too."""

    def __init__(
        self,
        settings: ServeSettings,
        executor: Executor,
        state: ClusterState,
        provisioner: Provisioner,
        nodes: NodeMarks,
    ) -> None:
        self._nodes = nodes
        self._state, self._events, self._provisioner = state, executor.events, provisioner
        self._timeout_s = settings.scale_up_timeout_seconds
        self._placeholders = Placeholders(executor, state, settings)
        self._marks = PodMarks(executor, state)
        self._ended: dict[str, Pod] = {}
        self._told: dict[str, str] = {}
        self._passes = executor.queue("grow", self._pass, last_retry_s=10)
        state.pod_listeners.append(self._follow)
        if provisioner.pools:
            state.pod_listeners.append(self._marks.follow)

    def soon(self, *_: object) -> None:
        self._passes.add("all", _SETTLE_S)

    def pod_ended(self, pod: Pod) -> None:
        if names.PLACEHOLDER in pod.metadata.labels and self._placeholders.is_own(pod.namespace):
            self._ended[pod.uid] = pod
            self.soon()

    def _follow(self, pod: PodState) -> None:
        if self._placeholders.follow(pod):
            self._provisioner.has_orders = bool(self._placeholders.pods)
            self.soon()

    async def _pass(self, _: str) -> float | None:
        placeholders, provisioner = self._placeholders, self._provisioner
        for uid, ended in list(self._ended.items()):
            await placeholders.clear_away(ended)
            del self._ended[uid]
        await self._judge_pools()
        growth = provisioner.plan() if placeholders.pods else provisioner.growth
        self._marks.tell(growth)
        self._nodes.set_unplaceable(bool(growth.reasons))
        for pod in placeholders.arrived():
            if self._is_done(pod, growth):
                await placeholders.delete(pod)
        if growth is provisioner.growth:  # or a node has come meanwhile, and another pass is due
            await placeholders.settle(growth.nodes, provisioner.pools)
        return _LOOK_AGAIN_S if placeholders.pods else None

    def _is_done(self, pod: PodState, growth: Growth) -> bool:
        """Deleted any sooner, it would leave its node to a sibling, whose own is on its way."""
        assert pod.bound is not None
        others = [each for each in self._state.on(pod.bound.node) if each is not pod]
        if any(each.bound and names.TENANT in each.labels for each in others):
            self._provisioner.delivered(order_of(pod)[0])
            return True
        if self._is_on_old_node(pod) and order_of(pod) in growth.nodes:
            return False
        expected = any(each.node == pod.bound.node for each in growth.bookings)
        return not (expected or (self._provisioner.pools and any(each.uses_gpu for each in others)))

    def _is_on_old_node(self, pod: PodState) -> bool:
        """Such a node, with a dead card perhaps, is no delivery. The next placeholder will wait."""
        assert pod.bound is not None
        return self._provisioner.up_since_s.get(pod.bound.node, pod.seen_s) <= pod.seen_s

    async def _judge_pools(self) -> None:
        """Back a pool off if its node is overdue, or takes none of the pods that it came for."""
        state, placeholders, provisioner = self._state, self._placeholders, self._provisioner
        for supply in provisioner.described:
            if supply.problem and self._told.get(supply.pool.name) != supply.problem:
                log.warning("a pool is not used pool=%s error=%s", supply.pool.name, supply.problem)
            self._told[supply.pool.name] = supply.problem
        for pod in placeholders.awaited():
            if state.wall_s() - min(pod.seen_s, pod.created_s) >= self._timeout_s:
                what = "no node"
                if pod.bound:
                    self._nodes.give_up(pod.bound.node)
                    what = f"{pod.bound.node}, but no cards ({_NO_CARDS}),"
                await self._back_off(pod, f"delivered {what} within {self._timeout_s:g} s")
        for pod in placeholders.arrived() if provisioner.pools else ():
            assert pod.bound is not None
            node, growth = pod.bound.node, provisioner.plan()
            is_idle = not has_tenants(state, node) and not state.ledger.books(node).uses
            if is_idle and order_of(pod) in growth.nodes and self._is_done(pod, growth):
                problem = f"has the empty node {node}, which takes none of its pods"
                await self._back_off(pod, problem)

    async def _back_off(self, pod: PodState, problem: str) -> None:
        pool = order_of(pod)[0]
        served = [uid for uid, name in self._provisioner.growth.pools.items() if name == pool]
        if (length_s := self._provisioner.back_off(pool)) is None:
            return
        message = f"The pool {pool} {problem}. It is backed off for {length_s / 60:g} minutes."
        log.warning("a pool is backed off pool=%s reason=%s", pool, problem)
        for each in [pod, *filter(None, map(self._state.pods.get, served))][:6]:
            about = pod_reference(each.namespace, each.name, each.uid)
            await self._events.emit(about, "PoolBackedOff", message)
