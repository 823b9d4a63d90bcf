"""Whom to evict so that an urgent pod fits: the lowest priorities, and then the fewest pods."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import combinations, islice

from msgspec import Struct

from gpuctl.core.allocator.placement import place
from gpuctl.core.ledger.card_fit import Kind, kind_fits
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.ledger.node_state import CardUse, NodeState
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.inventory import FULL_COMPUTE, Card
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, Request, leading
from gpuctl.core.policies import Policy

Victims = tuple[Booking, ...]
Permitted = Callable[[Victims], bool]
"""Whether these pods may all be evicted, as disruption budgets decide."""

# The search is exact within these bounds, and greedy beyond them.
_SUBSETS_PER_CARD = 1500
_CARD_SETS = 500
_TRIALS_PER_NODE = 24
_PLANS_COMPARED = 100


class Preemption(Struct, frozen=True):
    placement: Placement
    victims: Victims
    """Empty if pods that are leaving anyway make enough room."""

    @property
    def harm(self) -> tuple[float, int, int, int]:
        return _harm(self.victims)


def _harm(victims: Victims) -> tuple[float, int, int, int]:
    """Highest priority first, as Kubernetes has it: no number of minor pods outweighs a major."""
    priorities = [victim.priority for victim in victims]
    memory_mib = sum(grant.memory_mib for victim in victims for grant in victim.grants)
    return max(priorities, default=float("-inf")), len(victims), sum(priorities), memory_mib


def plan_preemption(
    ledger: Ledger,
    request: Request,
    policy: Policy,
    candidates: Iterable[str] | None = None,
    permitted: Permitted = lambda victims: True,
    leaving: Container[str] = (),
) -> Preemption | None:
    """The least harmful way to make room, checked by `place`; None if there is none.

    Lower priorities whose UIDs are in `leaving` count as gone. The ledger is not changed.
    """
    names = (node.name for node in ledger.nodes()) if candidates is None else candidates
    floors = []
    for name in names:
        bookings = ledger.books(name).bookings.values()
        if lower := [each for each in bookings if each.priority < request.priority]:
            floor = min(float("-inf") if b.uid in leaving else b.priority for b in lower)
            floors.append((floor, name, lower))
    floors.sort(key=lambda entry: entry[0])

    plans: list[Preemption] = []
    for floor, name, lower in floors:
        if plans:
            top, count, *_ = min(plan.harm for plan in plans)
            if top < floor or (top == floor and (count <= 1 or len(plans) >= _PLANS_COMPARED)):
                break
        trial = _Trial(ledger, name, request, policy, permitted)
        for booking in lower:
            if booking.uid in leaving:
                trial.ledger.release(booking.uid)
        if plan := trial.best([b for b in lower if b.uid not in leaving and permitted((b,))]):
            plans.append(plan)
    return min(plans, key=lambda plan: plan.harm, default=None)


class _Trial:
    """What-ifs on a copy of one node."""

    def __init__(
        self, ledger: Ledger, name: str, request: Request, policy: Policy, permitted: Permitted
    ) -> None:
        self.ledger = ledger.fork([name])
        self._name, self._request, self._policy, self._permitted = name, request, policy, permitted
        self._absent: dict[str, Booking] = {}

    def best(self, evictable: list[Booking]) -> Preemption | None:
        if self._without(evictable) is None:
            return None
        if placement := self._without(()):
            return Preemption(placement, ())
        for ceiling in sorted({booking.priority for booking in evictable}):
            pool = [booking for booking in evictable if booking.priority <= ceiling]
            if self._without(pool) and (plan := self._among(pool)):
                return plan
        return None

    def _among(self, pool: list[Booking]) -> Preemption | None:
        """Everything in `pool` together is enough."""
        self._without(())
        seeds = _clearances(self.ledger.books(self._name), self._request, pool, self._permitted)
        plans = []
        for seed in seeds[:_TRIALS_PER_NODE]:
            if placement := self._without(seed):
                plans.append(Preemption(placement, seed))
                break
        if not plans or plans[0].victims is not seeds[0]:
            # Other containers, links or the host need room too: spare whoever can be spared.
            plans += [self._reprieve(pool, seed) for seed in [*seeds[:2], ()]]
        allowed = (plan for plan in plans if self._permitted(plan.victims))
        return min(allowed, key=lambda plan: plan.harm, default=None)

    def _reprieve(self, pool: list[Booking], last: Victims) -> Preemption:
        def order(each: Booking) -> tuple[object, ...]:
            return each in last, -each.priority, _harm((each,)), each.host.cpu_milli

        victims = sorted(pool, key=order)
        for booking in list(victims):
            fewer = [each for each in victims if each is not booking]
            if self._without(fewer):
                victims = fewer
        placement = self._without(victims)
        assert placement is not None
        return Preemption(placement, tuple(victims))

    def _without(self, victims: Sequence[Booking]) -> Placement | None:
        absent = {victim.uid: victim for victim in victims}
        for uid in self._absent.keys() - absent.keys():
            self.ledger.book(self._absent[uid])
        for uid in absent:
            self.ledger.release(uid)
        self._absent = absent
        outcome = place(self.ledger, self._request, None, self._policy)
        return outcome if isinstance(outcome, Placement) else None


def _clearances(
    books: NodeState, request: Request, pool: list[Booking], permitted: Permitted
) -> list[Victims]:
    """Sets of victims that clear enough cards for the pod's largest container, least harm first."""
    asks = request.shape.asks_on(books.node.system) if books.node else ()
    if books.node is None or not asks:
        return []
    ask, accepted = leading(asks), request.shape.cards
    evictable = {booking.uid: booking for booking in pool}
    by_card = []
    for card in books.node.cards:
        if kind_fits(Kind.of(card), ask, accepted)[0] is Code.FITS and accepted.accepts_uuid(
            card.uuid
        ):
            options = _options(card, books.use(card.uuid), ask, evictable)
            by_card += sorted(filter(permitted, options), key=_harm)[:1]
    by_card.sort(key=_harm)
    count = ask.count if ask.distinct and ask.mig is None else 1
    unions = (
        tuple({victim.uid: victim for victims in chosen for victim in victims}.values())
        for chosen in islice(combinations(by_card, count), _CARD_SETS)
    )
    return sorted(filter(permitted, unions), key=_harm)


def _options(
    card: Card, use: CardUse, ask: Ask, evictable: dict[str, Booking]
) -> Iterator[Victims]:
    """Ways to make room for the ask on one card."""
    if card.mig is not None:
        profile = mig.profile_for(card.mig, ask)
        owners = {each: uid for uid, charge in use.charges.items() for each in charge.slices}
        for blockers in mig.obstacles(profile, use.used_slices(card)) if profile else ():
            holders = dict.fromkeys(owners.get(each, "") for each in blockers)
            if holders.keys() <= evictable.keys():
                yield tuple(evictable[uid] for uid in holders)
        return
    tenants = [uid for uid in use.charges if uid in evictable]
    if ask.exclusive or use.exclusive_pods:
        if len(tenants) == len(use.charges):
            yield tuple(evictable[uid] for uid in tenants)
        return
    usable_mib = card.memory_mib - card.foreign_memory_mib
    short_mib = use.memory_mib + ask.memory_on(card.memory_mib) - usable_mib
    short_compute = use.compute + ask.compute - FULL_COMPUTE

    def relief(uid: str) -> float:
        charge = use.charges[uid]
        pairs = ((charge.memory_mib, short_mib), (charge.compute, short_compute))
        return sum(min(freed / short, 1) for freed, short in pairs if short > 0)

    tenants.sort(key=relief, reverse=True)
    for size in range(len(tenants) + 1):
        # The first subset of each size is the greedy one, so the bound never loses that.
        for uids in islice(combinations(tenants, size), _SUBSETS_PER_CARD // (len(tenants) + 1)):
            freed = [use.charges[uid] for uid in uids]
            if (
                sum(charge.memory_mib for charge in freed) >= short_mib
                and sum(charge.compute for charge in freed) >= short_compute
                and use.slots - sum(charge.slots for charge in freed) < card.slots
            ):
                yield tuple(evictable[uid] for uid in uids)
