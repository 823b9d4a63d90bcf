"""The series by which each of the scheduler's promises can be watched."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from gpuctl.objects.gpuqueues import CARD
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.decisions import Cause
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.queue_status import statuses
from gpuctl.scheduling.ranks import is_under_repair
from gpuctl.scheduling.reservations import Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.tenants import IDLE_S

_KINDS = {"fairShare": "fair-share"} | {k: k for k in ("guaranteed", "used", "borrowed", "waiting")}
_WAITS_S = (1, 5, 30, 60, 300, 600, 1800, 3600, 4 * 3600, 86400)


class QueueMetrics:
    """Only the active replica reports them."""

    def __init__(self, state: ClusterState, not_leader: Probe, registry: CollectorRegistry) -> None:
        self._state, self._not_leader = state, not_leader
        self._waits = Histogram(
            "gpuctl_wait_seconds",
            "From a GPU pod's creation until it was bound.",
            ["queue"],
            buckets=_WAITS_S,
            registry=registry,
        )
        self._evictions = Counter(
            "gpuctl_evictions", "Pods that serve evicted, and why.", ["cause"], registry=registry
        )
        self._unused = Counter(
            "gpuctl_unused_rooms",
            "Workloads that did not come for room that evictions had made.",
            registry=registry,
        )
        for cause in Cause:
            self._evictions.labels(_label(cause))
        state.start_listeners.append(self._started)

    def evicted(self, cause: Cause) -> None:
        self._evictions.labels(_label(cause)).inc()

    def expired(self, reservation: Reservation) -> None:
        if reservation.is_ready and reservation.evicted_at is not None:
            self._unused.inc()

    def families(self) -> Iterator[Metric]:
        cards = GaugeMetricFamily(
            "gpuctl_queue_cards", "The figures of a queue's status.", labels=["queue", "kind"]
        )
        unmet = GaugeMetricFamily(
            "gpuctl_guarantee_wait_seconds",
            "For how long a pod that the queue's guarantee covers has been waiting.",
            labels=["queue"],
        )
        groups = GaugeMetricFamily("gpuctl_groups", "Groups.", labels=["namespace", "state"])
        idle = GaugeMetricFamily(
            "gpuctl_idle_cards",
            "Cards whose pods have been idle for 30 minutes.",
            labels=["namespace", "queue"],
        )
        if self._not_leader() is None:
            for name, status in statuses(self._state).items():
                for key, kind in _KINDS.items():
                    cards.add_metric([name, kind], status[key])
                limits = [each.get("limit") for each in status["quotas"]]
                if limits and None not in limits:
                    cards.add_metric([name, "limit"], sum(limits))
            for name, wait_s in self._unmet_s().items():
                unmet.add_metric([name], wait_s)
            for labels, count in Tally(
                (g.key[0], self._state_of(g)) for g in self._state.groups
            ).items():
                groups.add_metric(labels, count)
            for labels, amount in self._idle().items():
                idle.add_metric(labels, amount / CARD)
        yield from (cards, unmet, groups, idle)

    def _queue_of(self, pod: PodState) -> str:
        return queue.name if (queue := self._state.queues.of(pod.namespace)) else ""

    def _started(self, pod: PodState) -> None:
        if pod.uses_gpu and pod.assumed:
            wait_s = max(self._state.wall_s() - pod.created_s, 0)
            self._waits.labels(self._queue_of(pod)).observe(wait_s)

    def _unmet_s(self) -> dict[str, float]:
        """Without the time for which it may have to wait on a victim's minimum run time."""
        state, found = self._state, dict[str, float]()
        for pod in state.unrecorded.values():
            is_due = pod.reservation is None or pod.reservation.due_s is None
            if pod.pending and pod.entitled_s is not None and is_due:
                name = self._queue_of(pod)
                found[name] = max(found.get(name, 0), state.wall_s() - pod.entitled_s)
        return found

    def _state_of(self, group: Group) -> str:
        if group.is_broken:
            return "repairing" if is_under_repair(self._state, group) else "broken"
        return "running" if group.placed else "waiting"

    def _idle(self) -> Tally[tuple[str, str]]:
        state, found = self._state, Tally[tuple[str, str]]()
        for pod in filter(None, map(state.pods.get, state.idle)):
            if pod.held and state.tenants.idle_since_s(pod) + IDLE_S <= state.wall_s():
                found[pod.namespace, self._queue_of(pod)] += state.queues.cost(pod.held)
        return found


def _label(cause: Cause) -> str:
    return cause.name.lower().replace("_", "-")
