"""HAMi. Its amounts are per card, and its bookings are in a pod annotation."""

import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import CardFilter
from gpuctl.errors import InputError
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.base import (
    MAX_CARDS,
    MAX_MIB,
    Context,
    Dialect,
    Held,
    Meaning,
    allocatable,
    capacity,
    count,
    limited,
    listed,
)
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.text import quoted

SYSTEM = "hami"
MEMORY, PERCENT, CORES = "nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"
_REGISTER, _ALLOCATED = "hami.io/node-nvidia-register", "hami.io/vgpu-devices-allocated"
_FILTERS = tuple(
    f"nvidia.com/{n}" for n in ("use-gputype", "nouse-gputype", "use-gpuuuid", "nouse-gpuuuid")
)
_BOOKED = re.compile(r"([^,\[]+)(?:\[[^,]*\])?,([^,]*),([0-9]{1,9}),([0-9]{1,3})(?:,.*)?")


class _Device(Struct):
    """In the JSON form, zero and false are left out."""

    id: str
    count: int = 0
    devmem: int = 0
    devcore: int = 0
    type: str = ""
    numa: int = 0
    health: bool = False
    index: int = 0
    mode: str = ""


class Hami(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        asks, own_syntax = [], False
        for blank, amounts in limited(pod, nvidia.GPU):
            sized = any(name in amounts for name in (MEMORY, PERCENT, CORES))
            own_syntax |= sized
            cards = count(amounts, nvidia.GPU, MAX_COUNT) if nvidia.GPU in amounts else int(sized)
            memory_mib, percent = count(amounts, MEMORY), count(amounts, PERCENT, 100) or 100
            implied = FULL_COMPUTE if not memory_mib and percent == 100 else 0
            compute = min(count(amounts, CORES), FULL_COMPUTE) if CORES in amounts else implied
            ask = replace(blank, count=cards, memory_percent=percent, compute=compute)
            asks += [replace(ask, memory_mib=memory_mib or None)] if cards else []
        annotations = pod.metadata.annotations
        wanted = [listed(annotations.get(key, "")) for key in _FILTERS]
        if not asks or not (own_syntax or any(wanted)):
            return None
        cards_filter = CardFilter(
            models=wanted[0],
            excluded_models=wanted[1],
            matching="substring",
            uuids=wanted[2],
            excluded_uuids=wanted[3],
        )
        spreads = annotations.get("hami.io/node-scheduler-policy") == "spread"
        return Meaning(
            tuple(asks), ((SYSTEM, tuple(asks)),), cards_filter, "spread" if spreads else None
        )

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        devices = _devices(raw.metadata.annotations.get(_REGISTER, ""))
        # HAMi leaves the annotation behind when NVIDIA's plugin takes the node back.
        replaced = capacity(raw, nvidia.GPU) == len(devices) < sum(d.count for d in devices)
        if not devices or replaced:
            return None
        offered = nvidia.GPU not in raw.status.allocatable or allocatable(raw, nvidia.GPU) > 0
        numbered = len({device.index for device in devices}) == len(devices)
        if any(device.mode == "mig" for device in devices):
            context.warnings.append(
                f"Node {host.name}: HAMi's MIG mode is read as plain shares, without its templates"
            )
        if any(device.devcore > FULL_COMPUTE for device in devices):
            context.warnings.append(
                f"Node {host.name}: HAMi oversubscribes compute here; gpuctl counts 100 a card"
            )
        cards = tuple(
            Card(
                uuid=device.id,
                index=device.index if numbered else position,
                model=re.sub(r"^NVIDIA-(?=NVIDIA|Tesla|Quadro|GeForce|GRID)", "", device.type),
                memory_mib=device.devmem,
                memory_source=f"annotation {_REGISTER}",
                healthy=device.health and offered,
                fault="" if device.health and offered else "HAMi does not offer it",
                numa_node=device.numa,
                slots=device.count,
                enforcement="",
            )
            for position, device in enumerate(devices)
        )
        return replace(host, cards=cards, system=SYSTEM)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        text = pod.metadata.annotations.get(_ALLOCATED)
        if not text or not pod.spec.node_name:
            return None
        parts = text.removesuffix(";").split(";")
        containers = list(pod.containers())
        if len(parts) < len(containers):  # before 2.9, init containers are not listed
            containers = containers[len(pod.spec.init_containers) :]
        grants = []
        for position, part in enumerate(parts):
            for device in filter(None, part.split(":")):
                if device.startswith(","):  # a placeholder for a container with no card
                    continue
                found = _BOOKED.fullmatch(device.strip())
                if found is None or not containers:
                    raise InputError(
                        f"{_ALLOCATED} has {quoted(device)}, not UUID,NVIDIA,MiB,cores"
                    )
                role, container = containers[min(position, len(containers) - 1)]
                compute = min(int(found[4]), FULL_COMPUTE)
                grants.append(Grant(container.name, found[1], int(found[3]), compute, None, role))
        return Held(pod.spec.node_name, tuple(grants)) if grants else None


def _devices(text: str) -> list[_Device]:
    try:
        if text.lstrip().startswith("["):
            devices = msgspec.json.decode(text, type=list[_Device])
        else:
            fields = _Device.__struct_fields__
            rows = [row.strip().split(",") for row in text.split(":") if row.strip()]
            if any(len(row) < fields.index("health") + 1 for row in rows):
                raise msgspec.DecodeError("a device has too few fields")
            named = [dict(zip(fields, row, strict=False)) for row in rows]
            devices = msgspec.convert(named, list[_Device], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{_REGISTER} is unreadable ({error}); save the Node again") from error
    sane = all(
        0 <= d.devmem <= MAX_MIB and 0 <= d.count <= 4096 and 0 <= d.index < MAX_CARDS
        for d in devices
    )
    if not sane or len({d.id for d in devices}) < len(devices) or len(devices) > MAX_CARDS:
        raise InputError(f"{_REGISTER} repeats a card or has impossible figures; correct it")
    return devices
