"""Which refused pods are worth another try, once some nodes have gained room."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from gpuctl.core.allocator.placement import Candidates, find
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.preempt import may_preempt, preempt
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.state import ClusterState


def worth_retrying(
    state: ClusterState, refused: Iterable[PodState], gained: Sequence[str], *, evicts: bool
) -> Iterator[str | None]:
    """The UIDs of the pods that now fit on the gained nodes, or could preempt there.

    Room is counted once, highest priority first, and of each kind only the first pod may preempt.
    It yields None after a search in vain. The caller may pause at any yield, and the state may
    change meanwhile: the room is counted on a copy of those few nodes.

    A gated pod is also woken for what only kube-scheduler would evict, as it cannot see that pod.
    """
    room = state.ledger.fork(gained)
    exhausted: set[Hashable] = set()
    requests = [(pod, pod.request) for pod in refused if pod.request is not None]
    for pod, request in sorted(requests, key=lambda each: -each[1].priority):
        workload = Workload((request,))
        if state.pods.get(pod.uid) is not pod or not pod.waiting:
            continue
        kind = state.queues.of(pod.namespace), pod.gated, pod.preempts, workload.kind(state.rules)
        if kind in exhausted:
            continue
        if (allowed := state.queues.within(request, Bound.LIMIT)) is None:
            continue
        nodes, policy = _open_to(state, request, gained), state.policies.for_request(request)
        if placement := find(room, allowed, nodes, policy):
            room.book(Booking.of(request, placement))
            yield pod.uid
            continue
        plan = None
        if (evicts or pod.gated) and may_preempt(state, pod):
            plan = preempt(state, workload, gained, within_budgets=not pod.gated)
        exhausted.add(kind)
        yield pod.uid if isinstance(plan, Plan) and plan.evictions else None


def within_limits(state: ClusterState, refused: Iterable[PodState], most: int) -> list[str]:
    """`worth_retrying` for the pods of a queue with a limit, which a gain anywhere may lift."""
    found: list[str] = []
    exhausted: set[Hashable] = set()
    requests = [pod.request for pod in refused if pod.request is not None and pod.waiting]
    with state.ledger.trial():
        for request in sorted(requests, key=lambda each: -each.priority):
            workload = Workload((request,))
            if (kind := (request.namespace, workload.kind(state.rules))) in exhausted:
                continue
            if plan := admit(state, workload):
                state.ledger.book(plan.bookings[0])
                found.append(request.uid)
                if len(found) == most:
                    break
            else:
                exhausted.add(kind)
    return found


def _open_to(state: ClusterState, request: Request, nodes: Sequence[str]) -> Candidates | None:
    """Those of the nodes that the rules beside the ledger allow; None for all."""
    verdict, rows = state.rules.judge(request.uid), state.ledger.table().rows
    if verdict.refusal is not None:
        return Candidates()
    if (excluded := verdict.excluded) is None:
        return None
    return Candidates(name for name in nodes if name in rows and not excluded.bars(rows[name]))
