"""Finding room for a whole workload by evictions, whatever entitles it to them."""

from collections.abc import Callable, Collection, Sequence
from itertools import islice

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.allocator.preemption import Preemption
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.request import Request
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.choose import bounded
from gpuctl.scheduling.domains import Domains, largest_first
from gpuctl.scheduling.gang import Packer
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import Evictions, units

_DOMAINS_COMPARED = 6
_PRUNING_PLACEMENTS = 2048


class Clearing:
    """Takes the members one at a time. A subclass says whom one member may evict."""

    def __init__(
        self, state: ClusterState, evictions: Evictions, bound: Bound, budget: WorkBudget
    ) -> None:
        self.state, self.evictions, self.budget, self._bound = state, evictions, budget, bound
        self.evicted: list[Booking] = []
        """The victims of the members so far."""

    def for_one(self, request: Request, nodes: Sequence[str] | None) -> Preemption | None:
        raise NotImplementedError

    def run(
        self,
        workload: Workload,
        nodes: Candidates | None,
        harm: Callable[[Collection[Booking]], tuple[float, ...]],
    ) -> Plan | None:
        """The least harmful plan that was found. The ledger is left as it was."""
        with self.state.as_seen_by(*workload.requests):
            if workload.is_single:
                return self._in(workload, nodes)
            scopes = Domains(self.state, workload, nodes).roomiest_first()
            plans = (self._in(workload, each) for each in scopes if not self.budget.ran_out)
            found = islice(filter(None, plans), _DOMAINS_COMPARED)
            best = min(found, key=lambda plan: harm(plan.evictions), default=None)
            return best and self._pruned(workload, best, nodes, harm)

    def _in(self, workload: Workload, scope: Candidates | None) -> Plan | None:
        state, self.evicted = self.state, []
        packer = None if workload.is_single else Packer(state, workload, self._bound)
        # Nobody is evicted for a member that the group can start without.
        smallest = sorted(workload.requests, key=largest_first, reverse=True)[: workload.least]
        bookings: list[Booking] = []
        unknown: dict[str, tuple[Unknown, ...]] = {}
        with state.ledger.trial():
            for request in sorted(smallest, key=largest_first):
                verdict = state.rules.judge(request.uid)
                booking = packer.put(request, scope) if packer else None
                if booking is None and verdict.refusal is None:
                    booking = self._evict_for(request, workload.nodes_for(request, scope))
                if booking is None:
                    return None
                state.ledger.book(booking)
                bookings.append(booking)
                unknown |= {request.uid: verdict.unknown} if verdict.unknown else {}
        return Plan(tuple(bookings), tuple(self.evicted), unknown)

    def _evict_for(self, request: Request, nodes: Sequence[str] | None) -> Booking | None:
        found: list[Preemption | None] = []

        def search(narrowed: Request) -> Placement | None:
            found.append(last := self.for_one(narrowed, nodes))
            return last.placement if last else None

        if bounded(self.state, request, self._bound, search) is None or found[-1] is None:
            return None
        for victim in self.evictions.whole(found[-1].victims):
            if self.state.ledger.release(victim.uid):
                self.evicted.append(victim)
        return Booking.of(request, found[-1].placement)

    def _pruned(
        self,
        workload: Workload,
        plan: Plan,
        nodes: Candidates | None,
        harm: Callable[[Collection[Booking]], tuple[float, ...]],
    ) -> Plan:
        """Spare the victims that a later member's have made needless, the dearest first."""
        state, chosen = self.state, {booking.uid for booking in plan.bookings}
        requests = tuple(each for each in workload.requests if each.uid in chosen)
        workload = replace(workload, requests=requests, needed=0)
        dearest = sorted(units(state, plan.evictions), key=harm, reverse=True)
        for unit in dearest[: _PRUNING_PLACEMENTS // len(requests) * (len(dearest) > 1)]:
            fewer = tuple(each for each in plan.evictions if each not in unit)
            with state.ledger.trial():
                for uid in (*self.evictions.gone, *(each.uid for each in fewer)):
                    state.ledger.release(uid)
                if packed := admit(state, workload, nodes, self._bound):
                    plan = replace(packed, evictions=fewer)
        return plan
