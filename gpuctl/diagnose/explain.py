"""`gpuctl explain`: why one pod waits, and what would help."""

import difflib

from gpuctl.core.model.booking import Placement
from gpuctl.core.model.refusal import Refusal, Refused
from gpuctl.core.model.request import Request
from gpuctl.diagnose import doubts
from gpuctl.diagnose.line import place_in_line
from gpuctl.diagnose.mistakes import mistakes, untranslated
from gpuctl.diagnose.remedies import smaller_requests
from gpuctl.errors import InputError
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report.document import VERSION, encode_move, encode_place, encode_tie, encode_unknown
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.make_room import Rearrangement, make_room
from gpuctl.scheduling.pods import PodState
from gpuctl.simulator.run import DryRun
from gpuctl.text import quoted


class NoSuchPodError(InputError):
    """The name may still be a group's or a workload's."""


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
        raise NoSuchPodError(f"there is no pod {quoted(wanted)} that waits or runs; {fix}")
    return next(iter(found.values()))


def explain(snapshot: Snapshot, entry: PodState, policy_name: str) -> Json:
    """The pods that are ahead of it in the queue are placed first, as in `simulate`."""
    answer: Json = {"nearest": None, "smaller": [], "moves": None, "where": None}
    answer |= {"mistakes": [], "inTheWay": [], "obstacle": None, "scheduler": None}
    if said := doubts.scheduler_says(entry):
        answer["scheduler"] = {"reason": said.reason, "message": said.message}
    if entry.waiting and snapshot.only_namespace:
        doubts.leave_unjudged(snapshot, entry)
        if entry.request and entry.request.shape.foreign:
            answer["mistakes"] = [untranslated(snapshot, entry)]
    elif entry.waiting:
        answer |= _diagnose(snapshot, entry, policy_name)
    if booking := entry.booking:
        answer["where"] = encode_place(snapshot.ledger, booking)
        answer["obstacle"] = doubts.obstacle(snapshot, entry)
    problem = snapshot.problem_of(entry)
    return {
        "version": VERSION,
        "namespace": entry.namespace,
        "name": entry.name,
        "state": snapshot.state_of(entry),
        "code": problem.code if problem else None,
        "reason": problem.reason if problem else _trouble(snapshot, entry),
        **answer,
        **encode_unknown(snapshot.outcome(entry).unknown),
        "warnings": snapshot.warnings,
    }


def _trouble(snapshot: Snapshot, entry: PodState) -> str | None:
    """What is wrong with a bound pod's cards, and what its agent says."""
    node = snapshot.ledger.node(entry.bound.node) if entry.bound else None
    own = {grant.uuid for grant in entry.bound.grants} if entry.bound else set()
    failed = (
        card for card in (node.cards if node else ()) if card.uuid in own and not card.healthy
    )
    said = [f"GPU {card.index} has failed: {card.fault or 'it is unhealthy'}." for card in failed]
    if (held := snapshot.gpupods.get(entry.uid)) and held.message:
        said.append(held.message)
    return " ".join(said) or None


def _diagnose(snapshot: Snapshot, entry: PodState, policy_name: str) -> Json:
    """What stops it today is told of today's cluster. Remedies hold after the pods ahead."""
    translated = snapshot.keep_untranslated().get(entry.uid)
    run, outcome = DryRun(snapshot, policy_name, preempts=True), snapshot.outcomes[entry.uid]
    alone, today = run.reasons.judge(entry), outcome.refusal
    nearest = _nearest(snapshot, alone.nearest) if isinstance(alone, Refused) else None
    run.run(until=[entry])
    if entry.booking or (after := outcome.refusal) is None:
        return {}
    line = place_in_line(snapshot.state, entry)
    if today is None and isinstance(last := run.reasons.judge(entry), Refused):
        nearest = _nearest(snapshot, last.nearest)
    outcome.refusal = run.reasons.with_remark(entry, today) if today else doubts.behind(after)
    found = {"nearest": nearest, **_remedies(run, entry, translated)} if nearest else {}
    return found | {"line": line} if line else found


def _remedies(run: DryRun, entry: PodState, translated: Request | None) -> Json:
    snapshot, state, request = run.snapshot, run.state, entry.request
    assert request is not None

    def attempt(changed: Request) -> str | None:
        found = judge(state, changed, run.candidates)
        return found.node if isinstance(found, Placement) else None

    answer: Json = {
        "mistakes": list(mistakes(snapshot, request, translated, attempt)),
        "smaller": list(smaller_requests(state.ledger, request, attempt)),
    }
    plan = make_room(state, request)
    if not isinstance(plan, Rearrangement):
        return answer | {"inTheWay": [encode_tie(*each) for each in plan.in_the_way]}
    moved = (move.before.uid for move in plan.moves)
    snapshot.outcomes[entry.uid].unknown += snapshot.doubts_about_evicting(moved)
    moves = [encode_move(state.ledger, move) for move in plan.moves]
    return answer | {"moves": moves, "where": encode_place(state.ledger, plan.booking)}


def _nearest(snapshot: Snapshot, refusal: Refusal) -> Json | None:
    if not refusal.node:
        return None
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
