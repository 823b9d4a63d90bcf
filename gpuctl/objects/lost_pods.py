"""Pods that a kubelet has failed because another scheduler's pod got their room, and their copies.

Two schedulers can give away a node's last CPU in the same moment, and only the kubelet sees both:
https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/kubelet/lifecycle/predicate.go
"""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from gpuctl.objects import names
from gpuctl.objects.meta import Json, Object, typed
from gpuctl.objects.pods import Pod

_SCHEDULERS = (names.SCHEDULER, names.DIRECT_SCHEDULER, names.CLAIMS_SCHEDULER)
_NO_ROOM = (
    *("OutOfcpu", "OutOfmemory", "OutOfephemeral-storage", "OutOfhugepages-", "OutOfpods"),
    "NodePorts",
)
_KEY = "pod.json"


class Lost(NamedTuple):
    """One such pod."""

    namespace: str
    name: str
    uid: str

    @property
    def config_map(self) -> str:
        """The name under which its copy is stored, for as long as neither pod exists."""
        return f"lost-pod-{self.uid}"


class StoredCopy(Object):
    """That ConfigMap."""

    data: dict[str, str] = {}

    @property
    def pod(self) -> Json:
        return msgspec.json.decode(self.data[_KEY], type=Json)

    @property
    def lost(self) -> Lost:
        metadata = typed(self.pod, Object, self.metadata.name).metadata
        return Lost(metadata.namespace, metadata.name, self.metadata.labels[names.LOST_POD])


def config_map(lost: Lost, pod: Json) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": lost.config_map, "labels": {names.LOST_POD: lost.uid}},
        "immutable": True,
        "data": {_KEY: msgspec.json.encode(pod).decode()},
    }


def lost_its_room(pod: Pod) -> bool:
    """Whether gpuctl bound it, and it failed for lack of room before any of it had run."""
    return (
        pod.status.phase == "Failed"
        and pod.status.reason.startswith(_NO_ROOM)
        and pod.spec.scheduler_name in _SCHEDULERS
        and not (pod.started or pod.metadata.deletion_timestamp)
    )


def is_unattended(pod: Json) -> bool:
    """Whether nobody else will make it again.

    A workflow engine writes ``restartPolicy: Never`` so as to retry by itself, under a new name.
    A copy would then run the work twice. kubectl retries nothing.
    """
    metadata = pod["metadata"]
    if metadata.get("ownerReferences") or metadata.get("finalizers"):
        return False
    if pod["spec"].get("restartPolicy") != "Never":
        return True
    return names.RECREATED_FROM in metadata.get("annotations", {}) or any(
        each.startswith("kubectl") for each in _authors(pod, "restartPolicy")
    )


def chose_its_node(pod: Json) -> bool:
    """Whether its author wrote ``nodeName``, so that it lost no race. A Binding has no author."""
    return bool(_authors(pod, "nodeName"))


def _authors(pod: Json, field: str) -> list[str]:
    """The programs that have written this field of its spec."""
    return [
        each.get("manager", "")
        for each in pod["metadata"].get("managedFields", ())
        if f"f:{field}" in each.get("fieldsV1", {}).get("f:spec", {})
    ]


def copy_of(pod: Json) -> Json:
    """The same pod, to be created anew. The webhook renews what it wrote the first time."""
    old, spec = pod["metadata"], copy.deepcopy(pod["spec"])
    annotations = old.get("annotations", {}) | {names.RECREATED_FROM: old["uid"]}
    annotations.pop(names.ALLOCATION, None)
    for key in ("nodeName", "ephemeralContainers"):
        spec.pop(key, None)
    for term in _terms(spec):
        _unmerge_label_keys(term)
    metadata = {key: old[key] for key in ("name", "namespace", "labels") if key in old}
    metadata["annotations"] = annotations
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _terms(spec: Json) -> Iterator[Json]:
    yield from spec.get("topologySpreadConstraints", ())
    for kind in ("podAffinity", "podAntiAffinity"):
        for terms in spec.get("affinity", {}).get(kind, {}).values():
            yield from (each.get("podAffinityTerm", each) for each in terms)


def _unmerge_label_keys(term: Json) -> None:
    """The API server adds these keys to a new pod's selector, and refuses one that has them.

    https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/registry/core/pod/strategy.go
    """
    selector = term.get("labelSelector", {})
    for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
        for key in term.get(field, ()):
            expressions = selector.get("matchExpressions", [])
            merged = [e for e in expressions if (e["key"], e["operator"]) == (key, operator)]
            if merged:
                expressions.remove(merged[-1])
