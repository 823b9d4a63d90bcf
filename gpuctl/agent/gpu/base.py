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
UVM_NODES = CONTROL_NODES[1:3]


OLDEST_DRIVER = "535.104"
"""The oldest driver that gpuctl supports."""

RECOVERY_ACTIONS = {
    1: "a reset of the card",
    2: "a reboot of the node",
    3: "its peer-to-peer traffic to be drained",
    4: "the card to be drained and reset",
    5: "its IMEX domain to be recovered",
    6: "a reset of its PCIe bus",
    7: "a reboot of the system",
}
"""By their numbers in NVML's `nvmlDeviceGpuRecoveryAction_t`, where 0 is none."""


class Advice(Struct, frozen=True):
    """Something that is wrong, and what to do about it if that is known."""

    problem: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}" if self.fix else self.problem


_SET_DEFAULT_MODE = "run `nvidia-smi -i INDEX -c DEFAULT`"
PROHIBITED_MODE = Advice("its compute mode prohibits CUDA", _SET_DEFAULT_MODE)
EXCLUSIVE_MODE = Advice(
    "its compute mode admits one process at a time", f"stop any MPS daemon, and {_SET_DEFAULT_MODE}"
)
NO_UVM = Advice(
    "the kernel module nvidia-uvm is not loaded, so CUDA cannot start",
    "run `modprobe nvidia-uvm` on the host",
)


class DriverError(RunError):
    """A call failed."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(str(Advice(problem, fix)))
        self.problem, self.fix = problem, fix


class LibraryUnusable(DriverError):
    """The driver's library is missing, or is not the kernel module's."""


class CardLost(DriverError):
    """The card is off the bus or needs a reset."""


class InUse(DriverError):
    """The slice, or the driver, is still in use. Try again later."""


class ComputeInstance(Struct, frozen=True):
    """The part of a MIG GPU instance that CUDA sees as a device."""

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
    """A process on a card, by its PID on the host."""

    pid: int
    memory_mib: int | None
    utilization: int | None = None
    """Percent of the card's time. None where the driver does not measure it."""
    compute: bool = True
    """False if it only draws."""
    active: bool | None = None
    """Whether it has used any engine, however little, since the last sample. None if unknown."""


class Sample(Struct, frozen=True):
    """A card's state just now."""

    used_mib: int | None
    utilization: int | None
    processes: tuple[Process, ...] = ()
    remap_failed: bool = False
    """It has bad memory and no spare rows left to replace it."""
    processes_known: bool = True
    """False if the driver would not list them."""
    recovery_action: int | None = 0
    """A key of `RECOVERY_ACTIONS`, 0 for none, or None if the driver does not say."""
    activity_known: bool = False
    """Whether the processes' `active` accounts for all that the card has done."""


class DriverReport(Struct):
    """What the driver said beside the list of cards."""

    version: str = ""
    cuda_version: str = ""
    silent: dict[int, Advice] = {}
    """By index, the cards that do not answer."""
    restricted: dict[str, Advice] = {}
    """By UUID, why a card is unhealthy or is offered only whole."""
    display_cards: int = 0
    """How many it lists that only drive a monitor."""
    denied_pairs: set[frozenset[str]] = set()
    """From the last `links()`: the cards, by UUID, whose NVLinks are up but may not be used."""


class CardEvent(Struct, frozen=True):
    """An error that the driver announced."""

    uuid: str
    kind: str
    """`xid`, `double-bit-ecc` or `single-bit-ecc`."""
    xid: int = 0


class DeviceNode(Struct, frozen=True):
    """A character device that a container needs."""

    path: str
    major: int
    minor: int
    host_path: str | None
    """None if the host has no such file. CDI can still create it from the numbers."""


class Driver(Protocol):
    """NVML, or the emulator."""

    def cards(self) -> list[Card]:
        """The cards that answer. This opens the driver if need be, so it comes first."""

    def report(self) -> DriverReport:
        """What else the last `cards()` and `links()` found."""

    def close(self, wait_s: float) -> None:
        """Lets go of the driver, waiting that long for other calls to end. `cards()` reopens it."""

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

    def probe_memory_limits(self, uuid: str, cgroup_root: Path) -> None:
        """Raises `DriverError`, with the reason, unless a cgroup's memory can be limited."""

    def memory_limit_mib(self, uuid: str, cgroup: Path) -> int | None:
        """The limit on that cgroup, or else on its nearest ancestor that has one."""

    def set_memory_limit(self, uuid: str, cgroup: Path, limit_mib: int | None) -> None:
        """None clears the limit."""
