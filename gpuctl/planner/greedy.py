"""Changing a site one node at a time: room for the pods that wait, and fewer or cheaper nodes."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.request import Request, leading, size_of
from gpuctl.planner.fleet import Offer
from gpuctl.planner.site import Site
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.plan import Workload

_REPLACEMENTS_TRIED, _DOMAINS_TRIED = 4, 16
_PATIENCE = 20
"""The likeliest nodes of a kind are tried first, so after so many in vain the rest are not."""

_Domain = tuple[str, str] | None
"""A node label and its value."""


def largest_first(site: Site, uids: Iterable[str]) -> list[str]:
    def size(uid: str) -> tuple[int, ...]:
        shape = site.fleet.request(uid).shape
        asks = shape.asks or next((asks for _, asks in shape.foreign), ())
        cards = size_of(leading(asks)) if asks else (0, 0, 0)
        return *cards, shape.host.cpu_milli, shape.host.memory_bytes

    return sorted(uids, key=size, reverse=True)


class Shop:
    """Chooses the node to get for a pod that fits none."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._holding: dict[Hashable, dict[Offer, int]] = {}

    def holding(self, uid: str) -> dict[Offer, int]:
        """The offers whose empty node takes the pod, and about how many such pods each takes."""
        request = self._site.fleet.request(uid)
        if (key := (request.shape, request.constraints)) not in self._holding:
            numbers = ((offer, _how_many(offer, request)) for offer in self._site.fleet.offers)
            self._holding[key] = {offer: number for offer, number in numbers if number}
        return self._holding[key]

    def house(
        self,
        uid: str,
        pods_left: int,
        put: Callable[[str, Bools], bool],
        shunning: Callable[[Offer], float] = lambda _: 0,
    ) -> bool:
        """Get the node that is cheapest for each of the pods left, and `put` this pod there.

        `shunning` breaks ties, and rules an offer out with infinity.
        """
        site, holding = self._site, self.holding(uid)

        def rank(offer: Offer) -> tuple[float, float, bool, float]:
            each = offer.price.hourly / min(holding[offer], pods_left)
            return round(each, 9), shunning(offer), not site.owns_spare(offer), offer.price.hourly

        for offer in sorted(filter(site.can_acquire, holding), key=rank):
            if shunning(offer) < math.inf:
                name = site.acquire(offer)
                if put(uid, site.open_rows()):
                    return True
                site.remove(name)
        return False


def _how_many(offer: Offer, request: Request) -> int:
    if (placement := place_on(offer.empty, request)) is None:
        return 0
    node, books, host = offer.node, offer.empty.copy(), request.shape.host
    books.add(Booking.of(request, placement))
    shares = [1 / max(node.max_pods - len(offer.empty.bookings), 1)]
    shares.append(host.cpu_milli / max(node.cpu_milli - offer.empty.cpu_milli, 1))
    shares.append(host.memory_bytes / max(node.memory_bytes - offer.empty.memory_bytes, 1))
    taken = [booked_share(card, books.use(card.uuid)) for card in node.cards if placement.grants]
    if taken:
        a_card = math.floor(1 / max(*taken, 1 / FULL_COMPUTE) + 1e-9)
        shares.append(1 / max(len(taken) // max(sum(map(bool, taken)), 1) * a_card, 1))
    return max(math.floor(1 / max(shares) + 1e-9), 1)


def house_waiting(site: Site, shop: Shop | None) -> None:
    """Place the waiting pods, high priorities first. With a shop, get the nodes that they need."""
    gangs = site.fleet.gangs
    for gang in {id(each): each for each in gangs.values()}.values():
        uids = [request.uid for request in gang.requests]
        if sum(uid in site.placed for uid in uids) < gang.least:
            site.withdraw(uids)
    waiting = largest_first(site, site.unplaced())
    waiting.sort(key=lambda uid: (-site.fleet.request(uid).priority, uid not in gangs))
    while waiting:
        hopeless: set[Hashable] = set()
        for number, uid in enumerate(waiting):
            kind = id(gangs[uid]) if uid in gangs else site.kind(uid)
            if kind in hopeless:
                continue
            if uid in gangs:
                _house_gang(site, shop, gangs[uid])
                hopeless.add(kind)
            elif not _house(site, shop, uid, len(waiting) - number):
                hopeless.add(kind)
        if not any(uid in site.placed for uid in waiting):
            break
        # A pod that was placed later may be the one that another's rules need.
        rules = site.state.rules
        waiting = [u for u in waiting if u not in site.placed and rules.signature(u) is not None]


def _house(site: Site, shop: Shop | None, uid: str, pods_left: int, within: _Domain = None) -> bool:
    def inside(node: Node) -> bool:
        return within is None or node.labels.get(within[0]) == within[1]

    outside = [node.name for node in site.ledger.nodes() if not inside(node)] if within else []
    placed = site.put(uid, site.open_rows(but=outside))
    if not placed and shop:
        placed = shop.house(uid, pods_left, site.put, lambda o: 0 if inside(o.node) else math.inf)
    if placed:
        site.note(uid)
    return placed


def _house_gang(site: Site, shop: Shop | None, gang: Workload) -> None:
    """Enough of its members or none, in the domain where that takes the least money."""
    uids = largest_first(site, (r.uid for r in gang.requests if r.uid not in site.placed))
    least = gang.least - (len(gang.requests) - len(uids))

    def attempt(within: _Domain, *, keep: bool) -> tuple[int, float]:
        """How many are left out, and the cost."""
        before = set(site.present)
        placed = [u for n, u in enumerate(uids) if _house(site, shop, u, len(uids) - n, within)]
        outcome = len(uids) - len(placed) * (len(placed) >= least), site.hourly
        if not keep or len(placed) < least:
            site.withdraw(placed)
            for name in [name for name in site.present if name not in before]:
                site.remove(name)
        return outcome

    domains: list[_Domain] = [None]
    if gang.within:
        rooms = Counter[str]()
        for node in (*site.ledger.nodes(), *(offer.node for offer in site.fleet.offers)):
            if (value := node.labels.get(gang.within)) is not None:
                uses = site.ledger.books(node.name).uses
                rooms[value] += len(node.cards) - len(uses)
        domains = [(gang.within, value) for value, _ in rooms.most_common(_DOMAINS_TRIED)]
    if len(domains) > 1:
        domains = [min(domains, key=lambda each: attempt(each, keep=False))]
    for within in domains:
        attempt(within, keep=True)


def evacuate(site: Site, name: str, rows: Bools, keeps: Callable[[], bool] = lambda: True) -> bool:
    """Move all of a node's tenants to these rows, or none. `keeps` has the last word."""
    waiting, moved, failures = largest_first(site, site.tenants(name)), [], 0
    with site.ledger.trial() as trial:
        while waiting:
            uid = waiting.pop(0)
            if site.put(uid, rows):
                moved.append(uid)
                failures = 0
                continue
            waiting.append(uid)
            failures += 1
            # Only a rule about other pods can be lifted by moving those first.
            if failures >= len(waiting) or site.state.rules.signature(uid) is None:
                return False
        if not keeps():
            return False
        trial.keep()
    for uid in moved:
        site.note(uid)
    return True


def drop_idle(site: Site) -> None:
    for name in list(site.present):
        if name not in site.fleet.forced and not site.tenants(name):
            site.remove(name)


class Trimmer:
    """Gives up nodes, or swaps them for cheaper ones, for as long as `holds` stays true."""

    def __init__(
        self,
        site: Site,
        budget: WorkBudget,
        max_moves: int | None = None,
        holds: Callable[[], bool] | None = None,
    ) -> None:
        self._site, self._budget, self._holds = site, budget, holds
        self._max_moves = math.inf if max_moves is None else max_moves
        self._shop = Shop(site)

    def trim(self, *, by_moves: bool = False, floor: float = 0) -> None:
        """Nodes go in the order of their price for what they hold, or `by_moves` for their pods.

        No cost below `floor` is possible.
        """
        site = self._site

        def rank(name: str) -> tuple[bool, float, int, bool]:
            moves = self._moves_off(name)
            burden = moves if by_moves else _load(site, name)
            worth = round(burden / site.present[name].hourly, 6)
            return not self._is_over_cap(name), worth, moves, name in site.fleet.nodes

        for change in (self._give_up, self._replace, self._give_up):
            while True:
                before, failures = site.hourly, Counter[Offer | None]()
                names = sorted(site.present.keys() - site.fleet.forced)
                for name in sorted(names, key=rank):
                    steps, offer = site.steps, site.offer_of.get(name)
                    if failures[offer] < _PATIENCE and self._may_empty(name):
                        failures[offer] = 0 if change(name) else failures[offer] + 1
                    if site.hourly <= floor + 1e-9 or not self._budget.spend(site.steps - steps):
                        return
                if site.hourly >= before - 1e-9:
                    break

    def _moves_off(self, name: str) -> int:
        site = self._site
        return sum(uid not in site.placed for uid in site.tenants(name))

    def _may_empty(self, name: str) -> bool:
        return len(self._site.moved) + self._moves_off(name) <= self._max_moves

    def _is_over_cap(self, name: str) -> bool:
        price = self._site.present[name]
        return price.max_nodes is not None and self._site.counts[price] > price.max_nodes

    def _give_up(self, name: str) -> bool:
        site = self._site
        before = list(filter(None, map(site.ledger.booking, site.tenants(name))))
        if before and not evacuate(site, name, site.open_rows(but=[name])):
            return False
        site.remove(name)
        if self._holds is None or self._holds():
            return True
        site.restore(name)
        for booking in before:
            site.ledger.book(booking)
            site.note(booking.uid)
        return False

    def _replace(self, name: str) -> bool:
        """One cheaper node, or several of one kind, take what the others have no room for."""
        site = self._site
        hourly = math.inf if self._is_over_cap(name) else site.present[name].hourly
        tenants = largest_first(site, site.tenants(name))
        if tenants:
            offers = list(self._shop.holding(tenants[0]))
        else:  # it is a reserve
            models = _models(site.ledger.node(name))
            offers = [each for each in site.fleet.offers if _models(each.node) == models]
        cheaper = [o for o in offers if 0 < o.price.hourly < hourly and site.can_acquire(o)]
        cheaper.sort(key=lambda offer: (offer.price.hourly, not site.owns_spare(offer)))
        seen: Counter[object] = Counter()
        for offer in cheaper:
            seen[offer.price] += 1
            if seen[offer.price] > _REPLACEMENTS_TRIED:
                continue
            new: list[str] = []
            while len(new) < min(max(len(tenants), 1), _REPLACEMENTS_TRIED):
                if (len(new) + 1) * offer.price.hourly >= hourly or not site.can_acquire(offer):
                    break
                new.append(site.acquire(offer))
                if self._give_up(name):
                    return True
            for each in new:
                site.remove(each)
        return False


def _models(node: Node | None) -> set[str]:
    return {card.model for card in node.cards} if node else set()


def _load(site: Site, name: str) -> float:
    """Its cards in use, or for a node with none the part of its CPU."""
    books = site.ledger.books(name)
    assert books.node is not None
    if not site.tenants(name):
        return 0
    cards = sum(booked_share(card, books.use(card.uuid)) for card in books.node.cards)
    return cards or books.cpu_milli / max(books.node.cpu_milli, 1)
