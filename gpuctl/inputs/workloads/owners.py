"""Which workload a pod or a child object belongs to, also where the links between are missing."""

import re
from collections.abc import Mapping

from gpuctl.inputs.kinds import KINDS, find_kind
from gpuctl.objects.meta import Loose, Object, Owner

Key = tuple[str, str, str]
"""Namespace, kind and name."""

_LABELLED = [(each, re.compile(f"(.+?){each.suffix}")) for each in KINDS if each.label]
_LABELS = frozenset(kind.label for kind, _ in _LABELLED)
_HASHES = {"Deployment": "pod-template-hash", "Rollout": "rollouts-pod-template-hash"}
_MOST_LEVELS = 8  # owner references can form a ring


def controller_of(item: Object) -> Owner | None:
    """The owner that manages the object, or else its first."""
    owners = item.metadata.owner_references
    return next((each for each in owners if each.controller), owners[0] if owners else None)


def owner_key(item: Object) -> Key | None:
    """The object's direct owner, whether or not the input has it."""
    if (owner := controller_of(item)) is None:
        return None
    row = find_kind(owner.api_version.rpartition("/")[0], owner.kind)
    return item.metadata.namespace or "default", row.name if row else owner.kind, owner.name


def workload_of(item: Object, workloads: Mapping[Key, Loose]) -> Key | None:
    """The topmost owner that can be told. Only a direct owner or a Deployment may be absent."""
    key = _parent(item, workloads)
    for _ in range(_MOST_LEVELS):
        above = _parent(workloads[key], workloads) if key and key in workloads else None
        if above is None or (above not in workloads and above[1] not in _HASHES):
            break
        key = above
    return key


def _parent(item: Object, workloads: Mapping[Key, Loose]) -> Key | None:
    key, labels = owner_key(item), item.metadata.labels
    if key not in workloads and workloads and (named := _by_label(item, workloads)):
        return named
    if key is None or key in workloads:
        return key
    namespace, kind, name = key
    stem, _, suffix = name.rpartition("-")
    if kind == "ReplicaSet":
        for above, label in _HASHES.items():
            if suffix == labels.get(label) or (namespace, above, stem) in workloads:
                return namespace, above, stem
    elif kind == "Job" and suffix.isdecimal() and (namespace, "CronJob", stem) in workloads:
        return namespace, "CronJob", stem
    return key


def _by_label(item: Object, workloads: Mapping[Key, Loose]) -> Key | None:
    labels = item.metadata.labels
    if _LABELS.isdisjoint(labels):
        return None
    for kind, pattern in _LABELLED:
        if kind.beside and kind.beside not in labels.items():
            continue
        if found := pattern.fullmatch(labels.get(kind.label, "")):
            key = (item.metadata.namespace or "default", kind.name, found[1])
            if key in workloads and workloads[key] is not item:
                return key
    return None
