"""Making room for a workload by evicting pods of lower priority."""

from collections.abc import Collection, Iterable

from gpuctl.core.allocator import preemption, shortages
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.allocator.preemption import Victims, plan_preemption
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import PREEMPTION_STEPS, WorkBudget
from gpuctl.core.model.request import Request
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.state import ClusterState


def may_preempt(state: ClusterState, pod: PodState) -> bool:
    """Whether a search is worth starting: the pod exists, may evict, and outranks some pod."""
    if pod.request is None or pod.terminating or not (pod.preempts and pod.watched):
        return False
    priority = pod.request.priority
    return any(count and each < priority for each, count in state.priorities.items())


def preempt(
    state: ClusterState,
    workload: Workload,
    nodes: Iterable[str] | None = None,
    *,
    within_budgets: bool = True,
    condemned: Collection[str] = (),
) -> Plan | NoPlan:
    """The least harmful evictions after which every pod fits on these nodes (default: all).

    Pods that are leaving anyway count as gone, as do the `condemned` UIDs, so a plan may evict
    nobody. Without `within_budgets`, disruption budgets are ignored, as they are in the last
    resort of kube-scheduler's own preemption, which deletes pods and does not evict them.
    """
    table = state.ledger.table()
    first, *others = workload.requests
    local = not others and state.rules.signature(first.uid) is None
    objects = None if local else state.rules.version
    kind = workload.kind(state.rules), objects, within_budgets, frozenset(condemned)
    nodes = None if nodes is None else list(nodes)
    untried = state.hopeless.untried(kind, table, nodes, local=local)
    if untried:
        # Members may have to spread over nodes that were searched before and others that were not.
        search = _Search(state, nodes if others else untried, within_budgets, condemned)
        if (plan := search.run(workload)) is not None:
            return plan
        state.hopeless.remember(kind, table, untried, ran_out=search.budget.ran_out)
    return NoPlan(state.hopeless.ran_out(kind))


def still_holds(state: ClusterState, plan: Plan, request: Request) -> bool:
    """Whether the pod would still fit on its planned node once the plan's victims had left."""
    (node,) = (each.node for each in plan.bookings if each.uid == request.uid)
    with state.as_seen_by(request), state.ledger.trial():
        for uid in (*(each.uid for each in plan.evictions), *leaving_from(state, node)):
            state.ledger.release(uid)
        return admit(state, Workload((request,)), Candidates((node,))) is not None


def leaving_from(state: ClusterState, node: str) -> set[str]:
    """The UIDs of the node's pods that are terminating, or that a nomination is about to evict."""
    return _leaving(state).intersection(state.ledger.books(node).bookings)


def harm(plan: Plan) -> tuple[float, ...]:
    """Orders plans: the lower the victims' highest priority, and then the fewer, the better."""
    return shortages.harm(plan.evictions)


def _leaving(state: ClusterState) -> set[str]:
    return state.terminating.union(*(each.victims for each in state.nominations.values()))


class _Search:
    """One call's search, which shares a budget among all nodes and all of a workload's pods."""

    def __init__(
        self,
        state: ClusterState,
        nodes: list[str] | None,
        within_budgets: bool,
        condemned: Collection[str],
    ) -> None:
        self.budget = WorkBudget(PREEMPTION_STEPS)
        self._state, self._nodes, self._within_budgets = state, nodes, within_budgets
        self._leaving = _leaving(state).union(condemned)
        self._evictions: list[Booking] = []

    def run(self, workload: Workload) -> Plan | None:
        state, bookings = self._state, []
        unknown: dict[str, tuple[Unknown, ...]] = {}
        with state.ledger.trial():
            for request in workload.requests:
                with state.as_seen_by(request):
                    verdict = state.rules.judge(request.uid)
                    found = None if verdict.refusal else self._one(request)
                if not isinstance(found, preemption.Preemption):
                    return None
                self._evictions += found.victims
                bookings.append(Booking.of(request, found.placement))
                unknown |= {request.uid: verdict.unknown} if verdict.unknown else {}
                for victim in found.victims:
                    state.ledger.release(victim.uid)
                state.ledger.book(bookings[-1])
        return Plan(tuple(bookings), tuple(self._evictions), unknown)

    def _one(self, request: Request) -> preemption.Preemption | preemption.NoPlan:
        state = self._state

        def may_evict(booking: Booking) -> bool:
            pod = state.pods.get(booking.uid)
            # A static pod's mirror can be deleted, but the pod itself stays.
            is_running = pod is not None and pod.bound is not None and pod.owner_kind != "Node"
            return is_running and booking.priority < request.priority

        def permitted(victims: Victims) -> bool:
            pods = [state.pods[each.uid] for each in (*self._evictions, *victims)]
            return not self._within_budgets or state.disruptions.allow(pods)

        return plan_preemption(
            state.ledger,
            request,
            state.policies.for_request(request),
            self._nodes,
            may_evict=may_evict,
            permitted=permitted,
            leaving=self._leaving,
            excluded=lambda: state.rules.judge(request.uid).excluded,
            budget=self.budget,
        )
