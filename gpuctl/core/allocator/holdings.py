"""Who holds what on each card, as flat arrays, so that a search for victims walks no node."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking, charges

ROW, POSITION, MEMORY_MIB, COMPUTE, CPU_MILLI, HOST_BYTES, PART = range(7)
"""The columns. A pod's CPU and memory are on its first entry, and PART is one over its entries."""
_COLUMNS = PART + 1
NO_CARD = -1
"""The POSITION of a pod that has none. It is also the ROW of a vacant entry."""


class Holdings:
    """An entry for each pod on each of its cards. It follows the ledger, into trials too.

    `describe` gives the caller's own `width` figures for a pod. Call `touch` when they change.
    """

    def __init__(
        self, ledger: Ledger, describe: Callable[[Booking], Sequence[float]], width: int
    ) -> None:
        self.ledger, self._describe = ledger, describe
        self._all: Floats = np.zeros((_COLUMNS + width, 0))
        self._version = 0
        self._touched: set[str] = set()
        self._vacant: list[int] = []
        self._on_row: dict[int, dict[str, tuple[Booking, list[int]]]] = {}

    @property
    def columns(self) -> Floats:
        return self._all[:_COLUMNS]

    @property
    def figures(self) -> Floats:
        """What `describe` gave, a row for each figure. All are 0 for a vacant entry."""
        return self._all[_COLUMNS:]

    def touch(self, uid: str) -> None:
        if self._version:
            self._touched.add(uid)

    def touch_all(self) -> None:
        for pods in self._on_row.values():
            self._touched.update(pods)

    def catch_up(self) -> None:
        """Call it before reading the arrays."""
        table = self.ledger.table()
        rows = set((table.stamps > self._version).nonzero()[0].tolist())
        for booking in filter(None, map(self.ledger.booking, self._touched)):
            if booking.node in table.rows:
                rows.add(table.rows[booking.node])
        for row in sorted(rows):
            self._write(row)
        self._version = table.version
        self._touched.clear()

    def on_row(self, row: int) -> Iterable[tuple[Booking, int]]:
        """Each pod there, and its first entry."""
        return [(booking, entries[0]) for booking, entries in self._on_row.get(row, {}).values()]

    def entries(self, uids: Iterable[str]) -> Ints:
        rows, found = self.ledger.table().rows, list[int]()
        for booking in filter(None, map(self.ledger.booking, uids)):
            if booking.node in rows:
                found += self._on_row[rows[booking.node]][booking.uid][1]
        return np.array(found, np.int64)

    def _write(self, row: int) -> None:
        table = self.ledger.table()
        books, known = table.books[row], self._on_row.setdefault(row, {})
        is_new_node = table.node_stamps[row] > self._version
        for uid, (booking, entries) in list(known.items()):
            if is_new_node or uid in self._touched or books.bookings.get(uid) is not booking:
                del known[uid]
                self._all[:, entries] = 0
                self._all[ROW, entries] = NO_CARD
                self._vacant += entries
        positions = {card.uuid: n for n, card in enumerate(books.node.cards if books.node else ())}
        for uid, booking in books.bookings.items():
            if uid not in known:
                known[uid] = booking, self._add(row, booking, positions)

    def _add(self, row: int, booking: Booking, positions: dict[str, int]) -> list[int]:
        held = [
            (positions.get(each.uuid, NO_CARD), each.memory_mib, each.compute)
            for each in charges(booking.grants)
        ] or [(NO_CARD, 0, 0)]
        host, figures = (booking.host.cpu_milli, booking.host.memory_bytes), self._describe(booking)
        entries = []
        for on_card in held:
            if not self._vacant:
                self._grow()
            entries.append(self._vacant.pop())
            self._all[:, entries[-1]] = (row, *on_card, *host, 1 / len(held), *figures)
            host = 0, 0
        return entries

    def _grow(self) -> None:
        size = self._all.shape[1]
        more = size // 4 + 16
        self._all = np.pad(self._all, ((0, 0), (0, more)))
        self._all[ROW, size:] = NO_CARD
        self._vacant += range(size + more - 1, size - 1, -1)
