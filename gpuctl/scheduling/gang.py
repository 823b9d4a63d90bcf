"""Packing a group's members into the room that is free now."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.allocator.preference import share
from gpuctl.core.ledger.card_fit import card_fits
from gpuctl.core.model import topology
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import PLACEMENT_STEPS, WorkBudget
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Policy
from gpuctl.core.policies.binpack import Binpack
from gpuctl.core.policies.spread import Spread
from gpuctl.scheduling.arranging import Arranging
from gpuctl.scheduling.choose import Shunned, choose
from gpuctl.scheduling.domains import Domains, largest_first
from gpuctl.scheduling.quorum import Quorum, Tally
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Plan, Workload

BINPACK, _SPREAD = Binpack(), Spread()
_SEARCHED_MEMBERS = 24
_SEARCH_PLACEMENTS = 1500
_PLACES_PER_MEMBER = 16


class Packer:
    """One call's attempts for one workload. The ledger is left as it was."""

    def __init__(
        self,
        state: ClusterState,
        workload: Workload,
        bound: Bound = Bound.LIMIT,
        policy: Policy | None = None,
    ) -> None:
        self._policy = policy
        self._state, self._workload, self._bound = state, workload, bound
        self._ordered = sorted(workload.requests, key=largest_first)
        self._budget = WorkBudget(PLACEMENT_STEPS + 200 * len(self._ordered))
        self._placements_left = _SEARCH_PLACEMENTS
        self._unknown: dict[str, tuple[Unknown, ...]] = {}
        self._kinds = {each.uid: Workload((each,)).kind(state.rules) for each in self._ordered}
        self.is_plain = len(set(self._kinds.values())) == 1 and self._is_simple(self._ordered[0])
        """Whether the members are so alike that no order or choice fits more than another."""

    def pack(self, nodes: Candidates | None) -> Plan | None:
        """All members if they fit, and else as many as do, provided that those are enough."""
        workload = self._workload
        domains, everyone = Domains(self._state, workload, nodes), len(workload.requests)
        has_choice = workload.within or workload.near
        for least in sorted({everyone if has_choice else 0, workload.least} - {0}, reverse=True):
            for scope in domains.that_may_hold(least):
                if len(bookings := self._fill(scope, least)) >= least:
                    unknown = {b.uid: u for b in bookings if (u := self._unknown.get(b.uid))}
                    return Plan(tuple(self._linked(bookings)), unknown=unknown)
        return None

    def most(self, nodes: Candidates | None) -> list[Booking]:
        """The largest part of the workload that was found to fit."""
        scopes = Domains(self._state, self._workload, nodes).roomiest_first()
        tries = (scope for scope, _ in zip(scopes, range(8), strict=False))
        if self._workload.quorum is None:
            found = (self._greedy(self._ordered, each, None, 0) for each in tries)
        else:
            found = (Arranging(self._state, self._workload, self.put).most(each) for each in tries)
        return max(found, key=len, default=[])

    def put(
        self,
        request: Request,
        scope: Candidates | None,
        policy: Policy | None = None,
        shunned: Shunned | None = None,
    ) -> Booking | None:
        """One member's place, with the others that are in the ledger."""
        verdict = self._state.rules.judge(request.uid)
        if verdict.refusal is not None:
            return None
        self._unknown[request.uid] = verdict.unknown
        found = choose(
            self._state,
            request,
            self._workload.nodes_for(request, scope),
            verdict.excluded,
            bound=self._bound,
            policy=policy or self._policy,
            shunned=shunned,
            budget=self._budget.part(PLACEMENT_STEPS),
        )
        return Booking.of(request, found) if found else None

    def _fill(self, scope: Candidates | None, least: int) -> list[Booking]:
        if self._workload.quorum is not None:
            return self._fill_parts(self._workload.quorum, scope, least)
        best = self._greedy(self._ordered, scope, None, least)
        if len(best) >= least or (self.is_plain and not self._workload.offered):
            return best
        for order in (self._ordered, self._ordered[::-1], self._workload.requests):
            for policy in (BINPACK, _SPREAD):
                if len(found := self._greedy(order, scope, policy, least)) >= least:
                    return found
        if len(self._ordered) > _SEARCHED_MEMBERS:
            return best
        return self._search(self._ordered, scope, least) or best

    def _fill_parts(self, quorum: Quorum, scope: Candidates | None, least: int) -> list[Booking]:
        """Role by role and segment by segment, and if that fails, pod by pod."""
        state, workload = self._state, replace(self._workload, needed=least)
        alike = {
            (each.shape, each.constraints, state.rules.signature(each.uid, locality=False))
            for each in self._ordered
        }
        is_plain = len(alike) == 1 and self._is_simple(self._ordered[0]) and not workload.offered
        is_plain = is_plain and quorum.is_uniform(each.uid for each in self._ordered)
        for policy in (None,) if is_plain else (None, BINPACK, _SPREAD):
            if found := Arranging(state, workload, partial(self.put, policy=policy)).fill(scope):
                return found
        if is_plain or len(self._ordered) > _SEARCHED_MEMBERS:
            return []
        order = sorted(self._ordered, key=lambda each: quorum.order(each.uid))
        hoped = quorum.tally_with(each.uid for each in order)
        return self._search_parts(workload, order, scope, hoped, [])

    def _search_parts(
        self,
        workload: Workload,
        left: Sequence[Request],
        scope: Candidates | None,
        hoped: Tally,
        placed: list[Booking],
    ) -> list[Booking]:
        """As `_search`. `hoped` counts the members that are placed, and those that are left."""
        if enough := workload.startable(placed):
            return list(enough)
        if not (left and hoped.is_met) or len(placed) + len(left) < workload.least:
            return []
        assert workload.quorum is not None
        first, paths = left[0], workload.quorum.paths
        for booking in self._places(first, scope) if hoped.is_useful(paths[first.uid]) else ():
            with self._state.ledger.trial():
                self._state.ledger.book(booking)
                if found := self._search_parts(
                    workload, left[1:], scope, hoped, [*placed, booking]
                ):
                    return found
        if self._placements_left < 0:
            return []
        # To place its twin in its stead would be the same again.
        twin, hoped, rest = (paths[first.uid], self._kinds[first.uid]), hoped.copy(), []
        for each in left:
            if each is first or (
                not workload.offered and (paths[each.uid], self._kinds[each.uid]) == twin
            ):
                hoped.add(paths[each.uid], -1)
            else:
                rest.append(each)
        return self._search_parts(workload, rest, scope, hoped, placed)

    def _is_simple(self, request: Request) -> bool:
        """Whether no choice of cards for it leaves room for more of its like than another."""
        return (
            self._state.rules.signature(request.uid, locality=False) is None
            and all(ask.exclusive or ask.count == 1 for ask in request.shape.asks)
            and len(request.shape.asks) <= 1
        )

    def _greedy(
        self, order: Sequence[Request], scope: Candidates | None, policy: Policy | None, least: int
    ) -> list[Booking]:
        ledger, bookings, failed = self._state.ledger, list[Booking](), set()
        with ledger.trial():
            for number, request in enumerate(order):
                if len(bookings) + len(order) - number < least:
                    break
                if self._kinds[request.uid] in failed:
                    continue
                if booking := self.put(request, scope, policy):
                    ledger.book(booking)
                    bookings.append(booking)
                elif request.uid not in self._workload.offered:
                    failed.add(self._kinds[request.uid])
        return bookings

    def _search(
        self, left: Sequence[Request], scope: Candidates | None, least: int
    ) -> list[Booking] | None:
        """Try other cards for the earlier members, for a limited number of placements."""
        if least <= 0:
            return []
        if len(left) < least:
            return None
        for booking in self._places(left[0], scope):
            with self._state.ledger.trial():
                self._state.ledger.book(booking)
                if (rest := self._search(left[1:], scope, least - 1)) is not None:
                    return [booking, *rest]
        return self._search(left[1:], scope, least)

    def _places(self, request: Request, scope: Candidates | None) -> Iterator[Booking]:
        """Places that differ in more than names."""
        shunned, seen = defaultdict[str, set[str]](set), set[Hashable]()
        ruled = self._state.rules.signature(request.uid, locality=False) is not None
        if (quorum := self._workload.quorum) is not None:
            ruled |= quorum.is_nested
        for _ in range(_PLACES_PER_MEMBER):
            self._placements_left -= 1
            if self._placements_left < 0 or not (
                found := self.put(request, scope, BINPACK, shunned)
            ):
                return
            shunned[found.node].update(grant.uuid for grant in found.grants)
            books = self._state.ledger.books(found.node)
            assert books.node is not None
            uses = {
                c.uuid: (c.model, books.use(c.uuid).memory_mib, books.use(c.uuid).compute)
                for c in books.node.cards
            }
            likeness = (
                found.node if ruled else "",
                books.node.cpu_milli - books.cpu_milli,
                books.node.memory_bytes - books.memory_bytes,
                *sorted(uses.values()),
                *(uses[grant.uuid] for grant in found.grants),
            )
            if likeness not in seen:
                seen.add(likeness)
                yield found

    def _linked(self, bookings: list[Booking]) -> Iterator[Booking]:
        """Give a node's members of whole cards the best-linked cards, as one pod would get."""
        requests = {each.uid: each for each in self._ordered}
        alike: dict[Hashable, list[Booking]] = defaultdict(list)
        for booking in bookings:
            shape = requests[booking.uid].shape
            whole = len(shape.asks) == 1 and shape.asks[0].exclusive and shape.asks[0].count == 1
            alike[(booking.node, shape.asks, shape.cards) if whole else booking.uid].append(booking)
        taken = {(each.node, grant.uuid) for each in bookings for grant in each.grants}
        for members in alike.values():
            books, shape = self._state.ledger.books(members[0].node), requests[members[0].uid].shape
            node, own = books.node, {g.uuid for each in members for g in each.grants}
            links = topology.of(node) if node and len(members) > 1 else None
            models = {card.model for card in node.cards if card.uuid in own} if node else set()
            if node is None or links is None or len(models) > 1 or len(own) != len(members):
                yield from members
                continue
            free = (
                position
                for position, card in enumerate(node.cards)
                if card.model in models
                and (card.uuid in own or (node.name, card.uuid) not in taken)
                and card_fits(card, books.use(card.uuid), shape.asks[0], shape.cards) is Code.FITS
            )
            best = topology.positions(links.best_set(topology.mask(free), len(members), False))
            if len(best) != len(members):
                yield from members
                continue
            taken -= {(node.name, uuid) for uuid in own}
            for booking, position in zip(members, best, strict=True):
                taken.add((node.name, node.cards[position].uuid))
                yield replace(booking, grants=(share(shape.asks[0], node.cards[position]),))
