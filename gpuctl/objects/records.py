"""The allocation record: the annotation that is the only stored booking of a pod."""

from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from gpuctl.core.model.booking import Booking, Grant
from gpuctl.core.model.inventory import MigSlice
from gpuctl.core.model.request import HostNeeds, Request, Role
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.meta import micro_time
from gpuctl.objects.pods import Pod
from gpuctl.objects.quantity import rounded_up
from gpuctl.objects.requests import read_host_needs

RECORD_VERSION = 1


class RecordedSlice(Struct):
    profile: str
    start: Annotated[int, Meta(ge=0, lt=64)]
    size: Annotated[int, Meta(ge=1, le=64)]

    def value(self) -> MigSlice:
        return MigSlice(self.profile, self.start, self.size)


class _Device(Struct, omit_defaults=True):
    uuid: str
    memory_mib: Annotated[int, Meta(ge=0, lt=2**31)] = field(name="memoryMiB")
    compute: Annotated[int, Meta(ge=0, le=100)]
    mig: RecordedSlice | None = None

    def grant(self, container: str, role: Role) -> Grant:
        place = self.mig.value() if self.mig else None
        return Grant(container, self.uuid, self.memory_mib, self.compute, place, role)


class _Owner(Struct):
    version: int
    pod_uid: str = field(name="podUID")
    node: str


class _Record(_Owner, kw_only=True):
    time: str = ""
    containers: dict[str, list[_Device]]


_owner, _record = msgspec.json.Decoder(_Owner).decode, msgspec.json.Decoder(_Record).decode


def encode_record(booking: Booking, moment: datetime | None = None) -> str:
    """The annotation's text. `moment` is when it was written, by default now."""
    containers: dict[str, list[_Device]] = {}
    for grant in booking.grants:
        place = grant.mig
        mig = RecordedSlice(place.profile, place.start, place.size) if place else None
        device = _Device(grant.uuid, grant.memory_mib, grant.compute, mig)
        containers.setdefault(grant.container, []).append(device)
    record = _Record(
        RECORD_VERSION, booking.uid, booking.node, time=micro_time(moment), containers=containers
    )
    return msgspec.json.encode(record).decode()


def read_record(pod: Pod) -> tuple[Grant, ...] | None:
    """The pod's grants, in spec order. None if it has no record, or only another pod's or node's.

    Raises `InputError` if the record cannot be read.
    """
    text = pod.metadata.annotations.get(names.ALLOCATION)
    if text is None or not pod.spec.node_name:
        return None
    try:
        owner = _owner(text)
        if (owner.pod_uid, owner.node) != (pod.metadata.uid, pod.spec.node_name):
            return None
        if owner.version != RECORD_VERSION:
            raise InputError(f"{names.ALLOCATION} has version {owner.version}; upgrade gpuctl")
        record = _record(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"{names.ALLOCATION} is unreadable ({error}); recreate the pod") from error
    roles = {container.name: role for role, container in pod.containers()}
    # A container that the spec lacks is still charged: a doubtful booking is never dropped.
    for name in sorted(record.containers):
        roles.setdefault(name, Role.APP)
    grants = []
    for name, role in roles.items():
        for each in record.containers.get(name, ()):
            grants.append(each.grant(name, role))
    return tuple(grants)


def lacks_record(pod: Pod) -> bool:
    """An unreadable record still counts as one: it must not be replaced by a new choice."""
    try:
        return read_record(pod) is None
    except InputError:
        return False


def has_newer_record(pod: Pod) -> bool:
    """Whether a later release wrote it. This one must then leave it alone."""
    try:
        text = pod.metadata.annotations.get(names.ALLOCATION, "")
        return _owner(text).version > RECORD_VERSION
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return False


def read_booking(pod: Pod, request: Request | None = None) -> tuple[Booking, str | None]:
    """What a bound pod holds, and what is wrong with its record, if it needs one.

    Pass the pod's `request` if it has been read, to spare reading its host needs again.
    """
    grants: tuple[Grant, ...] = ()
    problem = None
    if names.ALLOCATION in pod.metadata.annotations or pod.names_gpuctl:
        grants, problem = _checked_record(pod)
    booking = Booking(
        uid=pod.uid,
        namespace=pod.namespace,
        name=pod.metadata.name,
        node=pod.spec.node_name,
        grants=grants,
        host=request.shape.host if request else _booked_host(pod),
        priority=request.priority if request else pod.spec.priority or 0,
        # Until it starts, the agent guarantees that it gets no card without a record.
        unsettled=problem is not None and pod.started,
    )
    return booking, problem


def _checked_record(pod: Pod) -> tuple[tuple[Grant, ...], str | None]:
    """Only a pod for which the kubelet asks the agent can hold a card, so only it needs one."""
    counts = _card_counts(pod)
    try:
        grants = read_record(pod) or ()
    except InputError as error:
        return (), str(error) if counts else None
    recorded = [grant.container for grant in grants]
    if list(map(recorded.count, counts)) == list(counts.values()):
        return grants, None
    return grants, "its record omits a GPU container" if grants else "it has no allocation record"


def _card_counts(pod: Pod) -> dict[str, int]:
    """By container, as the kubelet reads them. Unlike annotations, limits cannot be edited."""
    counts = {}
    for _, container in pod.containers():
        limits = container.resources.limits
        # The webhook would give a hand-written pod the count that it leaves out.
        implied = not pod.metadata.uid and (names.MEMORY in limits or names.COMPUTE in limits)
        try:
            count = rounded_up(limits.get(names.GPU, int(implied)))
        except InputError:
            continue
        if count:
            counts[container.name] = count
    return counts


def _booked_host(pod: Pod) -> HostNeeds:
    """A bound pod's cards are booked even if its other requests cannot be read."""
    try:
        return read_host_needs(pod)
    except InputError:
        return HostNeeds()
