"""Making room for a workload that does not fit: which action may, and what then becomes of it."""

import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.booking import Booking
from gpuctl.objects.gpuqueues import GpuQueue
from gpuctl.objects.rooms import Room
from gpuctl.scheduling.actions.awaited import awaited_by, leaving_for
from gpuctl.scheduling.actions.backfill import send_guests_away
from gpuctl.scheduling.actions.claim import Claim
from gpuctl.scheduling.actions.fit import fit_at, inherit
from gpuctl.scheduling.actions.idle import IdlePods, owners_of
from gpuctl.scheduling.actions.preempt import may_preempt, preempt
from gpuctl.scheduling.actions.reclaim import PATIENCE_S, place_among_claims, reclaim
from gpuctl.scheduling.actions.repair import BrokenGroups
from gpuctl.scheduling.actions.share import claim_share
from gpuctl.scheduling.decisions import Announce, Ask, Cause, CutShort, Decision, Evict, Victim
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.misses import MOST_WASTED
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.pods import STUCK_S, Offered, PodState, Stop
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import Unit, as_seen_by, displace, pods_of, yielding
from gpuctl.scheduling.reservations import FIRST, SOON_S, Level, Rank, Reason, Reservation
from gpuctl.scheduling.sleepers import Reach
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import units
from gpuctl.scheduling.workloads import NoPlan, Plan, Workload

FRESH_S = 15.0
"""For so long after kube-scheduler has refused a pod, it may evict by priority."""
_VERB_S = 0.25  # for the preempt verb to follow filter, with the nodes whose totals are short
_ASK_AGAIN_S = 60.0
_REPLAN_S = 15.0  # how often a claim that has to wait looks for a sooner one, at the most
_SLACK_S = 60.0
_RIPENING_S = 300.0  # borrowers come within reach with no event, as their minimum run times pass
# A victim's replacement must not take such room back.
_FIRM = (Cause.FAIR_SHARE, Cause.GUEST, Cause.IDLE)


class Evictor:
    """Each attempt ends with the workload asleep in `pending`, with a reservation or without."""

    def __init__(
        self,
        state: ClusterState,
        pending: Pending,
        broken: BrokenGroups,
        idle: IdlePods,
        nodes: Candidates | None,
        is_live: bool,
        preempts: bool,
    ) -> None:
        self._state, self._pending, self._broken, self._idle = state, pending, broken, idle
        self._nodes, self._is_live, self.preempts = nodes, is_live, preempts
        self.may_evict = True
        self._notified: list[PodState] = []  # by a predecessor

    def resume(self) -> None:
        """Find the borrowers whose notice is running, so that it is not given to others anew."""
        self._notified = [pod for pod in self._state.pods.values() if pod.reclaim_by_s is not None]

    def attempt(
        self, unit: Unit, workload: Workload, own: Reservation | None
    ) -> Sequence[Decision]:
        state, pods = self._state, pods_of(unit)
        owner = self._guarantor(pods, workload)
        is_keeping = own is not None and own.reason is Reason.KEPT
        if is_keeping:
            own = None
        may_evict = self.may_evict and all(pod.watched and pod.wasted < MOST_WASTED for pod in pods)
        may_evict = may_evict and not any(map(state.is_behind, pods))
        if not may_evict or (self._is_live and not any(pod.tried for pod in pods)):
            return self._give_up(unit, workload, own)
        if own is not None and own.due_s is None and self._is_sound(workload, own):
            return self._go_on_waiting(unit, workload, own)
        if own is not None and own.due_s is not None and (wait_s := self._replan_in_s(own)) > 0:
            self._sleep(unit, workload, -math.inf, until_s=state.wall_s() + wait_s)
            return ()
        if isinstance(unit, Group) and unit.is_past_mending:  # it would still not run
            return self._give_up(unit, workload, own)
        # At its queue's limit, a moved pod's replacement must wait until that pod has gone.
        if plan := inherit(state, workload, yielding(state, workload), state.leaving):
            return self.commit(unit, workload, Claim(plan, Cause.RECLAIMED, ()), own)
        claim = self._broken.claim(workload, self._nodes) if pods[0].uses_gpu else None
        if claim is None and (is_keeping or (own is not None and own.rank.level is Level.HELD)):
            claim = send_guests_away(state, workload, self._nodes)
        # An idle pod's replacement may be as idle, and two such would take turns for ever.
        if claim is None and pods[0].uses_gpu and not any(pod.behind for pod in pods):
            claim = self._idle.claim(workload, self._nodes)
        if claim is None and owner is not None:
            claim = self._reclaim(pods, workload, own, owner)
        retry_s = math.inf
        if claim is None and self._reclaims_share(workload):
            claim, retry_s = claim_share(state, workload, self._nodes)
        if claim is not None and self._is_live and claim.plan.unknown and claim.cause in _FIRM:
            claim = None
        if claim is not None and claim.due_s is None:
            return self.commit(unit, workload, claim, own)
        decisions, found = self._preempt(unit, workload, retry_s, is_last=claim is None)
        if found and claim:  # a preemption, too, may wait for a pod that is slow to stop
            found = min(found, claim, key=lambda each: awaited_by(state, workload, each)[1])
        if claim := found or claim:
            return self.commit(unit, workload, claim, own)
        if own is not None:
            state.cancel(own)
            self._pending.retry(unit)
        return decisions

    def _give_up(self, unit: Unit, workload: Workload, own: Reservation | None) -> tuple[()]:
        self._state.cancel(own)
        self._sleep(unit, workload, -math.inf)
        return ()

    def _reclaims_share(self, workload: Workload) -> bool:
        first = workload.requests[0]
        return first.uid not in self._state.guests and self._state.queues.reclaims_share(
            first.namespace
        )

    def _guarantor(self, pods: Sequence[PodState], workload: Workload) -> GpuQueue | None:
        """The queue whose guarantee covers it. Its pods note since when one has."""
        state, owner = self._state, None
        if workload.is_entitled:
            owner = state.queues.of(pods[0].namespace)
        elif workload.rank.level < Level.ORDINARY:
            owner = state.queues.guarantor(workload.core.requests, workload.core.least)
        for pod in pods:
            if owner is None:
                pod.entitled_s = None
            elif pod.entitled_s is None:
                # It ranks higher than it did, as if it had just come.
                state.seen += 1
                pod.entitled_s, pod.seen = state.wall_s(), state.seen
        return owner

    def _is_sound(self, workload: Workload, own: Reservation) -> bool:
        """Whether its room is still on its way."""
        state = self._state
        left = [pod for uid in own.waits_for if (pod := state.pods.get(uid)) and pod.held]
        if not left or not all(p.leaving or (own.is_moving and p.runs) for p in left):
            return False
        gone = {p.uid for node in _nodes_of(own) for p in state.on(node) if p.leaving}
        with as_seen_by(state, workload):
            places = own.bookings.values()
            return bool(fit_at(state, workload, places, Bound.LIMIT, gone | own.waits_for))

    def _go_on_waiting(
        self, unit: Unit, workload: Workload, own: Reservation
    ) -> Sequence[Decision]:
        """It sits out no long grace period if a broken group, or its borrower, could go sooner."""
        state = self._state
        awaited = filter(None, map(state.pods.get, own.waits_for))
        is_slow = any(pod.stop is Stop.SLOWLY for pod in awaited)
        sooner = self._broken.claim(workload, self._nodes) if is_slow else None
        if sooner and awaited_by(state, workload, sooner)[1] < own.expected_s:
            return self.commit(unit, workload, sooner, own)
        if is_slow and workload.is_entitled:
            since_s = _entitled_s(pods_of(unit))
            claim = reclaim(state, workload, self._nodes, since_s=since_s, longest_s=PATIENCE_S)
            if isinstance(claim, Claim) and not claim.plan.unknown:
                return self.commit(unit, workload, claim, own)
            self._sleep(unit, workload, math.inf, until_s=state.wall_s() + _RIPENING_S)
        else:
            self._sleep(unit, workload, -math.inf)
        return ()

    def _replan_in_s(self, own: Reservation) -> float:
        assert own.due_s is not None
        return min(own.due_s, own.planned_s + _REPLAN_S) - self._state.wall_s()

    def _reclaim(
        self, pods: Sequence[PodState], workload: Workload, own: Reservation | None, owner: GpuQueue
    ) -> Claim | None:
        """A claim that has waited keeps its victims unless others can go sooner, or newer
        borrowers would put it off for ever."""
        state, since_s, found = self._state, _entitled_s(pods), list[Claim | NoPlan]()
        search = partial(reclaim, state, workload, since_s=since_s, owner=owner)
        if own is not None and own.due_s is not None:
            nodes, among = Candidates(_nodes_of(own)), [each.uid for each in own.victims]
            found.append(search(nodes, among=among))
        elif among := self._under_notice():
            found.append(search(self._nodes, among=among))
        if not (found and isinstance(found[0], Claim) and found[0].due_s is None):
            found.append(search(self._nodes))
        claims = (each for each in found if isinstance(each, Claim))
        sure = (each for each in claims if not (self._is_live and each.plan.unknown))
        return min(sure, key=lambda each: math.floor(each.due_s or 0), default=None)

    def _under_notice(self) -> list[str]:
        now_s = self._state.wall_s()
        self._notified = [p for p in self._notified if now_s < (p.reclaim_by_s or 0) + STUCK_S]
        return [pod.uid for pod in self._notified if pod.runs]

    def _preempt(
        self, unit: Unit, workload: Workload, retry_s: float, *, is_last: bool
    ) -> tuple[Sequence[Decision], Claim | None]:
        """With no claim, it is put to sleep."""
        state, pods, now_s = self._state, pods_of(unit), self._state.wall_s()
        refusals = [p.refusal for p in pods if p.refusal and now_s - p.refusal.at_s <= FRESH_S]
        refusal = max(refusals, key=lambda each: each.at_s, default=None)
        is_allowed = (
            self.preempts
            or (self._is_live and any(p.gated for p in pods))
            or bool(refusal and refusal.is_proposal)
        )
        outranks = all(pod.preempts for pod in pods) and (self.preempts or self._is_live)
        below = workload.priority if outranks else -math.inf
        if pods[0].entitled_s is not None or self._reclaims_share(workload):
            below = math.inf
        plan: Plan | NoPlan = NoPlan()
        if is_allowed and all(may_preempt(state, pod) for pod in pods):
            plan = preempt(state, workload, self._nodes)
        if isinstance(plan, Plan) and (due_s := self._needed_s(workload, plan)) > now_s:
            plan, retry_s = NoPlan(), min(retry_s, due_s)
        needs_refusal = self._is_live and not all(pod.direct for pod in pods)
        if self._is_live and not needs_refusal and isinstance(plan, Plan) and plan.unknown:
            plan = NoPlan()
        wants_refusal, until_s = needs_refusal and isinstance(plan, Plan), math.inf
        decisions: list[Decision] = []
        if isinstance(plan, NoPlan) and plan.ran_out and (refusal or not needs_refusal):
            decisions.append(CutShort(pods[0].uid))
        elif isinstance(plan, Plan) and needs_refusal and refusal is None:
            if now_s - pods[0].asked_s >= _ASK_AGAIN_S and (plan.evictions or pods[0].gated):
                pods[0].asked_s = now_s
                decisions.append(Ask(pods[0].uid))
            elif plan.evictions and pods[0].asked_s < now_s - FRESH_S:
                until_s = pods[0].asked_s + _ASK_AGAIN_S
            plan = NoPlan()
        elif isinstance(plan, Plan) and refusal is not None:
            plan, until_s = self._as_offered(unit, workload, plan, refusal)
        if until_s == math.inf or isinstance(plan, Plan):
            for pod in pods:
                pod.refusal = None
        if isinstance(plan, Plan) and (is_last or plan.evictions):
            return (), Claim(plan, Cause.PREEMPTED, tuple(map(Victim, plan.evictions)))
        if is_last:
            until_s = min(until_s, retry_s)
            self._sleep(unit, workload, below, until_s=until_s, wants_refusal=wants_refusal)
        return decisions, None

    def _needed_s(self, workload: Workload, plan: Plan) -> float:
        """When to evict: its victims run on while a pod that is leaving anyway takes far longer."""
        graces_s = [self._state.pods[each.uid].grace_s for each in plan.evictions]
        if not graces_s or not self._state.leaving:
            return -math.inf
        slow = (pod for pod in leaving_for(self._state, workload, plan) if pod.stop is Stop.SLOWLY)
        return max((pod.ends_s for pod in slow), default=-math.inf) - max(*graces_s, SOON_S)

    def _as_offered(
        self, unit: Unit, workload: Workload, plan: Plan, refusal: Offered
    ) -> tuple[Plan | NoPlan, float]:
        """Only where kube-scheduler would then pass it. Also returns when to look again."""
        if not isinstance(unit, PodState):
            return (NoPlan() if plan.unknown else plan), math.inf
        # It proposes no node whose pods are leaving anyway, unless they are of a lower priority.
        if plan.bookings[0].node in refusal.nodes or not (plan.evictions or plan.unknown):
            return plan, math.inf
        if not refusal.is_proposal and self._state.wall_s() < refusal.at_s + _VERB_S:
            return NoPlan(), refusal.at_s + _VERB_S
        return preempt(self._state, workload, Candidates(refusal.nodes)), math.inf

    def commit(
        self, unit: Unit, workload: Workload, claim: Claim, own: Reservation | None
    ) -> Sequence[Decision]:
        """Reserve the room, and have the victims evicted unless they may run on for now."""
        state, plan, now_s = self._state, claim.plan, self._state.wall_s()
        victims = [state.pods[each.uid] for each in plan.evictions]
        awaited, free_s = awaited_by(state, workload, claim)
        if not awaited:  # it fits by this search and not by the other, which a search limit allows
            self._sleep(unit, workload, -math.inf)
            return ()
        rank = rank_of_claim(workload, free_s - now_s, is_firm=claim.cause in _FIRM)
        if rank.level is Level.GUARANTEE:
            searched = workload.rank
            workload = replace(workload, rank=searched._replace(place=rank.place))
            with as_seen_by(state, workload):
                has_room = fit_at(state, workload, plan.bookings, Bound.NONE, awaited)
            if not has_room and rank.place > searched.place:
                return self.attempt(unit, workload, own)  # it is too slow for another's room
        is_same = own is not None and set(own.bookings.values()) == set(plan.bookings)
        reservation = Reservation(
            Reason.NOMINATED,
            rank,
            max(free_s, now_s) + STUCK_S + _SLACK_S,
            waits_for=awaited,
            victims=plan.evictions,
            due_s=claim.due_s,
            planned_s=now_s,
            expected_s=max(free_s, now_s),
            evicted_at=own.evicted_at if own else None,
        )
        if victims and claim.due_s is None:
            reservation.evicted_at = state.seen
            for pod in pods_of(unit):
                pod.evicted_at, pod.has_earned = state.seen, True
        state.reserve(reservation, plan.bookings)
        for pod in pods_of(unit):
            if pod.reservation is not reservation:
                state.forget(pod.uid)
        if not is_same:
            displace(state, workload, plan.bookings)
        decisions: list[Decision] = []
        if claim.by_s is not None:
            decisions += self._announce(claim, claim.by_s)
        if victims and claim.due_s is None:
            decisions.append(self._evict(claim, reservation))
        is_slow = claim.due_s is not None or (workload.is_entitled and free_s > now_s + PATIENCE_S)
        below = math.inf if is_slow else -math.inf
        self._sleep(unit, workload, below, until_s=claim.due_s or math.inf)
        return decisions

    def _evict(self, claim: Claim, reservation: Reservation) -> Evict:
        state, sets = self._state, _in_order(self._state, claim)
        room = Room(
            uid=claim.plan.bookings[0].uid,
            at_s=int(reservation.planned_s),
            until_s=int(reservation.deadline_s),
            nodes=tuple(_nodes_of(reservation)),
            is_firm=claim.cause in _FIRM,
            gave_way=owners_of(state, claim) if claim.cause is Cause.IDLE else (),
        )
        self._idle.gave_way(room)
        self._idle.passed_on(claim)
        for each in claim.plan.evictions:
            state.condemn(state.pods[each.uid])
        return Evict(reservation, sets, claim.cause, room, claim.straddles)

    def _announce(self, claim: Claim, by_s: float) -> Sequence[Decision]:
        state, told = self._state, []
        for victim in claim.victims:
            pod = state.pods[victim.booking.uid]
            is_told = pod.reclaim_by_s is not None and abs(pod.reclaim_by_s - by_s) < _SLACK_S
            if (victim.force or victim.grace_s) and not is_told:
                pod.reclaim_by_s = by_s
                told.append(victim.booking)
        return [Announce(tuple(told), by_s)] if told else []

    def _sleep(
        self,
        unit: Unit,
        workload: Workload,
        evicts_below: float,
        *,
        until_s: float = math.inf,
        wants_refusal: bool = False,
    ) -> None:
        first = pods_of(unit)[0]
        borrows = first.guest or first.deadline_s < math.inf
        reach = Reach(workload.rank.level, workload.rank.place, evicts_below, borrows)
        self._pending.sleep(unit, workload, reach, until_s=until_s, wants_refusal=wants_refusal)


def rank_of_claim(workload: Workload, free_in_s: float, *, is_firm: bool) -> Rank:
    """That of the reservation for which pods are evicted."""
    rank = workload.rank._replace(turn=FIRST)
    if rank.level is Level.GUARANTEE:
        return rank._replace(place=place_among_claims(free_in_s))
    return min(rank, Rank(Level.HELD)) if is_firm else rank


def _in_order(state: ClusterState, claim: Claim) -> tuple[tuple[Victim, ...], ...]:
    """The largest set goes last, so that its queue is over its guarantee until then."""

    def cost(unit: list[Booking]) -> int:
        return sum(state.queues.cost(each) for each in unit if state.queues.of(each.namespace))

    by_uid = {each.booking.uid: each for each in claim.victims}
    sets = sorted(units(state, claim.plan.evictions), key=cost)
    return tuple(tuple(by_uid[each.uid] for each in unit) for unit in sets)


def _nodes_of(reservation: Reservation) -> list[str]:
    return list(dict.fromkeys(each.node for each in reservation.bookings.values()))


def _entitled_s(pods: Sequence[PodState]) -> float:
    return min(pod.entitled_s for pod in pods if pod.entitled_s is not None)
