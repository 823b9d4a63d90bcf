"""Each action as the report has it: what it saves, whom it touches, what can go wrong, and how."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.objects.capacity import ON_DEMAND
from gpuctl.objects.meta import Json
from gpuctl.planner.actions import ADD, REMOVE, SHARE, Action, actions_of
from gpuctl.planner.commands import Script, nodes_to_adopt
from gpuctl.planner.costs import money
from gpuctl.planner.market import Price
from gpuctl.planner.patches import Patch
from gpuctl.planner.solving import Solved
from gpuctl.report.holdings import owner_of
from gpuctl.scheduling.move_rules import SPREAD, MoveRules
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.pods import PodState
from gpuctl.text import counted, listed

_LEVELS = NONE, LOW, MEDIUM, HIGH = ("none", "low", "medium", "high")


def action_entries(
    solved: Solved,
    patches: list[Patch],
    team_of: Callable[[PodState], str | None],
    peak_cards: Mapping[str, float],
) -> list[Json]:
    """`peak_cards` has, by model, the most cards that were held over the period."""
    fleet, plan = solved.fleet, solved.answer.plan
    script, risks = Script(fleet, plan, patches), _Risks(solved, patches, peak_cards)
    pods, entries = fleet.snapshot.state.pods, []
    for action in actions_of(fleet, plan):
        uids = {move.uid for move in action.moves}
        if action.kind == SHARE:
            uids |= fleet.demand.resized & fleet.homes.keys()
        served = (b.uid for b in plan.bookings[plan.moves :] if b.node in action.added)
        found = sorted(risks.of(action, uids), key=lambda each: -_LEVELS.index(each[0]))
        entries.append(
            {
                "action": action.kind,
                "title": _title(solved, action, patches),
                "hourlySaving": money(action.hourly_saving),
                "risk": found[0][0] if found else NONE,
                "risks": [words for _, words in found],
                "owners": sorted({team_of(pods[uid]) or "" for uid in (*uids, *served)} - {""}),
                "remove": action.removed,
                "add": action.added,
                "pods": [move.key for move in action.moves],
                "podsDisrupted": len(uids),
                "commands": script.commands(action),
            }
        )
    return entries


def _nodes(prices: list[Price]) -> str:
    names = (
        p.type if p.capacity_type == ON_DEMAND else f"{p.type} ({p.capacity_type})" for p in prices
    )
    return listed([f"{count:,} x {name}" for name, count in Counter(names).most_common()], 3)


def _title(solved: Solved, action: Action, patches: list[Patch]) -> str:
    fleet, plan = solved.fleet, solved.answer.plan
    gone = _nodes([fleet.prices[name] for name in action.removed])
    new = _nodes([plan.draft.bought[name].price for name in action.added])
    if action.kind == REMOVE:
        return f"Remove idle nodes: {gone}"
    if action.kind == ADD:
        if not new:
            return "Make room for pods that wait"
        used = {booking.node for booking in plan.bookings[plan.moves :]}
        purposes = [
            *(["for pods that wait"] if used.intersection(action.added) else []),
            *([] if used.issuperset(action.added) else ["as spare room"]),
        ]
        return f"Add {new} {' and '.join(purposes)}"
    if action.kind == SHARE:
        steps = [f"resize {counted(len(patches), 'workload')}"] if patches else []
        if adopting := nodes_to_adopt(fleet, plan):
            steps.insert(0, f"adopt {counted(len(adopting), 'node')}")
    else:
        steps = [f"move {counted(len(action.moves), 'pod')}"]
    if gone:
        steps.append(f"replace {gone} with {new}" if new else f"remove {gone}")
    elif new:
        steps.append(f"add {new}")
    words = " and ".join(filter(None, (", ".join(steps[:-1]), steps[-1]))) if steps else "move pods"
    return words[0].upper() + words[1:]


class _Risks:
    def __init__(
        self, solved: Solved, patches: list[Patch], peak_cards: Mapping[str, float]
    ) -> None:
        self._fleet, self._plan, self._patches = solved.fleet, solved.answer.plan, patches
        fleet, state = self._fleet, solved.fleet.demand.snapshot.state
        self._nodes = fleet.nodes | {n: each.node for n, each in self._plan.draft.bought.items()}
        self._replicas = Counter(owner_of(state.pods[uid]) for uid in fleet.homes)
        on_offer = [machine.node for machine, _ in fleet.market.machines]
        self._safe = fleet.rules
        if fleet.terms.allow:
            self._safe = MoveRules(state, (), on_offer)
        gone = set(self._plan.draft.removed)
        planned = Counter(
            c.model for n, node in self._nodes.items() if n not in gone for c in node.cards
        )
        self._short = {m: peak for m, peak in peak_cards.items() if peak > planned[m] + 1e-6}

    def of(self, action: Action, uids: set[str]) -> Iterator[tuple[str, str]]:
        """`uids` are those of the pods that it restarts."""
        fleet, pods = self._fleet, self._fleet.demand.snapshot.state.pods
        if uids:
            yield LOW, f"It restarts {counted(len(uids), 'pod')}."
        if alone := sorted(pods[u].key for u in uids if self._replicas[owner_of(pods[u])] == 1):
            yield MEDIUM, f"Down while it restarts, as it has no other replica: {listed(alone, 3)}."
        if fleet.terms.allow:
            yield from self._allowed(action)
        models = {card.model for name in action.removed for card in fleet.nodes[name].cards}
        for model in sorted(models & self._short.keys()):
            held = f"{self._short[model]:,.0f} x {model}"
            yield MEDIUM, f"The period's peak held {held}, so an autoscaler must add nodes again."
        if action.kind == SHARE:
            yield from self._of_sharing()

    def _allowed(self, action: Action) -> Iterator[tuple[str, str]]:
        pods, allow = self._fleet.demand.snapshot.state.pods, self._fleet.terms.allow
        changed = [
            move.key
            for move in action.moves
            if not place_on(NodeState(self._nodes[move.node]), self._safe.request(pods[move.uid]))
        ]
        if changed:
            yield HIGH, f"On another model or architecture, or newly on spot: {listed(changed, 3)}."
        if SPREAD in allow and any(move.uid in self._safe.spreads for move in action.moves):
            yield MEDIUM, "Replicas may end in fewer zones, or on fewer nodes."

    def _of_sharing(self) -> Iterator[tuple[str, str]]:
        fleet = self._fleet
        if self._patches:
            yield MEDIUM, "A pod that outgrows its new size is evicted."
        if unproven := [each.size.name for each in self._patches if each.size.busy_percent is None]:
            yield HIGH, f"Unproven, as its use of compute was not measured: {listed(unproven, 3)}."
        adopting = set(nodes_to_adopt(fleet, self._plan))
        displaced = fleet.demand.displaced
        down = sorted(
            b.key
            for u, b in fleet.homes.items()
            if b.grants and b.node in adopting and u not in displaced
        )
        if down:
            yield MEDIUM, f"Down until its node has been adopted: {listed(down, 3)}."
