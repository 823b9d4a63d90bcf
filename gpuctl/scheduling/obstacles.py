"""Naming what keeps a workload from room that it would otherwise have, such as its guarantee."""

from collections.abc import Iterator

import numpy as np

from gpuctl.core.allocator.least_loss import GONE, STAYS
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.objects import names
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import as_seen_by
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import Figures
from gpuctl.scheduling.victims import Clearing, spares_guarantees
from gpuctl.scheduling.workloads import Workload
from gpuctl.text import listed

STALLED_ROLLOUT = (
    "its rollout waits for cards that its own old replicas hold; set the Deployment's "
    "strategy.rollingUpdate to maxSurge: 0 and maxUnavailable: 1"
)
_SCATTERED = "no cards that are free or borrowed would hold it"


def waits_for_own_replicas(
    state: ClusterState, workload: Workload, nodes: Candidates | None = None
) -> bool:
    """Whether it is a rollout's new pod, and would fit if the old ones, which stay, were gone."""
    old = state.replicas.outgoing(workload.requests[0].uid)
    if not old or not all(state.pods[uid].runs for uid in old):
        return False
    with as_seen_by(state, workload), state.ledger.trial():
        for uid in old:
            state.ledger.release(uid)
        return admit(state, workload, nodes) is not None


def why_unmet(state: ClusterState, workload: Workload, nodes: Candidates | None = None) -> str:
    """For a workload within its guarantee, for which nothing can be reclaimed."""
    plan = _AnyBorrower(state, workload, Bound.CLAIM).run(nodes)
    pods = [state.pods[each.uid] for each in plan.evictions] if plan else []
    reasons = dict.fromkeys(why for pod in pods for why in _why_it_stays(state, pod, workload))
    return listed(list(reasons), 3) if reasons else _SCATTERED


def stuck_in_the_way(state: ClusterState, workload: Workload, nodes: Candidates | None) -> str:
    """The pods that should have gone long ago, and without which it would fit. Blank if none."""
    plan = _Stuck(state, workload, Bound.LIMIT).run(nodes)
    pods = [state.pods[each.uid] for each in plan.evictions] if plan else []
    return listed([why for pod in pods for why in _why_it_stays(state, pod, workload)], 3)


def _why_it_stays(state: ClusterState, pod: PodState, workload: Workload) -> Iterator[str]:
    assert pod.held is not None
    budgets = state.disruptions.budgets.covering(pod.namespace, pod.labels)
    if pod.stop is Stop.STUCK:
        yield f"{pod.key} has not stopped, and keeps its cards until it is gone"
    elif state.queues.of(pod.namespace) is not None:
        return
    elif state.rules.namespace_label(pod.namespace, names.RECLAIM_EXEMPT) == "true":
        yield f"the namespace {pod.namespace} has the label {names.RECLAIM_EXEMPT}"
    elif pod.held.priority > workload.priority:
        yield f"{pod.key} is in no queue, and has a higher priority"
    elif budgets:
        keys = listed([each.key for each in budgets], 2)
        yield f"{pod.key} is in no queue, so its disruption budget {keys} holds"


class _Stuck(Clearing):
    def tiers(self, figures: Figures) -> Floats:
        is_leaving = (figures.stop > Stop.NO) & (figures.stop < Stop.STUCK)
        return np.where(is_leaving, GONE, np.where(figures.stop == Stop.STUCK, figures.tier, STAYS))

    def permits(self, sets: list[list[Booking]]) -> bool:
        return True


class _AnyBorrower(_Stuck):
    """As if no borrower were exempt, and every pod stopped when told to."""

    def tiers(self, figures: Figures) -> Floats:
        queues, namespace = self.state.queues, self.workload.requests[0].namespace
        own = queue.name if (queue := queues.of(namespace)) else None
        lends = {
            n: n[0] != own and used > queues.quota(n).guaranteed for n, used in self.running.items()
        }
        is_lent = (figures.line == 0) | (self.state.tenants.by_line(figures, lends) > 0)
        may_go = is_lent & (figures.runs > 0) & (figures.cards > 0)
        return np.where(may_go, figures.tier, super().tiers(figures))

    def permits(self, sets: list[list[Booking]]) -> bool:
        state, namespace = self.state, self.workload.requests[0].namespace
        running = [unit for unit in sets if state.pods[unit[0].uid].runs]
        return spares_guarantees(state, running, self.running, namespace, straddles=True)
