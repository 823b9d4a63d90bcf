"""What a node has: its cards, the links between them and the host beside them."""

from msgspec import Struct

GPUCTL = "gpuctl"
"""The `Node.system` of a node whose cards gpuctl's own agent serves."""

DEFAULT_SLOTS = 32
FULL_COMPUTE = 100

UNLIMITED = 2**60
"""Stands for a host resource that the input does not state, so that it never refuses a pod."""


class MigSlice(Struct, frozen=True, order=True, gc=False):
    """A MIG slice on a card. `start` and `size` count the card's memory slices."""

    profile: str
    start: int
    size: int


class MigProfile(Struct, frozen=True, cache_hash=True):
    """A kind of slice that a card can make, and where it may start."""

    name: str
    memory_mib: int
    compute_slices: int
    size: int
    starts: tuple[int, ...]
    max_count: int


class Mig(Struct, frozen=True, cache_hash=True):
    """What a card in MIG mode offers."""

    profiles: tuple[MigProfile, ...]
    occupied: tuple[MigSlice, ...] = ()
    """Slices that no live pod's record explains: made by someone else, or still draining."""
    compute_slices: int = 0
    """The card's total, where the profiles do not show it (a card that is already cut)."""

    def compute_of(self, profile: MigProfile) -> int:
        """A slice's percent of the card's compute, rounded down."""
        total = self.compute_slices or max(p.compute_slices * p.max_count for p in self.profiles)
        return FULL_COMPUTE * profile.compute_slices // max(total, 1)


class Card(Struct, frozen=True, kw_only=True):
    """One physical GPU."""

    uuid: str
    index: int
    model: str
    """Empty if unknown."""
    memory_mib: int
    """Usable memory, after the driver's reserve. 0 if unknown: only percentages of it then fit."""
    reserved_mib: int = 0
    healthy: bool = True
    fault: str = ""
    """Why it is unhealthy, or why the operator disabled it."""
    disabled: bool = False
    numa_node: int | None = None
    mig: Mig | None = None
    slots: int = DEFAULT_SLOTS
    """How many containers may use it at once."""
    foreign_memory_mib: int = 0
    """Memory held by processes that belong to no booking."""
    idle_memory_mib: int = 0
    """Memory in use by no compute process, as by a desktop. It bars no pod from the whole card."""
    whole_only: bool = False
    """It cannot be shared, as in exclusive-process compute mode."""
    by_dra: bool = False
    """Its node hands it over by DRA, so it serves only pods that have a claim."""
    closes_when_full: bool = False
    """Once all its compute is booked it takes no pod, not even one that asks for no compute."""
    enforcement: str = "watchdog"
    """What holds a tenant to its memory: `mig`, `cgroup` or `watchdog`."""
    memory_source: str = ""
    """Where `memory_mib` came from, if not from gpuctl's agent."""
    inferred: bool = False
    """The input did not state this card's identity or size."""

    @property
    def shareable_mib(self) -> int:
        """The memory that its shares may book between them."""
        return self.memory_mib - self.foreign_memory_mib - self.idle_memory_mib


class Taint(Struct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class Node(Struct, frozen=True, kw_only=True):
    """A machine. Host amounts are its allocatable ones."""

    name: str
    cards: tuple[Card, ...] = ()
    links: tuple[tuple[str, ...], ...] = ()
    """By position in `cards`, in the words of ``nvidia-smi topo -m``; empty if unknown."""
    system: str = GPUCTL
    """Who hands out the cards, which decides what a request means here (see `Shape.foreign`).

    Its first word names the system. Further words tell apart nodes with other settings.
    """
    cpu_milli: int = UNLIMITED
    memory_bytes: int = UNLIMITED
    max_pods: int = UNLIMITED
    other_resources: dict[str, int] | None = None
    """Every other allocatable resource that is not a GPU. None if unknown: anything then fits."""
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    features: tuple[str, ...] = ()
    """Those that its kubelet declares, from Kubernetes 1.36 on."""
    cordoned: bool = False
    ready: bool = True
    cards_ready: bool = True
    """False while the GPU agent is silent. Pods that need no GPU are not affected."""
