"""Making room for a workload by evicting pods of lower priority."""

from collections.abc import Collection, Iterable, Sequence

from gpuctl.core.allocator import shortages
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.allocator.preemption import Preemption, Victims, plan_preemption
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import PREEMPTION_STEPS, WorkBudget
from gpuctl.core.model.request import Request
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.clearing import Clearing
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import Evictions, is_evictable, leaving

_STEPS_PER_MEMBER = 400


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
    """The least harmful evictions after which the workload fits on these nodes (default: all).

    Pods that are leaving anyway count as gone, as do the `condemned` UIDs, so a plan may evict
    nobody. Without `within_budgets`, disruption budgets are ignored, as they are in the last
    resort of kube-scheduler's own preemption, which deletes pods and does not evict them.
    """
    table, first = state.ledger.table(), workload.requests[0]
    local = workload.is_single and state.rules.signature(first.uid) is None and not state.queues
    context = None if local else (state.rules.version, state.queues.of(first.namespace))
    kind = workload.kind(state.rules), context, within_budgets, frozenset(condemned)
    named = None if nodes is None else Candidates(nodes)
    if untried := state.hopeless.untried(kind, table, named, local=local):
        # Members may have to spread over nodes that were searched before and others that were not.
        scope = Candidates(untried) if workload.is_single else named
        search = _ByPriority(state, workload, within_budgets, leaving(state).union(condemned))
        plan = search.run(workload, scope, _harm)
        if plan is not None and any(state.groups.of(each.uid) for each in plan.evictions):
            # The search counts a gang's members on one node, and not all that go with them.
            search.spares_gangs = True
            plan = min(filter(None, (plan, search.run(workload, scope, _harm))), key=harm)
        if plan is not None:
            return plan
        state.hopeless.remember(kind, table, untried, ran_out=search.budget.ran_out)
    return NoPlan(state.hopeless.ran_out(kind))


def still_holds(
    state: ClusterState, plan: Plan, left: Sequence[Booking], nodes: Collection[str]
) -> bool:
    """Whether the victims that are `left` may still go, and would make the room on `nodes`."""
    ledger, gone = state.ledger, leaving(state).difference(each.uid for each in left)
    evictions = Evictions(state, plan.bookings[0].namespace, gone, strict=not plan.reclaims)
    running = [
        each for each in left if each.uid in state.pods and each.uid not in state.terminating
    ]
    if not evictions.spare_guarantees(running):
        return False
    bound = Bound.GUARANTEE if plan.reclaims else Bound.LIMIT
    for booking in (each for each in plan.bookings if each.node in nodes):
        pod = state.pods.get(booking.uid)
        if pod is None or pod.request is None:
            return False
        with state.as_seen_by(pod.request), ledger.trial():
            for uid in (*(each.uid for each in left), *gone):
                ledger.release(uid)
            if admit(state, Workload((pod.request,)), Candidates((booking.node,)), bound) is None:
                return False
    return True


def harm(plan: Plan) -> tuple[float, ...]:
    """Orders plans: the lower the victims' highest priority, and then the fewer, the better."""
    return _harm(plan.evictions)


def _harm(victims: Collection[Booking]) -> tuple[float, ...]:
    return shortages.harm(tuple(victims))


class _ByPriority(Clearing):
    """One call's search, which shares a budget among all nodes and all of a workload's pods."""

    def __init__(
        self, state: ClusterState, workload: Workload, within_budgets: bool, gone: Collection[str]
    ) -> None:
        first, steps = workload.requests[0], _STEPS_PER_MEMBER * (workload.least - 1)
        evictions = Evictions(state, first.namespace, gone)
        super().__init__(state, evictions, Bound.LIMIT, WorkBudget(PREEMPTION_STEPS + steps))
        self.spares_gangs = False
        self._priority, self._within_budgets = workload.priority, within_budgets
        self._own_group = state.groups.of(first.uid)

    def for_one(self, request: Request, nodes: Sequence[str] | None) -> Preemption | None:
        state = self.state
        found = plan_preemption(
            state.ledger,
            request,
            state.policies.for_request(request),
            nodes,
            may_evict=self._may_evict,
            permitted=self._permitted,
            leaving=self.evictions.gone,
            excluded=lambda: state.rules.judge(request.uid).excluded,
            budget=self.budget,
        )
        return found if isinstance(found, Preemption) else None

    def _may_evict(self, booking: Booking) -> bool:
        group = self.state.groups.of(booking.uid)
        if group and (group is self._own_group or (self.spares_gangs and group.is_gang)):
            return False
        return is_evictable(self.state.pods.get(booking.uid))

    def _permitted(self, victims: Victims) -> bool:
        evictions = self.evictions
        pods = evictions.whole((*self.evicted, *victims))
        return (
            all(each.priority < self._priority for each in pods)
            and evictions.spare_guarantees(pods)
            and (not self._within_budgets or evictions.within_budgets(pods))
        )
