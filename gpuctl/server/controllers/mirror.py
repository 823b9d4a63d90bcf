"""Keeping each DRA node's ResourceSlices equal to its cards.

What pods hold is in their claims, so a slice changes only when a card does. A kubelet deletes a
node's slices when it starts, and when the agent has been away for a while.
"""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import field

from gpuctl.core.model.inventory import Node
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.watch import Watch, by_name
from gpuctl.objects.meta import Object, Wire
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.resource_slices import DRIVER, encode_slice, mirror_of
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.dra_features import RECHECK_S, DraFeatures
from gpuctl.server.executor import Executor

_SETTLE_S = 1.0


class _Pool(Wire):
    generation: int = 0


class _Spec(Wire):
    node_name: str = ""
    pool: _Pool = field(default_factory=_Pool)


class StoredSlice(Object):
    """Its name stands for its devices."""

    spec: _Spec = field(default_factory=_Spec)


class Mirror:
    """Run its `watch` beside it."""

    def __init__(
        self,
        executor: Executor,
        client: Client,
        state: ClusterState,
        nodes: Mapping[str, NodeObject],
    ) -> None:
        self._executor, self._state, self._nodes = executor, state, nodes
        self._features = DraFeatures(executor)
        self._seen: dict[str, Node] = {}
        self._node_of: dict[str, str] = {}  # by slice
        self._generations = defaultdict[str, dict[str, int]](dict)  # by node and slice
        self._queue = executor.queue("mirror", self._reconcile, workers=2)
        self.watch = Watch(
            client,
            paths.resource_slices(),
            StoredSlice,
            changed=self.set_slice,
            deleted=self.remove_slice,
            key=by_name,
            params={"fieldSelector": f"spec.driver={DRIVER}"},
            optional=True,
        )
        state.node_listeners.append(self._follow)

    def set_slice(self, stored: StoredSlice) -> None:
        name, node = stored.metadata.name, stored.spec.node_name
        self._node_of[name], self._generations[node][name] = node, stored.spec.pool.generation
        self._queue.add(node, _SETTLE_S)

    def remove_slice(self, name: str) -> None:
        if (node := self._node_of.pop(name, None)) is not None:
            del self._generations[node][name]
            if not self._generations[node]:
                del self._generations[node]
            self._queue.add(node, _SETTLE_S)

    def _follow(self, name: str) -> None:
        if (node := self._state.ledger.node(name)) is not self._seen.get(name):
            self._seen.pop(name, None)
            self._seen |= {name: node} if node else {}
            self._queue.add(name, _SETTLE_S)

    async def _reconcile(self, name: str) -> float | None:
        if not self.watch.synced.is_set():
            return _SETTLE_S
        node, stored = self._state.ledger.node(name), dict(self._generations.get(name, ()))
        if not (stored or (node and any(card.by_dra for card in node.cards))):
            return None
        features = await self._features.get()
        wanted = mirror_of(node, features.counters) if node and features.has_capacity else {}
        begun = (generation for each, generation in stored.items() if each in wanted)
        generation = next(begun, max(stored.values(), default=0) + 1)
        for each in [each for each in wanted if each not in stored]:
            body = encode_slice(each, name, wanted[each], generation, len(wanted))
            if (owner := self._nodes.get(name)) and owner.metadata.uid:
                reference = {"apiVersion": "v1", "kind": "Node", "name": name, "controller": True}
                body["metadata"]["ownerReferences"] = [reference | {"uid": owner.metadata.uid}]
            with tolerate(409):
                await self._executor.request("POST", paths.resource_slices(), body)
        for each in sorted(stored.keys() - wanted.keys()):
            await self._executor.delete(paths.resource_slices(each))
        return None if features.has_capacity else RECHECK_S
