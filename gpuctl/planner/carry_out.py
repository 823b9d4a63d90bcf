"""From a draft to a plan: every move is made once, in order, by the real allocator and rules.

The order is the operator's: add nodes, move pods, remove nodes, and let the waiting pods in. What
does not work as drafted goes elsewhere or stays, so the result holds even if the draft does not.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from gpuctl.core.model.booking import Booking
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.greedy import evacuate, house_waiting
from gpuctl.planner.site import Draft, Site, Slot

_Wish = tuple[list[str], list[Slot]]


@dataclass(frozen=True)
class Plan:
    """A fleet that has been shown to hold its pods."""

    draft: Draft
    """The nodes that come and go, and where each pod has gone."""
    bookings: list[Booking]
    """In order: the moves, and then the pods that waited."""
    moves: int
    hourly: float
    unplaced: list[str]
    over_caps: int
    """Nodes above their type's `max_nodes`."""
    buys_over_cap: bool
    missing: tuple[tuple[int, int], ...]
    """Each priority that has unplaced pods, the highest first, and how many."""

    @property
    def rank(self) -> tuple[object, ...]:
        """Less is better."""
        size = round(self.hourly, 6), self.moves, len(self.draft.bought)
        return self.buys_over_cap, self.missing, self.over_caps, *size


def carry_out(fleet: Fleet, draft: Draft) -> tuple[Plan, Site]:
    """The plan, and the cluster as it leaves it."""
    site = Site(fleet)
    names = {name: site.buy(offer) for name, offer in draft.bought.items()}
    wishes = [
        (list(uids), [slot._replace(node=names.get(slot.node, slot.node)) for slot in slots])
        for uids, slots in draft.wishes
    ]
    removed = set(draft.removed)
    # Those that leave a node that stays go first, since they make room for the others.
    while _move(site, wishes, removed) or _move(site, wishes, set()):
        pass
    rows = site.open_rows(but=removed)
    empty = [n for n in draft.removed if not site.tenants(n) or evacuate(site, n, rows)]
    for name in empty:
        site.remove(name)
    while _let_in(site, wishes):
        pass
    house_waiting(site, None)
    return plan_of(site), site


def _move(site: Site, wishes: list[_Wish], passed_over: set[str]) -> bool:
    """Make what moves can be made, but none off these nodes. Returns whether there was one."""
    homes, before = site.fleet.homes, len(site.moved)
    leaving = [
        deque(
            u
            for u in uids
            if u in homes and homes[u].node not in passed_over and u not in site.moved
        )
        for uids, _ in wishes
    ]
    queue = deque((n, slot) for n, (_, slots) in enumerate(wishes) if leaving[n] for slot in slots)
    blocked: dict[str, list[tuple[int, Slot]]] = defaultdict(list)
    while queue:
        number, slot = queue.popleft()
        if not (pods := leaving[number]):
            continue
        if site.put_in(pods[0], slot):
            uid = pods.popleft()
            site.note(uid)
            wishes[number][1].remove(slot)
            if uid not in site.moved:  # it was there already
                wishes[number][0].remove(uid)
            queue.extend(blocked.pop(homes[uid].node, ()))
        else:
            pods.rotate(-1)
            blocked[slot.node].append((number, slot))
    return len(site.moved) > before


def _let_in(site: Site, wishes: list[_Wish]) -> bool:
    before = len(site.placed)
    for uids, slots in wishes:
        pods = deque(u for u in uids if u not in site.fleet.homes and u not in site.placed)
        for slot in list(slots):
            if pods and site.put_in(pods[0], slot):
                site.note(pods.popleft())
                slots.remove(slot)
    return len(site.placed) > before


def plan_of(site: Site) -> Plan:
    """Only for a site in which no pod has moved twice."""
    draft, unplaced = site.draft(), site.unplaced()
    over = {
        price: number - price.max_nodes
        for price, number in site.counts.items()
        if price.max_nodes is not None and number > price.max_nodes
    }
    priorities = Counter(site.fleet.request(uid).priority for uid in unplaced)
    return Plan(
        draft,
        list(filter(None, map(site.ledger.booking, site.placed))),
        len(site.moved),
        site.hourly,
        unplaced,
        sum(over.values()),
        any(offer.price in over for offer in draft.bought.values()),
        tuple(sorted(priorities.items(), reverse=True)),
    )
