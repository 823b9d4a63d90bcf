"""Holding a pod's cards until its Binding is written."""

from gpuctl.core.ledger.arrays import free_on_host
from gpuctl.core.ledger.overbooking import is_overbooked
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.actions.fit import fit_at
from gpuctl.scheduling.decisions import Start
from gpuctl.scheduling.heirs import rank_of_place
from gpuctl.scheduling.pods import NEVER_FAILED, Offered, PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.reservations import Level, Rank, Reason, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload
from gpuctl.server.extender.requeue import ITSELF_S, Requeue

NOMINATION_S = 30.0  # kube-scheduler backs off for 10 s at most
FAILING_S = 60.0
"""For so long a pod's Bindings may fail before others get its room."""
_LAG_S = 1.0  # by so much kube-scheduler's cache may be behind ours
# Between filter and bind, kube-scheduler waits this long for a pod's volumes to be made:
# https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/apis/config/v1/defaults.go
VOLUME_BINDING_S = 600.0


def claim_names(pod: Pod) -> list[str]:
    """The PersistentVolumeClaims that the pod mounts, those of ephemeral volumes included."""
    return [
        claim.claim_name if claim else f"{pod.metadata.name}-{volume.name}"
        for volume in pod.spec.volumes
        if (claim := volume.persistent_volume_claim) or volume.ephemeral
    ]


def held_rank(rank: Rank) -> Rank:
    """Once kube-scheduler has passed a pod, only a guarantee may take its room."""
    return Rank(min(rank.level, Level.HELD))


class Holds:
    """Makes the reservations of single pods, and says whether one can still be trusted."""

    def __init__(self, state: ClusterState, requeue: Requeue, hold_s: float) -> None:
        self._state, self._requeue, self._hold_s = state, requeue, hold_s

    def nominate(self, start: Start) -> None:
        """Keep the room that the cycle has found, and have kube-scheduler come for it."""
        now_s = self._state.wall_s()
        reservation = Reservation(Reason.NOMINATED, start.rank, now_s + NOMINATION_S)
        reservation.planned_s, reservation.evicted_at = now_s, start.evicted_at
        self._state.reserve(reservation, start.plan.bookings)
        for booking in start.plan.bookings:
            if self._state.pods[booking.uid].tried:
                self._requeue.wake(booking.uid, ITSELF_S)

    def hold(self, manifest: Pod, booking: Booking, rank: Rank, for_s: float | None = None) -> None:
        """Filter has answered with its node."""
        if for_s is None:
            for_s = self._hold_s + (VOLUME_BINDING_S if any(claim_names(manifest)) else 0)
        deadline_s = self._state.wall_s() + for_s
        self._state.reserve(Reservation(Reason.HELD, held_rank(rank), deadline_s), [booking])

    def binding_failed(self, pod: PodState) -> None:
        """Room that was made for it stays its own. If that goes on, it has missed its room."""
        state, booking, now_s = self._state, pod.booking, self._state.wall_s()
        first_s, last_s = pod.failing_s
        pod.failing_s = first_s if now_s < last_s + FAILING_S else now_s, now_s
        is_hopeless = now_s >= pod.failing_s[0] + FAILING_S
        if booking is None or pod.bound or pod.terminating or not (pod.has_earned or is_hopeless):
            state.forget(pod.uid)
            return
        again = Reservation(Reason.NOMINATED, rank_of_place(state, booking, Level.HELD), now_s)
        again.planned_s, again.expected_s, again.evicted_at = now_s, now_s, pod.evicted_at
        if is_hopeless:  # it expires at once
            pod.has_earned, pod.failing_s = False, NEVER_FAILED
        else:
            again.needs_turn, again.deadline_s = True, now_s + NOMINATION_S
        state.reserve(again, [booking])

    def not_passed(self, pod: PodState, nodes: tuple[str, ...]) -> None:
        """kube-scheduler has refused the node that is reserved for it, and passed only these."""
        state, reservation = self._state, pod.reservation
        assert reservation is not None
        if state.wall_s() < reservation.planned_s + _LAG_S:
            self._requeue.wake(pod.uid, _LAG_S)
            return
        if reservation.evicted_at is not None:
            pod.wasted += 1
        pod.passed = Offered(state.wall_s(), nodes)
        state.forget(pod.uid)

    def valid(self, pod: PodState) -> Booking | None:
        """The free cards that are reserved for it, unless the pod or the node has changed."""
        state, reservation, booking = self._state, pod.reservation, pod.booking
        if (
            reservation is None
            or booking is None
            or pod.request is None
            or not reservation.is_ready
        ):
            return None
        books = state.ledger.books(booking.node)
        if reservation.bases[pod.uid] != (books.node, pod.request.shape) or books.unsettled:
            return None
        if pod.direct and not self._keeps_rules(pod.request, booking, reservation):
            return None
        if is_overbooked(books, booking) and not self._is_first(pod):
            return None
        return None if state.queues.passed(booking, Bound.LIMIT) else booking

    def _keeps_rules(self, request: Request, booking: Booking, own: Reservation) -> bool:
        """Nobody else checks a direct pod, and another scheduler may have bound pods meanwhile."""
        state = self._state
        books = state.ledger.books(booking.node)
        is_plain = state.rules.signature(request.uid) is None and not booking.host.other
        if is_plain and books.node is not None and all(free_on_host(books.node, books)):
            return True
        later = (each for each in state.reservations if not each.is_ready or each.rank > own.rank)
        gone = [uid for each in later for uid in each.bookings]
        plan = fit_at(state, Workload((request,)), [booking], Bound.NONE, gone)
        return plan is not None and not any(
            each.command for each in plan.unknown.get(request.uid, ())
        )

    def _is_first(self, pod: PodState) -> bool:
        """Whether its cards are overbooked only by others that wait for pods to leave them."""
        assert pod.booking is not None
        books = self._state.ledger.books(pod.booking.node).copy()
        for other in self._state.on(pod.booking.node):
            if other.booking and other.reservation and not other.reservation.is_ready:
                books.remove(other.booking)
        return not is_overbooked(books, pod.booking)
