"""Alibaba's open-gpu-share, by memory or by thousandths of a card. Amounts are per share."""

from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.request import Ask, CardFilter
from gpuctl.errors import InputError
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects.base import (
    MAX_CARDS,
    Context,
    Dialect,
    Held,
    Meaning,
    capacity,
    card_mib,
    count,
    first_container,
    indexes,
    limited,
    listed,
    mebibytes,
    numbered,
)
from gpuctl.objects.dialects.labels import describe
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.objects.quantity import Quantity

SYSTEM = "open-gpu-share"
_PREFIX = "alibabacloud.com/gpu-"
_MEMORY, _MILLI, _COUNT = f"{_PREFIX}mem", f"{_PREFIX}milli", f"{_PREFIX}count"
_INDEX, _MODEL = f"{_PREFIX}index", f"{_PREFIX}card-model"


def _ask(pod: Pod) -> Ask | None:
    amounts: dict[str, Quantity] = {}
    for _, each in limited(pod, _PREFIX):
        amounts |= each
    amounts |= {k: v for k, v in pod.metadata.annotations.items() if k.startswith(_PREFIX)}
    if not amounts:
        return None
    milli, memory_mib = count(amounts, _MILLI, 1000), mebibytes(amounts, _MEMORY)
    shares = count(amounts, _COUNT, MAX_COUNT)
    if not shares and (milli or memory_mib):
        raise InputError(f"{_COUNT} is missing or 0; set it to the number of shares, such as 1")
    ask = Ask(container=first_container(pod), count=shares)
    if milli:
        compute = -(-milli // 10)
        ask = replace(ask, compute=compute, memory_percent=compute, memory_mib=memory_mib or None)
    elif memory_mib:
        ask = replace(ask, compute=0, memory_mib=memory_mib, distinct=False)
    return ask if shares else None


class OpenGpuShare(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        if (ask := _ask(pod)) is None:
            return None
        annotations = pod.metadata.annotations
        if _INDEX in annotations and not pod.spec.node_name:
            context.warnings.append(f"{pod.key}: its pin {_INDEX} is not modelled")
        # Only the variant that counts thousandths reads a model from the pod.
        models = listed(annotations.get(_MODEL, "")) if ask.distinct else ()
        return Meaning((ask,), ((SYSTEM, (ask,)),), CardFilter(models=models))

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        number = capacity(raw, _COUNT) or capacity(raw, _MILLI) // 1000
        if not number:
            return None
        described = describe(host)
        described = replace(described, model=host.labels.get(_MODEL, described.model))
        if total_mib := mebibytes(raw.status.allocatable | raw.status.capacity, _MEMORY):
            source = f"{_MEMORY} over {_COUNT}"
            described = replace(
                described, memory_mib=total_mib // number, reserved_mib=0, memory_source=source
            )
        cards = tuple(described.cards(host.name, number, slots=MAX_CARDS))
        return replace(host, cards=cards, system=SYSTEM)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        text, name = pod.metadata.annotations.get(_INDEX), pod.spec.node_name
        if not text or not name or (ask := _ask(pod)) is None:
            return None
        uuids = [numbered(name, index) for index in indexes(text, _INDEX)]
        grants = (
            Grant(ask.container, uuid, ask.memory_on(card_mib(node, uuid)), ask.compute)
            for uuid in uuids
        )
        return Held(name, tuple(grants))
