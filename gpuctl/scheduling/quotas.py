"""What each GpuQueue uses of its guarantee and its limit. It is all derived from the ledger."""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import Interned
from gpuctl.core.ledger.card_fit import Kind
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.objects.gpuqueues import CARD, GpuQueue, Quota, cards
from gpuctl.objects.queue_tree import QueueTree
from gpuctl.scheduling.costs import cost_by_model, least_by_model, least_cost
from gpuctl.scheduling.pods import PodState, Stop

Line = tuple[str, int]
"""A queue's name, and the position of one of its quotas. A negative number is one of its users."""
Costs = Mapping[Line, int]


class Bound(enum.Enum):
    """How far a placement may take its queue."""

    CLAIM = enum.auto()
    """To its guarantee, once the pods that are about to leave have gone."""
    GUARANTEE = enum.auto()
    """The same, and for now no further than its limit."""
    LIMIT = enum.auto()
    NONE = enum.auto()


class Standing(enum.IntEnum):
    """How an entry of the ledger counts towards its queue."""

    RUNNING = enum.auto()
    PROMISED = enum.auto()
    """Reserved, or stopping for a long time yet."""
    AWAITING = enum.auto()
    """Reserved once others have gone. Until then it stops no pod that has its cards already."""
    PASSING = enum.auto()
    """About to leave, or a guest. It counts towards the limit, and leaves the guarantee open."""
    TENTATIVE = enum.auto()
    """Only kept, or borrowed and far off. As AWAITING, but it leaves the guarantee open."""
    UNCOUNTED = enum.auto()


_OPEN = (Standing.PASSING, Standing.TENTATIVE)
_LATER = (Standing.AWAITING, Standing.TENTATIVE)
_BY_STOP = {
    Stop.NO: Standing.RUNNING,
    Stop.SLOWLY: Standing.PROMISED,
    Stop.SOON: Standing.PASSING,
    Stop.OVERDUE: Standing.UNCOUNTED,
    Stop.STUCK: Standing.UNCOUNTED,
}


def standing_of(pod: PodState) -> Standing:
    standing, reserved = Standing.PROMISED, pod.reservation
    if pod.held:
        standing = _BY_STOP[pod.stop]
    elif reserved and (reserved.is_tentative or reserved.is_far_off):
        standing = Standing.TENTATIVE
    elif reserved and not reserved.is_ready:
        standing = Standing.TENTATIVE if pod.guest else Standing.AWAITING
    if pod.guest and pod.booking and standing in (Standing.RUNNING, Standing.PROMISED):
        return Standing.PASSING
    return standing


class Queues:
    """Follows the ledger, trials included, from the moment that there is a queue.

    A pod counts on several lines: its queue's first, then its ancestors' and its user's.
    """

    def __init__(self, ledger: Ledger, outgoing: Callable[[str], Sequence[str]]) -> None:
        self._outgoing = outgoing
        self._ledger, self.tree = ledger, QueueTree()
        self.by_name = self.tree.by_name
        self.used: Counter[Line] = Counter()
        """Reservations count too, so that no two pods are promised the same headroom."""
        self.running: Counter[Line] = Counter()
        """The part of that whose pods could be victims, without guests."""
        self.eased: dict[str, None] = {}
        """The names of the queues whose use has fallen. Whoever acts on that empties it."""
        self.holders: defaultdict[Line, dict[str, int]] = defaultdict(dict)
        """What each pod has of `used`, by UID."""
        self._tallies = {each: Counter[Line]() for each in (*_OPEN, *_LATER)}
        self._tallies[Standing.RUNNING] = self.running
        self._passing, self._tentative = (self._tallies[each] for each in _OPEN)
        self._standings: dict[str, Standing] = {}  # by UID, for those that are not PROMISED
        self._costs: dict[str, Costs] = {}  # by pod UID
        self._lines: dict[tuple[str, str], tuple[Line, ...]] = {}  # by queue and model
        self._users, self._user_of, self._guests = Interned(""), dict[str, int](), set[str]()
        self._kinds: tuple[int, tuple[Kind, ...]] = (-1, ())

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def replace_all(self, tree: QueueTree) -> None:
        self.tree, self.by_name, self._lines, self._costs = tree, tree.by_name, {}, {}
        self.holders.clear()
        for tally in (self.used, *self._tallies.values()):
            tally.clear()
        observers = self._ledger.observers
        observers[:] = [each for each in observers if each is not self]
        if self:
            observers.append(self)
            for booking in self._ledger.bookings():
                self.booked(booking)
        else:
            self._standings.clear()

    def user_of(self, pod: PodState) -> str:
        queue = self.of(pod.namespace)
        return pod.labels.get(queue.users.label, pod.user) if queue and queue.users else ""

    def set_terms(self, uid: str, user: str, is_guest: bool) -> None:
        """A pod that has gone has no user, and is no guest."""
        (self._guests.add if is_guest else self._guests.discard)(uid)
        if self._user_of.get(uid, 0) != (number := self._users.number(user) if user else 0):
            if booking := self._ledger.booking(uid):
                self.released(booking)
            self._user_of[uid] = number
            if not number:
                del self._user_of[uid]
            if booking:
                self.booked(booking)

    def set_standing(self, uid: str, standing: Standing) -> None:
        if self._standings.get(uid, Standing.PROMISED) is standing:
            return
        if costs := self._costs.get(uid):
            self._count(uid, costs, -1, eases=standing is not Standing.RUNNING)
        self._standings[uid] = standing
        if standing is Standing.PROMISED:
            del self._standings[uid]
        if costs:
            self._count(uid, costs, 1)

    def _count(self, uid: str, costs: Costs, sign: int, *, eases: bool = True) -> None:
        standing = self._standings.get(uid, Standing.PROMISED)
        for line, cost in costs.items() if standing is not Standing.UNCOUNTED else ():
            self.used[line] += sign * cost
            if (tally := self._tallies.get(standing)) is not None:
                tally[line] += sign * cost
            if sign > 0:
                self.holders[line][uid] = cost
                continue
            del self.holders[line][uid]
            if eases and not self._ledger.in_trial:
                self.eased[line[0]] = None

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
        return self.tree.by_namespace.get(namespace)

    def lineage(self, namespace: str) -> tuple[GpuQueue, ...]:
        """Its queue, that one's parent, and so on."""
        return self.tree.lineages[queue.name] if (queue := self.of(namespace)) else ()

    def limits(self, namespace: str) -> bool:
        return any(
            quota is not None and quota.limit is not None
            for queue in self.lineage(namespace)
            for quota in (*queue.quotas, queue.users)
        )

    def reclaims_share(self, namespace: str) -> bool:
        return any(each.reclaims_share for each in self.lineage(namespace))

    def helped_by(self, name: str) -> list[str]:
        """The queues whose waiting pods may fare better now that this one uses less."""
        if (queue := self.by_name.get(name)) is None or queue.namespaces:
            return [name]
        binds = queue.states_guarantee or any(each.limit is not None for each in queue.quotas)
        leaves = self.tree.leaves(name)
        return [
            each.name for each in leaves if binds or each.reclaims_share or queue.reclaims_share
        ]

    def quota(self, line: Line) -> Quota:
        queue = self.by_name[line[0]]
        if line[1] >= 0:
            return queue.quotas[line[1]]
        assert queue.users is not None and queue.users.limit is not None
        return Quota("", queue.users.limit, queue.users.limit)

    def line(self, queue: GpuQueue, model: str) -> Line:
        return self.lines(queue, model)[0]

    def lines(self, queue: GpuQueue, model: str, uid: str = "") -> tuple[Line, ...]:
        """All on which a pod of the queue counts, with a card of this model."""
        if (lines := self._lines.get(key := (queue.name, model))) is None:
            lineage = self.tree.lineages[queue.name]
            lines = self._lines[key] = tuple((each.name, each.quota_of(model)) for each in lineage)
        if queue.users and queue.users.limit is not None and uid in self._user_of:
            return *lines, (queue.name, -self._user_of[uid])
        return lines

    def is_under(self, request: Request, line: Line) -> bool:
        """Whether the pod belongs to the line's queue or user."""
        if line[1] < 0 and self._user_of.get(request.uid) != -line[1]:
            return False
        return any(each.name == line[0] for each in self.lineage(request.namespace))

    def costs(self, booking: Booking) -> Costs:
        """What a booking takes, or would take, of each of its lines."""
        queue = self.of(booking.namespace)
        if queue is None or not booking.grants:
            return {}
        if booking.uid in self._costs and self._ledger.booking(booking.uid) is booking:
            return self._costs[booking.uid]
        costs: dict[Line, int] = {}
        for model, cost in cost_by_model(booking, self._ledger.node(booking.node)).items():
            for line in self.lines(queue, model, booking.uid):
                costs[line] = costs.get(line, 0) + cost
        return costs

    def cost(self, booking: Booking) -> int:
        return sum(cost_by_model(booking, self._ledger.node(booking.node)).values())

    def guaranteed_costs(self, booking: Booking) -> Costs:
        """The part of its `costs` that guarantees protect."""
        if booking.uid in self._guests:
            return {}
        return {line: cost for line, cost in self.costs(booking).items() if line[1] >= 0}

    def passed(self, booking: Booking, bound: Bound) -> list[Line]:
        """The lines that are past the bound with this booking, whether or not it has been made."""
        costs, uid = self.costs(booking), booking.uid
        if uid in self._guests and bound in (Bound.CLAIM, Bound.GUARANTEE):
            return list(costs)
        is_firm = uid in self._costs and self._standings.get(uid) not in _LATER
        later = [self._tallies[each] for each in _LATER if is_firm and bound is Bound.LIMIT]
        return [
            line
            for line, cost in costs.items()
            if self._exceeds(uid, line, cost - sum(each[line] for each in later), bound, (uid,))
        ]

    def _exceeds(
        self, uid: str, line: Line, cost: int, bound: Bound, without: Sequence[str] = ()
    ) -> bool:
        excess = cost - self.headroom(line, bound, without)
        return excess > 0 and (bound is not Bound.LIMIT or excess > self.surge(uid, line))

    def surge(self, uid: str, line: Line) -> int:
        """By how much a rollout's new pod may pass the limit: by what its old replicas hold."""
        holders = self.holders[line]
        return min(sum(holders.get(u, 0) for u in self._outgoing(uid)), self.quota(line).limit or 0)

    def headroom(self, line: Line, bound: Bound, without: Sequence[str] = ()) -> float:
        """How much more the line may take, if these pods' own entries are left out.

        Only its limit binds a parent's line.
        """
        unclaimed = math.inf
        if bound in (Bound.CLAIM, Bound.GUARANTEE) and self.by_name[line[0]].namespaces:
            unclaimed = self.unclaimed(line, without)
        if bound in (Bound.CLAIM, Bound.NONE) or (limit := self.quota(line).limit) is None:
            return unclaimed
        holders = self.holders[line]
        return min(limit - self.used[line] + sum(holders.get(u, 0) for u in without), unclaimed)

    def unclaimed(self, line: Line, without: Sequence[str] = ()) -> int:
        """What is left of its guarantee, once the pods that are about to leave have gone."""
        holders = self.holders[line]
        passing = self._passing.get(line, 0) + self._tentative.get(line, 0)
        own = 0
        for uid in without:
            if uid in holders and self._standings.get(uid) not in _OPEN:
                own += holders[uid]
        return self.quota(line).guaranteed - self.used.get(line, 0) + passing + own

    def allowed(self, line: Line) -> float:
        """How much the line's running pods leave of its limit."""
        limit = self.quota(line).limit
        return math.inf if limit is None else limit - self.running[line]

    def owed(
        self, requests: Sequence[Request], least: int, to_others: Costs | None = None
    ) -> Costs | None:
        """The least that so many of these pods would take of their queue's guarantee.

        None if there is not so much left, after what it owes `to_others`.
        """
        first = requests[0]
        if (queue := self.of(first.namespace)) is None or first.uid in self._guests:
            return None
        uids, others = self._booked(requests), to_others or {}
        owed = self._taken(
            requests, least, 0, lambda line: self.unclaimed(line, uids) - others.get(line, 0)
        )
        if owed and (user := self.lines(queue, "", first.uid)[-1])[1] < 0:
            return None if sum(owed.values()) > self.unclaimed(user, uids) else owed
        return owed

    def guarantor(self, requests: Sequence[Request], least: int) -> GpuQueue | None:
        """The nearest ancestor whose guarantee has room for them, if their limits have too."""
        lineage = self.lineage(requests[0].namespace)
        if len(lineage) < 2 or requests[0].uid in self._guests:
            return None
        uids = self._booked(requests)
        for depth, queue in enumerate(lineage[1:], 1):
            if queue.states_guarantee and self._taken(
                requests, least, depth, lambda line: self.unclaimed(line, uids)
            ):
                return None if self.limiting(requests, least, running=True) else queue
        return None

    def limiting(
        self, requests: Sequence[Request], least: int, *, running: bool = False
    ) -> Line | None:
        """A line whose limit has no room for them: beside all its pods, or the `running` ones."""
        first, uids = requests[0], self._booked(requests)
        model = next((model for model, _, _ in self.offers(first)), None)
        if model is None or (queue := self.of(first.namespace)) is None:
            return None

        def room(line: Line) -> float:
            left = self.allowed(line) if running else self.headroom(line, Bound.LIMIT, uids)
            return left + self.surge(first.uid, line)

        lines = self.lines(queue, model, first.uid)
        for depth in sorted(range(len(lines)), key=lambda each: lines[each][1] >= 0):
            if self._taken(requests, least, depth, room) is None:
                return lines[depth]
        return None

    def least_cost(self, requests: Sequence[Request], least: int) -> int:
        """What so many of these pods cost at the least, in a queue or not."""
        costs: list[int] = []
        for request, alike in _by_shape(requests):
            each = (least_cost(request.shape, kind) for kind in self.kinds())
            costs += [min(filter(None, each), default=0)] * alike
        return sum(sorted(costs)[:least])

    def _booked(self, requests: Sequence[Request]) -> list[str]:
        return [each.uid for each in requests if each.uid in self._costs]

    def _taken(
        self, requests: Sequence[Request], least: int, depth: int, room: Callable[[Line], float]
    ) -> Costs | None:
        """The least that so many take of their lines at this depth. None if that is too much."""
        queue, left = self.of(requests[0].namespace), dict[Line, float]()
        assert queue is not None
        cheapest: list[tuple[int, Line]] = []
        for request, alike in _by_shape(requests):
            costs = []
            for model, _, cost in self.offers(request):
                if (line := self.lines(queue, model, requests[0].uid)[depth]) not in left:
                    left[line] = max(room(line), 0)
                if cost <= left[line]:
                    costs.append((cost, line))
            cheapest += sorted(costs)[:1] * alike
        if len(cheapest) < least:
            return None
        taken: dict[Line, int] = {}
        for cost, line in sorted(cheapest)[:least]:
            taken[line] = taken.get(line, 0) + cost
        return taken if sum(taken.values()) <= sum(left.values()) else None

    def offers(self, request: Request) -> Iterator[tuple[str, Line, int]]:
        """Each model that a queue's pod could use, with its line and its least cost there."""
        if queue := self.of(request.namespace):
            for model, cost in least_by_model(request.shape, self.kinds()):
                yield model, self.line(queue, model), cost

    def short(self, request: Request, bound: Bound) -> dict[str, tuple[Line, int] | None]:
        """By each model that it could use: a line that it takes past the bound, and its cost."""
        found: dict[str, tuple[Line, int] | None] = {}
        for model, own, cost in self.offers(request):
            lines = self.lines(self.by_name[own[0]], model, request.uid)
            full = (line for line in lines if self._exceeds(request.uid, line, cost, bound))
            found[model] = next(((line, cost) for line in full), None)
        return found

    def within(self, request: Request, bound: Bound) -> Request | None:
        """The request without the models on which it would pass the bound; None if that is all.

        The pod must not be in the ledger. A pod in no queue has no guarantee and no limit.
        """
        is_guarantee = bound in (Bound.CLAIM, Bound.GUARANTEE)
        if self.of(request.namespace) is None or not request.shape.needs_gpu:
            return None if is_guarantee else request
        if is_guarantee and request.uid in self._guests:
            return None
        short = self.short(request, bound)
        closed = [model for model, line in short.items() if line]
        if len(closed) == len(short) and (short or is_guarantee):
            return None
        return without_models(request, closed)

    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of card that the nodes have now."""
        table = self._ledger.table()
        if self._kinds[0] != table.last_node_change:
            numbers = np.bincount(table.cards[:, fields.KIND].ravel("K")).nonzero()[0].tolist()
            self._kinds = table.last_node_change, tuple(table.kinds.values[n] for n in numbers if n)
        return self._kinds[1]

    def name_of(self, line: Line) -> str:
        return line[0] if line[1] >= 0 else f"{self._users.values[-line[1]]} of {line[0]}"

    def words(self, line: Line, amount: int) -> str:
        """``12 H100 cards``, ``0.5 cards``."""
        model = self.quota(line).model
        others = line[1] >= 0 and len(self.by_name[line[0]].quotas) > 1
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
