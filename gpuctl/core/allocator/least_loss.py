"""Whom to evict from one node when victims differ: those of the lowest tiers, that lose the least.

Arrays find the lowest tier at which some node could have room, and put those nodes in order.
`victim_search` then looks at one node at a time.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct

from gpuctl.core import feasibility
from gpuctl.core.allocator import holdings as column
from gpuctl.core.allocator.holdings import Holdings
from gpuctl.core.allocator.node_search import NodeSearch
from gpuctl.core.allocator.preemption import Preemption
from gpuctl.core.allocator.shortages import Victims
from gpuctl.core.allocator.victim_search import Excluded, Permitted, VictimSearch
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.core.ledger.card_fit import kind_fits
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Request, Shape, leading
from gpuctl.core.policies import Policy

Harm = tuple[float, float]
"""The highest tier among some victims, and what they lose in all."""
GONE, STAYS = -math.inf, math.inf
"""The tiers of a pod that is leaving anyway, and of one that may not be evicted."""

_NODES_COMPARED = 24  # once there is a plan
_STEPS_PER_NODE = 2_000
_TIERS_TRIED_IN_TURN = 8


class Choice(Struct, frozen=True):
    """Who may go. `tiers` and `losses` are by entry of the holdings; `harm` has the last word."""

    tiers: Floats
    losses: Floats
    harm: Callable[[Victims], Harm]
    permitted: Permitted
    floor: float = GONE
    """Victims of this tier go anyway, for other pods, so no lower tier is any better."""


def least_loss(
    holdings: Holdings,
    request: Request,
    policy: Policy,
    rows: Bools,
    choice: Choice,
    excluded: Excluded | None,
    budget: WorkBudget,
) -> Preemption | None:
    """The least harmful evictions on one of these rows. The ledger is left as it was."""
    ledger, shape = holdings.ledger, request.shape
    table = ledger.table()
    if (
        request.constraints
        and (barred := feasibility.barred(table, request.constraints)) is not None
    ):
        rows = rows & ~barred
    exclusions = excluded() if excluded else None
    for code, barred in exclusions.by_code.items() if exclusions else ():
        if not code.eviction_could_help:
            rows = rows & ~barred
    room = _Room(holdings, shape, rows, choice)
    best: tuple[int, Victims, Victims] | None = None
    to_beat: Harm = (STAYS, math.inf)
    for tier in room.tiers_to_try(choice.floor):
        compared = 0
        for guess, row in room.hopeful(tier) if tier <= to_beat[0] else ():
            compared += best is not None
            if (tier, guess) >= to_beat or compared > _NODES_COMPARED or not budget.spend(3):
                break
            pods = [(pod, choice.tiers[entry]) for pod, entry in holdings.on_row(row)]
            gone = tuple(pod for pod, own in pods if own == GONE)
            pool = sorted((pod for pod, own in pods if GONE < own <= tier), key=lambda p: p.key)
            part = budget.part(_STEPS_PER_NODE)
            search = _Search(
                ledger, table.names[row], shape, gone, choice.permitted, excluded, part
            )
            if (victims := search.least(pool, choice.harm, to_beat)) is not None:
                best, to_beat = (row, victims, gone), choice.harm(victims)
                if not victims:
                    break
        if to_beat[0] <= tier:
            break
    if best is None:
        return None
    row, victims, gone = best
    policy.prepare()
    with ledger.trial():
        for pod in (*gone, *victims):
            ledger.release(pod.uid)
        on_node = NodeSearch(ledger.table(), shape, policy)
        found = on_node.place(row, WorkBudget()) or on_node.place(row, WorkBudget(), priced=False)
    return Preemption(found, victims) if found else None


class _Room:
    """What the nodes would have free without the pods up to a tier, by amounts alone."""

    def __init__(self, holdings: Holdings, shape: Shape, rows: Bools, choice: Choice) -> None:
        self._table = table = holdings.ledger.table()
        self._shape = shape
        if shape.needs_gpu:
            rows = rows & (table.hosts[:, fields.CLOSED] == fields.OPEN)
        self._rows = rows.nonzero()[0]
        places = np.full(table.capacity + 1, -1)
        places[self._rows] = np.arange(len(self._rows))
        place = places[holdings.columns[column.ROW].astype(np.int64)]
        entries = (place >= 0).nonzero()[0]
        self._held, self._place = holdings.columns[:, entries], place[entries]
        self._tiers = choice.tiers[entries]
        self._losses = choice.losses[entries] * self._held[column.PART]
        position = self._held[column.POSITION].astype(np.int64)
        self._cells = len(self._rows) * table.width
        self._cell = np.where(position >= 0, self._place * table.width + position, self._cells)
        self._size_mib = table.cards[self._rows, fields.MEMORY_MIB]
        self._read_asks()
        self._fitting = functools.cache(self._fit)

    def tiers_to_try(self, floor: float) -> Iterator[float]:
        """From the lowest at which a node may have room. With very many, it skips ever more."""
        tiers = np.unique(np.append(self._tiers[self._tiers < STAYS], floor)).tolist()
        tiers = tiers[bisect.bisect_left(tiers, floor) :]
        at = bisect.bisect_left(tiers, True, key=lambda tier: bool(self._fitting(tier)[0].any()))
        for tried in range(len(tiers)):
            if at >= len(tiers):
                return
            yield tiers[at]
            step = 2 ** max(tried - _TIERS_TRIED_IN_TURN, 0)
            at = max(min(at + step, len(tiers) - 1), at + 1)

    def hopeful(self, tier: float) -> Iterator[tuple[float, int]]:
        """The rows that may have room, each after about what it would lose, the least first."""
        nodes, cards = self._fitting(tier)
        guesses = np.zeros(len(self._rows))
        if self._shape.needs_gpu and tier > GONE:
            by_card = np.sort(np.where(cards, self._card_losses(tier), np.inf), axis=1)
            taken = np.arange(by_card.shape[1]) < self._count[:, None]
            guesses = np.where(taken, by_card, 0).sum(axis=1)
        places = nodes.nonzero()[0]
        places = places[np.argsort(guesses[places], kind="stable")]
        return zip(guesses[places].tolist(), self._rows[places].tolist(), strict=True)

    def _read_asks(self) -> None:
        """What the pod's largest container takes of each card, under the node's system."""
        table, shape, size = self._table, self._shape, len(self._rows)
        self._wanted_mib: Ints = np.full((size, table.width), -1)
        self._compute, self._count = np.zeros((size, 1)), np.ones(size, np.int64)
        self._exclusive = np.zeros((size, 1), np.bool_)
        systems, kinds = (
            table.hosts[self._rows, fields.SYSTEM],
            table.cards[self._rows, fields.KIND],
        )
        for number, system in enumerate(table.systems.values):
            if asks := shape.asks_on(system):
                ask, here = leading(asks), systems == number
                fits = (kind_fits(kind, ask, shape.cards) for kind in table.kinds.values)
                by_kind = np.array([mib if code is Code.FITS else -1 for code, mib in fits])
                self._wanted_mib[here] = by_kind[kinds[here]]
                self._compute[here], self._exclusive[here] = ask.compute, ask.exclusive
                self._count[here] = ask.count if ask.distinct and ask.mig is None else 1

    def _by_card(self, amounts: Floats | Bools) -> Floats:
        sums = np.bincount(self._cell, amounts, self._cells + 1)
        return sums[:-1].astype(np.float64).reshape(self._size_mib.shape)

    def _shortage(self, staying: Bools) -> Floats:
        """For each card, the part of it that the pod lacks."""
        memory_mib = self._by_card(self._held[column.MEMORY_MIB] * staying) + self._wanted_mib
        compute = self._by_card(self._held[column.COMPUTE] * staying) + self._compute
        by_memory = (memory_mib - self._size_mib) / np.maximum(self._size_mib, 1)
        by_compute = np.where(self._compute > 0, compute / FULL_COMPUTE - 1, 0)
        shared: Floats = np.maximum(np.where(self._size_mib > 0, by_memory, 0), by_compute)
        if not self._exclusive.any():
            return shared
        return np.where(self._exclusive, self._by_card(staying) > 0, shared)

    def _fit(self, tier: float) -> tuple[Bools, Bools]:
        """The nodes, and the cards, that would have room."""
        staying, host, size = self._tiers > tier, self._shape.host, len(self._rows)
        cards = (self._wanted_mib >= 0) & (self._shortage(staying) <= 0)
        nodes = np.ones(size, np.bool_)
        if self._shape.needs_gpu:
            nodes = cards.sum(axis=1) >= self._count
        for wanted, held, total in (
            (host.cpu_milli, column.CPU_MILLI, fields.CPU),
            (host.memory_bytes, column.HOST_BYTES, fields.BYTES),
        ):
            if wanted:
                used = np.bincount(self._place, self._held[held] * staying, size)
                nodes &= used + wanted <= self._table.hosts[self._rows, total]
        return nodes, cards

    def _card_losses(self, tier: float) -> Floats:
        """About what freeing each card would lose, as if parts of pods could be evicted."""
        present = self._tiers > GONE
        victims = present & (self._tiers <= tier)
        shortage = self._shortage(present)
        sizes_mib = np.append(np.maximum(self._size_mib.ravel(), 1), 1)[self._cell]
        parts = np.maximum(
            self._held[column.MEMORY_MIB] / sizes_mib, self._held[column.COMPUTE] / FULL_COMPUTE
        )
        least, rates = np.full((2, self._cells + 1), np.inf)
        np.minimum.at(least, self._cell[victims], self._losses[victims])
        np.minimum.at(rates, self._cell[victims], (self._losses / np.maximum(parts, 1e-6))[victims])
        least, rates = (each[:-1].reshape(shortage.shape) for each in (least, rates))
        by_parts = np.maximum(least, rates * np.maximum(shortage, 1e-9))
        whole = self._by_card(self._losses * victims)
        return np.where(shortage > 0, np.where(self._exclusive, whole, by_parts), 0)


class _Search(VictimSearch):
    """The same branching, bounded by the harm done in place of how many go."""

    def least(
        self, pool: list[Booking], harm: Callable[[Victims], Harm], below: Harm
    ) -> Victims | None:
        self._harm, self._below = harm, below
        self._run({pod.uid: pod for pod in pool})
        return self._best

    def _could_be_better(self, victims: Victims, more: float) -> bool:
        return more < math.inf and self._harm(victims) < self._below

    def _keep(self, victims: Victims) -> None:
        self._best, self._below = victims, self._harm(victims)
