"""Choosing the members with which a group of roles and segments starts, part by part."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.request import Request, leading, size_of
from gpuctl.scheduling.quorum import Part, Quorum

Scope = Candidates | None

_FAILURES, _FAILURES_PER_MEMBER = 500, 4


def heft(request: Request) -> tuple[int, ...]:
    """Orders members by what they ask for, cards first."""
    shape = request.shape
    asks = shape.asks or next((asks for _, asks in shape.foreign), ())
    return *(size_of(leading(asks)) if asks else ()), shape.host.cpu_milli, shape.host.memory_bytes


@dataclass(eq=False)
class Branch:
    """The waiting members of one part."""

    part: Part
    requests: list[Request] = field(default_factory=list)
    """All of them."""
    items: list["Request | Branch"] = field(default_factory=list)
    """The parts in it, and the members that are in none of those."""


Item = Request | Branch


class Selection:
    """One choice. Here every member gets a place; a subclass finds real ones, or fails to."""

    def __init__(self, quorum: Quorum, requests: Sequence[Request]) -> None:
        self.quorum, self.tally = quorum, quorum.tally.copy()
        self.chosen: dict[str, Request] = {}
        self.root = Branch(self.tally.root)
        self._failures_left = _FAILURES + _FAILURES_PER_MEMBER * len(requests)
        branches = {self.root.part: self.root}
        for request in requests:
            outer = self.root
            outer.requests.append(request)
            for part in quorum.paths[request.uid][1:]:
                if part not in branches:
                    branches[part] = Branch(part)
                    outer.items.append(branches[part])
                outer = branches[part]
                outer.requests.append(request)
            outer.items.append(request)

    def least(self) -> list[Request]:
        """The smallest members that are enough."""
        self.start(None, everyone=False)
        return list(self.chosen.values())

    # For a subclass.

    def place(self, request: Request, scope: Scope) -> bool:
        return True

    def scopes(self, branch: Branch, scope: Scope, members: int) -> Iterable[Scope]:
        """The sets of nodes in which to try for so many of a part's members."""
        return (scope,)

    def kind(self, request: Request) -> Hashable:
        """Equal for members of which none finds a place once one has not."""
        return request.uid

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Callable[[], object]]:
        """What is chosen in the block is undone, unless the function that it gives is called."""
        before, kept = len(self.chosen), list[bool]()
        yield lambda: kept.append(True)
        while not kept and len(self.chosen) > before:
            self.take_back(next(reversed(self.chosen)))

    def take_back(self, uid: str) -> None:
        del self.chosen[uid]
        self.tally.add(self.quorum.paths[uid], -1)

    # The walk.

    def start(self, scope: Scope, *, everyone: bool) -> bool:
        """Choose what makes the group whole. If it is whole already, the next pod or segment."""
        if everyone or not self.tally.is_met:
            return self._fill(self.root, scope, everyone)
        self.extend(self.root, scope, lambda: bool(self.chosen))
        return bool(self.chosen)

    def extend(self, branch: Branch, scope: Scope, until: Callable[[], bool]) -> None:
        """Add pods and whole parts, the cheapest first, until there are enough or none is left."""
        failed: set[Hashable] = set()
        for item in sorted(branch.items, key=self._cheapest_first):
            if until():
                return
            if self._try(item, scope, failed) and isinstance(item, Branch):
                self.extend(item, scope, until)

    def add(self, item: Item, scope: Scope, everyone: bool) -> bool:
        """Choose one member, or make one part whole."""
        if isinstance(item, Branch):
            return self._complete(item, scope, everyone)
        if item.uid not in self.chosen:
            if not self.place(item, scope):
                return False
            self.chosen[item.uid] = item
            self.tally.add(self.quorum.paths[item.uid])
        return True

    def hardest_first(self, items: Iterable[Item]) -> list[Item]:
        """Replacements, which have no choice of domain, then large segments, then large pods."""

        def hardness(item: Item) -> tuple[bool, int, tuple[int, ...], int]:
            if not isinstance(item, Branch):
                return False, 0, heft(item), 0
            paths = (self.quorum.paths[each.uid] for each in item.requests)
            bound = {p for path in paths for p in path[path.index(item.part) :] if p.within}
            return (
                any(part in self.quorum.beside for part in bound),
                max((part.minimum for part in bound), default=0),
                max(map(heft, item.requests)),
                -item.part.number,
            )

        return sorted(items, key=hardness, reverse=True)

    def _complete(self, branch: Branch, scope: Scope, everyone: bool) -> bool:
        members = len(branch.requests) if everyone else self.tally.fewest(branch.part)
        if not 0 < members <= len(branch.requests):
            return not members
        for inner in self.scopes(branch, scope, members):
            with self.attempt() as keep:
                if self._fill(branch, inner, members == len(branch.requests)):
                    keep()
                    return True
            self._failures_left -= 1
            if self._failures_left < 0:
                break
        return False

    def _fill(self, branch: Branch, scope: Scope, everyone: bool) -> bool:
        part, tally = branch.part, self.tally
        if everyone:
            items = self.hardest_first(branch.items)
            return all(self.add(item, scope, True) for item in items) and tally.is_whole(part)
        short: list[Item] = [
            each
            for each in branch.items
            if isinstance(each, Branch) and each.part.counts and not tally.is_whole(each.part)
        ]
        if len(short) > part.least_parts - tally.whole_parts[part]:
            short.sort(key=self._cheapest_first)
        else:
            short = self.hardest_first(short)
        failed: set[Hashable] = set()
        for item in short:
            if tally.whole_parts[part] < part.least_parts:
                self._try(item, scope, failed)
        if tally.whole_parts[part] >= part.least_parts:
            self.extend(branch, scope, lambda: tally.is_whole(part))
        return tally.is_whole(part)

    def _try(self, item: Item, scope: Scope, failed: set[Hashable]) -> bool:
        """`add`, unless the like of it has failed already."""
        if not isinstance(item, Branch):
            if item.uid in self.chosen:
                return True
            kind = self.kind(item)
        elif self.tally.is_whole(item.part):
            return True
        elif self.tally.present[item.part]:
            kind = item
        else:
            kind = tuple(self._likeness(each, item.part) for each in item.requests)
        if kind not in failed and self.add(item, scope, False):
            return True
        failed.add(kind)
        return False

    def _likeness(self, request: Request, outer: Part) -> Hashable:
        path = self.quorum.paths[request.uid]
        parts = path[path.index(outer) :]
        return self.kind(request), *((p.minimum, p.least_parts, p.within) for p in parts)

    def _cheapest_first(self, item: Item) -> tuple[bool, tuple[int, ...], int]:
        """A part that has been begun comes before all else, since its members wait for the rest."""
        if not isinstance(item, Branch):
            return True, heft(item), 0
        part = item.part
        members = self.tally.fewest(part)
        hefts = sorted(heft(each) for each in item.requests if each.uid not in self.chosen)
        cost = tuple(map(sum, zip(*hefts[: members or 1], strict=False)))
        return not (members and self.tally.present[part]), cost, part.number
