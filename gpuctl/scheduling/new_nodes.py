"""Which nodes to buy: the waiting pods, packed onto empty nodes that do not exist yet."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.refusal import Code, Refused
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.domains import Domains, largest_first
from gpuctl.scheduling.gang import BINPACK, Packer
from gpuctl.scheduling.node_template import Supply
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.ranks import workload_of
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload

EXPENDABLE_BELOW = -10
"""As in Cluster Autoscaler, no node is bought for a pod of a lower priority."""
_PODS_PER_PASS = 2000
_TIGHTENED_PODS = 24

Order = tuple[str, str]
"""A pool's name, and a zone if the node must be in one."""


@dataclass
class Growth:
    """The nodes that are needed, and what that means for each pod, by UID."""

    nodes: Counter[Order] = field(default_factory=Counter)
    pools: dict[str, str] = field(default_factory=dict)
    """The pool of the node that is needed for it."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why none is."""
    bookings: list[Booking] = field(default_factory=list)
    """The places of those that fit on nodes that exist."""

    def words(self, uid: str) -> str:
        """For a pod's author. Blank for a pod that needs no new node."""
        if uid in self.pools:
            return f"a node of the pool {self.pools[uid]} is coming for it"
        return f"no node is coming for it: {self.reasons[uid]}" if uid in self.reasons else ""


def grow(state: ClusterState, waiting: Iterable[PodState], supplies: Sequence[Supply]) -> Growth:
    """Highest priority and then largest first, in the first pool that fits. Nothing is changed."""
    growth, workloads = Growth(), dict[Hashable, Workload]()
    for pod in waiting:
        group, request = state.groups.gathering(pod.uid), pod.request
        if request is None or not pod.uses_gpu or (key := group or pod.uid) in workloads:
            continue
        if request.constraints and request.constraints.gates:
            growth.reasons[pod.uid] = messages.brief(Code.GATED)
        elif request.priority < EXPENDABLE_BELOW:
            growth.reasons[pod.uid] = f"its priority is below {EXPENDABLE_BELOW}"
        elif workload := workload_of(state, group or pod):
            workloads[key] = workload
        else:
            growth.reasons[pod.uid] = "its group is not complete"
    oldest = sorted(workloads.values(), key=lambda each: -each.priority)[:_PODS_PER_PASS]
    ordered = sorted(oldest, key=lambda w: (-w.priority, min(map(largest_first, w.requests))))
    with state.ledger.trial():
        for request in (request for each in ordered for request in each.requests):
            state.ledger.release(request.uid)
        # A new node would come later than the room of a pod that is about to leave.
        for uid in state.leaving if ordered else ():
            if state.pods[uid].stop is not Stop.SLOWLY:
                state.ledger.release(uid)
        _Buyer(state, supplies, growth).run(ordered)
    return growth


class _Buyer:
    """Works inside a trial, in which it adds nodes and books pods."""

    def __init__(self, state: ClusterState, supplies: Sequence[Supply], growth: Growth) -> None:
        self._state, self._ledger, self._growth = state, state.ledger, growth
        self._supplies = supplies
        self._new: dict[str, Order] = {}  # by the node's name
        self._booked: dict[str, Booking] = {}

    def run(self, workloads: list[Workload]) -> None:
        state, growth, hopeless = self._state, self._growth, dict[Hashable, str]()
        for workload in workloads:
            kind = state.queues.of(workload.requests[0].namespace), workload.kind(state.rules)
            if kind not in hopeless and not self._place(workload) and (why := self._buy(workload)):
                hopeless[kind] = why
            left = (each.uid for each in workload.requests if each.uid not in self._booked)
            growth.reasons |= dict.fromkeys(
                left, hopeless.get(kind, "its group can start without it")
            )
        self._tighten(workloads)
        used = {booking.node for booking in self._booked.values()}
        growth.nodes.update(order for name, order in self._new.items() if name in used)
        for uid, booking in self._booked.items():
            if booking.node in self._new:
                growth.pools[uid] = self._new[booking.node][0]
            else:
                growth.bookings.append(booking)

    def _place(self, workload: Workload, nodes: Candidates | None = None) -> bool:
        packer = Packer(self._state, workload, policy=BINPACK)
        if workload.is_single:
            bookings = tuple(filter(None, [packer.put(workload.requests[0], nodes)]))
        else:
            bookings = plan.bookings if (plan := packer.pack(nodes)) else ()
        for booking in bookings:
            self._ledger.book(booking)
            self._booked[booking.uid] = booking
        return bool(bookings)

    def _buy(self, workload: Workload) -> str:
        """Add the fewest nodes of one pool with which it fits, and place it. Or say why not."""
        reasons = []
        for supply in self._supplies:
            why = supply.problem
            for zone in () if why else ("", *supply.zones):
                if not (problem := self._try(workload, supply, zone)):
                    return ""
                why = why or problem
            reasons.append(f"pool {supply.pool.name}: {why}")
        return "; ".join(reasons[:3])

    def _try(self, workload: Workload, supply: Supply, zone: str) -> str:
        state, pool = self._state, supply.pool
        room = supply.headroom - sum(name == pool.name for name, _ in self._new.values())
        added: list[str] = []
        with self._ledger.trial() as trial:
            for name in self._names(pool.name, workload.core.least):
                self._ledger.set_node(supply.node(name, zone))
                added.append(name)
                if len(added) == 1 and (why := self._unfit(workload, name)):
                    return why
                if len(added) > room:
                    return f"it may have no more than its maxNodes of {pool.max_nodes}"
                enough = (
                    workload.is_single or Domains(state, workload, None).most() >= workload.least
                )
                if enough and self._place(workload):
                    self._new |= dict.fromkeys(added, (pool.name, zone))
                    trial.keep()
                    return ""
        if state.queues.limits(workload.requests[0].namespace):
            return "its group does not fit on new nodes, or within its queue's limit"
        return "its group does not fit on new nodes"

    def _unfit(self, workload: Workload, name: str) -> str:
        """Why an empty node would take none of its pods."""
        why = ""
        for request in {(r.shape, r.constraints): r for r in workload.requests}.values():
            outcome = judge(self._state, request, [name])
            if not isinstance(outcome, Refused):
                return ""
            why = messages.describe_node(outcome.nearest).replace(name, "a new node")
            if outcome.nearest.code is Code.QUEUE:  # figures that change would cost a write each
                why = messages.brief(Code.QUEUE)
        return why

    def _names(self, pool: str, count: int) -> Iterator[str]:
        return (f"new {pool} {len(self._new) + number}" for number in range(count))

    def _tighten(self, workloads: list[Workload]) -> None:
        """Best fit can open a node too many. For a few pods, a search settles that."""
        singles = [each.requests[0] for each in workloads if each.is_single]
        requests = tuple(each for each in singles if each.uid in self._booked)
        while self._new and len(self._booked) == len(requests) <= _TIGHTENED_PODS:
            last = next(reversed(self._new))
            others = Candidates(name for name in self._ledger.table().rows if name != last)
            with self._ledger.trial() as trial:
                for request in requests:
                    self._ledger.release(request.uid)
                if len(requests) < 2 or not self._place(Workload(requests), others):
                    return
                self._ledger.remove_node(last)
                del self._new[last]
                trial.keep()
