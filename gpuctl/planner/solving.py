"""From a demand to its plan: the steps that come before the search, and after it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuctl.planner import traces
from gpuctl.planner.carry_out import FleetPlan, carry_out
from gpuctl.planner.demand import Demand
from gpuctl.planner.fleet import Fleet, Terms
from gpuctl.planner.market import Market
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.search import Answer, Limits, Search
from gpuctl.planner.simulation import Draft, Simulation
from gpuctl.planner.waiting import place_waiting

Tell = Callable[[str], None]


class Solved(NamedTuple):
    fleet: Fleet
    answer: Answer


def fleet_of(demand: Demand, market: Market, terms: Terms) -> Fleet:
    """With the placeholders for which today's nodes have room beside the waiting pods."""
    fleet = Fleet(demand, market, terms)
    if demand.standby:
        sim = Simulation(fleet)
        place_waiting(sim, None)
        full, kept = set(), {}
        for uid in fleet.largest_first(demand.standby):
            if (key := sim.equivalence_class(uid)) not in full and sim.place(uid, sim.open_rows()):
                booking = sim.ledger.booking(uid)
                assert booking is not None
                kept[uid] = sim.slot_of(booking)
            else:
                full.add(key)
        fleet.keep_room(kept)
    return fleet


def fleet_like(fleet: Fleet, demand: Demand | None = None, terms: Terms | None = None) -> Fleet:
    """Another form of the question. It keeps room for the same placeholders."""
    other = Fleet(demand or fleet.demand, fleet.market, terms or fleet.terms)
    other.keep_room(fleet.kept_for)
    return other


def solve(
    fleet: Fleet, limits: Limits, tell: Tell, starts: Sequence[Solved] = (), *, proves: bool = True
) -> Solved:
    """`starts` are for other forms of the question. Unless it `proves`, its bound is 0."""
    drafts = [_carried_over(each.answer.plan, fleet) for each in starts]
    search = Search(fleet, limits, tell)
    answer = search.run(drafts) if proves else search.run_briefly(drafts)
    if fleet.demand.other_moments:
        answer.plan = _holding_the_trace(fleet, answer.plan)
    return Solved(fleet, answer)


def _carried_over(plan: FleetPlan, after: Fleet) -> Draft:
    """The plan's draft, with each purchase as the other fleet offers it."""
    offerings = {each.key: each for each in after.offerings if each.for_sale}
    bought = {}
    for name, offering in plan.draft.bought.items():
        same = offerings.get(offering.key) or after.offering_of.get(offering.like or "")
        if same and same.for_sale:
            bought[name] = same
    known = {*after.homes, *after.waiting}
    removed = [name for name in plan.draft.removed if name not in after.forced]
    assignments = [(uids, slots) for uids, slots in plan.draft.assignments if uids[0] in known]
    return Draft(bought, removed, assignments)


def _holding_the_trace(fleet: Fleet, plan: FleetPlan) -> FleetPlan:
    """Follow a trace on the fleet for its busiest moment, and add what any other moment lacks."""
    plan, sim = carry_out(fleet, plan.draft)
    timeline, provisioner = traces.events(fleet.snapshot), Provisioner(sim)
    planned = {uid: sim.slot_of(b) for *_, uid in timeline if (b := sim.ledger.release(uid))}
    for _, starts, uid in timeline:
        if not starts:
            sim.ledger.release(uid)
        elif not (uid in planned and sim.place_in(uid, planned[uid])) and not sim.place(
            uid, sim.open_rows()
        ):
            provisioner.provision(uid, 1, sim.place)
    bought = {name: sim.offering_of[name] for name in sim.present if name not in fleet.nodes}
    removed = [name for name in fleet.nodes if name not in sim.present]
    return carry_out(fleet, replace(plan.draft, bought=bought, removed=removed))[0]
