"""Tencent's gpu-manager: hundredths of a card, and memory in blocks of 256 MiB."""

from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.request import Ask, Role
from gpuctl.errors import InputError
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects.base import (
    MAX_MIB,
    Context,
    Dialect,
    Held,
    Meaning,
    allocatable,
    capacity,
    card_mib,
    count,
    indexes,
    limited,
    numbered,
    with_dead,
)
from gpuctl.objects.dialects.labels import describe
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

SYSTEM = "gpu-manager"
_CORES, _BLOCKS = "tencent.com/vcuda-core", "tencent.com/vcuda-memory"
_BLOCK_MIB = 256


def _asks(pod: Pod) -> tuple[Ask, ...]:
    asks = []
    for blank, amounts in limited(pod, _CORES):
        cores = count(amounts, _CORES, MAX_COUNT * FULL_COMPUTE)
        blocks = count(amounts, _BLOCKS, MAX_MIB // _BLOCK_MIB)
        if blank.role is not Role.APP:
            continue
        if cores >= FULL_COMPUTE:
            if cores % FULL_COMPUTE:
                raise InputError(f"{_CORES} is {cores}; write 1 to 99, or a multiple of 100")
            asks.append(replace(blank, count=cores // FULL_COMPUTE))
        elif cores and blocks:
            asks.append(replace(blank, compute=cores, memory_mib=blocks * _BLOCK_MIB))
        elif cores:
            raise InputError(f"a share of {_CORES} gets no card without {_BLOCKS}; add it")
    return tuple(asks)


class GpuManager(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        asks = _asks(pod)
        return Meaning(asks, ((SYSTEM, asks),)) if asks else None

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        number = capacity(raw, _CORES) // FULL_COMPUTE
        if not number:
            return None
        sized = replace(
            describe(host),
            memory_mib=min(capacity(raw, _BLOCKS) // number * _BLOCK_MIB, MAX_MIB),
            reserved_mib=0,
            memory_source=f"{_BLOCKS} over the cards",
        )
        cards = sized.cards(host.name, number, slots=FULL_COMPUTE)
        working = with_dead(cards, allocatable(raw, _CORES) // FULL_COMPUTE, _CORES)
        return replace(host, cards=working, system=SYSTEM)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        """The cards that its extender chose at filter time, which is before the pod is bound."""
        annotations = pod.metadata.annotations
        name = pod.spec.node_name or annotations.get("tencent.com/predicate-node")
        positions = {each.name: position for position, each in enumerate(pod.spec.containers)}
        grants = []
        for ask in _asks(pod):
            key = f"tencent.com/predicate-gpu-idx-{positions[ask.container]}"
            if not name or not annotations.get(key):
                return None
            for uuid in (numbered(name, index) for index in indexes(annotations[key], key)):
                memory_mib = ask.memory_on(card_mib(node, uuid))
                grants.append(Grant(ask.container, uuid, memory_mib, ask.compute))
        return Held(name, tuple(grants)) if name and grants else None
