"""What the scheduler knows of one pod: what its manifest says, and how far it has come."""

import enum
import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.allow_list import unlisted
from gpuctl.objects.asks import is_guest, keeps_apart
from gpuctl.objects.groups import Membership, marked_as, read_membership
from gpuctl.objects.meta import epoch_s
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_booking
from gpuctl.objects.requests import read_request
from gpuctl.objects.resource_claims import other_claims
from gpuctl.objects.rooms import Room, read_room
from gpuctl.objects.ties import PER_NODE, Tie, asks_to_spread, read_tie, replica_of
from gpuctl.scheduling.reservations import SOON_S, Owner, Reservation, Turn

INVALID_REQUEST, NOT_DIRECT = "invalid-request", "not-direct"
STUCK_S = 120.0
"""So long after its grace period, a pod is no longer expected to."""
NEVER_FAILED = -math.inf, -math.inf
_DEFAULT_GRACE_S = 30
_SERVICES = ("ReplicaSet", "Deployment", "StatefulSet", "ReplicationController", "DaemonSet")


class Stop(enum.IntEnum):
    """How far a bound pod has come in leaving."""

    NO = 0
    SLOWLY = 1
    """It is being deleted, with a long grace period ahead."""
    SOON = 2
    """It is being evicted or deleted."""
    OVERDUE = 3
    """Its grace period has run out."""
    STUCK = 4
    """It is long overdue, or on a lost node. Only its cards stay booked."""


class Assumed(Struct, frozen=True):
    """A booking that counts as made, although the API server has not confirmed it.

    Its Binding has been sent, and may land whatever the answer was. Offline, the pod was placed.
    """

    booking: Booking
    sent_version: str = ""
    """The resourceVersion that the write names as its precondition."""
    confirm_at_s: float = math.inf
    """When to ask the API server what became of it."""


class Offered(Struct, frozen=True):
    """Some nodes that kube-scheduler has named for a pod, and when."""

    at_s: float
    nodes: Collection[str]
    is_proposal: bool = False
    """It has also proposed to preempt on some of them."""


class Problem(Struct, frozen=True):
    """Why a pod is not placed: a stable code, and the reason in prose."""

    code: str
    reason: str


class Reading(Struct, kw_only=True):
    """What a manifest means to the scheduler. A dump's reader adds other systems' meanings."""

    request: Request | None = None
    problem: Problem | None = None
    """Why no node could ever take it as it is written."""
    uses_gpu: bool = False
    booking: Booking | None = None
    """What it holds, if it is bound."""
    record_problem: str | None = None
    """What is wrong with the record of a bound pod that needs one."""
    group: Membership | None = None
    apart: bool = False
    guest: bool = False


def read_pod(pod: Pod, request_of: Callable[[Pod], Request] = read_request) -> Reading:
    """Read a pod that is not terminal. A bad request is a result, not an error."""
    reading, mistake = Reading(), None
    try:
        reading.group = read_membership(pod)
        reading.apart, reading.guest = keeps_apart(pod), is_guest(pod)
    except InputError as error:
        mistake = error
    try:
        reading.request = request_of(pod)
        if mistake and reading.request.shape.needs_gpu and not pod.spec.node_name:
            reading.request = None
            raise mistake
        reading.uses_gpu = reading.request.shape.needs_gpu
    except InputError as error:
        reading.problem, reading.uses_gpu = Problem(INVALID_REQUEST, str(error)), pod.names_gpuctl
    if pod.is_direct and reading.request and not pod.spec.node_name:
        _keep_to_allow_list(reading, pod)
    if pod.spec.node_name:
        reading.booking, reading.record_problem = read_booking(pod, reading.request)
        if reading.booking.grants:  # whatever its limits and annotations say now, the record stands
            reading.problem, reading.uses_gpu = None, True
    return reading


def without_resources(request: Request, resources: Collection[str]) -> Request:
    host = request.shape.host
    if len(other := tuple(each for each in host.other if each[0] not in resources)) == len(
        host.other
    ):
        return request
    return replace(request, shape=replace(request.shape, host=replace(host, other=other)))


def _keep_to_allow_list(reading: Reading, pod: Pod) -> None:
    if found := pod.metadata.annotations.get(names.UNLISTED) or unlisted(pod):
        reason = (
            f"{names.DIRECT_SCHEDULER} does not follow {found}; "
            f"create the pod again, with schedulerName: {names.SCHEDULER}"
        )
        reading.request, reading.problem = None, Problem(NOT_DIRECT, reason)


@dataclass(slots=True, eq=False)
class PodState:
    """A pod that is not terminal. Only `ClusterState` changes it."""

    uid: str
    namespace: str
    name: str
    request: Request | None = None
    """None if it cannot be placed; `problem` then says why, unless it runs with a record."""
    problem: Problem | None = None
    uses_gpu: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    owner_kind: str = ""
    owner_name: str = ""
    tie: Tie | None = None
    """What its manifest says against moving it. `moves.tie_of` has the whole answer."""
    preempts: bool = True
    """False under ``preemptionPolicy: Never``, and for a guest."""
    guest: bool = False
    """It may run on cards that are kept for another, and uses no guarantee."""
    is_lodger: bool = False
    """It is a guest, and does run on such cards."""
    user: str = ""
    """For a trace's pod, which has no labels."""
    deadline_s: float = math.inf
    """For how long it may run: its ``activeDeadlineSeconds``."""
    direct: bool = False
    """`serve` binds it by itself, so nothing waits for kube-scheduler's word on it."""
    gated: bool = False
    """Whether it has gpuctl's own scheduling gate, which only kube-scheduler heeds."""
    group: Membership | None = None
    group_mark: str = ""
    service: Owner | None = None
    """The owner whose other replicas it would rather not share a card with."""
    apart: bool = False
    asks_to_spread: bool = False
    ready: bool = False
    endless: bool = False
    """In a replay: the trace gives it no end."""
    created: str | None = None
    started: str | None = None
    """Both as the manifest has them."""

    terminating: bool = False
    grace_s: int = _DEFAULT_GRACE_S
    ends_s: float = math.inf
    """When its grace period runs out, once it is being deleted."""
    condemned_until_s: float = 0.0
    """Until then it is taken to be leaving: its eviction is decided, and has yet to be seen."""
    reclaim_by_s: float | None = None
    """The time by which it has been told that a reclaim will have removed it."""
    was_behind: tuple[str, ...] = ()
    """Each pod that it has been `behind`. A mark that names one of them again is an old one."""
    room: Room | None = None
    """What was last made or kept for it, as noted in its manifest."""
    untracked: bool = False
    """Its Job's finalizer was taken off for an eviction."""
    stop: Stop = Stop.NO

    bound: Booking | None = None
    """What it holds by the API server's account. None until it has a node."""
    assumed: Assumed | None = None
    reservation: Reservation | None = None
    last_held: Booking | None = None
    """What it held when it went."""
    bound_at_s: float | None = None
    """When it was seen to get its node."""
    manifest: Pod | None = None
    """Kept only while a record may have to be written for it."""

    first_seen: int = 0
    seen: int = 0
    """How many pods had been seen when it came, and when it last rose in rank."""
    seen_s: float = 0.0
    turn: Turn | None = None
    watched: bool = True
    """False while only a call from kube-scheduler has shown it, which proves no existence."""
    tried: bool = False
    """Whether a scheduler has turned it down, and so will come back for it."""
    refusal: Offered | None = None
    """Nodes where kube-scheduler lately found that evictions could help. One plan uses it up."""
    asked_s: float = -math.inf
    """When kube-scheduler was last made to try it for the sake of such a refusal."""
    passed: Offered | None = None
    """For a pod whose planned node kube-scheduler refused, the nodes that it passed."""
    obstacle: str | None = None
    """Why it could start on no node, such as a refused claim. Blank while that is not yet known."""
    missed: int = 0
    """How often it was given room, and did not come for it."""
    wasted: int = 0
    """How often pods had been evicted for that room."""
    entitled_s: float | None = None
    """Since when it has waited within its queue's guarantee."""
    observed: bool = False
    """Whether the policies have learnt from it."""
    evicted_at: int | None = None
    """That of the last reservation for which pods were evicted, until that counts as wasted."""
    has_earned: bool = False
    """Pods were evicted or moved for it, or cards were kept. Its room outlasts a failed Binding."""
    failing_s: tuple[float, float] = NEVER_FAILED
    """When the first and the last of a run of its Bindings failed."""
    lost_bind: bool = False
    """Whether a bind was refused, after which it gets a held node despite its preferences."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def owner(self) -> Owner | None:
        """What makes its replacement. The ReplicaSets of one Deployment count as one."""
        return self.service or ((self.namespace, self.owner_name) if self.owner_name else None)

    @property
    def behind(self) -> str:
        """The UID of the pod to which its idle predecessor gave way. It evicts nobody meanwhile."""
        return self.was_behind[-1] if self.was_behind else ""

    @property
    def belongs_to_node(self) -> bool:
        """Whether it is a DaemonSet's or a static pod, which goes when its node does."""
        return self.tie is not None and self.tie.code == PER_NODE

    @property
    def lasts(self) -> bool:
        """Whether it never ends by itself."""
        return self.owner_kind in _SERVICES or self.endless

    @property
    def has_other_claims(self) -> bool:
        """Whether it needs another driver's devices, of which only kube-scheduler knows."""
        pod = self.manifest
        return bool(
            pod and (other_claims(pod) or pod.spec.scheduler_name == names.CLAIMS_SCHEDULER)
        )

    @property
    def held(self) -> Booking | None:
        """What it runs on, or is being bound to."""
        return self.assumed.booking if self.assumed else self.bound

    @property
    def booking(self) -> Booking | None:
        """Its entry in the ledger."""
        if self.reservation:
            return self.reservation.bookings[self.uid]
        return self.assumed.booking if self.assumed else self.bound

    @property
    def runs(self) -> bool:
        """Whether it has a node, and is staying there."""
        return self.stop is Stop.NO and self.held is not None

    @property
    def leaving(self) -> bool:
        return Stop.NO < self.stop < Stop.STUCK

    @property
    def leaves_soon(self) -> bool:
        return self.stop in (Stop.SOON, Stop.OVERDUE)

    @property
    def pending(self) -> bool:
        """Whether it wants a node, with or without a reservation."""
        return not (self.assumed or self.bound or self.terminating) and self.request is not None

    @property
    def waiting(self) -> bool:
        """Whether it wants a node, and has no reservation."""
        return self.pending and self.reservation is None

    @property
    def began_s(self) -> float:
        """When it began to run. One of which nothing says so is taken to be old."""
        began_s = epoch_s(self.started) or self.bound_at_s
        return (epoch_s(self.created) or 0) if began_s is None else began_s

    @property
    def gone_by_s(self) -> float:
        """When it will have gone at the latest, if it has a node."""
        return min(self.ends_s, self.began_s + self.deadline_s + self.grace_s)

    @property
    def created_s(self) -> float:
        return epoch_s(self.created) or self.seen_s

    def describe(self, pod: Pod, reading: Reading, now_s: float = 0.0) -> None:
        """Take over what a new version of its manifest says."""
        metadata, spec, owners = pod.metadata, pod.spec, pod.metadata.owner_references
        owner = next((each for each in owners if each.controller), owners[0]) if owners else None
        self.request, self.problem = reading.request, reading.problem
        self.uses_gpu = reading.uses_gpu
        self.labels = _shared_labels(tuple(metadata.labels.items()))
        self.owner_kind, self.owner_name = (owner.kind, owner.name) if owner else ("", "")
        self.tie, self.asks_to_spread = read_tie(pod, owner), asks_to_spread(pod)
        self.preempts = spec.preemption_policy != "Never" and not reading.guest
        self.guest, self.deadline_s = reading.guest, spec.active_deadline_seconds or math.inf
        gates = spec.scheduling_gates
        self.gated = bool(gates) and any(gate.name == names.BACKLOG_GATE for gate in gates)
        self.group, self.group_mark = reading.group, marked_as(pod) if reading.group else ""
        shares = self.uses_gpu and reading.group is None
        self.service, self.apart = replica_of(pod, owner) if shares else None, reading.apart
        self.created, self.started = metadata.creation_timestamp, pod.status.start_time
        self.manifest = pod if reading.booking is None or reading.record_problem else None
        self.ready, self.direct = False, pod.is_direct
        self.tried |= self.direct
        for each in pod.status.conditions:
            self.ready |= (each.type, each.status) == ("Ready", "True")
            self.tried |= (each.type, each.status) == ("PodScheduled", "False")
        if spec.termination_grace_period_seconds is not None:
            self.grace_s = spec.termination_grace_period_seconds
        if names.RECLAIM_BY in metadata.annotations and self.reclaim_by_s is None:
            self.reclaim_by_s = epoch_s(metadata.annotations[names.RECLAIM_BY])
        lodges = reading.guest and metadata.annotations.get(names.LODGER) == self.uid
        self.is_lodger = (self.is_lodger and lodges) if self.bound else (self.is_lodger or lodges)
        if (marked := metadata.annotations.get(names.BEHIND)) and marked not in self.was_behind:
            self.wait_behind(marked)
        self.room = read_room(pod) if names.ROOM in metadata.annotations else None
        self.untracked = metadata.annotations.get(names.UNTRACKED) == self.uid
        if metadata.deletion_timestamp:
            # A timestamp from a clock that is ahead of ours must not lengthen the grace period.
            given_s = metadata.deletion_grace_period_seconds
            latest_s = now_s + (self.grace_s if given_s is None else given_s)
            self.ends_s = min(self.ends_s, epoch_s(metadata.deletion_timestamp) or now_s, latest_s)
            self.terminating = True

    def wait_behind(self, uid: str) -> None:
        self.was_behind += (uid,)

    def stop_at(self, now_s: float) -> tuple[Stop, float]:
        """How far it has come in leaving, if its node is not lost, and when that next changes."""
        if not self.terminating:
            is_condemned = now_s < self.condemned_until_s
            return (Stop.SOON, self.condemned_until_s) if is_condemned else (Stop.NO, math.inf)
        for stop, until_s in (
            (Stop.SLOWLY, self.ends_s - SOON_S),
            (Stop.SOON, self.ends_s),
            (Stop.OVERDUE, self.ends_s + STUCK_S),
        ):
            if now_s < until_s:
                return stop, until_s
        return Stop.STUCK, math.inf


@functools.lru_cache(maxsize=4096)
def _shared_labels(items: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    """Replicas have equal labels, and one copy serves them all."""
    return dict(items)
