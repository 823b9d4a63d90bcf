"""Who is in each group, and how many more members must be placed together."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.groups import KAI, MAX_MEMBERS, VOLCANO, Membership, PodGroup, read_membership
from gpuctl.objects.meta import epoch_s
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.workloads import Workload
from gpuctl.text import listed

STARTED, EVICTING = "started", "evicting"
"""What `serve` notes on the bound members, so that its successor knows."""
POD_GROUPS = Unknown("pod group", "kubectl get podgroups -A -o json")

_JOB_SET = "jobset.sigs.k8s.io/jobset-uid"
_STAGE_GAP_S = 600.0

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
        self.short_since_s: float | None = None
        """Since when it has been broken, if it is."""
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
    def stated(self) -> PodGroup | None:
        return self._groups.pod_groups.get(self.key)

    @property
    def terms(self) -> Terms:
        said = tuple(each for each, count in self.said.items() if count)
        stated, members = self.stated, len(self.members)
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
    def is_broken(self) -> bool:
        """Whether it holds cards although it is below its minimum, with members waiting."""
        return bool(self.placed and (self.waiting or self.held)) and self.lacking > self.finished

    @property
    def surplus(self) -> int:
        """How many of its running GPU members it can do without."""
        terms = self.terms
        counted = len(self.placed) + len(self.hosts) + self.finished
        return 0 if terms.problem else max(min(counted - terms.minimum, len(self.placed)), 0)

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
        self._filed[pod.uid] = place, membership, mark
        self.marks[mark] += not pod.terminating
        self.said[membership] += not pod.terminating
        if pod.terminating:  # its successors may well say something else
            self._filed[pod.uid] = place, _NOTHING, "gone"

    def remove(self, uid: str) -> None:
        self._unfile(uid)
        del self.members[uid]
        self.barred.discard(uid)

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
            group.short_since_s = other.by_key[key].short_since_s


def count_finished(groups: Mapping[Key, Group], succeeded: Iterable[Pod]) -> None:
    """Tell groups how many of these pods were their members, and not those of an earlier run."""
    ended = defaultdict[Key, list[Pod]](list)
    for pod in succeeded:
        with contextlib.suppress(InputError):
            if membership := read_membership(pod):
                ended[pod.namespace, membership.name].append(pod)
    for key, group in groups.items():
        group.finished = _count_own(group, ended[key]) if group.members else 0


def _count_own(group: Group, ended: list[Pod]) -> int:
    members = group.members.values()
    owners, job_sets = {p.owner_name for p in members}, {p.labels.get(_JOB_SET) for p in members}
    oldest_s = min(epoch_s(pod.created) or 0 for pod in members)

    def is_own(pod: Pod) -> bool:
        return (
            _created_s(pod) >= oldest_s
            or any(owner.name in owners for owner in pod.metadata.owner_references)
            or pod.metadata.labels.get(_JOB_SET, "") in job_sets
        )

    # A stage with no GPU, such as one that fetches data, may end before the workers are made.
    others = [pod for pod in ended if not is_own(pod)]
    last_run_s = max((_finished_s(pod) for pod in others if _names_gpu(pod)), default=-1)
    stated_s = epoch_s(group.stated.created) if group.stated else None

    def is_earlier_stage(pod: Pod) -> bool:
        if _names_gpu(pod) or _created_s(pod) <= last_run_s:
            return False
        if _JOB_SET in pod.metadata.labels:
            return False
        if stated_s is not None:
            return _created_s(pod) >= stated_s
        return oldest_s - _finished_s(pod) <= _STAGE_GAP_S

    return len(ended) - len(others) + sum(map(is_earlier_stage, others))


def _names_gpu(pod: Pod) -> bool:
    limits = (name for _, each in pod.containers() for name in each.resources.limits)
    return any(name.startswith(names.GPU_RESOURCE_PREFIXES) for name in limits)


def _created_s(pod: Pod) -> float:
    return epoch_s(pod.metadata.creation_timestamp) or 0


def _finished_s(pod: Pod) -> float:
    ends = (each.state.terminated for each in pod.status.container_statuses)
    return max([_created_s(pod), *(epoch_s(end.finished_at) or 0 for end in ends if end)])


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
