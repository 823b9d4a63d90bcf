"""Which group a pod belongs to, by gpuctl's label or by another scheduler's marker.

An owner never makes a group: JobSet and LeaderWorkerSet may create their followers only once the
leader has a node.
"""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Loose
from gpuctl.objects.pods import Pod
from gpuctl.text import quoted

MAX_MEMBERS = 4096
TRACE_COLUMN = "group"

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


# https://github.com/kubernetes-sigs/scheduler-plugins/blob/master/apis/scheduling/v1alpha1/types.go
# https://github.com/volcano-sh/apis/blob/master/pkg/apis/scheduling/v1beta1/labels.go
# https://github.com/kubernetes-sigs/kueue/blob/main/pkg/controller/jobs/pod/constants/constants.go
# https://github.com/kai-scheduler/KAI-Scheduler/blob/main/pkg/common/constants/constants.go
# https://github.com/koordinator-sh/koordinator/blob/main/apis/extension/coscheduling.go
MARKERS = {
    names.GROUP_LABEL: _Marker(),
    "scheduling.x-k8s.io/pod-group": _Marker(PLUGINS),
    "pod-group.scheduling.sigs.k8s.io": _Marker(PLUGINS),
    "pod-group.scheduling.sigs.k8s.io/name": _Marker(
        "", "pod-group.scheduling.sigs.k8s.io/min-available"
    ),
    "scheduling.k8s.io/group-name": _Marker(VOLCANO),
    "scheduling.volcano.sh/group-name": _Marker(VOLCANO),
    "kueue.x-k8s.io/pod-group-name": _Marker("", "kueue.x-k8s.io/pod-group-total-count"),
    "gang.scheduling.koordinator.sh/name": _Marker(
        "", "gang.scheduling.koordinator.sh/min-available"
    ),
    "pod-group-name": _Marker(KAI),
}
"""Labels or annotations whose value names a group. The first that a pod has counts."""
_TERMS = (names.GROUP_MIN, names.GROUP_WITHIN, names.GROUP_NEAR)
_KEYS = frozenset((*MARKERS, *_TERMS))
_LABEL_KEY = re.compile(r"([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?\w([-\w.]{0,61}\w)?", re.ASCII)


class Membership(Struct, frozen=True, cache_hash=True):
    """What one pod says of its group. What it leaves out, another member or a PodGroup may say."""

    name: str
    marker: str = names.GROUP_LABEL
    api_group: str = ""
    """Of the PodGroup that it refers to, if it does."""
    minimum: int | None = None
    within: str = ""
    near: str = ""

    @property
    def minimum_key(self) -> str:
        if self.marker == TRACE_COLUMN:
            return f"{TRACE_COLUMN}_min"
        return MARKERS.get(self.marker, _Marker()).minimum_key


class PodGroup(Struct, frozen=True):
    """Another scheduler's object, as far as gpuctl follows it."""

    minimum: int = 1
    within: str = ""
    problem: str = ""
    created: str | None = None


_shared = functools.lru_cache(maxsize=4096)(Membership)  # members share one


def may_be_member(pod: Pod) -> bool:
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    unmarked = _KEYS.isdisjoint(labels) and _KEYS.isdisjoint(annotations)
    return pod.spec.scheduling_group is not None or not unmarked


def read_membership(pod: Pod) -> Membership | None:
    """Raises `InputError` with the key, the value and the fix; the caller names the pod."""
    if not may_be_member(pod):
        return None
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    native = pod.spec.scheduling_group.pod_group_name if pod.spec.scheduling_group else ""
    marks = {**labels, **annotations}
    key = next((each for each in MARKERS if marks.get(each)), "")
    if not (key or native):
        if stray := next((each for each in _TERMS if each in marks), None):
            raise InputError(f"{stray} needs a group; add the label {names.GROUP_LABEL}: NAME")
        return None
    marker = MARKERS[key] if key else _Marker(NATIVE)
    stated = next((each for each in (names.GROUP_MIN, marker.minimum_key) if each in marks), None)
    return _shared(
        (labels.get(key) or annotations[key]) if key else native,
        key or "spec.schedulingGroup",
        marker.api_group,
        _minimum(stated, marks[stated]) if stated else None,
        _label_key(marks, names.GROUP_WITHIN),
        _label_key(marks, names.GROUP_NEAR),
    )


def read_pod_group(raw: Loose) -> PodGroup:
    """Any of the four kinds. One that cannot be meant has a `problem`."""
    spec = raw.spec
    gang = _mapping(_mapping(spec, "schedulingPolicy"), "gang")
    field, value = ("minCount", gang.get("minCount")) if gang else ("minMember", None)
    value = spec.get("minMember") if value is None else value
    topology = _mapping(spec, "schedulingConstraints").get("topology")
    first = topology[0] if isinstance(topology, list) and topology else None
    within = first.get("key") if isinstance(first, dict) else None
    try:
        minimum = _minimum(field, str(value)) if value not in (None, 0) else 1
    except InputError as error:
        return PodGroup(problem=str(error))
    within = within if isinstance(within, str) else ""
    return PodGroup(minimum, within, created=raw.metadata.creation_timestamp)


def marked_as(pod: Pod) -> str:
    """What gpuctl has noted of the pod's group, unless the note was copied from another pod."""
    word, _, uid = pod.metadata.annotations.get(names.GROUP_STATE, "").partition(":")
    return word if uid == pod.uid else ""


def _mapping(parent: Json, key: str) -> Json:
    return found if isinstance(found := parent.get(key), dict) else {}


def _minimum(key: str, written: str) -> int:
    text = written.strip()
    if not (text.isascii() and text.isdigit() and text.strip("0")):
        fix = 'write how many pods must start together, as a whole number such as "16"'
        raise InputError(f"{key} is {quoted(written)}; {fix}")
    if len(text) > 18 or int(text) > MAX_MEMBERS:
        raise InputError(
            f"{key} is {quoted(written)}, past the limit of {MAX_MEMBERS:,} pods; split the group"
        )
    return int(text)


def _label_key(marks: Mapping[str, str], key: str) -> str:
    written = marks.get(key)
    if written is not None and not _LABEL_KEY.fullmatch(written.strip()):
        fix = "write the key of one node label, such as topology.kubernetes.io/zone"
        raise InputError(f"{key} is {quoted(written)}; {fix}")
    return (written or "").strip()
