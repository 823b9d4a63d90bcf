"""HAMi. Its amounts are per card, and its bookings are in a pod annotation.

https://github.com/Project-HAMi/HAMi/blob/master/pkg/device/nvidia/device.go
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.request import Ask, CardFilter
from gpuctl.hardware.models import models_named
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects import nvidia
from gpuctl.objects.dialects.base import (
    MAX_MIB,
    Context,
    Dialect,
    Held,
    Meaning,
    allocatable,
    capacity,
    count,
    limited,
    listed,
)
from gpuctl.objects.dialects.registered import Device, cards_of, read_devices, read_grants
from gpuctl.objects.meta import Wire
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.objects.quantity import Quantity

SYSTEM = "hami"
SETTINGS = ("hami.io", "device-config.yaml")
"""Where a `Context` has the `nvidia` section of that file of HAMi's ConfigMap, as a `spec`."""

_REGISTER, _ALLOCATED = "hami.io/node-nvidia-register", "hami.io/vgpu-devices-allocated"
_CORDON = "hami.io/device-cordon"
_NUMA, _MODE = "nvidia.com/numa-bind", "nvidia.com/vgpu-mode"
_CARD_POLICY = "hami.io/gpu-scheduler-policy"
_FILTERS = tuple(
    f"nvidia.com/{n}" for n in ("use-gputype", "nouse-gputype", "use-gpuuuid", "nouse-gpuuuid")
)
_MODES = ("hami-core", "mig", "mps")
_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # Go's ParseBool
_Amount = Annotated[int, Meta(ge=0, le=MAX_MIB)]


class _Settings(Wire):
    resource_count_name: str = nvidia.GPU
    resource_memory_name: str = "nvidia.com/gpumem"
    resource_memory_percentage_name: str = "nvidia.com/gpumem-percentage"
    resource_core_name: str = "nvidia.com/gpucores"
    default_memory: _Amount = 0
    default_cores: _Amount = 0
    memory_factor: Annotated[int, Meta(ge=0, le=2**20)] = 1

    @property
    def sizes(self) -> tuple[str, str, str]:
        percentage = self.resource_memory_percentage_name
        return self.resource_memory_name, percentage, self.resource_core_name


def are_settings(section: Mapping[str, object]) -> bool:
    """Whether a section is HAMi's. Volcano's vGPU has a file of the same name and form."""
    return not str(section.get("resourceCountName")).startswith("volcano.sh/")


class _Cluster:
    def __init__(self, context: Context) -> None:
        self.settings = _Settings()
        for settings in context.read(*SETTINGS, _Settings).values():
            self.settings = settings
        self.count_names = {self.settings.resource_count_name: None}
        """Nodes add the names that they offer their cards under."""
        self.cores: dict[str, int] = {}
        """What a card offers, by `Node.system`."""


class Hami(Dialect):
    def prepare(self, context: Context) -> None:
        context.once(SYSTEM, _Cluster)

    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        cluster, annotations = context.once(SYSTEM, _Cluster), pod.metadata.annotations
        settings, same_numa = cluster.settings, annotations.get(_NUMA) in _TRUE
        alone = "mutex" in listed(annotations.get(_CARD_POLICY, ""))
        asks, resources, own_syntax = [], set(), False
        for blank, amounts in limited(pod, *cluster.count_names, *filter(None, settings.sizes)):
            sized = any(name in amounts for name in settings.sizes)
            name = next((each for each in cluster.count_names if each in amounts), None)
            if cards := count(amounts, name, MAX_COUNT) if name else int(sized):
                ask = _sized(replace(blank, count=cards, same_numa=same_numa), amounts, settings)
                asks.append(replace(ask, compute=FULL_COMPUTE) if alone else ask)
                resources |= {name} if name else set()
                own_syntax |= sized or name != nvidia.GPU
        if not asks:
            return None
        wanted = [listed(annotations.get(key, "")) for key in _FILTERS]
        if not (own_syntax or same_numa or _MODE in annotations or any(wanted)):
            return _with_defaults(pod, tuple(asks), context) if settings.default_memory else None
        if alone and not pod.spec.node_name:
            context.warnings.append(
                f"{pod.key}: HAMi's policy mutex is read as a card to itself, though HAMi would "
                "let later pods join it"
            )
        modes = [m for m in _MODES if m in annotations[_MODE]] if _MODE in annotations else [""]
        systems = (
            _system(name, mode) for name in resources or cluster.count_names for mode in modes
        )
        spreads = annotations.get("hami.io/node-scheduler-policy") == "spread"
        renamed = {*resources, *settings.sizes} - {nvidia.GPU, *_Settings().sizes}
        return Meaning(
            tuple(asks),
            tuple((system, tuple(asks)) for system in sorted(systems)),
            CardFilter(
                models=wanted[0],
                excluded_models=wanted[1],
                matching="substring",
                uuids=wanted[2],
                excluded_uuids=wanted[3],
            ),
            "spread" if spreads else None,
            read=frozenset(renamed),
            untranslated="HAMi under other names" if renamed else "",
        )

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        annotations = raw.metadata.annotations
        devices = read_devices(annotations.get(_REGISTER, ""), _REGISTER, Device.__struct_fields__)
        if not devices:
            return None
        cluster, slots = context.once(SYSTEM, _Cluster), sum(each.count for each in devices)
        resource = _count_name(raw, slots, cluster.settings.resource_count_name)
        # HAMi leaves the annotation behind when NVIDIA's plugin takes the node back.
        if resource == nvidia.GPU and capacity(raw, resource) == len(devices) < slots:
            return None
        offered = resource not in raw.status.allocatable or allocatable(raw, resource) > 0
        cordoned = listed(annotations.get(_CORDON, ""))
        cards = tuple(
            replace(card, disabled=True, fault=f"it is listed in {_CORDON}")
            if card.uuid in cordoned and card.healthy
            else card
            for card in cards_of(devices, _REGISTER, "HAMi", offered=offered)
        )
        mode, cores = devices[0].mode or _MODES[0], devices[0].devcore or FULL_COMPUTE
        system = _system(
            resource, "" if (mode, cores) == (_MODES[0], FULL_COMPUTE) else f"{mode}/{cores}"
        )
        cluster.count_names[resource], cluster.cores[system] = None, cores

        def adjust(ask: Ask) -> Ask | None:
            return (
                replace(ask, compute=_percent(ask.compute, cores)) if ask.compute <= cores else None
            )

        context.vary(system, _system(resource, ""), adjust)
        context.vary(system, _system(resource, mode), adjust)
        context.warnings += [f"Node {host.name}: {each}" for each in _caveats(host, devices)]
        return replace(host, cards=cards, system=system)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        text = pod.metadata.annotations.get(_ALLOCATED)
        if not text or not pod.spec.node_name:
            return None
        parts = text.removesuffix(";").split(";")
        containers = list(pod.containers())
        if len(parts) < len(containers):  # before 2.9, init containers are not listed
            containers = containers[len(pod.spec.init_containers) :]
        cores = context.once(SYSTEM, _Cluster).cores.get(node.system if node else "", FULL_COMPUTE)
        grants = tuple(
            replace(grant, compute=_percent(min(grant.compute, FULL_COMPUTE), cores))
            for grant in read_grants(parts, _ALLOCATED, containers)
        )
        return Held(pod.spec.node_name, grants) if grants else None


def _sized(ask: Ask, amounts: Mapping[str, Quantity], settings: _Settings) -> Ask:
    memory, percentage, cores = settings.sizes
    memory_mib = min(count(amounts, memory) * max(settings.memory_factor, 1), MAX_MIB)
    percent = count(amounts, percentage, 100)
    if cores in amounts:
        compute = count(amounts, cores)
    else:  # its webhook makes a request for all the memory exclusive
        whole = not memory_mib and percent in (0, 100)
        compute = FULL_COMPUTE if whole else settings.default_cores
    if not memory_mib and not percent:
        memory_mib = settings.default_memory
    return replace(
        ask,
        memory_mib=memory_mib or None,
        memory_percent=percent or 100,
        compute=min(compute, FULL_COMPUTE),
    )


def _with_defaults(pod: Pod, asks: tuple[Ask, ...], context: Context) -> Meaning | None:
    """A plain request, which has HAMi's default size on HAMi's nodes alone."""
    plain = nvidia.Nvidia().meaning(pod, context)
    return plain and replace(plain, foreign=tuple((dict(plain.foreign) | {SYSTEM: asks}).items()))


def _system(resource: str, detail: str) -> str:
    return " ".join(filter(None, (SYSTEM, "" if resource == nvidia.GPU else resource, detail)))


def _percent(cores: int, of_cores: int) -> int:
    """Cores as a percent of a card.

    Rounded down, so that the pods that fill a scaled card exactly still fit it.
    """
    return min(max(cores * FULL_COMPUTE // of_cores, min(cores, 1)), FULL_COMPUTE)


def _count_name(raw: NodeObject, slots: int, configured: str) -> str:
    """The plugin offers one unit for each slot, under whichever name it was given."""
    if capacity(raw, configured) > slots // 2 and slots:
        return configured
    amounts = raw.status.allocatable | raw.status.capacity
    named = (n for n, v in sorted(amounts.items()) if "gpu" in n.lower() and str(v) == str(slots))
    return next(named, configured)


def _caveats(host: Node, devices: Sequence[Device]) -> list[str]:
    first, caveats = devices[0], []
    if any(device.mode == "mig" for device in devices):
        caveats.append("HAMi's MIG mode is read as plain shares, without its templates")
    if first.devcore not in (0, FULL_COMPUTE):
        caveats.append(
            f"HAMi offers {first.devcore} cores a card here, so compute is shown as a whole "
            "percent of that, rounded down"
        )
    alike = all(device.type == first.type for device in devices)
    labelled_mib = count(host.labels, "nvidia.com/gpu.memory") if alike else 0
    for device in devices:
        known_mib = max((model.total_mib for model in models_named(device.model)), default=0)
        real_mib = labelled_mib or known_mib
        if real_mib and device.devmem > real_mib * 1.08 and device.mode != "mig":  # ECC takes 6%
            caveats.append(
                f"HAMi oversubscribes memory here: it offers {device.devmem} MiB of a card that "
                f"has {real_mib}, so pods that fit may run out of it"
            )
    return caveats
