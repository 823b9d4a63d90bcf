"""The GpuNode object, which describes a node's cards."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from gpuctl.core.model.inventory import DEFAULT_SLOTS, Card, Mig, MigProfile
from gpuctl.errors import InputError
from gpuctl.objects.cordons import Cordons, read_cordons
from gpuctl.objects.meta import Condition, Json, Loose, Wire, typed
from gpuctl.objects.records import RecordedSlice
from gpuctl.objects.resource_claims import DRA

Links = tuple[tuple[str, ...], ...]
_MiB = Annotated[int, Meta(ge=0, lt=2**31)]
_Slices = Annotated[int, Meta(ge=1, le=64)]


class _Profile(Wire):
    name: str
    memory_mib: _MiB = field(name="memoryMiB")
    compute_slices: _Slices
    size: _Slices
    starts: tuple[Annotated[int, Meta(ge=0, lt=64)], ...]
    max: _Slices


class _Mig(Wire):
    profiles: tuple[_Profile, ...]
    occupied: tuple[RecordedSlice, ...] = ()


class _Device(Wire):
    uuid: str
    index: int
    model: str
    memory_mib: _MiB = field(name="memoryMiB")
    healthy: bool
    reserved_mib: _MiB = field(default=0, name="reservedMiB")
    foreign_memory_mib: _MiB = field(default=0, name="foreignMemoryMiB")
    idle_memory_mib: _MiB = field(default=0, name="idleMemoryMiB")
    whole_only: bool = False
    fault: str = ""
    fatal_since: str = ""
    numa_node: int | None = None
    slots: Annotated[int, Meta(ge=0, le=4096)] | None = None
    enforcement: str | None = None
    mig: _Mig | None = None


class _Status(Wire):
    conditions: tuple[Condition, ...] = ()
    devices: Annotated[tuple[_Device, ...], Meta(max_length=256)] = ()
    links: Links = ()
    hand_off: str = ""


class FatalFault(Struct, frozen=True):
    """A fault that lasts until the operator clears it, or the node reboots."""

    text: str
    since: str


class Inventory(Struct, frozen=True):
    """What a GpuNode says."""

    cards: tuple[Card, ...]
    links: Links
    ready: bool | None
    """None if the controller has not judged it yet."""


def read_gpunode(gpunode: Loose, *, default_slots: int = DEFAULT_SLOTS) -> Inventory:
    """The cards that the object describes. Raises `InputError` if it cannot be meant."""
    what = f"GpuNode {gpunode.metadata.name}"
    status = typed(gpunode.status, _Status, f"{what}, status")
    cordons, by_dra = read_cordons(gpunode), status.hand_off == DRA
    cards = tuple(_card(device, default_slots, cordons, by_dra) for device in status.devices)
    if len({card.uuid for card in cards}) < len(cards):
        raise InputError(f"{what}: two devices have the same UUID; give each its own")
    if status.links and {len(status.links), *map(len, status.links)} != {len(cards)}:
        size = f"{len(cards)} by {len(cards)}"
        raise InputError(f"{what}: links must be {size}, like its devices; correct or remove them")
    ready = next((c.status == "True" for c in status.conditions if c.type == "Ready"), None)
    return Inventory(cards, status.links, ready)


def fatal_faults(gpunode: Loose) -> dict[str, FatalFault]:
    """By UUID."""
    status = typed(gpunode.status, _Status, f"GpuNode {gpunode.metadata.name}, status")
    return {d.uuid: FatalFault(d.fault, d.fatal_since) for d in status.devices if d.fatal_since}


def _card(device: _Device, default_slots: int, cordons: Cordons, by_dra: bool) -> Card:
    mig = None
    if device.mig is not None:
        mig = Mig(
            tuple(
                MigProfile(p.name, p.memory_mib, p.compute_slices, p.size, p.starts, p.max)
                for p in device.mig.profiles
            ),
            tuple(each.value() for each in device.mig.occupied),
        )
    return Card(
        uuid=device.uuid,
        index=device.index,
        model=device.model,
        memory_mib=device.memory_mib,
        reserved_mib=device.reserved_mib,
        foreign_memory_mib=device.foreign_memory_mib,
        idle_memory_mib=device.idle_memory_mib,
        whole_only=device.whole_only,
        by_dra=by_dra,
        healthy=device.healthy,
        fault=cordons.reason(device.uuid) or device.fault,
        disabled=cordons.covers(device.uuid),
        numa_node=device.numa_node,
        slots=default_slots if device.slots is None else device.slots,
        enforcement=device.enforcement or ("watchdog" if mig is None else "mig"),
        mig=mig,
    )


def encode_devices(cards: Sequence[Card], links: Links, fatal_since: Mapping[str, str]) -> Json:
    """The agent's part of a GpuNode's status. As a merge patch it leaves the conditions alone."""
    typed_devices = [_device(card, fatal_since.get(card.uuid, "")) for card in cards]
    devices: Any = msgspec.json.decode(msgspec.json.encode(typed_devices))
    return {"devices": devices, "links": [list(row) for row in links] or None}


def _mig(mig: Mig) -> _Mig:
    return _Mig(
        tuple(
            _Profile(p.name, p.memory_mib, p.compute_slices, p.size, p.starts, p.max_count)
            for p in mig.profiles
        ),
        tuple(RecordedSlice(each.profile, each.start, each.size) for each in mig.occupied),
    )


def _device(card: Card, fatal_since: str) -> _Device:
    return _Device(
        uuid=card.uuid,
        index=card.index,
        model=card.model,
        memory_mib=card.memory_mib,
        healthy=card.healthy,
        reserved_mib=card.reserved_mib,
        foreign_memory_mib=card.foreign_memory_mib,
        idle_memory_mib=card.idle_memory_mib,
        whole_only=card.whole_only,
        fault=card.fault,
        fatal_since=fatal_since,
        numa_node=card.numa_node,
        slots=card.slots,
        enforcement=card.enforcement,
        mig=_mig(card.mig) if card.mig else None,
    )


def readiness(gpunode: Loose) -> bool | None:
    """What the controller last wrote, if anything."""
    conditions = gpunode.status.get("conditions") or ()
    return next((c.get("status") == "True" for c in conditions if c.get("type") == "Ready"), None)
