"""Matching claims that wait for their first pod with volumes that exist and are free.

https://github.com/kubernetes/component-helpers/blob/v0.34.1/storage/volume/pv_helpers.go
"""

from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction

import numpy as np
from msgspec import Struct

from gpuctl.core.ledger.arrays import Bools
from gpuctl.objects.quantity import unbounded
from gpuctl.objects.selectors import Selector, read_selector
from gpuctl.objects.storage import Claim, PersistentVolume
from gpuctl.scheduling.rules.nodes import Nodes, Terms


def affinity_of(volume: PersistentVolume) -> Terms | None:
    """The nodes that can reach a volume; None for all."""
    required = volume.spec.node_affinity.required
    if required is None:
        return None
    # Only a node's labels are compared here, so a term with nothing but fields matches any node.
    if any(t.match_fields and not t.match_expressions for t in required.node_selector_terms):
        return None
    return tuple(term.match_expressions for term in required.node_selector_terms)


def reach_of(nodes: Nodes, terms: Terms | None) -> Bools:
    if terms is None:
        return nodes.filled(True)
    return nodes.memo(("reach", terms), lambda: nodes.meeting_any(terms))


class Wanted(Struct, frozen=True):
    """What a claim asks of a volume."""

    size_bytes: Fraction
    volume_mode: str
    attributes_class: str
    access_modes: frozenset[str]
    selector: Selector

    @classmethod
    def of(cls, claim: Claim) -> "Wanted":
        spec = claim.spec
        return cls(
            unbounded(claim.size),
            spec.volume_mode,
            spec.volume_attributes_class_name,
            frozenset(spec.access_modes),
            read_selector(spec.selector) if spec.selector else Selector(),
        )

    def fits(self, volume: PersistentVolume) -> bool:
        """All that is checked of a volume that is reserved for the claim."""
        return (
            unbounded(volume.size) >= self.size_bytes
            and volume.spec.volume_mode == self.volume_mode
            and volume.spec.volume_attributes_class_name == self.attributes_class
            and not volume.metadata.deletion_timestamp
        )

    def accepts(self, volume: PersistentVolume) -> bool:
        return (
            self.fits(volume)
            and self.access_modes.issubset(volume.spec.access_modes)
            and self.selector.matches(volume.metadata.labels)
        )


class FreeVolumes:
    """The unclaimed volumes of one class. Nodes that reach the same ones are matched together."""

    def __init__(
        self, nodes: Nodes, volumes: Iterable[PersistentVolume], taken: Collection[str]
    ) -> None:
        """`taken` is kept, and names those that placed pods will bind. Report it to `changed`."""
        self._taken = taken
        by_affinity: dict[Terms | None, list[PersistentVolume]] = {}
        for volume in volumes:
            by_affinity.setdefault(affinity_of(volume), []).append(volume)
        sets = list(by_affinity.values())
        reached: list[list[int]] = [[] for _ in range(nodes.table.capacity)]
        for number, terms in enumerate(by_affinity):
            rows = nodes.filled(True) if terms is None else nodes.meeting_any(terms)
            for row in rows.nonzero()[0].tolist():
                reached[row].append(number)
        groups: dict[tuple[int, ...], int] = {}
        self._group_of_row = np.array(
            [groups.setdefault(tuple(each), len(groups)) for each in reached], np.int64
        )
        self._volumes = [
            sorted(
                (volume for number in numbers for volume in sets[number]),
                key=lambda volume: (unbounded(volume.size), volume.metadata.name),
            )
            for numbers in groups
        ]
        self._groups_of: dict[str, list[int]] = {}
        for group, members in enumerate(self._volumes):
            for volume in members:
                self._groups_of.setdefault(volume.metadata.name, []).append(group)
        self._answers: dict[tuple[Wanted, ...], tuple[Bools, set[int]]] = {}

    def changed(self, name: str) -> None:
        """A volume was taken or given back."""
        for _, stale in self._answers.values():
            stale.update(self._groups_of.get(name, ()))

    def matched(self, claims: tuple[Wanted, ...]) -> Bools:
        """``[claim, row]``: whether the claim finds a volume there. Give the smallest first."""
        if claims not in self._answers:
            size = len(self._volumes)
            self._answers[claims] = np.zeros((len(claims), size), np.bool_), set(range(size))
        answer, stale = self._answers[claims]
        while stale:
            group = stale.pop()
            answer[:, group] = [each is not None for each in self._match(claims, group)]
        return answer.take(self._group_of_row, 1)

    def choose(self, claims: Sequence[Wanted], row: int) -> list[PersistentVolume | None]:
        """The volume that each claim would take on that row."""
        return self._match(claims, self._group_of_row.item(row))

    def _match(self, claims: Sequence[Wanted], group: int) -> list[PersistentVolume | None]:
        chosen: list[PersistentVolume | None] = []
        for claim in claims:
            free = (v for v in self._volumes[group] if v.metadata.name not in self._taken)
            chosen.append(next((v for v in free if claim.accepts(v) and v not in chosen), None))
        return chosen
