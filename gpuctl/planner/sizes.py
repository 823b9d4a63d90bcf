"""One size for each workload, from the use of its pods, present and replaced."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.request import Ask, Request
from gpuctl.inputs import usage as measures
from gpuctl.inputs.usage import Usage
from gpuctl.inputs.workloads.owners import Key, workload_of
from gpuctl.objects.pods import Pod
from gpuctl.objects.ties import Tie
from gpuctl.planner.demand import Demand
from gpuctl.planner.fleet import Fleet
from gpuctl.scheduling.pods import PodState

# How many words a controller adds to its own name for a pod's.
_SUFFIXES = {"Deployment": (1, 2), "Rollout": (1, 2), "CronJob": (2,), "Pod": ()}
UNMEASURED_COMPUTE = 2
"""So much keeps a share that was not measured off a card that is busy enough already."""


@dataclass(eq=False)
class Size:
    """What the data says of one workload."""

    key: Key
    pods: list[PodState]
    peaks_mib: dict[str, int] = field(default_factory=dict)
    """By the names that the data has for its pods."""
    days: float | None = None
    busy_percent: float | None = None
    container: str = ""
    from_mib: int = 0
    memory_mib: int = 0
    compute: int = 0
    held_back: Tie | None = None

    @property
    def name(self) -> str:
        return "/".join(self.key)

    @property
    def peak_mib(self) -> int:
        return max(self.peaks_mib.values())


def measured(demand: Demand, usage: Usage) -> tuple[list[Size], list[str]]:
    """The workloads that the data knows, and the pods that it names and that are of none."""
    dump = demand.dump

    def key_of(manifest: Pod) -> Key:
        own = manifest.namespace, "Pod", manifest.metadata.name
        return workload_of(manifest, dump.workloads) or own

    sizes: dict[Key, Size] = {}
    for pod in demand.snapshot.state.pods.values():
        if pod.uses_gpu and not (
            pod.terminating or pod.belongs_to_node or pod.uid in demand.copies
        ):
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
    for name, peak_mib in usage.items():
        by_stem = (stems.get((name.rsplit("-", words)[0], words)) for words in (1, 2))
        if not (keys := owners.get(name) or next(filter(None, by_stem), [])):
            strangers.append(name)
        for size in filter(None, map(sizes.get, keys)):
            size.peaks_mib[name] = peak_mib
    found = [size for _, size in sorted(sizes.items()) if size.peaks_mib]
    for size in found:
        size.days, size.busy_percent = usage.days(size.peaks_mib), usage.busiest(size.peaks_mib)
    return found, strangers


def respect_use(
    demand: Demand, sizes: list[Size], nodes: Iterable[Node], max_busy_percent: int
) -> None:
    """Keep pods off cards that are too small for their peaks, and shares off busy cards."""
    state, models = demand.snapshot.state, _model_sizes(nodes)
    weights = {}
    for size in sizes:
        for pod in size.pods:
            _keep_off_small_cards(pod, size.peak_mib, models)
            if size.busy_percent is not None:
                weights[pod.uid] = measures.compute_weight(size.busy_percent, max_busy_percent)
    for pod in list(state.pods.values()) if weights else ():
        request, ask = pod.request, _only_ask(pod.request)
        if request is None or ask is None or ask.exclusive or request.shape.foreign:
            continue
        weight = weights.get(demand.copies.get(pod.uid, pod.uid), UNMEASURED_COMPUTE)
        if (compute := min(weight, FULL_COMPUTE - 1)) > ask.compute:
            demand.real_compute[pod.uid] = ask.compute
            pod.request = replace(
                request, shape=replace(request.shape, asks=(replace(ask, compute=compute),))
            )
            if pod.bound:
                state.set_binding(pod.uid, with_compute(pod.bound, compute))


def with_compute(booking: Booking, compute: int) -> Booking:
    return replace(booking, grants=tuple(replace(g, compute=compute) for g in booking.grants))


def shrinkable(
    fleet: Fleet, sizes: list[Size], headroom_percent: int, max_busy_percent: int
) -> list[Size]:
    """Those that have more than they need, each with its size and what holds it back, if any."""
    models, found = _model_sizes(fleet.templates.ledger.nodes()), []
    for size in sizes:
        size.memory_mib = measures.with_headroom(size.peak_mib, headroom_percent)
        if _shrinks(size, models, fleet.demand.real_compute):
            ties = (
                fleet.fixed.get(pod.uid) or (pod.uid != pod.key and not pod.bound and pod.tie)
                for pod in size.pods
            )
            size.held_back = next((tie for tie in ties if isinstance(tie, Tie)), None)
            size.held_back = size.held_back or measures.why_no_size(
                size.peak_mib, size.days, size.busy_percent, max_busy_percent
            )
            found.append(size)
    return found


def _model_sizes(nodes: Iterable[Node]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for card in (card for node in nodes for card in node.cards):
        sizes[card.model] = min(sizes.get(card.model, card.memory_mib), card.memory_mib)
    return sizes


def _only_ask(request: Request | None) -> Ask | None:
    """That of a pod with one container on one card, which is not a slice."""
    asks = request.shape.asks if request else ()
    if request and not asks:
        asks = next((each for _, each in request.shape.foreign), ())
    return asks[0] if len(asks) == 1 and asks[0].count == 1 and not asks[0].mig else None


def _shrinks(size: Size, models: Mapping[str, int], real_compute: Mapping[str, int]) -> bool:
    asks, amounts_mib, computes = set[Ask](), [], [0]
    for pod in size.pods:
        grants = pod.bound.grants if pod.bound else ()
        if pod.request is None or not (ask := _only_ask(pod.request)) or any(g.mig for g in grants):
            return False
        accepted = pod.request.shape.cards
        largest_mib = max((n for m, n in models.items() if accepted.accepts_model(m)), default=0)
        amounts_mib.append(grants[0].memory_mib if grants else ask.memory_on(largest_mib))
        asks.add(ask)
        computes.append(0 if ask.exclusive else real_compute.get(pod.uid, ask.compute))
    if len({ask.container for ask in asks}) > 1 or size.memory_mib >= min(amounts_mib):
        return False
    size.container, size.from_mib = next(iter(asks)).container, max(amounts_mib)
    size.compute = max(computes)
    return True


def shrunk(request: Request, size: Size, compute: int) -> Request:
    """The request as the patch leaves it: for a share of one of gpuctl's cards."""
    ask = _only_ask(request)
    assert ask is not None
    share = replace(ask, memory_mib=size.memory_mib, compute=compute, distinct=True)
    return replace(request, shape=replace(request.shape, asks=(share,), foreign=()))


def _keep_off_small_cards(pod: PodState, peak_mib: int, models: Mapping[str, int]) -> None:
    """A request for a whole card does not say how large, but the data does."""
    if pod.request is None or (pod.bound and not pod.bound.grants):
        return
    shape = pod.request.shape
    asks = shape.asks or next((each for _, each in shape.foreign), ())
    if any(ask.memory_mib is None and not ask.mig for ask in asks):
        small = sorted(m for m, mib in models.items() if 0 < mib < peak_mib)
        accepted = [model for model in models if shape.cards.accepts_model(model)]
        if small and not set(accepted).issubset(small):
            cards = replace(shape.cards, closed_models=tuple(small))
            pod.request = replace(pod.request, shape=replace(shape, cards=cards))
