"""Other schedulers' terms for roles and topology, as gpuctl's roles and segments.

What cannot be said that way is returned by name, so that the pod's answer can tell of it.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Wire, typed
from gpuctl.objects.quantity import Quantity, rounded_up
from gpuctl.objects.roles import (
    MAX_MEMBERS,
    WORKER_INDEX,
    Cut,
    Level,
    Role,
    check_levels,
    index_label,
    read_label_key,
    read_size,
)
from gpuctl.objects.selectors import LabelSelector, read_selector
from gpuctl.text import quoted

T = TypeVar("T")
Marks = Mapping[str, str]
Resources = tuple[int, int, int]
"""Cards, millicores and bytes of memory."""

VOLCANO_TASK, VOLCANO_TOPOLOGY = "volcano.sh/task-spec", "volcano.sh/network-topology-mode"
KAI_SUBGROUP = "kai.scheduler/subgroup-name"
YUNIKORN_ROLE = "yunikorn.apache.org/task-group-name"
YUNIKORN_ROLES = "yunikorn.apache.org/task-groups"
_KUEUE = "kueue.x-k8s.io/"
KUEUE_INDEX, KUEUE_SET = f"{_KUEUE}pod-group-pod-index", f"{_KUEUE}podset-group-name"
_REQUIRED, _PREFERRED = f"{_KUEUE}podset-required-topology", f"{_KUEUE}podset-preferred-topology"
_SLICE, _SLICES = (f"{_KUEUE}podset-slice-required-topology{s}" for s in ("", "-constraints"))
KUEUE_TOPOLOGY = (_REQUIRED, _PREFERRED, _SLICE, _SLICES)
KUEUE_SLICES, KUEUE_OFFSET = {_SLICE, _SLICES}, f"{_KUEUE}pod-index-offset"
_KAI_SEGMENT = "kai.scheduler/segment-"
_MAX_DEPTH = 8

_Count = Annotated[int, Meta(ge=0, le=MAX_MEMBERS)]


class Tree(Struct, frozen=True):
    """What a PodGroup says beyond its minimum."""

    roles: tuple[Role, ...] = ()
    least_parts: int | None = None
    within: str = ""
    near: str = ""
    unfollowed: tuple[str, ...] = ()


class _Topology(Wire):
    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _SubGroup(Wire):
    name: str
    min_member: _Count = 0
    min_sub_group: _Count | None = None
    parent: str = ""
    topology_constraint: _Topology = msgspec.field(default_factory=_Topology)


class _Kai(Wire):
    min_sub_group: _Count | None = None
    topology_constraint: _Topology = msgspec.field(default_factory=_Topology)
    sub_groups: tuple[_SubGroup, ...] = ()


def kai_tree(spec: Json) -> Tree:
    """A leaf has a `minMember`, and a parent needs `minSubGroup` of its children, or all.

    https://github.com/kai-scheduler/KAI-Scheduler/blob/main/pkg/scheduler/api/podgroup_info/subgroup_info/factory.go
    """
    kai = typed(spec, _Kai, "spec")
    parents = {each.name.lower(): each.parent.lower() for each in kai.sub_groups}
    if len(parents) < len(kai.sub_groups) or "" in parents:
        raise InputError("two subGroups have one name, or one has none; give each its own")
    for name in parents:
        _check_ancestors(name, parents)
    inner = set(parents.values())
    roles = tuple(
        Role(
            each.name.lower(),
            0 if each.name.lower() in inner else each.min_member,
            *_levels_of(each.topology_constraint),
            each.parent.lower(),
            each.min_sub_group if each.name.lower() in inner else None,
        )
        for each in kai.sub_groups
    )
    return Tree(roles, kai.min_sub_group if roles else None, *_levels_of(kai.topology_constraint))


def _levels_of(constraint: _Topology) -> tuple[str, str]:
    return (
        read_label_key("requiredTopologyLevel", constraint.required_topology_level or None),
        read_label_key("preferredTopologyLevel", constraint.preferred_topology_level or None),
    )


def _check_ancestors(name: str, parents: Mapping[str, str]) -> None:
    ancestor = name
    for _ in range(_MAX_DEPTH):
        if not (ancestor := parents[ancestor]):
            return
        if ancestor not in parents:
            raise InputError(f"the parent {quoted(ancestor)} is not among its subGroups; add it")
    raise InputError(
        f"the parents of the subgroup {quoted(name)} form a cycle, or more than {_MAX_DEPTH} "
        "levels; make them a shallow tree"
    )


class _Policy(Wire):
    name: str = ""
    sub_group_size: _Count = 1
    min_sub_groups: _Count = 0
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    network_topology: Json | None = None


class _Volcano(Wire):
    min_task_member: dict[str, _Count] = {}
    sub_group_policy: tuple[_Policy, ...] = ()
    network_topology: Json | None = None


def volcano_tree(spec: Json, min_member: int) -> Tree:
    """As in Volcano, the tasks' minimums hold only if `minMember` is at least their sum.

    https://github.com/volcano-sh/volcano/blob/master/pkg/scheduler/api/job_info.go
    """
    volcano, unfollowed = typed(spec, _Volcano, "spec"), []
    tasks = volcano.min_task_member
    tasks = tasks if sum(tasks.values()) <= min_member else {}
    roles = {name: Role(name, minimum) for name, minimum in tasks.items()}
    for number, policy in enumerate(volcano.sub_group_policy):
        written = policy.label_selector or LabelSelector()
        task = written.match_labels.get(VOLCANO_TASK, "")
        if task and len(written.match_labels) == 1 and not written.match_expressions:
            role = roles.get(task) or Role(task)
        elif any(tasks.values()):  # a pod would have two roles
            unfollowed.append("subGroupPolicy beside minTaskMember")
            continue
        else:
            role = Role(policy.name or f"policy {number}", selector=read_selector(written))
        roles[role.name] = replace(
            role,
            least_parts=policy.min_sub_groups,
            subgroup_size=max(policy.sub_group_size, 1),
            subgroup_labels=policy.match_label_keys,
        )
    if volcano.network_topology or any(p.network_topology for p in volcano.sub_group_policy):
        unfollowed.append("networkTopology")
    return Tree(tuple(roles.values()), unfollowed=tuple(unfollowed))


def least_resources(spec: Json) -> Resources:
    """The `minResources` of Volcano and scheduler-plugins."""
    written = typed(spec.get("minResources") or {}, dict[str, Quantity], "minResources")
    amounts = {key.removeprefix("requests."): value for key, value in written.items()}
    try:
        return (
            max(rounded_up(amounts.get(key, 0)) for key in ("nvidia.com/gpu", names.GPU)),
            rounded_up(amounts.get("cpu", 0), 1000),
            rounded_up(amounts.get("memory", 0)),
        )
    except InputError as error:
        raise InputError(f"minResources: {error}") from None


class _Slice(Wire):
    topology: str
    size: int


def kueue_role(marks: Marks) -> str:
    """A pod set, or the pod sets that share a domain. Until Kueue has named it, its topology."""
    if not (topology := [marks[key] for key in (_REQUIRED, _PREFERRED, _SLICE) if key in marks]):
        return marks.get(f"{_KUEUE}role-hash", "") if _SLICES in marks else ""
    return marks.get(KUEUE_SET) or marks.get(f"{_KUEUE}role-hash") or "+".join(topology)


def kueue_cut(marks: Marks, labels: Marks) -> tuple[Cut | None, tuple[str, ...]]:
    """A pod set's topology and its slices, of which the last may be short.

    https://github.com/kubernetes-sigs/kueue/blob/main/apis/kueue/v1beta2/topology_types.go
    """
    within, near = (read_label_key(key, marks.get(key)) for key in (_REQUIRED, _PREFERRED))
    levels = (Level(0, within, near, is_whole=False),) if within or near else ()
    key = _SLICES if _SLICES in marks else _SLICE
    if key not in marks:
        return (Cut(levels) if levels else None), ()
    if key == _SLICE:
        written = [(marks[key], marks.get(f"{_KUEUE}podset-slice-size", ""))]
    else:
        written = [(s.topology, str(s.size)) for s in _json(key, marks[key], tuple[_Slice, ...])]
    slices = tuple(
        Level(read_size(key, size), read_label_key(key, label), is_whole=False)
        for label, size in written
    )
    check_levels(key, marks[key], slices)
    label = index_label(labels, marks.get(f"{KUEUE_INDEX}-label", ""), KUEUE_INDEX)
    if not label:
        return (Cut(levels) if levels else None), (f"{key} on pods with no index",)
    offset = marks.get(KUEUE_OFFSET, "0")
    first = 0 if offset == "0" else read_size(KUEUE_OFFSET, offset)
    return Cut(levels + slices, label, first), ()


def kai_cut(marks: Marks, labels: Marks) -> tuple[Cut | None, tuple[str, ...]]:
    """The segments of a pod template, before KAI has made subgroups of them.

    https://github.com/kai-scheduler/KAI-Scheduler/blob/main/docs/topology/segments.md
    """
    key = f"{_KAI_SEGMENT}size"
    if key not in marks or KAI_SUBGROUP in marks:
        return None, ()
    label = index_label(labels)
    if label in ("", WORKER_INDEX):  # where a leader belongs depends on its LeaderWorkerSet
        return None, (key,)
    keys = (f"{_KAI_SEGMENT}topology-{each}-placement" for each in ("required", "preferred"))
    within, near = (read_label_key(each, marks.get(each)) for each in keys)
    return Cut((Level(read_size(key, marks[key]), within, near, is_whole=False),), label), ()


class _TaskGroup(Wire):
    name: str
    min_member: _Count
    min_resource: dict[str, Quantity] = {}


def yunikorn_application(labels: Marks, annotations: Marks) -> str:
    """The name of a pod's gang. A placeholder is no member.

    https://github.com/apache/yunikorn-k8shim/blob/master/pkg/common/utils/utils.go
    """
    if any(key.endswith("/placeholder") and "yunikorn" in key for key in (*labels, *annotations)):
        return ""
    key = "yunikorn.apache.org/app-id"
    others = labels.get("spark-app-selector") or labels.get("applicationId", "")
    return labels.get(key) or annotations.get(key) or others


@functools.lru_cache(maxsize=256)
def yunikorn_roles(written: str, own: str) -> tuple[Role, ...]:
    """Its task groups. One with no GPU, such as a submitter's, may come only once the rest run."""
    return tuple(
        Role(each.name, each.min_member)
        for each in _json(YUNIKORN_ROLES, written, tuple[_TaskGroup, ...])
        if each.name == own
        or any(name.startswith(names.GPU_RESOURCE_PREFIXES) for name in each.min_resource)
    )


def _json(key: str, written: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(written, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{key} is {quoted(written)} ({error}); correct this JSON") from None
