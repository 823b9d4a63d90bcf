"""Why each node refuses a pod, and which came nearest. Runs only once a pod fits nowhere."""

import numpy as np
from numpy.typing import NDArray

from gpuctl.core import fit, mig, screen, topology
from gpuctl.core import table as fields
from gpuctl.core.books import NodeBooks
from gpuctl.core.inventory import Card, Slice
from gpuctl.core.refusal import Code, Refusal, Refused
from gpuctl.core.request import Ask, Request, Shape
from gpuctl.core.screen import Rows, Sieve
from gpuctl.core.table import Bools, Ints, Table, map_distinct

_BY_NUMBER = list(Code)


class Shortfalls:
    """For one shape: each row's code, and how far it is from fitting (`gaps`, in that code's unit).

    Cached and refreshed like a `Ranking`. It assumes that every row it is asked about has refused.
    """

    def __init__(self, table: Table, shape: Shape, rules: fit.Constraints | None) -> None:
        rows = len(table.stamps)
        self.codes: NDArray[np.int8] = np.zeros(rows, np.int8)
        self._gaps: Ints = np.zeros(rows, np.int64)
        self._culprits = np.zeros((rows, 2), np.int16)  # which ask, and which card
        self._table, self._shape, self._rules = table, shape, rules
        self._version = 0
        self._summary: Refused | None = None

    @staticmethod
    def of(table: Table, request: Request) -> "Shortfalls":
        key = (request.shape, request.constraints)
        self = table.derived(key, lambda: Shortfalls(table, *key))
        if self._version != table.version:
            stale = (table.stamps > self._version).nonzero()[0]
            for rows, asks in screen.by_meaning(table, stale, request.shape):
                self._examine(rows, asks)
            self._version, self._summary = table.version, None
        return self

    def summary(self, allowed: Bools | None) -> Refused:
        if allowed is not None:
            return self._summarise(self.codes * allowed)
        if self._summary is None:
            self._summary = self._summarise(self.codes)
        return self._summary

    def _summarise(self, codes: NDArray[np.int8]) -> Refused:
        counts = enumerate(np.bincount(codes).tolist())
        node_counts = {_BY_NUMBER[code]: count for code, count in counts if code and count}
        if not node_counts:
            return Refused(Refusal(code=Code.NO_NODES), {})
        nearest = (codes == max(node_counts)).nonzero()[0]
        return Refused(self.refusal(int(nearest[self._gaps[nearest].argmin()])), node_counts)

    def _examine(self, rows: Rows, asks: tuple[Ask, ...]) -> None:
        size = len(rows.index)
        codes, gaps = np.full(size, Code.FITS, np.int64), np.zeros(size, np.int64)

        def lower(to: Ints | int, where: Bools | bool = True, gap: Ints | int = 0) -> Bools:
            worse: Bools = where & (to < codes)
            np.copyto(codes, to, where=worse)
            np.copyto(gaps, gap, where=worse)
            return worse

        for number, ask in enumerate(asks):
            sieve = Sieve.of(rows.table, ask, self._shape.cards)
            code, gap, card = _examine_ask(rows, sieve)
            worse = lower(code, gap=gap)
            self._culprits[rows.index[worse], 0] = number
            self._culprits[rows.index[worse], 1] = card[worse]
        if self._shape.needs_gpu:
            lower(Code.NO_GPU, (rows.cards[:, fields.KIND, 0] == 0) | (not asks))
            lower(Code.NODE_NOT_READY, rows.hosts[:, fields.CLOSED] == fields.AGENT_SILENT)
            lower(Code.UNSETTLED, rows.hosts[:, fields.CLOSED] == fields.UNSETTLED)
        for limit, _, wanted, free in screen.host_limits(rows, self._shape.host):
            lower(limit, free < wanted, wanted - free)
        if self._rules is not None:
            lower(screen.constraint_codes(rows.table, self._rules)[rows.index].astype(np.int64))
        lower(Code.CONTAINERS, codes == Code.FITS)  # it passed the screen, so the search failed
        lower(Code.NO_NODES, rows.hosts[:, fields.FREE_PODS] < 0)
        self.codes[rows.index], self._gaps[rows.index] = codes, gaps

    def refusal(self, row: int) -> Refusal:
        """One row's reason in full."""
        code, books, shape = _BY_NUMBER[self.codes[row]], self._table.books[row], self._shape
        node = books.node
        if node is None:
            return Refusal(code=Code.NO_NODES)
        if self._rules is not None and (broken := fit.check(self._rules, node))[0] is code:
            return Refusal(code=code, node=node.name, subject=broken[1])
        if code.about_host:
            limits = screen.host_limits(Rows(self._table, np.array([row])), shape.host)
            name, wanted, free = next(
                (name, wanted, int(free[0]))
                for limit, name, wanted, free in limits
                if limit is code and free[0] < wanted
            )
            return Refusal(code=code, node=node.name, wanted=wanted, free=free, subject=name)
        if code is Code.UNSETTLED:
            pod = min(books.bookings[uid].key for uid in books.unsettled)
            return Refusal(code=code, node=node.name, subject=pod)
        if code is Code.NODE_NOT_READY:
            return Refusal(code=code, node=node.name, subject="GPU agent")
        if code in (Code.NO_GPU, Code.CONTAINERS):
            return Refusal(code=code, node=node.name)
        number, position = self._culprits[row].tolist()
        ask = shape.asks_on(node.system)[number]
        if code is Code.TOO_FEW_CARDS:
            return Refusal(code=code, node=node.name, wanted=ask.count, free=len(node.cards))
        return self._card_refusal(code, books, node.name, node.cards[position], ask, row)

    def _card_refusal(
        self, code: Code, books: NodeBooks, name: str, card: Card, ask: Ask, row: int
    ) -> Refusal:
        use = books.use(card.uuid)
        wanted, free, subject = ask.count, 0, ""
        known: set[str] = set()
        blockers: tuple[Slice, ...] = ()
        match code:
            case Code.MODEL:
                subject = ", ".join(self._shape.cards.models)
                known = {kind.model for kind in self._kinds() if kind.model}
            case Code.MIG_PROFILE:
                wanted, free, subject = ask.memory_mib or 0, ask.compute, ask.mig or ""
                known = {p.name for kind in self._kinds() if kind.mig for p in kind.mig.profiles}
            case Code.TOO_LARGE:
                wanted, free = ask.memory_on(card.memory_mib), card.memory_mib
            case Code.GPU_MEMORY:
                wanted, free = ask.memory_on(card.memory_mib), use.free_memory_mib(card)
            case Code.GPU_COMPUTE:
                wanted, free = ask.compute, use.compute_room(card)
            case Code.NO_FREE_CARD if ask.exclusive:
                free = ask.count - int(self._gaps[row]) // _PER_CARD
            case Code.NO_FREE_CARD:
                wanted = 0
            case Code.MIG_FULL | Code.MIG_FRAGMENTED if card.mig:
                if profile := mig.profile_for(card.mig, ask):
                    subject, blockers = profile.name, mig.blockers(profile, use.used_slices(card))
        return Refusal(
            code=code,
            node=name,
            card=card,
            wanted=wanted,
            free=free,
            subject=subject,
            known=tuple(sorted(known)),
            blockers=blockers,
        )

    def _kinds(self) -> list[fields.Kind]:
        present = np.bincount(self._table.cards[:, fields.KIND].ravel()).nonzero()[0]
        return [self._table.kinds.values[number] for number in present.tolist()]


_PER_CARD = 1 << 16  # a whole-card gap counts the missing cards first, then the tenants in the way
_GAP_BITS = 40


def _examine_ask(rows: Rows, sieve: Sieve) -> tuple[Ints, Ints, Ints]:
    """Each node's code and gap, which are those of the last card it would need, and that card."""
    ask, count = sieve.ask, sieve.least_cards
    size, _, width = rows.cards.shape
    if count > width:
        return np.full(size, Code.TOO_FEW_CARDS), np.zeros(size, np.int64), np.zeros(size, np.int64)
    fixed = sieve.codes[rows.cards[:, fields.KIND]]
    if sieve.accepted.uuids or sieve.accepted.excluded_uuids:
        fixed = np.where(sieve.named(rows), fixed, np.minimum(fixed, Code.CARD_EXCLUDED))
    usable = sieve.fitting(rows)
    busy, gaps = _busy(rows, sieve)
    codes = np.where(usable, Code.FITS, np.minimum(fixed, busy))
    too_large = sieve.wanted_mib[rows.cards[:, fields.KIND]] - rows.cards[:, fields.MEMORY_MIB]
    gaps = np.where(codes == Code.TOO_LARGE, too_large, gaps).clip(0, (1 << _GAP_BITS) - 1)
    card = np.argsort(gaps - (codes << _GAP_BITS), axis=1, kind="stable")[:, count - 1]
    code, gap = codes[np.arange(size), card], gaps[np.arange(size), card]
    if ask.exclusive:
        gap += (code == Code.NO_FREE_CARD) * (count - usable.sum(axis=1)) * _PER_CARD
    if sieve.wants_links and sieve.accepted.nvlink:
        for cards, failure in (
            (usable, Code.NVLINK_BUSY),
            (fixed >= Code.UNHEALTHY, Code.NO_NVLINK),
        ):
            unjoined = sieve.linkage(rows, cards) != topology.JOINED
            code = np.where(unjoined, np.minimum(code, failure), code)
    return code, gap, card


def _busy(rows: Rows, sieve: Sieve) -> tuple[Ints, Ints]:
    """Each card's code and gap, supposing that its tenants are what keeps the ask off it."""
    ask, cards = sieve.ask, rows.cards
    if ask.mig is not None:

        def code(layout: int) -> int:
            offered, used = rows.table.layouts.values[layout]
            profile = mig.profile_for(offered, ask)
            if profile and mig.open_places(profile, used):
                return Code.GPU_SLOTS
            fragmented = profile and mig.is_fragmented(offered, used, profile)
            return Code.MIG_FRAGMENTED if fragmented else Code.MIG_FULL

        return map_distinct(cards[:, fields.LAYOUT], code), cards[:, fields.TENANTS]
    if ask.exclusive:
        return np.full(cards[:, fields.KIND].shape, Code.NO_FREE_CARD), cards[:, fields.TENANTS]
    room = cards[:, fields.ROOM]
    short_mib = sieve.wanted_mib[cards[:, fields.KIND]] - cards[:, fields.FREE_MIB]
    # Where memory merely follows from a percentage, compute is what the user wrote.
    memory = (short_mib > 0) & ((ask.memory_mib is not None) | (room >= ask.compute))
    taken = (cards[:, fields.FREE_MIB] == 0) & (cards[:, fields.FREE_COMPUTE] == 0)
    closed = np.where(taken, Code.NO_FREE_CARD, Code.GPU_SLOTS)
    codes = np.where(room < 0, closed, np.where(memory, Code.GPU_MEMORY, Code.GPU_COMPUTE))
    return codes, np.where(memory, short_mib, ask.compute - room)
