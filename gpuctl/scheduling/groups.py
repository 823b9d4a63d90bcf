"""Who is in each group, and how many more members must be placed together."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator

from gpuctl.objects.foreign_roles import Resources
from gpuctl.objects.groups import MAX_MEMBERS, Membership, PodGroup
from gpuctl.scheduling.parts import Roster, Seat
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.quorum import Quorum
from gpuctl.scheduling.terms import Terms, agree, members_for, resources_of
from gpuctl.scheduling.workloads import Workload

STARTED, EVICTING = "started", "evicting"
"""What `serve` notes on the bound members, so that its successor knows."""

Key = tuple[str, str]
"""A namespace and a name."""


class Group:
    """The pods of one namespace that name one group. Each is in exactly one of five sets."""

    def __init__(self, groups: "Groups", key: Key) -> None:
        self._groups, self.key = groups, key
        self.members: dict[str, PodState] = {}
        self.placed: dict[str, PodState] = {}
        """Those with a GPU that are bound, or whose record has been sent."""
        self.hosts: dict[str, PodState] = {}
        """Those with no GPU, which count from the moment they exist, if some node can take them."""
        self.held: dict[str, PodState] = {}
        """Those with free cards that are held for them."""
        self.waiting: dict[str, PodState] = {}
        """Those with no cards, or only a claim on cards that others still have."""
        self.absent: dict[str, PodState] = {}
        """Those that do not count: gated, invalid, leaving, lost, or barred from every node."""
        self.barred: set[str] = set()
        self.barred_by: object = None
        """The UIDs of the members with no GPU that no node can take, and the basis for that."""
        self.joined_s = -math.inf
        """When its newest member was first seen."""
        self.short_since_s: float | None = None
        """Since when it has been broken, if it is."""
        self.finished = 0
        self.ended: tuple[Seat, ...] = ()
        """How many have succeeded, as far as anybody has looked, and in which parts."""
        self.marks: Counter[str] = Counter()
        self.said: Counter[Membership] = Counter()
        self._filed: dict[str, tuple[dict[str, PodState], Membership, str, Resources]] = {}
        self._sizes: Counter[Resources] = Counter()
        self._roster: Roster | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return "/".join(self.key)

    @property
    def started(self) -> bool:
        """Whether it is known to have run at its minimum."""
        return (bool(self.marks[STARTED]) or self.finished > 0) and not self.marks[EVICTING]

    @property
    def stated(self) -> PodGroup | None:
        return self._groups.pod_groups.get(self.key)

    def note_shortage(self, now_s: float | None) -> None:
        """Keep `short_since_s`. There is no time for a change that came before we looked."""
        if not self.is_broken:
            # An eviction that then fails must not start its ten minutes again.
            if not any(p.condemned_until_s and not p.terminating for p in self.absent.values()):
                self.short_since_s = None
        elif self.short_since_s is None:
            # It then broke when its owner made the newest replacement.
            made_s = (pod.created_s for pod in self.unplaced)
            self.short_since_s = max(made_s) if now_s is None else now_s

    def set_ended(self, seats: tuple[Seat, ...]) -> None:
        """Say which of its members have succeeded."""
        self.ended, self.finished, self._roster = seats, len(seats), None

    @property
    def terms(self) -> Terms:
        said = tuple(each for each, count in self.said.items() if count)
        stated, members = self.stated, len(self.members)
        for_resources: tuple[float, float] = 0, 0
        if stated and any(stated.resources) and members >= stated.minimum and not self.finished:
            for_resources = members_for(stated.resources, tuple(self._sizes.items()))
        return agree(
            said,
            stated,
            complete=self._groups.complete,
            alone=members == 1,
            huge=members > 2 * MAX_MEMBERS,
            is_new=not (self.placed or self.finished),
            for_resources=for_resources,
        )

    @property
    def roster(self) -> Roster | None:
        """Its members by role and segment. None if it has neither, so that one count says all."""
        terms = self.terms
        if not terms.has_parts:
            self._roster = None
        elif self._roster is None or self._roster.terms != terms:
            self._roster = Roster(terms, self.ended)
            for pod in self.members.values():
                self._seat(pod)
        return self._roster

    @property
    def lacking(self) -> int:
        """By how many the members that count fall short of the minimum, at the least."""
        if roster := self.roster:
            return roster.tally.fewest()
        return max(self.terms.minimum - len(self.placed) - len(self.hosts), 0)

    @property
    def is_short(self) -> bool:
        """Whether it lacks any, even if those that have succeeded are counted."""
        return not roster.tally.is_met if (roster := self.roster) else self.lacking > self.finished

    @property
    def needed(self) -> int:
        """How many GPU members must be placed together before any more may be.

        A group that has run gets back whatever replacements it has.
        """
        lacking, there = self.lacking, len(self.held) + len(self.waiting)
        if (roster := self.roster) is None:
            enough = (self.started and self.placed) or there + self.finished >= lacking
            return min(lacking, there) if enough else lacking
        if self.is_past_mending:
            return min(lacking, len(roster.replacements((*self.held, *self.waiting))))
        more = roster.tally_with(self.held).fewest() if self.held else lacking
        return len(self.held) + more if more else min(lacking, len(self.held))

    @property
    def has_enough(self) -> bool:
        """Whether it could start, or go on, if there were cards for all of its members."""
        if (roster := self.roster) is None:
            return len(self.held) + len(self.waiting) >= self.needed
        return self._is_whole_with_all(roster) or bool(self.started and self.placed)

    @property
    def is_past_mending(self) -> bool:
        """Whether it has run, and too few of its members exist to bring it back to its minimum."""
        if not (self.started and self.placed):
            return False
        if roster := self.roster:
            return not self._is_whole_with_all(roster)
        return len(self.held) + len(self.waiting) + self.finished < self.lacking

    @property
    def is_broken(self) -> bool:
        """Whether it holds cards although it is below its minimum, with members waiting."""
        has_unplaced = self.waiting or self.held or (self.absent and self.unplaced)
        return bool(self.placed and has_unplaced) and self.is_short

    @property
    def unplaced(self) -> list[PodState]:
        """Its GPU members that wait, also those that an obstacle keeps from counting."""
        hindered = (pod for pod in self.absent.values() if pod.pending and pod.obstacle)
        return [*self.waiting.values(), *self.held.values(), *hindered]

    @property
    def surplus(self) -> int:
        """How many of its running GPU members are beyond its minimum. Roles may need them."""
        terms = self.terms
        counted = len(self.placed) + len(self.hosts) + self.finished
        return 0 if terms.problem else max(min(counted - terms.minimum, len(self.placed)), 0)

    def can_spare(self, uids: Collection[str]) -> bool:
        """Whether it keeps its minimum without these members, and the rest of their segments."""
        if not all(uid in self.placed for uid in uids):
            return False
        return roster.can_spare(uids) if (roster := self.roster) else len(uids) <= self.surplus

    def is_surplus(self, uid: str) -> bool:
        """Whether it is among the first victims, since the others run on without it."""
        if self.roster is None:
            return bool(self.surplus) and len(self.placed) > 1 and self.members[uid].uses_gpu
        return len(self.placed) > 1 and self.can_spare((uid,))

    def losing(self, uids: Collection[str]) -> tuple[list[list[str]], list[str]]:
        """Who goes if these members do: the sets that it can spare, and else its minimum too."""
        roster = self.roster
        if self.can_spare(uids):
            return (roster.going_with(uids) if roster else [[uid] for uid in uids]), []
        members = [uid for uid, pod in (self.hosts | self.placed).items() if pod.held]
        if roster:
            spare = roster.spare_sets(self.placed)
        else:
            spare = [[uid] for uid in members[len(members) - self.surplus :]]
        going = {uid for each in spare for uid in each}
        return spare, [uid for uid in members if uid not in going]

    @property
    def is_gang(self) -> bool:
        """Whether its members are of no use without each other, and so are evicted together."""
        terms = self.terms
        return len(self.members) > 1 and bool(terms.minimum > 1 or terms.problem or terms.has_parts)

    @property
    def gathers(self) -> bool:
        """Whether its waiting members are planned together, and not one by one as they come."""
        terms = self.terms
        if terms.problem or terms.within or terms.near or terms.is_nested:
            return True
        if roster := self.roster:
            return not roster.tally.is_met
        return terms.minimum > 1 and self.lacking > 0

    def bonds(self, uid: str) -> tuple[tuple[Hashable, str], ...]:
        """Each set of members that this one is in, and the node label that they share, if any."""
        roster = self.roster
        parts = (part for part in roster.paths[uid][1:] if part.within) if roster else ()
        return (self.key, self.terms.within), *(((self.key, p.key), p.within) for p in parts)

    def startable(self, uids: Collection[str]) -> Collection[str]:
        """Those of these members that may be bound now, if no others are."""
        roster = self.roster
        if roster is None or (not roster.tally.is_met and self.is_past_mending):
            return uids if len(uids) >= self.needed else ()
        return roster.quorum(()).startable(uids) if len(uids) >= self.lacking else ()

    def workload(self) -> Workload | None:
        """Its members that wait, in their order of arrival, if there are enough of them."""
        terms, roster, quorum = self.terms, self.roster, None
        if terms.problem or not self.waiting:
            return None
        uids = [uid for uid in self.members if uid in self.waiting]
        if roster and self.is_past_mending:
            uids = roster.replacements(uids)
        elif roster:
            quorum = self._quorum(roster)
            uids = quorum.startable(uids)
        needed = max(quorum.tally.fewest() if quorum else self.needed - len(self.held), 1)
        if len(uids) < needed:
            return None
        requests = tuple(filter(None, (self.waiting[uid].request for uid in uids)))
        beside = (pod.booking for each in (self.placed, self.held) for pod in each.values())
        nodes = frozenset(booking.node for booking in beside if booking)
        return Workload(requests, needed, terms.within, terms.near, nodes, quorum=quorum)

    def _quorum(self, roster: Roster) -> Quorum:
        bookings = (pod.booking for each in (self.placed, self.held) for pod in each.values())
        return roster.quorum(self.held, filter(None, bookings))

    def _is_whole_with_all(self, roster: Roster) -> bool:
        return roster.tally.is_met or roster.tally_with((*self.held, *self.waiting)).is_met

    def _seat(self, pod: PodState) -> None:
        if self._roster is not None and pod.group is not None:
            counts = pod.uid in self.placed or pod.uid in self.hosts
            self._roster.add(pod.uid, Seat(pod.group, pod.labels, pod.owner_name), counts=counts)

    def file(self, pod: PodState, membership: Membership) -> None:
        self._unfile(pod.uid)
        request, mark = pod.request, pod.group_mark if pod.bound else ""
        cannot_start = request is None or _is_gated(pod) or pod.obstacle or pod.uid in self.barred
        if pod.terminating or pod.stop is not Stop.NO or (pod.held is None and cannot_start):
            place = self.absent
        elif not pod.uses_gpu:
            place = self.hosts
        elif pod.held is not None:
            place = self.placed
        else:
            place = self.held if pod.reservation and pod.reservation.is_ready else self.waiting
        place[pod.uid] = self.members[pod.uid] = pod
        self.joined_s = max(self.joined_s, pod.seen_s)
        self._seat(pod)
        if pod.terminating:  # its successors may well say something else
            self._filed[pod.uid] = place, _NOTHING, "gone", _NO_RESOURCES
            return
        size = resources_of(request) if membership.api_group and request else _NO_RESOURCES
        self._filed[pod.uid] = place, membership, mark, size
        self.marks[mark] += 1
        self.said[membership] += 1
        self._sizes[size] += 1

    def remove(self, uid: str) -> None:
        self._unfile(uid)
        del self.members[uid]
        self.barred.discard(uid)

    def _unfile(self, uid: str) -> None:
        if filed := self._filed.pop(uid, None):
            place, membership, mark, size = filed
            del place[uid]
            if self._roster is not None:
                self._roster.remove(uid)
            if membership is not _NOTHING:
                self.marks[mark] -= 1
                self.said[membership] -= 1
                self._sizes[size] -= 1


_NOTHING = Membership("")
_NO_RESOURCES = 0, 0, 0


class Groups:
    """All groups that have a member. `ClusterState` keeps it."""

    def __init__(self) -> None:
        self.by_key: dict[Key, Group] = {}
        self.pod_groups: dict[Key, PodGroup] = {}
        self.complete = False
        """Whether a PodGroup that is not here is known not to exist."""
        self._of: dict[str, Group] = {}

    def __iter__(self) -> Iterator[Group]:
        return iter(self.by_key.values())

    def __bool__(self) -> bool:
        return bool(self.by_key)

    def of(self, uid: str) -> Group | None:
        return self._of.get(uid)

    def gathering(self, uid: str) -> Group | None:
        """The pod's group, if the pod has a GPU and cannot be placed on its own."""
        group = self._of.get(uid)
        counts = group is not None and (uid in group.waiting or uid in group.held)
        return group if group and counts and group.gathers else None

    def follow(self, pod: PodState, membership: Membership | None) -> None:
        """File a pod anew. One that is gone has no membership."""
        key, old = membership and (pod.namespace, membership.name), self._of.get(pod.uid)
        if old is not None and old.key != key:
            self._of.pop(pod.uid).remove(pod.uid)
            if not old.members:
                del self.by_key[old.key]
        if key and membership:
            if key not in self.by_key:
                self.by_key[key] = Group(self, key)
            self._of[pod.uid] = self.by_key[key]
            self.by_key[key].file(pod, membership)

    def copy_facts(self, other: "Groups") -> None:
        """Take over what does not follow from the pods."""
        self.pod_groups, self.complete = dict(other.pod_groups), other.complete
        for key, group in self.by_key.items():
            group.set_ended(other.by_key[key].ended)
            group.finished = other.by_key[key].finished
            group.short_since_s = other.by_key[key].short_since_s


def _is_gated(pod: PodState) -> bool:
    constraints = pod.request.constraints if pod.request else None
    return constraints is not None and bool(constraints.gates)
