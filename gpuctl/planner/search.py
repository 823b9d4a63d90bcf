"""The cheapest plan that any of the searches finds, and how far from the best it can be."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from gpuctl.core.model.budget import WorkBudget
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.planner.bound import Bound, Loss, Relaxation
from gpuctl.planner.carry_out import Plan, carry_out
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.greedy import Shop, Trimmer, drop_idle, evacuate, house_waiting
from gpuctl.planner.matching import draft_of
from gpuctl.planner.model import Model, relaxed_model, strict_model
from gpuctl.planner.patterns import pack
from gpuctl.planner.prices import Price
from gpuctl.planner.reserves import Reserves
from gpuctl.planner.site import Draft, Site

PLAN_STEPS = 6_000_000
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
    plan: Plan
    greedy_hourly: float | None
    """None if the greedy search left out pods that the plan holds."""
    lower_bound: float = 0
    """For the pods that the plan holds."""
    too_small: bool = False
    """It is proved that no fleet within the caps holds all the pods that some node could take."""
    ran_out: bool = False
    lost: dict[str, list[str]] = field(default_factory=dict)
    lacking_spare: Counter[str] = field(default_factory=Counter)
    """The last two are as in `Reserves`."""


class Search:
    def __init__(self, fleet: Fleet, limits: Limits, tell: Callable[[str], None]) -> None:
        self._fleet, self._limits, self._tell = fleet, limits, tell
        self._budgets: list[WorkBudget] = []
        self._caps = {
            price: price.max_nodes for price in fleet.prices.values() if price.max_nodes is not None
        }

    def run(self, starts: Sequence[Draft] = ()) -> Answer:
        """`starts` are drafts that are worth a try."""
        fleet, limits = self._fleet, self._limits
        self._tell("packing greedily")
        plans = list(self._greedy())
        greedy = self._best(plans)
        shop = Shop(Site(fleet)) if greedy.unplaced else None
        possible = [uid for uid in greedy.unplaced if shop and shop.holding(uid)]
        plans += [plan for draft in starts for plan in self._settled(draft)]
        self._tell("proving a lower bound")
        wanted = self._placed(greedy) + possible
        bound = self._bound(wanted, greedy)
        if possible or greedy.over_caps or greedy.hourly > bound.hourly + 1e-9:
            plans += self._solved(greedy)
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
        answer.ran_out = any(budget.ran_out for budget in self._budgets)
        return answer

    def _budget(self, part: float) -> WorkBudget:
        self._budgets.append(WorkBudget(int(self._limits.steps * part)))
        return self._budgets[-1]

    def _placed(self, plan: Plan) -> list[str]:
        return [booking.uid for booking in plan.bookings[plan.moves :]]

    def _allows(self, plan: Plan) -> bool:
        return self._limits.max_moves is None or plan.moves <= self._limits.max_moves

    def _best(self, plans: list[Plan]) -> Plan:
        return min(filter(self._allows, plans), key=attrgetter("rank"))

    def _greedy(self) -> Iterator[Plan]:
        """The first moves no pod, so some plan is always within the limits."""
        site = Site(self._fleet)
        drop_idle(site)
        house_waiting(site, Shop(site))
        unmoved = site.draft()
        plan, site = carry_out(self._fleet, unmoved)
        yield plan
        yield from self._improved(site, by_moves=False)
        if self._limits.max_moves is not None or len(site.present) <= _SMALL_FLEET:
            yield from self._improved(carry_out(self._fleet, unmoved)[1], by_moves=True)

    def _solved(self, greedy: Plan) -> list[Plan]:
        """The solver's plans. What it cannot take on is left as the greedy plan has it."""
        fleet, anchors = self._fleet, self._anchors(greedy)
        where = {uid: home.node for uid, home in fleet.homes.items()}
        where |= {booking.uid: booking.node for booking in greedy.bookings}

        def without(nodes: set[str]) -> Model:
            return strict_model(fleet, anchors, nodes, {u for u, n in where.items() if n in nodes})

        model, aside = without(set()), set[str]()
        if len(model.hosts) > _MOST_HOSTS:  # pods that must stay have made each node different
            model = without(aside := set(fleet.forced))
        plans = self._packed(model, greedy, aside)
        if not plans and self._limits.max_moves is not None:
            aside = fleet.forced | {where[uid] for uid in fleet.homes}
            plans = self._packed(without(aside), greedy, aside)
        return plans

    def _packed(self, model: Model, greedy: Plan, aside: set[str]) -> list[Plan]:
        fleet, old = self._fleet, greedy.draft
        taken = Counter(fleet.prices.get(name) or old.bought[name].price for name in aside)
        caps = {price: max(most - taken[price], 0) for price, most in self._caps.items()}
        if not (model.members and model.hosts):
            return []
        if not (filled := pack(model, caps, self._budget(1), self._tell)):
            return []
        self._tell("checking each pod on its card")
        new = draft_of(fleet, model, filled)
        draft = Draft(
            {name: offer for name, offer in old.bought.items() if name in aside} | new.bought,
            [name for name in new.removed if name not in aside],
            [wish for wish in old.wishes if wish[1][0].node in aside] + new.wishes,
        )
        return list(self._settled(draft))

    def _settled(self, draft: Draft) -> Iterator[Plan]:
        plan, site = carry_out(self._fleet, draft)
        if self._allows(plan):
            yield plan
            yield from self._improved(site, by_moves=False)

    def _improved(self, site: Site, *, by_moves: bool) -> Iterator[Plan]:
        budget = self._budget(0.25)
        for _ in range(_MOST_REPAIRS):
            before = set(site.present), len(site.unplaced())
            house_waiting(site, Shop(site))
            Trimmer(site, budget, self._limits.max_moves).trim(by_moves=by_moves)
            if (set(site.present), len(site.unplaced())) == before:
                return
            drafted = site.hourly, len(site.unplaced())
            plan, site = carry_out(self._fleet, site.draft())
            yield plan
            if (plan.hourly, len(plan.unplaced)) == drafted:
                return

    def _anchors(self, plan: Plan) -> dict[str, dict[str, str]]:
        nodes = self._fleet.nodes | {name: offer.node for name, offer in plan.draft.bought.items()}
        return {each.uid: nodes[each.node].labels for each in plan.bookings[plan.moves :]}

    def _loosened_caps(self, plan: Plan) -> dict[Price, int]:
        """A cap that pods which must stay already exceed is no cap."""
        gone, fleet = set(plan.draft.removed), self._fleet
        kept = Counter(fleet.prices[name] for name in fleet.nodes if name not in gone)
        return {price: max(most, kept[price]) for price, most in self._caps.items()}

    def _bound(self, waiting: list[str], plan: Plan) -> Bound:
        model = relaxed_model(self._fleet, waiting)
        return Relaxation(model, self._loosened_caps(plan), self._budget(0.3)).bound()

    # Reserves.

    def _with_reserves(self, base: Answer, unmoved: Plan) -> Answer:
        fleet, key, lower_bound = self._fleet, self._limits.survive, base.lower_bound
        sites = [carry_out(fleet, base.plan.draft)[1]]
        sites.append(carry_out(fleet, Draft(unmoved.draft.bought, [], unmoved.draft.wishes))[1])
        first = Reserves(sites[1], self._limits.spare_percent, key)
        first.build()
        greedy_hourly = sites[1].hourly
        values = {n.labels.get(key or "") for n in fleet.showroom.ledger.nodes()} - {None}
        if key and key != HOSTNAME and len(values) <= _MOST_LOSSES:
            model = relaxed_model(fleet, self._placed(base.plan), key)
            relaxation = Relaxation(model, self._loosened_caps(base.plan), self._budget(0.3))
            bound = relaxation.bound(_losses(model, first.lost))
            if bound.counts is not None:
                lower_bound = max(lower_bound, bound.hourly)
                sites.insert(0, self._site_of(model, bound.counts))
        answers: list[Answer] = []
        for site in sites:
            if self._allows((answer := self._reinforced(site, lower_bound)).plan):
                answers.append(answer)
                as_safe = sum(map(len, answer.lost.values())) <= sum(map(len, first.lost.values()))
                is_best = as_safe and answer.plan.hourly <= lower_bound + 1e-9
                if is_best and (not answer.plan.moves or len(site.present) > _FEW_NODES):
                    break
        best = min(
            answers,
            key=lambda each: (
                each.plan.rank[:2],
                sum(map(len, each.lost.values())),
                each.lacking_spare.total(),
                each.plan.rank,
            ),
        )
        best.greedy_hourly, best.too_small = greedy_hourly, base.too_small
        best.lower_bound = lower_bound
        return best

    def _site_of(self, model: Model, counts: list[int]) -> Site:
        """With so many nodes of each class, as far as the pods allow."""
        site, surplus = Site(self._fleet), list[str]()
        for host, count in zip(model.hosts, counts, strict=True):
            names = sorted(
                host.nodes, key=lambda n: (n not in self._fleet.forced, -len(site.tenants(n)))
            )
            surplus += [name for name in names[count:] if name not in self._fleet.forced]
            for _ in range(count - len(names) if host.offer else 0):
                assert host.offer is not None
                site.buy(host.offer)
        for name in surplus:
            if evacuate(site, name, site.open_rows(but=surplus)):
                site.remove(name)
        house_waiting(site, Shop(site))
        return site

    def _reinforced(self, site: Site, lower_bound: float) -> Answer:
        limits = self._limits
        reserves = Reserves(site, limits.spare_percent, limits.survive)
        reserves.build()
        Trimmer(site, self._budget(0.3), limits.max_moves, reserves.hold).trim(floor=lower_bound)
        for repairs_left in reversed(range(_MOST_REPAIRS)):
            draft = site.draft()
            plan, site = carry_out(self._fleet, draft)
            reserves.move_to(site, dict(zip(draft.bought, plan.draft.bought, strict=True)))
            before = set(site.present)
            reserves.build(buys=bool(repairs_left))
            if set(site.present) == before:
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
        losses.append((value, demand * (elsewhere > 0)))
    return losses


def unsteered_hourly(fleet: Fleet, plan: Plan) -> float:
    """What the fleet comes to if its nodes are simply drained, and a scheduler spreads the pods."""
    site = Site(fleet, "spread")
    for offer in plan.draft.bought.values():
        site.buy(offer)
    rows = site.open_rows(but=plan.draft.removed)
    for name in [name for name in plan.draft.removed if evacuate(site, name, rows)]:
        site.remove(name)
    house_waiting(site, Shop(site))
    return max(site.hourly, plan.hourly)
