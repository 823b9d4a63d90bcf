"""NVIDIA's device plugin, and the clouds' builds of it. They record nothing on pods."""

from collections.abc import Collection

from msgspec.structs import replace

from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import AUTO_PROFILE, Ask
from gpuctl.errors import InputError
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects import precut, replica_limits
from gpuctl.objects.dialects.base import (
    Context,
    Dialect,
    Meaning,
    allocatable,
    capacity,
    count,
    limited,
    with_dead,
)
from gpuctl.objects.dialects.labels import Described, describe
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

GPU, SHARED_GPU, MIG_PREFIX = "nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-"

# What `nvidia.com/gpu` stands for differs from node to node.
WHOLE = "nvidia"
TIME_SLICED = "nvidia-time-sliced"
RENAMED = "nvidia-shared"
WHOLE_AND_RENAMED = "nvidia-whole-and-shared"
MIG_SINGLE = "nvidia-mig-single"
MPS = "nvidia-mps"

_MOST_REPLICAS = 1024
_MIXED_FAULT = "the MIG slices there differ, which the strategy `single` does not allow"
_GKE = "cloud.google.com/gke-"


def _replica(ask: Ask) -> Ask:
    return replace(ask, memory_mib=0, compute=0, distinct=False)


def slice_ask(ask: Ask, profile: str) -> Ask:
    return replace(ask, mig=profile, memory_mib=0, compute=0)


class Nvidia(Dialect):
    def prepare(self, context: Context) -> None:
        replica_limits.read_settings(context)

    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        found: list[tuple[str, Ask]] = []
        for blank, amounts in limited(pod, GPU, MIG_PREFIX):
            ours = [n for n in amounts if n in (GPU, SHARED_GPU) or n.startswith(MIG_PREFIX)]
            named = [name for name in ours if count(amounts, name, MAX_COUNT)]
            if len(named) > 1:
                raise InputError(
                    f"container {blank.container} asks for both {named[0]} and {named[1]}; keep one"
                )
            found += [(name, replace(blank, count=count(amounts, name))) for name in named]
        if not found:
            return None
        if any(ask.count > 1 for _, ask in found) and not pod.spec.node_name:
            replica_limits.warn_if_unsure(pod, context)

        def on(**ways: str) -> tuple[Ask, ...]:
            """The asks where each resource works in the given way; () if one is absent."""
            asks = []
            for name, ask in found:
                way = ways.get("gpu" if name == GPU else "shared")
                if name.startswith(MIG_PREFIX):
                    asks.append(slice_ask(ask, precut.profile_name(name.removeprefix(MIG_PREFIX))))
                elif way is None:
                    return ()
                else:
                    sliced = slice_ask(ask, AUTO_PROFILE)
                    asks.append({"whole": ask, "replica": _replica(ask), "slice": sliced}[way])
            return tuple(asks)

        foreign = {
            WHOLE: on(gpu="whole"),
            TIME_SLICED: on(gpu="replica"),
            RENAMED: on(shared="replica"),
            WHOLE_AND_RENAMED: on(gpu="whole", shared="replica"),
        }
        kinds = {name for name, _ in found}
        if kinds == {GPU}:
            foreign |= {MIG_SINGLE: on(gpu="slice"), "hami": on(gpu="whole")}
        elif kinds == {SHARED_GPU}:
            foreign[f"{MIG_SINGLE}-shared"] = on(shared="slice")
        elif kinds.isdisjoint((GPU, SHARED_GPU)):
            foreign["instaslice"] = on()
        pairs = tuple((system, asks) for system, asks in foreign.items() if asks)
        return Meaning(on(gpu="whole", shared="replica"), pairs)

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        return plugin_node(host, raw, describe(host), context)


def plugin_node(host: Node, raw: NodeObject, described: Described, context: Context) -> Node | None:
    labels = host.labels
    units = {name: capacity(raw, name) for name in (GPU, SHARED_GPU)}
    labelled = count(labels, "nvidia.com/gpu.count")
    replicas = count(labels, "nvidia.com/gpu.replicas", _MOST_REPLICAS)
    replicas = max(replicas, count(labels, f"{_GKE}max-shared-clients-per-gpu", _MOST_REPLICAS), 1)
    product = labels.get("nvidia.com/gpu.product", "").removesuffix("-SHARED")
    single = product.partition("-MIG-")[2] or labels.get(f"{_GKE}gpu-partition-size", "")
    if single and single != "INVALID":
        resource = SHARED_GPU if units[SHARED_GPU] else GPU
        memory_mib = count(labels, "nvidia.com/gpu.memory") if "-MIG-" in product else 0
        advertised = {resource: (precut.profile_name(single), replicas, memory_mib)}
        if units[resource]:
            sliced = _precut_cards(host, raw, described, advertised, 0, 0)
            system = f"{MIG_SINGLE}-shared" if resource == SHARED_GPU else MIG_SINGLE
            node = replace(host, cards=sliced, system=system)
            return _with_sharing_rules(node, replicas, context)
        labelled = 0
    elif single and not any(units.values()):
        context.warnings.append(
            f"Node {host.name} is labelled MIG-INVALID, so it offers no card: {_MIXED_FAULT}; "
            "cut all its cards alike, or use the strategy `mixed`"
        )
        cards = described.cards(host.name, described.count)
        dead = tuple(replace(card, healthy=False, fault=_MIXED_FAULT) for card in cards)
        return replace(host, cards=dead, system=WHOLE)

    advertised = {}
    for name in sorted(raw.status.capacity | raw.status.allocatable):
        if name.startswith(MIG_PREFIX) and capacity(raw, name):
            stem = name.removesuffix(".shared")
            advertised[name] = (
                precut.profile_name(name.removeprefix(MIG_PREFIX)),
                count(labels, f"{stem}.replicas", _MOST_REPLICAS) or 1,
                count(labels, f"{stem}.memory"),
            )
    physical = labelled or described.count
    if not (any(units.values()) or advertised or physical):
        return None

    resource = SHARED_GPU if units[SHARED_GPU] else GPU
    # Feature discovery labels one model, and counts only the cards of that model.
    mixed = (
        0 < labelled < units[GPU]
        and not (described.count or advertised or units[SHARED_GPU])
        and (replicas, labels.get(replica_limits.STRATEGY)) == (1, "none")
    )
    if mixed:
        context.warnings.append(
            f"Node {host.name} offers {units[GPU]} of {GPU}, and its labels describe {labelled}; "
            "the others are taken for whole cards of another model, not for replicas"
        )
    elif (
        physical
        and not advertised
        and units[resource] > physical
        and units[resource] % physical == 0
    ):
        replicas = units[resource] // physical  # capacity is newer than any label
    elif resource == GPU and units[GPU] == physical:
        replicas = 1
    beside = units[GPU] if resource == SHARED_GPU else 0
    uncut = beside + -(-units[resource] // replicas)
    if not advertised:
        uncut = max(uncut, physical)
    cards = described.cards(host.name, uncut, slots=replicas)
    if mixed:
        cards[labelled:] = Described().cards(host.name, uncut, slots=1)[labelled:]
    working = beside + -(-allocatable(raw, resource) // replicas)
    if not (raw.status.capacity or raw.status.allocatable):  # written by hand
        working = uncut
    elif not working and not advertised:
        context.warnings.append(
            f"Node {host.name} has cards by its labels, but no device plugin offers them; "
            "they count as out of service"
        )
    if beside:
        context.warnings.append(
            f"Node {host.name} offers both {GPU} and {SHARED_GPU}; the input does not say which "
            "cards are which, so placements there are approximate"
        )
    system = WHOLE if replicas == 1 else TIME_SLICED
    system = (WHOLE_AND_RENAMED if beside else RENAMED) if resource == SHARED_GPU else system
    sliced = _precut_cards(host, raw, described, advertised, uncut, physical - uncut)
    node = replace(host, cards=(*with_dead(cards, working, resource), *sliced), system=system)
    shared_profiles = [name for name, copies, _ in advertised.values() if copies > 1]
    return _with_sharing_rules(node, replicas, context, shared_profiles)


def _with_sharing_rules(
    node: Node, replicas: int, context: Context, shared_profiles: Collection[str] = ()
) -> Node:
    """The node, with what its plugin makes of a request for replicas of a card or of a slice.

    An MPS replica is a hard part of its card, and some plugins refuse a second replica.
    """
    if not node.cards or (replicas == 1 and not shared_profiles):
        return node
    is_mps, several = replica_limits.is_mps(node), replica_limits.allows_several(node, context)
    if several is None:
        replica_limits.note_unsure(node, context)
    memory_mib = node.cards[0].memory_mib // replicas if is_mps else 0
    compute = FULL_COMPUTE // replicas if is_mps else 0

    def adjust(ask: Ask) -> Ask | None:
        is_replica = replicas > 1 and (not ask.distinct or ask.mig == AUTO_PROFILE)
        if not is_replica and ask.mig not in shared_profiles:
            return ask
        if ask.count > 1 and several is False:
            context.warnings.append(
                f"the device plugin of shared cards fails a container that asks for {ask.count} "
                "replicas, so such pods are kept off those nodes; ask for 1"
            )
            return None
        return ask if ask.mig else replace(ask, memory_mib=memory_mib, compute=compute)

    terms = (node.system, memory_mib, compute, several, replicas > 1, *shared_profiles)
    system = f"{MPS if is_mps else node.system} {'/'.join(map(str, terms))}"
    context.vary(system, node.system, adjust)
    return replace(node, system=system)


def _precut_cards(
    host: Node,
    raw: NodeObject,
    described: Described,
    advertised: dict[str, tuple[str, int, int]],
    first_index: int,
    least_cards: int,
) -> tuple[Card, ...]:
    """The node's cards that are cut into slices.

    `advertised` has each resource's profile, replicas and labelled memory.
    """
    if not advertised:
        return ()
    profiles, slices, replicas, missing = {}, {}, {}, {}
    for resource, (name, copies, memory_mib) in advertised.items():
        profiles[name] = precut.profile_of(name, described, memory_mib)
        slices[profiles[name]] = -(-capacity(raw, resource) // copies)
        replicas[name] = copies
        missing[name] = slices[profiles[name]] * copies - allocatable(raw, resource)
    layouts = precut.layouts(slices, max(least_cards, 0))
    cards = described.cards(host.name, first_index + len(layouts))[first_index:]
    return tuple(
        precut.cut(card, layout, profiles, replicas, missing, described)
        for card, layout in zip(cards, layouts, strict=True)
    )
