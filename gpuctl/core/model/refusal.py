"""Why a pod does not fit, as data. `gpuctl.core.model.messages` turns it into prose."""

import enum

from msgspec import Struct

from gpuctl.core.model.inventory import Card, MigSlice


class Code(enum.IntEnum):
    """Why a node refuses a pod. Names and numbers are public: a new code takes the next number."""

    NO_NODES = 0
    GATED = 1
    NO_GPU = 2
    NODE_SELECTOR = 3
    TAINT = 4
    TOO_FEW_CARDS = 5
    MODEL = 6
    CARD_EXCLUDED = 7
    MIG_ONLY = 8
    MIG_PROFILE = 9
    HARD_LIMIT = 10
    TOO_LARGE = 11
    NO_NVLINK = 12
    CORDONED = 13
    NODE_NOT_READY = 14
    UNSETTLED = 15
    UNHEALTHY = 16
    NO_FREE_CARD = 17
    GPU_SLOTS = 18
    GPU_MEMORY = 19
    GPU_COMPUTE = 20
    MIG_FULL = 21
    MIG_FRAGMENTED = 22
    NVLINK_BUSY = 23
    CONTAINERS = 24
    POD_LIMIT = 25
    OTHER_RESOURCE = 26
    HOST_MEMORY = 27
    HOST_CPU = 28
    FITS = 29
    POD_AFFINITY = 30
    POD_ANTI_AFFINITY = 31
    TOPOLOGY_SPREAD = 32
    HOST_PORT = 33
    VOLUME_NODE = 34
    VOLUME_LIMIT = 35
    VOLUME_IN_USE = 36
    VOLUME_CLAIM = 37
    QUOTA = 38
    LIMIT_RANGE = 39
    RUNTIME_CLASS = 40
    SEARCH_LIMIT = 41
    WHOLE_ONLY = 42
    GROUP = 43
    QUEUE = 44
    HAND_OFF = 45

    @property
    def label(self) -> str:
        """The stable name that reports and metrics carry, such as ``gpu-memory``."""
        return self.name.lower().replace("_", "-")

    @property
    def nearness(self) -> int:
        """How near the pod came. A node gives its lowest reason; a refusal, the highest node's."""
        return _NEARNESS[self]

    @property
    def eviction_could_help(self) -> bool:
        """Whether pods that leave could lift this reason."""
        return self in _CAUSED_BY_PODS

    @property
    def about_host(self) -> bool:
        """Whether it is the node's CPU, memory, pod limit or another resource that is short."""
        return self in _ABOUT_HOST


_CAUSED_BY_NO_POD = (
    Code.NO_NODES,
    Code.GATED,
    Code.RUNTIME_CLASS,
    Code.LIMIT_RANGE,
    Code.QUOTA,
    Code.QUEUE,
    Code.VOLUME_CLAIM,
    Code.NO_GPU,
    Code.NODE_SELECTOR,
    Code.TAINT,
    Code.VOLUME_NODE,
    Code.POD_AFFINITY,
    Code.GROUP,
    Code.TOO_FEW_CARDS,
    Code.MODEL,
    Code.CARD_EXCLUDED,
    Code.HAND_OFF,
    Code.MIG_ONLY,
    Code.MIG_PROFILE,
    Code.WHOLE_ONLY,
    Code.HARD_LIMIT,
    Code.TOO_LARGE,
    Code.NO_NVLINK,
    Code.CORDONED,
    Code.NODE_NOT_READY,
    Code.UNSETTLED,
    Code.UNHEALTHY,
)
_ABOUT_HOST = (Code.POD_LIMIT, Code.OTHER_RESOURCE, Code.HOST_MEMORY, Code.HOST_CPU)
_CAUSED_BY_PODS = (
    Code.NO_FREE_CARD,
    Code.GPU_SLOTS,
    Code.GPU_MEMORY,
    Code.GPU_COMPUTE,
    Code.MIG_FULL,
    Code.MIG_FRAGMENTED,
    Code.NVLINK_BUSY,
    Code.CONTAINERS,
    *_ABOUT_HOST,
    Code.VOLUME_IN_USE,
    Code.VOLUME_LIMIT,
    Code.HOST_PORT,
    Code.TOPOLOGY_SPREAD,
    Code.POD_ANTI_AFFINITY,
)
BY_NEARNESS = (*_CAUSED_BY_NO_POD, *_CAUSED_BY_PODS, Code.SEARCH_LIMIT, Code.FITS)
"""Farthest first. A node that was not searched to the end may fit, so it outranks every refusal."""
_NEARNESS = {code: nearness for nearness, code in enumerate(BY_NEARNESS)}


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
