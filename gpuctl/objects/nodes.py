"""A Node, with its GpuNode if it has one, as a core `Node`."""

import contextlib

from msgspec import field, structs

from gpuctl.core.model.inventory import DEFAULT_SLOTS, UNLIMITED, Node, Taint
from gpuctl.errors import InputError
from gpuctl.objects import names, quantity
from gpuctl.objects.gpunodes import read_gpunode
from gpuctl.objects.meta import Condition, Loose, Object, Wire
from gpuctl.objects.quantity import Quantity
from gpuctl.objects.requests import host_amounts

HOSTNAME = "kubernetes.io/hostname"
"""Every kubelet sets this label, so a hand-written Node that lacks it is given it."""


class NodeSpec(Wire):
    """`spec`."""

    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(Wire):
    """`status`."""

    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[Condition, ...] = ()
    declared_features: tuple[str, ...] = ()


class NodeObject(Object):
    """The parts of a Node that gpuctl reads."""

    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


def read_host(node: NodeObject) -> Node:
    """The machine without its cards. What a hand-written Node leaves out never refuses a pod."""
    status, labels = node.status, node.metadata.labels
    try:
        amounts = _amounts(status.capacity | status.allocatable)
    except InputError as error:
        raise InputError(f"Node {node.metadata.name}: {error}") from error
    stated = bool(amounts)
    amounts.setdefault("ephemeral-storage", UNLIMITED)
    return Node(
        name=node.metadata.name,
        cpu_milli=amounts.pop("cpu", UNLIMITED),
        memory_bytes=amounts.pop("memory", UNLIMITED),
        max_pods=amounts.pop("pods", UNLIMITED),
        other_resources=amounts if stated else None,
        labels=labels if node.metadata.uid else {HOSTNAME: node.metadata.name} | labels,
        # `serve` takes that one off for any pod that it plans there.
        taints=tuple(each for each in node.spec.taints if each.key != names.UNNEEDED_TAINT),
        features=status.declared_features,
        cordoned=node.spec.unschedulable,
        ready=all(c.status == "True" for c in status.conditions if c.type == "Ready"),
    )


def _amounts(written: dict[str, Quantity]) -> dict[str, int]:
    """Some nodes report 2**63 - 1 of a resource that they do not limit."""
    endless = {}
    for name, value in written.items():
        with contextlib.suppress(InputError):  # `host_amounts` says what is wrong
            if quantity.unbounded(value) > quantity.LARGEST:
                endless[name] = UNLIMITED
    return host_amounts({k: v for k, v in written.items() if k not in endless}) | endless


def read_node(node: NodeObject, gpunode: Loose | None) -> Node:
    """A node of gpuctl's. Its cards take pods only once the controller has found it Ready."""
    host = read_host(node)
    if gpunode is None:
        return host
    inventory = read_gpunode(gpunode, default_slots=_slots_per_card(node, gpunode))
    # An object from a cluster has a resourceVersion; a hand-written one needs no conditions.
    unjudged_is_ready = not gpunode.metadata.resource_version
    return structs.replace(
        host,
        cards=inventory.cards,
        links=inventory.links,
        cards_ready=unjudged_is_ready if inventory.ready is None else inventory.ready,
    )


def _slots_per_card(node: NodeObject, gpunode: Loose) -> int:
    devices = gpunode.status.get("devices")
    if not isinstance(devices, list) or not devices:
        return DEFAULT_SLOTS
    try:
        total = quantity.whole(node.status.capacity.get(names.GPU, 0))
    except InputError as error:
        raise InputError(f"Node {node.metadata.name}: {names.GPU}: {error}") from error
    return total // len(devices) or DEFAULT_SLOTS
