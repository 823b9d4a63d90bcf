"""Lending cards that are kept for a waiting workload, and taking them back when it can start.

They go to guests, and to pods whose deadline ends before the workload can be expected to start. A
guest on such cards is a *lodger*. Its Binding says so, for a successor and for a dump.
"""

import math
from collections.abc import Iterable

import numpy as np

from gpuctl.core.allocator.least_loss import GONE, STAYS
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.scheduling.actions.claim import Claim, hurried
from gpuctl.scheduling.decisions import Cause, Settle
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import latest_end_s
from gpuctl.scheduling.reservations import Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import Figures
from gpuctl.scheduling.victims import Clearing
from gpuctl.scheduling.workloads import Workload

GUEST_GRACE_S = 120
"""The longest that a guest takes to leave kept cards."""


def expected_start_s(state: ClusterState, awaited: Iterable[str]) -> float:
    """When these pods will all have gone at the latest. Infinite unless each has a deadline."""
    pods = (pod for uid in awaited if (pod := state.pods.get(uid)) and pod.held)
    return max((pod.gone_by_s for pod in pods), default=math.inf)


def backfilled(state: ClusterState, kept: Reservation) -> list[str]:
    """The UIDs of the pods on its nodes that will not delay the workload."""
    nodes = dict.fromkeys(each.node for each in kept.bookings.values())
    return [
        pod.uid
        for node in nodes
        for pod in state.on(node)
        if pod.is_lodger or (pod.booking and pod.gone_by_s <= kept.expected_s < math.inf)
    ]


def bring_forward(state: ClusterState, kept: Reservation) -> None:
    """Pods have ended early. Else others would be let in until those pods' deadlines, in turn."""
    pods = filter(None, map(state.pods.get, (*kept.waits_for, *backfilled(state, kept))))
    ends_s = (
        pod.gone_by_s if pod.started else latest_end_s(state, pod)
        for pod in pods
        if pod.booking and not pod.is_lodger and pod.reservation is not kept
    )
    kept.expected_s = min(kept.expected_s, max(ends_s, default=math.inf))


def settle_lodgers(state: ClusterState) -> Settle | None:
    """Those that were not in the way run on like other pods, or the next keeper would oust them."""
    lodgers = (pod for pod in map(state.pods.__getitem__, sorted(state.guests)) if pod.is_lodger)
    nodes = {booking.node for each in state.reservations for booking in each.bookings.values()}
    settled = [pod for pod in lodgers if pod.runs and pod.held and pod.held.node not in nodes]
    for pod in settled:
        pod.is_lodger = False
        state.tenants.touch(pod.uid)
    return Settle(tuple(pod.uid for pod in settled)) if settled else None


def send_guests_away(
    state: ClusterState, workload: Workload, nodes: Candidates | None
) -> Claim | None:
    """The evictions of lodgers after which a workload that keeps cards fits."""
    if not state.guests or not (plan := _Lodgers(state, workload, Bound.LIMIT).run(nodes)):
        return None
    victims = [hurried(state, each, GUEST_GRACE_S) for each in plan.evictions]
    return Claim(plan, Cause.GUEST, tuple(victims)) if victims else None


class _Lodgers(Clearing):
    def is_gone(self, pod: PodState) -> bool:
        return pod.leaves_soon

    def tiers(self, figures: Figures) -> Floats:
        may_go = figures.lodger * figures.runs > 0
        return np.where(figures.leaves_soon, GONE, np.where(may_go, figures.tier, STAYS))

    def permits(self, sets: list[list[Booking]]) -> bool:
        pods = (self.state.pods[each.uid] for unit in sets for each in unit)
        return all(pod.guest and not self.state.disruptions.is_spared(pod) for pod in pods)
