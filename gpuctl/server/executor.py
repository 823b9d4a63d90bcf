"""Carrying out preemption: nominate the pod, evict its victims, and wake it when they have gone.

`serve` evicts only where kube-scheduler cannot see the need, which is where a node's totals would
do and its cards do not. Each plan rests on one fresh refusal and uses it up, so a pod that
kube-scheduler has stopped asking about evicts nobody.
"""

import logging
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.eviction import evict
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.pods import Pod
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.preempt import leaving_from, may_preempt, preempt, still_holds
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.pacing import Pace
from gpuctl.server.reconcilers.requeue import Requeue

log = logging.getLogger(__name__)

NOMINATION_S = 30.0  # after the last victim has left; kube-scheduler backs off for 10 s at most
SPARED_S = 60.0
_FRESH_S = 15.0
_VERB_S = 0.25  # for the preempt verb to come first, which compares both kinds of plan


class _Refusal(Struct, frozen=True):
    nodes: Collection[str]
    """Those that kube-scheduler passed, so that only their cards stand in the way."""
    at_s: float


class Executor:
    """Turns refusals into plans, and plans into evictions, one pod at a time."""

    def __init__(
        self,
        client: Client,
        state: ClusterState,
        requeue: Requeue,
        events: Events,
        why_not: Probe,
        count: Callable[[], object],
    ) -> None:
        self._client, self._state, self._requeue, self._events = client, state, requeue, events
        self._why_not, self._count = why_not, count
        self._refusals: dict[str, _Refusal] = {}
        self._preemptors = WorkQueue[str]("preempt", self._preempt, first_retry_s=1)
        self._spared = WorkQueue[str]("spare", self._stop_sparing)
        self.queues = (self._preemptors, self._spared)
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
        if refusal is None or state.now_s() - refusal.at_s > _FRESH_S or pod.request is None:
            return NoPlan()
        if not (pod.waiting and may_preempt(state, pod)):
            return NoPlan()
        return preempt(state, Workload((pod.request,)), refusal.nodes)

    def nominate(self, booking: Booking, victims: Iterable[str]) -> None:
        """Keep these cards for the pod until the victims, and others leaving there, have gone."""
        state = self._state
        awaited = frozenset(victims) | leaving_from(state, booking.node)
        state.assume(Assumed(Stage.NOMINATED, booking, state.now_s() + NOMINATION_S, awaited))

    def _follow(self, pod: PodState) -> None:
        state = self._state
        if pod.manifest is None or pod.booking is not None:
            self._refusals.pop(pod.uid, None)
        if pod.terminating and pod.stage is Stage.NOMINATED:
            state.forget(pod.uid)
        if pod.uid not in state.pods:
            self._preemptors.forget(pod.uid)
            for uid, nomination in list(state.nominations.items()):
                if pod.uid in nomination.victims:
                    rest = nomination.victims - {pod.uid}
                    deadline_s = state.now_s() + NOMINATION_S
                    state.assume(replace(nomination, victims=rest, deadline_s=deadline_s))
                    if not rest:
                        self._requeue.wake(uid)

    async def _preempt(self, uid: str) -> None:
        pod, refusal, pace = self._state.pods.get(uid), self._refusals.get(uid), Pace()
        if pod is None or refusal is None or pod.request is None:
            return
        plan = NoPlan() if self._why_not() else self.plan(pod)
        del self._refusals[uid]
        if isinstance(plan, NoPlan):
            if plan.ran_out:
                message = "The search for pods to evict was cut short, so some may exist."
                about = pod_reference(pod.namespace, pod.name, uid)
                await self._events.emit(about, "PreemptionSearchLimit", message)
            elif pod.waiting and self._state.now_s() - refusal.at_s > _FRESH_S:
                self._requeue.wake(uid)  # it waited too long for its turn, and needs a new refusal
            await pace.rest(at_end=True)
            return
        self.nominate(plan.bookings[0], (victim.uid for victim in plan.evictions))
        if not pod.assumed or not pod.assumed.victims:  # it fits as things are
            self._requeue.wake(uid)
            return
        done = False
        try:
            done = await self._carry_out(pod, pod.request, plan)
        finally:
            if not done and pod.stage is Stage.NOMINATED:
                self._state.forget(uid)
                self._requeue.wake(uid)  # its next refusal brings a new plan

    async def _carry_out(self, pod: PodState, request: Request, plan: Plan) -> bool:
        """Evict the victims. Returns False as soon as the plan no longer holds."""
        state, victims = self._state, plan.evictions
        # Nobody is evicted in vain because a later victim turns out not to be evictable.
        for victim in victims[1:]:
            if not await self._evict(victim, dry_run=True):
                return False
        for victim in victims:
            live = await self._client.find(paths.pods(pod.namespace, pod.name), Pod)
            if live is None or live.uid != pod.uid:
                return False
            if live.spec.node_name or live.metadata.deletion_timestamp or live.terminal:
                return False
            if self._why_not() or pod.stage is not Stage.NOMINATED:
                return False
            if not (still_holds(state, plan, request) and await self._evict(victim)):
                return False
            self._count()
            log.info("evicted pod=%s for=%s", victim.key, pod.key)
            await self._events.emit(
                pod_reference(victim.namespace, victim.name, victim.uid),
                "Preempted",
                f"Evicted to free GPU room on {victim.node} for a pod of priority "
                f"{request.priority}.",
                warning=False,
            )
        return True

    async def _evict(self, victim: Booking, *, dry_run: bool = False) -> bool:
        """Whether it is leaving, or would. One that is not is passed over by the next plans."""
        namespace, name, uid = victim.namespace, victim.name, victim.uid
        try:
            if await evict(self._client, namespace=namespace, name=name, uid=uid, dry_run=dry_run):
                return True
        except ApiError as error:
            log.warning("cannot evict pod=%s error=%s", victim.key, error)
            if error.transient and not dry_run and await self._may_be_leaving(victim):
                return True
        self._state.disruptions.spare(uid)
        self._spared.add(uid, SPARED_S)
        return False

    async def _may_be_leaving(self, victim: Booking) -> bool:
        """After an eviction with no clear answer. In doubt, a new plan must not evict another."""
        try:
            live = await self._client.find(paths.pods(victim.namespace, victim.name), Pod)
        except ApiError:
            return True
        return live is None or live.uid != victim.uid or bool(live.metadata.deletion_timestamp)

    async def _stop_sparing(self, uid: str) -> None:
        self._state.disruptions.stop_sparing(uid)
