"""What each GpuQueue uses of its guarantee and its limit. It is all derived from the ledger."""

import enum
import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.card_fit import Kind, kind_fits
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Booking, charges, peak
from gpuctl.core.model.inventory import FULL_COMPUTE, Node
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Request, Shape
from gpuctl.objects.gpuqueues import CARD, GpuQueue, Quota, cards, claimed_twice

Line = tuple[str, int]
"""A queue's name, and the position of one of its quotas."""
Costs = Mapping[Line, int]


class Bound(enum.Enum):
    """How far a placement may take its queue."""

    CLAIM = enum.auto()
    """To its guarantee, once the pods that are about to leave have gone."""
    GUARANTEE = enum.auto()
    """The same, and for now no further than its limit."""
    LIMIT = enum.auto()
    NONE = enum.auto()


class Standing(enum.Enum):
    """How an entry of the ledger counts towards its queue."""

    RUNNING = enum.auto()
    PROMISED = enum.auto()
    """Reserved, or stopping for a long time yet."""
    PASSING = enum.auto()
    """About to leave, or only kept. It counts towards the limit, and leaves the guarantee open."""
    UNCOUNTED = enum.auto()


def cost_by_model(booking: Booking, node: Node | None) -> Counter[str]:
    """In millionths of a card: on each card, the larger of its memory and compute fractions."""
    by_uuid, found = {card.uuid: card for card in node.cards} if node else {}, Counter[str]()
    for charge in charges(booking.grants):
        card = by_uuid.get(charge.uuid)
        size_mib = card.memory_mib if card else 0
        found[card.model if card else ""] += _cost(charge.memory_mib, charge.compute, size_mib)
    return found


def _cost(memory_mib: int, compute: int, card_mib: int) -> int:
    # Rounded down, or three thirds would be more than a card.
    return max(memory_mib * CARD // card_mib if card_mib else 0, compute * CARD // FULL_COMPUTE)


@functools.lru_cache(maxsize=16_384)
def least_cost(shape: Shape, kind: Kind) -> int | None:
    """What the pod costs at the least on cards of this kind. None if it cannot use them."""
    memory, compute = [], []
    for ask in shape.asks or next((asks for _, asks in shape.foreign), ()):
        code, wanted_mib = kind_fits(kind, ask, shape.cards)
        if code is Code.FITS:
            profile = mig.profile_for(kind.mig, ask) if kind.mig else None
            percent = kind.mig.compute_of(profile) if kind.mig and profile else ask.compute
            memory.append((ask.role, wanted_mib * ask.count))
            compute.append((ask.role, percent * ask.count))
    return _cost(peak(memory), peak(compute), kind.memory_mib) if memory else None


class Queues:
    """Follows the ledger, trials included, from the moment that there is a queue."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_name: dict[str, GpuQueue] = {}
        self.used: Counter[Line] = Counter()
        """Reservations count too, so that no two pods are promised the same headroom."""
        self.running: Counter[Line] = Counter()
        """The part of that whose pods could be victims."""
        self.eased: dict[str, None] = {}
        """The names of the queues whose use has fallen. Whoever acts on that empties it."""
        self._passing: Counter[Line] = Counter()
        self._standings: dict[str, Standing] = {}  # by UID, for those that are not PROMISED
        self.conflicts: dict[str, str] = {}
        """By the queue that has lost a namespace to an older one, what to do about it."""
        self._by_namespace: dict[str, GpuQueue] = {}
        self._costs: dict[str, Costs] = {}  # by pod UID
        self._lines: dict[tuple[str, str], Line] = {}  # by queue and model
        self._kinds: tuple[int, list[Kind]] = (-1, [])

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def replace_all(self, queues: Iterable[GpuQueue]) -> None:
        self.by_name = {q.name: q for q in sorted(queues, key=lambda q: (q.created, q.name))}
        self._by_namespace, self.conflicts, self._lines, self._costs = {}, {}, {}, {}
        for queue in self.by_name.values():
            for namespace in queue.namespaces:
                if (first := self._by_namespace.setdefault(namespace, queue)) is not queue:
                    self.conflicts[queue.name] = claimed_twice(namespace, first.name, queue.name)
        for tally in (self.used, self.running, self._passing):
            tally.clear()
        observers = self._ledger.observers
        observers[:] = [each for each in observers if each is not self]
        if self:
            observers.append(self)
            for booking in self._ledger.bookings():
                self.booked(booking)

    def set_standing(self, uid: str, standing: Standing) -> bool:
        """Returns whether that has changed it."""
        if self._standings.get(uid, Standing.PROMISED) is standing:
            return False
        costs = self._costs.get(uid)
        eased = dict(self.eased) if standing is Standing.RUNNING else self.eased
        if costs:
            self._count(uid, costs, -1)
        self._standings[uid], self.eased = standing, eased
        if standing is Standing.PROMISED:
            del self._standings[uid]
        if costs:
            self._count(uid, costs, 1)
        return True

    def _count(self, uid: str, costs: Costs, sign: int) -> None:
        standing = self._standings.get(uid)
        for line, cost in costs.items() if standing is not Standing.UNCOUNTED else ():
            self.used[line] += sign * cost
            if sign < 0 and not self._ledger.in_trial:
                self.eased[line[0]] = None
            if standing is Standing.RUNNING:
                self.running[line] += sign * cost
            elif standing is Standing.PASSING:
                self._passing[line] += sign * cost

    # The ledger's observer.

    def booked(self, booking: Booking, /) -> None:
        if costs := self.costs(booking):
            self._costs[booking.uid] = costs
            self._count(booking.uid, costs, 1)

    def released(self, booking: Booking, /) -> None:
        if costs := self._costs.pop(booking.uid, None):
            self._count(booking.uid, costs, -1)

    def node_changed(self, name: str, /) -> None:
        books = self._ledger.books(name)
        # Pods go on using the cards of a node that has stopped being offered.
        for booking in books.bookings.values() if books.node and books.node.cards else ():
            self.released(booking)
            self.booked(booking)

    # Questions.

    def of(self, namespace: str) -> GpuQueue | None:
        return self._by_namespace.get(namespace)

    def limits(self, namespace: str) -> bool:
        queue = self._by_namespace.get(namespace)
        return queue is not None and any(quota.limit is not None for quota in queue.quotas)

    def quota(self, line: Line) -> Quota:
        return self.by_name[line[0]].quotas[line[1]]

    def line(self, queue: GpuQueue, model: str) -> Line:
        if (key := (queue.name, model)) not in self._lines:
            self._lines[key] = queue.name, queue.quota_of(model)
        return self._lines[key]

    def costs(self, booking: Booking) -> Costs:
        """What a booking takes, or would take, of its queue."""
        queue = self._by_namespace.get(booking.namespace)
        if queue is None or not booking.grants:
            return {}
        if booking.uid in self._costs and self._ledger.booking(booking.uid) is booking:
            return self._costs[booking.uid]
        costs = Counter[Line]()
        for model, cost in cost_by_model(booking, self._ledger.node(booking.node)).items():
            costs[self.line(queue, model)] += cost
        return costs

    def passed(self, booking: Booking, bound: Bound) -> list[Line]:
        """The lines that are past the bound with this booking, whether or not it has been made."""
        costs = self.costs(booking).items()
        return [line for line, cost in costs if cost > self.headroom(line, bound, (booking.uid,))]

    def headroom(self, line: Line, bound: Bound, without: Iterable[str] = ()) -> float:
        """How much more the line may take, if these pods' own entries are left out."""
        quota, used, passing = self.quota(line), self.used[line], self._passing[line]
        for uid in without:
            own, standing = self._costs.get(uid, {}).get(line, 0), self._standings.get(uid)
            if standing is not Standing.UNCOUNTED:
                used -= own
            if standing is Standing.PASSING:
                passing -= own
        unclaimed = quota.guaranteed - used + passing
        if bound is Bound.CLAIM:
            return unclaimed
        allowed = math.inf if quota.limit is None or bound is Bound.NONE else quota.limit - used
        return min(allowed, unclaimed) if bound is Bound.GUARANTEE else allowed

    def allowed(self, line: Line) -> float:
        """How much the line's running pods leave of its limit."""
        limit = self.quota(line).limit
        return math.inf if limit is None else limit - self.running[line]

    def owed(
        self,
        requests: Sequence[Request],
        least: int,
        to_others: Costs | None = None,
        bound: Bound = Bound.CLAIM,
    ) -> Costs | None:
        """The least that so many of these pods would take of their queue, within the bound.

        None if there is not so much left, after what it owes `to_others`.
        """
        if requests[0].namespace not in self._by_namespace:
            return None
        uids = [each.uid for each in requests if each.uid in self._costs]
        left, cheapest = dict[Line, float](), list[tuple[int, Line]]()
        for request, alike in _by_shape(requests):
            costs = []
            for _, line, cost in self.offers(request):
                if line not in left:
                    others = to_others.get(line, 0) if to_others else 0
                    left[line] = max(self.headroom(line, bound, uids) - others, 0)
                if cost <= left[line]:
                    costs.append((cost, line))
            cheapest += sorted(costs)[:1] * alike
        owed = Counter[Line]()
        for cost, line in sorted(cheapest)[:least]:
            owed[line] += cost
        return owed if len(cheapest) >= least and owed.total() <= sum(left.values()) else None

    def offers(self, request: Request) -> Iterator[tuple[str, Line, int]]:
        """Each model that a queue's pod could use, with its line and its least cost there."""
        if queue := self._by_namespace.get(request.namespace):
            least: dict[str, int] = {}
            for kind in self.kinds():
                if (cost := least_cost(request.shape, kind)) is not None:
                    least[kind.model] = min(cost, least.get(kind.model, cost))
            for model, cost in least.items():
                yield model, self.line(queue, model), cost

    def within(self, request: Request, bound: Bound) -> Request | None:
        """The request without the models on which it would pass the bound; None if that is all.

        The pod must not be in the ledger. A pod in no queue has no guarantee and no limit.
        """
        if request.namespace not in self._by_namespace or not request.shape.needs_gpu:
            return request if bound in (Bound.LIMIT, Bound.NONE) else None
        offers = list(self.offers(request))
        closed = [m for m, line, c in offers if c > self.headroom(line, bound)]
        if len(closed) == len(offers) and (offers or bound in (Bound.CLAIM, Bound.GUARANTEE)):
            return None
        return without_models(request, closed)

    def kinds(self) -> list[Kind]:
        """The kinds of card that the nodes have now."""
        table = self._ledger.table()
        if self._kinds[0] != table.last_node_change:
            numbers = np.bincount(table.cards[:, fields.KIND].ravel("K")).nonzero()[0].tolist()
            self._kinds = table.last_node_change, [table.kinds.values[n] for n in numbers if n]
        return self._kinds[1]

    def words(self, line: Line, amount: int) -> str:
        """``12 H100 cards``, ``0.5 cards``."""
        model, others = self.quota(line).model, len(self.by_name[line[0]].quotas) > 1
        kind = f"{model} " if model else "other " if others else ""
        return f"{cards(amount):,} {kind}{'card' if amount == CARD else 'cards'}"


def _by_shape(requests: Sequence[Request]) -> Iterable[tuple[Request, int]]:
    """One pod of each shape, and how many have it."""
    if len(requests) == 1:
        return ((requests[0], 1),)
    counts = Counter(each.shape for each in requests)
    return ((each, counts[shape]) for shape, each in {r.shape: r for r in requests}.items())


def without_models(request: Request, models: Iterable[str]) -> Request:
    accepted = request.shape.cards
    if (closed := tuple(sorted({*accepted.closed_models, *models}))) == accepted.closed_models:
        return request
    return replace(
        request, shape=replace(request.shape, cards=replace(accepted, closed_models=closed))
    )
