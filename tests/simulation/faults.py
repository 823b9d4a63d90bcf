"""Faults to put back into gpuctl on purpose, to see that the oracle notices each."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpuctl.kube.eviction import evict
from gpuctl.scheduling import pods, quotas, state, victims
from gpuctl.scheduling.actions import evict as evicting
from gpuctl.scheduling.actions import preempt, reclaim
from gpuctl.scheduling.cycle import Cycle
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.quotas import Bound, Queues
from gpuctl.scheduling.sleepers import Sleepers
from gpuctl.server import evictions


class Fault(NamedTuple):
    put_back: Callable
    promise: int
    seed: int
    """One that shows it."""


def limits_are_ignored(patch):
    headroom = Queues.headroom

    def unlimited(self, line, bound, without=()):
        return math.inf if bound is Bound.LIMIT else headroom(self, line, bound, without)

    patch.setattr(Queues, "headroom", unlimited)


def held_cards_are_not_booked(patch):
    transition = state.ClusterState._transition

    def forgetful(self, pod, *arguments):
        transition(self, pod, *arguments)
        if pod.assumed:
            self.ledger.release(pod.uid)

    patch.setattr(state.ClusterState, "_transition", forgetful)


def nothing_is_reclaimed(patch):
    patch.setattr(evicting.Evictor, "_reclaim", lambda *_: None)


def preemption_cuts_into_guarantees(patch):
    for module in (preempt, evictions):
        patch.setattr(module, "spares_guarantees", lambda *_, **__: True)


def a_borrowers_budget_holds_for_ever(patch):
    permits = reclaim._Borrowers.permits

    def obedient(self, sets):
        chosen = [each for unit in sets for each in unit]
        return permits(self, sets) and victims.within_budgets(self.state, chosen)

    patch.setattr(reclaim._Borrowers, "permits", obedient)


def a_minimum_run_time_is_ignored(patch):
    terms = reclaim._terms
    patch.setattr(reclaim, "_terms", lambda *each: reclaim.replace(terms(*each), due_s=None))


def a_lost_node_keeps_its_queues_quota(patch):
    patch.setattr(state, "is_lost", lambda _: False)
    patch.setitem(quotas._BY_STOP, pods.Stop.OVERDUE, quotas.Standing.PROMISED)
    patch.setitem(quotas._BY_STOP, pods.Stop.STUCK, quotas.Standing.PROMISED)


def a_hung_pod_is_awaited_for_ever(patch):
    patch.setattr(pods, "STUCK_S", 10.0**7)
    patch.setattr(evicting, "STUCK_S", 10.0**7)


def an_eviction_uses_up_a_jobs_retries(patch):
    async def plainly(client, *, grace_s, force, **pod):
        return await evict(client, **pod)

    patch.setattr(evictions, "disrupt", plainly)


def freed_room_wakes_nobody(patch):
    patch.setattr(Sleepers, "due", lambda *_: [])
    patch.setattr(Cycle, "_gain", lambda *_: None)


def a_group_starts_below_its_minimum(patch):
    patch.setattr(Group, "gathers", property(lambda _: False))


FAULTS = [
    Fault(limits_are_ignored, 3, 0),
    Fault(held_cards_are_not_booked, 1, 2),
    Fault(nothing_is_reclaimed, 2, 5),
    Fault(preemption_cuts_into_guarantees, 3, 6),
    Fault(a_borrowers_budget_holds_for_ever, 2, 52),
    Fault(a_minimum_run_time_is_ignored, 2, 38),
    Fault(a_lost_node_keeps_its_queues_quota, 3, 60),
    Fault(a_hung_pod_is_awaited_for_ever, 2, 5),
    Fault(an_eviction_uses_up_a_jobs_retries, 4, 6),
    Fault(freed_room_wakes_nobody, 6, 2),
    Fault(a_group_starts_below_its_minimum, 4, 5),
]
