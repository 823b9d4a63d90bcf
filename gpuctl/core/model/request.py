"""What a pod asks for."""

import enum
import functools
import re

from msgspec import Struct

from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.inventory import FULL_COMPUTE, GPUCTL

AUTO_PROFILE = "auto"


class Role(enum.Enum):
    """When a container runs, which decides what it overlaps with."""

    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class Ask(Struct, frozen=True, kw_only=True, cache_hash=True):
    """One container's GPUs. Amounts are per card; the defaults ask for one whole card."""

    container: str = "main"
    role: Role = Role.APP
    count: int = 1
    memory_mib: int | None = None
    """None means `memory_percent` of whichever card it gets."""
    memory_percent: int = 100
    compute: int = FULL_COMPUTE
    mig: str | None = None
    """A profile or `auto`. `memory_mib` and `compute` are then what the slice must cover."""
    distinct: bool = True
    """Whether the `count` shares must be on different cards. Slices never have to be."""
    same_numa: bool = False
    """Whether those different cards must be on one NUMA node. Only other systems' pods ask it."""

    @property
    def exclusive(self) -> bool:
        return self.compute == FULL_COMPUTE and self.mig is None

    def memory_on(self, card_memory_mib: int) -> int:
        if self.memory_mib is not None:
            return self.memory_mib
        return card_memory_mib * self.memory_percent // 100


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s\-_]+", name.casefold()))


def model_matches(wanted: str, model: str) -> bool:
    """Whether all of `wanted`'s words are in `model`, in order. ``A10`` is never an A100."""
    remaining = iter(_words(model))
    return all(word in remaining for word in _words(wanted))


class CardFilter(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Which cards a pod accepts. An empty field accepts all."""

    models: tuple[str, ...] = ()
    excluded_models: tuple[str, ...] = ()
    matching: str = "words"
    """`words` is gpuctl's rule. Other systems compare by `substring` or `exact` name."""
    uuids: tuple[str, ...] = ()
    excluded_uuids: tuple[str, ...] = ()
    hard_limit: bool = False
    nvlink: bool = False
    closed_models: tuple[str, ...] = ()
    """Internal. Cards' full names, on which the pod's queue has no headroom."""
    no_claim: bool = False
    """The pod has no claim of gpuctl's and will get none, so only a device plugin can serve it."""

    def accepts_model(self, model: str) -> bool:
        if model in self.closed_models:
            return False
        if any(self._names(name, model) for name in self.excluded_models):
            return False
        return not self.models or any(self._names(name, model) for name in self.models)

    def accepts_uuid(self, uuid: str) -> bool:
        return uuid not in self.excluded_uuids and (not self.uuids or uuid in self.uuids)

    def _names(self, name: str, model: str) -> bool:
        if self.matching == "substring":
            return " ".join(_words(name)) in " ".join(_words(model))
        if self.matching == "exact":
            return _words(name) == _words(model)
        return model_matches(name, model)


class HostNeeds(Struct, frozen=True, gc=False):
    """A pod's effective request for everything but GPUs."""

    cpu_milli: int = 0
    memory_bytes: int = 0
    other: tuple[tuple[str, int], ...] = ()
    pods: int = 1


class Shape(Struct, frozen=True, kw_only=True, cache_hash=True):
    """All that decides where a pod fits. Pods of one shape share their cached rankings."""

    asks: tuple[Ask, ...] = ()
    """What it means on gpuctl's nodes: init containers first, in spec order. Empty: no GPU."""
    foreign: tuple[tuple[str, tuple[Ask, ...]], ...] = ()
    """What it means on other systems' nodes, by `Node.system`. It cannot run on any other."""
    cards: CardFilter = CardFilter()
    host: HostNeeds = HostNeeds()

    @property
    def needs_gpu(self) -> bool:
        return bool(self.asks or self.foreign)

    def asks_on(self, system: str) -> tuple[Ask, ...]:
        if system == GPUCTL:
            return self.asks
        return next((asks for name, asks in self.foreign if name == system), ())


class Request(Struct, frozen=True, kw_only=True):
    """A pod that wants a place."""

    uid: str
    namespace: str = "default"
    name: str
    shape: Shape
    constraints: Constraints | None = Constraints()
    """None where kube-scheduler has already checked selectors, taints and cordons."""
    priority: int = 0
    policy: str | None = None
    """The policy that the pod names for itself."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


def leading(asks: tuple[Ask, ...]) -> Ask:
    """The container by which a pod is priced: its largest."""
    return asks[0] if len(asks) == 1 else max(asks, key=size_of)


def size_of(ask: Ask) -> tuple[int, int, int]:
    whole_cards = ask.count if ask.exclusive else 0
    return whole_cards, ask.memory_on(1 << 15) * ask.count, ask.compute
