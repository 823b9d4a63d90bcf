"""The groups that wait, oldest first: start each, evict for it, or keep cards for it."""

import math
from collections.abc import Hashable

from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.meta import epoch_s
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.preempt import may_preempt, preempt
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.reclaim import STARVING_S, keep_for
from gpuctl.scheduling.shortfall import never_fits
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import FRESH_S, Executor
from gpuctl.server.gatherer import Gatherer
from gpuctl.server.pacing import Pace
from gpuctl.server.reconcilers.requeue import Requeue

_SETTLE_S = 0.05
_LOOK_AGAIN_S = 10.0


class WaitingGroups:
    """Starts from the pod watch, as filter is not called for a pod that fits no node's totals."""

    def __init__(
        self,
        state: ClusterState,
        gatherer: Gatherer,
        executor: Executor,
        requeue: Requeue,
        why_not: Probe,
        *,
        evicts: bool,
    ) -> None:
        self._state, self._gatherer, self._executor = state, gatherer, executor
        self._requeue, self._why_not, self._evicts = requeue, why_not, evicts
        self._since_s: dict[Group, float] = {}  # since when each has had enough members
        self._prodded: dict[Group, float] = {}
        self._kept: tuple[Group, float] | None = None  # and when its cards were chosen
        self._passed_over: dict[Group, Hashable] = {}
        self.queue = WorkQueue[str]("groups", self._pass)
        state.pod_listeners.append(self._follow)
        state.gain_listeners.append(lambda _: self._soon())
        state.rule_listeners.append(self._soon)

    def refused(self, group: Group) -> None:
        """kube-scheduler has just found no node for one of its members."""
        self._gatherer.of(group).asked_s = self._state.now_s()
        self._soon()

    def _soon(self) -> None:
        if self._state.groups:
            self.queue.add("all", _SETTLE_S)

    def _follow(self, pod: PodState) -> None:
        if pod.group is not None and pod.stage not in (Stage.GATHERED, Stage.RESERVED):
            self._soon()

    async def _pass(self, _: str) -> float | None:
        state, pace, now_s = self._state, Pace(), self._state.now_s()
        ready = [g for g in state.groups if g.waiting and g.gathers and self._was_tried(g)]
        self._since_s = {g: self._since_s.get(g, now_s) for g in ready if g.workload()}
        self._prodded = {g: at_s for g, at_s in self._prodded.items() if g in self._since_s}
        self._passed_over = {g: v for g, v in self._passed_over.items() if g in self._since_s}
        for group in [] if self._why_not() else sorted(self._since_s, key=self._turn):
            if not self._gatherer.gather(group) and self._evicts:
                self._preempt(group)
            await pace.rest()
            if self._why_not():
                break
        self._keep()
        await pace.rest(at_end=True)
        return _LOOK_AGAIN_S if self._since_s else None

    def _was_tried(self, group: Group) -> bool:
        """No cards are held for pods that no scheduler is looking after."""
        manifests = (pod.manifest for pod in group.waiting.values())
        asked = self._gatherer.of(group).asked_s > -math.inf
        return asked or any(each and each.status.conditions for each in manifests)

    def _turn(self, group: Group) -> tuple[float, ...]:
        first = next(iter(group.waiting.values()), None)
        priority = first.request.priority if first and first.request else 0
        created_s = epoch_s(first.created) if first else None
        return not group.placed, -priority, created_s or 0, self._since_s[group]

    def _preempt(self, group: Group) -> None:
        state, now_s, members = self._state, self._state.now_s(), list(group.waiting.values())
        if any(pod.nominated for pod in members) or not all(may_preempt(state, p) for p in members):
            return
        if (workload := self._gatherer.workload(group)) is None:
            return
        with state.as_seen_by(*workload.requests):
            plan = preempt(state, workload)
        waiting = self._gatherer.of(group)
        if not isinstance(plan, Plan) or plan.unknown:
            return
        if now_s - waiting.asked_s <= FRESH_S:
            waiting.asked_s = now_s - 2 * FRESH_S
            self._executor.start(plan)
        elif now_s - self._prodded.get(group, -math.inf) > 4 * FRESH_S:
            self._prodded[group] = now_s
            self._requeue.wake(plan.bookings[0].uid)  # for a fresh refusal

    def _keep(self) -> None:
        """One group at a time keeps cards, so that two cannot each keep half of what they need."""
        state, now_s = self._state, self._state.now_s()
        holder, chosen_s = self._kept or (None, -math.inf)
        starving = [g for g, since_s in self._since_s.items() if now_s - since_s >= STARVING_S]
        for group in [] if self._why_not() else sorted(starving, key=self._turn):
            workload = self._gatherer.workload(group)
            if (
                workload is None
                or not group.lacking
                or any(p.nominated for p in group.waiting.values())
            ):
                continue
            if group is holder and now_s - chosen_s < _LOOK_AGAIN_S / 2:
                return
            if plan := self._cards_to_keep(group, workload, holder):
                firm = not state.queues.passed(plan.bookings[0], Bound.GUARANTEE)
                firm &= state.queues.of(group.key[0]) is not None
                self._release(holder, {booking.uid for booking in plan.bookings})
                for booking in plan.bookings:
                    if state.pods[booking.uid].booking != booking:
                        state.assume(Assumed(Stage.KEPT, booking, firm=firm))
                self._kept = group, now_s
                return
        self._release(holder, set())
        self._kept = None

    def _cards_to_keep(self, group: Group, workload: Workload, holder: Group | None) -> Plan | None:
        state = self._state
        circumstances = state.ledger.last_gain, workload, state.hopeless
        if self._passed_over.get(group) == circumstances:
            return None
        with state.as_seen_by(*workload.requests), state.ledger.trial():
            for uid in _kept_members(holder):
                state.ledger.release(uid)
            plan = None if never_fits(state, workload) else keep_for(state, workload)
        if plan is None:
            self._passed_over[group] = circumstances
        return plan

    def _release(self, group: Group | None, but: set[str]) -> None:
        for uid in _kept_members(group):
            if uid not in but:
                self._state.forget(uid)


def _kept_members(group: Group | None) -> list[str]:
    return [uid for uid, pod in group.members.items() if pod.stage is Stage.KEPT] if group else []
