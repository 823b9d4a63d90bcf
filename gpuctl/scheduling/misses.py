"""Remembering the workloads that were given room, and for which no Binding came.

kube-scheduler may refuse a pod for a reason that the state cannot see. Such a pod must neither sit
on free cards nor go on evicting.
"""

from collections.abc import Hashable
from functools import partial

from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import Reservation
from gpuctl.scheduling.state import ClusterState

MOST_WASTED = 2
"""After so many evictions that it made no use of, a pod evicts no more."""
_FIRST_REST_S, _LAST_REST_S, _REMEMBERED_S = 10.0, 300.0, 3600.0
_TURN_S = 0.1


class Misses:
    """The pods of one group or owner rest together, as the cause is probably their template."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._rests: dict[Hashable, tuple[float, float]] = {}  # until when, and for how long

    def __contains__(self, pod: PodState) -> bool:
        return bool(self._rests) and _key(pod) in self._rests

    def rests_until_s(self, pod: PodState) -> float:
        """Of those that rest together, the one that has missed least is the first to wake."""
        return self._rests[_key(pod)][0] + pod.missed * _TURN_S if pod in self else 0.0

    def missed(self, reservation: Reservation) -> None:
        state, pods = self._state, [self._state.pods[uid] for uid in reservation.bookings]
        for pod in pods:
            pod.missed += 1
            if reservation.evicted_at is not None:
                pod.evicted_at, pod.wasted = None, pod.wasted + 1
        until_s, length_s = self._rests.get(key := _key(pods[0]), (0.0, 0.0))
        if state.wall_s() >= until_s:
            length_s = min(max(2 * length_s, _FIRST_REST_S), _LAST_REST_S)
            rest = self._rests[key] = state.wall_s() + length_s, length_s
            state.timers.at(rest[0] + _REMEMBERED_S, partial(self._forget, key, rest))

    def started(self, pod: PodState) -> None:
        if self._rests:
            self._rests.pop(_key(pod), None)

    def _forget(self, key: Hashable, rest: tuple[float, float]) -> None:
        if self._rests.get(key) == rest:
            del self._rests[key]


def _key(pod: PodState) -> Hashable:
    shape = pod.request.shape if pod.request else None
    return pod.namespace, pod.group.name if pod.group else pod.owner_name or shape
