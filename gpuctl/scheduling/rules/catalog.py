"""The objects, other than pods and nodes, that the rules read."""

import copy
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.objects import admission, quantity, storage
from gpuctl.objects.meta import Json, Object, typed
from gpuctl.objects.quantity import Quantity

T = TypeVar("T", bound=Object)


class Kind(Struct, frozen=True):
    """A kind of object that the rules read, and where the API server has it."""

    group: str
    version: str
    kind: str
    plural: str
    namespaced: bool
    form: type[Object]
    admission: bool = False
    """It bears only on pods that are not yet created, so a scheduler need not watch it."""


_STORAGE = "storage.k8s.io"
KINDS = (
    Kind("", "v1", "Namespace", "namespaces", False, Object),
    Kind("", "v1", "PersistentVolume", "persistentvolumes", False, storage.PersistentVolume),
    Kind("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims", True, storage.Claim),
    Kind(_STORAGE, "v1", "StorageClass", "storageclasses", False, storage.StorageClass),
    Kind(_STORAGE, "v1", "CSINode", "csinodes", False, storage.CsiNode),
    Kind(_STORAGE, "v1", "CSIDriver", "csidrivers", False, storage.CsiDriver),
    Kind(
        _STORAGE, "v1", "CSIStorageCapacity", "csistoragecapacities", True, storage.StorageCapacity
    ),
    Kind(_STORAGE, "v1", "VolumeAttachment", "volumeattachments", False, storage.VolumeAttachment),
    Kind(
        "node.k8s.io", "v1", "RuntimeClass", "runtimeclasses", False, admission.RuntimeClass, True
    ),
    Kind("", "v1", "ResourceQuota", "resourcequotas", True, admission.ResourceQuota, True),
    Kind("", "v1", "LimitRange", "limitranges", True, admission.LimitRange, True),
    Kind(
        "scheduling.k8s.io",
        "v1",
        "PriorityClass",
        "priorityclasses",
        False,
        admission.PriorityClass,
        True,
    ),
)
_BY_NAME = {each.kind: each for each in KINDS}


class Store(Generic[T]):
    """The objects of one kind. Those of a cluster-scoped kind have a blank namespace."""

    def __init__(self) -> None:
        self.by_namespace: dict[str, dict[str, T]] = {}
        self.complete = False

    def __iter__(self) -> Iterator[T]:
        return (each for named in self.by_namespace.values() for each in named.values())

    @property
    def listed(self) -> bool:
        """Whether an absent object is missing. A dump with none of the kind may have omitted it."""
        return self.complete or bool(self.by_namespace)

    def get(self, name: str, namespace: str = "") -> T | None:
        named = self.by_namespace.get(namespace)
        return named.get(name) if named else None

    def within(self, namespace: str) -> list[T]:
        """In order of name."""
        named = self.by_namespace.get(namespace)
        return [named[name] for name in sorted(named)] if named else []


class Catalog:
    """A store for each of `KINDS`."""

    def __init__(self) -> None:
        self.version = 0
        """Rises when a part of an object that the rules read changes."""
        self._stores: dict[str, Store[Any]] = {each.kind: Store() for each in KINDS}
        stores = self._stores
        self.namespaces: Store[Object] = stores["Namespace"]
        self.volumes: Store[storage.PersistentVolume] = stores["PersistentVolume"]
        self.claims: Store[storage.Claim] = stores["PersistentVolumeClaim"]
        self.storage_classes: Store[storage.StorageClass] = stores["StorageClass"]
        self.csi_nodes: Store[storage.CsiNode] = stores["CSINode"]
        self.csi_drivers: Store[storage.CsiDriver] = stores["CSIDriver"]
        self.capacities: Store[storage.StorageCapacity] = stores["CSIStorageCapacity"]
        self.attachments: Store[storage.VolumeAttachment] = stores["VolumeAttachment"]
        self.runtime_classes: Store[admission.RuntimeClass] = stores["RuntimeClass"]
        self.quotas: Store[admission.ResourceQuota] = stores["ResourceQuota"]
        self.limit_ranges: Store[admission.LimitRange] = stores["LimitRange"]
        self.priority_classes: Store[admission.PriorityClass] = stores["PriorityClass"]

    def set(self, kind: str, raw: Json) -> bool:
        """Returns whether anything changed. Raises `InputError` for an unreadable object."""
        metadata = raw.get("metadata")
        what = f"{kind} {metadata.get('name', '')}" if isinstance(metadata, dict) else kind
        item = typed(raw, _BY_NAME[kind].form, what)
        check_amounts(item, what)
        item.metadata.resource_version = ""
        space = self._namespace(kind, item.metadata.namespace)
        named = self._stores[kind].by_namespace.setdefault(space, {})
        changed = named.get(item.metadata.name) != item
        named[item.metadata.name] = item
        self.version += changed
        return changed

    def remove(self, kind: str, namespace: str, name: str) -> None:
        by_namespace, space = self._stores[kind].by_namespace, self._namespace(kind, namespace)
        if by_namespace.get(space, {}).pop(name, None) is not None:
            self.version += 1
            if not by_namespace[space]:
                del by_namespace[space]

    def mark_complete(self, kind: str) -> None:
        self.version += not self._stores[kind].complete
        self._stores[kind].complete = True

    def copy_from(self, other: "Catalog") -> None:
        self.version = other.version
        for kind, store in self._stores.items():
            theirs = other._stores[kind]
            store.by_namespace = {k: copy.copy(named) for k, named in theirs.by_namespace.items()}
            store.complete = theirs.complete

    @staticmethod
    def _namespace(kind: str, written: str) -> str:
        return (written or "default") if _BY_NAME[kind].namespaced else ""


def check_amounts(item: Object, what: str) -> None:
    """Raises `InputError` for a bad quantity, which is thus found once and never in a decision."""
    groups: list[dict[str, Quantity]] = []
    match item:
        case storage.Claim() | storage.PersistentVolume() | storage.StorageCapacity():
            groups = [{"storage": item.size}]
        case admission.RuntimeClass():
            groups = [item.overhead.pod_fixed]
        case admission.ResourceQuota():
            groups = [item.spec.hard, item.status.used]
        case admission.LimitRange():
            for each in item.spec.limits:
                groups += [each.min, each.max, each.default, each.default_request]
                groups.append(each.max_limit_request_ratio)
    for name, value in (entry for group in groups for entry in group.items()):
        try:
            quantity.unbounded(value)
        except InputError as error:
            raise InputError(f"{what}: {name}: {error}") from error
