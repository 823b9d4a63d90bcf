"""The cheapest plan that any of the searches finds, and how far from the best it can be."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuctl.core.model.budget import WorkBudget
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.planner.bound import Loss, LowerBound, Relaxation
from gpuctl.planner.carry_out import FleetPlan, applied, carry_out
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.greedy import Trimmer, drain, drop_idle, move_displaced
from gpuctl.planner.market import Cap, taken_of_caps
from gpuctl.planner.matching import draft_of
from gpuctl.planner.model import Model, is_varied, relaxed_model, strict_model
from gpuctl.planner.patterns import pack
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.reserves import Reserves
from gpuctl.planner.simulation import Draft, Simulation
from gpuctl.planner.swaps import without_swaps
from gpuctl.planner.waiting import place_waiting

PLAN_STEPS = 6_000_000
_NEAR_ENOUGH, _MOST_VARIED_HOSTS = 1.005, 16
_STEPS_A_POD = 200
"""With less, the solver would be cut short before it had anything."""
_MOST_REPAIRS, _FEW_NODES, _SMALL_FLEET, _MOST_LOSSES, _MOST_HOSTS = 3, 40, 200, 6, 80


@dataclass(frozen=True)
class Limits:
    """What a plan must keep to."""

    max_moves: int | None = None
    spare_percent: int = 0
    survive: str | None = None
    steps: int = PLAN_STEPS
    """The solver's budget. Each lesser search has a part of it."""


@dataclass
class Answer:
    plan: FleetPlan
    greedy_hourly: float | None
    """None if the greedy search left out pods that the plan holds."""
    lower_bound: float = 0
    """For the pods that the plan holds."""
    too_small: bool = False
    """It is proved that no fleet within the caps holds all the pods that some node could take."""
    ran_out: bool = False
    steps: int = 0
    """The work that it took."""
    lost: dict[str, list[str]] = field(default_factory=dict)
    lacking_spare: Counter[str] = field(default_factory=Counter)
    """The last two are as in `Reserves`."""


class Search:
    def __init__(self, fleet: Fleet, limits: Limits, tell: Callable[[str], None]) -> None:
        self._fleet, self._limits, self._tell = fleet, limits, tell
        self._budgets: list[tuple[WorkBudget, int]] = []
        prices = (*fleet.prices.values(), *(each.price for each in fleet.offerings))
        self._caps = {cap: cap.most for price in prices for cap, _ in price.caps}

    def run(self, starts: Sequence[Draft] = ()) -> Answer:
        """`starts` are drafts that are worth a try."""
        limits = self._limits
        self._tell("packing greedily")
        plans = list(self._greedy())
        greedy = self._best(plans)
        possible = self._could_hold_more(greedy)
        plans += [plan for draft in starts for plan in self._settled(draft)]
        self._tell("proving a lower bound")
        wanted = self._placed(greedy) + possible
        bound = self._bound(wanted, greedy)
        if possible or greedy.over_caps or greedy.hourly > bound.hourly + 1e-9:
            plans += self._solved(greedy)
            plans += self._exchanged(self._best(plans), bound.hourly)
        best = self._best(plans)
        greedy_hourly = greedy.hourly if greedy.missing == best.missing else None
        answer = Answer(best, greedy_hourly, too_small=bound.hourly == math.inf)
        if (
            set(self._placed(answer.plan)) != set(wanted)
            or answer.plan.over_caps != greedy.over_caps
        ):
            bound = self._bound(self._placed(answer.plan), answer.plan)
        answer.lower_bound = bound.hourly
        if limits.spare_percent or limits.survive:
            self._tell("keeping room in reserve")
            answer = self._with_reserves(answer, plans[0])
        # Pods may stay on a node that they overbook, which no model allows for.
        answer.lower_bound = min(answer.lower_bound, answer.plan.hourly)
        return self._finished(answer)

    def run_briefly(self, starts: Sequence[Draft] = ()) -> Answer:
        """For the cost alone, from the best start. Only a small, plain fleet gets every search."""
        fleet, limits = self._fleet, self._limits
        pods = len(fleet.homes) + len(fleet.waiting)
        is_small = pods * _STEPS_A_POD <= limits.steps and not self._is_varied()
        begun = [carry_out(fleet, draft) for draft in starts]
        begun = [each for each in begun if self._allows(each[0])] or [self._unmoved()]
        first, sim = min(begun, key=lambda each: each[0].rank)
        plans, floor = [first], 0.0
        if is_small and not (first.over_caps or self._could_hold_more(first)):
            floor = self._bound(self._placed(first), first).hourly
            floor = floor if math.isfinite(floor) else 0
        searches: list[Callable[[], Iterable[FleetPlan]]] = [
            lambda: self._improved(sim, by_moves=False, floor=floor),
            lambda: self._solved(self._best(plans)) if is_small else (),
            lambda: self._afresh(floor) if is_small and starts else (),
            lambda: self._exchanged(self._best(plans), floor),
        ]
        for search in searches:
            if not floor or self._best(plans).hourly > floor + 1e-9:
                plans += search()
        answer = Answer(self._best(plans), None)
        if limits.spare_percent or limits.survive:
            answer = self._with_reserves(answer, self._unmoved()[0])
        return self._finished(answer)

    def _finished(self, answer: Answer) -> Answer:
        answer.ran_out = any(budget.ran_out for budget, _ in self._budgets)
        answer.steps = sum(steps - budget.steps_left for budget, steps in self._budgets)
        return answer

    def _budget(self, part: float) -> WorkBudget:
        steps = int(self._limits.steps * part)
        self._budgets.append((WorkBudget(steps), steps))
        return self._budgets[-1][0]

    def _placed(self, plan: FleetPlan) -> list[str]:
        return [booking.uid for booking in plan.bookings[plan.moves :]]

    def _could_hold_more(self, plan: FleetPlan) -> list[str]:
        """The pods that it leaves out, although some type of node would take them."""
        provisioner = Provisioner(Simulation(self._fleet)) if plan.unplaced else None
        return [uid for uid in plan.unplaced if provisioner and provisioner.holding(uid)]

    def _allows(self, plan: FleetPlan) -> bool:
        return self._limits.max_moves is None or plan.moves <= self._limits.max_moves

    def _best(self, plans: list[FleetPlan]) -> FleetPlan:
        return min(plans, key=lambda plan: (not self._allows(plan), plan.rank))

    def _greedy(self) -> Iterator[FleetPlan]:
        """The first moves only the pods that must, so some plan is nearly always allowed."""
        sim = self._started(by_age=False)
        unmoved = sim.draft()
        plan, sim = carry_out(self._fleet, unmoved)
        yield plan
        if plan.unplaced:  # then the order decides who runs
            yield carry_out(self._fleet, self._started(by_age=True).draft())[0]
        yield from self._improved(sim, by_moves=False)
        if self._limits.max_moves is not None or len(sim.present) <= _SMALL_FLEET:
            yield from self._improved(carry_out(self._fleet, unmoved)[1], by_moves=True)

    def _unmoved(self) -> tuple[FleetPlan, Simulation]:
        return carry_out(self._fleet, self._started(by_age=False).draft())

    def _afresh(self, floor: float) -> Iterator[FleetPlan]:
        plan, sim = self._unmoved()
        yield plan
        yield from self._improved(sim, by_moves=False, floor=floor)

    def _started(self, *, by_age: bool) -> Simulation:
        sim = Simulation(self._fleet)
        for uid, slot in self._fleet.placeholders.items():
            if sim.put_in(uid, slot):
                sim.note(uid)
        move_displaced(sim, None, Provisioner(sim))
        drop_idle(sim)
        place_waiting(sim, Provisioner(sim), by_age=by_age)
        return sim

    def _solved(self, greedy: FleetPlan) -> list[FleetPlan]:
        """The solver's plans. What it cannot take on is left as the greedy plan has it."""
        fleet, anchors = self._fleet, self._anchors(greedy)
        where = {uid: home.node for uid, home in fleet.homes.items()}
        where |= {booking.uid: booking.node for booking in greedy.bookings}

        def without(nodes: set[str]) -> Model:
            return strict_model(fleet, anchors, nodes, {u for u, n in where.items() if n in nodes})

        model, aside = without(set()), set[str]()
        # Pods that must stay may have made each node different.
        if len(model.hosts) > (_MOST_VARIED_HOSTS if model.is_varied else _MOST_HOSTS):
            model = without(aside := set(fleet.forced))
        plans = self._packed(model, greedy, aside)
        if not plans and self._limits.max_moves is not None:
            aside = fleet.forced | {where[uid] for uid in fleet.homes}
            plans = self._packed(without(aside), greedy, aside)
        return plans

    def _packed(self, model: Model, greedy: FleetPlan, aside: set[str]) -> list[FleetPlan]:
        fleet, old = self._fleet, greedy.draft
        taken = taken_of_caps(Counter(fleet.prices.get(n) or old.bought[n].price for n in aside))
        caps = {cap: max(most - taken.get(cap, 0), 0) for cap, most in self._caps.items()}
        if not (model.members and model.hosts):
            return []
        to_beat = greedy.hourly - sum(
            (fleet.prices.get(n) or old.bought[n].price).hourly for n in aside
        )
        if greedy.over_caps or self._could_hold_more(greedy):
            to_beat = math.inf
        if not (filled := pack(model, caps, self._budget(1), self._tell, to_beat)):
            return []
        self._tell("checking each pod on its card")
        new = draft_of(fleet, model, filled)
        draft = Draft(
            {name: offering for name, offering in old.bought.items() if name in aside} | new.bought,
            [name for name in new.removed if name not in aside],
            [assignment for assignment in old.assignments if assignment[1][0].node in aside]
            + new.assignments,
        )
        return list(self._settled(draft))

    def _settled(self, draft: Draft) -> Iterator[FleetPlan]:
        plan, sim = carry_out(self._fleet, draft)
        if self._allows(plan):
            yield plan
            yield from self._improved(sim, by_moves=False)

    def _improved(
        self, sim: Simulation, *, by_moves: bool, floor: float = 0
    ) -> Iterator[FleetPlan]:
        budget = self._budget(0.25)
        for _ in range(_MOST_REPAIRS):
            before = set(sim.present), len(sim.unplaced())
            place_waiting(sim, Provisioner(sim))
            Trimmer(sim, budget, self._limits.max_moves).trim(by_moves=by_moves, floor=floor)
            if (set(sim.present), len(sim.unplaced())) == before:
                return
            drafted = sim.hourly, len(sim.unplaced())
            plan, sim = carry_out(self._fleet, sim.draft())
            yield plan
            if (plan.hourly, len(plan.unplaced)) == drafted:
                return

    def _exchanged(self, plan: FleetPlan, lower_bound: float) -> list[FleetPlan]:
        """For pods of many sizes, where the solver finds little."""
        fleet = self._fleet
        if plan.hourly <= lower_bound * _NEAR_ENOUGH or self._limits.max_moves is not None:
            return []
        if not self._is_varied():
            return []
        sim = applied(fleet, plan)
        Trimmer(sim, self._budget(0.05), exchanges=True).trim(floor=lower_bound * _NEAR_ENOUGH)
        return [carry_out(fleet, sim.draft())[0]] if sim.hourly < plan.hourly else []

    def _is_varied(self) -> bool:
        fleet = self._fleet
        return is_varied(fleet, [u for u in (*fleet.homes, *fleet.waiting) if u not in fleet.fixed])

    def _anchors(self, plan: FleetPlan) -> dict[str, dict[str, str]]:
        nodes = self._fleet.nodes | {
            name: offering.node for name, offering in plan.draft.bought.items()
        }
        return {each.uid: nodes[each.node].labels for each in plan.bookings[plan.moves :]}

    def _loosened_caps(self, plan: FleetPlan) -> dict[Cap, float]:
        """A cap that pods which must stay already exceed is no cap."""
        gone, fleet = set(plan.draft.removed), self._fleet
        kept = taken_of_caps(Counter(fleet.prices[n] for n in fleet.nodes if n not in gone))
        return {cap: max(most, kept.get(cap, 0)) for cap, most in self._caps.items()}

    def _bound(self, waiting: list[str], plan: FleetPlan) -> LowerBound:
        model = relaxed_model(self._fleet, waiting)
        return Relaxation(model, self._loosened_caps(plan), self._budget(0.3)).bound()

    # Reserves.

    def _with_reserves(self, base: Answer, unmoved: FleetPlan) -> Answer:
        fleet, key, lower_bound = self._fleet, self._limits.survive, base.lower_bound
        sims = [carry_out(fleet, base.plan.draft)[1]]
        sims.append(carry_out(fleet, Draft(unmoved.draft.bought, [], unmoved.draft.assignments))[1])
        first = Reserves(sims[1], self._limits.spare_percent, key)
        first.build()
        greedy_hourly = sims[1].hourly
        values = {n.labels.get(key or "") for n in fleet.templates.ledger.nodes()} - {None}
        if key and key != HOSTNAME and len(values) <= _MOST_LOSSES:
            model = relaxed_model(fleet, self._placed(base.plan), key)
            relaxation = Relaxation(model, self._loosened_caps(base.plan), self._budget(0.3))
            bound = relaxation.bound(_losses(model, first.lost))
            if bound.counts is not None:
                lower_bound = max(lower_bound, bound.hourly)
                sims.insert(0, self._with_counts(model, bound.counts))
        answers: list[Answer] = []
        for sim in sims:
            if self._allows((answer := self._reinforced(sim, lower_bound)).plan):
                answers.append(answer)
                as_safe = sum(map(len, answer.lost.values())) <= sum(map(len, first.lost.values()))
                is_best = as_safe and answer.plan.hourly <= lower_bound + 1e-9
                if is_best and (not answer.plan.moves or len(sim.present) > _FEW_NODES):
                    break
        best = min(
            answers or [base],
            key=lambda each: (
                each.plan.rank[:3],
                sum(map(len, each.lost.values())),
                each.lacking_spare.total(),
                each.plan.rank,
            ),
        )
        best.greedy_hourly, best.too_small = greedy_hourly, base.too_small
        best.lower_bound = lower_bound
        return best

    def _with_counts(self, model: Model, counts: list[int]) -> Simulation:
        """With so many nodes of each class, as far as the pods allow."""
        sim, surplus = Simulation(self._fleet), list[str]()
        for host, count in zip(model.hosts, counts, strict=True):
            names = sorted(
                host.nodes, key=lambda n: (n not in self._fleet.forced, -len(sim.tenants(n)))
            )
            surplus += [name for name in names[count:] if name not in self._fleet.forced]
            for _ in range(count - len(names) if host.offering else 0):
                assert host.offering is not None
                sim.buy(host.offering)
        for name in surplus:
            if drain(sim, name, sim.open_rows(but=surplus)):
                sim.remove(name)
        place_waiting(sim, Provisioner(sim))
        return sim

    def _reinforced(self, sim: Simulation, lower_bound: float) -> Answer:
        limits = self._limits
        reserves = Reserves(sim, limits.spare_percent, limits.survive)
        reserves.build()
        Trimmer(sim, self._budget(0.3), limits.max_moves, reserves.hold).trim(floor=lower_bound)
        for repairs_left in reversed(range(_MOST_REPAIRS)):
            draft = without_swaps(self._fleet, sim.draft())
            plan, sim = carry_out(self._fleet, draft)
            reserves.move_to(sim, dict(zip(draft.bought, plan.draft.bought, strict=True)))
            before = set(sim.present)
            reserves.build(buys=bool(repairs_left))
            if set(sim.present) == before:
                break
        return Answer(plan, plan.hourly, lost=reserves.lost, lacking_spare=reserves.lacking_spare())


def _losses(model: Model, lost: dict[str, list[str]]) -> list[Loss]:
    losses = []
    for value in sorted({host.domain for host in model.hosts if host.domain is not None}):
        gone = set(lost.get(value, ()))
        demand = np.array(
            [sum(uid not in gone for uid in each) for each in model.members], np.int64
        )
        elsewhere = sum((host.most for host in model.hosts if host.domain != value), 0 * demand)
        losses.append((value, np.where(elsewhere > 0, demand, 0)))
    return losses


def unsteered_hourly(fleet: Fleet, plan: FleetPlan) -> float:
    """What the fleet comes to if its nodes are simply drained, and a scheduler spreads the pods."""
    sim = Simulation(fleet, "spread")
    for offering in plan.draft.bought.values():
        sim.buy(offering)
    rows = sim.open_rows(but=plan.draft.removed)
    move_displaced(sim, rows)
    for name in [name for name in plan.draft.removed if drain(sim, name, rows)]:
        sim.remove(name)
    place_waiting(sim, Provisioner(sim))
    return max(sim.hourly, plan.hourly)
