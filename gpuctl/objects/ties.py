"""What a pod's or a node's own manifest says against disturbing it."""

import functools
from collections.abc import Mapping

from msgspec import Struct

from gpuctl.objects import names
from gpuctl.objects.groups import MARKERS
from gpuctl.objects.meta import Owner
from gpuctl.objects.pods import Pod

PER_NODE, NO_OWNER = "per-node", "no-owner"

# Each mark, and the value that forbids. None: any but "false", as Karpenter also takes a duration.
# https://karpenter.sh/docs/concepts/disruption/#controls
# https://github.com/kubernetes/autoscaler/blob/master/cluster-autoscaler/FAQ.md
_POD_MARKS = {
    "karpenter.sh/do-not-disrupt": None,
    "karpenter.sh/do-not-evict": None,
    "descheduler.alpha.kubernetes.io/prefer-no-eviction": None,
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
_NODE_MARKS = {
    "karpenter.sh/do-not-disrupt": None,
    "karpenter.sh/do-not-consolidate": None,
    "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
}
_REPLACES_ONE = frozenset(
    {"ReplicaSet", "Deployment", "StatefulSet", "ReplicationController", "Rollout", "CloneSet"}
    | {"InferenceService", "LLMInferenceService"}
)
"""Controllers that make an evicted pod again, at no cost to the others."""
_JOBS = ("Job", "JobSet", "LeaderWorkerSet", "RayCluster", "RayService", "Workflow", "TaskRun")
"""Endings of the kinds whose pods lose work, or restart together, when one is evicted."""
_GROUP_MARKS = frozenset({*MARKERS, "leaderworkerset.sigs.k8s.io/name"})


class Tie(Struct, frozen=True):
    """Why a pod must stay where it is: a stable code, and the reason in prose."""

    code: str
    reason: str


_tie = functools.lru_cache(maxsize=4096)(Tie)  # replicas share one


def read_tie(pod: Pod, owner: Owner | None) -> Tie | None:
    """A hand-written pod, which has no UID, stands for a replica and so counts as owned."""
    metadata, kind = pod.metadata, owner.kind if owner else ""
    if kind in ("DaemonSet", "Node"):
        return _tie(PER_NODE, "it belongs to its node")
    if mark := _mark(metadata.annotations, _POD_MARKS):
        return _tie("do-not-disrupt", f"it is marked {mark}")
    if owner is None and metadata.uid:
        return _tie(NO_OWNER, "it has no owner, so nothing would make it again")
    if owner is not None and kind not in _REPLACES_ONE:
        if kind.endswith(_JOBS):
            return _tie("job", f"it is a member of {kind} {owner.name}, which would lose work")
        return _tie("unknown-owner", f"gpuctl does not know whether a {kind} would make it again")
    if native := pod.spec.scheduling_group:
        return _tie(
            "job", f"it is a member of the group {native.pod_group_name}, which runs as one"
        )
    for marks in (metadata.labels, metadata.annotations):
        if not _GROUP_MARKS.isdisjoint(marks):
            group = marks[min(_GROUP_MARKS.intersection(marks))]
            return _tie("job", f"it is a member of the group {group}, which runs as one")
    return None


def replica_of(pod: Pod, owner: Owner | None) -> tuple[str, str] | None:
    """The namespace and name of the service that the pod is one of several equal parts of."""
    if owner is None or owner.kind in ("DaemonSet", "Node") or owner.kind.endswith(_JOBS):
        return None
    # The ReplicaSets of one Deployment are one service, also during a rollout.
    suffix = "-" + pod.metadata.labels.get("pod-template-hash", "")
    return pod.namespace, owner.name.removesuffix(suffix)


def node_mark(annotations: Mapping[str, str]) -> str | None:
    """The annotation by which somebody other than gpuctl tells an autoscaler to keep a node."""
    own = own_marks(annotations)
    return _mark({k: v for k, v in annotations.items() if k not in own}, _NODE_MARKS)


def own_marks(annotations: Mapping[str, str]) -> set[str]:
    return set(annotations.get(names.MARKS, "").split(",")) - {""}


def _mark(annotations: Mapping[str, str], marks: Mapping[str, str | None]) -> str | None:
    for key, forbids in marks.items() if annotations else ():
        value = annotations.get(key)
        if value is not None and (value == forbids if forbids else value != "false"):
            return f"{key}={value}"
    return None
