"""A node's cards as DRA devices: what a claim's selectors see, and what ResourceSlices show.

The slices are a mirror. With the claims that `serve` allocates they tell autoscalers what is free,
and nothing is ever booked through them.
"""

import enum
import hashlib
import re
from collections.abc import Iterator, Sequence

import msgspec

from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Mig, MigProfile, MigSlice, Node
from gpuctl.core.model.request import model_matches
from gpuctl.hardware.models import models_named
from gpuctl.objects import names
from gpuctl.objects.meta import Json

API_VERSION = "resource.k8s.io/v1"
DRIVER = names.GROUP
"""Also the name of the DeviceClass."""
MEMORY, COMPUTE = "memory", "compute"
_MOST_DEVICES, _LONGEST_VALUE = 64, 64
_LONGEST_CARD_NAME = 44  # leaves room for a profile and a start, within a DNS label


class Counters(enum.Enum):
    """Where an API server wants the counters by which a card's MIG slices exclude each other."""

    NOWHERE = enum.auto()
    WITH_DEVICES = enum.auto()
    """As 1.34 does."""
    APART = enum.auto()


def device_name(uuid: str, place: MigSlice | None = None) -> str:
    if place is None:
        return _label(uuid)[:63].strip("-")
    return f"{_label(uuid)[:_LONGEST_CARD_NAME]}-{_label(place.profile)[:15]}-{place.start}"


def short_name(model: str) -> str:
    """``A100`` for any A100. A model that gpuctl does not know has only its full name."""
    chips = (each.chip.upper() for each in models_named(model))
    return next((chip for chip in chips if model_matches(chip, model)), model)


def describe(model: str, memory_mib: int, profile: MigProfile | None = None) -> Json:
    """The attributes and capacities of a card, or of one kind of slice of it."""
    attributes = {
        "model": short_name(model),
        "productName": model,
        "type": "mig" if profile else "gpu",
        "profile": profile.name if profile else "",
    }
    return {
        "allowMultipleAllocations": profile is None,
        "attributes": {key: {"string": text[:_LONGEST_VALUE]} for key, text in attributes.items()},
        "capacity": {
            MEMORY: {"value": f"{profile.memory_mib if profile else memory_mib}Mi"},
            COMPUTE: {"value": str(FULL_COMPUTE)},
        },
    }


def mirror_of(node: Node, counters: Counters) -> dict[str, Json]:
    """By name, the specs of a node's slices, but for their pool. Other cards give other names."""
    cards = [
        c for c in node.cards if node.cards_ready and c.by_dra and c.healthy and not c.disabled
    ]
    whole = [_whole(card) for card in cards if card.mig is None]
    parts: list[Json] = [
        {"devices": whole[first : first + _MOST_DEVICES]}
        for first in range(0, len(whole), _MOST_DEVICES)
    ]
    for card in cards:
        if card.mig and counters is not Counters.NOWHERE:
            parts += cut_card(card, card.mig, counters)
    digest = hashlib.sha256(msgspec.json.encode((node.name, parts))).hexdigest()[:12]
    stem = f"{node.name[:200].rstrip('.-')}-gpuctl-{digest}"
    return {f"{stem}-{number}": part for number, part in enumerate(parts)}


def cut_card(card: Card, mig: Mig, counters: Counters) -> list[Json]:
    """One device for each profile and start, and one counter for each memory slot."""
    name, devices, totals = device_name(card.uuid), [], dict[str, int]()
    for profile, place in _free_places(mig):
        taken = {f"slot-{slot}": 1 for slot in _slots(place)}
        totals |= taken
        if profile.max_count < len(profile.starts):
            taken[_label(profile.name)], totals[_label(profile.name)] = 1, profile.max_count
        device = describe(card.model, card.memory_mib, profile)
        device["capacity"][COMPUTE]["value"] = str(mig.compute_of(profile))
        device["consumesCounters"] = [{"counterSet": name, "counters": _amounts(taken)}]
        devices.append({"name": device_name(card.uuid, place), **device})
    offered = {"devices": devices[:_MOST_DEVICES]}
    shared = {"sharedCounters": [{"name": name, "counters": _amounts(totals)}]}
    if not devices:
        return []
    return [shared, offered] if counters is Counters.APART else [shared | offered]


def encode_slice(name: str, node: str, part: Json, generation: int, count: int) -> Json:
    """One of the `count` slices of a node's pool."""
    pool = {"name": node, "generation": generation, "resourceSliceCount": count}
    return {
        "apiVersion": API_VERSION,
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {"driver": DRIVER, "nodeName": node, "pool": pool, **part},
    }


def _whole(card: Card) -> Json:
    device = describe(card.model, max(card.shareable_mib, 0))
    if card.whole_only:
        device["allowMultipleAllocations"] = False
    else:
        # Else a claim for memory alone would count as taking all of the compute.
        device["capacity"][COMPUTE]["requestPolicy"] = {"default": "0", "validRange": {"min": "0"}}
    return {"name": device_name(card.uuid), **device}


def _free_places(mig: Mig) -> Iterator[tuple[MigProfile, MigSlice]]:
    occupied = {slot for each in mig.occupied for slot in _slots(each)}
    for profile in mig.profiles:
        for start in profile.starts:
            if occupied.isdisjoint(_slots(place := MigSlice(profile.name, start, profile.size))):
                yield profile, place


def _slots(place: MigSlice) -> Sequence[int]:
    return range(place.start, place.start + place.size)


def _amounts(counts: dict[str, int]) -> Json:
    return {name: {"value": str(count)} for name, count in counts.items()}


def _label(text: str) -> str:
    """As a DNS label. The profiles ``1g.24gb+me`` and ``1g.24gb-me`` must not come out alike."""
    return re.sub("[^a-z0-9]+", "-", text.lower().replace("+", "-p")).strip("-")
