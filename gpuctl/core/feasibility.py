"""Which cards and hosts could take a pod, asked of many nodes at once.

For a pod with one GPU container on distinct cards the answer is exact. For any other it is a
necessary condition, and `gpuctl.core.allocator.assignment` has the last word.
"""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import (
    EMPTY_LEVEL,
    LEVELS_PER_COMPUTE,
    Bools,
    Ints,
    Table,
    map_distinct,
)
from gpuctl.core.ledger.card_fit import Kind, kind_fits
from gpuctl.core.model import constraints as fit
from gpuctl.core.model import mig, topology
from gpuctl.core.model.inventory import UNLIMITED
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, CardFilter, HostNeeds, Shape

NO_PLACE = -1
_BATCH_ROWS = 8192  # bounds the memory of one step; smaller ones cost more in calls


class Rows:
    """A copy of some of the table's rows, for use before the table next changes.

    `host` is indexed ``[field, node]``, and the four card fields that every decision reads are
    indexed ``[card, node]``. `cards` has all fields, indexed like the table, and costs more.
    """

    __slots__ = ("_cards", "free_mib", "host", "index", "kinds", "levels", "room", "table")

    def __init__(self, table: Table, index: Ints, columns: Ints | None = None) -> None:
        """Copy these rows.

        `columns` stands in for those of the table, to ask about the nodes in another state.
        """
        self.table, self.index, width = table, index, table.width
        start = fields.HOST_FIELDS
        copy = table.columns[: start + 4 * width].take(index, 1) if columns is None else columns
        self.host: Ints = copy[:start]
        self.kinds: Ints = copy[start : start + width]
        self.free_mib: Ints = copy[start + width : start + 2 * width]
        self.room: Ints = copy[start + 2 * width : start + 3 * width]
        self.levels: Ints = copy[start + 3 * width : start + 4 * width]
        self._cards: Ints | None = None
        if columns is not None:
            self._cards = columns[start:].reshape(-1, width, len(index)).transpose(2, 0, 1)

    @property
    def cards(self) -> Ints:
        if self._cards is None:
            by_card = self.table.cards.transpose(1, 2, 0).take(self.index, 2)
            self._cards = by_card.transpose(2, 0, 1)
        return self._cards


def by_meaning(table: Table, index: Ints, shape: Shape) -> Iterator[tuple[Rows, tuple[Ask, ...]]]:
    """Split rows by what the shape asks for there, which depends on who serves the node's cards."""
    systems = table.systems.values
    groups = [(index, systems[-1])]
    if len(systems) > 2 and shape.needs_gpu:
        numbers = table.hosts[index, fields.SYSTEM]
        groups = [(index[numbers == n], systems[n]) for n in np.unique(numbers).tolist()]
    for group, system in groups:
        for start in range(0, len(group), _BATCH_ROWS):
            yield Rows(table, group[start : start + _BATCH_ROWS]), shape.asks_on(system)


@functools.lru_cache(maxsize=16_384)
def level_on(kind: Kind, ask: Ask, accepted: CardFilter) -> int:
    """The levels that the ask takes of such a card; 0 if it cannot use it, or books no amount."""
    code, wanted_mib = kind_fits(kind, ask, accepted)
    if code != Code.FITS:
        return 0
    by_memory = -(-wanted_mib * EMPTY_LEVEL // kind.memory_mib) if kind.memory_mib else 0
    if ask.memory_mib is None and ask.mig is None:
        by_memory = ask.memory_percent * LEVELS_PER_COMPUTE
    return min(max(by_memory, ask.compute * LEVELS_PER_COMPUTE), EMPTY_LEVEL)


class AskFit:
    """One ask, judged against each kind of card in a table."""

    def __init__(self, ask: Ask, accepted: CardFilter) -> None:
        self.ask = ask
        self.accepted = accepted
        self.least_cards = ask.count if ask.distinct and ask.mig is None else 1
        self.wants_links = self.least_cards > 1 and (ask.exclusive or accepted.nvlink)
        self.codes = self.wanted_mib = self.levels = self._bar_mib = np.zeros(0, np.int64)

    @staticmethod
    def of(table: Table, ask: Ask, accepted: CardFilter) -> "AskFit":
        ask_fit = table.derived((ask, accepted), lambda: AskFit(ask, accepted))
        if len(ask_fit.codes) != len(table.kinds.values):
            verdicts = [kind_fits(kind, ask, accepted) for kind in table.kinds.values[1:]]
            verdicts.insert(0, (Code.TOO_FEW_CARDS, 0))
            ask_fit.codes, ask_fit.wanted_mib = np.array(verdicts).T
            ask_fit.levels = np.array(
                [level_on(kind, ask, accepted) for kind in table.kinds.values]
            )
            needed_mib = 0 if ask.exclusive else ask_fit.wanted_mib  # its compute bars any tenant
            ask_fit._bar_mib = np.where(ask_fit.codes == Code.FITS, needed_mib, UNLIMITED)
        return ask_fit

    def fitting(self, rows: Rows) -> Bools:
        """The cards that have room for the ask now."""
        if self.ask.mig is None:
            fits = self._bar_mib.take(rows.kinds) <= rows.free_mib
            fits &= rows.room >= self.ask.compute
        else:
            fits = (self.codes[rows.kinds] == Code.FITS) & (rows.room >= 0)
            fits &= self.mig_losses(rows).T != NO_PLACE
        by_node: Bools = fits.T
        if self.accepted.uuids or self.accepted.excluded_uuids:
            by_node &= self.named(rows)
        return by_node

    def named(self, rows: Rows) -> Bools:
        """The cards that the pod's lists of UUIDs allow."""
        allowed = np.ones(rows.kinds.T.shape, np.bool_)
        for i, row in enumerate(rows.index.tolist()):
            if node := rows.table.books[row].node:
                allowed[i, : len(node.cards)] = [
                    self.accepted.accepts_uuid(card.uuid) for card in node.cards
                ]
        return allowed

    def mig_losses(self, rows: Rows) -> Ints:
        """What the best place on each card destroys, or `NO_PLACE`."""

        def loss(layout: int) -> int:
            offered, used = rows.table.layouts.values[layout]
            profile = mig.profile_for(offered, self.ask)
            choices = mig.choices(offered, used, profile) if profile else ()
            return choices[0][0] if choices else NO_PLACE

        return map_distinct(rows.cards[:, fields.LAYOUT], loss)

    def linkage(self, rows: Rows, usable: Bools) -> Ints:
        """How well NVLink serves each node's best set of usable cards."""

        def best(key: int) -> int:
            links, free = split_key(rows.table, key)
            chosen = links.best_set(free, self.ask.count, self.accepted.nvlink) if links else 0
            return links.linkage(chosen) if links and chosen else topology.UNLINKED

        return map_distinct(topology_keys(rows, usable), best)


def topology_keys(rows: Rows, cards: Bools) -> Ints:
    """For each node, its topology and a set of its cards, in one integer."""
    cards = cards[:, : topology.MAX_CARDS]
    numbers = rows.host[fields.TOPOLOGY]
    masks = cards @ (1 << np.arange(cards.shape[1]))
    return np.where(numbers > 0, numbers << topology.MAX_CARDS | masks, 0)


def split_key(table: Table, key: int) -> tuple[topology.Topology | None, int]:
    number, mask = divmod(key, 1 << topology.MAX_CARDS)
    return table.topologies.values[number], mask


def host_limits(table: Table, host: HostNeeds) -> Iterator[tuple[Code, str, int, Ints]]:
    """Each host resource that the pod needs: its code and name, how much, and what rows have."""
    yield Code.POD_LIMIT, "pods", host.pods, table.hosts[:, fields.FREE_PODS]
    if host.cpu_milli:
        yield Code.HOST_CPU, "cpu", host.cpu_milli, table.hosts[:, fields.FREE_CPU]
    if host.memory_bytes:
        yield Code.HOST_MEMORY, "memory", host.memory_bytes, table.hosts[:, fields.FREE_BYTES]
    for name, amount in host.other:
        yield Code.OTHER_RESOURCE, name, amount, table.free_other(name)


def host_fits(rows: Rows, host: HostNeeds) -> Bools:
    """Whether all of `host_limits` are met."""
    fits: Bools = np.logical_and.reduce(rows.host[: fields.FREE_PODS + 1] >= _as_column(host))
    for name, amount in host.other:
        fits &= rows.table.free_other(name)[rows.index] >= amount
    return fits


@functools.lru_cache(maxsize=4096)
def _as_column(host: HostNeeds) -> Ints:
    """In the order of the table's fields, from FREE_CPU to FREE_PODS."""
    return np.array([[host.cpu_milli], [host.memory_bytes], [host.pods]])


class _Verdicts:
    def __init__(self, rows: int) -> None:
        self.codes = np.zeros(rows, np.int8)
        self.barred: Bools | None = None
        self.version = 0


def _verdicts(table: Table, constraints: fit.Constraints) -> _Verdicts:
    """Each row's verdict on the constraints.

    Worked out again only for nodes that have themselves changed.
    """
    verdicts = table.derived(constraints, lambda: _Verdicts(len(table.stamps)))
    if verdicts.version < table.last_node_change:
        for row in (table.node_stamps > verdicts.version).nonzero()[0].tolist():
            node = table.books[row].node
            verdicts.codes[row] = fit.check(constraints, node)[0] if node else Code.NO_NODES
        closed = (verdicts.codes != Code.FITS) & (verdicts.codes != Code.NO_NODES)
        verdicts.barred, verdicts.version = closed if closed.any() else None, table.version
    return verdicts


def constraint_codes(table: Table, constraints: fit.Constraints) -> NDArray[np.int8]:
    """`fit.check` for every row."""
    return _verdicts(table, constraints).codes


def barred(table: Table, constraints: fit.Constraints) -> Bools | None:
    """The nodes that the constraints rule out; None if there are none."""
    return _verdicts(table, constraints).barred
