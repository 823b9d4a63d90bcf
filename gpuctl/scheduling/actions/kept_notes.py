"""Which kept cards are worth a write, so that a successor or a dump's reader knows of them."""

from collections.abc import Hashable

from gpuctl.objects.rooms import Room
from gpuctl.scheduling.decisions import Note
from gpuctl.scheduling.reservations import Reservation
from gpuctl.scheduling.state import ClusterState

_RENEW_S = 3600.0


class KeptNotes:
    """A slot is whatever one workload at a time may keep."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._noted: dict[Hashable, Room] = {}
        self._unwritten: dict[Hashable, Room] = {}

    def review(self, slot: Hashable, kept: Reservation) -> None:
        """It is new, or a pod that it waited for has ended."""
        now_s, noted = int(self._state.wall_s()), self._noted.get(slot)
        is_known = noted and noted.uid in kept.bookings and now_s < noted.at_s + _RENEW_S
        if not is_known and self._is_contested(kept):
            room = Room(next(iter(kept.bookings)), now_s, int(kept.deadline_s), is_kept=True)
            self._noted[slot] = self._unwritten[slot] = room

    def forget(self, slot: Hashable) -> None:
        self._noted.pop(slot, None)
        self._unwritten.pop(slot, None)

    def take(self) -> list[Note]:
        rooms, self._unwritten = self._unwritten, {}
        return [Note(room) for room in rooms.values()]

    def _is_contested(self, kept: Reservation) -> bool:
        """Whether the fair order could give another what it holds: free cards, or headroom."""
        state, queues = self._state, self._state.queues
        if not queues:
            return False
        if queues.limits(next(iter(kept.bookings.values())).namespace):
            return True
        awaited = (pod.held for uid in kept.waits_for if (pod := state.pods.get(uid)) and pod.held)
        return sum(map(queues.cost, awaited)) < sum(map(queues.cost, kept.bookings.values()))
