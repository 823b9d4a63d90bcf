"""Free GPU capacity that none of the present pods could use, and the largest request that fits."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core import feasibility
from gpuctl.core.feasibility import AskFit, Rows
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Bools, Ints, Table
from gpuctl.core.ledger.card_fit import card_fits
from gpuctl.core.ledger.card_fit import in_service as in_service
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.ledger.node_state import CardUse
from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.inventory import FULL_COMPUTE, Card
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, HostNeeds, Request, Shape

CAUSES = ("model", "fragments", "host", "")
"""By how near the nearest pod comes: none accepts the card, too little of it is free, or there is
no CPU or memory beside it. The last is for capacity that is not stranded."""


class Largest(Struct):
    whole_cards: int = 0
    """On one node."""
    memory_mib: int = 0
    """On one card."""
    compute: int = 0
    mig_profile: str | None = None


def booked_share(card: Card, use: CardUse) -> float:
    """How much of a card is booked.

    From 0 to 1, by whichever resource is fullest. Time-sliced tenants book only a slot.
    """
    if not use.charges:
        return 0.0
    if not use.memory_mib and not use.compute:
        return min(use.slots / max(card.slots, 1), 1.0)
    by_memory = use.memory_mib / card.memory_mib if card.memory_mib else 0.0
    return min(max(by_memory, use.compute / FULL_COMPUTE), 1.0)


def causes(ledger: Ledger, requests: Iterable[Request]) -> dict[str, list[str]]:
    """By node, one of `CAUSES` for each card. With no GPU pod to judge by, nothing is stranded."""
    table = ledger.table()
    hosts: dict[tuple[Shape, Constraints | None], set[HostNeeds]] = {}
    for shape, rules in {(r.shape, r.constraints) for r in requests if r.shape.needs_gpu}:
        hosts.setdefault((replace(shape, host=HostNeeds()), rules), set()).add(shape.host)
    nearest = np.full(table.cards[:, fields.KIND].shape, 0 if hosts else len(CAUSES) - 1)
    for rows, system in _by_system(table):
        for (shape, rules), needs in hosts.items():
            for ask in shape.asks_on(system):
                reach = _reach(rows, ask, shape, rules, needs)
                nearest[rows.index] = np.maximum(nearest[rows.index], reach)
    return {name: [CAUSES[n] for n in nearest[row].tolist()] for name, row in table.rows.items()}


def _by_system(table: Table) -> Iterator[tuple[Rows, str]]:
    """The nodes that have any room, by the system that serves them."""
    roomy = (table.cards[:, fields.ROOM] >= 0).any(axis=1)
    for number, system in enumerate(table.systems.values):
        if len(index := (roomy & (table.hosts[:, fields.SYSTEM] == number)).nonzero()[0]):
            yield Rows(table, index), system


def _reach(
    rows: Rows, ask: Ask, shape: Shape, rules: Constraints | None, needs: set[HostNeeds]
) -> Ints:
    ask_fit = AskFit.of(rows.table, ask, shape.cards)

    def enough(cards: Bools) -> Bools:
        result: Bools = cards & (cards.sum(axis=1, keepdims=True) >= ask_fit.least_cards)
        return result

    accepted = enough(ask_fit.codes[rows.kinds.T] == Code.FITS)
    if rules is not None:
        accepted &= (feasibility.constraint_codes(rows.table, rules)[rows.index] == Code.FITS)[
            :, None
        ]
    fitting = accepted & enough(ask_fit.fitting(rows))
    beside = np.zeros(len(rows.index), np.bool_)
    for host in needs:
        beside |= feasibility.host_fits(rows, host)
    return accepted.astype(np.int64) + fitting + (fitting & beside[:, None])


def largest(ledger: Ledger) -> Largest:
    """The largest requests that fit now, for a pod that tolerates all and needs next to no CPU."""
    found, slice_mib = Largest(), 0
    for node in ledger.nodes():
        books, whole = ledger.books(node.name), 0
        full = books.cpu_milli >= node.cpu_milli or books.memory_bytes >= node.memory_bytes
        if full or books.unsettled or len(books.bookings) >= node.max_pods:
            continue
        for card in filter(functools.partial(in_service, node), node.cards):
            use = books.use(card.uuid)
            for profile in card.mig.profiles if card.mig else ():
                ask = Ask(mig=profile.name, compute=0)
                if profile.memory_mib > slice_mib and _fits(card, use, ask):
                    found.mig_profile, slice_mib = profile.name, profile.memory_mib
            if card.mig or (use.charges and not use.memory_mib and not use.compute):
                continue  # the room of a time-sliced card is not known
            if _fits(card, use, Ask()):
                whole, found.compute = whole + 1, FULL_COMPUTE
            free_mib, room = use.free_memory_mib(card), use.compute_room(card)
            by_memory = free_mib * FULL_COMPUTE // card.memory_mib if card.memory_mib else room
            compute = min(room, by_memory)
            if free_mib > found.memory_mib and _fits(
                card, use, Ask(memory_mib=free_mib, compute=0)
            ):
                found.memory_mib = free_mib
            if compute > found.compute and _fits(
                card, use, Ask(compute=compute, memory_percent=compute)
            ):
                found.compute = compute
        found.whole_cards = max(found.whole_cards, whole)
    return found


def _fits(card: Card, use: CardUse, ask: Ask) -> bool:
    return card_fits(card, use, ask) is Code.FITS
