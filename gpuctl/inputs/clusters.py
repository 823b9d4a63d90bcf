"""Dumps for planning: sorted by the cluster that they are of, with what only a plan reads."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.dump import Dump, _read_neighbour, _read_text
from gpuctl.inputs.files.documents import Item
from gpuctl.inputs.snapshots import Listing
from gpuctl.objects import capacity
from gpuctl.objects.meta import Loose, Metadata, Wire

_CLUSTER_NAMES = (
    "alpha.eksctl.io/cluster-name",
    "kubernetes.azure.com/cluster",
    "cluster.x-k8s.io/cluster-name",
)
_PROOFS = "uid "
"""Begins the marks that two dumps share only if they are of one cluster."""
AUTOSCALERS = ("HorizontalPodAutoscaler", "ScaledObject")
NODE_POOL = "NodePool"


class _Spec(Wire):
    provider_id: str = msgspec.field(default="", name="providerID")
    node_name: str = ""


class _Brief(Struct, gc=False):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    spec: _Spec = msgspec.field(default_factory=_Spec)


def _brief(item: Item) -> _Brief:
    """A blank for an object that is malformed, which the dump's own reader reports."""
    try:
        return msgspec.json.decode(item.raw, type=_Brief)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _Brief()


@dataclass
class Extras:
    """What bears on a plan, and on no placement."""

    objects: defaultdict[str, list[Loose]] = field(default_factory=lambda: defaultdict(list))
    """Autoscalers and NodePools, by kind."""
    provider_ids: dict[str, str] = field(default_factory=dict)
    controllers: dict[tuple[str, str, str], Loose] = field(default_factory=dict)
    """The workloads of a live cluster, by namespace, kind and name. They make no pods here."""

    def note(self, item: Item) -> None:
        if item.kind == "Node":
            node = _brief(item)
            self.provider_ids[node.metadata.name] = node.spec.provider_id
        elif item.kind in (*AUTOSCALERS, NODE_POOL):
            try:
                self.objects[item.kind].append(msgspec.json.decode(item.raw, type=Loose))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise InputError(
                    f"{item.source}: unreadable {item.kind} ({error}); correct it"
                ) from error


@dataclass
class Part(Dump):
    """One file's objects, not yet filed."""

    label: str = ""
    items: list[Item] = field(default_factory=list)
    _marks: dict[str, set[str]] | None = None

    def add(self, item: Item) -> None:
        self.items.append(item)

    @property
    def marks(self) -> dict[str, set[str]]:
        """What tells its cluster from another."""
        if self._marks is None:
            self._marks = _marks(self.items)
        return self._marks


@dataclass
class ClusterDump(Dump):
    name: str = ""
    extras: Extras = field(default_factory=Extras)
    identity: Part = field(default_factory=Part)
    """Its nodes and namespaces, by which another dump is known to be of the same cluster."""

    @classmethod
    def of(cls, parts: Iterable[Part], name: str = "") -> "ClusterDump":
        dump = cls(name=name)
        for part in parts:
            dump.warnings += part.warnings
            dump.trace.nodes |= part.trace.nodes
            dump.trace.rows += part.trace.rows
            for item in part.items:
                dump.add(item)
        return dump

    def add(self, item: Item) -> None:
        super().add(item)
        self.extras.note(item)
        if item.kind in ("Node", "Namespace"):
            self.identity.add(Item(item.source, item.api_version, item.kind, item.raw.copy()))


@dataclass
class LiveDump(ClusterDump, Listing):
    """A live cluster, as planning reads it."""


def read_parts(paths: Iterable[str]) -> list[Part]:
    """As `read_dump`, but file by file."""
    parts = []
    for path in dict.fromkeys(paths):
        if path == encoding.STDIN or not Path(path).is_dir():
            parts.append(Part(label=encoding.label_of(path)))
            _read_text(parts[-1], encoding.read_filled(path), parts[-1].label)
            continue
        if not (files := list(encoding.files_in(Path(path)))):
            raise InputError(f"the folder {path} is empty; put the dumps in it")
        for file in files:
            parts.append(Part(label=str(file)))
            _read_neighbour(parts[-1], file)
    return parts


def read_clusters(paths: Sequence[str], named: Sequence[tuple[str, str]] = ()) -> list[ClusterDump]:
    """A dump for each cluster. `named` has files whose cluster the user has named."""
    by_name = defaultdict[str, list[Part]](list)
    for name, path in named:
        by_name[name] += read_parts([path])
    clusters = [ClusterDump.of(parts, name) for name, parts in by_name.items()]
    found = split(read_parts(paths))
    if found and by_name:
        raise InputError(
            f"nothing tells which cluster {found[0][0].label} is for; give it as "
            "--cluster NAME=FILE"
        )
    for parts in found:
        told = (
            (name for part in parts for name in part.marks.get("name", ()))
            if len(found) > 1
            else ()
        )
        clusters.append(
            ClusterDump.of(parts, min(told, default=parts[0].label) if len(found) > 1 else "")
        )
    return clusters


def split(parts: list[Part]) -> list[list[Part]]:
    """The files of each cluster, in their order. With no sign of a second cluster, there is one."""
    seeds = [part for part in parts if any(item.kind == "Node" for item in part.items)]
    if len(seeds) < 2:
        return [parts] if parts else []
    clusters: list[list[Part]] = []
    for part in seeds:
        if (home := next((c for c in clusters if not _differs(part, c)), None)) is None:
            clusters.append(home := [])
        home.append(part)
    if len(clusters) == 1:
        return [parts]
    for part in parts:
        if any(part is seed for seed in seeds) or not (part.items or part.trace.rows):
            continue
        homes = [c for c in clusters if any(_shared(part, other) for other in c)]
        if len(homes) != 1:
            first, second = (each[0].label for each in clusters[:2])
            raise InputError(
                f"{first} and {second} are of different clusters, and nothing tells which one "
                f"{part.label} is for; give each file as --cluster NAME=FILE"
            )
        homes[0].append(part)
    return clusters


def _shared(one: Part, other: Part, prefix: str = "") -> bool:
    """Whether they name one node, or one object by its UID."""
    keys = (key for key in one.marks if key.startswith(prefix or (_PROOFS, "nodes")))
    return any(one.marks[key] & other.marks.get(key, set()) for key in keys)


def _differs(part: Part, cluster: list[Part]) -> bool:
    if any(_shared(part, other, _PROOFS) for other in cluster):
        return False
    return any(
        key in other.marks and values.isdisjoint(other.marks[key])
        for other in cluster
        for key, values in part.marks.items()
        if key not in ("nodes", f"{_PROOFS}nodes")
    )


def _marks(items: list[Item]) -> dict[str, set[str]]:
    marks: dict[str, set[str]] = defaultdict(set)
    for item in items:
        is_system = item.kind in ("Pod", "Namespace") and b"kube-system" in bytes(item.raw)
        if item.kind not in ("Node", "GpuNode") and not is_system and len(marks["nodes"]) > 50:
            continue
        metadata, spec = (brief := _brief(item)).metadata, brief.spec
        marks["nodes"].add(metadata.name if item.kind in ("Node", "GpuNode") else spec.node_name)
        if item.kind == "Node":
            scheme, _, rest = spec.provider_id.partition("://")
            marks["provider"].add(
                f"{scheme} {rest.partition('/')[0]}" if scheme == "gce" else scheme
            )
            marks["region"].add(capacity.region_of(metadata.labels))
            marks["name"].update(
                (metadata.labels | metadata.annotations).get(k, "") for k in _CLUSTER_NAMES
            )
            marks[f"{_PROOFS}nodes"].add(metadata.uid)
        elif item.kind == "Namespace":
            marks[f"{_PROOFS}namespace {metadata.name}"].add(metadata.uid)
        elif is_system:
            for owner in (each for each in metadata.owner_references if each.kind == "DaemonSet"):
                marks[f"{_PROOFS}DaemonSet {owner.name}"].add(owner.uid)
    return {key: known for key, values in marks.items() if (known := values - {""})}
