"""The machines that are on offer beside plain copies of the fleet's nodes."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from gpuctl.core.model.inventory import DEFAULT_SLOTS, GPUCTL, Card, Node
from gpuctl.hardware.instances import cards_of_instance, part_of_card
from gpuctl.hardware.machine import MAX_CARDS, load_machine
from gpuctl.hardware.models import models_named
from gpuctl.hardware.presets import PRESETS
from gpuctl.inputs.prices.model import Hardware, spelling
from gpuctl.inputs.prices.names import type_of
from gpuctl.inputs.prices.tariffs import Tariffs
from gpuctl.objects import capacity
from gpuctl.objects.capacity import ARCH, INSTANCE_TYPE, ON_DEMAND, SPOT, USUAL_ARCH, ZONE
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.base import numbered
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.report.holdings import pool_of
from gpuctl.scheduling.move_rules import same_model

KARPENTER_POOL = "karpenter.sh/nodepool"
_OF_THE_TYPE = re.compile(r"instance-(?!gpu-(name|memory|manu))|sku-|machine-family|gpu\.count")
_OF_THE_MODEL = re.compile(r"gpu\.(product|memory|family|compute|machine)|accelerator|instance-gpu")
_OF_ONE_TYPE = re.compile(r"nodegroup|gke-nodepool|agentpool|instancegroup")
"""Pools of these kinds have one type each, so another type takes a new pool."""
# What the system and the kubelet keep of a machine. These err on the large side.
_RESERVED_CPUS, _RESERVED_GIB, _USABLE = 0.1, 1.5, 0.925


@dataclass
class Machine:
    node: Node
    like: str | None = None
    """The node that it is a copy of, but for how it is paid for."""
    daemons_of: str | None = None
    """The node whose DaemonSets it would run. With none, those that every GPU node runs."""
    size: Mapping[str, float] = field(default_factory=dict)
    """Its capacity, as a NodePool counts it."""
    is_asked_for: bool = False
    """Others are on offer only if some pod could use them."""


def variant(node: Node, capacity_type: str) -> Machine:
    """The same node, on demand or as a spot node."""
    labels = capacity.bought_as(node.labels, capacity_type)
    return Machine(replace(node, labels=labels), node.name, node.name)


def on_offer(
    types: Sequence[str], tariffs: Tariffs, own: list[Node], apart: str | None
) -> list[Machine]:
    """Those of `--type`, the presets that have a price, a catalog's, and spot nodes of each."""
    machines = list(_described(types, tariffs, own, apart))
    tariffs.require([each.node for each in machines], [])
    usable = [node for node in own if node.cards and node.ready and not node.cordoned]
    listed = list(_from_catalogs(tariffs, usable))
    spot = [variant(node, SPOT) for node in usable if not _is_spot(node)]
    for each in listed:
        labels = capacity.bought_as(each.node.labels, SPOT)
        spot.append(Machine(replace(each.node, labels=labels), None, each.daemons_of, each.size))
    return [*machines, *listed, *(each for each in spot if tariffs.has_spot_price(each.node))]


def _is_spot(node: Node) -> bool:
    return capacity.capacity_type_of(node.labels) == SPOT


def _described(
    types: Sequence[str], tariffs: Tariffs, own: list[Node], apart: str | None
) -> Iterator[Machine]:
    """A machine that has no zone is on offer in each of the fleet's."""
    machines = {}
    for spec in types:
        machine = load_machine(spec)
        named = {} if spec.casefold() in PRESETS else {INSTANCE_TYPE: Path(spec).stem}
        machines[spec] = replace(machine, labels=named | machine.labels)
    for node in (*own, *(machine.node("new") for machine in machines.values())):
        tariffs.of(node)
    for row in tariffs.prices.rows if tariffs.prices else ():
        if (preset := row.type.casefold()) in PRESETS and not (row.listed or row in tariffs.used):
            machine = load_machine(preset)
            is_named = spelling(type_of(machine.node("new"))) == spelling(preset)
            machines[preset] = replace(
                machine, labels={} if is_named else {INSTANCE_TYPE: row.type}
            )
    label = ZONE if apart in (None, HOSTNAME) else apart or ZONE
    places = {
        node.labels[label]: {k: v for k, v in node.labels.items() if k in (label, capacity.REGION)}
        for node in own
        if label in node.labels
    }
    for number, machine in enumerate(machines.values()):
        for place in sorted(places) if places and label not in machine.labels else [""]:
            node = machine.node(f"type {number} {place}")
            yield Machine(
                replace(node, labels=places.get(place, {}) | node.labels), is_asked_for=True
            )


def _from_catalogs(tariffs: Tariffs, own: list[Node]) -> Iterator[Machine]:
    """Each type is set up like the fleet's nodes of its model, or else like a plain node."""
    rows = tariffs.prices.rows if tariffs.prices else ()
    types = {r.type: r.hardware for r in rows if r.hardware and not r.attached}
    templates = list({_setup(node): node for node in reversed(own)}.values())
    plain = {
        node.labels.get(ZONE): node
        for node in templates
        if node.system in (GPUCTL, nvidia.WHOLE) and not any(card.mig for card in node.cards)
    }
    present = {(spelling(capacity.instance_type_of(n.labels)), _setup(n)) for n in own}
    for name, hardware in sorted(types.items()):
        if not (hardware.cpus and hardware.memory_gib and (found := _cards_of(name, hardware))):
            continue
        card, count = found
        alike = [node for node in templates if same_model(node.cards[0].model, card.model)]
        for template in alike or plain.values():
            if (spelling(name), _setup(template)) not in present:
                own_card = (
                    template.cards[0] if alike else replace(card, slots=template.cards[0].slots)
                )
                machine = _resized(template, name, hardware, [own_card] * count)
                if tariffs.of(machine.node).hourly:
                    yield machine


def _setup(node: Node) -> Hashable:
    card = node.cards[0]
    return (
        node.labels.get(ZONE),
        pool_of(node),
        node.system,
        node.taints,
        card.model,
        card.mig,
        card.slots,
    )


def _cards_of(name: str, hardware: Hardware) -> tuple[Card, int] | None:
    """None for a type with no whole NVIDIA card. A bare ``A100`` is the smaller one."""
    model, count = cards_of_instance(name) or (hardware.model, hardware.cards)
    known = models_named(model)
    if not known or count % 1 or not 0 < count <= MAX_CARDS or part_of_card(name) > 1:
        return None
    least = min(known, key=lambda each: each.total_mib)
    card = Card(
        uuid="",
        index=0,
        model=model if cards_of_instance(name) else least.name,
        memory_mib=least.usable_mib,
        reserved_mib=least.reserved_mib,
        slots=DEFAULT_SLOTS,
        inferred=True,
    )
    return card, int(count)


def _resized(template: Node, name: str, hardware: Hardware, cards: Iterable[Card]) -> Machine:
    own = tuple(replace(c, index=n, uuid=numbered(template.name, n)) for n, c in enumerate(cards))
    is_other_model = own[0].model != template.cards[0].model
    labels = {
        key: value
        for key, value in capacity.bought_as(template.labels, ON_DEMAND).items()
        if not (_OF_THE_TYPE.search(key) or _OF_ONE_TYPE.search(key))
        and not (is_other_model and _OF_THE_MODEL.search(key))
    }
    family, _, size = name.partition(".")
    known = {
        "nvidia.com/gpu.count": str(len(own)),
        "nvidia.com/gpu.product": labels.get("nvidia.com/gpu.product")
        or own[0].model.replace(" ", "-"),
        "karpenter.k8s.aws/instance-family": family,
        "karpenter.k8s.aws/instance-category": re.split("[0-9]", family)[0],
        "karpenter.k8s.aws/instance-generation": "".join(re.findall("[0-9]+", family)[:1]),
        "karpenter.k8s.aws/instance-size": size,
        "karpenter.k8s.aws/instance-cpu": f"{hardware.cpus:g}",
        "karpenter.k8s.aws/instance-gpu-count": str(len(own)),
    }
    labels |= {key: value for key, value in known.items() if key in template.labels}
    arch = hardware.arch or ("arm64" if own[0].model.startswith(("NVIDIA GH", "NVIDIA GB")) else "")
    node = replace(
        template,
        cards=own,
        links=(),
        cpu_milli=int((hardware.cpus * 0.99 - _RESERVED_CPUS) * 1000),
        memory_bytes=int(max(hardware.memory_gib * _USABLE - _RESERVED_GIB, 0) * 2**30),
        labels=labels | {INSTANCE_TYPE: name, ARCH: arch or USUAL_ARCH},
    )
    amounts = {"cpu": hardware.cpus, "memory": hardware.memory_gib * 2**30}
    return Machine(node, None, template.name, amounts | {"nodes": 1, "nvidia.com/gpu": len(own)})
