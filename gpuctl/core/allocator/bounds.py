"""Bin-packing bounds for a pod with several GPU containers or slices, on many nodes at once.

Whether such a pod fits a node is NP-hard to decide. These settle most nodes without a search:
`may_fit` rules a node out, and `surely_fits` rules it in.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpuctl.core.feasibility import AskFit, Rows
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Bools, Ints, map_distinct
from gpuctl.core.model import mig, topology
from gpuctl.core.model.booking import peak
from gpuctl.core.model.inventory import FULL_COMPUTE, Mig
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import AUTO_PROFILE, Ask, CardFilter, Role, size_of

_MOST_SIZES = 12
"""Each size of container costs a pass over all cards, so only this many get one."""
_MOST_GREEDY_STEPS = 32


class Need(NamedTuple):
    """Room that a pod needs all at once, measured in shares or slices of one of its asks."""

    ask: Ask
    shares: int
    memory_mib: int = 0
    """The total of the shares counted, which may be larger than the ask's own."""
    compute: int = 0
    mixed: bool = False
    """It counts slices of other profiles too, so the profile's own maximum does not apply."""


def one_share(ask: Ask) -> Ask:
    """A single share or slice of the ask, equal for all containers that want the same amounts."""
    return replace(ask, container="", role=Role.APP, count=1, distinct=True, same_numa=False)


@functools.lru_cache(maxsize=1024)
def largest_asks(asks: tuple[Ask, ...]) -> tuple[Ask, ...]:
    """One ask of each size, in spec order. A pod of very many sizes is known by its largest."""
    sizes: dict[Ask, Ask] = {}
    for ask in asks:
        sizes.setdefault(replace(ask, container="", role=Role.APP), ask)
    kept = sorted(sizes.values(), key=size_of, reverse=True)[:_MOST_SIZES]
    return tuple(ask for ask in sizes.values() if ask in kept)


def unborrowed_slices(asks: Sequence[Ask]) -> list[Ask]:
    """The slices that init containers cannot borrow, as asks that last for the pod's life."""
    if any(ask.mig == AUTO_PROFILE for ask in asks):
        return []  # which profiles are the same then depends on the card
    extra: dict[str, Ask] = {}
    for init in sorted(asks, key=lambda ask: ask.count):
        if init.mig and init.role is Role.INIT:
            lent = sum(a.count for a in asks if a.role is Role.APP and a.mig == init.mig)
            extra[init.mig] = replace(init, role=Role.APP, count=init.count - lent)
    return [ask for ask in extra.values() if ask.count > 0]


def needs(asks: Sequence[Ask], offers: Collection[Mig]) -> list[Need]:
    """For each size, how many of it the cards must hold: a larger share displaces at least one.

    Init containers are left out, since they may reuse the others' room. `offers` is what the MIG
    cards in question offer.
    """
    counts: dict[Ask, int] = {}
    for ask in asks:
        if ask.role is not Role.INIT:
            share = one_share(ask)
            counts[share] = counts.get(share, 0) + ask.count
    sizes = sorted(counts, key=size_of, reverse=True)
    del sizes[_MOST_SIZES - 1 : -1]  # the smallest stays, because its need counts every share
    found = []
    for size in sizes:
        if size.mig is None:
            larger = [(ask, count) for ask, count in counts.items() if _covers(ask, size)]
            memory_mib = sum(n * (ask.memory_mib or 0) for ask, n in larger if not ask.exclusive)
            compute = sum(n * ask.compute for ask, n in larger)
            found.append(Need(size, sum(n for _, n in larger), memory_mib, compute))
            continue
        found.append(Need(size, counts[size]))
        displaced = sum(n * _displaces(ask, size, offers) for ask, n in counts.items() if ask.mig)
        if displaced > counts[size]:
            found.append(Need(size, displaced, mixed=True))
    return found


def _covers(large: Ask, small: Ask) -> bool:
    """Whether a share of `small` fits wherever one of `large` does, on a card of any kind."""
    if large.mig is not None or large.exclusive != small.exclusive or large.compute < small.compute:
        return False
    if small.memory_mib is None:
        return large.memory_mib is None and large.memory_percent >= small.memory_percent
    return (large.memory_mib or 0) >= small.memory_mib


def _displaces(large: Ask, small: Ask, offers: Collection[Mig]) -> int:
    """The fewest slices of `small` that would fit in the place of one of `large`."""
    pairs = ((mig.profile_for(offer, large), mig.profile_for(offer, small)) for offer in offers)
    return min(
        (mig.places_inside(outer, inner) if inner else 0 for outer, inner in pairs if outer),
        default=0,
    )


def may_fit(rows: Rows, asks: tuple[Ask, ...], accepted: CardFilter) -> Bools:
    """Which nodes' cards may hold the asks. False is certain, and a search settles the rest."""
    may = np.ones(len(rows.index), np.bool_)
    for ask in largest_asks(asks):
        fit = AskFit.of(rows.table, ask, accepted)
        usable = fit.fitting(rows)
        may &= usable.sum(axis=1) >= fit.least_cards
        if fit.wants_links and accepted.nvlink:
            may &= fit.linkage(rows, usable) == topology.JOINED
    if may.any() and (len(asks) > 1 or asks[0].count > fit.least_cards):
        may &= _may_fit_together(rows, asks, accepted)
    return may


def _may_fit_together(rows: Rows, asks: tuple[Ask, ...], accepted: CardFilter) -> Bools:
    empty = rows.room == FULL_COMPUTE
    lasting = [ask for ask in asks if ask.role is not Role.INIT and ask.mig is None]
    may: Bools = empty.sum(axis=0) >= peak([(a.role, a.count) for a in asks if a.exclusive])
    may &= rows.room.clip(0).sum(axis=0) >= sum(ask.count * ask.compute for ask in lasting)
    whole = sum(a.count for a in lasting if a.exclusive and _takes_all_memory(a))
    offers = {kind.mig for kind in rows.table.kinds.values if kind.mig}
    for need in needs((*asks, *unborrowed_slices(asks)), offers):
        held = _capacity(rows, AskFit.of(rows.table, need.ask, accepted), mixed=need.mixed)
        total = held.sum(axis=0)
        if whole and need.ask.mig is None and not need.ask.exclusive and _takes_room(need.ask):
            # The whole cards are lost to the shares: at best, those that would hold fewest.
            total -= whole * np.where(empty, held, held.max(axis=0)).min(axis=0)
        may &= total >= need.shares
        may &= (rows.free_mib * (held > 0)).sum(axis=0) >= need.memory_mib
        may &= (rows.room * (held > 0)).sum(axis=0) >= need.compute
    return may


def _takes_all_memory(ask: Ask) -> bool:
    return ask.memory_mib is None and ask.memory_percent == 100


def _takes_room(ask: Ask) -> bool:
    return bool(ask.compute or ask.memory_mib)


def _capacity(rows: Rows, fit: AskFit, *, mixed: bool = False) -> Ints:
    """How many of the ask's shares or slices each card has room for, ``[card, node]``."""
    ask, slots = fit.ask, rows.cards[:, fields.FREE_SLOTS].T
    if ask.mig is not None:

        def places(layout: int) -> int:
            offered, used = rows.table.layouts.values[layout]
            profile = mig.profile_for(offered, ask)
            return mig.capacity(profile, used, any_number=mixed) if profile else 0

        held = map_distinct(rows.cards[:, fields.LAYOUT], places).T
        held *= (fit.codes[rows.kinds] == Code.FITS) & (rows.room >= 0)
        if fit.accepted.uuids or fit.accepted.excluded_uuids:
            held *= fit.named(rows).T
        return held if mixed else np.minimum(held, slots)
    held = slots * fit.fitting(rows).T
    if ask.compute:
        held = np.minimum(held, rows.room.clip(0) // ask.compute)
    if not ask.exclusive:
        wanted_mib = fit.wanted_mib[rows.kinds]
        by_memory = rows.free_mib // np.maximum(wanted_mib, 1)
        held = np.where(wanted_mib > 0, np.minimum(held, by_memory), held)
    return held


def surely_fits(rows: Rows, asks: tuple[Ask, ...], accepted: CardFilter) -> Bools:
    """Which nodes have room even if each container takes the roomiest cards left."""
    fits = np.zeros(len(rows.index), np.bool_)
    wired = accepted.nvlink or any(ask.same_numa for ask in asks)
    if wired or sum(ask.count for ask in asks) > _MOST_GREEDY_STEPS:
        return fits
    if any(ask.mig for ask in asks):
        if len({one_share(ask) for ask in asks}) == 1:
            held = _capacity(rows, AskFit.of(rows.table, asks[0], accepted))
            fits = held.sum(axis=0) >= sum(ask.count for ask in asks)
        return fits
    fits[:] = True
    nodes, has_sidecar = np.arange(len(fits)), any(ask.role is Role.SIDECAR for ask in asks)
    free_mib, room = rows.free_mib.copy(), rows.room.copy()
    slots = rows.cards[:, fields.FREE_SLOTS].T.copy()
    for ask in sorted(asks, key=size_of, reverse=True):
        fit = AskFit.of(rows.table, ask, accepted)
        usable, wanted_mib = fit.fitting(rows).T, fit.wanted_mib[rows.kinds]
        if ask.role is Role.INIT and not has_sidecar and ask.distinct:  # it runs alone
            fits &= usable.sum(axis=0) >= ask.count
            continue
        for _ in range(ask.count):
            usable &= (free_mib >= wanted_mib) & (room >= ask.compute) & (slots > 0)
            taken = np.where(usable, free_mib + room, -1).argmax(axis=0), nodes
            fits &= usable[taken]
            free_mib[taken] -= wanted_mib[taken]
            room[taken] -= ask.compute
            slots[taken] -= 1
            usable[taken] &= not ask.distinct
    return fits
