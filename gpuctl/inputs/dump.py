"""Everything that was read, sorted by kind, with one copy of each object."""

import contextlib
import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize

import msgspec

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs import new_fields
from gpuctl.inputs.config_maps import MAY_HOLD_SETTINGS, settings_in
from gpuctl.inputs.files.csv_table import is_csv
from gpuctl.inputs.files.documents import Item, is_kubectl_text, read_items
from gpuctl.inputs.gpu_mentions import MAY_MENTION, gpu_request_in
from gpuctl.inputs.kinds import BY_NAME, REFERRED_KINDS, find_kind, kubeai, nim
from gpuctl.inputs.sacct import is_sacct, read_sacct
from gpuctl.inputs.trace import Trace, is_trace, read_trace
from gpuctl.kube.decoding import decode
from gpuctl.objects import dialects, names
from gpuctl.objects.budgets import Budget
from gpuctl.objects.dialects import gpu_scheduler, instaslice
from gpuctl.objects.installation import USAGE_GROUP
from gpuctl.objects.meta import Json, Loose, Metadata, Object, typed
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod, PodSpec
from gpuctl.text import quoted

T = TypeVar("T", bound=Object)

_STORAGE = "storage.k8s.io"
OTHER_KINDS = {  # those that kube-scheduler's rules read, and whether each is namespaced
    ("", "Namespace"): False,
    ("", "PersistentVolume"): False,
    ("", "PersistentVolumeClaim"): True,
    ("", "ResourceQuota"): True,
    ("", "LimitRange"): True,
    (_STORAGE, "StorageClass"): False,
    (_STORAGE, "CSINode"): False,
    (_STORAGE, "CSIDriver"): False,
    (_STORAGE, "CSIStorageCapacity"): True,
    (_STORAGE, "VolumeAttachment"): False,
    ("node.k8s.io", "RuntimeClass"): False,
}
_OWN_KINDS = {kind.lower(): kind for kind in ("GpuNode", "GpuPod", "GpuQueue")}
_CUSTOM_KINDS = dialects.KINDS | {(names.GROUP, k): k == "GpuPod" for k in _OWN_KINDS.values()}
_USUAL_GROUPS = {kind: group for group, kind in OTHER_KINDS | _CUSTOM_KINDS}
_LOOSE_GROUPS = (names.GROUP, USAGE_GROUP, gpu_scheduler.GROUP, instaslice.GROUP)
_BY_LETTERS = {kind.lower(): kind for kind in ("Pod", "Node", *BY_NAME)}
# These name GPU resources to define, allow or record them, and never to ask for them.
_NO_DEMAND = re.compile(
    r"CustomResourceDefinition|Event|ConfigMap|Secret|ControllerRevision|PodGroup|\w*Queue"
    r"|Cohort|\w*Quota|NodePool|NodeClaim|NodeOverlay|Provisioner|NodeFeature\w*|\w*Policy"
    r"|ResourceFlavor|\w*WebhookConfiguration|KubeSchedulerConfiguration|\w*Metrics|KubeVirt"
)
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".csv", ".gz"}
_KUBERNETES_TEXT = re.compile(rb'^[ -]*(kind|items):|"(kind|items)"\s*:', re.MULTILINE)


class _NoSuchKind(InputError):
    """A misspelt kind. No cluster stores one, so a person has edited the object."""


class PriorityClass(Object):
    """What pods that name a class get from it at admission."""

    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


class BrokenPod(Pod):
    """What could be saved of a pod that does not have a pod's form."""

    problem: str = ""
    mentions_gpu: bool = False


@dataclass
class Dump:
    """The objects of all input files, or of a live cluster."""

    nodes: dict[str, NodeObject] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)
    """By namespace and name, in input order."""
    workloads: dict[tuple[str, str, str], Loose] = field(default_factory=dict)
    """By namespace, kind and name."""
    replaced: dict[tuple[str, str, str], Loose] = field(default_factory=dict)
    """The cluster's copy of each workload for which the input also has a manifest."""
    referred: dict[tuple[str, str, str], Loose] = field(default_factory=dict)
    """Runtimes and the like, keyed as workloads are. A Cluster... kind has a blank namespace."""
    unread: dict[tuple[str, str, str], tuple[Object, str]] = field(default_factory=dict)
    """Objects that ask for GPUs and make no pods here, each with the words of its warning."""
    priority_classes: dict[str, PriorityClass] = field(default_factory=dict)
    budgets: dict[str, Budget] = field(default_factory=dict)
    custom: defaultdict[tuple[str, str], dict[str, Loose]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """By API group and kind, then by name; by namespace and name where the kind has one."""
    others: defaultdict[tuple[str, str], dict[str, Json]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """Whole objects of `OTHER_KINDS`, by API group and kind, then by "namespace/name" or name."""
    trace: Trace = field(default_factory=Trace)
    sources: dict[tuple[str, str], str] = field(default_factory=dict)
    """Where each Node and workload came from, by kind and name."""
    arrival: dict[object, int] = field(default_factory=dict)
    """The input order of pods and workloads."""
    unreadable: dict[tuple[str, str], str] = field(default_factory=dict)
    """What is wrong with each stored object that is left out, by its kind and as `others` is."""
    warnings: list[str] = field(default_factory=list)

    def add(self, item: Item) -> None:
        """File the object by its kind. One that has nothing to do with placement is skipped."""
        try:
            self._add(item)
        except _NoSuchKind:
            raise
        except InputError as error:
            problem = str(error).removeprefix(item.source).lstrip(",: ")
            if not self.leave_out(item.kind, _loosely(item), problem):
                raise

    def leave_out(self, kind: str, raw: Json, problem: str) -> bool:
        """Go on without an unreadable object, with a warning, if it comes from a cluster.

        Any tenant can store such an object, and whoever runs gpuctl may be unable to change it.
        Returns False for a manifest, whose author can correct it.
        """
        metadata = _identity(raw)
        if not (metadata.stored and metadata.name):
            return False
        is_namespaced = metadata.namespace or OTHER_KINDS.get((_USUAL_GROUPS.get(kind, ""), kind))
        key = _key(Object(metadata)) if is_namespaced else metadata.name
        outcome = "it is left out"
        if kind == "PodDisruptionBudget":
            budget = typed({"spec": {"selector": {}}}, Budget, key)
            budget.metadata = metadata
            self.budgets[budget.key] = budget
            outcome = "it is taken to allow no eviction in its namespace"
        self.unreadable[kind, key] = problem
        self.warnings.append(f"{kind} {key} cannot be read, so {outcome} ({problem})")
        return True

    def _add(self, item: Item) -> None:
        group, kind = item.api_version.rpartition("/")[0], item.kind
        group = group or _USUAL_GROUPS.get(kind, "")  # the items of a List inherit its `v1`
        if group == names.GROUP and (group, kind) not in _CUSTOM_KINDS:
            for close in difflib.get_close_matches(_letters(kind), _OWN_KINDS, 1, 0.85):
                fix = f"write {_OWN_KINDS[close]}"
                raise _NoSuchKind(f"{item.source}: there is no kind {quoted(kind)}; {fix}")
        if (group, kind) in OTHER_KINDS:
            self._add_other(item, group)
        elif group in _LOOSE_GROUPS or (group, kind) in _CUSTOM_KINDS:
            loose = _decode(item, Loose)
            key = _key(loose) if _CUSTOM_KINDS.get((group, kind)) else loose.metadata.name
            self._keep(self.custom[group, kind], key, loose)
            self.sources[kind, loose.metadata.name] = item.source
        elif kind == "ConfigMap" and MAY_HOLD_SETTINGS.search(item.raw):
            self._add_settings(item)
        elif (group, kind) == (nim.GROUP, "NIMPipeline"):
            pipeline = _decode(item, Loose)
            for service in nim.services_of(pipeline, f"{item.source}, {kind} {_key(pipeline)}"):
                self._add_workload(service, "NIMService", item.source)
        elif row := find_kind(group, kind):
            self._add_workload(_decode(item, Loose), row.name, item.source)
        elif kind in REFERRED_KINDS:
            referred = _decode(item, Loose)
            self._keep(self.referred, _full_key(kind, referred), referred)
            self._add_unread(item, "it has GPUs, but no workload in the input names it")
        elif "." in group and group != "scheduling.k8s.io":
            self._add_unread(item)
        elif kind == "Pod":
            pod = _pod(item, len(self.pods))
            self.arrival.setdefault(pod.key, len(self.arrival))
            self._keep(self.pods, pod.key, pod)
        elif kind == "Node":
            node = _decode(item, NodeObject)
            self._keep(self.nodes, node.metadata.name, node)
            self.sources[kind, node.metadata.name] = item.source
        elif kind == "PriorityClass":
            priority = _decode(item, PriorityClass)
            self._keep(self.priority_classes, priority.metadata.name, priority)
        elif kind == "PodDisruptionBudget":
            budget = _decode(item, Budget)
            self._keep(self.budgets, _key(budget), budget)
        elif meant := _BY_LETTERS.get(_letters(kind)):
            raise _NoSuchKind(f"{item.source}: there is no kind {quoted(kind)}; write {meant}")
        else:
            self._add_unread(item)

    def _add_settings(self, item: Item) -> None:
        found, data = _decode(item, Object), _loosely(item).get("data")
        label = f"{item.source}, ConfigMap {found.metadata.name}"
        for each in settings_in(data if isinstance(data, dict) else {}, label):
            new = Loose(found.metadata, each.spec)
            if each.group == kubeai.GROUP:
                self._keep(self.referred, ("", each.kind, each.name), new)
            else:
                self._keep(self.custom[each.group, each.kind], each.name or _key(found), new)

    def _add_workload(self, new: Loose, kind: str, source: str) -> None:
        """File a workload. A manifest replaces the cluster's copy, as `kubectl apply` would."""
        key = (new.metadata.namespace or "default", kind, new.metadata.name)
        self.arrival.setdefault(key, len(self.arrival))
        old = self.workloads.get(key)
        if old and bool(old.metadata.resource_version) != bool(new.metadata.resource_version):
            stored, written = (old, new) if old.metadata.resource_version else (new, old)
            self.replaced[key], self.workloads[key] = stored, written
            if "replicas" in stored.spec:  # left out where an autoscaler sets it
                written.spec.setdefault("replicas", stored.spec["replicas"])
        else:
            self._keep(self.workloads, key, new)
        if self.workloads[key] is new:
            self.sources[kind, _key(new)] = source

    def _add_unread(self, item: Item, note: str = "") -> None:
        if _NO_DEMAND.fullmatch(item.kind) or not MAY_MENTION.search(item.raw):
            return
        parsed = _loosely(item)
        if resource := gpu_request_in(parsed, in_text=True):
            try:
                found = _decode(item, Object)
            except InputError:
                found = Object(Metadata(name=_text_at(parsed, "metadata", "name") or "unnamed"))
            close = difflib.get_close_matches(item.kind, [*BY_NAME, "Pod"], 1, 0.85)
            fix = "add the pods that it makes"
            if close and close[0] != "Model":  # which many projects have a kind of their own for
                fix = f"if it is a {close[0]}, correct its kind or apiVersion"
            note = note or f"its {resource} is not counted, as gpuctl does not read the kind; {fix}"
            self.unread[_full_key(item.kind, found)] = found, note

    def _add_other(self, item: Item, group: str) -> None:
        new, table = _decode(item, Object), self.others[group, item.kind]
        key = _key(new) if OTHER_KINDS[group, item.kind] else new.metadata.name
        if key not in table or _age(new) >= _age(typed(table[key], Object, key)):
            table[key] = _loosely(item)

    def _keep(self, table: dict[Any, T], key: object, new: T) -> None:
        """File the object, unless the table has a newer copy. A manifest counts as the oldest."""
        old = table.get(key)
        if old is None or _age(new) >= _age(old):
            table[key] = new
        if old is not None and _age(old) == _age(new) and old != new:
            self.warnings.append(
                f"{new.metadata.name} is given twice, with differences; the later one is used"
            )


def read_dump(paths: Iterable[str], reading: Callable[[str], object] = lambda label: None) -> Dump:
    """Read files, folders and standard input. `reading` is told of each before it is read."""
    dump = Dump()
    for path in dict.fromkeys(paths):
        if path == encoding.STDIN or not Path(path).is_dir():
            reading(encoding.label_of(path))
            _read_text(dump, encoding.read_filled(path), encoding.label_of(path))
            continue
        files = list(encoding.files_in(Path(path)))
        if not files:
            raise InputError(f"the folder {path} is empty; put the dumps in it")
        for file in files:
            reading(str(file))
            _read_neighbour(dump, file)
    return dump


def _read_neighbour(dump: Dump, file: Path) -> None:
    """Read a file of a folder. One that is no dump is skipped, but a damaged dump is an error."""
    content, skipped = None, list[str]()
    try:
        content = encoding.read_filled(str(file))
        _read_text(dump, content, str(file), skipped)
    except InputError as error:
        if file.suffix.lower() in _DATA_SUFFIXES and (content is None or _is_meant(content)):
            raise
        skipped.append(str(error))
    dump.warnings += [f"skipped what is not a dump: {problem}" for problem in skipped[:1]]


def _is_meant(content: bytes) -> bool:
    """Whether unreadable text was meant as input, and is not a chart's template or the like."""
    if is_csv(content):
        return is_trace(content)
    is_template = b"{{" in content and not content.lstrip().startswith(
        (b'{"', b"{\n", b"{\r", b"[")
    )
    return is_kubectl_text(content) or (bool(_KUBERNETES_TEXT.search(content)) and not is_template)


def _read_text(dump: Dump, content: bytes, label: str, skipped: list[str] | None = None) -> None:
    if is_sacct(content):
        read_sacct(content, label, dump.trace, dump.warnings)
    elif is_csv(content) and not is_kubectl_text(content):
        read_trace(content, label, dump.trace, dump.warnings)
    else:
        for item in read_items(content, label, skipped):
            dump.add(item)


def _full_key(kind: str, item: Object) -> tuple[str, str, str]:
    scoped = "Cluster" not in kind or kind.endswith("Cluster")
    return item.metadata.namespace or ("default" if scoped else ""), kind, item.metadata.name


def _identity(raw: Json) -> Metadata:
    """What names an object, even if the rest of its metadata is malformed."""
    name, namespace, uid, version = (
        _text_at(raw, "metadata", key) for key in ("name", "namespace", "uid", "resourceVersion")
    )
    return Metadata(name=name, namespace=namespace, uid=uid, resource_version=version)


def _letters(kind: str) -> str:
    return re.sub("[^a-z]", "", normalize("NFKC", kind).lower())


def _key(item: Object) -> str:
    return f"{item.metadata.namespace or 'default'}/{item.metadata.name}"


def _age(item: Object) -> tuple[int, str, str]:
    version = item.metadata.resource_version
    return len(version), version, item.metadata.creation_timestamp or ""


def _loosely(item: Item) -> Any:
    try:
        return decode(item.raw, Json)
    except InputError as error:
        raise InputError(f"{item.source}: unreadable {item.kind} ({error}); correct it") from error


def _decode(item: Item, kind: type[T]) -> T:
    try:
        found = msgspec.json.decode(item.raw, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        parsed = _loosely(item)
        name = _text_at(parsed, "metadata", "name")
        found = typed(parsed, kind, f"{item.source}, {item.kind} {name}".rstrip())
    if not found.metadata.name:
        found.metadata.name = found.metadata.generate_name.rstrip("-")
    if not found.metadata.name:
        raise InputError(f"{item.source}: the {item.kind} has no name; add metadata.name")
    return found


def _pod(item: Item, number: int) -> Pod:
    try:
        pod = _decode(item, Pod)
        if pod.metadata.name == pod.metadata.generate_name.rstrip("-") and not pod.metadata.uid:
            pod.metadata.name += f"-{number}"
        pod.spec.unseen_fields = new_fields.in_text(item.raw)
        return pod
    except InputError as error:
        parsed = None
        with contextlib.suppress(InputError):
            parsed = _loosely(item)
        name = _text_at(parsed, "metadata", "name") or f"unnamed-{number}"
        broken = BrokenPod(
            metadata=Metadata(name=name, namespace=_text_at(parsed, "metadata", "namespace")),
            spec=PodSpec(node_name=_text_at(parsed, "spec", "nodeName")),
            # The place is left out, so that the report does not depend on the file's form.
            problem=str(error).removeprefix(item.source).lstrip(",: "),
            mentions_gpu=any(word in bytes(item.raw) for word in (b"gpu", b"mig-", b"vcuda")),
        )
        broken.status.phase = _text_at(parsed, "status", "phase")
        return broken


def _text_at(value: Any, *path: str) -> str:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""
