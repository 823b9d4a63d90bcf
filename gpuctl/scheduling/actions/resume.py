"""Reserving again the room that was made or kept for a workload, after a failover or in a dump.

Reservations are in memory. Without this, the victims' replacements could get their room back first,
and small pods could fill a node that has taken a day to drain.
"""

from gpuctl.core.allocator.placement import Candidates
from gpuctl.objects.rooms import Room
from gpuctl.scheduling.actions.awaited import awaited_by
from gpuctl.scheduling.actions.claim import Claim
from gpuctl.scheduling.actions.evict import rank_of_claim
from gpuctl.scheduling.actions.idle import IdlePods
from gpuctl.scheduling.actions.keep import Keeper
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.decisions import Cause
from gpuctl.scheduling.ranks import Unit, pods_of, unit_of, workload_of
from gpuctl.scheduling.reservations import Reason, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload


def resume(state: ClusterState, idle: IdlePods, keeper: Keeper | None) -> None:
    """Call it before any workload has its turn."""
    now_s = state.wall_s()
    rooms = sorted((pod.room for pod in state.pods.values() if pod.room), key=lambda r: r.at_s)
    for room in rooms:
        if room.gave_way:
            idle.resume(room)
    made = [each for each in rooms if not each.is_kept]
    # A later keeper has taken the place of an earlier one.
    for room in made + [each for each in reversed(rooms) if each.is_kept]:
        unit = unit_of(state, pod := state.pods[room.uid])
        is_due = now_s < room.until_s and pod.waiting
        if not is_due or any(each.reservation or each.obstacle for each in pods_of(unit)):
            continue
        if (workload := workload_of(state, unit)) and not room.is_kept:
            _reserve(state, unit, workload, room)
        elif workload and keeper:
            keeper.resume(unit, workload)


def _reserve(state: ClusterState, unit: Unit, workload: Workload, room: Room) -> None:
    now_s = state.wall_s()
    nodes, awaited, free_s = Candidates(room.nodes), frozenset[str](), now_s
    if (plan := admit(state, workload, nodes)) is None:
        with state.without_leaving():
            plan = admit(state, workload, nodes)
        if plan is None:
            return
        awaited, free_s = awaited_by(state, workload, Claim(plan, Cause.PREEMPTED, ()))
    reservation = Reservation(
        Reason.NOMINATED,
        rank_of_claim(workload, free_s - now_s, is_firm=room.is_firm),
        room.until_s,
        waits_for=awaited,
        needs_turn=True,
        planned_s=now_s,
        expected_s=max(free_s, now_s),
        evicted_at=state.seen,
    )
    for pod in pods_of(unit):
        pod.evicted_at, pod.has_earned = state.seen, True
    state.reserve(reservation, plan.bookings)
    # It keeps its room only from those that were waiting when the victims were chosen.
    for pod in [pod for pod in state.unrecorded.values() if pod.created_s > room.at_s]:
        state.seen += 1
        pod.seen = state.seen
        state.refresh(pod)
