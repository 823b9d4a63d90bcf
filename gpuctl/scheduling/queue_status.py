"""What each GpuQueue uses, borrows and waits for: its status, and its entry in a report."""

from collections import Counter

from gpuctl.objects.gpuqueues import CARD, cards
from gpuctl.objects.meta import Json
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.quotas import Line
from gpuctl.scheduling.ranks import Unit, pods_of
from gpuctl.scheduling.reservations import Reason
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
            pods[queue.name] += 1
            offers = ((line, cost) for _, line, cost in queues.offers(pod.request))
            best = max(
                offers, key=lambda o: queues.quota(o[0]).guaranteed - used[o[0]], default=None
            )
            waiting.update(dict([best]) if best else {})
    found = {}
    for name, queue in queues.by_name.items():
        lines, totals = [], Counter[str]()
        for position, quota in enumerate(queue.quotas):
            amounts = {
                "guaranteed": quota.guaranteed,
                "used": used[name, position],
                "borrowed": max(used[name, position] - quota.guaranteed, 0),
                "waiting": waiting[name, position],
            }
            totals.update(amounts)
            amounts |= {} if quota.limit is None else {"limit": quota.limit}
            if quota.model or any(amounts.values()) or quota.limit is not None:
                model = {"model": quota.model} if quota.model else {}
                lines.append(model | {key: cards(each) for key, each in amounts.items()})
        sums = {key: cards(each) for key, each in totals.items()}
        found[name] = sums | {"waitingPods": pods[name], "quotas": lines}
    return found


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
            if quota.guaranteed:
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
