"""What a waiting pod is placed with, how it ranks, and which reservations give way to it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates, find
from gpuctl.core.ledger.overbooking import is_overbooked
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Request
from gpuctl.core.policies.binpack import Binpack
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.reservations import (
    PROMPT_S,
    SLOW_CLAIM,
    SOON_S,
    Level,
    Rank,
    Reason,
    Reservation,
    Turn,
)
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import Order, is_ahead
from gpuctl.scheduling.workloads import Workload

Unit = PodState | Group
"""What the scheduler takes in one turn: a pod, or a group whose members start together."""

BROKEN_S = 600.0
"""For so long a broken group's replacements go first. Then it must give its cards up."""
_PASSED_S = 30.0  # for how long kube-scheduler's word on a member's nodes is taken to hold
_START_S = 60.0  # from a decision until the pod runs, and its deadline begins
_BLUR_S = 5.0  # a deletion is stamped in whole seconds, and a moment after its decision
_ANY_PLACE = Binpack()


def unit_of(state: ClusterState, pod: PodState) -> Unit:
    return state.groups.gathering(pod.uid) or pod


def pods_of(unit: Unit) -> Sequence[PodState]:
    """Those that wait."""
    return (unit,) if isinstance(unit, PodState) else list(unit.waiting.values())


def workload_of(state: ClusterState, unit: Unit) -> Workload | None:
    """What it is placed as. None for a group that has too few members."""
    if isinstance(unit, PodState):
        if unit.request is None:
            return None
        requests, turn = (unit.request,), unit.turn or _turn(unit)
        if state.queues.by_name:
            rank = _rank(_level(state, requests, 1), requests, turn)
        else:
            rank = Rank(Level.ORDINARY, -unit.request.priority, turn)
        single = Workload(requests, rank=rank, seen=unit.seen)
        return replace(single, offered=_passed(state, [unit])) if unit.passed else single
    _file_hosts(state, unit)
    if (workload := unit.workload()) is None:
        return None
    pods = pods_of(unit)
    level = _level(state, workload.core.requests, workload.core.least)
    if _goes_first(state, unit):
        level = min(level, Level.REPAIR)
    return replace(
        workload,
        offered=_passed(state, pods),
        rank=_rank(level, workload.requests, min(map(_turn, pods))),
        seen=max(pod.seen for pod in pods),
    )


def order_of(state: ClusterState, unit: Unit, workload: Workload) -> Order:
    is_first = isinstance(unit, Group) and _goes_first(state, unit)
    order = Order(not is_first, workload.rank.level, -workload.priority, workload.rank.turn)
    if is_first or not state.queues:
        return order
    pod = state.pods[workload.requests[0].uid]
    return Order(*order[:4], state.account_of(pod), pod.preempts)


def is_under_repair(state: ClusterState, group: Group) -> bool:
    return group.short_since_s is not None and state.wall_s() < group.short_since_s + BROKEN_S


def _goes_first(state: ClusterState, group: Group) -> bool:
    """A group that has given way for being idle is not to be mended ahead of others."""
    return is_under_repair(state, group) and not any(map(state.is_behind, group.waiting.values()))


def yielding(
    state: ClusterState, workload: Workload, *, borrows: bool = False
) -> list[Reservation]:
    """The reservations of others that keep nothing from it. Those of its own group stand.

    With `borrows`, which is for a start in free room, so are the kept cards that it may be lent.
    """
    if not state.reservations:
        return []
    first, uids = workload.requests[0], {each.uid for each in workload.requests}
    pod, group = state.pods.get(first.uid), state.groups.of(first.uid)
    owner = pod.owner if pod else None
    found = []
    for each in state.reservations:
        if each.rank <= workload.rank and each.reason is not Reason.KEPT and each.heir is None:
            continue  # as are all of a burst's Bindings that are under way
        booking = next(iter(each.bookings.values()))
        if booking.uid in uids or (group is not None and booking.uid in group.members):
            continue
        if (
            _is_outranked(state, each, workload)
            or (each.heir is not None and each.heir == owner)
            or (each.limit is not None and not state.queues.is_under(first, each.limit))
            or (borrows and is_lent(state, each, workload))
        ):
            found.append(each)
    return found


def is_lent(state: ClusterState, kept: Reservation, workload: Workload) -> bool:
    """Whether it may run on these kept cards for now: as a guest, or as it will end in time."""
    if kept.reason is not Reason.KEPT or kept.is_for_limit:
        return False
    if not any(uid in state.pods for uid in kept.waits_for):
        return False  # its own turn is next
    for request in workload.requests:
        if (pod := state.pods.get(request.uid)) is None:
            return False
        if not (pod.guest or latest_end_s(state, pod) <= kept.expected_s < math.inf):
            return False
    return True


def latest_end_s(state: ClusterState, pod: PodState) -> float:
    """When it will have gone at the latest, if it is given room now."""
    return state.wall_s() + _START_S + pod.deadline_s + pod.grace_s


def _is_outranked(state: ClusterState, reservation: Reservation, workload: Workload) -> bool:
    """Between accounts the fair order has decided, and a pod that may preempt overrules it.

    A later turn does so only where that wastes nothing, as no kept card has stood idle.
    """
    rank, other = workload.rank, reservation.rank
    yields = reservation.yields_to(rank, workload.seen)
    # Until its victims are stopping they would be spared, and a claim on their room would lapse.
    for each in reservation.victims if reservation.evicted_at is not None else ():
        if (pod := state.pods.get(each.uid)) and pod.condemned_until_s and not pod.terminating:
            return False
    if rank.level is Level.GUARANTEE and reservation.is_far_off:
        # Its victims' own guarantee opens as they are about to leave, and it would start afresh.
        if rank.place < SLOW_CLAIM and reservation.expected_s > state.wall_s() + SOON_S + _BLUR_S:
            return not _would_evict_at_once(state, reservation, workload)
        yields = yields and not _is_of_own_queue(state, reservation, workload)
    if not (yields or reservation.is_swap):
        return False
    if yields and _has_preempted(state, reservation, workload):
        return False  # it would only be preempted in its turn
    if not state.queues or rank.level != other.level:
        return yields
    if yields and other.level is Level.GUARANTEE and _is_nearly_free(state, reservation):
        return False  # it was slow once, and would now have to wait all over again
    pod, holder = state.pods.get(workload.requests[0].uid), next(iter(reservation.bookings))
    theirs = state.account_of(state.pods[holder])
    if pod is None or (own := state.account_of(pod)) == theirs:
        return yields
    if rank.place < other.place and (pod.preempts or rank.level is Level.GUARANTEE):
        return yields
    if not reservation.is_swap:
        return False
    first = Order(True, rank.level, int(rank.place), rank.turn, own, pod.preempts)
    return is_ahead(
        state.shares, first, Order(True, other.level, int(other.place), other.turn, theirs)
    )


def _is_of_own_queue(state: ClusterState, reservation: Reservation, workload: Workload) -> bool:
    theirs = next(iter(reservation.bookings.values())).namespace
    return state.queues.of(theirs) is state.queues.of(workload.requests[0].namespace)


def _would_evict_at_once(state: ClusterState, far_off: Reservation, workload: Workload) -> bool:
    """Whether its holder would preempt the workload as it starts, to have it gone in time."""
    holder = next(iter(far_off.bookings.values()))
    if holder.priority <= workload.priority or not state.pods[holder.uid].preempts:
        return False
    pods = filter(None, (state.pods.get(each.uid) for each in workload.requests))
    gone_s = state.wall_s() + _START_S + max((pod.grace_s for pod in pods), default=0)
    return gone_s >= far_off.expected_s and _is_of_own_queue(state, far_off, workload)


def _has_preempted(state: ClusterState, reservation: Reservation, workload: Workload) -> bool:
    """Whether it is the workload's own queue's, and has had pods like the workload evicted."""
    namespace, own = workload.requests[0].namespace, next(iter(reservation.bookings.values()))
    if reservation.evicted_at is None or not _is_of_own_queue(state, reservation, workload):
        return False
    return any(
        each.namespace == namespace and workload.priority <= each.priority < own.priority
        for each in reservation.victims
    )


def _is_nearly_free(state: ClusterState, reservation: Reservation) -> bool:
    if reservation.evicted_at is None or reservation.is_ready:
        return False
    is_empty = not any(uid in state.pods for uid in reservation.waits_for)
    return is_empty or reservation.expected_s <= state.wall_s() + PROMPT_S


@contextmanager
def as_seen_by(
    state: ClusterState, workload: Workload, lifted: Iterable[Reservation] | None = None
) -> Iterator[None]:
    """A trial without its own entries, or the `lifted` reservations (default: all that yield).

    The block must not await, nor change the state.
    """
    ledger, lifted = state.ledger, yielding(state, workload) if lifted is None else lifted
    uids = [each.uid for each in workload.requests if ledger.booking(each.uid)]
    uids += [uid for each in lifted for uid in each.bookings]
    if not uids:
        yield
        return
    with ledger.trial():
        for uid in uids:
            ledger.release(uid)
        yield


def displace(
    state: ClusterState,
    workload: Workload,
    bookings: Sequence[Booking],
    lifted: Sequence[Reservation] | None = None,
) -> None:
    """Cancel the reservations whose room the workload has just been given, the lowest first."""
    if not state.reservations:
        return
    first = state.pods[workload.requests[0].uid]
    nodes = {booking.node for booking in bookings}
    lifted = yielding(state, workload) if lifted is None else lifted
    if lent := [
        each
        for each in lifted
        if is_lent(state, each, workload) and not _is_outranked(state, each, workload)
    ]:
        lifted = [each for each in lifted if each not in lent]
        _note_lodgers(state, bookings, lent)
    heirs = [each for each in lifted if each.heir is not None and each.heir == first.owner]
    heirs.sort(key=lambda each: nodes.isdisjoint(b.node for b in each.bookings.values()))
    for each in heirs[: workload.least]:
        state.cancel(each)
    for each in sorted(lifted, key=lambda each: each.rank, reverse=True):
        touched = [booking for booking in each.bookings.values() if booking.node in nodes]
        if touched and not _have_room(state, touched):
            state.cancel(each)


def _note_lodgers(
    state: ClusterState, bookings: Sequence[Booking], lent: list[Reservation]
) -> None:
    """A group lodges as a whole, if any of it is in the way."""
    nodes = {booking.node for booking in bookings}
    if not _have_room(state, [b for r in lent for b in r.bookings.values() if b.node in nodes]):
        for pod in (state.pods[booking.uid] for booking in bookings):
            pod.is_lodger = pod.guest
            state.tenants.touch(pod.uid)


def _have_room(state: ClusterState, bookings: list[Booking]) -> bool:
    """Whether they would, once all pods that are leaving or awaited on their nodes had gone.

    One that waits for nobody must also have room now.
    """
    for booking in bookings:
        pods = state.on(booking.node)
        awaited = {uid for pod in pods if pod.reservation for uid in pod.reservation.waits_for}
        reserved = state.pods[booking.uid].reservation
        lends = reserved is not None and reserved.reason is Reason.KEPT
        gone = (p.held for p in pods if p.leaving or p.uid in awaited or (lends and p.is_lodger))
        if not _fits_without(state, booking, gone):
            return False
        later = (p.booking for p in pods if p.reservation and not p.reservation.is_ready)
        if reserved and reserved.is_ready and not _fits_without(state, booking, later):
            return False
    return True


def _fits_without(state: ClusterState, booking: Booking, others: Iterable[Booking | None]) -> bool:
    books = state.ledger.books(booking.node).copy()
    for other in filter(None, others):
        books.remove(other)
    if (node := books.node) is None or is_overbooked(books, booking):
        return False
    return books.cpu_milli <= node.cpu_milli and books.memory_bytes <= node.memory_bytes


def _passed(state: ClusterState, pods: Iterable[PodState]) -> dict[str, Candidates]:
    said, now_s = ((pod.uid, pod.passed) for pod in pods), state.wall_s()
    return {uid: Candidates(p.nodes) for uid, p in said if p and now_s - p.at_s < _PASSED_S}


def _level(state: ClusterState, requests: Sequence[Request], least: int) -> Level:
    for each in requests:
        if (pod := state.pods.get(each.uid)) and state.is_behind(pod):
            return Level.ORDINARY
    if state.queues.owed(requests, least):
        return Level.GUARANTEE
    return Level.INHERITED if state.queues.guarantor(requests, least) else Level.ORDINARY


def _rank(level: Level, requests: Sequence[Request], turn: Turn) -> Rank:
    if level >= Level.INHERITED:
        return Rank(level, -min(each.priority for each in requests), turn)
    return Rank(level, 0, turn)


def _turn(pod: PodState) -> Turn:
    if pod.turn is None:
        # A dump lists the pods of one second by name, and `simulate` must agree with `serve`.
        pod.turn = pod.created_s, pod.key if pod.created else f"{pod.seen:012}"
    return pod.turn


def _file_hosts(state: ClusterState, group: Group) -> None:
    """A member with no GPU does not count if a hard rule bars it from every node."""
    if not (group.hosts or group.barred) or state.ledger.in_trial:
        return
    hosts = [p for p in group.members.values() if p.pending and not p.uses_gpu]
    basis = state.ledger.table().last_node_change, state.rules.version, [p.uid for p in hosts]
    if basis != group.barred_by:
        barred = {pod.uid for pod in hosts if _is_barred(state, pod)}
        changed, group.barred, group.barred_by = barred ^ group.barred, barred, basis
        for pod in [pod for pod in group.members.values() if pod.uid in changed]:
            state.refresh(pod)


def _is_barred(state: ClusterState, pod: PodState) -> bool:
    assert pod.request is not None
    verdict = state.rules.judge(pod.uid)
    if verdict.refusal is not None:
        return True
    empty = state.vacated().ledger
    return find(empty, pod.request, _open_nodes(state, verdict.excluded), _ANY_PLACE) is None


def _open_nodes(state: ClusterState, excluded: Exclusions | None) -> Candidates | None:
    """Those that its volumes allow. Rules about other pods bar no node for good."""
    by_code = excluded.by_code.items() if excluded else ()
    lasting = [rows for code, rows in by_code if code in (Code.VOLUME_NODE, Code.NODE_FEATURE)]
    if not lasting:
        return None
    rows = state.ledger.table().rows.items()
    return Candidates(name for name, row in rows if not any(each[row] for each in lasting))
