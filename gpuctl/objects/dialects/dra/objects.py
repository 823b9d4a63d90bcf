"""The objects of resource.k8s.io, in the forms of v1beta1, v1beta2 and v1."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, field

from gpuctl.core.model.inventory import Taint
from gpuctl.objects import quantity
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects.base import mebibytes
from gpuctl.objects.dialects.dra import cel
from gpuctl.objects.meta import Wire
from gpuctl.objects.quantity import Quantity

GROUP = "resource.k8s.io"
DRIVER = "gpu.nvidia.com"


class _Amount(Wire):
    value: Quantity = 0


class _Consumption(Wire):
    counter_set: str = ""
    counters: dict[str, _Amount] = {}


class Device(Wire, dict=True, gc=True):
    """A card, or one MIG slice of a card."""

    name: str = ""
    attributes: dict[str, dict[str, str | int | bool]] = {}
    """Each has one entry, whose key is its type."""
    capacity: dict[str, _Amount] = {}
    consumes_counters: tuple[_Consumption, ...] = ()
    taints: tuple[Taint, ...] = ()
    basic: "Device | None" = None
    """In v1beta1, all but the name."""

    def text(self, name: str) -> str:
        found = self.attributes.get(name) or self.attributes.get(f"{DRIVER}/{name}") or {}
        return str(next(iter(found.values()), ""))

    @property
    def memory_mib(self) -> int:
        amount = self.capacity.get("memory") or self.capacity.get(f"{DRIVER}/memory")
        return mebibytes({"memory": amount.value}, "memory") if amount else 0

    @property
    def memory_slices(self) -> list[int]:
        """Where a MIG slice lies on its card."""
        names = [
            *self.capacity,
            *(name for each in self.consumes_counters for name in each.counters),
        ]
        found = (re.fullmatch(r"memory-?[sS]lice-?([0-9]{1,2})", name) for name in names)
        return sorted({int(each[1]) for each in found if each})

    @functools.cached_property
    def variable(self) -> dict[str, Any]:
        """What a selector sees as `device`."""
        attributes: dict[str, dict[str, Any]] = defaultdict(dict)
        capacity: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, entry in self.attributes.items():
            domain, _, name = key.rpartition("/")
            for kind, value in entry.items():
                attributes[domain or DRIVER][name] = (
                    cel.version(str(value)) if kind == "version" else value
                )
        for key, amount in self.capacity.items():
            domain, _, name = key.rpartition("/")
            capacity[domain or DRIVER][name] = quantity.unbounded(amount.value)
        return {"driver": DRIVER, "attributes": attributes, "capacity": capacity}

    def is_selected(self, expressions: Sequence[str]) -> bool:
        """Raises `cel.Unreadable`."""
        return all(cel.selects(each, self.variable) for each in expressions)


class _Pool(Wire):
    name: str = ""
    generation: int = 0


class Slice(Wire):
    """The `spec` of a ResourceSlice."""

    driver: str = ""
    node_name: str = ""
    pool: _Pool = field(default_factory=_Pool)
    devices: tuple[Device, ...] = ()


class _Cel(Wire):
    expression: str = ""


class _Selector(Wire):
    cel: _Cel = field(default_factory=_Cel)


class _Selecting(Wire):
    selectors: tuple[_Selector, ...] = ()

    @property
    def expressions(self) -> tuple[str, ...]:
        return tuple(each.cel.expression for each in self.selectors)


class DeviceClass(_Selecting):
    """Its `spec`."""

    extended_resource_name: str = ""


class Request(_Selecting):
    """One request of a claim, or one of its alternatives."""

    name: str = ""
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: Annotated[int, Meta(ge=0, le=MAX_COUNT)] = 1
    admin_access: bool = False
    capacity: dict[str, Any] = {}
    tolerations: tuple[Any, ...] = ()
    exactly: "Request | None" = None
    first_available: "tuple[Request, ...]" = ()

    @property
    def alternatives(self) -> "tuple[Request, ...]":
        return self.first_available or (self.exactly or self,)


class Result(Wire):
    """A device that a claim was given."""

    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    consumed_capacity: dict[str, Quantity] = {}


class _Devices(Wire):
    requests: tuple[Request, ...] = ()
    constraints: tuple[Any, ...] = ()
    results: tuple[Result, ...] = ()


class _Allocation(Wire):
    devices: _Devices = field(default_factory=_Devices)


class Claim(Wire):
    """The `spec` and `status` of a ResourceClaim together, or the `spec` in a template."""

    devices: _Devices = field(default_factory=_Devices)
    allocation: _Allocation | None = None

    @property
    def cards(self) -> list[Result]:
        """The cards and slices that it holds. An administrator's access holds none."""
        results = self.allocation.devices.results if self.allocation else ()
        return [each for each in results if each.driver == DRIVER and not each.admin_access]
