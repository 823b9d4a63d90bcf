"""Taking a queue's guarantee back from borrowers, and keeping cards for a group that starves.

Both choose pods whose leaving makes room. The first evicts them, and the second waits for them.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuctl.core.allocator.lightest import Loss, Losses, lightest, total
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.allocator.preemption import Preemption, Victims
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.request import Request
from gpuctl.objects.gpuqueues import CARD
from gpuctl.scheduling.clearing import Clearing
from gpuctl.scheduling.moves import belongs_to_node
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.queues import Bound, Line, Queues, cost_by_model
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import Evictions, is_evictable, leaving, units

STARVING_S = 300.0
"""After waiting so long, a group keeps the cards that fall free."""
RESTART_S = 60.0
"""What any eviction is taken to cost on top of the work done, so that fewer victims win a tie."""
_STEPS, _STEPS_PER_MEMBER = 20_000, 1_000
_SERVICES = ("ReplicaSet", "Deployment", "StatefulSet", "ReplicationController")
_KUEUE_LABELS = frozenset(f"kueue.x-k8s.io/{each}" for each in ("managed", "queue-name", "podset"))


def is_entitled(state: ClusterState, workload: Workload, ahead: Iterable[Workload] = ()) -> bool:
    """Whether enough of its pods might stay within their queue's guarantee.

    Those of the workloads `ahead` that are entitled themselves take their part of it first.
    """
    queues = state.queues
    if not queues or queues.of(workload.requests[0].namespace) is None:
        return False
    owed = Counter[Line]()
    for earlier in ahead:
        owed.update(_owed(queues, earlier, owed) or {})
    return _owed(queues, workload, owed) is not None


def _owed(queues: Queues, workload: Workload, to_others: Counter[Line]) -> Counter[Line] | None:
    """The least that it would take of each guarantee. None if there is not so much left."""
    headroom, least = dict[Line, int](), list[tuple[int, Line]]()
    for request in workload.requests:
        costs = []
        for _, line, cost in queues.offers(request):
            left = queues.quota(line).guaranteed - queues.used[line] - to_others[line]
            headroom[line] = max(left, 0)
            costs += [(cost, line)] if cost <= headroom[line] else []
        least += sorted(costs)[:1]
    owed = Counter[Line]()
    for cost, line in sorted(least)[: workload.least]:
        owed[line] += cost
    return owed if len(least) >= workload.least and owed.total() <= sum(headroom.values()) else None


def reclaim(
    state: ClusterState, workload: Workload, nodes: Candidates | None = None, *, early: bool = True
) -> Plan | NoPlan:
    """The evictions of borrowers that lose the least work, whatever anybody's priority.

    Work is cards times seconds run. With `early`, if there is no other way, victims may be ones
    that have not had their minimum run time; the plan's `wait_s` then says how long they have.
    """
    if not is_entitled(state, workload):
        return NoPlan()
    first, now_s, gone = workload.requests[0], state.wall_s(), leaving(state)
    own = state.queues.of(first.namespace)

    def may_lose(pod: PodState) -> bool:
        queue = state.queues.of(pod.namespace)
        # Kueue takes its own quota back, and would count an eviction as a failure.
        return queue is not own and (queue is not None or _KUEUE_LABELS.isdisjoint(pod.labels))

    def work(pod: PodState) -> float:
        assert pod.bound is not None
        size = sum(cost_by_model(pod.bound, state.ledger.node(pod.bound.node)).values())
        return size / CARD * (pod.age_s(now_s) + RESTART_S)

    def protected_s(pod: PodState) -> float:
        queue = state.queues.of(pod.namespace)
        return max(queue.min_runtime_s - pod.age_s(now_s), 0) if queue and pod.uses_gpu else 0

    lenient = Evictions(state, first.namespace, gone, strict=False)
    losses, waits_s = dict[str, Loss](), dict[str, float]()
    for pods in _running_units(state, lenient, may_lose):
        if lenient.spare_guarantees([pod.bound for pod in pods if pod.bound]):
            losses |= dict.fromkeys((p.uid for p in pods), (pods[0].uid, sum(map(work, pods))))
            waits_s |= dict.fromkeys((p.uid for p in pods), max(map(protected_s, pods)))
    ripe = {uid: loss for uid, loss in losses.items() if not waits_s[uid]}
    choices = (ripe, losses) if early and len(ripe) < len(losses) else (ripe,)
    ran_out = False
    for evictions in (Evictions(state, first.namespace, gone), lenient):
        for among in choices:
            search = _ByLoss(state, workload, evictions, Bound.GUARANTEE, among, evicts=True)
            if plan := search.best(workload, nodes):
                wait_s = max((waits_s[each.uid] for each in plan.evictions), default=0)
                return replace(plan, reclaims=True, wait_s=wait_s)
            ran_out |= search.budget.ran_out
    return NoPlan(ran_out)


def keep_for(state: ClusterState, workload: Workload) -> Plan | None:
    """The cards that the group will have once some pods have ended. Its `evictions` are those.

    A service's pods never end. Of the others, one that has run long is likely to go on, but
    only mildly so, or the group would give up half-drained nodes too readily.
    """
    first, now_s = workload.requests[0], state.wall_s()
    evictions, group = Evictions(state, first.namespace, leaving(state)), state.groups.of(first.uid)

    def will_end(pod: PodState) -> bool:
        is_own = group is not None and pod.uid in group.members
        return not is_own and not (pod.service and pod.owner_kind in _SERVICES)

    losses: dict[str, Loss] = {}
    for pods in _running_units(state, evictions, will_end):
        loss = pods[0].uid, math.sqrt(pods[0].age_s(now_s) + RESTART_S)
        losses |= dict.fromkeys((pod.uid for pod in pods), loss)
    return _ByLoss(state, workload, evictions, Bound.LIMIT, losses, evicts=False).best(
        workload, None
    )


def _running_units(
    state: ClusterState, evictions: Evictions, accepts: Callable[[PodState], bool]
) -> Iterator[list[PodState]]:
    """Each gang, and each other pod, that holds cards and is accepted whole."""
    pods = (state.pods.get(each.uid) for each in state.ledger.bookings() if each.grants)
    holders = [p.bound for p in pods if p and p.bound and p.uid not in evictions.gone]
    for unit in units(state, holders):
        whole = [state.pods[each.uid] for each in evictions.whole(unit)]
        if all(is_evictable(p) and not belongs_to_node(p) and accepts(p) for p in whole):
            yield whole


class _ByLoss(Clearing):
    def __init__(
        self,
        state: ClusterState,
        workload: Workload,
        evictions: Evictions,
        bound: Bound,
        losses: Losses,
        *,
        evicts: bool,
    ) -> None:
        budget = WorkBudget(_STEPS + _STEPS_PER_MEMBER * workload.least)
        super().__init__(state, evictions, bound, budget)
        self._losses, self._evicts = losses, evicts
        held = filter(None, map(state.ledger.booking, (*losses, *evictions.gone)))
        self._nodes = Counter(booking.node for booking in held)

    def best(self, workload: Workload, nodes: Candidates | None) -> Plan | None:
        def harm(victims: Collection[Booking]) -> tuple[float, ...]:
            return (total(tuple(victims), self._losses),)

        return self.run(workload, nodes, harm) if self._nodes else None

    def for_one(self, request: Request, nodes: Sequence[str] | None) -> Preemption | None:
        state = self.state
        ruled = state.rules.signature(request.uid) is not None
        return lightest(
            state.ledger,
            request,
            state.policies.for_request(request),
            self._nodes if nodes is None else filter(self._nodes.__contains__, nodes),
            self._losses,
            permitted=self._permitted,
            leaving=self.evictions.gone,
            excluded=(lambda: state.rules.judge(request.uid).excluded) if ruled else None,
            budget=self.budget,
        )

    def _permitted(self, victims: Victims) -> bool:
        if not self._evicts:
            return True
        pods = self.evictions.whole((*self.evicted, *victims))
        return self.evictions.spare_guarantees(pods) and self.evictions.within_budgets(pods)
