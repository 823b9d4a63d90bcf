"""Keeping the cards that fall free for a workload that smaller ones would otherwise pass for ever.

Kept cards stand idle, so one workload at a time keeps those of a kind. More do only for a queue
that is below its fair share. One that its queue's limit stops keeps headroom instead, from that
queue's pods alone.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.objects.gpuqueues import CARD
from gpuctl.scheduling.actions.backfill import (
    backfilled,
    bring_forward,
    expected_start_s,
    settle_lodgers,
)
from gpuctl.scheduling.actions.fit import fit_at
from gpuctl.scheduling.actions.kept_notes import KeptNotes
from gpuctl.scheduling.decisions import Settle
from gpuctl.scheduling.ending import Ending, Fewest
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.quotas import Bound, Line
from gpuctl.scheduling.ranks import (
    Unit,
    as_seen_by,
    displace,
    order_of,
    pods_of,
    workload_of,
    yielding,
)
from gpuctl.scheduling.reservations import Level, Reason, Reservation
from gpuctl.scheduling.shares import Account
from gpuctl.scheduling.shortfall import never_fits, usable_models
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import Order, Turns, is_ahead
from gpuctl.scheduling.victims import smallest
from gpuctl.scheduling.workloads import Plan, Workload

STARVING_S = 300.0
"""After waiting so long, a workload keeps the cards that fall free."""
FIRST_PATIENCE_S = 4 * 3600.0
"""If none of the pods that it waits for ends in this time, it lets the cards go for a while.
The next to keep such cards waits twice as long, so one starts in the end unless they never do."""
_REST_S = 600.0
_RECHOOSE_S = 120.0
_MOST_KEPT = 0.25  # of the cards of a kind, if several keep them
_MOST_OFFERED, _MOST_SKIPPED = 4, 64  # accounts, and workloads, each time that more may keep
_AFTER_CLAIMS = 3  # its place among guarantees

_Entry = tuple[Order, int, Unit]


@dataclass(frozen=True)
class _Further:
    """The slot of a workload that keeps cards beside the first."""

    slot: Hashable
    unit: Unit


@dataclass
class _Holder:
    unit: Unit
    order: Order
    reservation: Reservation
    chosen_s: float
    awaited: int


class Keeper:
    """`may_keep` says whether a unit is still waiting, and would come for the cards."""

    def __init__(
        self, state: ClusterState, nodes: Candidates | None, may_keep: Callable[[Unit], bool]
    ) -> None:
        self._state, self._nodes, self._may_keep = state, nodes, may_keep
        self._numbers = itertools.count()
        self._known: dict[Unit, Order] = {}
        self._due = Turns[Unit](state.shares)
        self._holders: dict[Hashable, _Holder] = {}
        self._behind: dict[Hashable, Turns[Unit]] = {}  # by what a holder keeps
        self._set_aside: dict[Hashable, list[_Entry]] = {}  # by kind, those with nothing to keep
        self._retry_s = math.inf
        self._lapses = Counter[Hashable]()  # by slot
        self._cards = -1, Counter[str]()
        self._passed_over: set[Unit] = set()  # holders that fit nowhere else as things are
        self.notes = KeptNotes(state)

    def waits(self, unit: Unit, order: Order) -> None:
        """It has been tried in vain."""
        pods, is_new = pods_of(unit), unit not in self._known
        if order[1] is Level.SPARE or not any(pod.tried and pod.uses_gpu for pod in pods):
            return
        earlier, self._known[unit] = self._known.get(unit), order
        if is_new or (earlier is not None and order[:4] < earlier[:4]):
            needed = 1 if isinstance(unit, PodState) else max(min(unit.needed, len(pods)), 1)
            since_s = sorted(pod.created_s for pod in pods)[needed - 1]
            self._queue_at(since_s + STARVING_S, unit)

    def resume(self, unit: Unit, workload: Workload) -> None:
        """It kept cards under a predecessor, and so does not wait for its turn to keep them."""
        holders = [each for each in self._holders.values() if each.reservation.bookings]
        order = self._known[unit] = order_of(self._state, unit, workload)
        self._try((order, next(self._numbers), unit), workload)
        # One that it has unseated kept something else, such as the headroom that is left after it.
        for other in [each for each in holders if not each.reservation.bookings]:
            if theirs := workload_of(self._state, other.unit):
                self._try((other.order, next(self._numbers), other.unit), theirs)

    def forget(self, unit: Unit) -> None:
        """It waits no longer."""
        self._known.pop(unit, None)
        if not self._known and (self._lapses or self._behind or self._set_aside or self._due):
            self._lapses.clear()
            self._due, self._behind, self._set_aside = Turns(self._state.shares), {}, {}

    def changed(self) -> None:
        """There is more room somewhere, so those that had nothing to keep may have."""
        self._passed_over.clear()
        if (self._set_aside or self._behind) and self._retry_s == math.inf:
            self._retry_s = self._state.wall_s() + _RECHOOSE_S
            self._state.timers.at(self._retry_s, self._retry)

    def expired(self, reservation: Reservation) -> None:
        for slot, holder in list(self._holders.items()):
            if holder.reservation is reservation:
                self._lapses[_first(slot)] += 1
                self._vacate(slot, requeue=False)
                self._queue_at(self._state.wall_s() + _REST_S, holder.unit)

    def tidy(self) -> Settle | None:
        """Pass on the turns of the holders that keep nothing any more."""
        settled = None
        for slot, holder in list(self._holders.items()) if self._holders else ():
            if not holder.reservation.bookings:
                if not any(pod.waiting for pod in pods_of(holder.unit)):
                    settled = settled or settle_lodgers(self._state)
                self._vacate(slot, requeue=True)
        return settled

    def step(self, before: Order | None) -> bool:
        """Serve the first starving workload, if it is ahead of that place. True if it did."""
        if not self._due:
            return False
        order, _, unit = entry = self._due.first()
        if before is not None and not is_ahead(self._state.shares, order, before):
            return False
        self._due.pop(entry)
        is_waiting = unit in self._known and self._may_keep(unit)
        if (workload := workload_of(self._state, unit) if is_waiting else None) is None:
            self._known.pop(unit, None)
        elif (now := order_of(self._state, unit, workload))[:4] > order[:4]:
            self._known[unit] = now
            self._queue(unit)
        elif not any(pod.reservation for pod in pods_of(unit)):
            self._try(entry, workload)
        elif not any(holder.unit is unit for holder in self._holders.values()):
            del self._known[unit]  # it is told of again when that reservation has gone
        self._promote()
        return True

    def first_refusal(self, order: Order, workload: Workload) -> Iterator[Unit]:
        """The larger holders below their share, which may have free room before this turn does.

        One card would break up a node that took a day to drain, and the next small pod to end will
        do as well for it.
        """
        for holder in list(self._holders.values()) if order.account else ():
            unit, own = holder.unit, holder.order
            if unit in self._passed_over or own.account == order.account or _unseats(order, own):
                continue
            bookings = holder.reservation.bookings.values()
            size = sum(map(self._state.queues.cost, bookings))
            is_due = self._state.shares.is_due(own.account, size // 2, self._total(), order.account)
            if is_due and size > self._size(workload) and self._may_keep(unit):
                self._passed_over.add(unit)
                yield unit

    def review(self, unit: Unit, workload: Workload, own: Reservation) -> None:
        """A holder has been tried in vain again. Other cards may be closer to falling free now."""
        state, now_s = self._state, self._state.wall_s()
        slot = next((s for s, each in self._holders.items() if each.reservation is own), None)
        if slot is None:
            state.cancel(own)
            return
        holder, awaited = self._holders[slot], [state.pods.get(uid) for uid in own.waits_for]
        left = [pod for pod in awaited if pod and pod.held]
        if len(left) < holder.awaited:
            holder.awaited, own.deadline_s = len(left), now_s + self._patience_s(slot)
            bring_forward(state, own)
            self.notes.review(slot, own)
        workload = _as_keeper(workload)
        gone = own.waits_for.union(backfilled(state, own))
        with as_seen_by(state, workload):
            is_sound = fit_at(state, workload, own.bookings.values(), Bound.NONE, gone)
        if (
            self._slot(workload) != _first(slot)
            or own.rank[:2] != workload.rank[:2]
            or not is_sound
            or any(pod.stop is Stop.STUCK for pod in left)
        ):
            state.cancel(own)
        elif now_s >= holder.chosen_s + _RECHOOSE_S:
            holder.chosen_s = now_s
            plan = self._plan(workload, slot, None)
            is_new = plan and set(plan.bookings) != set(own.bookings.values())
            # Young pods always look likelier to end, and it would follow them for ever.
            if plan and is_new and len(plan.evictions) < len(left):
                self._hold(slot, unit, holder.order, workload, plan, own.deadline_s)

    def _try(self, entry: _Entry, workload: Workload) -> None:
        state, (order, _, unit) = self._state, entry
        slot, workload = self._slot(workload), _as_keeper(workload)
        holder = self._holders.get(slot)
        kind = slot, workload.rank[:2], order.account
        kind_of_pods = kind, workload.kind(state.rules)
        if holder is not None and not _unseats(order, holder.order):
            if not self._keep_further(slot, order, unit):
                self._behind.setdefault(slot, Turns(state.shares)).push(entry)
        elif kind_of_pods in self._set_aside:
            self._set_aside[kind_of_pods].append(entry)
        elif plan := self._plan(workload, slot, holder):
            self._hold(slot, unit, order, workload, plan, state.wall_s() + self._patience_s(slot))
        else:
            self._set_aside[kind_of_pods] = [entry]

    def _may_add(self, slot: Hashable, order: Order, workload: Workload) -> bool:
        """Nodes drain slowly, so one at a time a queue of large jobs would never catch up."""
        state, first = self._state, workload.requests[0]
        if not order.account or _limit_of(slot):
            return False
        kept = size = self._size(workload)
        own = size // 2  # so it ends as near to its share as its size allows
        for holder in (each for key, each in self._holders.items() if _first(key) == slot):
            if holder.reservation.is_swap:
                continue
            cost = sum(map(state.queues.cost, holder.reservation.bookings.values()))
            kept += cost
            if holder.order.account == order.account:
                own += cost
        if not state.shares.is_due(order.account, own, self._total()):
            return False
        models = usable_models(state, first.shape, first.constraints)
        return kept <= _MOST_KEPT * self._total(models)

    def _total(self, models: Collection[str] | None = None) -> int:
        """The cluster's cards, of these models or of all."""
        ledger = self._state.ledger
        if self._cards[0] != (version := ledger.table().last_node_change):
            self._cards = version, Counter(c.model for node in ledger.nodes() for c in node.cards)
        counts = self._cards[1]
        return CARD * (counts.total() if models is None else sum(counts[each] for each in models))

    def _slot(self, workload: Workload) -> Hashable:
        """What it would keep: the line whose limit stops it, if one does, and else some models."""
        state, requests = self._state, smallest(workload)
        if state.queues.limits(requests[0].namespace):
            with as_seen_by(state, workload):
                if line := state.queues.limiting(requests, len(requests)):
                    return line
        return frozenset(usable_models(state, requests[0].shape, requests[0].constraints))

    def _plan(self, workload: Workload, slot: Hashable, holder: _Holder | None) -> Plan | None:
        state, limit = self._state, _limit_of(slot)
        if never_fits(state, workload, self._nodes) or (limit and not self._has_hope(workload)):
            return None
        lifted = [*yielding(state, workload), *([holder.reservation] if holder else ())]
        with as_seen_by(state, workload, lifted):
            bound = Bound.NONE if limit else Bound.LIMIT
            if not isinstance(slot, _Further):
                return Ending(state, workload, bound).run(self._nodes)
            return Fewest(state, workload, self._within_their_shares(workload)).run(self._nodes)

    def _within_their_shares(self, workload: Workload) -> list[str]:
        """The UIDs of the pods whose cards it would gain nothing by, or should not have."""
        state = self._state
        own = state.account_of(state.pods[workload.requests[0].uid])
        accounts = {uid: state.account_of(pod) for uid, pod in state.pods.items() if pod.held}
        spared = {each for each in set(accounts.values()) if not state.shares.has_more(each, own)}
        return [uid for uid, account in accounts.items() if account in spared]

    def _has_hope(self, workload: Workload) -> bool:
        """Whether it would be within its limits once the pods that end have done so."""
        state, queues, first = self._state, self._state.queues, smallest(workload)[0]

        def has_room(line: Line, cost: int) -> bool:
            held = ((state.pods[uid], amount) for uid, amount in queues.holders[line].items())
            limit = queues.quota(line).limit
            return limit is None or sum(n for p, n in held if p.runs and p.lasts) + cost <= limit

        for model, own, cost in queues.offers(first):
            lines = queues.lines(queues.by_name[own[0]], model, first.uid)
            if all(has_room(line, cost * workload.least) for line in lines):
                return True
        return False

    def _hold(
        self,
        slot: Hashable,
        unit: Unit,
        order: Order,
        workload: Workload,
        plan: Plan,
        deadline_s: float,
    ) -> None:
        state, nodes = self._state, {booking.node for booking in plan.bookings}
        if (earlier := self._holders.get(slot)) is not None:
            state.cancel(earlier.reservation)
            if earlier.unit is not unit:
                self._queue(earlier.unit)
        leaving = (pod.uid for node in nodes for pod in state.on(node) if pod.leaving)
        awaited = frozenset((*(each.uid for each in plan.evictions), *leaving))
        kept = Reservation(Reason.KEPT, workload.rank, deadline_s, waits_for=awaited)
        kept.limit, kept.expected_s = _limit_of(slot), expected_start_s(state, awaited)
        if len(awaited) == len(plan.evictions) == 1:
            cost = state.queues.cost
            kept.is_swap = cost(plan.evictions[0]) >= sum(map(cost, plan.bookings))
        state.reserve(kept, plan.bookings)
        for pod in pods_of(unit):
            pod.has_earned = True
        if not kept.is_for_limit:
            others = [r for r in yielding(state, workload) if not r.is_for_limit]
            displace(state, workload, plan.bookings, others)
        self._holders[slot] = _Holder(unit, order, kept, state.wall_s(), len(awaited))
        self.notes.review(slot, kept)

    def _vacate(self, slot: Hashable, *, requeue: bool) -> None:
        unit = self._holders.pop(slot).unit
        if requeue:
            self._queue(unit)
        if isinstance(slot, _Further):
            self.notes.forget(slot)
        self._add_further(_first(slot))  # before smaller pods fill its half-drained node
        self._promote()

    def _add_further(self, slot: Hashable) -> None:
        """Let the first few accounts that wait behind keep more, for as long as they are due."""
        behind, refused, skipped = self._behind.get(slot), set[Account](), list[_Entry]()
        while behind and len(refused) < _MOST_OFFERED and len(skipped) < _MOST_SKIPPED:
            behind.pop(entry := behind.first())
            order, _, unit = entry
            if unit not in self._known:
                continue
            if order.account in refused or not self._keep_further(slot, order, unit):
                refused.add(order.account)
                skipped.append(entry)
            if not order.account:
                break
        for entry in skipped:
            self._behind[slot].push(entry)
        if behind is not None and not behind:
            del self._behind[slot]

    def _keep_further(self, slot: Hashable, order: Order, unit: Unit) -> bool:
        if not order.account or not self._may_keep(unit):
            return False
        if any(pod.reservation for pod in pods_of(unit)):
            return False
        if (workload := workload_of(self._state, unit)) is None:
            return False
        workload, further = _as_keeper(workload), _Further(slot, unit)
        if self._slot(workload) != slot or not self._may_add(slot, order, workload):
            return False
        if plan := self._plan(workload, further, None):
            deadline_s = self._state.wall_s() + self._patience_s(slot)
            self._hold(further, unit, order, workload, plan, deadline_s)
        return plan is not None

    def _promote(self) -> None:
        """Where nobody keeps anything, it is the next one's turn."""
        for slot in [slot for slot in self._behind if slot not in self._holders]:
            self._call_next(slot)

    def _call_next(self, slot: Hashable) -> None:
        while behind := self._behind.get(slot):
            behind.pop(entry := behind.first())
            if not behind:
                del self._behind[slot]
            if entry[2] in self._known:
                self._due.push(entry)
                return

    def _retry(self) -> None:
        set_aside, self._set_aside, self._retry_s = self._set_aside, {}, math.inf
        for entry in itertools.chain.from_iterable(set_aside.values()):
            if entry[2] in self._known:
                self._due.push(entry)
        for slot in list(self._behind):
            self._add_further(slot)

    def _size(self, workload: Workload) -> int:
        return self._state.queues.least_cost(workload.core.requests, workload.core.least)

    def _patience_s(self, slot: Hashable) -> float:
        return FIRST_PATIENCE_S * 2.0 ** min(self._lapses[_first(slot)], 20)

    def _queue_at(self, time_s: float, unit: Unit) -> None:
        if time_s <= self._state.wall_s():
            self._queue(unit)
        else:
            self._state.timers.at(time_s, partial(self._queue, unit))

    def _queue(self, unit: Unit) -> None:
        if unit in self._known:
            self._due.push((self._known[unit], next(self._numbers), unit))


def _unseats(order: Order, holder: Order) -> bool:
    """The fair order changes all the time, and half-drained nodes are not given up for that."""
    if order.account == holder.account or order[:2] != holder[:2]:
        return order[:4] <= holder[:4]
    return order.preempts and order.place < holder.place


def _first(slot: Hashable) -> Hashable:
    return slot.slot if isinstance(slot, _Further) else slot


def _limit_of(slot: Hashable) -> Line | None:
    return slot if isinstance(slot, tuple) else None


def _as_keeper(workload: Workload) -> Workload:
    if not workload.is_entitled:
        return workload
    return replace(workload, rank=workload.rank._replace(place=_AFTER_CLAIMS))
