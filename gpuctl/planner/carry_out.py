"""From a draft to a plan: every move is made once, in order, by the real allocator and rules.

The order is the operator's: add nodes, move pods, remove nodes, and let the waiting pods in. What
does not work as drafted goes elsewhere or stays, so the result holds even if the draft does not.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import dropwhile

from gpuctl.core.model.booking import Booking
from gpuctl.planner.fleet import Fleet, Slot, Urgency
from gpuctl.planner.greedy import drain, move_displaced
from gpuctl.planner.market import Cap
from gpuctl.planner.simulation import Assignment, Draft, Simulation
from gpuctl.planner.swaps import without_swaps
from gpuctl.planner.waiting import place_waiting


@dataclass(frozen=True)
class FleetPlan:
    """A fleet that has been shown to hold its pods."""

    draft: Draft
    """The nodes that come and go, and where each pod has gone."""
    bookings: list[Booking]
    """In order: the moves, and then the pods that waited."""
    moves: int
    hourly: float
    unplaced: list[str]
    stranded: int
    """The pods that had to move, and found no place. Such a plan cannot be carried out."""
    over_caps: dict[Cap, float]
    buys_over_cap: bool
    missing: tuple[tuple[Urgency, int], ...]
    """Each urgency that has unplaced pods, the greatest first, and how many."""
    passed_over: int
    """How many placed pods came after one that is left out."""

    @property
    def rank(self) -> tuple[object, ...]:
        """Less is better."""
        size = round(self.hourly, 6), self.passed_over, self.moves, len(self.draft.bought)
        excess = sum(self.over_caps.values())
        return self.stranded, self.buys_over_cap, self.missing, excess, *size


def carry_out(fleet: Fleet, draft: Draft) -> tuple[FleetPlan, Simulation]:
    """The plan, and the cluster as it leaves it."""
    sim, draft = Simulation(fleet), without_swaps(fleet, draft)
    names = {name: sim.buy(offering) for name, offering in draft.bought.items()}
    assignments = [
        (list(uids), [slot._replace(node=names.get(slot.node, slot.node)) for slot in slots])
        for uids, slots in draft.assignments
    ]
    removed = set(draft.removed)
    # Those that leave a node that stays go first, since they make room for the others.
    while _move(sim, assignments, removed) or _move(sim, assignments, set()):
        pass
    rows = sim.open_rows(but=removed)
    move_displaced(sim, rows)
    empty = [n for n in draft.removed if not sim.tenants(n) or drain(sim, n, rows)]
    for name in empty:
        sim.remove(name)
    while _let_in(sim, assignments):
        pass
    place_waiting(sim, None)
    return plan_of(sim), sim


def applied(fleet: Fleet, plan: FleetPlan) -> Simulation:
    """The cluster as a plan leaves it, with nothing checked again."""
    sim = Simulation(fleet)
    for name, offering in plan.draft.bought.items():
        sim.buy(offering, name)
    for booking in plan.bookings:
        sim.ledger.book(booking)
        sim.note(booking.uid)
    for name in plan.draft.removed:
        sim.remove(name)
    return sim


def _move(sim: Simulation, assignments: list[Assignment], passed_over: set[str]) -> bool:
    """Make what moves can be made, but none off these nodes. Returns whether there was one."""
    homes, before = sim.fleet.homes, len(sim.moved)
    leaving = [
        deque(
            u
            for u in uids
            if u in homes and homes[u].node not in passed_over and u not in sim.moved
        )
        for uids, _ in assignments
    ]
    queue = deque(
        (n, slot) for n, (_, slots) in enumerate(assignments) if leaving[n] for slot in slots
    )
    blocked: dict[str, list[tuple[int, Slot]]] = defaultdict(list)
    while queue:
        number, slot = queue.popleft()
        if not (pods := leaving[number]):
            continue
        if sim.put_in(pods[0], slot):
            uid = pods.popleft()
            sim.note(uid)
            assignments[number][1].remove(slot)
            if uid not in sim.moved:  # it was there already
                assignments[number][0].remove(uid)
            queue.extend(blocked.pop(homes[uid].node, ()))
        else:
            pods.rotate(-1)
            blocked[slot.node].append((number, slot))
    return len(sim.moved) > before


def _let_in(sim: Simulation, assignments: list[Assignment]) -> bool:
    before = len(sim.placed)
    for uids, slots in assignments:
        pods = deque(u for u in uids if u not in sim.fleet.homes and u not in sim.placed)
        for slot in list(slots):
            if pods and sim.put_in(pods[0], slot):
                sim.note(pods.popleft())
                slots.remove(slot)
    return len(sim.placed) > before


def plan_of(sim: Simulation) -> FleetPlan:
    """Only for a simulation in which no pod has moved twice."""
    draft, unplaced = sim.draft(), sim.unplaced()
    over = sim.over_caps()
    urgencies = Counter(sim.fleet.urgency[uid] for uid in unplaced)
    return FleetPlan(
        draft,
        list(filter(None, map(sim.ledger.booking, sim.placed))),
        len(sim.moved),
        sim.hourly,
        unplaced,
        len(sim.fleet.demand.displaced - sim.moved),
        over,
        any(cap in over for each in draft.bought.values() for cap, _ in each.price.caps),
        tuple(sorted(urgencies.items(), reverse=True)),
        sum(uid in sim.placed for uid in dropwhile(sim.placed.__contains__, sim.fleet.waiting)),
    )
