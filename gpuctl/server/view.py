"""What `serve` knows: the cluster's bookings, and its own claims on top of them. No I/O.

A pod's entry in the ledger is its record, or else a claim::

    waiting --filter--> HELD --bind--> RESERVED --the watch shows its record--> booked
       |
       +--preemption--> NOMINATED
       +--the planner--> PLANNED

The last two become holds at the pod's next filter call. Every claim lapses but a reservation, whose
write may still land.
"""

import enum
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Policies
from gpuctl.errors import InputError
from gpuctl.objects.meta import Loose
from gpuctl.objects.nodes import NodeObject, read_node
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import lacks_record, read_booking
from gpuctl.objects.requests import has_soft_preferences, read_constraints, read_request

log = logging.getLogger(__name__)

_STRANGER_S = 600.0  # how long a pod that only kube-scheduler has shown us is remembered


class Stage(enum.Enum):
    PLANNED = "planned"
    HELD = "held"
    NOMINATED = "nominated"
    RESERVED = "reserved"


@dataclass(slots=True)
class Claim:
    stage: Stage
    booking: Booking
    deadline: float
    """When it lapses; for a reservation, when to ask the API server what became of it."""
    victims: frozenset[str] = frozenset()
    """For a nomination, the pods whose leaving it waits for."""
    sent_version: str = ""
    """For a reservation, the precondition of the write that may land."""
    basis: object = None
    """For a hold, the node and the pod's annotations by which its cards were chosen."""


@dataclass(slots=True)
class Unplaced:
    """A GPU pod with no record: it waits for a node, or it reached one around the scheduler."""

    pod: Pod
    watched: bool = False
    met_at: float = field(default_factory=time.monotonic)
    lost_bind: bool = False
    filtered: bool = False
    hint: str = ""
    """The node that the planner nominated, until the pod's next filter call."""


class ClusterView:
    """Every update can be repeated, and the three kinds of object may arrive in any order."""

    def __init__(self, policies: Policies) -> None:
        self.ledger = Ledger()
        self.policies = policies
        self.synced = False
        self.listeners: list[Callable[[str], object]] = []
        """Called with the name of a node whose cards or bookings have changed."""
        self.gain_listeners: list[Callable[[str], object]] = []
        """The same, but only where the change may have made room."""
        self.pod_listeners: list[Callable[[Pod], object]] = []
        """Called with each state of a pod that is in `unplaced`."""
        self.placed_listeners: list[Callable[[str], object]] = []
        """Called with the UID of a pod that is bound or gone."""
        self.claims: dict[str, Claim] = {}
        self.nominations: dict[str, Claim] = {}  # the few claims that a higher priority overrides
        self.unplaced: dict[str, Unplaced] = {}
        self.unsettled: dict[str, Pod] = {}  # running, with a missing or unreadable record
        self.terminating: set[str] = set()
        self.labels: dict[str, Mapping[str, str]] = {}  # of every bound pod
        self.priorities: Counter[int] = Counter()  # of the ledger's entries that hold a GPU
        self.discouraging: set[str] = set()  # nodes with a PreferNoSchedule taint
        self._observed: set[str] = set()

    def is_hold(self, uid: str) -> bool:
        """Whether the ledger's entry is tentative: nothing has been written, or is being."""
        return uid in self.claims and self.claims[uid].stage is not Stage.RESERVED

    def is_planned(self, uid: str) -> bool:
        return uid in self.claims and self.claims[uid].stage is Stage.PLANNED

    def checked_hold(self, pod: Pod, node: str) -> Booking | None:
        """The cards held there, if nothing that they were chosen by has changed since."""
        claim, books = self.claims.get(pod.uid), self.ledger.books(node)
        if claim is None or claim.stage not in (Stage.PLANNED, Stage.HELD):
            return None
        if claim.booking.node != node:
            return None
        if claim.basis != (books.node, pod.metadata.annotations):
            return None
        return None if books.unsettled or overbookings(books) else claim.booking

    def has_preferences(self, pod: Pod, nodes: Iterable[str]) -> bool:
        """Whether kube-scheduler has a reason of its own to weigh these nodes."""
        if has_soft_preferences(pod):
            return True
        if not self.discouraging:
            return False
        constraints = read_constraints(pod)
        return any(
            taint.effect == "PreferNoSchedule" and not constraints.tolerates(taint)
            for node in filter(None, map(self.ledger.node, self.discouraging.intersection(nodes)))
            for taint in node.taints
        )

    def is_bound(self, uid: str) -> bool:
        return uid in self.labels

    def settled_bookings(self) -> list[Booking]:
        """The entries that the API server has confirmed: the ledger without its claims."""
        return [each for each in self.ledger.bookings() if each.uid not in self.claims]

    # What the API server says.

    def set_node(self, name: str, node: NodeObject | None, gpunode: Loose | None) -> None:
        self.discouraging.discard(name)
        try:
            value = None if node is None else read_node(node, gpunode)
        except InputError as error:
            log.warning("node left out node=%s error=%s", name, error)
            value = None
        if value is None:
            self.ledger.remove_node(name)
            self._notify(name, gain=False)
            return
        if any(taint.effect == "PreferNoSchedule" for taint in value.taints):
            self.discouraging.add(name)
        if self.ledger.set_node(value):
            self._notify(name, gain=True)

    def set_pod(self, pod: Pod) -> None:
        uid = pod.uid
        if pod.terminal:
            self.forget(uid)
        elif pod.spec.node_name:
            self._set_bound(pod)
        else:
            if self.is_bound(uid):  # only a restore of etcd unbinds a pod
                self.forget(uid)
            if pod.names_gpuctl:
                self._set_unplaced(pod)

    def forget(self, uid: str) -> None:
        for table in (self.claims, self.nominations, self.unplaced, self.unsettled, self.labels):
            table.pop(uid, None)
        self.terminating.discard(uid)
        self._observed.discard(uid)
        self._waits_no_more(uid)
        self._enter(uid, None)

    def _waits_no_more(self, uid: str) -> None:
        for listener in self.placed_listeners:
            listener(uid)

    def _set_bound(self, pod: Pod) -> None:
        uid = pod.uid
        self._waits_no_more(uid)
        booking, problem = read_booking(pod)
        self.labels[uid] = _shared_labels(tuple(pod.metadata.labels.items()))
        if pod.metadata.deletion_timestamp:
            self.terminating.add(uid)
        if booking.unsettled:
            self.unsettled[uid] = pod
        else:
            self.unsettled.pop(uid, None)
        if problem and lacks_record(pod):
            earlier = self.unplaced.get(uid)
            was_bound = earlier is not None and earlier.pod.spec.node_name
            self._set_unplaced(pod)
            if was_bound and uid in self.claims:  # a state from before our record was written
                return
        else:
            self.unplaced.pop(uid, None)
        if booking.unsettled and self.ledger.booking(uid) != booking:
            log.warning("node blocked node=%s pod=%s problem=%s", booking.node, pod.key, problem)
        # Pods elsewhere in the cluster say nothing of what competes for the CPU beside the cards.
        node = self.ledger.node(booking.node)
        if uid not in self._observed and (booking.grants or (node and node.cards)):
            try:
                self.observe(read_request(pod, offline=False))
            except InputError:
                self._observed.add(uid)
        self.claims.pop(uid, None)
        self.nominations.pop(uid, None)
        self._enter(uid, booking)

    def _set_unplaced(self, pod: Pod) -> None:
        entry = self.meet(pod)
        entry.pod, entry.watched = pod, True
        for listener in self.pod_listeners:
            listener(pod)

    # What this process decides.

    def meet(self, pod: Pod) -> Unplaced:
        """The pod's entry. kube-scheduler can show us a pod before our own watch does."""
        entry = self.unplaced.get(pod.uid)
        if entry is None:
            entry = self.unplaced[pod.uid] = Unplaced(pod)
        return entry

    def observe(self, request: Request) -> None:
        """Let the policies learn from a pod, once."""
        if request.uid not in self._observed:
            self._observed.add(request.uid)
            self.policies.observe(self.ledger, request)

    def claim(self, claim: Claim) -> None:
        uid = claim.booking.uid
        self.claims[uid] = claim
        self.nominations.pop(uid, None)
        if claim.stage is Stage.NOMINATED:
            self.nominations[uid] = claim
        self._enter(uid, claim.booking)

    def hold(self, pod: Pod, booking: Booking, deadline: float, stage: Stage = Stage.HELD) -> None:
        basis = (self.ledger.node(booking.node), pod.metadata.annotations)
        self.claim(Claim(stage, booking, deadline, basis=basis))

    def withdraw(self, uid: str) -> None:
        """Drop the pod's claim, if it has one."""
        if self.claims.pop(uid, None) is None:
            return
        self.nominations.pop(uid, None)
        pod = self.unplaced[uid].pod if uid in self.unplaced else None
        self._enter(uid, read_booking(pod)[0] if pod and pod.spec.node_name else None)

    def withdraw_plans(self) -> bool:
        """Returns whether there were any."""
        planned = [uid for uid, claim in self.claims.items() if claim.stage is Stage.PLANNED]
        for uid in planned:
            self.withdraw(uid)
        return bool(planned)

    @contextmanager
    def as_seen_by(self, request: Request) -> Iterator[Ledger]:
        """The ledger without the pod's own entry, or the nominations of lower priorities.

        The block must not await, nor change the view.
        """
        lower = (u for u, c in self.nominations.items() if c.booking.priority < request.priority)
        lifted = [self.ledger.release(uid) for uid in (request.uid, *lower)]
        try:
            yield self.ledger
        finally:
            for booking in filter(None, lifted):
                self.ledger.book(booking)

    def announce_gain(self, node: str) -> None:
        self._notify(node, gain=True)

    def lapse(self) -> None:
        """Drop what has run out of time."""
        now = time.monotonic()
        for uid in [uid for uid, claim in self.claims.items() if claim.deadline <= now]:
            if self.is_hold(uid):
                self.withdraw(uid)

    def forget_strangers(self) -> None:
        """Pods that came and went in a gap of the watch, which will never report them."""
        before = time.monotonic() - _STRANGER_S
        for uid in [u for u, e in self.unplaced.items() if not e.watched and e.met_at < before]:
            if uid not in self.claims:
                self.forget(uid)

    def _enter(self, uid: str, booking: Booking | None) -> None:
        earlier = self.ledger.booking(uid)
        if booking is None:
            self.ledger.release(uid)
        else:
            self.ledger.book(booking)
        if earlier != booking:
            if earlier is not None:
                self.priorities[earlier.priority] -= bool(earlier.grants)
                self._notify(earlier.node, gain=True)
            if booking is not None:
                self.priorities[booking.priority] += bool(booking.grants)
        if booking is not None:  # even if equal: a hold may have become a booking
            self._notify(booking.node, gain=False)

    def _notify(self, node: str, *, gain: bool) -> None:
        for listener in (*self.listeners, *self.gain_listeners) if gain else self.listeners:
            listener(node)


@functools.lru_cache(maxsize=4096)
def _shared_labels(items: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    """Replicas have equal labels, and one copy serves them all."""
    return dict(items)
