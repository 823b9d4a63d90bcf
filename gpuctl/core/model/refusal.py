"""Why a pod does not fit, as data. `gpuctl.core.model.messages` turns it into prose."""

import enum

from msgspec import Struct

from gpuctl.core.model.inventory import Card, MigSlice


class Code(enum.IntEnum):
    """Ordered by how near the pod came: of several nodes' reasons, the highest is reported."""

    NO_NODES = 0
    GATED = enum.auto()
    NO_GPU = enum.auto()
    NODE_SELECTOR = enum.auto()
    TAINT = enum.auto()
    TOO_FEW_CARDS = enum.auto()
    MODEL = enum.auto()
    CARD_EXCLUDED = enum.auto()
    MIG_ONLY = enum.auto()
    MIG_PROFILE = enum.auto()
    HARD_LIMIT = enum.auto()
    TOO_LARGE = enum.auto()
    NO_NVLINK = enum.auto()
    CORDONED = enum.auto()
    NODE_NOT_READY = enum.auto()
    UNSETTLED = enum.auto()
    UNHEALTHY = enum.auto()
    # From here on, pods that leave can make room.
    NO_FREE_CARD = enum.auto()
    GPU_SLOTS = enum.auto()
    GPU_MEMORY = enum.auto()
    GPU_COMPUTE = enum.auto()
    MIG_FULL = enum.auto()
    MIG_FRAGMENTED = enum.auto()
    NVLINK_BUSY = enum.auto()
    CONTAINERS = enum.auto()
    POD_LIMIT = enum.auto()
    OTHER_RESOURCE = enum.auto()
    HOST_MEMORY = enum.auto()
    HOST_CPU = enum.auto()
    FITS = enum.auto()

    @property
    def label(self) -> str:
        """The stable name that reports and metrics carry, such as ``gpu-memory``."""
        return self.name.lower().replace("_", "-")

    @property
    def eviction_could_help(self) -> bool:
        return self >= Code.NO_FREE_CARD

    @property
    def about_host(self) -> bool:
        return Code.POD_LIMIT <= self <= Code.HOST_CPU


class Refusal(Struct, frozen=True, kw_only=True):
    """One node's reason. `wanted` and `free` are in the code's own unit."""

    code: Code
    node: str = ""
    card: Card | None = None
    """The card that came nearest."""
    wanted: int = 0
    free: int = 0
    subject: str = ""
    """The profile, resource, taint, label or pod that the reason is about."""
    known: tuple[str, ...] = ()
    """The models or profiles that do exist."""
    blockers: tuple[MigSlice, ...] = ()
    """The fewest slices whose leaving would open a start for the profile."""


class Refused(Struct, frozen=True):
    """No candidate fits."""

    nearest: Refusal
    node_counts: dict[Code, int]
