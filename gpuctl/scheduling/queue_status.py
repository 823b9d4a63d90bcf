"""What each GpuQueue uses, borrows and waits for: its status, and its entry in a report."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gpuctl.objects.gpuqueues import CARD, GpuQueue, cards
from gpuctl.objects.meta import Json
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.quotas import Line
from gpuctl.scheduling.ranks import Unit, pods_of
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.shares import NO_QUEUE
from gpuctl.scheduling.state import ClusterState


def statuses(state: ClusterState) -> dict[str, Json]:
    """By queue. A waiting pod counts once, on the line where it has the most guarantee left."""
    queues, used = state.queues, state.queues.used.copy()
    for booking in (b for each in state.reservations for b in each.bookings.values()):
        used.subtract(queues.costs(booking))
    waiting, pods = Counter[Line](), Counter[str]()
    for pod in state.pods.values() if queues else ():
        if pod.held or pod.terminating or not pod.uses_gpu:
            continue
        if pod.request is not None and (queue := queues.of(pod.namespace)):
            pods.update(each.name for each in queues.lineage(pod.namespace))
            offers = queues.offers(pod.request)
            best = max(
                offers, key=lambda o: queues.quota(o[1]).guaranteed - used[o[1]], default=None
            )
            if best:
                waiting.update(dict.fromkeys(queues.lines(queue, best[0]), best[2]))
    found, demands = {}, dict[str, int]()
    for name, queue in queues.by_name.items():
        guarantees = queues.tree.guaranteed(queue)
        lines, totals = [], Counter[str]()
        for position, quota in enumerate(queue.quotas):
            amounts = {
                "guaranteed": guarantees.get(position, 0),
                "used": used[name, position],
                "borrowed": max(used[name, position] - guarantees.get(position, 0), 0),
                "waiting": waiting[name, position],
            }
            totals.update(amounts)
            wanted = amounts["used"] + amounts["waiting"]
            demands[name] = demands.get(name, 0) + min(
                wanted, wanted if quota.limit is None else quota.limit
            )
            amounts |= {} if quota.limit is None else {"limit": quota.limit}
            if quota.model or any(amounts.values()) or quota.limit is not None:
                model = {"model": quota.model} if quota.model else {}
                lines.append(model | {key: cards(each) for key, each in amounts.items()})
        sums = {key: cards(each) for key, each in totals.items()}
        found[name] = sums | {"waitingPods": pods[name], "quotas": lines}
    for name, amount in fair_shares(state, demands).items():
        found[name]["fairShare"] = cards(amount)
    return found


def fair_shares(state: ClusterState, demands: Mapping[str, int]) -> dict[str, int]:
    """By queue: the cards that it would hold in the long run, if all went on asking as they do."""
    tree, found = state.queues.tree, dict[str, int]()

    def wanted(queue: GpuQueue) -> int:
        children = tree.children.get(queue.name)
        return (
            min(demands[queue.name], sum(map(wanted, children)))
            if children
            else demands[queue.name]
        )

    def divide(parent: str, amount: int, others: list[_Bid]) -> None:
        children = tree.children.get(parent, [])
        bids = [_Bid(wanted(q), sum(tree.guaranteed(q).values()), q.weight) for q in children]
        for queue, part in zip(children, _divided(amount, [*bids, *others]), strict=False):
            found[queue.name] = part
            divide(queue.name, part, [])

    if tree.by_name:
        strays = (p for p in state.pods.values() if p.waiting and not state.queues.of(p.namespace))
        asked = sum(state.queues.least_cost([pod.request], 1) for pod in strays if pod.request)
        total = sum(len(node.cards) for node in state.ledger.nodes()) * CARD
        divide("", total, [_Bid(state.shares.amount(NO_QUEUE) + asked, 0, 1)])
    return found


class _Bid(NamedTuple):
    wanted: int
    guaranteed: int
    weight: int


def _divided(amount: int, bids: list[_Bid]) -> list[int]:
    """Guarantees first, in proportion if they are too many. The rest goes by weight."""
    owed = [min(each.wanted, each.guaranteed) for each in bids]
    if sum(owed) > amount:
        return [each * amount // sum(owed) for each in owed]
    left, weight = amount - sum(owed), sum(each.weight for each in bids)
    for n in sorted(range(len(bids)), key=lambda n: (bids[n].wanted - owed[n]) / bids[n].weight):
        more = min(bids[n].wanted - owed[n], left * bids[n].weight // weight)
        owed[n], left, weight = owed[n] + more, left - more, weight - bids[n].weight
    return owed


def unserved(state: ClusterState, pending: Pending) -> dict[str, Unit]:
    """By queue, its first workload that a guarantee covers and for which no room is being made."""
    found: dict[str, Unit] = {}
    for unit in pending.heads():
        pods = pods_of(unit)
        reserved = (pod.reservation for pod in pods if pod.reservation)
        is_served = any(each.reason is not Reason.KEPT for each in reserved)
        if is_served or not any(pod.entitled_s is not None and pod.tried for pod in pods):
            continue
        if queue := state.queues.of(pods[0].namespace):
            found.setdefault(queue.name, unit)
    return found


def overcommitted(state: ClusterState) -> dict[str, str]:
    """The queues whose guarantees cannot all be honoured at once, each with the figures."""
    queues = state.queues
    have = Counter(card.model for node in state.ledger.nodes() for card in node.cards)
    covers: dict[Line, frozenset[str]] = {}
    promised = Counter[frozenset[str]]()
    for name, queue in queues.by_name.items():
        for position, quota in enumerate(queue.quotas):
            if quota.guaranteed and not any(
                q.states_guarantee for q in queues.tree.lineages[name][1:]
            ):
                models = frozenset(m for m in have if queues.line(queue, m) == (name, position))
                covers[name, position] = models
                promised[models] += quota.guaranteed
    found: dict[str, str] = {}
    for models in sorted({*promised, frozenset(have)}, key=lambda each: (len(each), sorted(each))):
        among = [each for each in promised if each <= models and (each or not models)]
        wanted, there = sum(promised[each] for each in among), sum(have[m] for m in models)
        for line in (
            line for line, own in covers.items() if own in among and wanted > there * CARD
        ):
            found.setdefault(
                line[0],
                f"it is guaranteed {queues.words(line, queues.quota(line).guaranteed)}, but the "
                f"guarantees on such cards add up to {cards(wanted):,} and the cluster has "
                f"{there:,}; lower some, or add nodes"
                if models
                else f"it is guaranteed {queues.words(line, queues.quota(line).guaranteed)}, and "
                "the cluster has none; correct the model, or add nodes",
            )
    return found
