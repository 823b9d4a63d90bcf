"""The objects of resource.k8s.io, in the forms of v1beta1, v1beta2 and v1."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, field

from gpuctl.core.model.constraints import BARRING_EFFECTS, Toleration
from gpuctl.core.model.inventory import Taint
from gpuctl.objects.dialects.base import mebibytes
from gpuctl.objects.meta import Wire
from gpuctl.objects.quantity import Quantity

GROUP = "resource.k8s.io"
DRIVER = "gpu.nvidia.com"


class Unreadable(Exception):
    """A request that gpuctl cannot judge, although a cluster may well serve it."""


class _Range(Wire):
    min: Quantity = 0
    max: Quantity | None = None
    step: Quantity = 0


class _Policy(Wire):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: _Range | None = None


class Capacity(Wire):
    """How much of something a device has, and what parts of it a request may take."""

    value: Quantity = 0
    request_policy: _Policy = field(default_factory=_Policy)

    def quantities(self) -> Iterator[Quantity]:
        policy, bounds = self.request_policy, self.request_policy.valid_range or _Range()
        written = (policy.default, bounds.min, bounds.max, bounds.step, *policy.valid_values)
        return (each for each in (self.value, *written) if each is not None)


class _Consumption(Wire):
    counter_set: str = ""
    counters: dict[str, Capacity] = {}


class Device(Wire):
    """A card, or one MIG slice of a card."""

    name: str = ""
    driver: str = DRIVER
    """That of its slice."""
    attributes: dict[str, dict[str, str | int | bool | list[str | int | bool]]] = {}
    """Each has one entry, whose key is its type."""
    capacity: dict[str, Capacity] = {}
    allow_multiple_allocations: bool = False
    consumes_counters: tuple[_Consumption, ...] = ()
    taints: tuple[Taint, ...] = ()
    basic: "Device | None" = None
    """In v1beta1, all but the name."""

    def text(self, name: str) -> str:
        found = self.attributes.get(name) or self.attributes.get(f"{DRIVER}/{name}") or {}
        return str(next(iter(found.values()), ""))

    @property
    def is_slice(self) -> bool:
        return self.text("type") == "mig"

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

    def barring_taints(self, tolerations: tuple[Toleration, ...] = ()) -> list[Taint]:
        """The taints that keep a request with these tolerations off the device."""
        return [
            taint
            for taint in self.taints
            if taint.effect in BARRING_EFFECTS and not any(t.tolerates(taint) for t in tolerations)
        ]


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
    """The `spec` of a DeviceClass."""

    extended_resource_name: str = ""


class _TaintSelector(_Selecting):
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class_name: str = ""
    """This and `selectors` were dropped in Kubernetes 1.35."""


class TaintRule(Wire):
    """The `spec` of a DeviceTaintRule."""

    device_selector: _TaintSelector | None = None
    taint: Taint = Taint()


class _Requested(Wire):
    requests: dict[str, Quantity] = {}


class Request(_Selecting):
    """One request of a claim, or one of its alternatives."""

    name: str = ""
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: Annotated[int, Meta(ge=0)] = 1
    admin_access: bool = False
    capacity: _Requested = field(default_factory=_Requested)
    tolerations: tuple[Toleration, ...] = ()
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
    share_id: str = field(default="", name="shareID")
    consumed_capacity: dict[str, Quantity] = {}
    tolerations: tuple[Toleration, ...] = ()

    @property
    def is_share(self) -> bool:
        return bool(self.share_id or self.consumed_capacity)


class _Opaque(Wire):
    driver: str = ""
    parameters: Any = None


class _Config(Wire):
    opaque: _Opaque = field(default_factory=_Opaque)


class _Devices(Wire):
    config: tuple[_Config, ...] = ()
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
    def wants_mps(self) -> bool:
        """Whether it has NVIDIA's driver start an MPS daemon for its devices."""
        for each in self.devices.config:
            match each.opaque.driver, each.opaque.parameters:
                case driver, {"sharing": {"strategy": "MPS"}} if driver == DRIVER:
                    return True
        return False

    @property
    def options(self) -> list[Request]:
        """Every request, and every alternative of one."""
        return [each for request in self.devices.requests for each in request.alternatives]

    @property
    def cards(self) -> list[Result]:
        """The cards and slices that it holds. An administrator's access holds none."""
        results = self.allocation.devices.results if self.allocation else ()
        return [each for each in results if each.driver == DRIVER and not each.admin_access]
