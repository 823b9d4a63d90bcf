"""Why each node's cards refuse a pod, whatever it needs beside them."""

import numpy as np
from numpy.typing import NDArray

from gpuctl.core import feasibility
from gpuctl.core.allocator import bounds
from gpuctl.core.allocator.assignment import needs_search
from gpuctl.core.feasibility import AskFit, Rows
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Bools, Ints, Table, map_distinct
from gpuctl.core.model import mig, topology
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, Shape

PER_CARD = 1 << 16  # a whole-card gap counts the missing cards first, then the tenants in the way
_GAP_BITS = 40


class CardShortfalls:
    """Each row's code and gap. Shared by the shapes that differ only in CPU and memory."""

    def __init__(self, rows: int) -> None:
        self.nearness: NDArray[np.int8] = np.zeros(rows, np.int8)
        self.gaps: Ints = np.zeros(rows, np.int64)
        self.culprits = np.zeros((rows, 2), np.int16)  # which ask, and which card
        self._version = 0

    @staticmethod
    def of(table: Table, shape: Shape) -> "CardShortfalls":
        key = (shape.asks, shape.foreign, shape.cards)
        self = table.derived(key, lambda: CardShortfalls(len(table.stamps)))
        if self._version != table.version:
            stale = (table.stamps > self._version).nonzero()[0]
            for rows, asks in feasibility.by_meaning(table, stale, shape):
                self._examine(rows, shape, asks)
            self._version = table.version
        return self

    def _examine(self, rows: Rows, shape: Shape, asks: tuple[Ask, ...]) -> None:
        size = len(rows.index)
        codes, gaps = np.full(size, Code.FITS.value), np.zeros(size, np.int64)

        def lower(to: Ints | int, where: Bools | bool = True, gap: Ints | int = 0) -> Bools:
            worse: Bools = where & (to < codes)
            np.copyto(codes, to, where=worse)
            np.copyto(gaps, gap, where=worse)
            return worse

        for ask in bounds.largest_asks(asks):
            code, gap, card = _examine_ask(rows, AskFit.of(rows.table, ask, shape.cards))
            worse = lower(code, gap=gap)
            self.culprits[rows.index[worse], 0] = asks.index(ask)
            self.culprits[rows.index[worse], 1] = card[worse]
        if needs_search(asks):
            lower(Code.CONTAINERS.value, ~bounds.may_fit(rows, asks, shape.cards))
        if shape.needs_gpu:
            closed = rows.host[fields.CLOSED]
            lower(Code.NO_GPU.value, (rows.kinds[0] == 0) | (not asks))
            lower(Code.NODE_NOT_READY.value, closed == fields.AGENT_SILENT)
            lower(Code.UNSETTLED.value, closed == fields.UNSETTLED)
        self.nearness[rows.index], self.gaps[rows.index] = codes, gaps


def _examine_ask(rows: Rows, ask_fit: AskFit) -> tuple[Ints, Ints, Ints]:
    """Each node's code and gap, which are those of the last card it would need, and that card."""
    ask, count = ask_fit.ask, ask_fit.least_cards
    width, size = rows.kinds.shape
    if count > width:
        return (
            np.full(size, Code.TOO_FEW_CARDS.value),
            np.zeros(size, np.int64),
            np.zeros(size, np.int64),
        )
    fixed = ask_fit.codes.astype(np.int64)[rows.kinds.T]
    if ask_fit.accepted.uuids or ask_fit.accepted.excluded_uuids:
        fixed = np.where(ask_fit.named(rows), fixed, np.minimum(fixed, Code.CARD_EXCLUDED.value))
    usable = ask_fit.fitting(rows)
    busy, gaps = _busy(rows, ask_fit)
    codes = np.where(usable, Code.FITS.value, np.minimum(fixed, busy))
    too_large = ask_fit.wanted_mib[rows.kinds.T] - rows.cards[:, fields.MEMORY_MIB]
    gaps = np.where(codes == Code.TOO_LARGE.value, too_large, gaps).clip(0, (1 << _GAP_BITS) - 1)
    card = _nth_lowest(gaps - (codes << _GAP_BITS), count)
    code, gap = codes[np.arange(size), card], gaps[np.arange(size), card]
    if ask.exclusive:
        gap += (code == Code.NO_FREE_CARD.value) * (count - usable.sum(axis=1)) * PER_CARD
    if ask_fit.wants_links and ask_fit.accepted.nvlink:
        for cards, failure in (
            (usable, Code.NVLINK_BUSY.value),
            (fixed >= Code.UNHEALTHY.value, Code.NO_NVLINK.value),
        ):
            unjoined = ask_fit.linkage(rows, cards) != topology.JOINED
            code = np.where(unjoined, np.minimum(code, failure), code)
    return code, gap, card


def _nth_lowest(keys: Ints, count: int) -> Ints:
    """The position of each row's n-th lowest key. Of equal keys, the first is the lower."""
    width = keys.shape[1]
    keys = keys * width + np.arange(width)
    if count in (1, width):  # sorting along a short axis is slow
        found = keys.min(axis=1) if count == 1 else keys.max(axis=1)
    else:
        found = np.sort(keys)[:, count - 1]
    positions: Ints = found % width
    return positions


def _busy(rows: Rows, ask_fit: AskFit) -> tuple[Ints, Ints]:
    """Each card's code and gap, supposing that its tenants are what keeps the ask off it."""
    ask, cards = ask_fit.ask, rows.cards
    if ask.mig is not None:

        def code(layout: int) -> int:
            offered, used = rows.table.layouts.values[layout]
            profile = mig.profile_for(offered, ask)
            if profile and mig.open_places(profile, used):
                return Code.GPU_SLOTS.value
            fragmented = profile and mig.is_fragmented(offered, used, profile)
            return Code.MIG_FRAGMENTED.value if fragmented else Code.MIG_FULL.value

        return map_distinct(cards[:, fields.LAYOUT], code), cards[:, fields.TENANTS]
    if ask.exclusive:
        return np.full(cards[:, fields.KIND].shape, Code.NO_FREE_CARD.value), cards[
            :, fields.TENANTS
        ]
    room = cards[:, fields.ROOM]
    short_mib = ask_fit.wanted_mib[cards[:, fields.KIND]] - cards[:, fields.FREE_MIB]
    # Where memory merely follows from a percentage, compute is what the user wrote.
    memory = (short_mib > 0) & ((ask.memory_mib is not None) | (room >= ask.compute))
    taken = (cards[:, fields.FREE_MIB] == 0) & (cards[:, fields.FREE_COMPUTE] == 0)
    closed = np.where(taken, Code.NO_FREE_CARD.value, Code.GPU_SLOTS.value)
    codes = np.where(
        room < 0, closed, np.where(memory, Code.GPU_MEMORY.value, Code.GPU_COMPUTE.value)
    )
    return codes, np.where(memory, short_mib, ask.compute - room)
