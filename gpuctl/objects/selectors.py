"""Label selectors, and an index that finds the ones that match a pod without trying them all."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from msgspec import Struct

from gpuctl.core.model.constraints import NODE_NAME_FIELD, Requirement
from gpuctl.objects.meta import Wire

T = TypeVar("T", bound=Hashable)
Labels = Mapping[str, str]
_Bucket = tuple[str | None, str | None, str | None]
"""A namespace, a label's key and its value. None stands for any."""


class Selector(Struct, frozen=True, cache_hash=True):
    """Requirements that must all hold. With none it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    def matches(self, labels: Labels) -> bool:
        for each in self.requirements:  # noqa: SIM110 (a generator costs twice as much)
            if not each.accepts(labels.get(each.key)):
                return False
        return True

    def __str__(self) -> str:
        if self == NOTHING:
            return "no labels selected"
        return ",".join(map(str, self.requirements)) or "any labels"


NOTHING = Selector((Requirement("", "In", ()),))
"""What an absent selector means."""


class LabelSelector(Wire):
    """A selector as objects write it."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


def read_selector(written: LabelSelector | None, more: Iterable[Requirement] = ()) -> Selector:
    """A selector to match with. An empty one matches everything, and an absent one nothing."""
    if written is None:
        return NOTHING
    equal = (Requirement(key, "In", (value,)) for key, value in written.match_labels.items())
    requirements = {*equal, *written.match_expressions, *more}
    return Selector(tuple(sorted(requirements, key=lambda r: (r.key, r.operator, r.values))))


class NodeSelectorTerm(Wire):
    """Requirements on a node's labels and name, all of which must hold."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Wire):
    """Terms, of which a node must meet one."""

    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    def terms(self) -> tuple[tuple[Requirement, ...], ...]:
        return tuple(
            term.match_expressions
            + tuple(Requirement(NODE_NAME_FIELD, f.operator, f.values) for f in term.match_fields)
            for term in self.node_selector_terms
        )


class SelectorIndex(Generic[T]):
    """Items that each have a selector, filed under one label that a matching pod must carry."""

    def __init__(self) -> None:
        self._buckets: dict[_Bucket, dict[T, None]] = {}
        self._filed: dict[T, list[_Bucket]] = {}

    def __len__(self) -> int:
        return len(self._filed)

    def add(self, item: T, selector: Selector, namespaces: Iterable[str] | None) -> None:
        """File a new item. `namespaces` is None if it can match in any."""
        spaces: list[str | None] = [None] if namespaces is None else list(set(namespaces))
        choices: list[list[_Bucket]] = [
            [(space, each.key, value) for space in spaces for value in set(each.values)]
            for each in selector.requirements
            if each.operator == "In"
        ] or [
            [(space, each.key, None) for space in spaces]
            for each in selector.requirements
            if each.operator == "Exists"
        ]
        # The emptiest buckets, since many selectors share a label such as `component=server`.
        buckets = self._filed[item] = min(
            choices,
            key=lambda choice: sum(len(self._buckets.get(each, ())) for each in choice),
            default=[(space, None, None) for space in spaces],
        )
        for bucket in buckets:
            self._buckets.setdefault(bucket, {})[item] = None

    def remove(self, item: T) -> None:
        for bucket in self._filed.pop(item, ()):
            del self._buckets[bucket][item]
            if not self._buckets[bucket]:
                del self._buckets[bucket]

    def candidates(self, namespace: str, labels: Labels) -> list[T]:
        """Every item that matches, once, among a few that may not."""
        found: list[T] = []
        if self._buckets:
            bucket = self._buckets.get
            for space in (namespace, None):
                found += bucket((space, None, None), ())
                for key, value in labels.items():
                    found += bucket((space, key, value), ())
                    found += bucket((space, key, None), ())
        return found
