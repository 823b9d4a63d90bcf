"""Which sets of a group's members are enough, when one count cannot say so.

A group is a tree of parts: itself, its roles, and their segments. A part is *whole* when it has
its minimum, and a member is *useful* only while every part that it is in is whole.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct


class Part(Struct, frozen=True, cache_hash=True):
    """A group, a role or a segment."""

    key: Hashable
    """Tells it from the group's other parts, whatever its terms become."""
    name: str
    minimum: int
    """How many useful members it needs; at least 1."""
    least_parts: int = 0
    """How many of the parts in it that count must be whole."""
    counts: bool = False
    within: str = ""
    near: str = ""
    number: int = 0
    """A segment's position in its role."""


Path = tuple[Part, ...]
"""The parts that a member is in, from the group inwards."""


class Tally:
    """Some members, counted by part. To add or take away one costs only the length of its path."""

    def __init__(self, root: Part) -> None:
        self.root = root
        self.present: Counter[Part] = Counter()
        self.whole_parts: Counter[Part] = Counter()
        self._useful: Counter[Part] = Counter()
        self._inner = defaultdict[Part, dict[Part, None]](dict)  # shared by all copies

    def copy(self) -> "Tally":
        other = copy.copy(self)
        other.present, other._useful = self.present.copy(), self._useful.copy()
        other.whole_parts = self.whole_parts.copy()
        return other

    def know(self, path: Path) -> None:
        """Note that these parts exist, although they may have no member."""
        for position in range(1, len(path)):
            self._inner[path[position - 1]][path[position]] = None

    def add(self, path: Path, step: int = 1) -> None:
        useful, whole = step, 0
        for part in reversed(path):
            before = self._useful[part] if self.is_whole(part) else 0
            self.present[part] += step
            self._useful[part] += useful
            self.whole_parts[part] += whole
            after = self._useful[part] if self.is_whole(part) else 0
            useful, whole = after - before, bool(after) - bool(before) if part.counts else 0

    def is_whole(self, part: Part) -> bool:
        return self._useful[part] >= part.minimum and self.whole_parts[part] >= part.least_parts

    @property
    def is_met(self) -> bool:
        return self.is_whole(self.root)

    def is_useful(self, path: Path) -> bool:
        return all(map(self.is_whole, path))

    def parts_of(self, part: Part) -> Collection[Part]:
        return self._inner.get(part, ())

    def fewest(self, part: Part | None = None) -> int:
        """No fewer members than this would make the part (default: the group) whole."""
        part = part or self.root
        if self.is_whole(part):
            return 0
        missing, inner = part.least_parts - self.whole_parts[part], 0
        if missing > 0:
            short = (self.fewest(each) for each in self.parts_of(part) if each.counts)
            inner = sum(sorted(filter(None, short))[:missing])
        return max(part.minimum - self.present[part], inner, 1)

    def first_short(self, paths: Iterable[Path]) -> Part | None:
        """A role or segment that has too few members: one that is needed, or one on these paths."""
        part = self.root
        while self.whole_parts[part] < part.least_parts:
            short = (p for p in self.parts_of(part) if p.counts and not self.is_whole(p))
            if (inner := max(short, key=self.present.__getitem__, default=None)) is None:
                break
            part = inner
        if part is not self.root and self.present[part] < part.minimum:
            return part
        return next((p for path in paths for p in path[1:] if self.present[p] < p.minimum), None)


@dataclass(frozen=True, eq=False)
class Quorum:
    """What a workload's pods must add to the members that their group already has."""

    tally: Tally
    paths: Mapping[str, Path]
    """By pod UID."""
    beside: Mapping[Part, Collection[str]]
    """The nodes of each part's other members."""
    is_nested: bool

    def tally_with(self, uids: Iterable[str]) -> Tally:
        tally = self.tally.copy()
        for uid in uids:
            tally.add(self.paths[uid])
        return tally

    def startable(self, uids: Collection[str]) -> list[str]:
        """Those that would be useful if just these were added: none, if the group stays short."""
        tally = self.tally_with(uids)
        return [uid for uid in uids if tally.is_useful(self.paths[uid])]

    def is_uniform(self, uids: Iterable[str]) -> bool:
        """Whether the parts are so alike that, for equal pods, no choice among them is better."""
        if not self.is_nested:
            return True
        present, paths = self.tally.present, {self.paths[uid][1:] for uid in uids}
        kinds = {
            tuple((p.minimum, p.least_parts, p.counts, p.within, present[p]) for p in path)
            for path in paths
        }
        # Where a part may have more than its minimum, the tightest domain can be the wrong one.
        sizes = Counter(part for uid in self.paths for part in self.paths[uid][1:] if part.within)
        return len(kinds) == 1 and all(size <= part.minimum for part, size in sizes.items())

    def order(self, uid: str) -> list[tuple[int, str]]:
        """Sorts members so that those of a part come together."""
        return [(part.number, part.name) for part in self.paths[uid]]
