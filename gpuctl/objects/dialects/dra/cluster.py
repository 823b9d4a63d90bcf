"""A cluster's DRA objects, indexed, and who uses which claim."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.objects.dialects.base import Context
from gpuctl.objects.dialects.dra.objects import DRIVER, GROUP, Claim, Device, DeviceClass, Slice
from gpuctl.objects.meta import Wire, typed
from gpuctl.objects.pods import Named, Pod

T = TypeVar("T")
DOMAIN_GROUP = "resource.nvidia.com"
_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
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


class Cluster:
    """Only the devices of NVIDIA's GPU driver are kept."""

    def __init__(self, context: Context) -> None:
        def read(kind: str, form: type[T], group: str = GROUP) -> dict[str, T]:
            objects = context.named(group, kind).items()
            return {
                key: typed(raw.spec | raw.status, form, f"{kind} {key}") for key, raw in objects
            }

        self.classes = read("DeviceClass", DeviceClass)
        self.claims = read("ResourceClaim", Claim)
        self.templates = {k: t.spec for k, t in read("ResourceClaimTemplate", _Template).items()}
        self.channels = {
            f"{key.partition('/')[0]}/{each.channel.resource_claim_template.name}"
            for key, each in read("ComputeDomain", _ComputeDomain, DOMAIN_GROUP).items()
            if each.channel and each.channel.resource_claim_template
        }
        """The templates that the driver makes for NVLink between nodes. They hold no card."""
        self.by_node: dict[str, list[tuple[str, Device]]] = defaultdict(list)
        """Each with its pool."""
        self.node_of_pool: dict[str, str] = {}
        self._add_slices([s for s in read("ResourceSlice", Slice).values() if s.driver == DRIVER])
        self.resources = {
            f"{_CLASS_PREFIX}{name}": name for name in (*_USUAL_CLASSES, *self.classes)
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
        self.allocated: dict[tuple[str, str], str] = {
            (each.pool, each.device): key
            for key, claim in self.claims.items()
            for each in claim.cards
        }
        """The claim that holds each device, by its pool and name."""

    def _add_slices(self, slices: list[Slice]) -> None:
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

    def selectors_of(self, class_name: str) -> tuple[str, ...] | None:
        """None if the class is not known. The driver's own classes are, even if left out."""
        if found := self.classes.get(class_name):
            return found.expressions
        kind = _USUAL_CLASSES.get(class_name)
        return (f"device.attributes['{DRIVER}'].type == '{kind}'",) if kind else None

    def uses(self, pod: Pod) -> Iterator[Use]:
        made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        extended = pod.status.extended_resource_claim_status
        if extended and (key := f"{pod.namespace}/{extended.resource_claim_name}") in self.claims:
            yield Use("", key, self.claims[key], True)
        for each in pod.spec.resource_claims:
            key = f"{pod.namespace}/{each.resource_claim_name or made.get(each.name, '')}"
            if key in self.claims or each.resource_claim_name:
                yield Use(each.name, key, self.claims.get(key), True)
            else:
                key = f"{pod.namespace}/{each.resource_claim_template_name}"
                yield Use(each.name, key, self.templates.get(key), False)
