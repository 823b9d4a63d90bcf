"""A cluster's DRA objects, indexed, and who uses which claim."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.objects import quantity
from gpuctl.objects.dialects.base import Context
from gpuctl.objects.dialects.dra.objects import (
    DRIVER,
    GROUP,
    Claim,
    Device,
    DeviceClass,
    Result,
    Slice,
    TaintRule,
    Unreadable,
)
from gpuctl.objects.dialects.dra.selectors import Selectors
from gpuctl.objects.meta import Wire
from gpuctl.objects.pods import Named, Pod

SYSTEM = "nvidia-dra"
DOMAIN_GROUP = "resource.nvidia.com"
CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
_USUAL_CLASSES = {DRIVER: "gpu", "mig.nvidia.com": "mig", f"vfio.{DRIVER}": "vfio"}


class _Template(Wire):
    spec: Claim | None = None


class _Channel(Wire):
    resource_claim_template: Named | None = None


class _ComputeDomain(Wire):
    channel: _Channel | None = None


class Use(Struct):
    """One of a pod's claims."""

    name: str
    """The pod's own name for it."""
    key: str
    """The namespace and name of the ResourceClaim, or else of the template."""
    claim: Claim | None
    """None if the input has neither."""
    exists: bool
    """Whether `key` names a ResourceClaim, which other pods may use too."""
    problem: str = ""
    """Why `claim` is None although the input has it."""


class Holder(Struct):
    """A claim that has a device, or a share of it."""

    key: str
    result: Result


class Cluster:
    """The input's DRA objects. Of devices, only those of NVIDIA's GPU driver are kept."""

    def __init__(self, context: Context) -> None:
        self.selectors, self._unreadable = Selectors(), context.unreadable
        self.classes = context.read(GROUP, "DeviceClass", DeviceClass)
        self.claims = context.read(GROUP, "ResourceClaim", Claim, _check_results)
        templates = context.read(GROUP, "ResourceClaimTemplate", _Template)
        self.templates = {key: each.spec for key, each in templates.items()}
        self.channels = {
            f"{key.partition('/')[0]}/{each.channel.resource_claim_template.name}"
            for key, each in context.read(DOMAIN_GROUP, "ComputeDomain", _ComputeDomain).items()
            if each.channel and each.channel.resource_claim_template
        }
        """The templates that the driver makes for NVLink between nodes. They hold no card."""
        self.by_node: dict[str, list[tuple[str, Device]]] = defaultdict(list)
        """Each with its pool."""
        self.node_of_pool: dict[str, str] = {}
        self.unreadable_nodes: dict[str, str] = {}
        """What is wrong with a slice of each."""
        self._add_slices(context)
        for name, rule in context.read(GROUP, "DeviceTaintRule", TaintRule).items():
            self._apply(f"DeviceTaintRule {name}", rule, context.warnings)
        self.system_of = _systems(self.by_node)
        """By node. Nodes whose devices are shared on other terms have another `Node.system`."""
        self.systems = list(dict.fromkeys((SYSTEM, *self.system_of.values())))
        self.resources = {
            f"{CLASS_PREFIX}{name}": name for name in (*_USUAL_CLASSES, *self.classes)
        }
        """The class that each extended resource stands for."""
        self.resources |= {c.extended_resource_name: name for name, c in self.classes.items()}
        self.resources.pop("", None)
        self.users: dict[str, list[str]] = defaultdict(list)
        """By claim, pods' UIDs: bound ones first, then in the order in which they are placed."""
        self.memo: dict[Any, Any] = {}
        claiming = [
            p
            for p in context.pods
            if p.spec.resource_claims or p.status.extended_resource_claim_status
        ]
        claiming.sort(
            key=lambda p: (
                not p.spec.node_name,
                -(p.spec.priority or 0),
                p.metadata.creation_timestamp or "~",
            )
        )
        used = set()
        for pod in claiming:
            for use in self.uses(pod):
                used.add(use.key)
                if use.exists and pod.uid not in self.users[use.key][-1:]:
                    self.users[use.key].append(pod.uid)
        self.unused = [key for key in (*self.claims, *self.templates) if key not in used]
        self.holders: dict[tuple[str, str], list[Holder]] = defaultdict(list)
        """By a device's pool and name."""
        for key, claim in self.claims.items():
            for result in claim.cards:
                self.holders[result.pool, result.device].append(Holder(key, result))
        claims = (*self.claims.values(), *filter(None, self.templates.values()))
        self.tolerations = {each.tolerations for claim in claims for each in claim.options} - {()}
        """Those of each request that has any."""
        self.reserved_cards: list[str] = []
        """The UUIDs of tainted cards that some request tolerates, which so stay in service."""

    def _add_slices(self, context: Context) -> None:
        read = context.read(GROUP, "ResourceSlice", Slice, _check_devices).values()
        for name, raw in context.named(GROUP, "ResourceSlice").items():
            problem = context.unreadable.get(("ResourceSlice", name))
            if problem and raw.spec.get("driver") == DRIVER:
                self.unreadable_nodes[str(raw.spec.get("nodeName"))] = problem
        slices = [each for each in read if each.driver == DRIVER]
        newest: dict[str, int] = defaultdict(int)
        for each in slices:
            newest[each.pool.name] = max(newest[each.pool.name], each.pool.generation)
        for each in slices:
            if each.node_name and each.pool.generation == newest[each.pool.name]:
                self.node_of_pool[each.pool.name] = each.node_name
                self.by_node[each.node_name] += [
                    (each.pool.name, replace(d.basic, name=d.name) if d.basic else d)
                    for d in each.devices
                ]

    def _apply(self, what: str, rule: TaintRule, warnings: list[str]) -> None:
        """Add the rule's taint to the devices that it selects, as kube-scheduler does.

        https://github.com/kubernetes/dynamic-resource-allocation/blob/v0.34.1/resourceslice/tracker/tracker.go
        """
        selector = rule.device_selector
        if selector is None:
            warnings.append(
                f"{what} has no deviceSelector, so kube-scheduler applies it to every device, "
                "although the API's reference says to none; add one"
            )
        elif selector.driver not in (None, DRIVER):
            return
        try:
            for device in list(self._selected_by(rule)):
                device.taints += (rule.taint,)
        except Unreadable as error:
            warnings.append(f"{what} is not applied, so its cards count as in service: {error}")

    def _selected_by(self, rule: TaintRule) -> Iterator[Device]:
        selector = rule.device_selector
        if selector is None:
            yield from (device for devices in self.by_node.values() for _, device in devices)
            return
        expressions = selector.expressions
        if name := selector.device_class_name:
            if (of_class := self.selectors_of(name)) is None:
                raise Unreadable(f"the DeviceClass {name} is not in the input")
            expressions = (*of_class, *expressions)
        nodes: Iterable[str] = self.by_node
        if selector.pool is not None:
            nodes = [self.node_of_pool.get(selector.pool, "")]
        for pool, device in (each for node in nodes for each in self.by_node.get(node, ())):
            is_named = selector.pool in (None, pool) and selector.device in (None, device.name)
            if is_named and self.selectors.select(expressions, device):
                yield device

    def selectors_of(self, class_name: str) -> tuple[str, ...] | None:
        """A class's selectors, or None. The driver's own classes are known even if left out."""
        if found := self.classes.get(class_name):
            return found.expressions
        kind = _USUAL_CLASSES.get(class_name)
        if kind is None or ("DeviceClass", class_name) in self._unreadable:
            return None
        return (f"device.attributes['{DRIVER}'].type == '{kind}'",)

    def uses(self, pod: Pod) -> Iterator[Use]:
        made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        extended = pod.status.extended_resource_claim_status
        if extended and (key := f"{pod.namespace}/{extended.resource_claim_name}") in self.claims:
            yield Use("", key, self.claims[key], True)
        for each in pod.spec.resource_claims:
            key = f"{pod.namespace}/{each.resource_claim_name or made.get(each.name, '')}"
            problem = self._unreadable.get(("ResourceClaim", key), "")
            if key in self.claims or each.resource_claim_name or problem:
                yield Use(each.name, key, self.claims.get(key), True, problem)
            else:
                key = f"{pod.namespace}/{each.resource_claim_template_name}"
                problem = self._unreadable.get(("ResourceClaimTemplate", key), "")
                yield Use(each.name, key, self.templates.get(key), False, problem)


def _systems(by_node: dict[str, list[tuple[str, Device]]]) -> dict[str, str]:
    numbers: dict[frozenset[str], int] = {}
    systems = dict.fromkeys(by_node, SYSTEM)
    for node, devices in by_node.items():
        if any(device.allow_multiple_allocations for _, device in devices):
            terms = frozenset(repr((d.allow_multiple_allocations, d.capacity)) for _, d in devices)
            systems[node] = f"{SYSTEM} shared/{numbers.setdefault(terms, len(numbers))}"
    return systems


def _check_devices(each: Slice) -> None:
    """Refuse a slice that has a bad amount, which would otherwise fail every pod's selector."""
    for listed in each.devices if each.driver == DRIVER else ():
        device = listed.basic or listed
        try:
            for capacity in device.capacity.values():
                for amount in capacity.quantities():
                    quantity.unbounded(amount)
            _ = device.memory_mib
        except InputError as error:
            raise InputError(f"device {listed.name}: {error}") from error


def _check_results(claim: Claim) -> None:
    for result in claim.cards:
        for amount in result.consumed_capacity.values():
            quantity.unbounded(amount)
