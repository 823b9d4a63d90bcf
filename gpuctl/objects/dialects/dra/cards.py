"""A node's cards, from the devices that NVIDIA's DRA driver publishes for it.

https://github.com/NVIDIA/k8s-dra-driver-gpu/blob/main/cmd/gpu-kubelet-plugin/deviceinfo.go
"""

import re
from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.constraints import BARRING_EFFECTS
from gpuctl.core.model.inventory import Card, Mig, MigProfile, MigSlice, Node
from gpuctl.errors import InputError
from gpuctl.objects.dialects import precut
from gpuctl.objects.dialects.base import MAX_CARDS, Context, numbered
from gpuctl.objects.dialects.dra.cluster import Cluster
from gpuctl.objects.dialects.dra.objects import Device
from gpuctl.objects.dialects.labels import Described, describe

_Pooled = tuple[str, Device]


class Place(Struct):
    """Where one device is."""

    card: Card
    mig: MigSlice | None = None


def card_key(node: str, device: Device) -> str:
    """The UUID of the device's card."""
    named = device.text("parentUUID") or device.text("uuid")
    return named or numbered(node, index_of(device.name) or 0)


def index_of(device_name: str) -> int | None:
    found = re.match("gpu-([0-9]{1,3})(-|$)", device_name)
    return int(found[1]) if found else None


def read_cards(host: Node, cluster: Cluster, context: Context) -> dict[tuple[str, str], Place]:
    """The place of each of the node's devices, by its pool and name."""
    by_card: dict[str, list[_Pooled]] = defaultdict(list)
    for pool, device in cluster.by_node.get(host.name, ()):
        by_card[card_key(host.name, device)].append((pool, device))
    if len(by_card) > MAX_CARDS:
        raise InputError(f"it would have {len(by_card)} cards; gpuctl reads at most {MAX_CARDS}")
    indexes = [
        min((i for _, d in each if (i := index_of(d.name)) is not None), default=None)
        for each in by_card.values()
    ]
    numbered_well = None not in indexes and len(set(indexes)) == len(indexes)
    places: dict[tuple[str, str], Place] = {}
    for position, (uuid, devices) in enumerate(by_card.items()):
        described = describe(host, devices[0][1].text("productName"))
        index = indexes[position] if numbered_well else position
        blank = replace(described.cards(host.name, 1)[0], uuid=uuid, index=index or 0)
        slices = [each for each in devices if each[1].text("type") == "mig"]
        wholes = [each for each in devices if each[1].text("type") != "mig"]
        is_cut = any((pool, device.name) in cluster.allocated for pool, device in slices)
        if wholes and slices:
            context.warnings.append(
                f"Node {host.name}: the DRA driver cuts MIG slices on demand here; a card that has "
                "none is counted as whole, so slices may fit where the report says they do not"
            )
        if wholes and not is_cut:
            card = _whole(blank, wholes, cluster)
            places |= {(pool, device.name): Place(card) for pool, device in wholes}
        else:
            places |= _cut(blank, slices, described, cluster)
    return places


def _fault(pooled: _Pooled, cluster: Cluster) -> str:
    """Why no pod of the input can have the device."""
    pool, device = pooled
    claim = cluster.allocated.get((pool, device.name))
    if claim and not cluster.users.get(claim):
        return f"ResourceClaim {claim} holds it, and no pod in the input uses that claim"
    taint = next((each for each in device.taints if each.effect in BARRING_EFFECTS), None)
    return f"it has the taint {taint.key}" if taint else ""


def _whole(blank: Card, devices: list[_Pooled], cluster: Cluster) -> Card:
    """A card may be listed twice: for containers, and to be passed through to a machine."""
    if memory_mib := max(device.memory_mib for _, device in devices):
        blank = replace(blank, memory_mib=memory_mib, reserved_mib=0, inferred=False)
        blank = replace(blank, memory_source="its ResourceSlice")
    fault = next(filter(None, (_fault(each, cluster) for each in devices)), "")
    is_held = fault.startswith("ResourceClaim")
    return replace(blank, healthy=is_held or not fault, disabled=is_held, fault=fault)


def _cut(
    blank: Card, devices: list[_Pooled], described: Described, cluster: Cluster
) -> dict[tuple[str, str], Place]:
    usual: dict[str, MigProfile] = {}
    slices: dict[tuple[str, str], MigSlice] = {}
    occupied, placed = [], all(device.memory_slices for _, device in devices)
    for position, (pool, device) in enumerate(devices):
        name, span = device.text("profile"), device.memory_slices if placed else [position]
        usual[name] = precut.profile_of(name, described, device.memory_mib)
        slices[pool, device.name] = MigSlice(name, span[0], len(span))
        occupied += [slices[pool, device.name]] if _fault((pool, device), cluster) else []
    profiles = []
    for name, profile in usual.items():
        own = sorted({each for each in slices.values() if each.profile == name})
        most = min(len(own), profile.max_count) if "+me" in name else len(own)
        starts = tuple(each.start for each in own)
        profiles.append(replace(profile, size=own[0].size, starts=starts, max_count=most))
    card = replace(
        blank,
        mig=Mig(tuple(profiles), tuple(occupied), precut.compute_slices(described)),
        memory_mib=blank.memory_mib or sum(each.memory_mib * each.max_count for each in profiles),
        memory_source=blank.memory_source or "the sum of its slices",
        enforcement="mig",
    )
    return {key: Place(card, each) for key, each in slices.items()}
