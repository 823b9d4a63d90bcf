"""Why a pod does not fit, as data. `gpuctl.core.model.messages` turns it into prose."""

import enum

from msgspec import Struct

from gpuctl.core.model.inventory import Card, MigSlice


class Code(enum.IntEnum):
    """Why a node refuses a pod, from the farthest miss to the nearest.

    A node gives its lowest reason, and a refusal that of the node with the highest.
    """

    # No pod causes these.
    NO_NODES = 0
    GATED = enum.auto()
    RUNTIME_CLASS = enum.auto()
    LIMIT_RANGE = enum.auto()
    QUOTA = enum.auto()
    QUEUE = enum.auto()
    VOLUME_CLAIM = enum.auto()
    NO_GPU = enum.auto()
    NODE_SELECTOR = enum.auto()
    TAINT = enum.auto()
    NODE_FEATURE = enum.auto()
    VOLUME_NODE = enum.auto()
    POD_AFFINITY = enum.auto()
    GROUP = enum.auto()
    TOO_FEW_CARDS = enum.auto()
    MODEL = enum.auto()
    CARD_EXCLUDED = enum.auto()
    HAND_OFF = enum.auto()
    MIG_ONLY = enum.auto()
    MIG_PROFILE = enum.auto()
    WHOLE_ONLY = enum.auto()
    HARD_LIMIT = enum.auto()
    TOO_LARGE = enum.auto()
    NO_NVLINK = enum.auto()
    CORDONED = enum.auto()
    NODE_NOT_READY = enum.auto()
    UNSETTLED = enum.auto()
    UNHEALTHY = enum.auto()

    # Other pods cause these.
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
    VOLUME_IN_USE = enum.auto()
    VOLUME_LIMIT = enum.auto()
    HOST_PORT = enum.auto()
    TOPOLOGY_SPREAD = enum.auto()
    POD_ANTI_AFFINITY = enum.auto()

    # A node that was not searched to the end may fit, so it outranks every refusal.
    SEARCH_LIMIT = enum.auto()
    FITS = enum.auto()

    @property
    def label(self) -> str:
        """The stable name that reports and metrics carry, such as ``gpu-memory``."""
        return self.name.lower().replace("_", "-")

    @property
    def eviction_could_help(self) -> bool:
        """Whether pods that leave could lift this reason."""
        return Code.NO_FREE_CARD <= self < Code.SEARCH_LIMIT

    @property
    def about_host(self) -> bool:
        """Whether it is the node's CPU, memory, pod limit or another resource that is short."""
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
    """No place was found. None exists, unless the nearest code is `Code.SEARCH_LIMIT`."""

    nearest: Refusal
    node_counts: dict[Code, int]
