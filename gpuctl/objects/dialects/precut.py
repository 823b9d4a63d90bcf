"""Cards that an operator has cut into MIG slices, rebuilt from the slices that a node advertises.

Each card offers exactly its slices, each at one place, so the allocator cannot cut it differently.
"""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuctl.core.model.inventory import Card, Mig, MigProfile, MigSlice
from gpuctl.core.model.mig import open_places
from gpuctl.errors import InputError
from gpuctl.objects.dialects.base import MAX_CARDS
from gpuctl.objects.dialects.labels import Described
from gpuctl.text import quoted

_COMPUTE_SLICES = 7


def profile_name(resource_suffix: str) -> str:
    """The profile that a resource's name ends in: ``1g.5gb.me`` stands for ``1g.5gb+me``."""
    return re.sub(r"(?<=gb)\.", "+", resource_suffix.removesuffix(".shared"), count=1)


def profile_of(name: str, described: Described, memory_mib: int = 0) -> MigProfile:
    known = described.known.mig_profiles if described.known else ()
    if profile := next((each for each in known if each.name == name), None):
        return replace(profile, memory_mib=memory_mib or profile.memory_mib)
    parts = re.match(r"(?:([1-8])c\.)?([1-8])g\.([0-9]{1,3})gb", name)
    if parts is None:
        raise InputError(f"{quoted(name)} is not a MIG profile; write one such as 1g.10gb")
    compute = int(parts[1] or parts[2])
    memory_mib = memory_mib or int(parts[3]) * 1024 * compute // int(parts[2])
    most = max(_COMPUTE_SLICES // compute, 1)
    return MigProfile(name, memory_mib, compute, compute, tuple(range(8 - compute + 1)), most)


def compute_slices(described: Described) -> int:
    """How many a whole card of that model has."""
    known = described.known.mig_profiles if described.known else ()
    return max((each.compute_slices for each in known), default=_COMPUTE_SLICES)


def layouts(slices: Mapping[MigProfile, int], least_cards: int) -> list[list[MigSlice]]:
    """The slices of each card: equal cards if that is possible, else largest first."""
    profiles = sorted(slices, key=lambda each: (-each.size, -each.compute_slices, each.name))
    if sum(slices.values()) > MAX_CARDS * _COMPUTE_SLICES:
        raise InputError(f"it advertises more MIG slices than {MAX_CARDS} cards can hold")
    if least_cards and all(number % least_cards == 0 for number in slices.values()):
        each_card = [p for p in profiles for _ in range(slices[p] // least_cards)]
        if len(each_card) <= _COMPUTE_SLICES and (layout := _lay_out(each_card)):
            return [layout] * least_cards
    cards: list[list[MigProfile]] = []
    for profile in profiles:
        open_cards = list(cards)
        for _ in range(slices[profile]):
            while open_cards and not _lay_out([*open_cards[0], profile]):
                del open_cards[0]
            if not open_cards:
                cards.append([])
                open_cards.append(cards[-1])
            open_cards[0].append(profile)
    return [_lay_out(card) or [] for card in cards] + [[]] * (least_cards - len(cards))


def _lay_out(
    profiles: Sequence[MigProfile], used: tuple[MigSlice, ...] = ()
) -> list[MigSlice] | None:
    if len(used) == len(profiles):
        return list(used)
    if sum(each.compute_slices for each in profiles) > max(_COMPUTE_SLICES, profiles[0].size):
        return None
    profile = profiles[len(used)]
    after = max((each.start for each in used if each.profile == profile.name), default=-1)
    for place in open_places(profile, used):
        if place.start > after and (layout := _lay_out(profiles, (*used, place))):
            return layout
    return None


def cut(
    card: Card,
    layout: Sequence[MigSlice],
    profiles: Mapping[str, MigProfile],
    replicas: Mapping[str, int],
    missing: dict[str, int],
    described: Described,
) -> Card:
    """The card with exactly these slices.

    `missing` counts the units that are not allocatable, and is used up card by card.

    A time-sliced slice becomes one place for each replica, with its part of the memory.
    """
    shared = any(replicas[each.profile] > 1 for each in layout)
    if shared:
        names = [each.profile for each in layout for _ in range(replicas[each.profile])]
        layout = [MigSlice(name, start, 1) for start, name in enumerate(names)]
    offered, occupied = [], []
    for name in dict.fromkeys(each.profile for each in layout):
        places = [each for each in layout if each.profile == name]
        dead = min(missing.get(name, 0), len(places))
        missing[name] = missing.get(name, 0) - dead
        occupied += places[:dead]
        offered.append(
            replace(
                profiles[name],
                memory_mib=profiles[name].memory_mib // replicas[name],
                size=places[0].size,
                starts=tuple(each.start for each in places),
                max_count=len(places),
            )
        )
    total = max(sum(p.compute_slices * p.max_count for p in offered), compute_slices(described))
    memory_mib = sum(p.memory_mib * p.max_count for p in offered)
    return replace(
        card,
        mig=Mig(tuple(offered), tuple(occupied), total),
        memory_mib=max(card.memory_mib, memory_mib),
        memory_source=card.memory_source or "the sum of its slices",
        slots=max(len(layout), 1),
        enforcement="" if shared else "mig",
    )
