"""Starting a workload in room that is free now, or that only lower ranks have reserved."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.booking import Booking
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import as_seen_by, yielding
from gpuctl.scheduling.reservations import Reason, Reservation
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import smallest
from gpuctl.scheduling.workloads import Plan, Workload


def fit(
    state: ClusterState, workload: Workload, own: Reservation | None, nodes: Candidates | None
) -> Plan | None:
    """Room that was made for it comes first, and room that others have reserved last."""
    if not state.reservations:
        return _anywhere(state, workload, nodes)
    lifted = yielding(state, workload, borrows=True)
    if plan := inherit(state, workload, lifted):
        return plan
    with as_seen_by(state, workload, ()):
        if own and own.reason is Reason.NOMINATED:
            plan = fit_at(state, workload, own.bookings.values(), Bound.LIMIT)
        if plan := plan or _anywhere(state, workload, nodes):
            return plan
    if not lifted:
        return None
    with as_seen_by(state, workload, lifted):
        if own and (plan := fit_at(state, workload, own.bookings.values(), Bound.LIMIT)):
            return plan
        return _anywhere(state, workload, nodes)


def inherit(
    state: ClusterState,
    workload: Workload,
    lifted: Iterable[Reservation],
    gone: Collection[str] = (),
) -> Plan | None:
    """The cards that a move has reserved for a pod of its owner."""
    request = workload.requests[0]
    for each in lifted if workload.is_single else ():
        if each.steers and each.heir == state.pods[request.uid].owner:
            places = [replace(booking, uid=request.uid) for booking in each.bookings.values()]
            with as_seen_by(state, workload, [each]):
                if plan := fit_at(state, workload, places, Bound.LIMIT, gone):
                    return plan
    return None


def fit_at(
    state: ClusterState,
    workload: Workload,
    bookings: Iterable[Booking],
    bound: Bound,
    gone: Collection[str] = (),
) -> Plan | None:
    """Its pods on these very cards, if enough of them fit there once `gone` have left."""
    ledger, requests = state.ledger, {each.uid: each for each in workload.requests}
    placed, unknown = list[Booking](), dict[str, tuple[Unknown, ...]]()
    with ledger.trial():
        for uid in (*gone, *requests):
            ledger.release(uid)
        for earlier in bookings:
            request, row = requests.get(earlier.uid), ledger.table().rows.get(earlier.node)
            if request is None or row is None:
                continue
            verdict, passed = state.rules.judge(request.uid), workload.offered.get(request.uid)
            if verdict.refusal or (verdict.excluded and verdict.excluded.bars(row)):
                continue
            uuids = list(dict.fromkeys(grant.uuid for grant in earlier.grants))
            found = place_on(ledger.books(earlier.node), request, uuids)
            if found is None or (passed is not None and earlier.node not in passed):
                continue
            if not state.queues.passed(booking := Booking.of(request, found), bound):
                ledger.book(booking)
                placed.append(booking)
                unknown |= {request.uid: verdict.unknown} if verdict.unknown else {}
    enough = workload.startable(placed)
    return Plan(tuple(enough), (), unknown) if enough else None


def _anywhere(state: ClusterState, workload: Workload, nodes: Candidates | None) -> Plan | None:
    """In a guarantee's turn, a group takes no more than that covers. The rest wait for theirs."""
    if workload.is_entitled and not workload.is_single:
        if plan := admit(state, workload, nodes, Bound.GUARANTEE):
            return plan
        workload = workload.only(smallest(workload))
    return admit(state, workload, nodes)
