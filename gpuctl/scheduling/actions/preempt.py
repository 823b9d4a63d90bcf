"""Making room for a workload by evicting pods of lower priority."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from gpuctl.core.allocator.least_loss import GONE, STAYS
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.allocator.preemption import Preemption, plan_preemption
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import PREEMPTION_STEPS
from gpuctl.core.model.request import Request
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import as_seen_by
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import Figures, Stake, tier
from gpuctl.scheduling.victims import Clearing, spares_guarantees, units, within_budgets
from gpuctl.scheduling.workloads import NoPlan, Plan, Workload


def may_preempt(state: ClusterState, pod: PodState) -> bool:
    """Whether a search is worth starting: the pod exists, may evict, and outranks some pod."""
    if pod.request is None or pod.terminating or not (pod.preempts and pod.watched):
        return False
    priority = pod.request.priority
    return any(count and each < priority for each, count in state.priorities.items())


def preempt(
    state: ClusterState,
    workload: Workload,
    nodes: Candidates | None = None,
    required: Mapping[str, Sequence[str]] | None = None,
) -> Plan | NoPlan:
    """The least harmful evictions after which the workload fits on these nodes (default: all).

    Pods that are leaving anyway count as gone, so a plan may evict nobody. `required` has, by node,
    the UIDs of pods that must go too if that node is chosen, for a reason that gpuctl cannot see.
    """
    search = _ByPriority(state, workload)
    if not required:
        return search.run(nodes) or NoPlan(search.ran_out)
    for node, uids in required.items():
        pods = [state.pods.get(uid) for uid in uids]
        victims = [pod.held for pod in pods if pod and pod.held and pod.runs]
        with state.ledger.trial():
            for each in victims:
                state.ledger.release(each.uid)
            plan = search.run(Candidates((node,))) if None not in pods else None
        sets = units(state, (*victims, *plan.evictions)) if plan else []
        if plan and search.permits(sets):
            return replace(plan, evictions=tuple(each for unit in sets for each in unit))
    return NoPlan(search.ran_out)


class _ByPriority(Clearing):
    def __init__(self, state: ClusterState, workload: Workload) -> None:
        super().__init__(state, workload, Bound.LIMIT)
        self.ran_out, self._priority = False, workload.priority

    def run(self, nodes: Candidates | None) -> Plan | None:
        plan = super().run(nodes)
        return plan if plan is None or self.workload.is_single or self._is_allowed(plan) else None

    def _is_allowed(self, plan: Plan) -> bool:
        """One at its limit evicts nobody, even if a first member's victims would bring it under."""
        state = self.state
        if not state.queues.limits(plan.bookings[0].namespace):
            return True
        with as_seen_by(state, self.workload), state.without_leaving():
            for booking in plan.bookings:
                if state.queues.passed(booking, Bound.LIMIT):
                    return False
                state.ledger.book(booking)
        return True

    def for_one(self, request: Request, nodes: Sequence[str] | None) -> Preemption | None:
        """The search for the fewest pods settles which priorities must go, and most often that
        none would do. Only then is it worth looking among those for the least to lose."""
        state, budget = self.state, self.budget.part(PREEMPTION_STEPS)
        fewest = plan_preemption(
            state.ledger,
            request,
            state.policies.for_request(request),
            nodes,
            may_evict=self._may_evict,
            permitted=self.permitted,
            leaving=state.leaving,
            excluded=lambda: state.rules.judge(request.uid).excluded,
            budget=budget,
        )
        if not isinstance(fewest, Preemption):
            self.ran_out |= fewest.ran_out
            return None
        if not fewest.victims:
            return fewest
        ceiling = tier(max(each.priority for each in fewest.victims), max(Stake))
        found = filter(None, (self.search(request, nodes, ceiling), fewest))
        return min(found, key=lambda each: self.harm_with(each.victims))

    def tiers(self, figures: Figures) -> Floats:
        may_go = (figures.runs > 0) & (figures.priority < self._priority)
        is_leaving = (figures.stop > Stop.NO) & (figures.stop < Stop.STUCK)
        return np.where(is_leaving, GONE, np.where(may_go, figures.tier, STAYS))

    def permits(self, sets: list[list[Booking]]) -> bool:
        victims, namespace = [v for unit in sets for v in unit], self.workload.requests[0].namespace
        return (
            all(each.priority < self._priority for each in victims)
            and spares_guarantees(self.state, sets, self.running, namespace, straddles=False)
            and within_budgets(self.state, victims)
        )

    def _may_evict(self, booking: Booking) -> bool:
        pod = self.state.pods.get(booking.uid)
        is_own = self.own_group is not None and booking.uid in self.own_group.members
        # A static pod's mirror can be deleted, but the pod itself stays.
        return pod is not None and pod.runs and pod.owner_kind != "Node" and not is_own
