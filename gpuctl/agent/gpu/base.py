"""What the agent needs of a GPU driver. Every call blocks, and cards are named by UUID."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from gpuctl.core.model.inventory import Card, MigSlice
from gpuctl.errors import RunError
from gpuctl.hardware.matrix import Links

MIB = 2**20

CONTROL_NODES = (
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
)
"""Device nodes that belong to the driver rather than to a card."""


class DriverError(RunError):
    """A call failed."""


class CardLost(DriverError):
    """The card is off the bus or needs a reset."""


class InUse(DriverError):
    """A process still holds the slice. Try again later."""


class ComputeInstance(Struct, frozen=True):
    id: int
    uuid: str
    name: str
    """``3g.40gb`` if it fills its GPU instance, else such as ``1c.3g.40gb``."""


class Instance(Struct, frozen=True):
    """A MIG GPU instance. It is unusable until it has a compute instance."""

    id: int
    place: MigSlice
    compute: tuple[ComputeInstance, ...] = ()


class Process(Struct, frozen=True):
    pid: int
    memory_mib: int | None
    utilization: int | None = None
    """Percent of the card's time. None where the driver does not measure it."""


class Sample(Struct, frozen=True):
    """A card's state just now."""

    used_mib: int | None
    utilization: int | None
    processes: tuple[Process, ...] = ()
    remap_failed: bool = False
    """It has bad memory and no spare rows left to replace it."""


class CardEvent(Struct, frozen=True):
    uuid: str
    kind: str
    """`xid`, `double-bit-ecc` or `single-bit-ecc`."""
    xid: int = 0


class DeviceNode(Struct, frozen=True):
    path: str
    major: int
    minor: int
    host_path: str | None
    """None if the host has no such file. CDI can still create it from the numbers."""


class Driver(Protocol):
    def cards(self) -> list[Card]:
        """The cards that answer. This opens the driver if need be, so it comes first."""

    def links(self, uuids: Sequence[str]) -> Links: ...

    def sample(self, uuid: str) -> Sample: ...

    def next_event(self, timeout_ms: int) -> CardEvent | None: ...

    def device_nodes(self, uuid: str, instance: Instance | None) -> list[DeviceNode]:
        """All that a container needs for the card, or for one slice of it."""

    def instances(self, uuid: str) -> list[Instance]: ...

    def create_instance(self, uuid: str, place: MigSlice) -> int:
        """The first step in making a slice. Returns the instance's ID."""

    def create_compute_instance(self, uuid: str, instance_id: int) -> None:
        """The second step: one compute instance that fills the GPU instance."""

    def destroy_compute_instances(self, uuid: str, instance_id: int) -> None: ...

    def destroy_instance(self, uuid: str, instance_id: int) -> None: ...

    def has_memory_limits(self, uuid: str, cgroup_root: Path) -> bool: ...

    def memory_limit_mib(self, uuid: str, cgroup: Path) -> int | None: ...

    def set_memory_limit(self, uuid: str, cgroup: Path, limit_mib: int) -> None: ...
