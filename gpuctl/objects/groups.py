"""Which group a pod belongs to, by gpuctl's label or by another scheduler's marker.

An owner never makes a group: JobSet and LeaderWorkerSet may create their followers only once the
leader has a node.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.objects import foreign_roles, names
from gpuctl.objects.foreign_roles import YUNIKORN_ROLE, YUNIKORN_ROLES, Resources, Tree
from gpuctl.objects.meta import Json, Loose
from gpuctl.objects.pods import Pod
from gpuctl.objects.roles import MAX_MEMBERS as MAX_MEMBERS
from gpuctl.objects.roles import (
    Cut,
    Role,
    indivisible,
    read_label_key,
    read_minimum,
    read_role_minimums,
    read_segments,
)

TRACE_COLUMN = "group"
KUEUE_MARKER = "kueue.x-k8s.io/pod-group-name"

PLUGINS, VOLCANO, KAI, NATIVE = (
    "scheduling.x-k8s.io",
    "scheduling.volcano.sh",
    "scheduling.run.ai",
    "scheduling.k8s.io",
)
POD_GROUP_VERSIONS = {
    PLUGINS: ("v1alpha1",),
    VOLCANO: ("v1beta1",),
    KAI: ("v2alpha2",),
    NATIVE: ("v1beta1", "v1alpha2"),
}
"""The API groups that have a kind PodGroup, and their versions, newest first."""


class _Marker(NamedTuple):
    api_group: str = ""
    """Of the PodGroup that states the minimum, unless the pod does."""
    minimum_key: str = names.GROUP_MIN
    within_key: str = names.GROUP_WITHIN
    is_followed: bool = True
    """False if the terms are in an object that gpuctl does not read."""


# https://github.com/kubernetes-sigs/scheduler-plugins/blob/master/apis/scheduling/v1alpha1/types.go
# https://github.com/volcano-sh/apis/blob/master/pkg/apis/scheduling/v1beta1/labels.go
# https://github.com/kubernetes-sigs/kueue/blob/main/pkg/controller/jobs/pod/constants/constants.go
# https://github.com/kai-scheduler/KAI-Scheduler/blob/main/pkg/common/constants/constants.go
# https://github.com/koordinator-sh/koordinator/blob/main/apis/extension/coscheduling.go
# https://github.com/armadaproject/armada/blob/master/internal/common/constants/constants.go
MARKERS = {
    names.GROUP_LABEL: _Marker(),
    "scheduling.x-k8s.io/pod-group": _Marker(PLUGINS),
    "pod-group.scheduling.sigs.k8s.io": _Marker(PLUGINS),
    "pod-group.scheduling.sigs.k8s.io/name": _Marker(
        "", "pod-group.scheduling.sigs.k8s.io/min-available"
    ),
    "scheduling.k8s.io/group-name": _Marker(VOLCANO),
    "scheduling.volcano.sh/group-name": _Marker(VOLCANO),
    KUEUE_MARKER: _Marker("", "kueue.x-k8s.io/pod-group-total-count"),
    "gang.scheduling.koordinator.sh/name": _Marker(
        "", "gang.scheduling.koordinator.sh/min-available"
    ),
    "pod-group-name": _Marker(KAI),
    "armadaproject.io/gangId": _Marker(
        "", "armadaproject.io/gangCardinality", "armadaproject.io/gangNodeUniformityLabel"
    ),
    YUNIKORN_ROLE: _Marker("", YUNIKORN_ROLES),
    "godel.bytedance.com/pod-group-name": _Marker(is_followed=False),
    "grove.io/podgang": _Marker(is_followed=False),
}
"""Labels or annotations whose value names a group. The first that a pod has counts."""
_TERMS = (
    *(names.GROUP_MIN, names.GROUP_WITHIN, names.GROUP_NEAR),
    *(names.GROUP_ROLE, names.ROLE_MIN, names.ROLE_SEGMENTS),
)
_KEYS = frozenset((*MARKERS, *_TERMS))
_WORKLOAD_REF = "spec.workloadRef"
_ROLE_KEYS = (
    *(names.GROUP_ROLE, foreign_roles.KAI_SUBGROUP),
    *(foreign_roles.VOLCANO_TASK, YUNIKORN_ROLE),
)
_UNFOLLOWED_MARKS = (
    foreign_roles.VOLCANO_TOPOLOGY,
    "gang.scheduling.koordinator.sh/groups",
    "gang.scheduling.koordinator.sh/network-topology-spec",
    "yunikorn.apache.org/schedulingPolicyParameters",
)
_READ_FIELDS = frozenset(
    {"minMember", "minResources", "schedulingPolicy", "schedulingConstraints"}
    | {"minSubGroup", "subGroups", "topologyConstraint"}
    | {"minTaskMember", "subGroupPolicy", "networkTopology"}
)
_OTHER_FIELDS = frozenset(
    {"queue", "priority", "priorityClassName", "podGroupTemplateRef", "workloadRef"}
    | {"markUnschedulable", "schedulingBackoff", "scheduleTimeoutSeconds"}
    | {"parallelism", "completions", "backoffLimit"}
)
"""Those of a PodGroup that do not say which of its pods may start, or where."""


class Membership(Struct, frozen=True, cache_hash=True):
    """What one pod says of its group. What it leaves out, another member or a PodGroup may say."""

    name: str
    marker: str = names.GROUP_LABEL
    api_group: str = ""
    """Of the PodGroup that it refers to, if it does."""
    minimum: int | None = None
    within: str = ""
    near: str = ""
    role: str = ""
    roles: tuple[Role, ...] = ()
    """The minimums that it gives to its own role, or to several."""
    cut: Cut | None = None
    unfollowed: tuple[str, ...] = ()
    """Other systems' terms on the pod that gpuctl does not follow."""

    @property
    def minimum_key(self) -> str:
        if self.marker == TRACE_COLUMN:
            return f"{TRACE_COLUMN}_min"
        return MARKERS.get(self.marker, _Marker()).minimum_key


class PodGroup(Struct, frozen=True, cache_hash=True):
    """Another scheduler's object, as far as gpuctl follows it."""

    minimum: int = 1
    tree: Tree = Tree()
    resources: Resources = (0, 0, 0)
    """What its members must add up to, for it to start."""
    problem: str = ""
    created: str | None = None


_shared = functools.lru_cache(maxsize=4096)(Membership)  # members share one


def may_be_member(pod: Pod) -> bool:
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    unmarked = _KEYS.isdisjoint(labels) and _KEYS.isdisjoint(annotations)
    return not (unmarked and pod.spec.scheduling_group is None and pod.spec.workload_ref is None)


def read_membership(pod: Pod) -> Membership | None:
    """Raises `InputError` with the key, the value and the fix; the caller names the pod."""
    if not may_be_member(pod):
        return None
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    native = pod.spec.scheduling_group.pod_group_name if pod.spec.scheduling_group else ""
    marks = {**labels, **annotations}
    key = next((each for each in MARKERS if marks.get(each)), "")
    name = (labels.get(key) or annotations[key]) if key else native
    if key == YUNIKORN_ROLE:
        name = foreign_roles.yunikorn_application(labels, annotations)
    if not name:
        if stray := next((each for each in _TERMS if each in marks), None):
            raise InputError(f"{stray} needs a group; add the label {names.GROUP_LABEL}: NAME")
        if (reference := pod.spec.workload_ref) and reference.name:
            return _shared(reference.name, _WORKLOAD_REF, minimum=1, unfollowed=(_WORKLOAD_REF,))
        return None
    marker = MARKERS[key] if key else _Marker(NATIVE)
    stated = _first(marks, names.GROUP_MIN, marker.minimum_key)
    minimum = read_minimum(stated, marks[stated]) if stated not in ("", YUNIKORN_ROLES) else None
    within = _first(marks, names.GROUP_WITHIN, marker.within_key)
    role = marks.get(_first(marks, *_ROLE_KEYS)) or foreign_roles.kueue_role(marks)
    roles = read_role_minimums(marks, role)
    if stated == YUNIKORN_ROLES and not roles:
        role = marks[YUNIKORN_ROLE]
        roles = foreign_roles.yunikorn_roles(marks[stated], role)
    cut, unfollowed = _read_cut(marks, labels)
    unfollowed += tuple(each for each in _UNFOLLOWED_MARKS if each in marks)
    if not (marker.is_followed or minimum or roles):
        minimum, unfollowed = 1, (key, *unfollowed)
    found = _shared(
        name,
        key or "spec.schedulingGroup",
        marker.api_group,
        minimum,
        read_label_key(within, marks.get(within)),
        read_label_key(names.GROUP_NEAR, marks.get(names.GROUP_NEAR)),
        role,
        roles,
        cut,
        unfollowed,
    )
    _check_divisible(found)
    return found


def _first(marks: Mapping[str, str], *keys: str) -> str:
    return next((each for each in keys if each in marks), "")


def _read_cut(
    marks: Mapping[str, str], labels: Mapping[str, str]
) -> tuple[Cut | None, tuple[str, ...]]:
    if cut := read_segments(marks, labels):
        return cut, ()
    if _first(marks, *foreign_roles.KUEUE_TOPOLOGY):
        return foreign_roles.kueue_cut(marks, labels)
    return foreign_roles.kai_cut(marks, labels)


def _check_divisible(said: Membership) -> None:
    """A minimum is a whole number of the largest segments."""
    if said.cut is None or not (outer := said.cut.levels[0]).is_whole:
        return
    for role in said.roles:
        if role.name == said.role and (
            why := indivisible(names.ROLE_MIN, role.minimum, outer.size)
        ):
            raise InputError(why)
    if not said.role and (why := indivisible(said.minimum_key, said.minimum or 0, outer.size)):
        raise InputError(f"{why}, or give these pods a {names.GROUP_ROLE} if the group has others")


def read_pod_group(raw: Loose) -> PodGroup:
    """Any of the four kinds. One that cannot be meant has a `problem`."""
    spec = raw.spec
    gang = _mapping(_mapping(spec, "schedulingPolicy"), "gang")
    field, value = ("minCount", gang.get("minCount")) if gang else ("minMember", None)
    value = spec.get("minMember") if value is None else value
    try:
        minimum = read_minimum(field, str(value)) if value not in (None, 0) else 1
        tree, resources = _read_tree(spec, minimum), foreign_roles.least_resources(spec)
    except InputError as error:
        return PodGroup(problem=str(error))
    if spec.get("subGroups"):  # KAI then goes by these alone
        minimum = 1
    return PodGroup(minimum, tree, resources, created=raw.metadata.creation_timestamp)


def _read_tree(spec: Json, minimum: int) -> Tree:
    kai, volcano = foreign_roles.kai_tree(spec), foreign_roles.volcano_tree(spec, minimum)
    topology = _mapping(spec, "schedulingConstraints").get("topology")
    first, *more = topology if isinstance(topology, list) and topology else [None]
    within = first.get("key") if isinstance(first, dict) else None
    known = _READ_FIELDS | _OTHER_FIELDS
    others = [k for k, v in spec.items() if k not in known and v and v != "preemptible"]
    if more:
        others.append("schedulingConstraints.topology beyond the first")
    if spec.get("minResources") and not any(foreign_roles.least_resources(spec)):
        others.append("minResources")
    return Tree(
        kai.roles or volcano.roles,
        kai.least_parts,
        within if isinstance(within, str) else kai.within,
        kai.near,
        (*volcano.unfollowed, *others[:8]),
    )


def marked_as(pod: Pod) -> str:
    """What gpuctl has noted of the pod's group, unless the note was copied from another pod."""
    word, _, uid = pod.metadata.annotations.get(names.GROUP_STATE, "").partition(":")
    return word if uid == pod.uid else ""


def _mapping(parent: Json, key: str) -> Json:
    return found if isinstance(found := parent.get(key), dict) else {}
