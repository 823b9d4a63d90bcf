"""Why a group or a workload waits, in figures: how many fit, and what the rest would take."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core import feasibility
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.arrays import KIND
from gpuctl.core.model import messages
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.core.model.request import HostNeeds, Request, Shape
from gpuctl.objects.gpuqueues import CARD, cards
from gpuctl.scheduling.admit import judge, over_limit
from gpuctl.scheduling.costs import least_cost
from gpuctl.scheduling.domains import Domains
from gpuctl.scheduling.gang import Packer
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.parts import Roster
from gpuctl.scheduling.pods import Problem
from gpuctl.scheduling.quorum import Part, Quorum
from gpuctl.scheduling.quotas import Line
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload
from gpuctl.text import counted, listed

_UNCOUNTED = "gated, invalid or being deleted"
_NOT_FOR_CARDS = frozenset(
    {Code.QUEUE, Code.POD_AFFINITY, Code.POD_ANTI_AFFINITY, Code.TOPOLOGY_SPREAD, Code.HOST_PORT}
    | {Code.VOLUME_NODE, Code.VOLUME_LIMIT, Code.VOLUME_IN_USE, Code.VOLUME_CLAIM, Code.GATED}
    | {Code.QUOTA, Code.LIMIT_RANGE, Code.RUNTIME_CLASS, Code.NODE_FEATURE}
)


class Shortfall(Struct, frozen=True):
    """A workload that does not fit."""

    fit: int
    needed: int
    cards: int
    """What the members that do not fit ask for, in millionths of a card."""
    models: tuple[str, ...]
    refused: Refused | None
    """Why the first of them does not."""
    never: str = ""
    """Why no pod's leaving would help, if that is so."""

    @property
    def at_limit(self) -> bool:
        return self.refused is not None and self.refused.nearest.code is Code.QUEUE

    @property
    def lacks_cards(self) -> bool:
        """Whether more cards would help, which they do not against a limit or a rule."""
        return self.refused is None or self.refused.nearest.code not in _NOT_FOR_CARDS

    @property
    def lack(self) -> list[str]:
        """What it would take, in phrases."""
        said = []
        if self.cards and self.lacks_cards:
            kind = f"{' or '.join(self.models)} " if self.models else ""
            unit = "card" if self.cards == CARD else "cards"
            said.append(f"it needs {cards(self.cards):,} more {kind}{unit}")
        return [*said, self.never] if self.never else said


def shortfall(
    state: ClusterState, workload: Workload, nodes: Candidates | None = None
) -> Shortfall:
    never, workload = never_fits(state, workload, nodes), workload.core
    packer = Packer(state, workload)
    fitting = packer.most(nodes)
    placed = {booking.uid for booking in fitting}
    others = [request for request in workload.requests if request.uid not in placed]
    usable = {
        kind: usable_models(state, *kind) for kind in {(r.shape, r.constraints) for r in others}
    }
    costs = [min(usable[r.shape, r.constraints].values(), default=0) for r in others]
    models = {model for each in usable.values() for model in each}
    named = {name for shape, _ in usable for name in shape.cards.models}
    with state.ledger.trial():
        for booking in fitting:
            state.ledger.book(booking)
        outcome = judge(state, others[0], nodes) if others else None
    costs_of_rest = sum(sorted(costs)[: max(workload.least - len(fitting), 0)])
    if fitting and isinstance(outcome, Refused) and outcome.nearest.code is Code.QUEUE:
        # The figures of the trial would count the members that fit as running.
        taken = sum((Counter(state.queues.costs(each)) for each in fitting), Counter[Line]())
        line = max(taken, key=taken.__getitem__)
        said = over_limit(state, line, taken[line] + costs_of_rest)
        outcome = Refused(Refusal(code=Code.QUEUE, subject=said), {})
    if isinstance(outcome, Refused) and outcome.nearest.code.about_host:
        # More cards are needed only if it would be short of them with CPU and memory to spare.
        bare = (replace(r, shape=replace(r.shape, host=HostNeeds())) for r in workload.requests)
        if (
            len(Packer(state, replace(workload, requests=tuple(bare))).most(nodes))
            >= workload.least
        ):
            costs_of_rest = 0
    return Shortfall(
        len(fitting),
        workload.least,
        costs_of_rest,
        tuple(sorted(named or (models - {""} if len(models) <= 2 else ()))),
        None if isinstance(outcome, Placement) else outcome,
        never,
    )


def never_fits(state: ClusterState, workload: Workload, nodes: Candidates | None = None) -> str:
    """Why the workload would not fit if it had all the nodes to itself; blank if it may."""
    empty, queue = state.vacated(), state.queues.of(workload.requests[0].namespace)
    most = Domains(empty, workload, nodes).most()
    if most < workload.least:
        place = f"no {workload.within} holds" if workload.within else "the nodes hold"
        limit = "more than " if workload.within else "at most "
        return f"it can never fit: even when empty, {place} {limit}{most:,} of its GPU pods"
    if workload.quorum and (why := _part_never_fits(empty, workload, workload.quorum, nodes)):
        return f"it can never fit: even when empty, {why}"
    if queue is not None:
        offers = [list(state.queues.offers(request)) for request in workload.requests]
        lines = {line: state.queues.quota(line).limit for each in offers for _, line, _ in each}
        least = sorted(min((cost for *_, cost in each), default=0) for each in offers)
        if None not in lines.values() and sum(least[: workload.least]) > sum(
            filter(None, lines.values())
        ):
            return f"it can never fit: it is larger than the limit of the queue {queue.name}"
    return ""


def _part_never_fits(
    empty: ClusterState, workload: Workload, quorum: Quorum, nodes: Candidates | None
) -> str:
    """A role or a segment that no domain holds, if the group cannot start without such ones."""
    by_part, hopeless, why = defaultdict[Part, list[Request]](list), set[str](), ""
    for request in workload.requests:
        for part in quorum.paths[request.uid][1:]:
            by_part[part].append(request)
    most: dict[Hashable, int] = {}
    for part, requests in by_part.items():
        kind = part.within, tuple((each.shape, each.constraints) for each in requests)
        if kind not in most:
            most[kind] = Domains(empty, Workload(tuple(requests), 0, part.within), nodes).most()
        needs_all = workload.least == len(workload.requests)
        if most[kind] < (len(requests) if needs_all else quorum.tally.fewest(part)):
            hopeless.update(each.uid for each in requests)
            place = f"no {part.within} holds more than" if part.within else "the nodes hold at most"
            why = why or f"{place} {counted(most[kind], 'pod')} of {part.name}"
    others = [each.uid for each in workload.requests if each.uid not in hopeless]
    return "" if quorum.startable(others) else why


def why_group_waits(
    state: ClusterState, group: Group, nodes: Candidates | None = None, *, names_queues: bool = True
) -> Problem:
    """For a group that does not fit, or has too few members. A tenant is told of no other queue."""
    terms, workload, code = group.terms, group.workload(), Code.GROUP
    if terms.problem:
        reason = terms.problem
    elif workload is None:
        reason = _too_few(group)
    else:
        short = shortfall(state, workload, nodes)
        already = max(terms.minimum - short.needed, 0) if group.lacking or not group.roster else 0
        said = [f"{short.fit + already:,} of {short.needed + already:,} fit", *short.lack]
        if group.roster and (needs := _parts_needed(group.roster)):
            said.append(needs)
        if short.refused is not None:
            said.append(f"the next pod: {messages.describe_node(short.refused.nearest)}")
        reason = "; ".join((*said, *standings(state, workload, names_queues)))
        code = Code.QUEUE if short.at_limit else code
    if terms.unfollowed:
        reason += f"; not followed: {', '.join(terms.unfollowed)}"
    return Problem(code.label, f"waits for its group {group.name}: {reason}")


def standings(state: ClusterState, workload: Workload, names_queues: bool = True) -> Iterator[str]:
    """Who has borrowed the cards that a queue's workload could use, and what its own queue has."""
    queues, first = state.queues, workload.requests[0]
    models = usable_models(state, first.shape, first.constraints) if queues else {}
    over: Counter[Line] = Counter()
    for queue in queues.by_name.values():
        for line in {queues.line(queue, model) for model in models}:
            over[line] = queues.used[line] - queues.quota(line).guaranteed
    own = queues.of(first.namespace)
    for line, amount in sorted(over.items(), key=lambda each: (-each[1], each[0])):
        if amount > 0 and (names_queues or (own and line[0] == own.name)):
            yield f"{line[0]} is {queues.words(line, amount)} over its guarantee"
        elif own and line[0] == own.name and amount:
            yield f"{line[0]} has {queues.words(line, -amount)} of its guarantee unused"


def usable_models(
    state: ClusterState, shape: Shape, constraints: Constraints | None
) -> dict[str, int]:
    """What a pod costs on each model that the nodes which it selects have."""
    table = state.ledger.table()
    barred = feasibility.barred(table, constraints) if constraints else None
    numbers = table.cards[:, KIND] if barred is None else table.cards[~barred, KIND]
    kinds = (table.kinds.values[number] for number in np.unique(numbers).tolist() if number)
    return {k.model: cost for k in kinds if (cost := least_cost(shape, k)) is not None}


def _parts_needed(roster: Roster) -> str:
    """The terms beyond the group's own minimum that are not met."""
    tally = roster.tally
    roles = [
        part for part in tally.parts_of(tally.root) if part.counts and not tally.is_whole(part)
    ]
    said = [f"{max(part.minimum, tally.fewest(part)):,} of {part.name}" for part in roles]
    if tally.is_met or not said:
        return "its segments start whole" if roster.terms.is_nested else ""
    missing = tally.root.least_parts - tally.whole_parts[tally.root]
    choice = f"{missing:,} of these: " if 0 < missing < len(roles) else ""
    return f"it must have {choice}{listed(said, 4)}" if missing > 0 else ""


def _too_few(group: Group) -> str:
    there, minimum = len(group.members) - len(group.absent), group.terms.minimum
    said = f"{there:,} of {counted(minimum, 'member')} exist"
    if roster := group.roster:
        tally = roster.tally_with((*group.held, *group.waiting))
        if part := tally.first_short(roster.paths[uid] for uid in group.waiting):
            said = (
                f"{tally.present[part]:,} of {counted(part.minimum, 'member')} of {part.name} exist"
            )
    if uncounted := sorted(pod.name for pod in group.absent.values()):
        why = "no node can take it" if group.barred >= group.absent.keys() else _UNCOUNTED
        return f"{said}, without {listed(uncounted, 3)} ({why})"
    return f"{said}; create the others, or lower its minimum"
