"""The roles of a group and their segments, and gpuctl's own annotations for them."""

import re
from collections.abc import Mapping
from itertools import pairwise

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.selectors import Selector
from gpuctl.text import quoted

MAX_MEMBERS = 4096
MAX_LEVELS = 3
ANY_NODES = "*"
"""In place of a label: the segment starts and goes whole, wherever its pods are."""

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
POD_INDEX = "apps.kubernetes.io/pod-index"
WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
INDEXES = (
    WORKER_INDEX,  # first, since a leader's pod index numbers its group
    COMPLETION_INDEX,
    POD_INDEX,
    "training.kubeflow.org/replica-index",
    "volcano.sh/task-index",
)
"""The labels that number a role's pods. The first that a pod has counts."""

_LABEL_KEY = re.compile(r"([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?\w([-\w.]{0,61}\w)?", re.ASCII)


class Level(Struct, frozen=True):
    """One way to cut a role into segments."""

    size: int
    """How many pods each has. 0 leaves the role in one piece."""
    within: str = ""
    near: str = ""
    is_whole: bool = True
    """Whether a segment is of use only with all of its pods."""

    def __str__(self) -> str:
        return f"{self.within or self.near or ANY_NODES}={self.size or 'all'}"


class Cut(Struct, frozen=True):
    """How a pod's role is cut by index, from the largest segments to the smallest."""

    levels: tuple[Level, ...]
    index_label: str = ""
    first_index: int = 0

    def __str__(self) -> str:
        return ",".join(map(str, self.levels))


class Role(Struct, frozen=True, cache_hash=True):
    """Some of a group's members, with terms of their own. Roles may form a tree."""

    name: str
    minimum: int = 0
    within: str = ""
    near: str = ""
    parent: str = ""
    least_parts: int | None = None
    """How many of the roles or subgroups in it must have their minimum. None means all roles."""
    selector: Selector | None = None
    """Its pods, if they do not name it."""
    subgroup_size: int = 0
    subgroup_labels: tuple[str, ...] = ()
    """With a size, its pods that agree in these labels form a subgroup, which needs so many."""


def read_role_minimums(marks: Mapping[str, str], role: str) -> tuple[Role, ...]:
    """`gpuctl.io/role-min`: a number for the pod's own role, or ``NAME=N`` for each of several."""
    written = marks.get(names.ROLE_MIN)
    if written is None:
        return ()
    if "=" in written:
        pairs = _pairs(names.ROLE_MIN, written, "prefill=2,decode=4")
        return tuple(Role(name, _role_minimum(number)) for name, number in pairs)
    if not role:
        raise InputError(f"{names.ROLE_MIN} needs a role; add the label {names.GROUP_ROLE}: NAME")
    return (Role(role, _role_minimum(written)),)


def read_segments(marks: Mapping[str, str], labels: Mapping[str, str]) -> Cut | None:
    """`gpuctl.io/role-segments`."""
    key, written = names.ROLE_SEGMENTS, marks.get(names.ROLE_SEGMENTS)
    if written is None:
        return None
    levels = tuple(
        Level(read_size(key, size), "" if label == ANY_NODES else read_label_key(key, label))
        for label, size in _pairs(key, written, "rack=16,host=2")
    )
    check_levels(key, written, levels)
    if not (label := index_label(labels)):
        raise InputError(
            f"{key} cuts a role by index, and this pod has none; use a Job with completionMode: "
            f"Indexed, a StatefulSet or a LeaderWorkerSet, or add the label {POD_INDEX}"
        )
    return Cut(levels, label)


def check_levels(key: str, written: str, levels: tuple[Level, ...]) -> None:
    if len(levels) > MAX_LEVELS:
        raise InputError(f"{key} is {quoted(written)}; give at most {MAX_LEVELS} levels")
    for outer, inner in pairwise(levels):
        if outer.size % inner.size:
            raise InputError(
                f"{key} is {quoted(written)}, and {inner.size:,} does not divide {outer.size:,}; "
                "begin with the largest size, and let each divide the one before it"
            )


def indivisible(key: str, minimum: int, size: int) -> str:
    """Why a minimum does not go with segments of this size; blank if it does."""
    if not minimum % size:
        return ""
    lower = minimum - minimum % size
    choices = " or ".join(f'"{each}"' for each in (lower, lower + size) if each)
    return (
        f"{key} is {minimum:,}, which is no whole number of segments of {size:,}; write {choices}"
    )


def index_label(labels: Mapping[str, str], *preferred: str) -> str:
    """The label that holds the pod's index; blank if none does."""
    key = next((each for each in (*preferred, *INDEXES) if each in labels), "")
    if key and not (labels[key].isascii() and labels[key].isdigit() and len(labels[key]) < 19):
        raise InputError(f'{key} is {quoted(labels[key])}; write a whole number such as "0"')
    return key


def read_minimum(key: str, written: str) -> int:
    return _count(key, written, "how many pods must start together")


def read_size(key: str, written: str) -> int:
    return _count(f"a size in {key}", written, "how many pods a segment has")


def read_label_key(key: str, written: str | None) -> str:
    if written is not None and not _LABEL_KEY.fullmatch(written.strip()):
        fix = "write the key of one node label, such as topology.kubernetes.io/zone"
        raise InputError(f"{key} is {quoted(written)}; {fix}")
    return (written or "").strip()


def _role_minimum(written: str) -> int:
    return 0 if written.strip() == "0" else read_minimum(names.ROLE_MIN, written)


def _count(key: str, written: str, meaning: str) -> int:
    text = written.strip()
    if not (text.isascii() and text.isdigit() and text.strip("0")):
        fix = f'write {meaning}, as a whole number such as "16"'
        raise InputError(f"{key} is {quoted(written)}; {fix}")
    if len(text) > 18 or int(text) > MAX_MEMBERS:
        raise InputError(
            f"{key} is {quoted(written)}, past the limit of {MAX_MEMBERS:,} pods; split the group"
        )
    return int(text)


def _pairs(key: str, written: str, example: str) -> list[tuple[str, str]]:
    parts = [each.partition("=") for each in written.split(",") if each.strip()]
    pairs = {name.strip(): value for name, equals, value in parts if name.strip() and equals}
    if not parts or len(pairs) < len(parts):
        raise InputError(f'{key} is {quoted(written)}; name each once, as in "{example}"')
    return list(pairs.items())
