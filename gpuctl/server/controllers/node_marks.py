"""What gpuctl puts on Nodes and takes off again. It removes only what it has put there itself."""

from collections.abc import Mapping

from gpuctl.config.serve import ServeSettings
from gpuctl.core.model.inventory import Node
from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.objects import autoscalers, names
from gpuctl.objects.meta import Json, typed
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pools import read_pools
from gpuctl.objects.ties import node_mark, own_marks
from gpuctl.scheduling.node_template import has_tenants, is_up
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor


class NodeMarks:
    """Marks follow from the state, so a successor takes off whatever a crash has left."""

    def __init__(
        self,
        settings: ServeSettings,
        executor: Executor,
        state: ClusterState,
        nodes: Mapping[str, NodeObject],
    ) -> None:
        self._executor, self._state, self._nodes = executor, state, nodes
        self._keeps = bool(settings.pools)
        self._shows = bool(settings.pools) or settings.ready_for_autoscaler
        self._closed: set[str] = set()
        self._given_up: set[str] = set()
        self._pools, self._has_unplaceable = read_pools(settings.pools), False
        self._queue = executor.queue("mark-node", self._reconcile, workers=4, last_retry_s=10)
        self._known: dict[str, Node] = {}
        state.node_listeners.append(self._follow_ledger)

    def close(self, names_of_nodes: set[str]) -> None:
        """Keep new pods off exactly these nodes, which are being emptied."""
        changed, self._closed = self._closed ^ names_of_nodes, set(names_of_nodes)
        for name in changed:
            self.follow(name)

    def give_up(self, name: str) -> None:
        """Let an autoscaler remove a node that offers no cards, and keep placeholders off it.

        Karpenter never removes a node that still has a startup taint: see `ValidateNodeDisruptable`
        in pkg/controllers/state of https://github.com/kubernetes-sigs/karpenter.
        """
        self._given_up.add(name)
        self.follow(name)

    def set_unplaceable(self, has_any: bool) -> None:
        """Say whether pods wait for which no node will do.

        Karpenter fits them by a node's totals, and keeps each empty node that it nominates for one.
        """
        if has_any != self._has_unplaceable:
            self._has_unplaceable = has_any
            for name in self._nodes:
                self.follow(name)

    def mark_of(self, name: str) -> str | None:
        """The annotation by which somebody else keeps the node from being emptied."""
        return node_mark(node.metadata.annotations) if (node := self._nodes.get(name)) else None

    def _follow_ledger(self, name: str) -> None:
        """Without pools, no mark depends on a node's pods."""
        earlier, node = self._known.pop(name, None), self._state.ledger.node(name)
        if node is not None:
            self._known[name] = node
        if self._keeps or node is None or node is not earlier:
            self.follow(name)

    def follow(self, name: str) -> None:
        if (node := self._nodes.get(name)) is None:
            self._given_up.discard(name)
        elif any(self._changes(node)):
            self._queue.add(name)

    def _changes(self, node: NodeObject) -> tuple[Json, Mapping[str, bool], Json]:
        """To its annotations, to whether it has each taint, and to its capacity."""
        name, present, own = (
            node.metadata.name,
            node.metadata.annotations,
            own_marks(node.metadata.annotations),
        )
        known = self._state.ledger.node(name)
        cards = len(known.cards) if known else 0
        keeps = self._keeps and has_tenants(self._state, name)
        wanted = {k for k in autoscalers.KEEP_NODE if keeps and (k in own or k not in present)}
        annotations: Json = {
            k: v for k, v in autoscalers.KEEP_NODE.items() if k in wanted - present.keys()
        }
        annotations |= dict.fromkeys((own - wanted) & autoscalers.KEEP_NODE.keys() & present.keys())

        capacity: Json = {}
        if self._shows and cards and autoscalers.cloud_gpu_label(node):
            if not autoscalers.shows_gpus(node):
                capacity[autoscalers.INERT_GPU] = str(cards)
            wanted |= {autoscalers.INERT_GPU} if capacity or autoscalers.INERT_GPU in own else set()
        elif autoscalers.INERT_GPU in own and known is not None:
            capacity[autoscalers.INERT_GPU] = None
        else:
            wanted |= own & {autoscalers.INERT_GPU}
        if wanted != own:
            annotations[names.MARKS] = ",".join(sorted(wanted)) or None

        has = {taint.key for taint in node.spec.taints}
        taints = {}
        if (name in self._closed) != (names.REPACK_TAINT in has):
            taints[names.REPACK_TAINT] = name in self._closed
        offered = str(node.status.allocatable.get(names.GPU, 0)) != "0"
        if known and cards and known.cards_ready and offered:
            self._given_up.discard(name)
            taints |= dict.fromkeys(has & {autoscalers.STARTUP_TAINT, names.NO_CARDS_TAINT}, False)
        elif name in self._given_up and names.NO_CARDS_TAINT not in has:
            taints |= {autoscalers.STARTUP_TAINT: False, names.NO_CARDS_TAINT: True}
        if (is_unneeded := self._is_unneeded(name)) != (names.UNNEEDED_TAINT in has):
            taints[names.UNNEEDED_TAINT] = is_unneeded
        return annotations, taints, capacity

    def _is_unneeded(self, name: str) -> bool:
        node = self._state.ledger.node(name) if self._has_unplaceable else None
        if node is None or autoscalers.KARPENTER_POOL not in node.labels or not is_up(node):
            return False
        is_empty = all(pod.belongs_to_node for pod in self._state.on(name))
        return is_empty and any(pool.has(node) for pool in self._pools)

    async def _reconcile(self, name: str) -> float | None:
        if (node := self._nodes.get(name)) is None:
            return None
        if not any(self._changes(node)) or not (
            raw := await self._executor.find(paths.nodes(name), Json)
        ):
            return None
        annotations, taints, capacity = self._changes(typed(raw, NodeObject, f"Node {name}"))
        patch: Json = {
            "metadata": {
                "resourceVersion": raw["metadata"]["resourceVersion"],
                "annotations": annotations,
            }
        }
        if taints:  # a merge patch replaces the list, which has fields that `NodeObject` drops
            kept = [each for each in raw["spec"].get("taints") or () if each["key"] not in taints]
            added = [{"key": key, "effect": "NoSchedule"} for key, has in taints.items() if has]
            patch["spec"] = {"taints": kept + added}
        status = {"status": {"capacity": capacity, "allocatable": capacity}}
        # The note of what is gpuctl's own comes before the resource, and goes after it.
        writes = [(paths.nodes(name), patch)] if annotations or taints else []
        if None in capacity.values():
            del patch["metadata"]["resourceVersion"]
            writes.insert(0, (f"{paths.nodes(name)}/status", status))
        elif capacity:
            writes.append((f"{paths.nodes(name)}/status", status))
        with tolerate(404):
            for path, body in writes:
                await self._executor.patch(path, body)
        return None
