"""What the scheduler knows of one pod: what its manifest says, and how far it has come."""

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.asks import keeps_apart
from gpuctl.objects.groups import Membership, marked_as, read_membership
from gpuctl.objects.meta import epoch_s
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_booking
from gpuctl.objects.requests import read_request
from gpuctl.objects.ties import Tie, read_tie, replica_of

INVALID_REQUEST = "invalid-request"


class Stage(enum.Enum):
    """Why cards are assumed for a pod that has no record yet. The values label a metric."""

    PLANNED = "planned"
    """It is next in kube-scheduler's queue, and has been told its node early."""
    HELD = "held"
    """Filter has answered with the node, and bind is expected."""
    NOMINATED = "nominated"
    """Its victims are leaving. Unlike kube-scheduler's nomination, this is not on the pod."""
    GATHERED = "gathered"
    """Enough of its group have cards too. It keeps them until all are bound, or none will be."""
    KEPT = "kept"
    """Its group has waited long, and gets these cards as the pods on them end."""
    RESERVED = "reserved"
    """Its record has been sent, and may land whatever the answer was."""


class Assumed(Struct, frozen=True):
    """A booking that the API server has not confirmed, as in kube-scheduler's cache."""

    stage: Stage
    booking: Booking
    deadline_s: float = float("inf")
    """When it expires; for a reservation, when to ask the API server what became of it."""
    victims: frozenset[str] = frozenset()
    """For a nomination, the UIDs of the pods whose leaving it waits for."""
    sent_version: str = ""
    """For a reservation, the resourceVersion that the write names as its precondition."""
    basis: object = None
    """For a hold, the node and the pod's shape by which its cards were chosen."""
    firm: bool = False
    """It is within its queue's guarantee. As a nomination it then gives way to nobody."""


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


def read_pod(pod: Pod, request_of: Callable[[Pod], Request] = read_request) -> Reading:
    """Read a pod that is not terminal. A bad request is a result, not an error."""
    reading, mistake = Reading(), None
    try:
        reading.group = read_membership(pod)
        reading.apart = keeps_apart(pod)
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
    if pod.spec.node_name:
        reading.booking, reading.record_problem = read_booking(pod, reading.request)
        if reading.booking.grants:  # whatever its limits and annotations say now, the record stands
            reading.problem, reading.uses_gpu = None, True
    return reading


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
    terminating: bool = False
    preempts: bool = True
    """False under ``preemptionPolicy: Never``."""
    gated: bool = False
    """Whether it has gpuctl's own scheduling gate, which only kube-scheduler heeds."""
    group: Membership | None = None
    group_mark: str = ""
    service: tuple[str, str] | None = None
    """The owner whose other replicas it would rather not share a card with."""
    apart: bool = False
    created: str | None = None
    started: str | None = None
    """Both as the manifest has them."""
    bound_at_s: float | None = None
    """When it was seen to get its node, in seconds since 1970."""

    bound: Booking | None = None
    """What it holds by the API server's account. None until it has a node."""
    assumed: Assumed | None = None
    manifest: Pod | None = None
    """Kept only while a record may have to be written for it."""
    watched: bool = True
    """False while only a call from kube-scheduler has shown it, which proves no existence."""
    observed: bool = False
    """Whether the policies have learnt from it."""
    lost_bind: bool = False
    """Whether a bind was refused, after which it gets a held node despite its preferences."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def booking(self) -> Booking | None:
        """Its entry in the ledger."""
        return self.assumed.booking if self.assumed else self.bound

    @property
    def stage(self) -> Stage | None:
        return self.assumed.stage if self.assumed else None

    @property
    def waiting(self) -> bool:
        """Whether it wants a node, and nothing is assumed for it."""
        return self.booking is None and self.request is not None and not self.terminating

    @property
    def nominated(self) -> bool:
        return self.stage is Stage.NOMINATED

    def age_s(self, now_s: float) -> float:
        """For how long it has run. One of which nothing says so is taken to be old."""
        began_s = epoch_s(self.started) or self.bound_at_s
        return max(now_s - ((epoch_s(self.created) or 0) if began_s is None else began_s), 0)

    def describe(self, pod: Pod, reading: Reading) -> None:
        """Take over what a new version of its manifest says."""
        owners = pod.metadata.owner_references
        owner = next((each for each in owners if each.controller), owners[0]) if owners else None
        self.request, self.problem = reading.request, reading.problem
        self.uses_gpu = reading.uses_gpu
        self.labels = _shared_labels(tuple(pod.metadata.labels.items()))
        self.owner_kind, self.owner_name = (owner.kind, owner.name) if owner else ("", "")
        self.tie = read_tie(pod, owner)
        self.terminating |= bool(pod.metadata.deletion_timestamp)
        self.preempts = pod.spec.preemption_policy != "Never"
        gates = pod.spec.scheduling_gates
        self.gated = bool(gates) and any(gate.name == names.BACKLOG_GATE for gate in gates)
        self.group, self.group_mark = reading.group, marked_as(pod) if reading.group else ""
        shares = self.uses_gpu and reading.group is None
        self.service, self.apart = replica_of(pod, owner) if shares else None, reading.apart
        self.created, self.started = pod.metadata.creation_timestamp, pod.status.start_time
        self.manifest = pod if reading.booking is None or reading.record_problem else None


@functools.lru_cache(maxsize=4096)
def _shared_labels(items: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    """Replicas have equal labels, and one copy serves them all."""
    return dict(items)
