"""A plan as separate actions, each with its net saving, in an order that works."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from gpuctl.core.model.booking import Booking
from gpuctl.planner.carry_out import FleetPlan
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.simulation import Simulation
from gpuctl.report.holdings import pool_of

REMOVE, MOVE, SHARE, ADD = "remove", "move", "share", "add"
_SHARING, _RULED = object(), object()  # linked like nodes


@dataclass
class Action:
    """Add these nodes, make these moves in their order, and remove those nodes."""

    kind: str
    added: list[str] = field(default_factory=list)
    moves: list[Booking] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    hourly_saving: float = 0


class _Links:
    """Sets of things that depend on each other."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def root(self, thing: Hashable) -> Hashable:
        while (parent := self._parent.setdefault(thing, thing)) != thing:
            self._parent[thing] = self._parent[parent]
            thing = parent
        return thing

    def join(self, one: Hashable, other: Hashable) -> None:
        self._parent[self.root(one)] = self.root(other)


def actions_of(fleet: Fleet, plan: FleetPlan) -> list[Action]:
    """The largest saving first, and purchases for waiting pods last.

    Rules between pods can tie two moves in ways that their nodes do not show. So the order is
    tried out, and if it fails, fewer and larger actions are made.
    """
    for tied_by in ("nodes", "rules"):
        actions = _split(fleet, plan, tied_by)
        if sum(bool(each.moves) for each in actions) < 2 or _works(fleet, plan, actions):
            return actions
    return _split(fleet, plan, "everything")


def _split(fleet: Fleet, plan: FleetPlan, tied_by: str) -> list[Action]:
    links, demand, bought = _Links(), fleet.demand, plan.draft.bought
    moves, vacated = plan.bookings[: plan.moves], set[str]()
    for move in moves:
        source = fleet.homes[move.uid].node
        if move.node in bought or move.node in vacated:
            links.join(source, move.node)
        vacated.add(source)
        is_ruled = move.uid in fleet.rules.spreads or fleet.snapshot.state.rules.signature(move.uid)
        if tied_by == "everything" or (tied_by == "rules" and is_ruled):
            links.join(source, _RULED)
        if move.uid in demand.resized or not demand.adopting.isdisjoint((source, move.node)):
            links.join(source, _SHARING)
    for uid in demand.resized & fleet.homes.keys():
        links.join(fleet.homes[uid].node, _SHARING)
    for booking in plan.bookings[plan.moves :]:
        if booking.uid in demand.resized and booking.node in bought:
            links.join(booking.node, _SHARING)

    parts: dict[Hashable, Action] = defaultdict(lambda: Action(REMOVE))
    if demand.resized or demand.adopting.difference(plan.draft.removed):
        parts[links.root(_SHARING)].kind = SHARE
    for name, offering in bought.items():
        parts[links.root(name)].added.append(name)
        parts[links.root(name)].hourly_saving -= offering.price.hourly
    for move in moves:
        parts[links.root(fleet.homes[move.uid].node)].moves.append(move)
    for name in sorted(plan.draft.removed):
        parts[links.root(name)].removed.append(name)
        parts[links.root(name)].hourly_saving += fleet.prices[name].hourly

    merged: dict[Hashable, Action] = {}
    for part in parts.values():
        if part.kind != SHARE:
            part.kind = (
                MOVE
                if part.moves and (part.removed or part.added)
                else REMOVE
                if part.removed
                else ADD
            )
        gone = frozenset((fleet.prices[n].type, pool_of(fleet.nodes[n])) for n in part.removed)
        # Moves that only make room for waiting pods go with the purchases for them.
        whole = merged.setdefault((part.kind, gone), Action(part.kind))
        whole.added += part.added
        whole.moves += part.moves
        whole.removed += part.removed
        whole.hourly_saving += part.hourly_saving
    position = {move.uid: number for number, move in enumerate(moves)}
    for action in merged.values():
        action.moves.sort(key=lambda move: position[move.uid])
    return sorted(
        merged.values(), key=lambda each: (each.kind == ADD, -round(each.hourly_saving, 6))
    )


def _works(fleet: Fleet, plan: FleetPlan, actions: list[Action]) -> bool:
    sim = Simulation(fleet)
    for action in actions:
        for name in action.added:
            sim.buy(plan.draft.bought[name], name)
        for move in action.moves:
            if not sim.put_in(move.uid, sim.slot_of(move)):
                return False
            sim.note(move.uid)
        for name in action.removed:
            sim.remove(name)
    return True
