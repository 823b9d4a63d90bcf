"""What `consolidate` does next. It stands back while nodes are coming or room is being made."""

from collections.abc import Hashable, Mapping

from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.ties import node_mark
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.consolidate import AFTER_GROWTH_S, Chore, empty_a_node, make_way
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.autoscaling.grower import Grower

_KINDS_PER_TURN = 2
_NODE_EVERY_S = 20.0


class Chores:
    """Remembers where it found nothing, so that an unchanging cluster costs no search."""

    def __init__(self, state: ClusterState, nodes: Mapping[str, NodeObject], grower: Grower):
        self._state, self._nodes, self._grower = state, nodes, grower
        self._circumstances: Hashable = None
        self._tried: set[Hashable] = set()
        self._seen: set[str] = set()
        self._node_due_s = 0.0
        self._gains = 0
        state.gain_listeners.append(self._gain)

    def next(self, most_moves: int) -> Chore | None:
        state = self._state
        circumstances = self._gains, state.hopeless, most_moves
        if circumstances != self._circumstances:
            self._circumstances, self._tried = circumstances, set()
        if state.nominations or state.terminating or self._grower.placeholders.pods:
            return None
        return self._for_waiting(most_moves) or self._for_node(most_moves)

    def _gain(self, _: str) -> None:
        self._gains += 1

    def _for_waiting(self, most_moves: int) -> Chore | None:
        """For a pod that kube-scheduler has turned down, and that was waiting last time too."""
        state, searches = self._state, 0
        waiting = [
            pod
            for pod in state.unrecorded.values()
            if pod.waiting and pod.uses_gpu and pod.manifest and pod.manifest.status.conditions
        ]
        seen, self._seen = self._seen, {pod.uid for pod in waiting}
        for pod in sorted(waiting, key=lambda each: -each.request.priority if each.request else 0):
            workload = state.workload_of(pod) if pod.uid in seen else None
            if workload is None or self._grower.may_help(pod.uid):
                continue
            if (kind := (pod.namespace, workload.kind(state.rules))) in self._tried:
                continue
            self._tried.add(kind)
            if not admit(state, workload) and (chore := make_way(state, workload, most_moves)):
                return chore
            if (searches := searches + 1) == _KINDS_PER_TURN:
                break
        return None

    def _for_node(self, most_moves: int) -> Chore | None:
        state, pools = self._state, self._grower.supplier.pools
        if (
            key := ("node", state.ledger.version)
        ) in self._tried or state.now_s() < self._node_due_s:
            return None
        if state.now_s() < self._grower.grown_s + AFTER_GROWTH_S:
            return None
        self._tried.add(key)
        kept = {}
        for node in state.ledger.nodes():
            if pools and not any(pool.has(node) for pool in pools):
                kept[node.name] = "in no pool"
            elif (raw := self._nodes.get(node.name)) and (
                mark := node_mark(raw.metadata.annotations)
            ):
                kept[node.name] = mark
        chore = empty_a_node(state, kept, most_moves)
        self._node_due_s = state.now_s() + _NODE_EVERY_S * (chore is None)
        return chore
