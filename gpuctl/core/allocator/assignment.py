"""The search for cards on one node, for a pod with several GPU containers or slices.

It is depth first and tries the preferred cards first, so it seldom has to back up. When it must,
two things keep it short. Cards that are alike share a number, so a dead end is recognised in any
order of cards or containers, and on any other node. And `bounds.needs` cuts off a branch as soon as
the containers still to come cannot fit.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from gpuctl.core.allocator import bounds, preference
from gpuctl.core.allocator.preference import Costs
from gpuctl.core.ledger.card_fit import Kind, card_fits, fit_together, kind_fits
from gpuctl.core.ledger.node_state import CardUse, NodeState
from gpuctl.core.model import mig, topology
from gpuctl.core.model.booking import Charge, Grant, charges
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Mig, MigSlice
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, CardFilter, Role, size_of

Prices = Callable[[Ask], Costs]


def needs_search(asks: tuple[Ask, ...]) -> bool:
    """Whether each ask can fit a node, and the pod still not."""
    if len(asks) != 1:
        return bool(asks)
    return asks[0].count > 1 and bool(asks[0].mig or asks[0].same_numa or not asks[0].distinct)


class _Load(NamedTuple):
    """A card, as far as the search can tell it from another, and what the pod has put on it."""

    card: Card
    use: CardUse
    unloaded: int
    """The number of the same card with nothing of the pod's on it."""
    grants: tuple[Grant, ...] = ()
    sizes: tuple[tuple[int, MigSlice | None], ...] = ()
    charge: Charge = Charge("", 0, 0, 0)


class _Partial(NamedTuple):
    """The pod's first few steps, taken."""

    loads: tuple[int, ...]
    """By position on the node."""
    grants: tuple[tuple[int, Grant], ...] = ()
    """Each with its card's position."""


class Assigner:
    """Finds cards for one pod. What it learns on one node shortens its search of the next."""

    def __init__(self, asks: tuple[Ask, ...], accepted: CardFilter, *, packs: bool = True) -> None:
        self._asks, self._accepted, self._packs = asks, accepted, packs
        self._spec_order = {ask.container: i for i, ask in enumerate(asks)}
        self._linked = accepted.nvlink and any(ask.count > 1 for ask in asks)
        self._by_numa = any(ask.same_numa for ask in asks)
        # Containers of one size are interchangeable, unless an init container's turn matters.
        has_init = any(ask.role is Role.INIT for ask in asks)
        sizes: dict[Ask, int] = {}
        self._sizes = {
            ask: sizes.setdefault(
                ask if has_init and ask.role is not Role.APP else bounds.one_share(ask), len(sizes)
            )
            for ask in asks
        }
        self._steps: list[Ask] = []
        self._numbers: dict[Hashable, int] = {}
        self._loads: list[_Load] = []
        self._alone: dict[tuple[int, int], bool] = {}
        self._added: dict[tuple[int, int, MigSlice | None], int | None] = {}
        self._capacities: dict[tuple[int, Ask, bool], tuple[int, int, int]] = {}
        self._needs: dict[tuple[int, frozenset[Mig]], list[bounds.Need]] = {}
        self._dead_ends: set[tuple[int, ...]] = set()

    def assign(
        self, state: NodeState, budget: WorkBudget, prices: Prices | None = None
    ) -> tuple[Grant, ...] | None:
        """The pod's grants, or None. That proves it does not fit, unless the budget ran out.

        Without prices, each container tries the roomiest cards first.
        """
        node = state.node
        assert node is not None
        if not budget.spend(1 + len(node.cards) // 2):
            return None
        if max(ask.count for ask in self._asks) > sum(card.slots for card in node.cards):
            return None
        self._steps = self._steps or _steps(self._asks)
        self._state, self._cards, self._links = state, node.cards, topology.of(node)
        self._budget, self._prices = budget, prices
        self._offers = frozenset(card.mig for card in node.cards if card.mig)
        start = _Partial(tuple(map(self._unloaded, range(len(node.cards)))))
        found = self._search(start)
        return self._in_spec_order([grant for _, grant in found.grants]) if found else None

    def _search(self, start: _Partial) -> _Partial | None:
        path: list[tuple[tuple[int, ...], Iterator[_Partial]]] = []
        partial: _Partial | None = start
        backed_up = False  # until then the bounds would cost more than they save
        while not self._budget.ran_out:
            depth = len(path)
            if partial is None:
                self._dead_ends.add(path.pop()[0])
                backed_up = True
            elif depth == len(self._steps):
                return partial
            elif (key := (depth, *sorted(partial.loads))) not in self._dead_ends:
                if (backed_up or not depth) and self._out_of_room(depth, partial.loads):
                    self._dead_ends.add(key)
                else:
                    path.append((key, self._next_steps(self._steps[depth], partial)))
            if not path:
                break
            partial = next(path[-1][1], None)
        return None

    def _next_steps(self, ask: Ask, partial: _Partial) -> Iterator[_Partial]:
        """Each way to take one more step, best first."""
        if not self._budget.spend(1 + len(self._cards) // 4):
            return
        usable = [i for i, load in enumerate(partial.loads) if self._fits_alone(load, ask)]
        if self._prices is None:
            costs: Costs = [-_free_mib(self._loads[load]) for load in partial.loads]
        else:
            costs = self._prices(ask)
        usable.sort(key=costs.__getitem__)
        if ask.mig is None:
            options = self._shares(ask, partial, usable)
        else:
            options = self._slices(ask, partial, usable, costs)
        for option in options:
            if not self._budget.spend():
                return
            loads = list(partial.loads)
            for position, grant in option:
                if (load := self._add(loads[position], ask, grant if grant.mig else None)) is None:
                    break
                loads[position] = load
            else:
                yield _Partial(tuple(loads), (*partial.grants, *option))
                if ask.role is Role.INIT and ask.mig is None and ask.distinct:
                    return  # init containers run in turn, so this choice limits no later one

    def _shares(
        self, ask: Ask, partial: _Partial, usable: list[int]
    ) -> Iterator[list[tuple[int, Grant]]]:
        ranks = {}
        for i in usable:
            if (load := self._add(partial.loads[i], ask, None)) is not None:
                before, after = self._loads[partial.loads[i]].charge, self._loads[load].charge
                # An init container goes where it adds least to what the pod holds anyway.
                borrows = before.slots > 0 and ask.role is Role.INIT
                added = (after.memory_mib - before.memory_mib, after.compute - before.compute)
                apart = self._prices is not None and (before.slots > 0) != self._packs
                ranks[i] = (not borrows, added if borrows else (), apart)
        usable = sorted(ranks, key=ranks.__getitem__)
        held = [i for i in usable if self._loads[partial.loads[i]].grants]
        links, nvlink = self._links, self._accepted.nvlink
        pools: dict[int | None, list[int]] = {}
        for i in usable:
            pools.setdefault(self._cards[i].numa_node if ask.same_numa else None, []).append(i)
        for chosen in chain.from_iterable(
            preference.card_sets(self._state, links, ask, pool, held, nvlink=nvlink)
            for pool in pools.values()
        ):
            if nvlink and len(chosen) > 1 and links:
                if not self._budget.spend(len(chosen) // 2):
                    return
                if links.linkage(topology.mask(chosen)) != topology.JOINED:
                    continue
            yield [(i, preference.share(ask, self._cards[i])) for i in sorted(chosen)]

    def _slices(
        self, ask: Ask, partial: _Partial, usable: list[int], costs: Costs
    ) -> Iterator[list[tuple[int, Grant]]]:
        if not self._budget.spend(len(usable) + len(partial.grants) // 4):
            return
        ranked = []
        for i in usable:
            card, own = self._cards[i], [grant for at, grant in partial.grants if at == i]
            options = preference.slices(
                ask, card, self._state.use(card.uuid), own, costs[i], packs=self._packs
            )
            ranked += [(rank, i, grant) for rank, grant in options]
        for _, i, grant in sorted(ranked, key=lambda entry: entry[0]):
            yield [(i, grant)]

    def _unloaded(self, position: int) -> int:
        """The number of a card of this node, before the pod has anything on it."""
        card = self._cards[position]
        use = self._state.use(card.uuid)
        key = (
            Kind.of(card),
            self._accepted.accepts_uuid(card.uuid),
            (use.free_memory_mib(card), use.compute_room(card), card.slots - use.slots),
            card.mig and use.used_slices(card),
            self._linked and (self._links, position),
            self._by_numa and card.numa_node,
        )
        if key not in self._numbers:
            number = self._numbers[key] = len(self._loads)
            self._loads.append(_Load(card, use.copy(), number))
        return self._numbers[key]

    def _fits_alone(self, number: int, ask: Ask) -> bool:
        load = self._loads[number]
        if (key := (load.unloaded, self._sizes[ask])) not in self._alone:
            self._budget.spend()
            self._alone[key] = card_fits(load.card, load.use, ask, self._accepted) is Code.FITS
        return self._alone[key]

    def _add(self, number: int, ask: Ask, slice_grant: Grant | None) -> int | None:
        """The load after one more of the ask's shares, or that slice; None if there is no room."""
        key = (number, self._sizes[ask], slice_grant.mig if slice_grant else None)
        if key not in self._added:
            load = self._loads[number]
            self._budget.spend(2 + len(load.grants) // 4)
            grant = replace(slice_grant or preference.share(ask, load.card), uuid=load.card.uuid)
            grants = self._in_spec_order([*load.grants, grant])
            self._added[key] = None
            if fit_together(load.card, load.use, grants):
                sizes = tuple(sorted((*load.sizes, key[1:])))
                after = self._numbers.setdefault((load.unloaded, sizes), len(self._loads))
                if after == len(self._loads):
                    charge = charges(grants)[0]
                    self._loads.append(load._replace(grants=grants, sizes=sizes, charge=charge))
                self._added[key] = after
        return self._added[key]

    def _out_of_room(self, depth: int, loads: Sequence[int]) -> bool:
        """Whether the steps from this depth on need more than the cards have left."""
        if (key := (depth, self._offers)) not in self._needs:
            rest = [replace(a, count=1) if _one_by_one(a) else a for a in self._steps[depth:]]
            if not depth or self._steps[depth - 1].role is not Role.INIT:
                rest += bounds.unborrowed_slices(self._asks)
            self._budget.spend(len(rest))
            self._needs[key] = bounds.needs(rest, self._offers)
        for need in self._needs[key]:
            self._budget.spend()
            count = memory_mib = compute = 0
            for load in loads:
                room = self._capacities.get((load, need.ask, need.mixed))
                if room is None:
                    self._budget.spend()
                    room = _capacity(self._loads[load], need, self._accepted)
                    self._capacities[load, need.ask, need.mixed] = room
                count += room[0]
                memory_mib += room[1]
                compute += room[2]
            if count < need.shares or memory_mib < need.memory_mib or compute < need.compute:
                return True
        return False

    def _in_spec_order(self, grants: list[Grant]) -> tuple[Grant, ...]:
        return tuple(sorted(grants, key=lambda grant: self._spec_order[grant.container]))


def _one_by_one(ask: Ask) -> bool:
    """Whether each of its shares or slices is a step, as they may land on one card."""
    return ask.mig is not None or not ask.distinct


def _steps(asks: tuple[Ask, ...]) -> list[Ask]:
    """The order in which asks get their cards: largest first, and init containers last.

    Those can then borrow the others' cards.
    """

    def size(ask: Ask) -> tuple[int, ...]:
        named = re.match(r"(\d{1,2})g\.", ask.mig or "")  # 3g.40gb has three compute slices
        return ask.role is not Role.INIT, int(named[1]) if named else 0, *size_of(ask)

    ordered = sorted(asks, key=size, reverse=True)
    return [ask for ask in ordered for _ in range(ask.count if _one_by_one(ask) else 1)]


def _free_mib(load: _Load) -> int:
    return load.use.free_memory_mib(load.card) - load.charge.memory_mib


def _capacity(load: _Load, need: bounds.Need, accepted: CardFilter) -> tuple[int, int, int]:
    """The most of the need's shares or slices that a card takes, and its free MiB and compute."""
    card, use, ask = load.card, load.use, need.ask
    code, wanted_mib = kind_fits(Kind.of(card), ask, accepted)
    compute = use.compute_room(card) - load.charge.compute
    count = card.slots - use.slots - load.charge.slots
    if code is not Code.FITS or not accepted.accepts_uuid(card.uuid) or count <= 0 or compute < 0:
        return 0, 0, 0
    if card.mig is not None and (profile := mig.profile_for(card.mig, ask)):
        used = use.used_slices(card).union(load.charge.slices)
        places = mig.capacity(profile, used, any_number=need.mixed)
        return places if need.mixed else min(places, count), 0, 0
    # Shares cannot have the idle memory, but a container with the whole card can.
    shares_mib = sum(grant.memory_mib for grant in load.grants if grant.compute < FULL_COMPUTE)
    free_mib = use.free_memory_mib(card) - shares_mib
    free_mib = min(free_mib, card.memory_mib - load.charge.memory_mib)
    if wanted_mib and not ask.exclusive:
        count = min(count, free_mib // wanted_mib)
    if ask.compute:
        count = min(count, compute // ask.compute)
    return (count, free_mib, compute) if count > 0 else (0, 0, 0)
