"""Driving the cycle on a snapshot: each decision is applied to its state, and to nothing else."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from gpuctl.errors import RunError
from gpuctl.inputs.model import Snapshot
from gpuctl.scheduling.cycle import Cycle, Options
from gpuctl.scheduling.decisions import Cause, CutShort, Decision, Evict, Start
from gpuctl.scheduling.pods import Assumed, PodState
from gpuctl.scheduling.ranks import unit_of
from gpuctl.simulator.reasons import Reasons

Progress = Callable[[list[PodState]], Iterable[PodState]]
MOST_EVICTIONS = 100
"""Of one pod, while none arrives and none ends. More would be a fault of the cycle's."""


class DryRun:
    """The policy first learns from the bound pods, as a `serve` that has just started does.

    With `evicts`, victims leave at once. Without, their room is only reserved, as it is in `serve`
    while they stop; and with `preempts` too, priorities reserve room as guarantees do.
    """

    def __init__(
        self, snapshot: Snapshot, policy_name: str, *, evicts: bool = False, preempts: bool = False
    ) -> None:
        self.snapshot, self.state = snapshot, snapshot.state
        self.candidates = snapshot.candidates()
        self.reasons = Reasons(snapshot)
        self._evicts = evicts
        # Only gpuctl keeps cards for a pod that has waited long.
        self.options = Options(
            preempts=evicts or preempts, keeps=snapshot.installed, nodes=self.candidates
        )
        self._set_aside: dict[str, PodState] = {}
        self._evicted = Counter[str]()
        self.state.foresee(policy_name)
        self.state.mark_synced()

    def run(
        self,
        until: Collection[PodState] = (),
        only: Callable[[PodState], bool] = lambda _: True,
        progress: Progress = iter,
    ) -> None:
        """Give waiting pods their turns, up to the last of `until`, and say why the rest wait."""
        state, waiting = self.state, [pod for pod in self.snapshot.waiting() if only(pod)]
        for number, pod in enumerate(waiting):
            pod.turn = number, ""
        cycle = Cycle(state, self.options, lambda pod: only(pod) and pod.uid not in self._set_aside)
        steps = self._steps(cycle, until)
        for _ in progress(waiting):
            next(steps, None)
        for _ in steps:
            pass
        # Nothing makes these again, so they take only what is left. The report shows them there.
        set_aside, self._set_aside, cycle.evictor.may_evict = self._set_aside, {}, False
        for pod in set_aside.values():
            cycle.pending.follow(pod)
        for _ in self._steps(cycle, ()) if set_aside else ():
            pass
        cycle.close()
        asked = until or [pod for pod in state.pods.values() if pod.pending and only(pod)]
        self.reasons.note(pod for pod in asked if pod.pending)
        self._release_all()

    def _steps(self, cycle: Cycle, until: Collection[PodState]) -> Iterator[None]:
        left = list(until)
        while (decisions := cycle.step()) is not None:
            for decision in decisions:
                self._apply(cycle, decision)
            while left and not cycle.pending.is_due(unit_of(self.state, left[-1])):
                left.pop()
            if until and not left:
                return
            yield

    def _apply(self, cycle: Cycle, decision: Decision) -> None:
        if isinstance(decision, Start):
            self.start(decision)
            cycle.started(decision)
        elif isinstance(decision, Evict):
            self.reasons.causes[decision.reservation] = decision.cause
            if self._evicts:
                self._evict(decision)
        elif isinstance(decision, CutShort):
            self.reasons.cut_short.add(decision.uid)

    def start(self, start: Start) -> None:
        """Book its pods."""
        outcomes, groups = self.snapshot.outcomes, self.state.groups
        for booking in start.plan.bookings:
            self.state.assume(Assumed(booking))
            unknown = start.plan.unknown.get(booking.uid, ())
            if group := groups.of(booking.uid):
                unknown += group.terms.unknown
            if booking.uid in outcomes or unknown:
                outcome = outcomes[booking.uid]
                outcome.refusal, outcome.unknown = None, unknown

    def _evict(self, decision: Evict) -> None:
        """A victim's replacement then waits, behind the others of its priority."""
        state, first = self.state, next(iter(decision.reservation.bookings.values()))
        group, queue = state.groups.gathering(first.uid), state.queues.of(first.namespace)
        why = f"it would be evicted for {f'the group {group.name}' if group else first.key}"
        if queue and decision.cause is Cause.RECLAIMED:
            why += f", within the guarantee of {queue.name}"
        elif queue and decision.cause is Cause.FAIR_SHARE:
            why += f", within the fair share of {queue.name}"
        victims = [state.pods[each.booking.uid] for unit in decision.victims for each in unit]
        outcome = self.snapshot.outcomes[first.uid]
        outcome.victims += tuple(each.key for each in victims)
        for victim in victims:
            if victim.terminating:
                state.remove_pod(victim.uid)
                continue
            self._evicted[victim.uid] += 1
            if self._evicted[victim.uid] > MOST_EVICTIONS:
                raise RunError(f"{victim.key} is evicted again and again; please report this input")
            state.seen += 1
            victim.turn, victim.tried = (len(state.pods) + state.seen, ""), False
            victim.first_seen = victim.seen = state.seen
            state.set_idle(victim.uid, None)
            if victim.owner is None:
                self._set_aside[victim.uid] = victim
            self.snapshot.unbind(victim, why)

    def _release_all(self) -> None:
        """A report shows what pods hold, and not what is reserved."""
        state = self.state
        for reservation in list(state.reservations):
            state.cancel(reservation)
        for uid in list(state.leaving):
            state.reprieve(state.pods[uid])
