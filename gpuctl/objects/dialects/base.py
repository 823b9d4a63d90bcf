"""What every dialect answers, and the readings that they share."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.booking import Grant, peak
from gpuctl.core.model.inventory import Card, Node
from gpuctl.core.model.request import Ask, CardFilter
from gpuctl.errors import InputError
from gpuctl.objects import quantity
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.meta import Loose, typed
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Container, Pod
from gpuctl.objects.quantity import MIB, Quantity
from gpuctl.text import quoted

T = TypeVar("T")
Adjust = Callable[[Ask], Ask | None]
"""What an ask becomes on some nodes; None if they cannot serve it."""

MAX_CARDS = 256
MAX_MIB = 2**30


class Meaning(Struct, frozen=True):
    """What a pod's request means."""

    asks: tuple[Ask, ...]
    """On gpuctl's nodes."""
    foreign: tuple[tuple[str, tuple[Ask, ...]], ...]
    """On other systems' nodes, by `Node.system`."""
    cards: CardFilter = CardFilter()
    policy: str | None = None
    read: frozenset[str] = frozenset()
    """Resources and annotations that it accounts for, beside those of `GPU_RESOURCE_PREFIXES`."""
    untranslated: str = ""
    """The system's name, if the webhook does not rewrite its requests."""
    unread: tuple[str, ...] = ()
    """Parts that may ask for cards, and are not understood."""
    unknown: tuple[tuple[str, str], ...] = ()
    """Rules that it leaves unjudged, each with the command that would settle it."""
    companions: tuple[str, ...] = ()
    """The UIDs of pods that use the same devices. The first is the one that books them."""


class Held(Struct, frozen=True):
    """A booking as its system recorded it. A card is named by UUID, or else by `numbered`."""

    node: str
    grants: tuple[Grant, ...]
    card_mib: int = 0
    """The size of the cards, where the record tells it."""
    inferred: bool = False
    """The record says who shares a card, but not which card it is."""


@dataclass
class Context:
    """The rest of the input, for systems that keep their state in objects of their own."""

    objects: Mapping[tuple[str, str], Mapping[str, Loose]] = field(default_factory=dict)
    """By API group and kind, then by name; by namespace and name where the kind has one."""
    warnings: list[str] = field(default_factory=list)
    pods: Sequence[Pod] = ()
    """Those that are not terminal."""
    memo: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Adjust]] = field(default_factory=lambda: defaultdict(dict))
    """For a system that requests name, the other `Node.system`s that take them too, and how."""
    unreadable: dict[tuple[str, str], str] = field(default_factory=dict)
    """What is wrong with each object that `read` has left out, by its kind and key."""

    def named(self, group: str, kind: str) -> Mapping[str, Loose]:
        return self.objects.get((group, kind), {})

    def read(
        self, group: str, kind: str, form: type[T], check: Callable[[T], object] = lambda each: None
    ) -> dict[str, T]:
        """The spec and status of each such object, by its key. `check` may refuse one too.

        One that is refused is an `InputError` if it is a manifest. One from a cluster, which any
        tenant may have stored, is left out with a warning, and noted in `unreadable`.
        """
        found = {}
        for key, raw in self.named(group, kind).items():
            try:
                found[key] = _checked(raw, form, check, f"{kind} {key}")
            except InputError as error:
                if not raw.metadata.stored:
                    raise
                self.unreadable[kind, key] = str(error)
                self.warnings.append(f"{kind} {key} cannot be read, so it is left out ({error})")
        return found

    def once(self, key: str, make: Callable[["Context"], T]) -> T:
        """Something that is worked out from the whole input when it is first needed."""
        if key not in self.memo:
            self.memo[key] = make(self)
        value: T = self.memo[key]
        return value

    def vary(self, system: str, base: str, adjust: Adjust = lambda ask: ask) -> None:
        """Let nodes of `system` serve what is asked of `base`, as `adjust` changes it."""
        if system != base:
            self.variants[base][system] = adjust


def _checked(raw: Loose, form: type[T], check: Callable[[T], object], what: str) -> T:
    item = typed(raw.spec | raw.status, form, what)
    try:
        check(item)
    except InputError as error:
        raise InputError(f"{what}: {error}") from error
    return item


class Dialect:
    """One GPU system's way to ask for cards, to offer them and to record who has them.

    Each method returns None for an object that is not this system's, or raises `InputError`.
    """

    def prepare(self, context: Context) -> None:
        """Read the system's own objects, so that a mistake in one is not blamed on a node."""

    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        return None

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        return None

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        """The cards that the system has recorded for a pod.

        `node` is None if the pod is not bound, or if its node is not in the input.
        """
        return None


def count(amounts: Mapping[str, Quantity], name: str, most: int = MAX_MIB) -> int:
    """A whole number from limits, capacity, labels or annotations; 0 if absent."""
    try:
        value = quantity.whole(amounts.get(name, 0))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if value > most:
        raise InputError(f"{name} is {quoted(amounts[name])}; write at most {most}")
    return value


def mebibytes(amounts: Mapping[str, Quantity], name: str) -> int:
    """A Quantity of bytes, rounded up to whole MiB; 0 if absent."""
    try:
        memory_mib = -(-quantity.rounded_up(amounts.get(name, 0)) // MIB)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if memory_mib > MAX_MIB:
        raise InputError(f"{name} is {amounts[name]}; write an amount that cards can have")
    return memory_mib


def limits(container: Container) -> Mapping[str, Quantity]:
    return container.resources.requests | container.resources.limits


def limited(pod: Pod, *prefixes: str) -> Iterator[tuple[Ask, Mapping[str, Quantity]]]:
    """Each container that names such a resource, as a blank ask and its limits."""
    for role, container in pod.containers():
        amounts = limits(container)
        if any(name.startswith(prefixes) for name in amounts):
            yield Ask(container=container.name, role=role), amounts


def pod_total(
    pod: Pod, name: str, read: Callable[[Mapping[str, Quantity], str], int] = count
) -> int:
    """A pod's effective amount of a resource, for systems that give it one set of cards."""
    return peak([(role, read(limits(each), name)) for role, each in pod.containers()])


def first_container(pod: Pod) -> str:
    return pod.spec.containers[0].name if pod.spec.containers else "main"


def numbered(node: str, index: int) -> str:
    """A name for a card whose UUID the input does not give."""
    return f"{node}/{index}"


def indexes(text: str, annotation: str) -> list[int]:
    words = re.split(r"\s*[,-]\s*", text.strip())
    if len(words) > MAX_COUNT or not all(re.fullmatch(r"[0-9]{1,3}", word) for word in words):
        raise InputError(f"{annotation} is {quoted(text)}; write card numbers, such as 0")
    return [int(word) for word in words]


def card_mib(node: Node | None, uuid: str) -> int:
    return next((card.memory_mib for card in node.cards if card.uuid == uuid), 0) if node else 0


def with_dead(cards: Sequence[Card], working: int, resource: str) -> tuple[Card, ...]:
    """The input says how many cards work but not which, so the last ones are taken as dead."""
    fault = f"the node's allocatable {resource} leaves it out"
    return tuple(
        card if position < working else replace(card, healthy=False, fault=fault)
        for position, card in enumerate(cards)
    )


def allocatable(raw: NodeObject, name: str) -> int:
    """How much of a resource a node offers. A hand-written one may give only its capacity."""
    return count(raw.status.capacity | raw.status.allocatable, name)


def capacity(raw: NodeObject, name: str) -> int:
    return count(raw.status.allocatable | raw.status.capacity, name)


def listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (word.strip() for word in re.split("[,|]", text))))
