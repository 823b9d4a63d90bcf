"""What an eviction entails: a gang goes whole, and no queue loses what it is guaranteed."""

from collections import Counter
from collections.abc import Collection, Iterable

from gpuctl.core.model.booking import Booking
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.queues import Line
from gpuctl.scheduling.state import ClusterState


def leaving(state: ClusterState) -> set[str]:
    """The UIDs of the pods that are terminating, or that a nomination is about to evict."""
    return state.terminating.union(*(each.victims for each in state.nominations.values()))


def leaving_from(state: ClusterState, node: str) -> set[str]:
    return leaving(state).intersection(state.ledger.books(node).bookings)


def is_evictable(pod: PodState | None) -> bool:
    # A static pod's mirror can be deleted, but the pod itself stays.
    return pod is not None and pod.bound is not None and pod.owner_kind != "Node"


def units(state: ClusterState, victims: Iterable[Booking]) -> list[list[Booking]]:
    """The victims, with those of one gang together."""
    found: dict[object, list[Booking]] = {}
    for victim in victims:
        group = state.groups.of(victim.uid)
        found.setdefault(group if group and group.is_gang else victim.uid, []).append(victim)
    return list(found.values())


class Evictions:
    """Judges sets of victims for one namespace's pods. Make it before a trial changes the ledger.

    The pods in `gone` are leaving anyway. With `strict`, a queue keeps all of its guarantee.
    Without, the last pod that it loses may straddle it, so that one large job cannot squat.
    """

    def __init__(
        self, state: ClusterState, namespace: str, gone: Collection[str], *, strict: bool = True
    ) -> None:
        self._state, self.gone, self._strict = state, gone, strict
        queues = state.queues
        self._own = queue.name if (queue := queues.of(namespace)) else None
        self._running = queues.used.copy()
        unsure = (uid for uid, each in state.assumed.items() if each.stage is not Stage.RESERVED)
        for uid in {*gone, *unsure} if queues else ():
            if booking := state.ledger.booking(uid):
                self._running.subtract(queues.costs(booking))

    def whole(self, victims: Iterable[Booking]) -> list[Booking]:
        """These pods, and the other running members of their gangs."""
        found, groups = {each.uid: each for each in victims}, self._state.groups
        for group in dict.fromkeys(map(groups.of, found)) if groups else ():
            for uid, pod in group.members.items() if group and group.is_gang else ():
                if pod.bound is not None and uid not in self.gone:
                    found[uid] = pod.bound
        return list(found.values())

    def within_budgets(self, victims: Iterable[Booking]) -> bool:
        return self._state.disruptions.allow([self._state.pods[each.uid] for each in victims])

    def spare_guarantees(self, victims: Collection[Booking]) -> bool:
        """Whether every other queue has borrowed all that it would lose."""
        queues = self._state.queues
        lost, largest = Counter[Line](), Counter[Line]()
        for unit in units(self._state, victims) if queues else ():
            costs = Counter[Line]()
            for victim in unit:
                costs.update(queues.costs(victim))
            lost += costs
            largest |= costs
        for line, amount in lost.items():
            left, guaranteed = self._running[line] - amount, queues.quota(line).guaranteed
            enough = left >= guaranteed or (not self._strict and left + largest[line] > guaranteed)
            if line[0] != self._own and not enough:
                return False
        return True
