"""One size for each workload, from the peaks of its pods, present and replaced."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuctl.core.model.inventory import GPUCTL, Node
from gpuctl.core.model.request import Ask, CardFilter
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.nodes import adopted
from gpuctl.inputs.workloads.owners import Key, workload_of
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.pods import Pod
from gpuctl.objects.ties import Tie
from gpuctl.scheduling.moves import belongs_to_node, tie_of
from gpuctl.scheduling.pods import PodState
from gpuctl.text import counted

# How many words a controller adds to its own name for a pod's.
_SUFFIXES = {"Deployment": (1, 2), "Rollout": (1, 2), "CronJob": (2,), "Pod": ()}
TEMPLATES = {
    **dict.fromkeys(("Deployment", "StatefulSet", "ReplicaSet"), "apps/v1"),
    "ReplicationController": "v1",
    "Pod": "v1",
    "Job": "batch/v1",
    "CronJob": "batch/v1",
}
"""The kinds whose containers a strategic merge patch can change, with their API versions."""


@dataclass
class Size:
    """What the data says of one workload."""

    key: Key
    pods: list[PodState]
    peaks_mib: dict[str, int] = field(default_factory=dict)
    """By pod's name."""
    container: str = ""
    from_mib: int = 0
    memory_mib: int = 0
    compute: int = 0
    held_back: Tie | None = None

    @property
    def name(self) -> str:
        return "/".join(self.key)


def resize(
    snapshot: Snapshot,
    dump: Dump,
    peaks_mib: Mapping[str, int],
    headroom_percent: int,
    described: Iterable[Node],
) -> list[Size]:
    """Shrink workloads in the snapshot, where they are, as if gpuctl served their nodes.

    Returns those that are smaller now, and those that would be if they were not held back.
    """
    ledger, shrinking, systems = snapshot.ledger, [], {nvidia.WHOLE}
    models = _model_sizes([*ledger.nodes(), *described])
    for size in _measured(snapshot, dump, peaks_mib):
        size.memory_mib = max(-(-max(size.peaks_mib.values()) * (100 + headroom_percent) // 100), 1)
        if _shrinks(snapshot, size, models):
            shrinking.append(size)
            ties = (tie_of(snapshot.state, pod) for pod in size.pods if pod.bound)
            size.held_back = next(filter(None, ties), None)
        if not size.container or size.held_back:
            _keep_off_small_cards(size, models)
            continue
        for pod in size.pods:
            host = ledger.node(pod.bound.node) if pod.bound else None
            systems |= {host.system} if host else set()
            _shrink(snapshot, pod, size)
    for node in list(ledger.nodes()):
        if node.system in systems - {GPUCTL} and any(not each.held_back for each in shrinking):
            snapshot.state.set_node(adopted(ledger, node))
    return shrinking


def _measured(snapshot: Snapshot, dump: Dump, peaks_mib: Mapping[str, int]) -> list[Size]:
    def key_of(manifest: Pod) -> Key:
        own = manifest.namespace, "Pod", manifest.metadata.name
        return workload_of(manifest, dump.workloads) or own

    sizes: dict[Key, Size] = {}
    for pod in snapshot.state.pods.values():
        if pod.uses_gpu and not (pod.terminating or belongs_to_node(pod)):
            manifest = dump.pods.get(pod.key)
            key = key_of(manifest) if manifest else (pod.namespace, "Pod", pod.name)
            sizes.setdefault(key, Size(key, [])).pods.append(pod)
    owners: dict[str, list[Key]] = defaultdict(list)  # by a pod's name, with or without namespace
    stems: dict[tuple[str, int], list[Key]] = defaultdict(list)
    for manifest in dump.pods.values():
        for name in (manifest.key, manifest.metadata.name):
            owners[name].append(key_of(manifest))
    for key in sizes:
        for name in (f"{key[0]}/{key[2]}", key[2]):
            owners[name] += [key] if key[1] == "Pod" else []
            for words in _SUFFIXES.get(key[1], (1,)):
                stems[name, words].append(key)
    strangers = []
    for name, peak_mib in peaks_mib.items():
        by_stem = (stems.get((name.rsplit("-", words)[0], words)) for words in (1, 2))
        keys = owners.get(name) or next(filter(None, by_stem), [])
        strangers += [] if keys else [name]
        for size in filter(None, map(sizes.get, keys)):
            size.peaks_mib[name.rpartition("/")[2]] = max(
                peak_mib, size.peaks_mib.get(name.rpartition("/")[2], 0)
            )
    if strangers:
        snapshot.warnings.append(
            f"--usage names {counted(len(strangers), 'pod')} of no workload in the input, "
            f"such as {min(strangers)}"
        )
    return [size for _, size in sorted(sizes.items()) if size.peaks_mib]


def _model_sizes(nodes: Iterable[Node]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for card in (card for node in nodes for card in node.cards):
        sizes[card.model] = min(sizes.get(card.model, card.memory_mib), card.memory_mib)
    return sizes


def _shrinks(snapshot: Snapshot, size: Size, models: dict[str, int]) -> bool:
    """Whether each pod has one container on one card, and has more of it than it needs."""
    asks: set[Ask] = set()
    amounts_mib = []
    for pod in size.pods:
        if pod.request is None or len(pod.request.shape.asks) != 1:
            return False
        (ask,), accepted = pod.request.shape.asks, pod.request.shape.cards
        grants = pod.bound.grants if pod.bound else ()
        if ask.count != 1 or ask.mig or any(each.mig for each in grants):
            return False
        largest_mib = max((n for m, n in models.items() if accepted.accepts_model(m)), default=0)
        amounts_mib.append(grants[0].memory_mib if grants else ask.memory_on(largest_mib))
        asks.add(ask)
    if len({ask.container for ask in asks}) > 1 or size.memory_mib >= min(amounts_mib):
        return False
    size.container, size.from_mib = next(iter(asks)).container, max(amounts_mib)
    size.compute = max(0 if ask.exclusive else ask.compute for ask in asks)
    return True


def _shrink(snapshot: Snapshot, pod: PodState, size: Size) -> None:
    assert pod.request is not None
    shape, amounts = pod.request.shape, {"memory_mib": size.memory_mib, "compute": size.compute}
    ask = replace(shape.asks[0], **amounts)
    pod.request = replace(pod.request, shape=replace(shape, asks=(ask,), foreign=()))
    if pod.bound:
        grants = tuple(replace(grant, **amounts) for grant in pod.bound.grants)
        snapshot.state.set_binding(pod.uid, replace(pod.bound, grants=grants))


def _keep_off_small_cards(size: Size, models: dict[str, int]) -> None:
    """A request for a whole card does not say how large, but the data does."""
    peak_mib = max(size.peaks_mib.values())
    for pod in size.pods:
        if pod.request and any(
            ask.memory_mib is None and not ask.mig for ask in pod.request.shape.asks
        ):
            shape = pod.request.shape
            accepted = [model for model in models if shape.cards.accepts_model(model)]
            large = tuple(model for model in accepted if not 0 < models[model] < peak_mib)
            if large and len(large) < len(accepted):
                cards: CardFilter = replace(
                    shape.cards, models=large, excluded_models=(), matching="exact"
                )
                pod.request = replace(pod.request, shape=replace(shape, cards=cards))
