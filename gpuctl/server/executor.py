"""Carrying out a plan: nominate its pods, evict its victims, and wake them when those have gone.

By priority, `serve` evicts for a single pod only where kube-scheduler cannot see the need, which is
where a node's totals would do and its cards do not. Each such plan rests on one fresh refusal and
uses it up, so a pod that kube-scheduler has stopped asking about evicts nobody.
"""

import math
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.preempt import may_preempt, preempt
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import leaving_from
from gpuctl.server.evictor import Evictor
from gpuctl.server.pacing import Pace
from gpuctl.server.reconcilers.requeue import Requeue

NOMINATION_S = 30.0  # after the last victim has left; kube-scheduler backs off for 10 s at most
FRESH_S = 15.0
_VERB_S = 0.25  # for the preempt verb to come first, which compares both kinds of plan


class _Refusal(Struct, frozen=True):
    nodes: Collection[str]
    """Those that kube-scheduler passed, so that only their cards stand in the way."""
    at_s: float


class Executor:
    """Turns refusals into plans, and plans into nominations and evictions."""

    def __init__(
        self,
        state: ClusterState,
        requeue: Requeue,
        evictor: Evictor,
        events: Events,
        why_not: Probe,
    ) -> None:
        self._state, self._requeue, self._evictor = state, requeue, evictor
        self._events, self._why_not = events, why_not
        self._refusals: dict[str, _Refusal] = {}
        self._plans: dict[str, Plan] = {}  # by the UID of their first pod, until they are begun
        self._companions: dict[str, list[str]] = {}  # the UIDs of the others, by the same key
        self._preemptors = WorkQueue[str]("preempt", self._preempt, first_retry_s=1)
        self._evictions = WorkQueue[str]("evict", self._evict)
        self.queues = (self._preemptors, self._evictions, evictor.queue)
        state.pod_listeners.append(self._follow)

    def refused(self, pod: PodState, nodes: Collection[str]) -> None:
        """Filter has refused the pod, and evictions could help on these nodes."""
        if nodes and pod.assumed is None and pod.preempts:
            # The watch may not have shown the pod yet, so the rest is checked in its turn.
            if pod.watched and not may_preempt(self._state, pod):
                return
            self._refusals[pod.uid] = _Refusal(nodes, self._state.now_s())
            self._preemptors.add(pod.uid, _VERB_S)

    def plan(self, pod: PodState) -> Plan | NoPlan:
        """The evictions that the pod's latest refusal calls for, if that is fresh and unused."""
        state, refusal = self._state, self._refusals.get(pod.uid)
        if refusal is None or state.now_s() - refusal.at_s > FRESH_S or pod.request is None:
            return NoPlan()
        if not (pod.waiting and may_preempt(state, pod)):
            return NoPlan()
        return preempt(state, Workload((pod.request,)), refusal.nodes)

    def start(self, plan: Plan) -> None:
        """Nominate its pods, and evict its victims unless some must be left to run on for now."""
        first = plan.bookings[0].uid
        if not self.nominate(plan, [victim.uid for victim in plan.evictions]):
            self._requeue.wake(first)  # it fits as things are
        elif not plan.wait_s:
            self._plans[first] = plan
            self._evictions.add(first)

    def nominate(self, plan: Plan, victims: Collection[str]) -> bool:
        """Keep its cards until these pods, and others leaving there, have gone. False if none are.

        The first pod's nomination stands for all: the others end with it.
        """
        state, (first, *others) = self._state, plan.bookings
        nodes = {booking.node for booking in plan.bookings}
        awaited = frozenset(victims).union(*(leaving_from(state, node) for node in nodes))
        firm = plan.reclaims or (
            state.queues.of(first.namespace) is not None
            and not state.queues.passed(first, Bound.GUARANTEE)
        )
        deadline_s = state.now_s() + plan.wait_s + NOMINATION_S
        for booking in others:
            state.assume(Assumed(Stage.NOMINATED, booking, math.inf, firm=firm))
        state.assume(Assumed(Stage.NOMINATED, first, deadline_s, awaited, firm=firm))
        if others:
            self._companions[first.uid] = [booking.uid for booking in others]
        return bool(awaited)

    def _follow(self, pod: PodState) -> None:
        state = self._state
        if pod.manifest is None or pod.booking is not None:
            self._refusals.pop(pod.uid, None)
        if pod.terminating and pod.stage in (Stage.NOMINATED, Stage.KEPT):
            state.forget(pod.uid)
        if pod.stage is None or pod.stage is Stage.RESERVED:
            for uid in self._companions.pop(pod.uid, ()):
                self._withdraw(uid)
        if pod.uid not in state.pods:
            self._preemptors.forget(pod.uid)
            for uid, nomination in list(state.nominations.items()):
                if pod.uid in nomination.victims:
                    rest = nomination.victims - {pod.uid}
                    deadline_s = state.now_s() + NOMINATION_S
                    deadline_s = max(deadline_s, nomination.deadline_s) if rest else deadline_s
                    state.assume(replace(nomination, victims=rest, deadline_s=deadline_s))
                    if not rest:
                        self._requeue.wake(uid)

    def _withdraw(self, uid: str) -> bool:
        pod = self._state.pods.get(uid)
        if nominated := pod is not None and pod.nominated:
            self._state.forget(uid)
        return nominated

    async def _preempt(self, uid: str) -> None:
        pod, refusal, pace = self._state.pods.get(uid), self._refusals.get(uid), Pace()
        if pod is None or refusal is None or pod.request is None:
            return
        plan = NoPlan() if self._why_not() else self.plan(pod)
        del self._refusals[uid]
        if isinstance(plan, Plan):
            self.start(plan)
        elif plan.ran_out:
            message = "The search for pods to evict was cut short, so some may exist."
            about = pod_reference(pod.namespace, pod.name, uid)
            await self._events.emit(about, "PreemptionSearchLimit", message)
        elif pod.waiting and self._state.now_s() - refusal.at_s > FRESH_S:
            self._requeue.wake(uid)  # it waited too long for its turn, and needs a new refusal
        await pace.rest(at_end=True)

    async def _evict(self, uid: str) -> None:
        done = (plan := self._plans.pop(uid, None)) is None
        try:
            done = plan is None or await self._evictor.carry_out(plan)
        finally:
            if not done and uid not in self._plans and self._withdraw(uid):
                self._requeue.wake(uid)  # its next refusal brings a new plan
