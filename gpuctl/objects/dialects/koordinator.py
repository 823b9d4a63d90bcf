"""Koordinator. A pod's amounts are totals over its containers and cards, in percent or in bytes.

https://github.com/koordinator-sh/koordinator/tree/main/pkg/scheduler/plugins/deviceshare
"""

from typing import Annotated

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import Ask
from gpuctl.errors import InputError
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.base import (
    MAX_CARDS,
    Context,
    Dialect,
    Held,
    Meaning,
    allocatable,
    capacity,
    card_mib,
    count,
    first_container,
    limited,
    mebibytes,
    numbered,
    pod_total,
    with_dead,
)
from gpuctl.objects.dialects.labels import Described, describe
from gpuctl.objects.meta import Wire, typed
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.objects.quantity import Quantity

SYSTEM = "koordinator"
GROUP = "scheduling.koordinator.sh"
_BOTH = "koordinator.sh/gpu"
_SHARED, _CORE, _MEMORY, _RATIO = (
    f"{_BOTH}{suffix}" for suffix in (".shared", "-core", "-memory", "-memory-ratio")
)
_ALLOCATED = f"{GROUP}/device-allocated"
_LAYOUT_HINTS = tuple(
    f"{GROUP}/{name}"
    for name in ("gpu-partition-spec", "device-allocate-hint", "device-joint-allocate")
)


class _Topology(Wire):
    node_id: int = field(default=0, name="nodeID")


class _Device(Wire):
    """A card of a Device object, or a pod's part of one."""

    type: str = ""
    id: str = ""
    minor: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    health: bool = False
    resources: dict[str, Quantity] = {}
    topology: _Topology | None = None


class _Spec(Wire):
    devices: tuple[_Device, ...] = ()


class _Allocated(Wire):
    gpu: tuple[_Device, ...] = ()


class Koordinator(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        if (ask := _ask(pod)) is None:
            return None
        unknown = []
        if any(key in pod.metadata.annotations for key in _LAYOUT_HINTS):
            unknown.append(("device topology", f"kubectl describe pod -n {pod.namespace}"))
        return Meaning(
            (ask,),
            ((SYSTEM, (ask,)),),
            read=frozenset((_BOTH, _SHARED, _CORE, _MEMORY, _RATIO)),
            untranslated="Koordinator",
            unknown=tuple(unknown),
        )

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        listed = context.named(GROUP, "Device").get(host.name)
        number = capacity(raw, _CORE) // FULL_COMPUTE
        if (
            not (listed or number)
            or host.labels.get("node.koordinator.sh/gpu-vendor", "nvidia") != "nvidia"
        ):
            return None
        devices = typed(listed.spec, _Spec, f"Device {host.name}").devices if listed else ()
        gpus, described = [each for each in devices if each.type == "gpu"], describe(host)
        if capacity(raw, nvidia.GPU) > (len(gpus) or number):  # NVIDIA's plugin shares the cards
            return None
        if gpus:
            blank = described.cards(host.name, len(gpus), MAX_CARDS)
            cards = tuple(_card(host.name, *each) for each in zip(blank, gpus, strict=True))
            if len({card.uuid for card in cards}) < len(cards):
                raise InputError("its Device lists a card twice; correct it")
        elif number:
            cards = _from_totals(raw, described, number)
        else:
            return None
        context.vary(SYSTEM, nvidia.WHOLE)
        return replace(host, cards=cards, system=SYSTEM)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        text, name = pod.metadata.annotations.get(_ALLOCATED), pod.spec.node_name
        if not text or not name or (node and node.system != SYSTEM):
            return None
        try:
            allocated = msgspec.json.decode(text, type=_Allocated)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{_ALLOCATED}: {error}") from error
        by_minor = {card.index: card.uuid for card in node.cards} if node else {}
        asking = next(limited(pod, _BOTH, nvidia.GPU), None)
        grants = []
        for each in allocated.gpu:
            uuid = by_minor.get(each.minor, numbered(name, each.minor))
            by_ratio = card_mib(node, uuid) * count(each.resources, _RATIO, 100) // 100
            # Its bytes are a percentage of the card's, so rounding up could overbook the card.
            memory_mib = by_ratio if _is_by_ratio(pod) else 0
            memory_mib = memory_mib or mebibytes(each.resources, _MEMORY)
            container = asking[0].container if asking else first_container(pod)
            grants.append(Grant(container, uuid, memory_mib, count(each.resources, _CORE, 100)))
        return Held(name, tuple(grants)) if grants else None


def _is_by_ratio(pod: Pod) -> bool:
    return not pod_total(pod, _MEMORY, mebibytes)


def _ask(pod: Pod) -> Ask | None:
    asking = next(limited(pod, _BOTH), None)
    if asking is None:
        return None
    both, shares = pod_total(pod, _BOTH), pod_total(pod, _SHARED)
    cores, ratio = pod_total(pod, _CORE), pod_total(pod, _RATIO)
    memory_mib = pod_total(pod, _MEMORY, mebibytes)
    if not (both or shares or cores or ratio or memory_mib):
        return None
    if sum(map(bool, (both, ratio, memory_mib))) != 1 or (both and (cores or shares)):
        raise InputError(f"Koordinator takes {_BOTH} alone, or one of {_MEMORY} and {_RATIO}")
    cores, ratio = cores or both, ratio or both
    cards = shares or max(ratio // 100, 1)
    if cards > MAX_COUNT or any(each % cards or each // cards > 100 for each in (cores, ratio)):
        raise InputError(
            "Koordinator takes up to 100 percent of one card, a multiple of 100, or a multiple of "
            f"{_SHARED}; correct {max(cores, ratio)}"
        )
    return Ask(
        container=asking[0].container,
        count=cards,
        memory_mib=-(-memory_mib // cards) or None,
        memory_percent=ratio // cards,
        compute=cores // cards,
    )


def _card(node: str, blank: Card, device: _Device) -> Card:
    memory_mib = mebibytes(device.resources, _MEMORY)
    if memory_mib:
        blank = replace(blank, memory_mib=memory_mib, reserved_mib=0, memory_source="its Device")
    return replace(
        blank,
        uuid=device.id or numbered(node, device.minor),
        index=device.minor,
        healthy=device.health,
        fault="" if device.health else "its Device says so",
        numa_node=device.topology.node_id if device.topology else None,
        inferred=not (device.id and memory_mib),
    )


def _from_totals(raw: NodeObject, described: Described, number: int) -> tuple[Card, ...]:
    if total_mib := mebibytes(raw.status.allocatable | raw.status.capacity, _MEMORY):
        source = f"{_MEMORY} over the cards"
        described = replace(
            described, memory_mib=total_mib // number, reserved_mib=0, memory_source=source
        )
    cards = described.cards(raw.metadata.name, number, MAX_CARDS)
    return with_dead(cards, allocatable(raw, _CORE) // FULL_COMPUTE, _CORE)
