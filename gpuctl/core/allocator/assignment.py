"""Which cards of one node each container gets."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from gpuctl.core.ledger.card_fit import fit_together
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import mig, topology
from gpuctl.core.model.booking import Charge, Grant, charges
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import Card, Node
from gpuctl.core.model.request import Ask, Role, size_of

Costs = Sequence[float]
"""An ask's price on each card of the node; infinite where it does not fit even alone."""


def needs_search(asks: tuple[Ask, ...]) -> bool:
    """Whether a node can pass the screen and still not fit."""
    if len(asks) != 1:
        return bool(asks)
    return asks[0].count > 1 and bool(asks[0].mig or not asks[0].distinct)


class Assigner:
    """A depth-first search that tries the preferred cards first, so it seldom has to back up."""

    def __init__(
        self,
        books: NodeState,
        node: Node,
        links: topology.Topology | None,
        *,
        packs: bool,
        nvlink: bool,
        budget: WorkBudget,
    ) -> None:
        self._books, self._node, self._links = books, node, links
        self._packs, self._nvlink = packs, nvlink
        self._budget = budget

    def assign(self, asks: tuple[Ask, ...], costs: Sequence[Costs]) -> tuple[Grant, ...] | None:
        if not needs_search(asks):
            if asks[0].count == 1 and asks[0].mig is None and self._links is None:
                return (_share(asks[0], self._node.cards[costs[0].index(min(costs[0]))]),)
            return next(self._options(asks[0], costs[0], []))
        # Long-lived containers first, so that init containers can borrow their cards.
        order = sorted(range(len(asks)), key=lambda i: size_of(asks[i]), reverse=True)
        order.sort(key=lambda i: asks[i].role is Role.INIT)
        steps = [
            (asks[i], costs[i])
            for i in order
            for _ in range(1 if asks[i].distinct and asks[i].mig is None else asks[i].count)
        ]
        if len(steps) > sum(card.slots for card in self._node.cards) * len(asks):
            return None
        self._spec_order = {ask.container: i for i, ask in enumerate(asks)}
        return self._search(steps)

    def _search(self, steps: list[tuple[Ask, Costs]]) -> tuple[Grant, ...] | None:
        stack: list[tuple[list[Grant], Iterator[tuple[Grant, ...]]]]
        stack = [([], self._options(*steps[0], []))]
        while stack and not self._budget.ran_out and self._budget.spend():
            held, options = stack[-1]
            option = next(options, None)
            if option is None:
                stack.pop()
                continue
            grants = self._in_spec_order([*held, *option])
            if all(self._has_room(grant.uuid, grants) for grant in option):
                if len(stack) == len(steps):
                    return tuple(grants)
                stack.append((grants, self._options(*steps[len(stack)], grants)))
        return None

    def _in_spec_order(self, grants: list[Grant]) -> list[Grant]:
        return sorted(grants, key=lambda grant: self._spec_order[grant.container])

    def _has_room(self, uuid: str, grants: list[Grant]) -> bool:
        card = next(card for card in self._node.cards if card.uuid == uuid)
        return fit_together(card, self._books.use(uuid), [g for g in grants if g.uuid == uuid])

    def _options(self, ask: Ask, costs: Costs, held: list[Grant]) -> Iterator[tuple[Grant, ...]]:
        """Ways to serve one step, best first."""
        cards = self._node.cards
        usable = sorted(
            (i for i in range(len(cards)) if costs[i] < math.inf), key=costs.__getitem__
        )
        if ask.mig is not None:
            yield from self._slices(ask, usable, costs, held)
            return
        if held:
            usable = self._beside(ask, usable, held)
        count = ask.count if ask.distinct else 1
        if len(usable) < count:
            return
        links, seen = self._links, set()
        for chosen in self._sets(ask, count, usable, held):
            if held and not self._budget.spend():
                return
            if self._nvlink and count > 1:
                if links is None or links.linkage(_mask(chosen)) != topology.JOINED:
                    continue
            elif (likeness := tuple(sorted(self._state(cards[i], held) for i in chosen))) in seen:
                continue
            else:
                seen.add(likeness)
            yield tuple(_share(ask, cards[i]) for i in sorted(chosen))

    def _beside(self, ask: Ask, usable: list[int], held: list[Grant]) -> list[int]:
        """The cards that still have room beside the pod's other containers, best first."""
        ranked = []
        for i in usable:
            card = self._node.cards[i]
            own = [grant for grant in held if grant.uuid == card.uuid]
            together = self._in_spec_order([*own, _share(ask, card)])
            if self._has_room(card.uuid, together):
                after = charges(together)[0]
                before = charges(own)[0] if own else Charge(card.uuid, 0, 0)
                added = (after.memory_mib - before.memory_mib, after.compute - before.compute)
                borrows = bool(own) and ask.role is Role.INIT
                ranked.append(
                    ((not borrows, added if borrows else (), bool(own) != self._packs), i)
                )
        return [i for _, i in sorted(ranked, key=lambda entry: entry[0])]

    def _sets(
        self, ask: Ask, count: int, usable: list[int], held: list[Grant]
    ) -> Iterator[Sequence[int]]:
        cards, links = self._node.cards, self._links
        own = {grant.uuid for grant in held}
        if links and count > 1 and (ask.exclusive or self._nvlink):
            borrowed = [i for i in usable if cards[i].uuid in own]
            for pool in (borrowed, usable):
                if best := links.best_set(_mask(pool), count, self._nvlink):
                    yield topology.positions(best)
        elif links and count == 1:
            empty = [i for i in usable if cards[i].uuid not in self._books.uses]
            empty = [i for i in empty if cards[i].uuid not in own]
            if empty and empty[0] == usable[0]:
                if not ask.exclusive:  # the policy chose the kind of card, and links choose which
                    empty = [i for i in empty if cards[i].model == cards[usable[0]].model]
                yield [min(links.loneliest(_mask(empty)), key=usable.index)]
        yield from combinations(usable, count)

    def _state(self, card: Card, held: list[Grant]) -> tuple[object, ...]:
        """Cards that are equal in this are interchangeable for the rest of the search."""
        use = self._books.use(card.uuid)
        own = [(g.container, g.memory_mib, g.compute) for g in held if g.uuid == card.uuid]
        room = (use.free_memory_mib(card), use.compute_room(card), card.slots - use.slots)
        return (card.model, card.memory_mib, card.enforcement, *room, *own)

    def _slices(
        self, ask: Ask, usable: list[int], costs: Costs, held: list[Grant]
    ) -> Iterator[tuple[Grant, ...]]:
        ranked = []
        for i in usable:
            card = self._node.cards[i]
            if card.mig is None or (profile := mig.profile_for(card.mig, ask)) is None:
                continue
            own = [(grant, grant.mig) for grant in held if grant.uuid == card.uuid and grant.mig]
            used = self._books.use(card.uuid).used_slices(card) | {each for _, each in own}
            choices = list(mig.choices(card.mig, used, profile))
            if ask.role is Role.INIT:
                busy = {s for g, s in own if g.role is Role.SIDECAR or g.container == ask.container}
                choices += [(-1, s) for _, s in own if s.profile == profile.name and s not in busy]
            compute = card.mig.compute_of(profile)
            for loss, place in choices:
                rank = (loss, costs[i]) if self._packs or loss < 0 else (0, costs[i], loss)
                grant = Grant(
                    ask.container, card.uuid, profile.memory_mib, compute, place, ask.role
                )
                ranked.append((rank, grant))
        for _, grant in sorted(ranked, key=lambda entry: entry[0]):
            yield (grant,)


def _share(ask: Ask, card: Card) -> Grant:
    return Grant(
        ask.container, card.uuid, ask.memory_on(card.memory_mib), ask.compute, None, ask.role
    )


def _mask(positions: Sequence[int]) -> int:
    return sum(1 << i for i in positions)
