"""Emptying nodes, and then cards, by moving pods. It is greedy, and moves no pod twice."""

from collections.abc import Collection, Mapping

import numpy as np
from msgspec import Struct

from gpuctl.core.allocator.placement import named_rows
from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.ledger.arrays import Bools, Floats
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Offer
from gpuctl.core.policies.binpack import Binpack
from gpuctl.objects.capacity import COMMITTED, capacity_type_of
from gpuctl.objects.ties import Tie
from gpuctl.scheduling.drain import empty_node
from gpuctl.scheduling.move_rules import MoveRules
from gpuctl.scheduling.moves import Move, Mover, largest_first, usable_rows
from gpuctl.scheduling.reservations import Owner
from gpuctl.scheduling.state import ClusterState

REPACK_STEPS = 10_000_000
_DEAR = 1e9  # above any price of binpack's

Card = tuple[str, str]
"""A node's name and a card's UUID."""


class Step(Struct, frozen=True):
    """Moves that together empty one node, or one card. One may stop after any step."""

    moves: tuple[Move, ...]
    node: str
    card: str | None = None


class Repack(Struct, frozen=True):
    """Steps, in an order that can be carried out."""

    steps: tuple[Step, ...]
    left: tuple[tuple[Booking, Tie], ...]
    """The pods that keep a GPU node from being emptied, and why each stays."""
    cards_in_use: int
    cards_freed: int
    ran_out: bool
    """The budget ended a search, so more may be possible."""

    @property
    def moves(self) -> list[Move]:
        return [move for step in self.steps for move in step.moves]

    @property
    def freed_nodes(self) -> list[str]:
        return sorted(step.node for step in self.steps if step.card is None)


def tenants(state: ClusterState, node: str) -> list[Booking]:
    """A node's pods, with or without a GPU, but for those that go when it does."""
    bookings = state.ledger.books(node).bookings.values()
    return [each for each in bookings if not state.pods[each.uid].belongs_to_node]


def repack(
    state: ClusterState,
    *,
    allow: Collection[str] = (),
    kept: Mapping[str, str] | None = None,
    resized: Mapping[str, Request] | None = None,
    inferred: Collection[str] = (),
    pinned: Mapping[Owner, Tie] | None = None,
    cards: bool = True,
    budget: WorkBudget | None = None,
    most: int | None = None,
) -> Repack:
    """The moves that empty GPU nodes and then, with `cards`, cards. The state is left as it was.

    Each move is safe, but for the risks in `allow`. `kept` has the nodes that must not be emptied,
    each with its mark. `inferred` has the UIDs of the pods whose card is a guess, and no such card
    is emptied alone. `Mover` explains `resized` and `pinned`. It stops after emptying `most` nodes.

    A node that is paid for anyway is filled first, and its pods go only to others like it. No other
    idle GPU node takes a pod.
    """
    budget = budget or WorkBudget(REPACK_STEPS)
    mover = Mover(state, budget, resized=resized, pinned=pinned, rules=MoveRules(state, allow))
    packer = _Packer(mover, kept or {})
    in_use = packer.cards_in_use()
    with state.ledger.trial():
        packer.free_nodes(most)
        if cards:
            packer.free_cards(inferred)
        freed = in_use - packer.cards_in_use()
    return Repack(tuple(packer.steps), packer.left(), in_use, freed, budget.ran_out)


class _LastToGo(Binpack):
    """Prefers the node that is the least likely to be emptied."""

    packs = False

    def __init__(self, ranks: Floats) -> None:
        self._ranks = ranks

    def node_costs(self, offer: Offer) -> Floats:
        costs: Floats = -_DEAR * self._ranks[offer.rows.index]
        return costs


class _UsedCards(Binpack):
    """Shuns empty cards, and the one that is being emptied.

    A node is priced again after a pod leaves it, so a change of `emptying` needs no new epoch.
    """

    packs = False
    emptying = (-1, -1)
    """A row, and a position in it."""

    def card_costs(self, offer: Offer) -> Floats:
        shunned = offer.tenants == 0
        shunned[offer.rows.index == self.emptying[0], self.emptying[1]] = True
        costs: Floats = super().card_costs(offer) + _DEAR * shunned
        return costs


class _Packer:
    """A GPU node in use is *open* until it is emptied, or is known to stay and so takes pods."""

    def __init__(self, mover: Mover, kept: Mapping[str, str]) -> None:
        self.steps: list[Step] = []
        self._mover, self._state, self._ledger = mover, mover.state, mover.state.ledger
        self._table, self._kept = self._ledger.table(), kept
        self._moved: set[str] = set()
        self._blocked: dict[str, list[tuple[Booking, Tie]]] = {}  # by node
        nodes = list(self._ledger.nodes())
        in_use = (node for node in nodes if node.cards and tenants(self._state, node.name))
        self._committed = named_rows(self._table, (n.name for n in nodes if _is_committed(n)))
        self._in_use = sorted(in_use, key=self._emptiest_first)
        self._usable = usable_rows(self._state)
        self._staying = named_rows(self._table, (node.name for node in nodes if not node.cards))
        self._open = named_rows(self._table, (node.name for node in self._in_use))
        self._cardless = self._staying.copy()
        ranks = np.zeros(self._table.capacity)
        for rank, node in enumerate(self._in_use):
            ranks[self._table.rows[node.name]] = rank
        self._last_to_go = _LastToGo(ranks)

    def cards_in_use(self) -> int:
        return len({(b.node, g.uuid) for b in self._ledger.bookings() for g in b.grants})

    def left(self) -> tuple[tuple[Booking, Tie], ...]:
        found = (each for pods in self._blocked.values() for each in pods)
        unmoved = (each for each in found if each[0].uid not in self._moved)
        return tuple(sorted(unmoved, key=lambda each: each[0].key))

    def free_nodes(self, most: int | None) -> None:
        untried = []
        for node in self._in_use:
            pods = tenants(self._state, node.name)
            ties = [(each, tie) for each in pods if (tie := self._mover.tie(each.uid))]
            if not ties and (mark := self._kept.get(node.name)):
                ties = [(each, Tie("node-kept", f"its node is marked {mark}")) for each in pods]
            if ties:
                self._blocked[node.name] = ties
                self._keep(node.name)
            else:
                untried.append(node.name)
        while untried and not self._mover.budget.ran_out:
            # A move can lift a rule, such as a spread, that stopped an earlier node.
            before = len(self.steps)
            untried = [
                name for name in untried if len(self.steps) != most and not self._empty_node(name)
            ]
            if len(self.steps) == before:
                break
        self._staying |= self._open

    def free_cards(self, inferred: Collection[str]) -> None:
        policy, loads = _UsedCards(), []
        for node in self._in_use:
            books = self._ledger.books(node.name)
            if node.name not in self._kept and self._staying[self._table.rows[node.name]]:
                for position, card in enumerate(node.cards):
                    if 0 < (load := booked_share(card, books.use(card.uuid))) < 1:
                        loads.append((load, node.name, position, card.uuid))
        for _, name, position, uuid in sorted(loads):
            uids = list(self._ledger.books(name).use(uuid).charges)
            stuck = (u in self._moved or u in inferred or self._mover.tie(u) for u in uids)
            if uids and not any(stuck):
                policy.emptying = self._table.rows[name], position
                self._empty_card((name, uuid), uids, policy)

    def _emptiest_first(self, node: Node) -> tuple[bool, float, int, str]:
        """Of nodes that hold as much, the large one stays, since it has room for others."""
        books = self._ledger.books(node.name)
        load = sum(booked_share(card, books.use(card.uuid)) for card in node.cards)
        return _is_committed(node), load, len(node.cards), node.name

    def _keep(self, name: str) -> None:
        row = self._table.rows[name]
        self._open[row], self._staying[row] = False, True

    def _empty_node(self, name: str) -> bool:
        """False if it may be worth another try."""
        leaving, row = sorted(tenants(self._state, name), key=largest_first), self._table.rows[name]
        if any(each.uid in self._moved for each in leaving):
            return True
        self._open[row] = self._staying[row] = False
        if (moves := self._move_all(name, leaving)) is None:
            self._keep(name)
            return False
        for move in moves:
            self._keep(move.after.node)
        self._blocked.pop(name, None)
        self._committed[row] = False
        self._record(Step(tuple(moves), name))
        return True

    def _usable_from(self, name: str) -> Bools:
        if self._committed[self._table.rows[name]]:
            return self._usable & (self._committed | self._cardless)
        return self._usable

    def _move_all(self, name: str, leaving: list[Booking]) -> list[Move] | None:
        mover, moves = self._mover, list[Move]()
        usable = self._usable_from(name)
        staying, others = self._staying & usable, self._open & usable
        is_paid = self._committed[self._table.rows[name]]
        paid = None if is_paid or not self._committed.any() else self._committed & usable
        cards = len(self._ledger.books(name).uses)

        def move_one(uid: str) -> bool:
            move = None if paid is None else mover.move(uid, paid)
            move = move or mover.move(uid, staying) or mover.move(uid, others, self._last_to_go)
            if move is not None:
                staying[self._table.rows[move.after.node]] = True
                moves.append(move)
            return move is not None

        with self._ledger.trial() as trial:
            if stuck := empty_node(self._state, (each.uid for each in leaving), move_one):
                booking = next(each for each in leaving if each.uid == stuck)
                self._blocked[name] = [(booking, mover.why_not(stuck, staying | others))]
                return None
            if self._opened(moves) > cards:
                tie = Tie("no-gain", "its node's pods would take more cards elsewhere")
                self._blocked[name] = [(each, tie) for each in leaving]
                return None
            trial.keep()
        return moves

    def _empty_card(self, card: Card, uids: list[str], policy: _UsedCards) -> None:
        ledger, moves, rows = self._ledger, list[Move](), self._staying & self._usable_from(card[0])
        with ledger.trial() as trial:
            for each in sorted(filter(None, map(ledger.booking, uids)), key=largest_first):
                move = self._mover.move(each.uid, rows, policy)
                if move is None or card in _cards(move.after) or self._opened([move]):
                    return
                moves.append(move)
            trial.keep()
        if not tenants(self._state, card[0]):
            self._staying[self._table.rows[card[0]]] = False
            self._blocked.pop(card[0], None)
            self._record(Step(tuple(moves), card[0]))
        else:
            self._record(Step(tuple(moves), *card))

    def _opened(self, moves: list[Move]) -> int:
        """How many cards have no tenant but those that these moves brought."""
        uids = {move.after.uid for move in moves}
        targets = {card for move in moves for card in _cards(move.after)}
        return sum(self._ledger.books(n).use(uuid).charges.keys() <= uids for n, uuid in targets)

    def _record(self, step: Step) -> None:
        self.steps.append(step)
        self._moved.update(move.after.uid for move in step.moves)


def _is_committed(node: Node) -> bool:
    return capacity_type_of(node.labels) in COMMITTED


def _cards(booking: Booking) -> set[Card]:
    return {(booking.node, grant.uuid) for grant in booking.grants}
