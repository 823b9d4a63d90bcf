"""What a pod's or a node's own manifest says against disturbing it."""

import functools
from collections.abc import Mapping

from msgspec import Struct

from gpuctl.objects import names
from gpuctl.objects.groups import MARKERS
from gpuctl.objects.meta import Owner
from gpuctl.objects.pods import Pod
from gpuctl.objects.selectors import read_selector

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
_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/name"
_IN_GROUP = "it is a member of the group"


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
        return _tie("job", f"{_IN_GROUP} {native.pod_group_name}, which runs as one")
    for marks in (metadata.labels, metadata.annotations):
        if _LEADER_WORKER_SET in marks:
            name = marks[_LEADER_WORKER_SET]
            return _tie("job", f"it is a member of LeaderWorkerSet {name}, which runs as one")
    for marks in (metadata.labels, metadata.annotations):
        if keys := MARKERS.keys() & marks:
            return _tie("job", f"{_IN_GROUP} {marks[min(keys)]}, which runs as one")
    return None


def is_group_tie(tie: Tie | None) -> bool:
    """Whether only its group ties the pod, which the group's minimum may show to be no gang."""
    return tie is not None and tie.reason.startswith(_IN_GROUP)


def is_replicated(owner_kind: str) -> bool:
    """Whether such an owner's pods are equal parts of a service."""
    return owner_kind not in ("", "DaemonSet", "Node") and not owner_kind.endswith(_JOBS)


def workload_name(owner_name: str, labels: Mapping[str, str]) -> str:
    """The ReplicaSets of one Deployment are one workload, also during a rollout."""
    revision = labels.get("pod-template-hash") or labels.get("rollouts-pod-template-hash", "")
    return owner_name.removesuffix(f"-{revision}")


def replica_of(pod: Pod, owner: Owner | None) -> tuple[str, str] | None:
    """The namespace and name of the service that the pod is one of several equal parts of."""
    if owner is None or not is_replicated(owner.kind):
        return None
    return pod.namespace, workload_name(owner.name, pod.metadata.labels)


def asks_to_spread(pod: Pod) -> bool:
    """Whether it has a rule, hard or soft, that sends its replicas to different places."""
    if pod.spec.topology_spread_constraints:
        return True
    if pod.spec.affinity is None:
        return False
    apart = pod.spec.affinity.pod_anti_affinity
    terms = (*apart.required, *(each.pod_affinity_term for each in apart.preferred))
    selectors = (term.label_selector for term in terms if term and term.label_selector)
    return any(read_selector(each).matches(pod.metadata.labels) for each in selectors)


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
