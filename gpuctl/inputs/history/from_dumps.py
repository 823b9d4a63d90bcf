"""A cluster's history, from a folder of dumps that were taken over time."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Raw, Struct

from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.clusters import ClusterDump, Part, read_parts, split
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.files.documents import Item
from gpuctl.inputs.history.model import Classify, History, NodeSeries
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.inputs.usage import Span
from gpuctl.objects.meta import epoch_s

HeldCards = Callable[[Snapshot], dict[str, float]]
"""By UID, the cards that each bound pod holds."""

_GAP = 3
"""So many usual intervals between two dumps are a gap, of which nothing is known."""
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".gz"}
_STAMP = re.compile(
    r"(?<!\d)(20\d\d)[-_/.]?(\d\d)[-_/.]?(\d\d)"
    r"(?:[T_ /-]?(\d\d)(?:[-_:.h]?(\d\d)(?:[-_:.]?(\d\d))?)?)?(?!\d)"
)
_EPOCH = re.compile(r"(?<!\d)[12]\d{9}(?!\d)")
_LATEST = re.compile(
    rb'(?:lastHeartbeatTime|lastTransitionTime|creationTimestamp)"?: *["\']?([0-9T:-]{19})'
)


class _Owner(Struct, gc=False):
    name: str = ""


class _Metadata(Struct, rename="camel", gc=False):
    name: str = ""
    labels: Raw = Raw()
    owner_references: list[_Owner] | None = None


class _Container(Struct, gc=False):
    resources: Raw = Raw()


class _Spec(Struct, rename="camel", gc=False):
    node_name: str | None = None
    containers: list[_Container] | None = None


class _Status(Struct, gc=False):
    phase: str | None = None
    capacity: Raw = Raw()


class _Outline(Struct, gc=False):
    """As much of a pod or a node as tells whether one like it has been seen."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: _Spec | None = None
    status: _Status | None = None


_outline = msgspec.json.Decoder(_Outline).decode


class Folder:
    """The dumps of one cluster, by time. Files with one time in their names are one dump."""

    def __init__(self, path: str, period: Span | None = None) -> None:
        self.path, folder = path, Path(path)
        if not folder.is_dir():
            raise InputError(f"--history {path} is not a folder; name one that holds dumps")
        files = [each for each in encoding.files_in(folder) if each.suffix.lower() in _SUFFIXES]
        by_time: dict[float, list[str]] = defaultdict(list)
        unnamed: dict[float, Path] = {}
        for file in files:
            if (time_s := _time_in(str(file.relative_to(folder)))) is None:
                time_s = _time_of_content(file)
                if (other := unnamed.setdefault(time_s, file)) is not file:
                    raise InputError(
                        f"nothing tells which of {other} and {file} is the later; put the time "
                        "in each name, as in 2027-01-31T12-00.json"
                    )
            if period is None or period[0] <= time_s <= period[1]:
                by_time[time_s].append(str(file))
        if len(by_time) < 2:
            within = " in that period" if period else ""
            raise InputError(
                f"--history {path} has {len(by_time)} dumps{within}, and a history needs two; save "
                "one each hour, with its time in its name"
            )
        self.times_s: Floats = np.array(sorted(by_time))
        self.files = [by_time[time_s] for time_s in sorted(by_time)]

    def newest(self) -> list[str]:
        return self.files[-1]

    def read(
        self,
        today: ClusterDump,
        classify: Classify,
        held_cards: HeldCards,
        tell: Callable[[str], None],
    ) -> History:
        counter = _Counter(len(self.files), classify, held_cards)
        for moment, files in enumerate(self.files):
            tell(f"reading dump {moment + 1:,} of {len(self.files):,}")
            parts = read_parts(files)
            if len(split([*parts, today.identity])) > 1:
                raise InputError(
                    f"{files[0]} is of another cluster; keep each cluster's dumps in a folder of "
                    "its own"
                )
            counter.count(moment, parts, files[0])
        intervals_s = np.diff(self.times_s)
        usual_s = float(np.sort(intervals_s)[(len(intervals_s) - 1) // 2])
        hours = (
            np.append(np.where(intervals_s > _GAP * usual_s, usual_s, intervals_s), usual_s) / 3600
        )

        def cluster_at(moment: int) -> tuple[Dump, Snapshot]:
            dump = ClusterDump.of(read_parts(self.files[moment]))
            return dump, snapshot_of(dump)

        source = f"{len(self.files):,} dumps in {self.path}"
        return History(source, self.times_s, hours, counter.series, counter.waiting, cluster_at)


class _Counter:
    """Reading a whole cluster takes seconds, so only nodes with something new on them are read."""

    def __init__(self, moments: int, classify: Classify, held_cards: HeldCards) -> None:
        self._classify, self._held_cards = classify, held_cards
        self.series: dict[Hashable, NodeSeries] = {}
        self.waiting = np.zeros(moments)
        self._nodes: dict[Hashable, Hashable] = {}  # from a node's outline to its class
        self._cards: dict[Hashable, float] = {}  # by a pod's outline, and its node's class

    def count(self, moment: int, parts: list[Part], label: str) -> None:
        nodes: dict[str, tuple[Item, Hashable]] = {}
        pods: dict[str, list[tuple[Item, Hashable]]] = defaultdict(list)
        others = []
        for item in (item for part in parts for item in part.items):
            if (seen := _outlined(item)) is None:
                others.append(item)
            elif item.kind == "Node":
                offered = bytes(seen.status.capacity) if seen.status else b""
                nodes[seen.metadata.name] = (
                    item,
                    hash((bytes(seen.metadata.labels), offered, seen.metadata.name)),
                )
            elif seen.spec and not (seen.status and seen.status.phase in ("Succeeded", "Failed")):
                pods[seen.spec.node_name or ""].append((item, _request_key(seen, seen.spec)))
        if not nodes or not (pods or any(item.kind == "Pod" for p in parts for item in p.items)):
            raise InputError(
                f"{label} has no {'pods' if nodes else 'nodes'}; save `kubectl get nodes,pods -A "
                "-o json` in each dump, or remove the file"
            )
        self.waiting[moment] = sum(b"gpu" in bytes(item.raw) for item, _ in pods.pop("", ()))
        if new := {name for name, (_, key) in nodes.items() if key not in self._nodes}:
            self._learn(new, nodes, pods, others)
        unknown = {
            (self._nodes[nodes[name][1]], key): name
            for name in sorted(nodes.keys() & pods.keys())
            for _, key in pods[name]
            if (self._nodes[nodes[name][1]], key) not in self._cards
        }
        if unknown:
            self._learn(set(unknown.values()), nodes, pods, others)
        for name, (_, key) in nodes.items():
            kind = self._nodes[key]
            self.series[kind].count[moment] += 1
            held = sum(self._cards.get((kind, each), 0) for _, each in pods.get(name, ()))
            self.series[kind].cards_held[moment] += held

    def _learn(
        self,
        names: set[str],
        nodes: dict[str, tuple[Item, Hashable]],
        pods: dict[str, list[tuple[Item, Hashable]]],
        others: list[Item],
    ) -> None:
        dump, keys = Dump(), dict[str, Hashable]()
        for item in (*others, *(nodes[name][0] for name in names)):
            dump.add(item)
        for item, key in (each for name in names for each in pods.get(name, ())):
            before = len(dump.pods)
            dump.add(item)
            if len(dump.pods) > before:
                keys[next(reversed(dump.pods))] = key
        dump.workloads.clear()  # or the pods that are left out here would be made again
        for table in dump.custom.values():
            for name in [name for name in table if name in nodes and name not in names]:
                del table[name]
        snapshot = snapshot_of(dump)
        for name in names:
            node = snapshot.ledger.node(name) or Node(name=name)
            kind = self._nodes[nodes[name][1]] = self._classify(node)
            if kind not in self.series:
                self.series[kind] = NodeSeries.blank(node, len(self.waiting))
        held, found = self._held_cards(snapshot), defaultdict[Hashable, Counter[float]](Counter)
        for pod in snapshot.state.pods.values():
            if pod.bound and pod.key in keys:
                kind = self._nodes[nodes[pod.bound.node][1]]
                found[kind, keys[pod.key]][held.get(pod.uid, 0)] += 1
        self._cards |= {key: sum(each.elements()) / each.total() for key, each in found.items()}


def _outlined(item: Item) -> _Outline | None:
    try:
        return _outline(item.raw) if item.kind in ("Pod", "Node") else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _request_key(pod: _Outline, spec: _Spec) -> Hashable:
    """Without a GPU among its resources, a pod may ask by an annotation, as its owner's all do."""
    resources = b"".join(bytes(each.resources) for each in spec.containers or ())
    if b"nvidia.com/" in resources or b"gpuctl.io/" in resources:
        return hash(resources)
    owners = pod.metadata.owner_references
    return hash((resources, owners[0].name if owners else pod.metadata.name))


def _time_in(name: str) -> float | None:
    """A time in a file's name is in UTC."""
    for found in _STAMP.finditer(name):
        try:
            year, month, day, hour, minute, second = (int(each or 0) for each in found.groups())
            return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
        except ValueError:
            continue
    return float(stamp[0]) if (stamp := _EPOCH.search(name)) else None


def _time_of_content(file: Path) -> float:
    latest = max(_LATEST.findall(encoding.read_filled(str(file))), default=b"")
    if (time_s := epoch_s(latest.decode())) is None:
        raise InputError(
            f"nothing tells when {file} was taken; put the time in its name, as in "
            "2027-01-31T12-00.json"
        )
    return time_s
