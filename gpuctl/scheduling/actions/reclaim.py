"""Taking a queue's guarantee back from borrowers.

Victims that can go at once are sought first. Only if none would do are those considered that may
delay: by a minimum run time, a disruption budget or a long grace period. But a few minutes' wait
for a young borrower is better than the loss of an old one's hours.
"""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from gpuctl.core.allocator.least_loss import GONE, STAYS
from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.booking import Booking
from gpuctl.objects import names
from gpuctl.objects.gpuqueues import CARD, GpuQueue
from gpuctl.scheduling.actions.claim import Claim
from gpuctl.scheduling.decisions import Cause, Victim
from gpuctl.scheduling.pods import STUCK_S, PodState, Stop
from gpuctl.scheduling.quotas import Bound, Line
from gpuctl.scheduling.ranks import as_seen_by
from gpuctl.scheduling.reservations import PROMPT_S, SLOW_CLAIM, SOON_S
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import Figures
from gpuctl.scheduling.victims import LOWEST, Clearing, spares_guarantees, units, within_budgets
from gpuctl.scheduling.workloads import NoPlan, Plan, Workload

PATIENCE_S = SOON_S
"""A borrower has gone by then. With the time that a pod takes to be bound, it is ten minutes."""
_THRIFT_S = 300.0  # the longest that a guarantee waits although others could go at once
_DELAY_WEIGHT = 4  # a card-second of that wait, against one of a borrower's lost work
_NOTICE_S = 60.0  # the least that a borrower is given, however long the claimant has waited
_GRACE_LEFT_S = 270.0  # a budget is overridden early enough to leave a grace period of up to this


def place_among_claims(wait_s: float) -> int:
    """A guarantee's room gives way to another guarantee that would have it much sooner."""
    return 0 if wait_s <= PROMPT_S else 1 if wait_s <= PATIENCE_S + PROMPT_S else SLOW_CLAIM


def reclaim(
    state: ClusterState,
    workload: Workload,
    nodes: Candidates | None = None,
    *,
    since_s: float,
    owner: GpuQueue | None = None,
    among: Collection[str] | None = None,
    longest_s: float = math.inf,
) -> Claim | NoPlan:
    """The least harmful evictions of borrowers, for a workload that has been entitled `since_s`.

    `owner` is the queue whose guarantee covers it, if that is not its own but an ancestor.
    `among` has the UIDs of the only pods to consider, and `longest_s` bounds the wait for them.
    """
    ran_out = False
    owner = owner or state.queues.of(workload.requests[0].namespace)
    assert owner is not None
    for straddles in (False, True) if owner.namespaces else (False,):
        is_guarded = False
        search: _Borrowers | None = None
        for horizon_s in _horizons(longest_s):
            earlier, search = (
                search,
                _Borrowers(state, workload, owner, horizon_s, straddles, among),
            )
            if earlier is not None and not search.has_more_than(earlier):
                search = earlier
            elif plan := search.run(nodes):
                claim = _terms(state, plan, since_s, straddles)
                if not horizon_s and search.leaves_out_any and among is None:
                    later = partial(_Borrowers, state, workload, owner, _THRIFT_S, straddles, None)
                    claim = _thriftier(claim, search, later, nodes, since_s) or claim
                return claim
            ran_out |= search.budget.ran_out
            is_guarded |= search.is_guarded
            if not search.leaves_out_any:
                break
        if not is_guarded:
            break
    return NoPlan(ran_out)


def _thriftier(
    prompt: Claim,
    search: Clearing,
    later: Callable[[], Clearing],
    nodes: Candidates | None,
    since_s: float,
) -> Claim | None:
    """One that only waits for minimum run times, if that saves far more work than it delays."""
    state, (tier, loss) = search.state, search.harm(prompt.plan.evictions)
    cards = sum(map(state.queues.cost, prompt.plan.bookings)) / CARD
    if loss < _THRIFT_S * cards or not (plan := later().run(nodes)):
        return None
    claim = _terms(state, plan, since_s, prompt.straddles)
    if claim.due_s is None or claim.due_s > since_s + _THRIFT_S or claim.by_s is not None:
        return None
    delay = _DELAY_WEIGHT * cards * (claim.due_s - state.wall_s())
    return claim if search.harm(plan.evictions) < (tier, loss - delay) else None


def _horizons(longest_s: float) -> Iterator[float]:
    yield 0
    horizon_s = PATIENCE_S
    while horizon_s <= longest_s:
        yield horizon_s
        horizon_s *= 4


def _terms(state: ClusterState, plan: Plan, since_s: float, straddles: bool) -> Claim:
    """When its victims may go, and with how much grace."""
    now_s, queues = state.wall_s(), state.queues
    pods = [state.pods[each.uid] for each in plan.evictions]
    queued = [(pod, queue) for pod in pods if (queue := queues.of(pod.namespace))]
    young = ((p, q) for p, q in queued if q.min_runtime_s and not p.guest)
    ripe_s = max((pod.began_s + queue.min_runtime_s for pod, queue in young), default=0)
    by_s = max(max(since_s, ripe_s) + PATIENCE_S, now_s + _NOTICE_S)
    is_blocked = not state.disruptions.allow([pod for pod in pods if not pod.terminating])
    delaying = [
        pod
        for pod, _ in queued
        if pod.terminating
        or (is_blocked and state.disruptions.budgets.covering(pod.namespace, pod.labels))
    ]
    told = [pod.reclaim_by_s for pod in delaying]
    if told and all(each is not None and now_s < each + STUCK_S for each in told):
        by_s = min(by_s, max(filter(None, told)))
    due_s = ripe_s
    if delaying:
        due_s = max(ripe_s, by_s - min(max(pod.grace_s for pod in delaying), _GRACE_LEFT_S))
    left_s = max(int(by_s - now_s), 1)
    cut = [pod for pod, _ in queued if pod.grace_s > left_s]
    victims = (
        Victim(each, left_s if pod in cut else None, pod in delaying)
        for each, pod in zip(plan.evictions, pods, strict=True)
    )
    return Claim(
        plan,
        Cause.RECLAIMED,
        tuple(victims),
        straddles,
        due_s if due_s > now_s else None,
        by_s if delaying or cut else None,
    )


class _Borrowers(Clearing):
    """Those that will have gone within `horizon_s`, beyond an ordinary grace period."""

    def __init__(
        self,
        state: ClusterState,
        workload: Workload,
        owner: GpuQueue,
        horizon_s: float,
        straddles: bool,
        among: Collection[str] | None,
    ) -> None:
        rank, self._owner = workload.rank, owner
        if workload.is_entitled:
            rank = rank._replace(place=max(place_among_claims(horizon_s), rank.place))
        bound = Bound.CLAIM if owner.namespaces else Bound.NONE
        super().__init__(state, replace(workload, rank=rank), bound)
        self._horizon_s, self._straddles, self._among = horizon_s, straddles, among
        self._namespace, queues = workload.requests[0].namespace, state.queues
        lineages = queues.tree.lineages
        lines = [n for n in queues.used if n[1] >= 0 and owner not in lineages[n[0]]]
        self._lends = {n: self.running[n] > queues.quota(n).guaranteed for n in lines}
        self._is_over = {line: queues.unclaimed(line) < 0 for line in lines}
        self._min_runtime_s = {line: queues.by_name[line[0]].min_runtime_s for line in lines}
        self.is_guarded = self._is_budgeted = self._is_unripe = False
        """Whether some victims were refused for a guarantee, a budget or a minimum run time."""
        waits_s = self._waits_s(state.tenants.figures())[0]
        self._within = int((waits_s <= horizon_s).sum())
        self._later = bool(((waits_s > horizon_s) & (waits_s < math.inf)).any())

    def run(self, nodes: Candidates | None) -> Plan | None:
        plan = super().run(nodes)
        queues = self.state.queues
        is_plain = len(queues.lineage(self._namespace)) == 1 and not self.state.guests
        return plan if plan is None or is_plain else self._within_limits(plan)

    def _within_limits(self, plan: Plan) -> Plan | None:
        """Guests and siblings may fill a limit, on other cards than those that it needs."""
        state, queues, evictions = self.state, self.state.queues, list(plan.evictions)
        with as_seen_by(state, self.workload), state.without_leaving(self.is_gone):
            for each in evictions:
                state.ledger.release(each.uid)
            for booking in plan.bookings:
                state.ledger.book(booking)
            lines = dict.fromkeys(n for booking in plan.bookings for n in queues.costs(booking))
            if any(
                n[0] == self._owner.name and n[1] >= 0 and queues.unclaimed(n) < 0 for n in lines
            ):
                return None
            for line in lines:
                for victim in self._fillers(line) if queues.headroom(line, Bound.LIMIT) < 0 else ():
                    sets = units(state, (*evictions, victim))
                    if queues.headroom(line, Bound.LIMIT) < 0 and self.permits(sets):
                        evictions += [
                            v for unit in sets for v in unit if state.ledger.release(v.uid)
                        ]
                if queues.headroom(line, Bound.LIMIT) < 0:
                    return None
        return replace(plan, evictions=tuple(evictions))

    def _fillers(self, line: Line) -> list[Booking]:
        """Those on the line that it may evict, the least harmful first."""
        state, found = self.state, []
        for pod in map(state.pods.__getitem__, state.queues.holders[line]):
            is_own = self._owner in state.queues.lineage(pod.namespace)
            is_member = self.own_group is not None and pod.uid in self.own_group.members
            may_go = pod.runs or (pod.stop is Stop.SLOWLY and self._horizon_s > 0)
            self._is_budgeted |= pod.stop is Stop.SLOWLY and not self._horizon_s
            if pod.held and may_go and (pod.guest or not is_own) and not is_member:
                found.append(pod.held)
        return sorted(found, key=lambda each: (self.harm([each]), each.uid))

    @property
    def leaves_out_any(self) -> bool:
        return self._later or self._is_budgeted or self._is_unripe

    def has_more_than(self, earlier: "_Borrowers") -> bool:
        return self._within > earlier._within or earlier._is_budgeted or earlier._is_unripe

    def is_gone(self, pod: PodState) -> bool:
        if pod.stop is Stop.SLOWLY:
            is_cut = self.state.queues.of(pod.namespace) is not None and self._is_cut(pod)
            return not is_cut and pod.ends_s - self.now_s <= self._horizon_s
        return pod.leaving

    def tiers(self, figures: Figures) -> Floats:
        waits_s, tiers = self._waits_s(figures)
        return np.where(waits_s <= self._horizon_s, tiers, STAYS)

    def permits(self, sets: list[list[Booking]]) -> bool:
        state, pods = self.state, [self.state.pods[v.uid] for unit in sets for v in unit]
        if not all(map(self._may_lose, pods)):
            return False
        running = [unit for unit in sets if state.pods[unit[0].uid].runs]
        if not spares_guarantees(
            state, running, self.running, self._namespace, straddles=self._straddles
        ):
            self.is_guarded = True
            return False
        victims = [each for unit in running for each in unit]
        if self._horizon_s:
            return within_budgets(state, [v for v in victims if not state.queues.of(v.namespace)])
        if within_budgets(state, victims):
            return True
        self._is_budgeted = True
        return False

    def _is_cut(self, pod: PodState) -> bool:
        costs = self.state.queues.costs(pod.held) if pod.held else {}
        return pod.guest or any(map(self._is_over.get, list(costs)[:1]))

    def _may_lose(self, pod: PodState) -> bool:
        """For the members that go with a victim, which the arrays have not judged."""
        state = self.state
        if state.disruptions.is_spared(pod):
            return False
        if (queue := state.queues.of(pod.namespace)) is not None:
            wait_s = pod.began_s + queue.min_runtime_s - self.now_s
            is_free = pod.terminating or pod.guest or not queue.min_runtime_s
            is_ripe = is_free or wait_s <= self._horizon_s
            self._is_unripe |= not is_ripe
            return is_ripe
        is_exempt = state.rules.namespace_label(pod.namespace, names.RECLAIM_EXEMPT) == "true"
        return (
            not is_exempt and pod.held is not None and pod.held.priority <= self.workload.priority
        )

    def _waits_s(self, figures: Figures) -> tuple[Floats, Floats]:
        """By entry: how long its room may take (infinity if it is not to be had) and its tier."""
        tenants, now_s = self.state.tenants, self.now_s
        is_queued, holds_cards = figures.line > 0, figures.cards > 0
        is_stray = ~is_queued & (figures.exempt == 0) & (figures.priority <= self.workload.priority)
        is_guest = is_queued & (figures.guest > 0)
        is_lent = is_stray | is_guest | (tenants.by_line(figures, self._lends) > 0)
        is_lent &= (figures.runs > 0) & holds_cards
        is_slow = figures.stop == Stop.SLOWLY
        is_cut = is_slow & (is_guest | (tenants.by_line(figures, self._is_over) > 0))
        if self._among is not None:
            chosen = np.zeros(len(is_lent), np.bool_)
            chosen[tenants.holdings.entries(self._among)] = True
            is_lent &= chosen
        min_runtime_s = np.where(is_guest, 0, tenants.by_line(figures, self._min_runtime_s))
        unripe_s = np.where(min_runtime_s > 0, figures.began_s + min_runtime_s - now_s, 0)
        stopping_s = np.where(figures.grace_s > PATIENCE_S, figures.grace_s, 0)
        waits_s = np.select(
            [figures.leaves_soon, is_cut, is_slow, is_lent & is_queued, is_lent],
            [0, PATIENCE_S, figures.ends_s - now_s, unripe_s, stopping_s],
            math.inf,
        )
        return waits_s, np.select(
            [is_cut, figures.leaves_soon | is_slow], [LOWEST, GONE], figures.tier
        )
