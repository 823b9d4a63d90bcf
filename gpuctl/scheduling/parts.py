"""Which role and segments each member of a group is in, and which members it can spare."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from gpuctl.core.model.booking import Booking
from gpuctl.objects.groups import Membership
from gpuctl.objects.roles import WORKER_INDEX, Cut, Role
from gpuctl.scheduling.quorum import Part, Path, Quorum, Tally
from gpuctl.scheduling.terms import Terms, least_members

_JOB_NAME = "batch.kubernetes.io/job-name"
_LWS_GROUP = "leaderworkerset.sigs.k8s.io/group-key"


class Seat(NamedTuple):
    """What decides a member's parts."""

    said: Membership
    labels: Mapping[str, str]
    owner: str


class Roster:
    """A group's members under one set of terms. Its tally has those that count now."""

    def __init__(self, terms: Terms, ended: Iterable[Seat]) -> None:
        self.terms = terms
        self.paths: dict[str, Path] = {}
        self._counted: dict[str, None] = {}
        self._least = least_members(terms.roles, terms.least_parts)
        self._roles = {role.name: role for role in terms.roles}
        self._selecting = [role for role in terms.roles if role.selector is not None]
        self._children = Counter(role.parent for role in terms.roles)
        self._idle = Counter(role.parent for role in terms.roles if not self._least[role.name])
        self._parts: dict[Part, Part] = {}
        root = Part((), "the group", terms.minimum, self._least_parts("", terms.least_parts))
        self.tally = Tally(root)
        self._role_paths: dict[str, Path] = {"": (root,)}
        for role in terms.roles:
            self.tally.know(self._role_path(role.name))
        for seat in ended:
            self.tally.add(self._path(seat))

    def add(self, uid: str, seat: Seat, *, counts: bool) -> None:
        self.paths[uid] = path = self._path(seat)
        if counts:
            self._counted[uid] = None
            self.tally.add(path)

    def remove(self, uid: str) -> None:
        path = self.paths.pop(uid, ())
        if uid in self._counted:
            del self._counted[uid]
            self.tally.add(path, -1)

    def tally_with(self, uids: Iterable[str]) -> Tally:
        tally = self.tally.copy()
        for uid in uids:
            tally.add(self.paths[uid])
        return tally

    def quorum(self, held: Iterable[str], bookings: Iterable[Booking] = ()) -> Quorum:
        """For the members that wait, with the `held` ones counted too."""
        beside = defaultdict[Part, set[str]](set)
        for booking in bookings:
            for part in self.paths[booking.uid][1:]:
                beside[part].add(booking.node)
        return Quorum(self.tally_with(held), dict(self.paths), dict(beside), self.terms.is_nested)

    def replacements(self, uids: Iterable[str]) -> list[str]:
        """Those of these members that would not begin a further segment."""

        def is_new(path: Path) -> bool:
            segment = next((p for p in path[1:] if p.minimum > 1 and not p.counts), None)
            return segment is not None and not self.tally.present[segment]

        return [uid for uid in uids if not is_new(self.paths[uid])]

    def can_spare(self, uids: Collection[str]) -> bool:
        """Whether the group is whole without these members, which count now."""
        self._count(uids, -1)
        is_met = self.tally.is_met
        self._count(uids, 1)
        return is_met

    def going_with(self, uids: Collection[str]) -> list[list[str]]:
        """These members and those that are of no use without them, in sets that go together."""
        self._count(uids, -1)
        ruined = {uid: self._outermost_short(uid) for uid in uids}
        self._count(uids, 1)
        sets: dict[Hashable, list[str]] = {part or uid: [] for uid, part in ruined.items()}
        for uid in self._counted if any(ruined.values()) else uids:
            key = next((part for part in self.paths[uid][1:] if part in sets), uid)
            if key in sets:
                sets[key].append(uid)
        return list(sets.values())

    def spare_sets(self, placed: Collection[str]) -> list[list[str]]:
        """Sets that can all go, one after the other, while the rest is whole. The last go first."""
        members, gone = defaultdict[Part, list[str]](list), dict[str, None]()
        for uid in self._counted:
            for part in self.paths[uid][1:]:
                members[part].append(uid)
        sets = []
        for uid in reversed(list(placed)):
            if uid in gone or not self.can_spare((uid,)):
                continue
            self._count((uid,), -1)
            ruined = self._outermost_short(uid)
            self._count((uid,), 1)
            sets.append([each for each in members[ruined] if each not in gone] if ruined else [uid])
            self._count(sets[-1], -1)
            gone |= dict.fromkeys(sets[-1])
        self._count(gone, 1)
        return sets

    def _outermost_short(self, uid: str) -> Part | None:
        return next((p for p in self.paths[uid][1:] if not self.tally.is_whole(p)), None)

    def _count(self, uids: Iterable[str], step: int) -> None:
        for uid in uids:
            self.tally.add(self.paths[uid], step)

    def _least_parts(self, name: str, written: int | None) -> int:
        """A role that needs no member always has its minimum."""
        return max((self._children[name] if written is None else written) - self._idle[name], 0)

    def _role_path(self, name: str) -> Path:
        if name not in self._role_paths:
            role = self._roles[name]
            part = Part(
                name,
                f"the role {name}",
                max(role.minimum, 1),
                self._least_parts(name, role.least_parts),
                bool(self._least[name]),
                role.within,
                role.near,
            )
            self._role_paths[name] = (*self._role_path(role.parent), part)
        return self._role_paths[name]

    def _path(self, seat: Seat) -> Path:
        selecting = (r for r in self._selecting if r.selector and r.selector.matches(seat.labels))
        role = next(selecting, None) or self._roles.get(seat.said.role)
        inner = [*(_subgroup(role, seat) if role else ()), *_segments(seat.said.cut, seat)]
        path = self._role_paths[role.name if role else ""]
        path += tuple(self._parts.setdefault(part, part) for part in inner)
        self.tally.know(path)
        return path


def _subgroup(role: Role, seat: Seat) -> Iterator[Part]:
    values = tuple(seat.labels.get(key, "") for key in role.subgroup_labels)
    if role.subgroup_size and all(values):
        name = f"the subgroup {'/'.join((role.name, *values))}"
        yield Part((role.name, values), name, role.subgroup_size, counts=True)


def _segments(cut: Cut | None, seat: Seat) -> Iterator[Part]:
    """Each Job, StatefulSet or LeaderWorkerSet group numbers its own pods."""
    if cut is None:
        return
    role, labels = seat.said.role, seat.labels
    index = max(int(labels.get(cut.index_label, "0")) - cut.first_index, 0)
    is_lws = cut.index_label == WORKER_INDEX
    series = labels.get(_LWS_GROUP, "") if is_lws else labels.get(_JOB_NAME, seat.owner)
    of_role = f" of the role {role}" if role else ""
    for depth, level in enumerate(cut.levels):
        if not level.size:
            name = f"the role {role}" if role else "the group"
            yield Part((role, "", depth, 0), name, 1, within=level.within, near=level.near)
            continue
        number = index // level.size
        first = cut.first_index + number * level.size
        yield Part(
            (role, series, depth, number),
            f"the segment {first}-{first + level.size - 1}{of_role}",
            level.size if level.is_whole else 1,
            within=level.within,
            near=level.near,
            number=number,
        )
