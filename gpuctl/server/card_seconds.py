"""Who has held how much of which cards, over time."""

from collections import Counter
from collections.abc import Mapping

from gpuctl.objects.gpuqueues import CARD
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.costs import cost_by_model
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.state import ClusterState


class CardSeconds:
    """Counts only while this replica is active, so that a sum over all replicas is right."""

    def __init__(self, state: ClusterState, not_leader: Probe) -> None:
        self._state, self._not_leader = state, not_leader
        self._totals: dict[tuple[str, str, str], float] = {}
        self._rates = Counter[tuple[str, str]]()  # by namespace and model
        self._since: dict[tuple[str, str], tuple[float, str]] = {}  # and the queue that it had
        self._costs: dict[str, Mapping[str, int]] = {}  # by UID
        self._unpriced: dict[str, set[str]] = {}  # by node, the pods on cards that are not known
        state.pod_listeners.append(self._follow)
        state.node_listeners.append(self._node_changed)
        state.rule_listeners.append(self.totals)

    def totals(self) -> dict[tuple[str, str, str], float]:
        """By namespace, queue and model."""
        for key in list(self._since):
            self._settle(key)
        return self._totals

    def _follow(self, pod: PodState) -> None:
        if pod.bound is None and pod.uid not in self._costs:
            return
        booking = pod.bound
        costs: Mapping[str, int] = {}
        if booking and booking.grants and pod.stop < Stop.OVERDUE:
            costs = cost_by_model(booking, self._state.ledger.node(booking.node))
            if "" in costs:
                self._unpriced.setdefault(booking.node, set()).add(pod.uid)
        earlier = self._costs.pop(pod.uid, {})
        self._costs.update({pod.uid: costs} if costs else {})
        for model in costs.keys() | earlier.keys() if costs != earlier else ():
            self._settle(key := (pod.namespace, model))
            self._rates[key] += costs.get(model, 0) - earlier.get(model, 0)
            if not self._rates[key]:
                del self._rates[key], self._since[key]

    def _node_changed(self, name: str) -> None:
        if name in self._unpriced and (node := self._state.ledger.node(name)) and node.cards:
            for pod in filter(None, map(self._state.pods.get, self._unpriced.pop(name))):
                self._follow(pod)

    def _settle(self, key: tuple[str, str]) -> None:
        now_s, queue = self._state.now_s(), self._state.queues.of(key[0])
        since_s, name = self._since.get(key, (now_s, ""))
        if self._rates[key] and not self._not_leader():
            labels, more = (key[0], name, key[1]), self._rates[key] / CARD * (now_s - since_s)
            self._totals[labels] = self._totals.get(labels, 0) + more
        self._since[key] = now_s, queue.name if queue else ""
