"""What the function of a workload kind is given, and what it answers."""

import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgspec

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.gpu_mentions import gpu_request_in
from gpuctl.objects import names
from gpuctl.objects.foreign_roles import VOLCANO_TOPOLOGY
from gpuctl.objects.meta import Json, Metadata
from gpuctl.objects.roles import ANY_NODES
from gpuctl.text import quoted

T = TypeVar("T")
Labels = Mapping[str, str]

_FINAL = ("Complete", "Completed", "Succeeded", "Failed")


@dataclass(frozen=True, slots=True)
class Field:
    """A place in an object. What is absent reads as empty; a wrong type names its path."""

    value: Any
    path: str

    def __getitem__(self, key: str) -> "Field":
        return Field(self.mapping().get(key), f"{self.path}.{key}")

    def __bool__(self) -> bool:
        return bool(self.value)

    def mapping(self) -> Json:
        return self._as(dict, "a mapping", {})

    def elements(self) -> list["Field"]:
        values: list[Any] = self._as(list, "a list", [])
        return [Field(each, f"{self.path}[{index}]") for index, each in enumerate(values)]

    def text(self, default: str = "") -> str:
        return self._as(str, "a string", default) or default

    def number(self, default: int) -> int:
        if (number := self._as(int, "a whole number", default)) < 0:
            raise InputError(f"{self.path} is {number}; write a number from 0")
        return number

    def labels(self) -> dict[str, str]:
        return {key: self[key].text() for key in self.mapping()}

    def _as(self, kind: type[T], words: str, default: T) -> T:
        if self.value is None:
            return default
        if type(self.value) is not kind:
            raise InputError(f"{self.path} is {quoted(self.value)}; write {words}")
        return self.value


class Gang(NamedTuple):
    """Pods that start together or not at all, by the word of their controller."""

    name: str
    minimum: int
    size: int | None = None
    """If given, each so many pods of a part join a gang of their own, numbered from 0."""
    role: str = ""
    minimums: Mapping[str, int] = {}
    """Of all of its roles."""
    within: str = ""
    near: str = ""
    segment: int = 0
    """If given, each so many of the role's pods start whole."""
    has_network_topology: bool = False
    """Volcano's, which gpuctl does not follow."""

    @property
    def binds(self) -> bool:
        """Whether its pods are placed otherwise than single ones."""
        return self.minimum > 1 or bool(self.within or self.near or self.has_network_topology)

    @property
    def annotations(self) -> dict[str, str]:
        """Its terms, as its pods would state them."""
        written = {
            names.GROUP_MIN: str(max(self.minimum, 1)),
            names.GROUP_WITHIN: self.within,
            names.GROUP_NEAR: self.near,
            names.ROLE_MIN: ",".join(f"{role}={least}" for role, least in self.minimums.items()),
            names.ROLE_SEGMENTS: f"{ANY_NODES}={self.segment}" if self.segment > 1 else "",
            VOLCANO_TOPOLOGY: "hard" if self.has_network_topology else "",
        }
        return {key: value for key, value in written.items() if value}


@dataclass
class Replicas:
    """Pods that a controller makes from one template. They are named ``STEM-ORDINAL``."""

    stem: str
    count: int
    template: Json
    labels: Labels = field(default_factory=dict)
    """What the controller adds to the template's."""
    role: Labels = field(default_factory=dict)
    """More labels, which tell these pods from the workload's others."""
    ordinal_labels: Callable[[int], Labels] | None = None
    first_ordinal: int = 0
    claim_templates: Sequence[Field] = ()
    node: str = ""
    """For a DaemonSet, the node that the pod is for."""
    gang: Gang | None = None
    pod_set: str = ""
    """Its name among the workload's templates, if there are several."""
    surge: "Surge | None" = None
    """Set if an update must start new pods before it may stop any old one."""
    settings: Any = None
    """What else the controller puts into these pods, so that a change to it replaces them."""


@dataclass(eq=False)
class Surge:
    """What an update starts first. The parts that are updated together share one."""

    spare: Callable[[], Iterable[Replicas]] | None
    """Makes the pods that it runs beyond the workload's size. None stands for all of them again."""


@dataclass
class Workload:
    """One object, with what its kind's function may need from the rest of the input."""

    kind: str
    metadata: Metadata
    spec: Field
    status: Field
    scale: int | None
    """The size that ``--scale`` gives it."""
    look_up: Callable[[str, str], Field]
    """The object of a kind and name, in its namespace or in none; empty if the input lacks it."""
    nodes: Callable[[], Sequence[Node]]
    pod_labels: Container[str] = ()
    """The keys of its running pods' labels, which tell how the cluster runs it."""
    claim_templates: dict[str, Json] = field(default_factory=dict)
    """Set by the function: the spec of each DRA claim that its controller has a template of."""
    gang: Gang | None = None
    """Set by the function: the one gang that all of its pods are to form."""
    idle: str = ""
    """Set by the function: why it has no pods now although it will want them."""
    notes: list[str] = field(default_factory=list)
    """Set by the function: what is uncertain, in words that follow the workload's name."""

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace or "default"

    @property
    def finished(self) -> bool:
        """Whether its status says so, in any of the ways that the job controllers have."""
        states = [self.status["phase"].value, self.status["jobDeploymentStatus"].value]
        if isinstance(state := self.status["state"].value, dict):
            states.append(state.get("phase"))
        conditions = self.status["conditions"].elements()
        states += [each["type"].value for each in conditions if each["status"].value == "True"]
        return any(state in (*_FINAL, "Terminated", "Aborted") for state in states)

    def suspend_if(self, flag: object) -> None:
        if flag:
            self.idle = "is suspended"

    def lacks(self, kind: str, name: str, *others: str) -> None:
        """Note an object that it refers to and the input lacks. It may be of the other kinds."""
        plurals = ",".join(f"{each.lower()}s" for each in (kind, *others))
        self.notes.append(
            f"is shown without what {kind} {name} adds; add `kubectl get {plurals} -A -o json`"
        )

    def size(self, written: int) -> int:
        return written if self.scale is None else self.scale

    def sizes(self, parts: Sequence[tuple[str, int, Field]]) -> list[int]:
        """Each part's size, from its name, written size and template. ``--scale`` sets one.

        That is the part with GPUs; of several, the one named worker, or else the largest.
        """
        sizes = [size for _, size, _ in parts]
        if self.scale is not None:
            if not parts:
                raise InputError(f"--scale: {self.kind} {self.name} has no workers; add some")
            ranks = [
                (bool(gpu_request_in(template.value)), "worker" in name.lower(), size)
                for name, size, template in parts
            ]
            chosen = ranks.index(max(ranks))
            sizes[chosen] = self.scale
            if len(parts) > 1:
                self.notes.append(f"has several parts, and --scale sets {parts[chosen][0]}")
        return sizes


def merged(base: Any, patch: Any, levels: int = 40) -> Any:
    """Kubernetes' strategic merge, as far as placing needs it: named items merge by name."""
    if levels and isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: merged(base.get(key), new, levels - 1) for key, new in patch.items()}
    if levels and _all_named(base) and _all_named(patch):
        by_name = {each["name"]: each for each in base}
        for each in patch:
            by_name[each["name"]] = merged(by_name.get(each["name"]), each, levels - 1)
        return list(by_name.values())
    return base if patch is None else patch


def _all_named(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(each, dict) and isinstance(each.get("name"), str) for each in items
    )


def revision(template: Json) -> str:
    """Stands in for a controller's hash of a template: equal for equal templates."""
    return sha1(msgspec.json.encode(template, order="sorted").decode())[:10]


def sha1(text: str) -> str:
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
