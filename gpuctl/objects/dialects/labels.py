"""What a node's labels say about its cards: GPU feature discovery's, then the clouds'."""

import re

from msgspec import Struct

from gpuctl.core.model.inventory import DEFAULT_SLOTS, Card, Node
from gpuctl.errors import InputError
from gpuctl.hardware.instances import cards_of_instance, part_of_card
from gpuctl.hardware.models import CardModel, find_model
from gpuctl.objects.dialects.base import MAX_CARDS, count, numbered

_MODEL_LABELS = (
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "alibabacloud.com/gpu-card-model",
    "aliyun.accelerator/nvidia_name",
    "gaia.tencent.com/gpu-model",
    "node.koordinator.sh/gpu-model",
    "accelerator",
)
_COUNT_LABELS = (
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
)
_MEMORY_LABELS = ("karpenter.k8s.aws/instance-gpu-memory", "eks.amazonaws.com/instance-gpu-memory")
_TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
_VENDORS = ("nvidia", "gpu", "true", "amd")
# GKE's name for the 40 GB card has no size in it.
_GKE_NAMES = {"nvidia-tesla-a100": "A100 40GB", "nvidia-tesla-v100": "V100 16GB"}


class Described(Struct, frozen=True):
    model: str = ""
    known: CardModel | None = None
    memory_mib: int = 0
    reserved_mib: int = 0
    memory_source: str = ""
    count: int = 0
    """Physical cards, by the cloud's word; 0 if it does not say."""

    def cards(self, node: str, number: int, slots: int = DEFAULT_SLOTS) -> list[Card]:
        if number > MAX_CARDS:
            raise InputError(f"it would have {number} cards; gpuctl reads at most {MAX_CARDS}")
        return [
            Card(
                uuid=numbered(node, index),
                index=index,
                model=self.model,
                memory_mib=self.memory_mib,
                reserved_mib=self.reserved_mib,
                memory_source=self.memory_source,
                slots=slots,
                enforcement="",
                inferred=True,
            )
            for index in range(number)
        ]


def describe(node: Node, model: str = "") -> Described:
    """What a node's labels say of its cards.

    `model` is the driver's name for the card, if something else has told it.
    """
    labels = node.labels
    instance_type = next(filter(None, map(labels.get, _TYPE_LABELS)), "")
    by_type, cards = cards_of_instance(instance_type) or ("", 0)
    if all(value == "nvidia" for key, value in labels.items() if key.endswith("gpu-manufacturer")):
        cards = next(filter(None, (count(labels, name) for name in _COUNT_LABELS)), cards)

    product = labels.get("nvidia.com/gpu.product", "").removesuffix("-SHARED")
    product, sliced, _ = product.partition("-MIG-")
    product = product or next(
        (v.partition("-MIG-")[0] for k, v in labels.items() if re.search(r"/mig-.*\.product$", k)),
        "",
    )
    # On a node whose cards are all cut alike, this label gives the size of a slice.
    total_mib = 0 if sliced else count(labels, "nvidia.com/gpu.memory")
    candidates = [
        (model, "the model"),
        (product, "label nvidia.com/gpu.product"),
        (by_type, f"instance type {instance_type}"),
        *((labels.get(key, ""), f"label {key}") for key in _MODEL_LABELS),
    ]
    name, source = next(((n, s) for n, s in candidates if n and n not in _VENDORS), ("", ""))
    known = find_model(_GKE_NAMES.get(name, name), total_mib or None) if name else None
    if known and (name not in (model, product, by_type) or _same_words(name, known.name)):
        name = known.name
    if total_mib:
        reserved_mib = known.reserved_mib if known else 0
        source = "label nvidia.com/gpu.memory"
        if known:
            source += ", less the usual reserve"
        return Described(name, known, total_mib - reserved_mib, reserved_mib, source, cards)
    for key in _MEMORY_LABELS:
        # The cloud's figure is too coarse for a whole card, but it shows a part of one.
        part_mib = count(labels, key)
        if known and 0 < part_mib <= known.total_mib * 2 // 3:
            return Described(name, None, part_mib, 0, f"label {key}", cards)
    if known and (parts := part_of_card(instance_type)) > 1:
        source = f"gpuctl's table of models, by instance type {instance_type}"
        return Described(name, None, known.usable_mib // parts, 0, source, cards)
    if known:
        source = f"gpuctl's table of models, by {source}"
        return Described(name, known, known.usable_mib, known.reserved_mib, source, cards)
    return Described(name, count=cards)


def _same_words(one: str, other: str) -> bool:
    return one.replace("-", " ") == other.replace("-", " ")
