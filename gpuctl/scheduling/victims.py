"""Finding room for a whole workload by evictions, whatever entitles it to them.

A group's surplus members go singly or by segments, and its minimum goes whole. No queue loses its
guarantee.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from msgspec.structs import replace

from gpuctl.core.allocator.holdings import PART, ROW
from gpuctl.core.allocator.least_loss import GONE, STAYS, Choice, Harm, least_loss
from gpuctl.core.allocator.placement import Candidates, named_rows
from gpuctl.core.allocator.preemption import Preemption, Victims
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.request import Request
from gpuctl.objects.gpuqueues import CARD
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.arranging import Arranging
from gpuctl.scheduling.choose import bounded
from gpuctl.scheduling.costs import least_cost
from gpuctl.scheduling.domains import Domains, largest_first
from gpuctl.scheduling.gang import Packer
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound, Line
from gpuctl.scheduling.ranks import as_seen_by
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import RESTART_S, Figures, tier
from gpuctl.scheduling.workloads import Plan, Workload

LOWEST = -(2.0**40)
"""The tier of a victim that has nothing more to lose, below that of any priority."""
_STEPS, _STEPS_PER_MEMBER = 20_000, 1_000
_DOMAINS_COMPARED, _DOMAINS_TRIED = 6, 16
_PRUNING_PLACEMENTS = 2048


def units(state: ClusterState, victims: Iterable[Booking]) -> list[list[Booking]]:
    """The victims and all that must go with them, in the sets that go together.

    Single pods come first, a group's surplus pods and segments among them, and then the minimums.
    """
    singles, by_group = list[list[Booking]](), dict[Group, dict[str, Booking]]()
    for victim in victims:
        group = state.groups.of(victim.uid)
        if group and group.is_gang and victim.uid not in group.absent:
            by_group.setdefault(group, {})[victim.uid] = victim
        else:
            singles.append([victim])
    minimums: list[list[Booking]] = []
    for group, chosen in by_group.items():
        spare, minimum = group.losing(chosen)
        for sets, found in ((spare, singles), ([minimum] if minimum else [], minimums)):
            for uids in sets:
                held = (chosen.get(uid) or group.members[uid].held for uid in uids)
                found.append(list(filter(None, held)))
    return singles + minimums


def _ended_groups(state: ClusterState, sets: Sequence[Sequence[Booking]]) -> set[Group]:
    """Those that lose their minimum with these sets, and not only a segment."""
    lost = defaultdict[Group, list[str]](list)
    for unit in sets:
        if (group := state.groups.of(unit[0].uid)) and (len(unit) > 1 or group.roster):
            lost[group] += (each.uid for each in unit)
    return {group for group, uids in lost.items() if not (group.roster and group.can_spare(uids))}


def spares_guarantees(
    state: ClusterState,
    sets: Iterable[Sequence[Booking]],
    running: Mapping[Line, int],
    namespace: str,
    *,
    straddles: bool,
) -> bool:
    """Whether every queue but the namespace's own and those above it has borrowed all it loses.

    With `straddles`, the last set that a queue loses need only be borrowed in part, so that one
    large job cannot squat. `running` is what the queues' running pods use, with these among them.
    """
    queues = state.queues
    own = {each.name for each in queues.lineage(namespace)}
    lost, largest = Counter[Line](), Counter[Line]()
    for unit in sets if queues else ():
        costs = Counter[Line]()
        for victim in unit:
            costs.update(queues.guaranteed_costs(victim))
        lost += costs
        largest |= costs
    for line, amount in lost.items():
        left, guaranteed = running[line] - amount, queues.quota(line).guaranteed
        is_enough = left >= guaranteed or (straddles and left + largest[line] > guaranteed)
        if not is_enough and line[0] not in own:
            return False
    return True


class Clearing:
    """One search. It takes the members one at a time, and a subclass says who may be evicted."""

    def __init__(self, state: ClusterState, workload: Workload, bound: Bound) -> None:
        self.state, self.workload, self.now_s = state, workload, state.wall_s()
        self.budget = WorkBudget(_STEPS + _STEPS_PER_MEMBER * workload.core.least)
        self.running = state.queues.running.copy()
        self.own_group = state.groups.of(workload.requests[0].uid)
        self._bound = bound
        self._evicted: list[Booking] = []  # for the members so far

    def tiers(self, figures: Figures) -> Floats:
        """By entry: its tier as a victim, or `GONE`, or `STAYS`."""
        raise NotImplementedError

    def permits(self, sets: list[list[Booking]]) -> bool:
        """Whether all of these may be evicted together."""
        raise NotImplementedError

    def is_gone(self, pod: PodState) -> bool:
        """Whether it counts as having left. `tiers` must agree."""
        return pod.leaving

    def losses(self, figures: Figures) -> Floats:
        """By entry, about what `harm` counts."""
        work = figures.weight * np.maximum(self.now_s - figures.began_s, 0)
        return (work + RESTART_S) * figures.fellows

    def harm(self, victims: Iterable[Booking]) -> Harm:
        state, tenants, top, loss = self.state, self.state.tenants, GONE, 0.0
        sets = units(state, victims)
        whole = _ended_groups(state, sets)
        for victim in (victim for unit in sets for victim in unit):
            pod, group = state.pods[victim.uid], state.groups.of(victim.uid)
            if pod.leaving:
                top, loss = max(top, LOWEST), loss + RESTART_S
                continue
            is_surplus = group is not None and group.is_surplus(pod.uid)
            stake = tenants.stake(pod, is_surplus=is_surplus and group not in whole)
            top = max(top, tier(victim.priority, stake))
            loss += (
                tenants.weight(pod, victim, stake) * max(self.now_s - pod.began_s, 0) + RESTART_S
            )
        return top, loss

    def harm_with(self, victims: Iterable[Booking]) -> Harm:
        """That of these victims, together with those of the members so far."""
        return self.harm((*self._evicted, *victims))

    def run(self, nodes: Candidates | None) -> Plan | None:
        """The least harmful plan that was found. The ledger is left as it was."""
        with as_seen_by(self.state, self.workload):
            if self.workload.is_single:
                return self._in(nodes)
            scopes = Domains(self.state, self.workload, nodes).roomiest_first()
            plans = (self._in(each) for each in scopes if not self.budget.ran_out)
            found = islice(filter(None, plans), _DOMAINS_COMPARED)
            best = min(found, key=lambda plan: self.harm(plan.evictions), default=None)
            return best and self._pruned(best)

    def for_one(self, request: Request, nodes: Sequence[str] | None) -> Preemption | None:
        """The victims on one node that make room for one member."""
        return self.search(request, nodes)

    def search(
        self, request: Request, nodes: Sequence[str] | None, ceiling: float = math.inf
    ) -> Preemption | None:
        state, figures = self.state, self.state.tenants.figures()
        tiers = self.tiers(figures)
        tiers[tiers > ceiling] = math.inf
        if self.own_group is not None:
            own = (uid for uid, pod in self.own_group.members.items() if not self.is_gone(pod))
            tiers[state.tenants.holdings.entries(own)] = math.inf
        before = self.harm(self._evicted)

        def harm(victims: Victims) -> Harm:
            top, loss = self.harm_with(victims) if victims else before
            return top, loss - before[1]

        is_ruled = state.rules.signature(request.uid) is not None
        return least_loss(
            state.tenants.holdings,
            request,
            state.policies.for_request(request),
            named_rows(state.ledger.table(), nodes),
            Choice(tiers, self.losses(figures), harm, self.permitted, before[0]),
            (lambda: state.rules.judge(request.uid).excluded) if is_ruled else None,
            self.budget,
        )

    def permitted(self, victims: Victims) -> bool:
        return self.permits(units(self.state, (*self._evicted, *victims)))

    def _in(self, scope: Candidates | None) -> Plan | None:
        state, workload, self._evicted = self.state, self.workload, []
        packer = None if workload.is_single else Packer(state, workload, self._bound)
        unknown: dict[str, tuple[Unknown, ...]] = {}
        evicted_before: dict[str, int] = {}

        def put(request: Request, nodes: Candidates | None) -> Booking | None:
            verdict, evicted_before[request.uid] = (
                state.rules.judge(request.uid),
                len(self._evicted),
            )
            booking = packer.put(request, nodes) if packer else None
            if booking is None and verdict.refusal is None:
                booking = self._evict_for(request, workload.nodes_for(request, nodes))
            if booking and verdict.unknown:
                unknown[request.uid] = verdict.unknown
            return booking

        def undo(uid: str) -> None:
            del self._evicted[evicted_before[uid] :]
            unknown.pop(uid, None)

        # Nobody is evicted for a member that the group can start without.
        if workload.quorum is not None and packer is not None:
            bookings = Arranging(state, workload, put, undo, self._easiest).fill(scope, more=False)
        else:
            bookings = []
            with state.ledger.trial():
                for request in sorted(smallest(workload), key=largest_first):
                    if (booking := put(request, scope)) is None:
                        return None
                    state.ledger.book(booking)
                    bookings.append(booking)
        return Plan(tuple(bookings), tuple(self._evicted), unknown) if bookings else None

    def _easiest(self, part: Workload, nodes: Candidates | None) -> Iterator[Candidates | None]:
        """The domains for a role or a segment, those with the least to lose first."""
        state, figures = self.state, self.state.tenants.figures()
        columns, tiers = state.tenants.holdings.columns, self.tiers(figures)
        may_go = (tiers < STAYS) & (columns[ROW] >= 0)
        costs = (least_cost(part.requests[0].shape, kind) for kind in state.queues.kinds())
        cards_each = min(filter(None, costs), default=CARD) / CARD
        gains = (figures.cards * columns[PART])[may_go] / cards_each
        rows = columns[ROW][may_go].astype(np.int64)
        domains = Domains(state, part, nodes).easiest_first(part.least, rows, tiers[may_go], gains)
        return islice(domains, _DOMAINS_TRIED)

    def _evict_for(self, request: Request, nodes: Sequence[str] | None) -> Booking | None:
        found: list[Preemption | None] = []

        def search(narrowed: Request) -> Placement | None:
            found.append(last := self.for_one(narrowed, nodes))
            return last.placement if last else None

        if bounded(self.state, request, self._bound, search) is None or found[-1] is None:
            return None
        for unit in units(self.state, (*self._evicted, *found[-1].victims)):
            self._evicted += [each for each in unit if self.state.ledger.release(each.uid)]
        return Booking.of(request, found[-1].placement)

    def _pruned(self, plan: Plan) -> Plan:
        """Spare the victims that a later member's have made needless, the dearest first."""
        state, chosen = self.state, {booking.uid for booking in plan.bookings}
        requests = tuple(each for each in self.workload.requests if each.uid in chosen)
        workload = self.workload.only(requests)
        nodes = Candidates(dict.fromkeys(each.node for each in (*plan.bookings, *plan.evictions)))
        gone = [pod.uid for node in nodes for pod in state.on(node) if self.is_gone(pod)]
        dearest = sorted(units(state, plan.evictions), key=self.harm, reverse=True)
        for unit in dearest[: _PRUNING_PLACEMENTS // len(requests)] if len(dearest) > 1 else ():
            fewer = tuple(each for each in plan.evictions if each not in unit)
            if sum(map(len, units(state, fewer))) > len(fewer):
                continue  # its group goes whole all the same
            with state.ledger.trial():
                for uid in (*gone, *(each.uid for each in fewer)):
                    state.ledger.release(uid)
                if packed := admit(state, workload, nodes, self._bound):
                    plan = replace(packed, evictions=fewer)
        return plan


def smallest(workload: Workload) -> list[Request]:
    """The members that it needs, if it can do without some."""
    core = workload.core
    return sorted(core.requests, key=largest_first, reverse=True)[: core.least]


def within_budgets(state: ClusterState, victims: Collection[Booking]) -> bool:
    return state.disruptions.allow([state.pods[each.uid] for each in victims])
