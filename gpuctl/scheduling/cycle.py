"""The one scheduling cycle, which `serve`, `simulate`, `explain`, the replay and `plan` all drive.

It takes the waiting workloads in one order, and for each tries to fit, repair, reclaim, preempt and
keep. When none is left to try, it grows the cluster and moves pods for those that still wait. It
works from what has changed, one workload a step, and does no I/O.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.objects.pools import Pool
from gpuctl.scheduling.actions.evict import Evictor
from gpuctl.scheduling.actions.fit import fit, fit_at
from gpuctl.scheduling.actions.grow import Provisioner
from gpuctl.scheduling.actions.idle import IdlePods
from gpuctl.scheduling.actions.keep import Keeper
from gpuctl.scheduling.actions.move import Consolidator
from gpuctl.scheduling.actions.repair import BrokenGroups
from gpuctl.scheduling.actions.resume import resume
from gpuctl.scheduling.decisions import Decision, Start
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.heirs import bequeath
from gpuctl.scheduling.misses import Misses
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import (
    Unit,
    displace,
    order_of,
    pods_of,
    unit_of,
    workload_of,
    yielding,
)
from gpuctl.scheduling.reservations import Level, Rank, Reason, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import Order, is_ahead
from gpuctl.scheduling.workloads import Plan, Workload

_AWAITED = (Reason.NOMINATED, Reason.GATHERED)
_STARTS_S = 1.0  # pods that start are looked at together, as possible victims or neighbours


class Options(Struct, frozen=True, kw_only=True):
    """How one driver differs from another."""

    is_live: bool = False
    """Beside kube-scheduler: nobody is evicted for a pod until that has turned it down."""
    preempts: bool = True
    """Live, False leaves only the preemption that kube-scheduler itself proposes."""
    keeps: bool = True
    nodes: Candidates | None = None
    """The only nodes that may take pods."""
    pools: Sequence[Pool] = ()
    tolerated: Collection[str] = ()
    grow_settle_s: float = 0.5
    moves_per_hour: int = 0
    """0 without `consolidate`."""
    move_settle_s: float = 10.0


class Cycle:
    """Follows the state from the moment it is made. `takes` says which waiting pods it tries."""

    def __init__(
        self, state: ClusterState, options: Options, takes: Callable[[PodState], bool]
    ) -> None:
        self._state, self._options = state, options
        self.pending = Pending(state, takes)
        self.misses = Misses(state)
        self.provisioner = Provisioner(
            state, options.pools, options.tolerated, options.grow_settle_s
        )
        self.consolidator = Consolidator(
            state, self.pending, self.provisioner, options.moves_per_hour, options.move_settle_s
        )
        self._broken = BrokenGroups(state, self.pending)
        self._keeper = Keeper(state, options.nodes, self._may_keep)
        if options.keeps:
            self.pending.park_listeners.append(self._keeper.waits)
        self._idle = IdlePods(state, self.pending, options.is_live)
        self.evictor = Evictor(
            state,
            self.pending,
            self._broken,
            self._idle,
            options.nodes,
            options.is_live,
            options.preempts,
        )
        self._rules_version = state.rules.version
        self._started: dict[str, None] = {}  # nodes
        self._is_lent, self._is_new = False, True
        for pod in state.pods.values():
            if pod.held is None:
                self.pending.follow(pod)
        state.pod_listeners.append(self._follow)
        state.start_listeners.append(self._note_start)
        state.gain_listeners.append(self._gain)
        state.rule_listeners.append(self._reconsider_all)
        state.expiry_listeners.append(self._expired)

    def close(self) -> None:
        """Stop following the state."""
        state = self._state
        state.pod_listeners.remove(self._follow)
        state.start_listeners.remove(self._note_start)
        state.gain_listeners.remove(self._gain)
        state.rule_listeners.remove(self._reconsider_all)
        state.expiry_listeners.remove(self._expired)

    def stand_by(self) -> None:
        """Another replica may be deciding, so keep only what a call under way may need."""
        state, self._is_new = self._state, True
        for reservation in list(state.reservations):
            if reservation.reason in (Reason.KEPT, Reason.NOMINATED):
                state.cancel(reservation)
        state.timers.run_until(state.wall_s())

    def run(self, before: Order | None = None) -> Iterator[Decision]:
        """All that `step` has to say. Act on each decision before taking the next."""
        while (decisions := self.step(before)) is not None:
            yield from decisions

    def step(self, before: Order | None = None) -> Sequence[Decision] | None:
        """Deal with one workload, if any is due ahead of that place in line. None if none is."""
        state = self._state
        state.timers.run_until(state.wall_s())
        if self._is_new:
            self._is_new = False
            self.evictor.resume()
            resume(state, self._idle, self._keeper if self._options.keeps else None)
        if self._rules_version != state.rules.version:
            self._rules_version = state.rules.version
            self._reconsider_all()
        if self._options.pools and (start := self._steer()):
            return [start]
        if state.idle and (warning := self._idle.step()):
            return [warning]
        order = self.pending.peek()
        is_due = order is not None and (before is None or is_ahead(state.shares, order, before))
        if settled := self._keeper.tidy():
            return [settled]
        if self._options.is_live and (notes := self._keeper.notes.take()):
            return notes
        if self._keeper.step(order if is_due else before):
            return ()
        if is_due:
            return self._attempt(*self.pending.take())
        last = None if before else self.provisioner.step() or self.consolidator.step()
        return [last] if last else None

    def _attempt(self, unit: Unit, workload: Workload) -> Sequence[Decision]:
        state, pods = self._state, pods_of(unit)
        own = None
        if state.reservations:
            own = next((pod.reservation for pod in pods if pod.reservation), None)
        if self._options.is_live and self._is_early(unit, workload):
            return ()
        for pod in pods:
            state.observe(pod)
        starting = self._as_it_starts(pods[0], workload, own)
        if plan := fit(state, starting, own, self._options.nodes):
            if state.reservations and (first := self.start_holder(unit, workload, own)):
                self.pending.retry(unit)
                return [first]
            return [self._start(unit, starting, plan, own)]
        if isinstance(unit, Group) and 0 < len(unit.held) < unit.needed and not unit.placed:
            for uid in list(unit.held):  # the rest do not fit beside them, so all are packed anew
                state.forget(uid)
            self.pending.retry(unit)
            return ()
        decisions = self.evictor.attempt(unit, workload, own)
        if own is not None and own.reason is Reason.KEPT and own.bookings:
            self._keeper.review(unit, workload, own)
        return decisions

    def start_holder(self, unit: Unit, workload: Workload, own: Reservation | None) -> Start | None:
        """Before it takes free room, a larger workload that keeps cards may have that instead."""
        state = self._state
        if own is not None and own.reason is not Reason.KEPT:
            return None
        for holder in self._keeper.first_refusal(order_of(state, unit, workload), workload):
            kept = next((pod.reservation for pod in pods_of(holder) if pod.reservation), None)
            larger = workload_of(state, holder)
            if larger and (plan := fit(state, larger, kept, self._options.nodes)):
                return self._start(holder, larger, plan, kept)
        return None

    def _is_early(self, unit: Unit, workload: Workload) -> bool:
        """Put it to sleep if no Binding is to be expected for it yet."""
        pods = pods_of(unit)
        is_urgent = workload.rank.level < Level.ORDINARY
        until_s = self.misses.rests_until_s(pods[0])
        if until_s > self._state.wall_s():
            self.pending.sleep(unit, workload, None, alone=True, until_s=until_s)
        elif any(pod.obstacle is not None for pod in pods):
            self.pending.sleep(unit, workload, None, alone=True)
        elif not (is_urgent or any(pod.tried for pod in pods)):
            self.pending.sleep(unit, workload, None)
        else:
            return False
        return True

    def _as_it_starts(self, pod: PodState, workload: Workload, own: Reservation | None) -> Workload:
        """One that did not come for its room last time gets only what nobody else wants."""
        if pod in self.misses and (own is None or own.evicted_at is None):
            return replace(workload, rank=Rank(Level.SPARE))
        return workload

    def _start(self, unit: Unit, workload: Workload, plan: Plan, own: Reservation | None) -> Start:
        rank, evicted_at = Rank(*workload.rank[:2]), own.evicted_at if own else None
        if own is not None and own.rank.level is Level.HELD:
            rank = min(rank, own.rank)
        self._state.cancel(own)
        if isinstance(unit, Group):
            self.pending.retry(unit)  # for the members that are left
        return Start(workload, plan, rank, evicted_at)

    def started(self, start: Start) -> None:
        """The driver has booked or reserved its cards."""
        if self._state.reservations:
            lifted = yielding(self._state, start.workload, borrows=True)
            displace(self._state, start.workload, start.plan.bookings, lifted)

    def _steer(self) -> Start | None:
        state = self._state
        while (booking := self.provisioner.steered()) is not None:
            pod = state.pods.get(booking.uid)
            if pod is not None and pod in self.pending and pod.obstacle is None:
                workload = workload_of(state, pod)
                workload = workload and self._as_it_starts(pod, workload, pod.reservation)
                if workload and (plan := fit_at(state, workload, [booking], Bound.LIMIT)):
                    return self._start(pod, workload, plan, pod.reservation)
        return None

    def _may_keep(self, unit: Unit) -> bool:
        pods = pods_of(unit)
        is_able = all(pod.obstacle is None and pod not in self.misses for pod in pods)
        return bool(pods) and unit in self.pending and is_able

    # What has changed.

    def _follow(self, pod: PodState) -> None:
        state = self._state
        self._idle.follow(pod)
        self.pending.follow(pod)
        if pod.group is not None:
            self._broken.follow(pod)
        if pod.uid not in state.pods:
            self._keeper.forget(pod)
            if self._options.is_live:
                bequeath(state, pod)

    def _note_start(self, pod: PodState) -> None:
        state, held = self._state, pod.held
        self._keeper.forget(pod)
        self.misses.started(pod)
        if held is not None and pod.is_lodger:  # until now it could not have been sent away
            self._retry_reserved(held.node)
        if held is not None and self.pending.has_sleepers:
            if not self._started:
                state.timers.at(state.wall_s() + _STARTS_S, self._tell_of_starts)
            self._started[held.node] = None
            lines = state.queues.passed(held, Bound.CLAIM)
            self._is_lent |= any(state.queues.quota(line).guaranteed for line in lines)
            self._is_lent |= bool(lines) and state.queues.tree.has_claims_beyond_leaves

    def _tell_of_starts(self) -> None:
        started, self._started = self._started, {}
        for node in started:
            self.pending.gain(node)
        if self._is_lent:  # its queue's pods on other nodes may be victims now too
            self._is_lent = False
            self.pending.wake_all(evicting=True)

    def _gain(self, node: str) -> None:
        self.pending.gain(node)
        self._keeper.changed()
        self._retry_reserved(node)
        if self.pending.has_sleepers and self._broken.abandoned():
            self.pending.wake_all()

    def _retry_reserved(self, node: str) -> None:
        for pod in self._state.on(node) if self._state.reservations else ():
            if pod.reservation and not pod.reservation.is_ready:
                self.pending.retry(unit_of(self._state, pod))

    def _reconsider_all(self) -> None:
        self._idle.review()
        self.pending.wake_all()
        self._keeper.changed()

    def _expired(self, reservation: Reservation) -> None:
        if reservation.reason is Reason.KEPT:
            self._keeper.expired(reservation)
        elif reservation.is_ready and reservation.reason in _AWAITED and reservation.heir is None:
            self.misses.missed(reservation)

    @property
    def next_s(self) -> float:
        """When it must run again, if nothing changes."""
        return self._state.timers.next_s
