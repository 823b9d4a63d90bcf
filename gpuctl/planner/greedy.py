"""The greedy search: giving up nodes, or swapping them for cheaper ones, one at a time."""

import math
from collections import Counter
from collections.abc import Callable, Collection

from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import Node
from gpuctl.planner.exchanges import Exchanges
from gpuctl.planner.fleet import Offering
from gpuctl.planner.provisioner import Provisioner
from gpuctl.planner.simulation import Simulation
from gpuctl.scheduling.drain import empty_node

_REPLACEMENTS_TRIED = 4
_PATIENCE = 20
"""The likeliest nodes of a kind are tried first, so after so many in vain the rest are not."""


def drain(sim: Simulation, name: str, rows: Bools) -> bool:
    """Move all of a node's tenants to these rows, or none."""
    uids = sim.fleet.largest_first(sim.tenants(name))
    with sim.ledger.trial() as trial:
        if empty_node(sim.state, uids, lambda uid: sim.put(uid, rows)) is not None:
            return False
        trial.keep()
    for uid in uids:
        sim.note(uid)
    return True


def _drain_by_exchanges(sim: Simulation, name: str, rows: Bools) -> bool:
    exchanges = Exchanges(sim, rows)
    with sim.ledger.trial() as trial:
        if empty_node(sim.state, sim.fleet.largest_first(sim.tenants(name)), exchanges.put):
            return False
        trial.keep()
    for uid in exchanges.moved:
        sim.note(uid)
    return True


def move_displaced(
    sim: Simulation,
    rows: Bools | None,
    provisioner: Provisioner | None = None,
    buys_for: Collection[str] | None = None,
) -> None:
    """Move the pods that cannot stay, to these rows or to any. Each may make room for another."""
    left = sim.fleet.largest_first(sorted(sim.fleet.demand.displaced - sim.moved))
    while left:
        for uid in left:
            if sim.put(uid, sim.open_rows() if rows is None else rows):
                sim.note(uid)
        if sim.moved.isdisjoint(left):
            wanted = (uid for uid in left if buys_for is None or uid in buys_for)
            first = next(
                (u for u in wanted if provisioner and provisioner.provision(u, len(left), sim.put)),
                None,
            )
            if first is None:
                return
            sim.note(first)
        left = [uid for uid in left if uid not in sim.moved]


def drop_idle(sim: Simulation) -> None:
    for name in list(sim.present):
        if name not in sim.fleet.forced and not sim.tenants(name):
            sim.remove(name)


def emptied_commitments(sim: Simulation) -> list[str]:
    """Empty what committed nodes can be, onto the others that stay. It saves no cash."""
    fleet = sim.fleet
    tied = {fleet.homes[uid].node for uid in fleet.fixed}
    names = sorted(fleet.committed - tied - fleet.kept.keys(), key=lambda n: (_load(sim, n), n))
    freed = [name for name in names if not sim.tenants(name)]
    failures = 0
    for name in names:
        if name not in freed and failures < _PATIENCE:
            if drain(sim, name, sim.open_rows(but=[*freed, name])):
                freed.append(name)
                failures = 0
            else:
                failures += 1
    return sorted(freed)


class Trimmer:
    """Gives up nodes, or swaps them for cheaper ones, for as long as `holds` stays true."""

    def __init__(
        self,
        sim: Simulation,
        budget: WorkBudget,
        max_moves: int | None = None,
        holds: Callable[[], bool] | None = None,
        *,
        exchanges: bool = False,
    ) -> None:
        """With `exchanges`, pods on other nodes make room. Nothing then counts or undoes moves."""
        self._drain = _drain_by_exchanges if exchanges else drain
        self._sim, self._budget, self._holds = sim, budget, holds
        self._max_moves = math.inf if max_moves is None else max_moves
        self._provisioner = Provisioner(sim)

    def trim(self, *, by_moves: bool = False, floor: float = 0) -> None:
        """Nodes go in the order of their price for what they hold, or `by_moves` for their pods.

        No cost below `floor` is possible.
        """
        sim = self._sim

        def rank(name: str) -> tuple[bool, float, int, bool]:
            moves = self._moves_off(name)
            burden = moves if by_moves else _load(sim, name)
            worth = round(burden / (sim.present[name].hourly or 1e-9), 6)
            return not self._is_over_cap(name), worth, moves, name in sim.fleet.nodes

        for change in (self._give_up, self._replace, self._give_up):
            while True:
                before, failures = sim.hourly, Counter[Offering | None]()
                names = sorted(sim.present.keys() - sim.fleet.forced)
                for name in sorted(names, key=rank):
                    steps, offering = sim.steps, sim.offering_of.get(name)
                    if failures[offering] < _PATIENCE and self._may_empty(name):
                        failures[offering] = 0 if change(name) else failures[offering] + 1
                    if sim.hourly <= floor + 1e-9 or not self._budget.spend(sim.steps - steps):
                        return
                if sim.hourly >= before - 1e-9:
                    break

    def _moves_off(self, name: str) -> int:
        sim = self._sim
        return sum(uid not in sim.placed for uid in sim.tenants(name))

    def _may_empty(self, name: str) -> bool:
        return len(self._sim.moved) + self._moves_off(name) <= self._max_moves

    def _is_over_cap(self, name: str) -> bool:
        caps = self._sim.present[name].caps
        return bool(caps) and any(cap in self._sim.over_caps() for cap, _ in caps)

    def _give_up(self, name: str) -> bool:
        sim = self._sim
        before = list(filter(None, map(sim.ledger.booking, sim.tenants(name))))
        if before and not self._drain(sim, name, sim.open_rows(but=[name])):
            return False
        sim.remove(name)
        if self._holds is None or self._holds():
            return True
        sim.restore(name)
        for booking in before:
            sim.ledger.book(booking)
            sim.note(booking.uid)
        return False

    def _replace(self, name: str) -> bool:
        """One cheaper node, or several of one kind, take what the others have no room for."""
        sim = self._sim
        hourly = math.inf if self._is_over_cap(name) else sim.present[name].hourly
        tenants = sim.fleet.largest_first(sim.tenants(name))
        if tenants:
            offerings = list(self._provisioner.holding(tenants[0]))
        else:  # it is a reserve
            models = _models(sim.ledger.node(name))
            offerings = [each for each in sim.fleet.offerings if _models(each.node) == models]
        cheaper = [o for o in offerings if o.price.hourly < hourly and sim.can_acquire(o)]
        cheaper.sort(key=lambda offering: (offering.price.hourly, not sim.owns_spare(offering)))
        seen: Counter[object] = Counter()
        for offering in cheaper:
            seen[offering.price] += 1
            if seen[offering.price] > _REPLACEMENTS_TRIED:
                continue
            new: list[str] = []
            while len(new) < min(max(len(tenants), 1), _REPLACEMENTS_TRIED):
                if (len(new) + 1) * offering.price.hourly >= hourly or not sim.can_acquire(
                    offering
                ):
                    break
                new.append(sim.acquire(offering))
                if self._give_up(name):
                    return True
            for each in new:
                sim.remove(each)
        return False


def _models(node: Node | None) -> set[str]:
    return {card.model for card in node.cards} if node else set()


def _load(sim: Simulation, name: str) -> float:
    """Its cards in use, or for a node with none the part of its CPU."""
    books = sim.ledger.books(name)
    assert books.node is not None
    if not sim.tenants(name):
        return 0
    cards = sum(booked_share(card, books.use(card.uuid)) for card in books.node.cards)
    return cards or books.cpu_milli / max(books.node.cpu_milli, 1)
