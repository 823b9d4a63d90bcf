"""One pass over the waiting pods."""

from collections.abc import Callable, Iterable

from gpuctl.core.allocator.victims import Victims, plan_preemption
from gpuctl.core.model.refusal import Refused
from gpuctl.inputs.model import BOUND, PENDING, Entry, Snapshot
from gpuctl.inputs.queue import Queue
from gpuctl.objects.budgets import violations

Progress = Callable[[list[Entry]], Iterable[Entry]]


def place_waiting(
    snapshot: Snapshot, policy_name: str, *, preempt: bool = False, progress: Progress = iter
) -> None:
    """Each pod is offered once. With `preempt`, its victims are offered again after all others."""
    queue = Queue(snapshot, policy_name)
    evicted: list[Entry] = []
    lowest = min((booking.priority for booking in snapshot.ledger.bookings()), default=0)
    for entry in progress(snapshot.waiting()):
        if queue.offer(entry) or not preempt or entry.request is None:
            continue
        if entry.preempts and entry.request.priority > lowest:
            outcome = queue.judge(entry)
            if isinstance(outcome, Refused) and outcome.nearest.code.eviction_could_help:
                evicted += _preempt(queue, entry, evicted)
    queue.close()


def _preempt(queue: Queue, entry: Entry, evicted: list[Entry]) -> list[Entry]:
    snapshot, request = queue.snapshot, entry.request
    assert request is not None

    def permitted(victims: Victims) -> bool:
        entries = [snapshot.entries[each.uid] for each in victims]
        pods = [(each.namespace, each.labels) for each in (*evicted, *entries)]
        return all(each.state == BOUND for each in entries) and not violations(
            snapshot.budgets, pods
        )

    policy = queue.policies.for_request(request)
    plan = plan_preemption(snapshot.ledger, request, policy, queue.candidates, permitted)
    if plan is None:
        return []
    victims = [snapshot.entries[each.uid] for each in plan.victims]
    for victim in victims:
        unbind(snapshot, victim, f"it would be evicted for {entry.key}")
    queue.book(entry, plan.placement)
    entry.victims = tuple(victim.key for victim in victims)
    return victims


def unbind(snapshot: Snapshot, entry: Entry, reason: str) -> None:
    snapshot.ledger.release(entry.uid)
    entry.state, entry.moved_from, entry.node, entry.inferred = PENDING, entry.node, None, False
    entry.code, entry.reason = "evicted", reason
