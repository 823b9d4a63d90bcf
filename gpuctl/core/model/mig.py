"""Where a MIG slice may go on a card, and where it does least harm."""

import functools
from collections.abc import Collection, Iterable

from gpuctl.core.model.inventory import Mig, MigProfile, MigSlice
from gpuctl.core.model.request import AUTO_PROFILE, Ask


def span(each: MigSlice) -> int:
    """The memory slices that it covers, as a bit mask."""
    return ((1 << each.size) - 1) << each.start


def is_legal(mig: Mig, each: MigSlice) -> bool:
    return any(
        (p.name, p.size) == (each.profile, each.size) and each.start in p.starts
        for p in mig.profiles
    )


def profile_for(mig: Mig, ask: Ask) -> MigProfile | None:
    """The profile that the ask means on this card, if the card has one that covers it."""
    covering = [
        p
        for p in mig.profiles
        if ask.mig in (AUTO_PROFILE, p.name)
        and p.memory_mib >= (ask.memory_mib or 0)
        and mig.compute_of(p) >= ask.compute
    ]
    return min(covering, key=_smallest_plain_first, default=None)


def _smallest_plain_first(profile: MigProfile) -> tuple[bool, int, int, int]:
    # Variants (`+me`, `1c.`) take a scarce engine or waste compute, so `auto` passes them over.
    variant = not profile.name.endswith("gb") or "c." in profile.name
    return variant, profile.size, profile.compute_slices, profile.memory_mib


def instances_left(profile: MigProfile, used: Iterable[MigSlice]) -> int:
    """How many more its `max` allows. A card's media engines go to one `+me` slice of any size."""
    if "+me" in profile.name:
        return profile.max_count - sum("+me" in each.profile for each in used)
    return profile.max_count - sum(each.profile == profile.name for each in used)


def _places(profile: MigProfile) -> list[MigSlice]:
    return [MigSlice(profile.name, start, profile.size) for start in profile.starts]


def open_places(profile: MigProfile, used: Collection[MigSlice]) -> list[MigSlice]:
    if instances_left(profile, used) <= 0:
        return []
    taken = functools.reduce(int.__or__, map(span, used), 0)
    return [place for place in _places(profile) if not span(place) & taken]


@functools.lru_cache(maxsize=1 << 14)
def capacity(profile: MigProfile, used: frozenset[MigSlice], *, any_number: bool = False) -> int:
    """How many more slices of the profile fit at once. `any_number` ignores its maximum."""
    count = _side_by_side(profile, functools.reduce(int.__or__, map(span, used), 0))
    return count if any_number else max(min(count, instances_left(profile, used)), 0)


@functools.lru_cache(maxsize=1024)
def places_inside(outer: MigProfile, inner: MigProfile) -> int:
    """How many `inner` slices fit in the place of an `outer` one, wherever that is."""
    return min((_side_by_side(inner, ~span(place)) for place in _places(outer)), default=0)


def _side_by_side(profile: MigProfile, taken: int) -> int:
    count = 0
    for place in sorted(_places(profile)):
        if not span(place) & taken:
            count, taken = count + 1, taken | span(place)
    return count


@functools.lru_cache(maxsize=1 << 14)
def _prospects(mig: Mig, used: frozenset[MigSlice]) -> int:
    """The worth of all that can still be made. Large profiles weigh most."""
    return sum(
        min(len(open_places(p, used)), max(instances_left(p, used), 0)) * p.size * p.compute_slices
        for p in mig.profiles
    )


@functools.lru_cache(maxsize=1 << 14)
def choices(
    mig: Mig, used: frozenset[MigSlice], profile: MigProfile
) -> tuple[tuple[int, MigSlice], ...]:
    """Each open place for the profile with the prospects that it destroys, least first."""
    before = _prospects(mig, used)
    found = [(before - _prospects(mig, used | {p}), p) for p in open_places(profile, used)]
    return tuple(sorted(found, key=lambda choice: (choice[0], -choice[1].start)))


def is_fragmented(mig: Mig, used: Collection[MigSlice], profile: MigProfile) -> bool:
    """Whether a card with no place for the profile has enough free memory slices all the same."""
    total = max(start + p.size for p in mig.profiles for start in (0, *p.starts))
    free = total - sum(each.size for each in used)
    return free >= profile.size and instances_left(profile, used) > 0


def obstacles(profile: MigProfile, used: Collection[MigSlice]) -> list[tuple[MigSlice, ...]]:
    """For each of the profile's places, the slices that stand in its way."""
    return [
        tuple(sorted(each for each in used if span(each) & span(place)))
        for place in _places(profile)
    ]


def blockers(profile: MigProfile, used: Collection[MigSlice]) -> tuple[MigSlice, ...]:
    """The fewest slices whose leaving would open one of the profile's places."""
    in_the_way = obstacles(profile, used)
    return min(in_the_way, key=lambda some: (len(some), sum(s.size for s in some)), default=())
