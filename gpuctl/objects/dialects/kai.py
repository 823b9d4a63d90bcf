"""KAI Scheduler's fractions, which Run:ai shares. They use the nodes of NVIDIA's plugin.

Pods that share a card have one group label, and a reservation pod with that label holds the card
for them. As in KAI's own books, the card is counted under its tenants.

https://github.com/NVIDIA/KAI-Scheduler/blob/main/pkg/scheduler/api/pod_info/pod_info.go
"""

import math
import re
from collections import defaultdict
from fractions import Fraction

from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import Ask, Role
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.base import (
    MAX_CARDS,
    Context,
    Dialect,
    Held,
    Meaning,
    card_mib,
    count,
    first_container,
    limited,
    numbered,
)
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.text import quoted

FRACTION, MEMORY = "gpu-fraction", "gpu-memory"
_GROUP = "runai-gpu-group"
_LABEL = "nvidia.com/gpu.memory"
_DECIMAL = re.compile(r"[0-9]{0,9}\.?[0-9]{1,20}")


class _Cluster:
    def __init__(self, context: Context) -> None:
        tenants = [pod for pod in context.pods if _is_tenant(pod)]
        self.has_tenants = bool(tenants)
        self.asks_in_mib = any(MEMORY in pod.metadata.annotations for pod in tenants)
        self.cards: dict[str, dict[str, int]] = defaultdict(dict)
        """By node and group, a card's number. The input does not tell which card it really is."""
        for pod in sorted(tenants, key=lambda each: each.key):
            for group in _groups(pod) if pod.spec.node_name else ():
                on_node = self.cards[pod.spec.node_name]
                on_node.setdefault(group, len(on_node))


class Kai(Dialect):
    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        if _is_tenant(pod):
            asks, read = (_ask(pod),), frozenset((FRACTION, MEMORY))
            return Meaning(asks, ((nvidia.WHOLE, asks),), read=read, untranslated="KAI")
        group = pod.metadata.labels.get(_GROUP)
        if group and group in context.once(_GROUP, _Cluster).cards.get(pod.spec.node_name, ()):
            return Meaning((), ())
        return None

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        """The plugin's whole cards, with room for several tenants."""
        cluster = context.once(_GROUP, _Cluster)
        node = nvidia.Nvidia().node(host, raw, context) if cluster.has_tenants else None
        if node is None or node.system != nvidia.WHOLE:
            return node
        # KAI shares out the labelled memory, in whole hundreds, and leaves the driver none.
        memory_mib = count(host.labels, _LABEL) // 100 * 100 if cluster.asks_in_mib else 0

        def shared(card: Card) -> Card:
            if memory_mib:
                source = f"label {_LABEL}, as KAI reads it"
                card = replace(card, memory_mib=memory_mib, reserved_mib=0, memory_source=source)
            return replace(card, slots=MAX_CARDS)

        return replace(node, cards=tuple(card if card.mig else shared(card) for card in node.cards))

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        name = pod.spec.node_name
        if not name or not _is_tenant(pod) or not (groups := _groups(pod)):
            return None
        ask, numbers = _ask(pod), context.once(_GROUP, _Cluster).cards[name]
        cards = node.cards if node else ()
        uuids = [
            cards[number].uuid if number < len(cards) else numbered(name, number)
            for number in (numbers[group] for group in groups)
        ]
        grants = (
            Grant(ask.container, uuid, ask.memory_on(card_mib(node, uuid)), ask.compute)
            for uuid in uuids
        )
        return Held(name, tuple(grants), inferred=True)


def _is_tenant(pod: Pod) -> bool:
    """The annotations have no prefix, so they are not read on a pod that asks another way."""
    annotations = pod.metadata.annotations
    if FRACTION not in annotations and MEMORY not in annotations:
        return False
    return not any(limited(pod, *names.GPU_RESOURCE_PREFIXES))


def _groups(pod: Pod) -> list[str]:
    labels = pod.metadata.labels.items()
    return sorted({value for key, value in labels if key.partition("/")[0] == _GROUP})


def _ask(pod: Pod) -> Ask:
    annotations = pod.metadata.annotations
    ask = Ask(
        container=annotations.get("gpu-fraction-container-name") or first_container(pod),
        role=Role.APP,  # even an init container's fraction is held for the pod's life
        count=count(annotations, "gpu-fraction-num-devices", MAX_COUNT) or 1,
    )
    if FRACTION not in annotations:
        if not re.fullmatch("0*[1-9][0-9]{0,8}", annotations[MEMORY]):
            raise InputError(f"{MEMORY} is {quoted(annotations[MEMORY])}; write MiB, such as 2000")
        return replace(ask, memory_mib=count(annotations, MEMORY), compute=0)
    written = annotations[FRACTION]
    if not _DECIMAL.fullmatch(written) or not 0 < Fraction(written) <= 1:
        raise InputError(f"{FRACTION} is {quoted(written)}; write a part of 1, such as 0.5")
    if Fraction(written) == 1 and not pod.spec.node_name:
        raise InputError(f"KAI refuses a {FRACTION} of 1; write the limit {nvidia.GPU}: 1")
    percent = max(math.floor(Fraction(written) * FULL_COMPUTE), 1)
    return replace(ask, memory_percent=percent, compute=percent)
