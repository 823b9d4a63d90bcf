"""What HAMi and Volcano's vGPU share: cards listed in a node's annotation, bookings in a pod's."""

import re
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Card
from gpuctl.core.model.request import Role
from gpuctl.errors import InputError
from gpuctl.objects.dialects.base import MAX_CARDS, MAX_MIB
from gpuctl.objects.pods import Container
from gpuctl.text import quoted

_BOOKED = re.compile(r"([^,\[]+)(?:\[[^,]*\])?,([^,]*),([0-9]{1,9}),([0-9]{1,3})(?:,.*)?")


class Device(Struct):
    """One card. In the JSON form, zero and false are left out."""

    id: str
    count: int = 0
    devmem: int = 0
    devcore: int = 0
    type: str = ""
    numa: int = 0
    health: bool = False
    index: int = 0
    mode: str = ""

    @property
    def model(self) -> str:
        return re.sub(r"^NVIDIA-(?=NVIDIA|Tesla|Quadro|GeForce|GRID)", "", self.type)


def read_devices(text: str, annotation: str, fields: Sequence[str]) -> list[Device]:
    """The cards in a node's annotation. `fields` is their order in the form that is not JSON."""
    try:
        if text.lstrip().startswith("["):
            devices = msgspec.json.decode(text, type=list[Device])
        else:
            rows = [row.strip().split(",") for row in text.split(":") if row.strip()]
            if any(len(row) < fields.index("health") + 1 for row in rows):
                raise msgspec.DecodeError("a device has too few fields")
            named = [dict(zip(fields, row, strict=False)) for row in rows]
            devices = msgspec.convert(named, list[Device], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{annotation} is unreadable ({error}); save the Node again") from error
    sane = all(
        0 <= d.devmem <= MAX_MIB
        and 0 <= d.count <= 4096
        and 0 <= d.index < MAX_CARDS
        and 0 <= d.devcore <= MAX_MIB
        for d in devices
    )
    if not sane or len({d.id for d in devices}) < len(devices) or len(devices) > MAX_CARDS:
        raise InputError(f"{annotation} repeats a card or has impossible figures; correct it")
    return devices


def cards_of(
    devices: Sequence[Device], annotation: str, system: str, *, offered: bool
) -> list[Card]:
    numbered = len({device.index for device in devices}) == len(devices)
    return [
        Card(
            uuid=device.id,
            index=device.index if numbered else position,
            model=device.model,
            memory_mib=device.devmem,
            memory_source=f"annotation {annotation}",
            healthy=device.health and offered,
            fault="" if device.health and offered else f"{system} does not offer it",
            numa_node=device.numa,
            slots=device.count,
            closes_when_full=True,
            enforcement="",
        )
        for position, device in enumerate(devices)
    ]


def read_grants(
    parts: Sequence[str], annotation: str, containers: Sequence[tuple[Role, Container]]
) -> Iterator[Grant]:
    """The bookings in a pod's annotation.

    Each part lists one container's cards. The amounts are in that system's units.
    """
    for position, part in enumerate(parts):
        for device in filter(None, part.split(":")):
            if device.startswith(","):  # a placeholder for a container with no card
                continue
            found = _BOOKED.fullmatch(device.strip())
            if found is None or not containers:
                raise InputError(f"{annotation} has {quoted(device)}, not UUID,NVIDIA,MiB,cores")
            role, container = containers[min(position, len(containers) - 1)]
            yield Grant(container.name, found[1], int(found[3]), int(found[4]), None, role)
