"""Who is in each group, and how many more members must be placed together."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.groups import KAI, MAX_MEMBERS, VOLCANO, Membership, PodGroup, read_membership
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.plan import Workload
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.rules import Unknown
from gpuctl.text import listed

STARTED, EVICTING = "started", "evicting"
"""What `serve` notes on the bound members, so that its successor knows."""
POD_GROUPS = Unknown("pod group", "kubectl get podgroups -A -o json")

Key = tuple[str, str]
"""A namespace and a name."""


class Terms(Struct, frozen=True):
    """What a group's members, and its PodGroup, agree on."""

    minimum: int = 1
    within: str = ""
    near: str = ""
    problem: str = ""
    """Why no member can be placed until somebody acts, with the fix."""
    unknown: tuple[Unknown, ...] = ()


class Group:
    """The pods of one namespace that name one group. Each is in exactly one of five sets."""

    def __init__(self, groups: "Groups", key: Key) -> None:
        self._groups, self.key = groups, key
        self.members: dict[str, PodState] = {}
        self.placed: dict[str, PodState] = {}
        """Those with a GPU that are bound, or whose record has been sent."""
        self.hosts: dict[str, PodState] = {}
        """Those with no GPU, which count from the moment they exist."""
        self.held: dict[str, PodState] = {}
        """Those with free cards that are held for them."""
        self.waiting: dict[str, PodState] = {}
        """Those with no cards, or only a claim on cards that others still have."""
        self.absent: dict[str, PodState] = {}
        """Those that are gated, invalid or being deleted, and do not count."""
        self.finished = 0
        """How many have succeeded, as far as anybody has looked."""
        self.marks: Counter[str] = Counter()
        self.said: Counter[Membership] = Counter()
        self._filed: dict[str, tuple[dict[str, PodState], Membership, str]] = {}

    @property
    def name(self) -> str:
        return "/".join(self.key)

    @property
    def started(self) -> bool:
        """Whether it is known to have run at its minimum."""
        return (bool(self.marks[STARTED]) or self.finished > 0) and not self.marks[EVICTING]

    @property
    def terms(self) -> Terms:
        said = tuple(each for each, count in self.said.items() if count)
        stated, members = self._groups.pod_groups.get(self.key), len(self.members)
        return _terms(said, stated, self._groups.complete, members == 1, members > 2 * MAX_MEMBERS)

    @property
    def lacking(self) -> int:
        """By how many the members that count fall short of the minimum."""
        return max(self.terms.minimum - len(self.placed) - len(self.hosts), 0)

    @property
    def needed(self) -> int:
        """How many GPU members must be placed together before any more may be.

        A group that has run gets back whatever replacements it has.
        """
        lacking, there = self.lacking, len(self.held) + len(self.waiting)
        enough = (self.started and self.placed) or there + self.finished >= lacking
        return min(lacking, there) if enough else lacking

    @property
    def is_gang(self) -> bool:
        """Whether its members are of no use without each other, and so are evicted together."""
        terms = self.terms
        return len(self.members) > 1 and (terms.minimum > 1 or bool(terms.problem))

    @property
    def gathers(self) -> bool:
        """Whether its waiting members are planned together, and not one by one as they come."""
        terms = self.terms
        return bool(terms.problem or terms.within or terms.near) or (
            terms.minimum > 1 and self.lacking > 0
        )

    def workload(self) -> Workload | None:
        """Its members that wait, in their order of arrival, if there are enough of them."""
        terms, needed = self.terms, max(self.needed - len(self.held), 1)
        if terms.problem or len(self.waiting) < needed:
            return None
        waiting = (pod.request for uid, pod in self.members.items() if uid in self.waiting)
        beside = (pod.booking for each in (self.placed, self.held) for pod in each.values())
        nodes = frozenset(booking.node for booking in beside if booking)
        return Workload(tuple(filter(None, waiting)), needed, terms.within, terms.near, nodes)

    def file(self, pod: PodState, membership: Membership) -> None:
        self._unfile(pod.uid)
        request, mark = pod.request, pod.group_mark if pod.bound else ""
        if pod.terminating or (pod.bound is None and (request is None or _is_gated(pod))):
            place = self.absent
        elif not pod.uses_gpu:
            place = self.hosts
        elif pod.bound is not None or pod.stage is Stage.RESERVED:
            place = self.placed
        else:
            place = self.waiting if pod.stage in (None, Stage.NOMINATED, Stage.KEPT) else self.held
        place[pod.uid] = self.members[pod.uid] = pod
        self._filed[pod.uid] = place, membership, mark
        self.marks[mark] += not pod.terminating
        self.said[membership] += not pod.terminating
        if pod.terminating:  # its successors may well say something else
            self._filed[pod.uid] = place, _NOTHING, "gone"

    def remove(self, uid: str) -> None:
        self._unfile(uid)
        del self.members[uid]

    def _unfile(self, uid: str) -> None:
        if filed := self._filed.pop(uid, None):
            place, membership, mark = filed
            del place[uid]
            if membership is not _NOTHING:
                self.marks[mark] -= 1
                self.said[membership] -= 1


_NOTHING = Membership("")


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
            group.finished = other.by_key[key].finished


def count_finished(groups: Mapping[Key, Group], succeeded: Iterable[Pod]) -> None:
    """Tell groups how many of these pods were their members, and not those of an earlier run."""
    counts = Counter[Key]()
    for pod in succeeded:
        try:
            membership = read_membership(pod)
        except InputError:
            continue
        group = membership and groups.get((pod.namespace, membership.name))
        if not (group and group.members):
            continue
        owners = {owner.name for owner in pod.metadata.owner_references}
        oldest = min(member.created or "" for member in group.members.values())
        is_recent = (pod.metadata.creation_timestamp or "") >= oldest
        counts[group.key] += is_recent or any(
            p.owner_name in owners for p in group.members.values()
        )
    for key, group in groups.items():
        group.finished = counts[key]


def _is_gated(pod: PodState) -> bool:
    constraints = pod.request.constraints if pod.request else None
    return constraints is not None and bool(constraints.gates)


@functools.lru_cache(maxsize=4096)
def _terms(
    said: tuple[Membership, ...], stated: PodGroup | None, complete: bool, alone: bool, huge: bool
) -> Terms:
    if huge:
        return Terms(problem=f"it has more than {2 * MAX_MEMBERS:,} pods; split it")
    minimums = {each.minimum for each in said if each.minimum is not None}
    withins, nears = {each.within for each in said} - {""}, {each.near for each in said} - {""}
    first = said[0] if said else _NOTHING
    for key, values in (
        (first.minimum_key, [str(each) for each in sorted(minimums)]),
        (names.GROUP_WITHIN, sorted(withins)),
        (names.GROUP_NEAR, sorted(nears)),
    ):
        if len(values) > 1:
            problem = f"its members disagree on {key} ({listed(values, 4)}); give all one value"
            return Terms(problem=problem)
    within, near = next(iter(withins), ""), next(iter(nears), "")
    if minimums:
        return Terms(minimums.pop(), within, near)
    if not first.api_group:
        if within or near or not said:
            return Terms(1, within, near)
        fix = f"give each a {first.minimum_key}"
        return Terms(problem=f"no member says how many must start together; {fix}")
    if stated is not None:
        problem = stated.problem and f"in its PodGroup, {stated.problem}"
        return Terms(stated.minimum, within or stated.within, near, problem)
    if complete:
        fix = f'create it, or add the annotation {names.GROUP_MIN}: "N" to each member'
        return Terms(problem=f"its PodGroup does not exist; {fix}")
    if alone and first.api_group in (VOLCANO, KAI):
        return Terms(1, within, near, unknown=(POD_GROUPS,))  # these give every pod a group
    problem = f"its PodGroup is missing from the input; add `{POD_GROUPS.command}`"
    return Terms(problem=problem, unknown=(POD_GROUPS,))
