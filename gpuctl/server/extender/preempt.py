"""Making room for urgent pods.

Victims are evicted either here, when only the cards' fragmentation blocks a pod, or by
kube-scheduler after the preempt verb. A pod has one nomination, and whichever path makes it first
is the only one that evicts.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from gpuctl.core.allocator.victims import Preemption, Victims, plan_preemption
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.errors import InputError
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.eviction import evict
from gpuctl.objects.budgets import Budget, violations
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_constraints, read_request, unmodelled_constraints
from gpuctl.server.extender.filter import Verdict
from gpuctl.server.view import Claim, ClusterView, Stage

log = logging.getLogger(__name__)

_NOMINATION_S = 30.0  # after the last victim has left; kube-scheduler backs off for 10 s at most
_REPLAN_S = 5.0


@dataclass(slots=True)
class _Urgent:
    request: Request
    nodes: Sequence[str]
    """Those that kube-scheduler passed, so that only their cards stand in the way."""
    due_at: float = 0.0


class Preemptor:
    def __init__(
        self,
        client: Client,
        view: ClusterView,
        budgets: Mapping[str, Budget],
        events: Events,
        *,
        evicts: bool,
    ) -> None:
        self._client, self._view, self._budgets, self._events = client, view, budgets, events
        self._evicts = evicts
        self._urgent: dict[str, _Urgent] = {}

    def refused(self, pod: Pod, request: Request, verdict: Verdict) -> None:
        """Only notes the pod: planning is too slow for the filter call."""
        held = self._view.priorities
        if (
            self._evicts
            and verdict.failed
            and pod.spec.preemption_policy != "Never"
            and any(count and priority < request.priority for priority, count in held.items())
        ):
            # By the time of the plan a node may be cordoned, so its rules are checked again.
            checked = structs.replace(request, constraints=read_constraints(pod))
            self._urgent[pod.uid] = _Urgent(checked, list(verdict.failed))

    def revise(self, pod: Pod, proposals: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """The preempt verb: at most one node, with the victims that really free its cards."""
        view = self._view
        try:
            request = read_request(pod, offline=False)
        except InputError:
            return {}
        if not request.shape.needs_gpu:
            return {node: uids for node, uids in proposals.items() if uids}
        if pod.uid in view.claims or view.is_bound(pod.uid):
            return {}
        view.meet(pod)
        # kube-scheduler's victims may be there for a rule that the ledger does not know.
        required = proposals if unmodelled_constraints(pod) else {}
        kept = {uid for uids in required.values() for uid in uids}
        plan = self._plan(request, proposals, kept) or self._plan(
            request, proposals, kept, within_budgets=False
        )
        if plan is None:
            return {}
        urgent = self._urgent.get(pod.uid)
        own = self._plan(urgent.request, urgent.nodes) if urgent else None
        if own is not None and (
            own.harm < plan.harm or self.violations([victim.uid for victim in plan.victims])
        ):
            return {}
        node = plan.placement.node
        uids = list(dict.fromkeys([*required.get(node, ()), *(v.uid for v in plan.victims)]))
        if not uids and not view.terminating.isdisjoint(view.ledger.books(node).bookings):
            self._nominate(request, plan, ())
            return {}
        uids = uids or proposals[node]
        if not uids:  # kube-scheduler 1.34 takes an empty list for an error
            return {}
        self._nominate(request, plan, uids)
        return {node: uids}

    def violations(self, uids: Iterable[str]) -> int:
        view = self._view
        bookings = filter(None, map(view.ledger.booking, uids))
        pods = [(each.namespace, view.labels.get(each.uid, {})) for each in bookings]
        return violations(self._budgets.values(), pods)

    async def preempt(self) -> int:
        """One round. Returns how many pods it evicted."""
        view, evicted = self._view, 0
        for claim in view.nominations.values():
            if not view.terminating.isdisjoint(claim.victims):
                claim.deadline = time.monotonic() + _NOMINATION_S
        for urgent in sorted(self._urgent.values(), key=lambda each: -each.request.priority):
            uid = urgent.request.uid
            if uid not in view.unplaced or view.is_bound(uid):
                self._urgent.pop(uid, None)
            elif uid not in view.claims and urgent.due_at <= time.monotonic():
                urgent.due_at = time.monotonic() + _REPLAN_S
                if plan := self._plan(urgent.request, urgent.nodes):
                    evicted += await self._carry_out(urgent.request, plan)
                await asyncio.sleep(0)
        return evicted

    def _plan(
        self,
        request: Request,
        nodes: Iterable[str],
        doomed: Iterable[str] = (),
        *,
        within_budgets: bool = True,
    ) -> Preemption | None:
        view = self._view

        def permitted(victims: Victims) -> bool:
            uids = [victim.uid for victim in victims]
            return all(map(view.is_bound, uids)) and not (within_budgets and self.violations(uids))

        leaving = view.terminating.union(doomed, *(c.victims for c in view.nominations.values()))
        policy = view.policies.for_request(request)
        with view.as_seen_by(request) as ledger:
            return plan_preemption(ledger, request, policy, nodes, permitted, leaving)

    def _nominate(self, request: Request, plan: Preemption, victims: Iterable[str]) -> Claim:
        view = self._view
        here = view.ledger.books(plan.placement.node).bookings
        awaited = frozenset((*victims, *view.terminating.intersection(here)))
        booking = Booking.of(request, plan.placement)
        claim = Claim(Stage.NOMINATED, booking, time.monotonic() + _NOMINATION_S, awaited)
        view.claim(claim)
        return claim

    async def _carry_out(self, request: Request, plan: Preemption) -> int:
        claim = self._nominate(request, plan, [victim.uid for victim in plan.victims])
        if not claim.victims:  # it fits as things are, and only needs kube-scheduler to try again
            self._view.announce_gain(plan.placement.node)
        for evicted, victim in enumerate(plan.victims):
            if self._view.claims.get(request.uid) is not claim:
                return evicted
            try:
                left = await evict(
                    self._client, namespace=victim.namespace, name=victim.name, uid=victim.uid
                )
            except ApiError as error:
                log.warning("cannot evict pod=%s error=%s", victim.key, error)
                if error.transient:  # it may have been evicted, and a new plan would evict another
                    return evicted
                left = False
            if not left:
                if self._view.claims.get(request.uid) is claim:
                    self._view.withdraw(request.uid)
                return evicted
            log.info("evicted pod=%s for=%s", victim.key, request.key)
            await self._events.emit(
                pod_reference(victim.namespace, victim.name, victim.uid),
                "Preempted",
                f"Evicted to free GPU room on {victim.node} for a pod of priority "
                f"{request.priority}.",
                warning=False,
            )
        return len(plan.victims)
