"""Asking for the nodes that waiting pods need, and steering the pods onto them when they come."""

import math
from collections import deque
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.objects.pools import Pool
from gpuctl.scheduling.decisions import Grow
from gpuctl.scheduling.new_nodes import Growth, grow
from gpuctl.scheduling.node_template import Supplier, Supply, is_up
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.state import ClusterState

PATIENCE_S = 10.0
"""How long pods wait before a node is bought, in case room is freed or made."""
_FIRST_BACKOFF_S, _LAST_BACKOFF_S = 600.0, 7200.0
_BACKED_OFF = "it is backed off, as it did not deliver a node that its pods could use"


class Provisioner:
    """Works out all that is needed from the waiting pods, `settle_s` after a change.

    So a crash loses nothing. `tolerated` has the taints that every GPU pod is made to tolerate.
    """

    def __init__(
        self,
        state: ClusterState,
        pools: Iterable[Pool],
        tolerated: Collection[str],
        settle_s: float,
    ) -> None:
        self._state, self._supplier, self._settle_s = state, Supplier(pools, tolerated), settle_s
        self.pools = self._supplier.pools
        self.growth = Growth()
        self.described: list[Supply] = []
        """The pools as they were last seen."""
        self.has_orders = False
        """Whether nodes are on order, as its driver knows from before a restart."""
        self.grown_s = -math.inf
        """When a node that was needed last came."""
        self.up_since_s: dict[str, float] = {}
        """By node, since when its cards have been on offer."""
        self._waiting: dict[str, Request | None] = {}
        self._backoffs: dict[str, tuple[float, float]] = {}  # by pool: until when, and for how long
        self._changes, self._due_s = 0, math.inf
        self._circumstances: object = None
        self._arrived: dict[str, None] = {}
        self._steered: deque[Booking] = deque()
        if self.pools:
            for node in state.ledger.nodes():
                self._node_changed(node.name)
            for pod in state.pods.values():
                self._follow(pod)
            state.pod_listeners.append(self._follow)
            state.node_listeners.append(self._node_changed)
            state.rule_listeners.append(self._soon)

    def supplies(self) -> list[Supply]:
        now_s = self._state.wall_s()
        resting = {pool for pool, (until_s, _) in self._backoffs.items() if now_s < until_s}
        supplies = self.described = self._supplier.supplies(self._state)
        return [replace(s, problem=_BACKED_OFF) if s.pool.name in resting else s for s in supplies]

    def may_help(self, uid: str) -> bool:
        """Whether a node is coming for the pod, or may yet."""
        return bool(self.pools) and uid not in self.growth.reasons

    def waiting(self) -> list[PodState]:
        """The pods that a node could help."""
        return [self._state.pods[uid] for uid in self._waiting]

    def step(self) -> Grow | None:
        if self._state.wall_s() < self._due_s:
            return None
        self._due_s = math.inf
        self.plan()
        return Grow()

    def steered(self) -> Booking | None:
        """The next pod that was packed onto a node which has just come, with its place there."""
        if self._arrived:
            arrived, self._arrived = self._arrived, {}
            groups, bookings = self._state.groups, self.plan().bookings
            self._steered += [b for b in bookings if b.node in arrived and not groups.of(b.uid)]
        return self._steered.popleft() if self._steered else None

    def plan(self) -> Growth:
        """The nodes that are needed as things are now."""
        state, now_s = self._state, self._state.wall_s()
        circumstances = state.ledger.version, state.generation, self._changes
        if circumstances == self._circumstances:
            return self.growth
        # Pods that come together are bought for together, and so packed together.
        waiting = self.waiting()
        patient_s = min((pod.seen_s for pod in waiting), default=-math.inf) + PATIENCE_S
        if now_s < patient_s and not (self.has_orders or self.growth.nodes):
            self._at(patient_s)
            self.growth = Growth()
        else:
            self._circumstances, self.growth = circumstances, grow(state, waiting, self.supplies())
        return self.growth

    def back_off(self, pool: str) -> float | None:
        """Stop asking a pool for nodes. Returns for how long, or None if that is so already."""
        now_s, (until_s, length_s) = self._state.wall_s(), self._backoffs.get(pool, (0, 0))
        if now_s < until_s:
            return None
        length_s = min(max(2 * length_s, _FIRST_BACKOFF_S), _LAST_BACKOFF_S)
        self._backoffs[pool] = now_s + length_s, length_s
        self._state.timers.at(now_s + length_s, self._changed)
        self._changed()
        return length_s

    def delivered(self, pool: str) -> None:
        self._backoffs.pop(pool, None)

    def _follow(self, pod: PodState) -> None:
        reserved = pod.reservation
        is_served = reserved and reserved.reason is not Reason.KEPT and reserved.due_s is None
        wants = pod.uses_gpu and pod.pending and pod.watched and not (is_served or pod.obstacle)
        if wants and pod.uid in self._state.pods:
            if self._waiting.get(pod.uid) != pod.request:
                self._waiting[pod.uid] = pod.request
                self._changed()
        elif self._waiting.pop(pod.uid, None) or pod.stop or pod.group:
            self._changed()

    def _node_changed(self, name: str) -> None:
        node, now_s = self._state.ledger.node(name), self._state.wall_s()
        if node is None or not is_up(node):
            self.up_since_s.pop(name, None)
        elif name not in self.up_since_s:
            self.up_since_s[name] = now_s
            if self.growth.pools:
                self._arrived[name], self.grown_s = None, now_s
        self._soon()

    def _changed(self) -> None:
        self._changes += 1
        self._soon()

    def _soon(self) -> None:
        if self._waiting or self.growth.nodes or self.growth.reasons:
            self._at(self._state.wall_s() + self._settle_s)

    def _at(self, time_s: float) -> None:
        if time_s < self._due_s:
            self._due_s = time_s
            self._state.timers.at(time_s, lambda: None)  # so that the cycle runs then
