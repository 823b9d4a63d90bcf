"""Taking the cards of a group that has been below its minimum for too long."""

from functools import partial

import numpy as np

from gpuctl.core.allocator.least_loss import GONE, STAYS
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.scheduling.actions.claim import Claim, hurried
from gpuctl.scheduling.decisions import Cause, Victim
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import BROKEN_S, is_under_repair
from gpuctl.scheduling.reservations import SOON_S, Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import Figures
from gpuctl.scheduling.victims import Clearing, within_budgets
from gpuctl.scheduling.workloads import Workload


class BrokenGroups:
    """Knows which have run out of time, and wakes the workloads that could use their cards."""

    def __init__(self, state: ClusterState, pending: Pending) -> None:
        self._state, self._pending = state, pending
        self._broken: dict[Group, float] = {}  # since when
        for group in state.groups:
            self._follow(group)

    def follow(self, pod: PodState) -> None:
        if group := self._state.groups.of(pod.uid):
            self._follow(group)

    def abandoned(self) -> list[Group]:
        if not self._broken:
            return []
        self._broken = {g: at_s for g, at_s in self._broken.items() if g.short_since_s == at_s}
        groups = (each for each in self._broken if not is_under_repair(self._state, each))
        return [group for group in groups if not _is_being_mended(group)]

    def claim(self, workload: Workload, nodes: Candidates | None) -> Claim | None:
        """The evictions of whole broken groups after which the workload fits."""
        state = self._state
        own = state.groups.of(workload.requests[0].uid)
        groups = [each for each in self.abandoned() if each is not own]
        if not groups or not (plan := _Abandoned(state, workload, groups).run(nodes)):
            return None
        victims = [
            hurried(state, each, int(SOON_S)) if state.queues.of(each.namespace) else Victim(each)
            for each in plan.evictions
        ]
        return Claim(plan, Cause.BROKEN, tuple(victims)) if victims else None

    def _follow(self, group: Group) -> None:
        since_s = group.short_since_s
        if since_s is not None and self._broken.get(group) != since_s:
            self._broken[group] = since_s
            self._state.timers.at(since_s + BROKEN_S, partial(self._run_out, group, since_s))

    def _run_out(self, group: Group, since_s: float) -> None:
        if group.short_since_s != since_s:
            self.abandoned()  # which forgets it
            return
        self._pending.wake_all()
        for reservation in {pod.reservation: None for pod in group.waiting.values()}:
            if reservation and reservation.reason is Reason.KEPT:
                self._state.cancel(reservation)


def _is_being_mended(group: Group) -> bool:
    """Whether the room that it lacks is free, or is being vacated for it."""
    reserved = ((uid, pod.reservation) for uid, pod in (group.waiting | group.held).items())
    sure = [
        uid
        for uid, r in reserved
        if r and r.reason is not Reason.KEPT and r.due_s is None and not r.is_far_off
    ]
    if roster := group.roster:
        return roster.tally_with(sure).is_met
    return len(sure) >= group.lacking - group.finished


class _Abandoned(Clearing):
    def __init__(self, state: ClusterState, workload: Workload, groups: list[Group]) -> None:
        super().__init__(state, workload, Bound.LIMIT)
        self._uids = [uid for group in groups for uid in (*group.placed, *group.hosts)]

    def is_gone(self, pod: PodState) -> bool:
        return pod.leaves_soon

    def tiers(self, figures: Figures) -> Floats:
        tiers = np.where(figures.leaves_soon, GONE, STAYS)
        entries = self.state.tenants.holdings.entries(self._uids)
        tiers[entries] = figures.tier[entries]
        return tiers

    def permits(self, sets: list[list[Booking]]) -> bool:
        state, victims = self.state, [each for unit in sets for each in unit]
        if any(state.disruptions.is_spared(state.pods[each.uid]) for each in victims):
            return False
        return within_budgets(state, [v for v in victims if not state.queues.of(v.namespace)])
