"""A node's cards, from the devices that NVIDIA's DRA driver publishes for it.

https://github.com/NVIDIA/k8s-dra-driver-gpu/blob/main/cmd/gpu-kubelet-plugin/deviceinfo.go
"""

import math
import re
from collections import defaultdict
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.inventory import Card, Mig, MigProfile, MigSlice, Node
from gpuctl.errors import InputError
from gpuctl.objects.dialects import precut
from gpuctl.objects.dialects.base import MAX_CARDS, Context, numbered
from gpuctl.objects.dialects.dra import capacity
from gpuctl.objects.dialects.dra.cluster import Cluster, Holder
from gpuctl.objects.dialects.dra.objects import Device
from gpuctl.objects.dialects.labels import Described, describe
from gpuctl.objects.quantity import MIB, unbounded

_Pooled = tuple[str, Device]


class Place(Struct):
    """Where one device is."""

    card: Card
    device: Device
    slices: tuple[MigSlice, ...] = ()
    """For a MIG slice, its place on the card. One that is shared has a place for each tenant."""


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
        slices = [each for each in devices if each[1].is_slice]
        wholes = [each for each in devices if not each[1].is_slice]
        is_cut = any(cluster.holders.get((pool, device.name)) for pool, device in slices)
        if wholes and slices:
            context.warnings.append(
                f"Node {host.name}: the DRA driver cuts MIG slices on demand here; a card that has "
                "none is counted as whole, so slices may fit where the report says they do not"
            )
        if wholes and not is_cut:
            card = _whole(blank, wholes, cluster)
            places |= {(pool, device.name): Place(card, device) for pool, device in wholes}
        elif not wholes and any(device.allow_multiple_allocations for _, device in slices):
            places |= _cut_and_shared(blank, slices, described, cluster)
        else:
            places |= _cut(blank, slices, described, cluster)
    return places


def _unused_holders(pooled: _Pooled, cluster: Cluster) -> list[Holder]:
    """The claims on the device that no pod of the input uses, and that no booking thus shows."""
    holders = cluster.holders.get((pooled[0], pooled[1].name), ())
    return [each for each in holders if not cluster.users.get(each.key)]


def _whole(blank: Card, devices: list[_Pooled], cluster: Cluster) -> Card:
    """The card that is not cut. It may be listed twice: for containers, and to pass through."""
    card = blank
    if memory_mib := max(device.memory_mib for _, device in devices):
        card = replace(card, memory_mib=memory_mib, reserved_mib=0, inferred=False)
        card = replace(card, memory_source="its ResourceSlice")
    for pool, device in devices:
        unused = _unused_holders((pool, device), cluster)
        if device.allow_multiple_allocations and all(each.result.is_share for each in unused):
            card = _shared(card, device, unused)
        elif unused:
            fault = (
                f"ResourceClaim {unused[0].key} holds it, and no pod in the input uses that claim"
            )
            return replace(card, disabled=True, fault=fault)
    for _, device in devices:
        if taints := device.barring_taints():
            if all(map(device.barring_taints, cluster.tolerations)):
                return replace(card, healthy=False, fault=f"it has the taint {taints[0].key}")
            cluster.reserved_cards.append(card.uuid)
    return card


def _shared(card: Card, device: Device, unused: list[Holder]) -> Card:
    """The card with room for several tenants, less what these claims have taken."""
    taken: capacity.Amounts = defaultdict(Fraction)
    for holder in unused:
        for name, amount in holder.result.consumed_capacity.items():
            taken[name] += unbounded(amount)
    taken_bytes = sum(amount for name, amount in taken.items() if capacity.is_memory(name))
    return replace(
        card,
        slots=capacity.slots_of(device, taken),
        foreign_memory_mib=min(math.ceil(taken_bytes / MIB), card.memory_mib),
    )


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
        if device.barring_taints() or _unused_holders((pool, device), cluster):
            occupied.append(slices[pool, device.name])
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
    return {
        (pool, device.name): Place(card, device, (slices[pool, device.name],))
        for pool, device in devices
    }


def _cut_and_shared(
    blank: Card, devices: list[_Pooled], described: Described, cluster: Cluster
) -> dict[tuple[str, str], Place]:
    """A card whose slices are shared: each has a place for every tenant, as in time-slicing."""
    profiles: dict[str, MigProfile] = {}
    tenants: dict[str, int] = defaultdict(int)
    for pool, device in devices:
        name, holders = device.text("profile"), cluster.holders.get((pool, device.name), ())
        profiles[name] = precut.profile_of(name, described, device.memory_mib)
        tenants[name] = max(tenants[name], capacity.plain_tenants(device), len(holders))
    layout = [MigSlice(d.text("profile"), start, 1) for start, (_, d) in enumerate(devices)]
    card = precut.cut(blank, layout, profiles, tenants, {}, described)
    own: dict[tuple[str, str], tuple[MigSlice, ...]] = {}
    occupied: list[MigSlice] = []
    for pool, device in devices:
        name, first = device.text("profile"), sum(map(len, own.values()))
        places = tuple(MigSlice(name, first + number, 1) for number in range(tenants[name]))
        own[pool, device.name] = places
        holders = cluster.holders.get((pool, device.name), [])
        if device.barring_taints():
            occupied += places
        else:
            held = zip(places, holders, strict=False)
            occupied += [place for place, holder in held if not cluster.users.get(holder.key)]
    assert card.mig is not None
    card = replace(card, mig=replace(card.mig, occupied=tuple(occupied)))
    return {(pool, d.name): Place(card, d, own[pool, d.name]) for pool, d in devices}
