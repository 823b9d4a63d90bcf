"""Aliyun's gpushare. A whole pod is on one card, and nothing records the unit of memory."""

from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.request import Ask, Role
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
    first_container,
    indexes,
    limited,
    numbered,
    with_dead,
)
from gpuctl.objects.dialects.labels import describe
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

MEMORY, _COUNT = "aliyun.com/gpu-mem", "aliyun.com/gpu-count"
_SYSTEMS = {1024: "gpushare", 1: "gpushare-mib"}
_INDEX, _POD, _CARD = (f"ALIYUN_COM_GPU_MEM_{name}" for name in ("IDX", "POD", "DEV"))
_ONE_CARD = " with one card"
_SEEN_UNIT = "gpushare unit"


def _unit_of_card(units: int) -> int:
    return 1 if units >= 1000 else 1024  # no card has 1,000 GiB, or less than 1,000 MiB


def unit_of_request(units: int, context: Context) -> int:
    """MiB per unit: as on the cluster's gpushare nodes, or else the only plausible one."""
    seen = context.memo.get(_SEEN_UNIT)
    return seen if isinstance(seen, int) else 1 if units >= 256 else 1024


def units_by_container(pod: Pod) -> dict[str, int]:
    apps = [(ask, amounts) for ask, amounts in limited(pod, MEMORY) if ask.role is Role.APP]
    found = {ask.container: count(amounts, MEMORY, MAX_MIB // 1024) for ask, amounts in apps}
    return {name: units for name, units in found.items() if units}


class Gpushare(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        shares = units_by_container(pod)
        if not shares:
            return None
        units = sum(shares.values())

        def asks(unit_mib: int) -> tuple[Ask, ...]:
            return (Ask(container=next(iter(shares)), memory_mib=units * unit_mib, compute=0),)

        # The kubelet asks the plugin for one container at a time, and the plugin knows a pod only
        # by its total, which it needs to do unless there is one card (pkg/gpu/nvidia/allocate.go).
        suffix = _ONE_CARD if len(shares) > 1 else ""
        if suffix and _SEEN_UNIT in context.memo and not pod.spec.node_name:
            context.warnings.append(
                f"gpushare's device plugin fails a pod with {MEMORY} in several containers, so "
                "such pods are kept off its nodes of several cards; ask in one container"
            )
        foreign = tuple((system + suffix, asks(unit)) for unit, system in _SYSTEMS.items())
        return Meaning(asks(unit_of_request(units, context)), foreign)

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        total = capacity(raw, MEMORY)
        if not total:
            return None
        described = describe(host)
        number = capacity(raw, _COUNT) or count(host.labels, "nvidia.com/gpu.count")
        if not number:
            number = described.count or 1
            context.warnings.append(f"Node {host.name} has no {_COUNT}; {number} is assumed")
        units = max(total // number, 1)
        unit_mib = context.memo[_SEEN_UNIT] = _unit_of_card(units)
        source = f"{MEMORY} over {_COUNT}, read as {'MiB' if unit_mib == 1 else 'GiB'}"
        sized = replace(
            described, memory_mib=units * unit_mib, reserved_mib=0, memory_source=source
        )
        cards = sized.cards(host.name, number, slots=min(units, MAX_CARDS))
        working = with_dead(cards, -(-allocatable(raw, MEMORY) // units), MEMORY)
        system = _SYSTEMS[unit_mib] + (_ONE_CARD if number == 1 else "")
        context.vary(system, _SYSTEMS[unit_mib])
        return replace(host, cards=working, system=system)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        annotations, name = pod.metadata.annotations, pod.spec.node_name
        if _INDEX not in annotations or not name:
            return None
        shares = units_by_container(pod)
        units = count(annotations, _POD, MAX_MIB // 1024) or sum(shares.values())
        card_units = count(annotations, _CARD, MAX_MIB // 1024)
        unit_mib = _unit_of_card(card_units) if card_units else unit_of_request(units, context)
        system = node.system.removesuffix(_ONE_CARD) if node else ""
        unit_mib = next((unit for unit, each in _SYSTEMS.items() if each == system), unit_mib)
        uuid = numbered(name, indexes(annotations[_INDEX], _INDEX)[0])
        grant = Grant(next(iter(shares), first_container(pod)), uuid, units * unit_mib, 0)
        return Held(name, (grant,), card_units * unit_mib) if units else None
