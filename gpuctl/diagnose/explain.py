"""`gpuctl explain`: why one pod waits, and what would help."""

import difflib

from gpuctl.core.allocator.placement import place
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.refusal import Refusal
from gpuctl.diagnose.remedies import smaller_requests
from gpuctl.errors import InputError
from gpuctl.inputs.dry_run import DryRun
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report.document import VERSION, encode_move, encode_place
from gpuctl.scheduling.make_room import Rearrangement, make_room
from gpuctl.scheduling.pods import PodState
from gpuctl.text import quoted


def find_pod(snapshot: Snapshot, name: str, namespace: str | None) -> PodState:
    """`name` may be ``NAMESPACE/NAME``. Without a namespace, it must be unique."""
    entries = snapshot.state.pods.values()
    if "/" in name and not any(entry.key == name for entry in entries):
        name = name.removeprefix("pod/").removeprefix("pods/")
    wanted = f"{namespace}/{name}" if namespace and "/" not in name else name
    found = {entry.key: entry for entry in entries if wanted in (entry.key, entry.name)}
    if len(found) > 1:
        raise InputError(
            f"{quoted(name)} is ambiguous; write one of {', '.join(sorted(found)[:8])}"
        )
    if not found:
        near = difflib.get_close_matches(wanted, [e.key for e in entries if not e.bound], 3, 0.5)
        fix = f"did you mean {' or '.join(near)}?" if near else "check its name and namespace"
        raise InputError(f"there is no pod {quoted(wanted)} that waits or runs; {fix}")
    return next(iter(found.values()))


def explain(snapshot: Snapshot, entry: PodState, policy_name: str) -> Json:
    """The pods that are ahead of it in the queue are placed first, as in `simulate`."""
    answer: Json = {"nearest": None, "smaller": [], "moves": None, "where": None}
    request, ledger = entry.request, snapshot.ledger
    if entry.waiting and request is not None:
        queue = DryRun(snapshot, policy_name)
        for ahead in snapshot.waiting():
            if ahead is entry:
                break
            queue.offer(ahead)
        snapshot.state.observe(entry)
        outcome, policy = queue.judge(entry), snapshot.state.policies.for_request(request)
        if isinstance(outcome, Placement):
            queue.offer(entry)
        elif outcome.nearest.node:
            answer["nearest"] = _nearest(snapshot, outcome.nearest)
            answer["smaller"] = list(
                smaller_requests(
                    ledger, request, lambda r: place(ledger, r, queue.candidates, policy)
                )
            )
            plan = make_room(snapshot.state, request, assumed_run=True)
            if isinstance(plan, Rearrangement):
                answer["moves"] = [encode_move(ledger, move) for move in plan.moves]
                answer["where"] = encode_place(ledger, plan.booking)
    if booking := ledger.booking(entry.uid):
        answer["where"] = encode_place(ledger, booking)
    held, problem = snapshot.gpupods.get(entry.uid), snapshot.problem_of(entry)
    return {
        "version": VERSION,
        "namespace": entry.namespace,
        "name": entry.name,
        "state": snapshot.state_of(entry),
        "code": problem.code if problem else None,
        "reason": problem.reason if problem else (held and held.message) or None,
        **answer,
        "warnings": snapshot.warnings,
    }


def _nearest(snapshot: Snapshot, refusal: Refusal) -> Json:
    books, card = snapshot.ledger.books(refusal.node), refusal.card
    on_card = card is not None and not refusal.code.about_host
    uses = [books.use(card.uuid)] if card and on_card else list(books.uses.values())
    holders = []
    for uid in dict.fromkeys(uid for use in uses for uid in use.charges):
        charges = [use.charges[uid] for use in uses if uid in use.charges]
        entry = snapshot.state.pods[uid]
        holders.append(
            {
                "pod": entry.key,
                "state": "terminating" if entry.terminating else snapshot.state_of(entry),
                "memoryMiB": sum(charge.memory_mib for charge in charges) or None,
                "compute": sum(charge.compute for charge in charges),
                "cpuMilli": books.bookings[uid].host.cpu_milli,
            }
        )
    return {
        "node": refusal.node,
        "index": card.index if card and on_card else None,
        "model": (card.model or None) if card and on_card else None,
        "wanted": refusal.wanted,
        "free": refusal.free,
        "holders": sorted(holders, key=lambda each: each["pod"])
        if refusal.code.eviction_could_help
        else [],
    }
