"""Whom to evict when victims differ in what they would lose: the least in all, on one node."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping

from gpuctl.core import feasibility
from gpuctl.core.allocator.node_search import NodeSearch
from gpuctl.core.allocator.preemption import Preemption
from gpuctl.core.allocator.shortages import Victims
from gpuctl.core.allocator.victim_search import Excluded, Permitted, VictimSearch
from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import Request, Shape, leading
from gpuctl.core.policies import Policy

Loss = tuple[Hashable, float]
"""What is lost with a pod, and how much that is. Pods that go together name the same thing."""
Losses = Mapping[str, Loss]
"""By UID, for the pods that may be evicted."""

_NODES_COMPARED = 24  # once there is a plan
_STEPS_PER_NODE = 2_000


def lightest(
    ledger: Ledger,
    request: Request,
    policy: Policy,
    nodes: Iterable[str],
    losses: Losses,
    *,
    permitted: Permitted,
    leaving: Collection[str],
    excluded: Excluded | None,
    budget: WorkBudget,
) -> Preemption | None:
    """The evictions on one of these nodes that lose the least. The ledger is left as it was."""
    table, shape = ledger.table(), request.shape
    barred = feasibility.barred(table, request.constraints) if request.constraints else None
    hopeful = []
    for name in nodes:
        row = table.rows.get(name)
        if row is None or table.hosts[row, fields.CLOSED] or (barred is not None and barred[row]):
            continue
        if (guess := _guess(table.books[row], shape, losses, leaving)) is not None:
            hopeful.append((guess, row))
    best: tuple[int, Victims, Victims] | None = None
    to_beat, compared = math.inf, 0
    for guess, row in sorted(hopeful):
        compared += best is not None
        if guess >= to_beat or compared > _NODES_COMPARED or not budget.spend(3):
            break
        pods = list(table.books[row].bookings.values())
        gone = tuple(pod for pod in pods if pod.uid in leaving)
        part = budget.part(_STEPS_PER_NODE)
        search = _Search(ledger, table.names[row], shape, gone, permitted, excluded, part)
        pool = [pod for pod in pods if pod.uid in losses and pod.uid not in leaving]
        if (victims := search.lightest(pool, losses, to_beat)) is not None:
            best, to_beat = (row, victims, gone), total(victims, losses)
            if not victims:
                break
    if best is None:
        return None
    row, victims, gone = best
    policy.prepare()
    with ledger.trial():
        for pod in (*gone, *victims):
            ledger.release(pod.uid)
        on_node = NodeSearch(ledger.table(), shape, policy)
        found = on_node.place(row, WorkBudget()) or on_node.place(row, WorkBudget(), priced=False)
    return Preemption(found, victims) if found else None


def total(victims: Victims, losses: Losses) -> float:
    return sum(dict(losses[pod.uid] for pod in victims).values())


def _guess(
    books: NodeState, shape: Shape, losses: Losses, leaving: Collection[str]
) -> float | None:
    """About what it takes here, as if parts of pods could be evicted. None if nothing would do."""
    node = books.node
    asks = shape.asks_on(node.system) if node else ()
    if node is None or not asks:
        return None
    ask, by_card = leading(asks), []
    for card in node.cards:
        if not shape.cards.accepts_model(card.model):
            continue
        use, size_mib = books.use(card.uuid), max(card.memory_mib, 1)
        short = max(
            (use.memory_mib + ask.memory_on(card.memory_mib)) / size_mib,
            (use.compute + ask.compute) / FULL_COMPUTE,
        )
        short, rates = short - 1 - 1e-9, []
        for uid, charge in use.charges.items():
            size = max(charge.memory_mib / size_mib, charge.compute / FULL_COMPUTE, 1e-6)
            if uid in leaving:
                short -= size
            elif uid in losses:
                rates.append((losses[uid][1] / len(books.bookings[uid].grants) / size, size))
        loss = 0.0
        for rate, size in sorted(rates):
            loss, short = loss + rate * max(min(size, short), 0), short - size
        if short <= 0:
            by_card.append(loss)
    count = ask.count if ask.distinct and ask.mig is None else 1
    return sum(sorted(by_card)[:count]) if len(by_card) >= count else None


class _Search(VictimSearch):
    """The same branching, bounded by what is lost in place of how many go."""

    def lightest(self, pool: list[Booking], losses: Losses, below: float) -> Victims | None:
        self._losses, self._below = losses, below
        self._run({pod.uid: pod for pod in pool})
        return self._best

    def _could_be_better(self, victims: Victims, more: float) -> bool:
        return more < math.inf and total(victims, self._losses) < self._below

    def _keep(self, victims: Victims) -> None:
        self._best, self._below = victims, total(victims, self._losses)
