"""Each node as it would be without its pods up to a priority, as arrays.

A node has one entry for each priority that runs on it, which is that entry's ceiling, and a first
entry in which only the pods that are leaving anyway have gone. Preemption asks the entries, all at
once, whether a pod could fit and with how few victims, and then looks at only the best nodes.
"""

from collections.abc import Collection, Iterator
from itertools import chain, groupby
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from gpuctl.core import feasibility
from gpuctl.core.allocator import bounds
from gpuctl.core.feasibility import AskFit, Rows
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import CARD_FIELDS, HOST_FIELDS, Bools, Floats, Ints, Table
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import Ask, Shape

NOBODY = -(2**32)
"""The ceiling of a node's first entry. Kubernetes' priorities have 32 bits."""

# `Ceilings.facts[field, entry]`
(
    ROW,  # -1 if the entry is not in use
    CEILING,
    _FIRST,  # the node's first entry
    IS_LAST,
    GONE,  # how many pods have gone
    _MOST_FREE_MIB,  # on any one card
    _MOST_ROOM,
    _LARGEST_CPU,  # of any one victim
    _LARGEST_BYTES,
    _MOST_CARDS,
) = range(10)
_FACTS = _MOST_CARDS + 1
# `Ceilings._victims[field, card, entry]`
_LARGEST_MIB, _LARGEST_COMPUTE, _CLEARING = range(3)
_ONE_POD = 840
"""`_CLEARING` is the card's tenants in these units. A pod on two cards counts half on each."""


class Ceilings:
    """Every node's entries, kept beside a ledger's table and rewritten as nodes change."""

    def __init__(self) -> None:
        self._width = self._version = 0
        self._leaving: frozenset[str] = frozenset()
        self._stale: set[int] = set()
        self._entries: dict[int, list[int]] = {}  # by row
        self._vacant: list[int] = []
        self._allocate(0)

    @staticmethod
    def of(ledger: Ledger, leaving: Collection[str] = ()) -> "Ceilings":
        """The ledger's entries, brought up to date. The pods in `leaving` count as gone."""
        table = ledger.table()
        self = table.companion(Ceilings)
        if self._width != table.width:
            self._width, self._version, self._entries, self._vacant = table.width, 0, {}, []
            self._allocate(0)
        changed = self._leaving.symmetric_difference(leaving)
        if changed:
            self._leaving = frozenset(leaving)
        for uid in changed:
            if (booking := ledger.booking(uid)) and booking.node in table.rows:
                self._stale.add(table.rows[booking.node])
        if self._version != table.version:
            self._stale.update((table.stamps > self._version).nonzero()[0].tolist())
            self._version = table.version
        if self._stale:
            self._write(table, sorted(self._stale))
            self._stale.clear()
        return self

    def plausible(self, shape: Shape) -> Bools:
        """A first, coarse test of every entry, which reads one figure for all of a node's cards."""
        facts, hosts = self.facts, self._columns
        may: Bools = facts[ROW] >= 0
        may &= hosts[fields.FREE_CPU] >= shape.host.cpu_milli
        may &= hosts[fields.FREE_BYTES] >= shape.host.memory_bytes
        meanings = [asks for asks in (shape.asks, *(asks for _, asks in shape.foreign)) if asks]
        if meanings:
            whole, memory_mib, compute = map(min, zip(*map(_largest, meanings), strict=True))
            may &= hosts[fields.EMPTY_CARDS] >= whole
            may &= facts[_MOST_FREE_MIB] >= memory_mib
            may &= facts[_MOST_ROOM] >= compute
        return may

    def fewest_victims(self, table: Table, entries: Ints, shape: Shape) -> Floats:
        """For each entry, a lower bound on the victims; infinite where the pod cannot fit."""
        fewest = np.full(len(entries), np.inf)
        systems = self._columns[fields.SYSTEM, entries]
        for system in set(systems.tolist()):
            asks = shape.asks_on(table.systems.values[system])
            if shape.needs_gpu and not asks:
                continue
            among = (systems == system).nonzero()[0]
            rows = self._rows(table, entries[among])
            may = feasibility.host_fits(rows, replace(shape.host, other=()))
            if asks:
                may &= bounds.may_fit(rows, asks, shape.cards)
            if may.any():
                least = self._count(table, entries[among], rows, shape, asks)
                fewest[among] = np.where(may, least, np.inf)
        return fewest

    def _rows(self, table: Table, entries: Ints) -> Rows:
        return Rows(table, self.facts[ROW, entries], self._columns.take(entries, 1))

    def _count(
        self, table: Table, entries: Ints, after: Rows, shape: Shape, asks: tuple[Ask, ...]
    ) -> Floats:
        """The fewest victims: each amount that is short, over the most that one victim frees."""
        facts, victims = self.facts.take(entries, 1), self._victims.take(entries, 2)
        now, host = self._rows(table, facts[_FIRST]), shape.host
        least = np.maximum(
            _turns(host.cpu_milli - now.host[fields.FREE_CPU], facts[_LARGEST_CPU]),
            _turns(host.memory_bytes - now.host[fields.FREE_BYTES], facts[_LARGEST_BYTES]),
        )
        for ask in bounds.largest_asks(asks):
            fit = AskFit.of(table, ask, shape.cards)
            # `each` is the victims on a card; `part`, the same with shared victims split up.
            if ask.exclusive:
                each = now.cards[:, fields.TENANTS].T.astype(np.float64)
                part = victims[_CLEARING] / _ONE_POD
            else:
                each = (~fit.fitting(now).T).astype(np.float64)
                if ask.mig is None:
                    short_mib = fit.wanted_mib[now.kinds] - now.free_mib
                    short_compute = ask.compute - now.cards[:, fields.FREE_COMPUTE].T
                    each = np.maximum(each, _turns(short_mib, victims[_LARGEST_MIB]))
                    each = np.maximum(each, _turns(short_compute, victims[_LARGEST_COMPUTE]))
                part = each / np.maximum(facts[_MOST_CARDS], 1)
            usable, count = fit.fitting(after).T, fit.least_cards
            each = np.where(usable, each, np.inf)
            if count == 1:
                least = np.maximum(least, each.min(axis=0))
            else:
                parts = np.sort(np.where(usable, part, np.inf), axis=0)[:count].sum(axis=0)
                least = np.maximum(least, np.sort(each, axis=0)[count - 1])
                least = np.maximum(least, np.ceil(parts - 1e-6))
        # A plan with no victim at this ceiling belongs to the node's first entry.
        bound: Floats = np.maximum(least, facts[CEILING] > NOBODY)
        return bound

    def _allocate(self, size: int) -> None:
        """Make empty arrays for so many entries.

        `_data` has a column for each entry: its facts, a table's fields, and `_victims`.
        """
        table_end = _FACTS + HOST_FIELDS + CARD_FIELDS * self._width
        self._data: Ints = np.zeros((table_end + 3 * self._width, size), np.int64)
        self.facts, self._columns = self._data[:_FACTS], self._data[_FACTS:table_end]
        self._victims = self._data[table_end:].reshape(3, self._width, size)
        self.facts[ROW] = -1

    def _write(self, table: Table, rows: list[int]) -> None:
        freed = [entry for row in rows for entry in self._entries.pop(row, ())]
        self.facts[ROW, freed] = -1
        self._vacant += freed
        values = [entry for row in rows for entry in self._describe(table, row)]
        if (missing := len(values) - len(self._vacant)) > 0:
            old, size = self._data, self._data.shape[1]
            self._allocate(size + missing + size // 8)
            self._data[:, :size] = old
            self._vacant += range(size, self._data.shape[1])
        entries = [self._vacant.pop() for _ in values]
        for entry, column in zip(entries, values, strict=True):
            own = self._entries.setdefault(column[ROW], [])
            own.append(entry)
            column[_FIRST] = own[0]
        if values:
            self._data[:, entries] = np.array(values, np.int64).T

    def _describe(self, table: Table, row: int) -> Iterator[list[int]]:
        """A node's entries, lowest ceiling first, by taking pods off a copy of it."""
        state = table.books[row].copy()
        if (node := state.node) is None:
            return
        host, cards = table.hosts[row].tolist(), table.cards[row].T.tolist()
        positions = {card.uuid: i for i, card in enumerate(node.cards)}
        pods = state.bookings.values()
        leaving = [pod for pod in pods if pod.uid in self._leaving]
        others = [pod for pod in pods if pod.uid not in self._leaving]
        by_priority = groupby(sorted(others, key=attrgetter("priority")), attrgetter("priority"))
        groups = [(NOBODY, leaving), *((priority, list(group)) for priority, group in by_priority)]
        largest_mib, largest_compute, clearing = ([0] * self._width for _ in range(3))
        largest_cpu = largest_bytes = most_cards = gone = 0
        for ceiling, group in groups:
            touched = set()
            for pod in group:
                own = _positions(pod, positions)
                touched |= own
                if ceiling != NOBODY:
                    largest_cpu = max(largest_cpu, pod.host.cpu_milli)
                    largest_bytes = max(largest_bytes, pod.host.memory_bytes)
                    most_cards = max(most_cards, len(own))
                    for i in own:
                        charge = state.uses[node.cards[i].uuid].charges[pod.uid]
                        # The arrays show no free memory on a card that its tenants have closed.
                        alone = charge.compute >= FULL_COMPUTE or node.cards[i].closes_when_full
                        freed_mib = node.cards[i].memory_mib if alone else charge.memory_mib
                        largest_mib[i] = max(largest_mib[i], freed_mib)
                        largest_compute[i] = max(largest_compute[i], charge.compute)
                        clearing[i] += _ONE_POD // len(own)
                state.remove(pod)
            for i in touched:
                kind, closed = cards[i][fields.KIND], host[fields.CLOSED]
                cards[i] = table.card_values(node.cards[i], kind, state, closed)
            by_field = list(zip(*cards, strict=True))
            host[: fields.FREE_PODS + 1] = fields.free_on_host(node, state)
            host[fields.EMPTY_CARDS] = by_field[fields.LEVEL].count(fields.EMPTY_LEVEL)
            gone += len(group)
            yield [
                *(row, ceiling, 0, ceiling == groups[-1][0], gone),
                *(max(by_field[fields.FREE_MIB]), max(by_field[fields.ROOM])),
                *(largest_cpu, largest_bytes, most_cards),
                *host,
                *chain(*by_field, largest_mib, largest_compute, clearing),
            ]


def _positions(pod: Booking, positions: dict[str, int]) -> set[int]:
    return {positions[grant.uuid] for grant in pod.grants if grant.uuid in positions}


def _largest(asks: tuple[Ask, ...]) -> tuple[int, int, int]:
    """The most empty cards, MiB on one card and compute on one card that any of the asks needs."""
    shares = [ask for ask in asks if ask.mig is None]
    return (
        max((ask.count for ask in shares if ask.exclusive), default=0),
        max((ask.memory_mib or 0 for ask in shares if not ask.exclusive), default=0),
        max((ask.compute for ask in shares), default=0),
    )


def _turns(short: Ints, at_a_time: Ints) -> Floats:
    turns: Floats = np.ceil(short / np.maximum(at_a_time, 1) - 1e-9)
    return turns
