"""Under `reclaim: FairShare`, taking back what other queues borrow beyond their fair share.

Two queues are compared at the children of their common ancestor. The claimant must end up with no
more borrowed cards for its weight than its victim, so no eviction can ever be reversed. It must
also be ahead in the fair order. Past use alone evicts nobody.
"""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from gpuctl.core.allocator.least_loss import GONE, STAYS
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.objects.gpuqueues import GpuQueue
from gpuctl.scheduling.actions.claim import Claim
from gpuctl.scheduling.decisions import Cause, Victim
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.shares import Account
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import Figures
from gpuctl.scheduling.victims import Clearing, spares_guarantees, units, within_budgets
from gpuctl.scheduling.workloads import Workload

_FADING_S = 300.0  # how often one that only the past holds back looks again


def claim_share(
    state: ClusterState, workload: Workload, nodes: Candidates | None
) -> tuple[Claim | None, float]:
    """The least harmful such evictions; or else, when time alone may have made some possible."""
    search = _BeyondShare(state, workload)
    if not any(search.lends.values()):
        return None, search.retry_s
    plan = search.run(nodes)
    if plan is None or not plan.evictions:
        return None, search.retry_s
    # The final victims are checked, with what the workload turns out to cost.
    search.cost = sum(map(state.queues.cost, plan.bookings))
    if not search.permits(units(state, plan.evictions)):
        return None, search.retry_s
    return Claim(plan, Cause.FAIR_SHARE, tuple(map(Victim, plan.evictions))), math.inf


class _BeyondShare(Clearing):
    def __init__(self, state: ClusterState, workload: Workload) -> None:
        super().__init__(state, workload, Bound.LIMIT)
        queues, self._namespace = state.queues, workload.requests[0].namespace
        own = queues.of(self._namespace)
        assert own is not None
        self._account, self.retry_s = state.shares.account_of(own), math.inf
        self.cost = queues.least_cost(workload.core.requests, workload.core.least)
        others = (each for each in queues.by_name.values() if each.namespaces and each is not own)
        self.lends = {each.name: self._is_fair(self._lost([(each, 1)])) for each in others}

    def tiers(self, figures: Figures) -> Floats:
        tenants, by_name = self.state.tenants, self.state.queues.by_name
        lines = [line for line in tenants.lines.values if self.lends.get(line[0])]
        over = {n: self.running[n] > self.state.queues.quota(n).guaranteed for n in lines}
        is_lent = np.where(figures.guest, tenants.by_line(figures, dict.fromkeys(lines, 1)), 0) > 0
        is_lent |= tenants.by_line(figures, over) > 0
        may_go = is_lent & (figures.runs > 0) & (figures.priority <= self.workload.priority)
        runtimes_s = tenants.by_line(figures, {n: by_name[n[0]].min_runtime_s for n in lines})
        ripe_s = np.where(figures.guest, 0, figures.began_s + runtimes_s)
        is_young = (ripe_s > self.now_s) & (runtimes_s > 0)
        self.retry_s = min(self.retry_s, ripe_s[may_go & is_young].min(initial=math.inf))
        return np.where(
            figures.leaves_soon, GONE, np.where(may_go & ~is_young, figures.tier, STAYS)
        )

    def is_gone(self, pod: PodState) -> bool:
        return pod.leaves_soon

    def permits(self, sets: list[list[Booking]]) -> bool:
        state, victims = self.state, [each for unit in sets for each in unit]
        losses = []
        for each in victims:
            pod, queue = state.pods[each.uid], state.queues.of(each.namespace)
            if queue is None or each.priority > self.workload.priority:
                return False
            if queue.min_runtime_s and not pod.guest:
                ripe_s = pod.began_s + queue.min_runtime_s
                if ripe_s > self.now_s:
                    self.retry_s = min(self.retry_s, ripe_s)
                    return False
            losses.append((queue, state.queues.cost(each)))
        return (
            self._is_fair(self._lost(losses))
            and spares_guarantees(state, sets, self.running, self._namespace, straddles=False)
            and within_budgets(state, victims)
        )

    def _lost(self, losses: Iterable[tuple[GpuQueue, int]]) -> Counter[Account]:
        """By the ancestor of each queue that is a sibling of one of the claimant's."""
        lost = Counter[Account]()
        for queue, cost in losses:
            account = self.state.shares.account_of(queue)
            common = sum(a == b for a, b in zip(account, self._account, strict=False))
            lost[account[: common + 1]] += cost
        return lost

    def _is_fair(self, lost: Counter[Account]) -> bool:
        shares = self.state.shares
        for rival, cost in lost.items():
            own = self._account[: len(rival)]
            own_after, rival_after = shares.amount(own) + self.cost, shares.amount(rival) - cost
            if own_after * shares.weight(rival) > rival_after * shares.weight(own):
                return False
            if shares.figure(own, self.cost) > shares.figure(rival, 0):
                self.retry_s = min(self.retry_s, self.now_s + _FADING_S)
                return False
        return True
