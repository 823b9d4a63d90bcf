"""What a plan would save more: with each riskier step, and without each thing that blocks it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.objects.capacity import ZONE
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.planner.fleet import NODE_KEPT, Fleet, Terms
from gpuctl.planner.search import Limits
from gpuctl.planner.solving import Solved, Tell, fleet_like, solve
from gpuctl.scheduling.move_rules import RISKS, SPREAD, STATEFUL, MoveRules, domains
from gpuctl.scheduling.pinned import place_on

_LEAST_STEPS = 400_000
"""For all of them together. A plan that was quick to find may have a what-if that is not."""


class Gain(NamedTuple):
    hourly: float
    pods: int
    """How many pods take the step."""


@dataclass
class WhatIfs:
    further: dict[str, Gain] = field(default_factory=dict)
    """By what `--allow` would be given, which may be several risks."""
    blockers: dict[str, float] = field(default_factory=dict)
    """By the code of a tie."""
    for_waiting: float | None = None
    """How much of the planned cost is for the pods that wait."""


def blocked_pods(fleet: Fleet) -> dict[str, list[str]]:
    """By the code of their tie, the UIDs of the pods that keep a node which costs money."""
    found = defaultdict(list)
    for uid, tie in fleet.fixed.items():
        node = fleet.homes[uid].node
        is_marked = tie.code != NODE_KEPT or node in fleet.snapshot.kept_nodes
        if fleet.prices[node].hourly and is_marked:
            found[tie.code].append(uid)
    return found


def price_what_ifs(base: Solved, limits: Limits, tell: Tell) -> WhatIfs:
    """Each is a search that starts from the plan. Together they work as long as that did."""
    fleet, terms, found = base.fleet, base.fleet.terms, WhatIfs()
    blocked, risks = blocked_pods(fleet), list(_relevant_risks(fleet))
    questions = {risk: replace(terms, allow=terms.allow | {risk}) for risk in risks}
    if len(risks) > 1:
        questions[",".join(risks)] = replace(terms, allow=terms.allow | set(risks))
    codes = [code for code in sorted(blocked) if code not in (STATEFUL, "unreadable")]
    has_waiting = len(fleet.waiting) > len(fleet.placeholders) and bool(fleet.homes)
    count = len(questions) + len(codes) + (1 if has_waiting else 0)
    share = replace(
        limits, steps=min(max(base.answer.steps, _LEAST_STEPS) // max(count, 1), limits.steps)
    )

    def solved(other: Terms, words: str, *starts: Solved) -> Solved:
        tell(f"pricing {words}")
        return solve(
            fleet_like(fleet, terms=other), share, lambda _: None, [base, *starts], proves=False
        )

    def saving(other: Solved) -> float:
        return max(base.answer.plan.hourly - other.answer.plan.hourly, 0)

    cheapest = base
    for allow, other_terms in questions.items():
        other = solved(other_terms, f"--allow {allow}", *([cheapest] if "," in allow else []))
        cheapest = min(cheapest, other, key=lambda each: each.answer.plan.hourly)
        if (pods := _risking(fleet, other)) and saving(other) > 1e-9:
            found.further[allow] = Gain(saving(other), pods)
    found.blockers = dict.fromkeys(blocked, 0.0)
    if STATEFUL in blocked and STATEFUL in found.further:
        found.blockers[STATEFUL] = found.further[STATEFUL].hourly
    for code in codes:
        other = solved(replace(terms, movable=code), f"the blocker {code}")
        plan = other.answer.plan
        if not set(blocked[code]).isdisjoint(each.uid for each in plan.bookings):
            found.blockers[code] = saving(other)
    if has_waiting:
        found.for_waiting = saving(solved(replace(terms, waiting=False), "the waiting pods"))
    return found


def _relevant_risks(fleet: Fleet) -> Iterator[str]:
    """Those whose rule bears on some pod."""
    state = fleet.demand.snapshot.state
    on_offer = [machine.node for machine, _ in fleet.market.machines]
    free = [uid for uid in (*fleet.homes, *fleet.waiting) if uid not in fleet.fixed]
    pods = [state.pods[uid] for uid in free if uid not in fleet.placeholders]
    for risk in (each for each in RISKS if each not in fleet.terms.allow):
        if risk == STATEFUL:
            bears = any(tie.code == STATEFUL for tie in fleet.fixed.values())
        elif risk == SPREAD:
            bears = any(pod.uid in fleet.rules.spreads for pod in pods)
        else:
            wider = MoveRules(state, {*fleet.terms.allow, risk, SPREAD}, on_offer)
            bears = any(wider.request(pod) != fleet.request(pod.uid) for pod in pods)
        if bears:
            yield risk


def _risking(safe: Fleet, other: Solved) -> int:
    """How many pods the other plan puts where the safe one must not."""
    plan = other.answer.plan
    nodes = other.fleet.nodes | {name: each.node for name, each in plan.draft.bought.items()}
    after = safe.homes | {each.uid: each for each in plan.bookings}
    empty = {name: NodeState(node) for name, node in nodes.items()}
    narrowed: dict[str, bool] = {}
    count = 0
    for booking in plan.bookings:
        uid, spread = booking.uid, safe.rules.spreads.get(booking.uid)
        if spread and spread.uids[0] not in narrowed:
            left = domains(nodes, (after[each] for each in spread.uids if each in after))
            narrowed[spread.uids[0]] = left[ZONE] < spread.zones or left[HOSTNAME] < spread.nodes
        if (
            uid in safe.fixed
            or (spread and narrowed[spread.uids[0]])
            or not place_on(empty[booking.node], safe.request(uid))
        ):
            count += 1
    return count
