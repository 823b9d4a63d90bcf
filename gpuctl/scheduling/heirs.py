"""Holding room for a pod that does not exist yet: the next one of an owner.

A stand-in takes its place in the state, so that every search sees the room as taken.
"""

from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.reservations import Level, Rank, Reason, Reservation
from gpuctl.scheduling.state import ClusterState

HEIR_S = 3.0
"""A StatefulSet makes a pod again only once it has gone, and takes a moment to."""


def reserve_for_heir(
    state: ClusterState, pod: PodState, place: Booking, level: Level, for_s: float
) -> Reservation:
    """Hold a place for the pod's replacement, at this level or else as a guarantee."""
    booking = replace(place, uid=_stand_in(pod))
    state.discard(booking.uid)
    rank = rank_of_place(state, replace(booking, uid=pod.uid), level)
    reservation = Reservation(Reason.NOMINATED, rank, state.wall_s() + for_s, heir=pod.owner)
    state.add(PodState(booking.uid, pod.namespace, pod.name))
    state.reserve(reservation, [booking])
    return reservation


def rank_of_place(state: ClusterState, place: Booking, level: Level) -> Rank:
    """That of a guarantee if its queue's covers it, and else of this level."""
    if state.queues.of(place.namespace) and not state.queues.passed(place, Bound.CLAIM):
        return Rank(Level.GUARANTEE)
    return Rank(level, -place.priority if level is Level.ORDINARY else 0)


def bequeath(state: ClusterState, pod: PodState) -> None:
    """Hold a deleted pod's room for its successor, unless it was evicted for another pod."""
    place = pod.last_held
    if place is None or not place.grants or pod.owner is None or not pod.terminating:
        return
    reservations = (other.reservation for other in state.on(place.node))
    is_awaited = any(each and pod.uid in each.waits_for for each in reservations)
    is_moved = _stand_in(pod) in state.pods
    if not (is_awaited or is_moved or pod.condemned_until_s):
        reserve_for_heir(state, pod, place, Level.REPAIR if pod.group else Level.ORDINARY, HEIR_S)


def _stand_in(pod: PodState) -> str:
    return f"after {pod.uid}"
