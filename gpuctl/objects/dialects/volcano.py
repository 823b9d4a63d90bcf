"""Volcano's two ways to share a card: vGPU, which is HAMi's, and the older one by memory alone.

https://github.com/volcano-sh/volcano/tree/master/pkg/scheduler/api/devices/nvidia
"""

from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.request import Ask, CardFilter, Role
from gpuctl.errors import InputError
from gpuctl.hardware.models import find_model
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects.base import (
    MAX_CARDS,
    MAX_MIB,
    Context,
    Dialect,
    Held,
    Meaning,
    allocatable,
    capacity,
    card_mib,
    count,
    first_container,
    indexes,
    limited,
    limits,
    listed,
    numbered,
    pod_total,
)
from gpuctl.objects.dialects.labels import describe
from gpuctl.objects.dialects.registered import cards_of, read_devices, read_grants
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

VGPU, SHARE = "volcano-vgpu", "volcano-gpushare"
_NAME = "Volcano"
_NUMBER, _MEMORY, _PERCENT, _CORES = _VGPU_NAMES = tuple(
    f"volcano.sh/vgpu-{name}" for name in ("number", "memory", "memory-percentage", "cores")
)
_REGISTER, _ASSIGNED = "volcano.sh/node-vgpu-register", "volcano.sh/vgpu-ids-new"
_FIELDS = ("id", "count", "devmem", "type", "health", "mode")
_CARDS, _SHARE_MEMORY = "volcano.sh/gpu-number", "volcano.sh/gpu-memory"
_INDEX, _UNHEALTHY = "volcano.sh/gpu-index", "volcano.sh/gpu-unhealthy-ids"


class VolcanoVgpu(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        asks = []
        for blank, amounts in limited(pod, _NUMBER, _MEMORY):
            cards = count(amounts, _NUMBER, MAX_COUNT) if _NUMBER in amounts else _MEMORY in amounts
            if cards and blank.role is Role.APP:
                by_percent = _PERCENT in amounts  # which outranks an amount, unlike in HAMi
                ask = replace(
                    blank,
                    count=int(cards),
                    memory_mib=None if by_percent else count(amounts, _MEMORY) or None,
                    memory_percent=count(amounts, _PERCENT, 100) if by_percent else 100,
                    compute=count(amounts, _CORES, FULL_COMPUTE),
                )
                asks.append(ask)
        if not asks:
            return None
        annotations = pod.metadata.annotations
        models = listed(annotations.get("nvidia.com/use-gputype", ""))
        cards_filter = CardFilter(
            models=models,
            excluded_models=()
            if models
            else listed(annotations.get("nvidia.com/nouse-gputype", "")),
            matching="substring",
            uuids=listed(annotations.get("volcano.sh/vgpu-use-gpuuuid", "")),
            excluded_uuids=listed(annotations.get("volcano.sh/vgpu-nouse-gpuuuid", "")),
        )
        system = f"{VGPU} {annotations.get('volcano.sh/vgpu-mode', '')}".strip()
        unit_mib = max(context.memo.get(VGPU, {"": 1}).values())
        unknown = []
        if annotations.get("volcano.sh/vgpu-podgroup-policy") == "spread":
            unknown.append(("cards apart in a group", f"kubectl describe pod -n {pod.namespace}"))
        return Meaning(
            tuple(_in_mib(ask, unit_mib) for ask in asks),
            ((system, tuple(asks)),),
            cards_filter,
            read=frozenset(_VGPU_NAMES),
            untranslated=_NAME,
            unknown=tuple(unknown),
        )

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        devices = read_devices(raw.metadata.annotations.get(_REGISTER, ""), _REGISTER, _FIELDS)
        offered = allocatable(raw, _NUMBER) > 0
        if not devices or (not offered and capacity(raw, "nvidia.com/gpu")):  # it was left behind
            return None
        # The plugin divides by its --gpu-memory-factor, which only the card's real size reveals.
        known, units = find_model(devices[0].model), devices[0].devmem
        real_mib = count(host.labels, "nvidia.com/gpu.memory") or (known.total_mib if known else 0)
        unit_mib = max(round(real_mib / units), 1) if units else 1
        unit_mib = 1024 if 960 <= unit_mib <= 1130 else unit_mib
        mode = "mig" if devices[-1].mode == "mig" else "hami-core"
        system = VGPU if (mode, unit_mib) == ("hami-core", 1) else f"{VGPU} {mode}/{unit_mib}"
        context.memo.setdefault(VGPU, {})[system] = unit_mib
        for base in (VGPU, f"{VGPU} {mode}"):
            context.vary(system, base, lambda ask: _in_mib(ask, unit_mib))
        if unit_mib > 1:
            context.warnings.append(
                f"Node {host.name}: Volcano registers {units} units of a card of {real_mib} MiB, "
                f"so a unit of {_MEMORY} is taken for {unit_mib} MiB"
            )
        if mode == "mig":
            context.warnings.append(
                f"Node {host.name}: Volcano's MIG mode is read as plain shares, "
                "without its templates"
            )
        cards = tuple(
            replace(card, memory_mib=card.memory_mib * unit_mib, numa_node=None)
            for card in cards_of(devices, _REGISTER, _NAME, offered=offered)
        )
        return replace(host, cards=cards, system=system)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        text = pod.metadata.annotations.get(_ASSIGNED)
        if not text or not pod.spec.node_name:
            return None
        asking = [  # unlike HAMi, it lists no other container
            (Role.APP, each) for each in pod.spec.containers if {_NUMBER, _MEMORY} & {*limits(each)}
        ]
        unit_mib = context.memo.get(VGPU, {}).get(node.system if node else "", 1)
        grants = tuple(
            replace(
                each, memory_mib=each.memory_mib * unit_mib, compute=min(each.compute, FULL_COMPUTE)
            )
            for each in read_grants(text.split(";"), _ASSIGNED, asking)
        )
        return Held(pod.spec.node_name, grants) if grants else None


def _in_mib(ask: Ask, unit_mib: int) -> Ask:
    return replace(ask, memory_mib=ask.memory_mib and min(ask.memory_mib * unit_mib, MAX_MIB))


class VolcanoShare(Dialect):
    """Volcano's older way, in which a whole pod has one share of one card, or whole cards."""

    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        if (ask := _share(pod)) is None:
            return None
        # The plugin marks the pod as served after its first container, and then cannot find it:
        # https://github.com/volcano-sh/devices/blob/master/pkg/plugin/nvidia/server.go
        asking = [
            amounts
            for _, amounts in limited(pod, _CARDS, _SHARE_MEMORY)
            if count(amounts, _CARDS) or count(amounts, _SHARE_MEMORY)
        ]
        if len(asking) > 1 and not pod.spec.node_name:
            raise InputError(
                "Volcano's device plugin fails a pod that asks for GPUs in several containers; "
                f"ask in one, or use {_NUMBER}"
            )
        read = frozenset((_CARDS, _SHARE_MEMORY))
        return Meaning((ask,), ((SHARE, (ask,)),), read=read, untranslated=_NAME)

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        number = capacity(raw, _CARDS)
        if not number:
            return None
        described = describe(host)
        if total_mib := capacity(raw, _SHARE_MEMORY):
            source = f"{_SHARE_MEMORY} over {_CARDS}"
            described = replace(
                described, memory_mib=total_mib // number, reserved_mib=0, memory_source=source
            )
        text = raw.metadata.annotations.get(_UNHEALTHY)
        unhealthy = indexes(text, _UNHEALTHY) if text else []
        cards = tuple(
            replace(card, healthy=False, fault=f"it is listed in {_UNHEALTHY}")
            if card.index in unhealthy
            else card
            for card in described.cards(host.name, number, slots=MAX_CARDS)
        )
        return replace(host, cards=cards, system=SHARE)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        text, name = pod.metadata.annotations.get(_INDEX), pod.spec.node_name
        if not text or not name or (ask := _share(pod)) is None:
            return None
        uuids = [numbered(name, index) for index in indexes(text, _INDEX)]
        grants = (
            Grant(ask.container, uuid, ask.memory_on(card_mib(node, uuid)), ask.compute)
            for uuid in uuids
        )
        return Held(name, tuple(grants))


def _share(pod: Pod) -> Ask | None:
    asking = next(limited(pod, _CARDS, _SHARE_MEMORY), None)
    if asking is None:
        return None
    ask = Ask(container=asking[0].container or first_container(pod))
    cards, memory_mib = pod_total(pod, _CARDS), pod_total(pod, _SHARE_MEMORY)
    if cards > MAX_COUNT:
        raise InputError(f"{_CARDS} is {cards}, more than any node has; it counts cards")
    if memory_mib:
        return replace(ask, memory_mib=min(memory_mib, MAX_MIB), compute=0)
    return replace(ask, count=cards) if cards else None
