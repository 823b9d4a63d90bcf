"""The watches that keep `serve`'s `ClusterState` current."""

import asyncio
import contextlib
import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.kube.decoding import Unreadable
from gpuctl.kube.watch import Watch, by_name
from gpuctl.objects import names
from gpuctl.objects.activity import Activity
from gpuctl.objects.budgets import Budget
from gpuctl.objects.dialects.dra.cluster import CLASS_PREFIX
from gpuctl.objects.groups import may_be_member
from gpuctl.objects.meta import Loose, Object, epoch_s
from gpuctl.objects.nodes import NodeObject, read_node
from gpuctl.objects.pods import Pod, PodSpec
from gpuctl.scheduling.rules import KINDS, Kind
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.dead_agents import DeadAgents
from gpuctl.server.sharing_watches import SharingWatches

# Failed pods stay in, because only they tell why a kubelet turned them away. A pod that leaves a
# selector is reported as deleted, in its last state that matched.
_PODS = {"fieldSelector": "status.phase!=Succeeded"}
_BROKEN_S = 10.0
_SILENT_S = 75.0  # a healthy watch is renewed once a minute
_FRESH_S = 1.0  # a healthy watch cannot reach either limit in this time
_POLL_S = 0.05


class Informers:
    """Turns each watch event into an update of the state, and says whether the state is fresh."""

    def __init__(self, client: Client, state: ClusterState, namespace: str) -> None:
        self._state = state
        self.nodes: dict[str, NodeObject] = {}
        self.node_listeners: list[Callable[[str], object]] = []
        """Called with the name of a Node that has changed in any way."""
        self.ended_listeners: list[Callable[[Pod], object]] = []
        """Called with a pod that has failed."""
        self.claim_listeners: list[Callable[[Pod], object]] = []
        """Called with each version of any scheduler's pod that has claims."""
        self.removal_listeners: list[Callable[[str], object]] = []
        """Called with the UID of any pod that has gone."""
        self.object_listeners: list[Callable[[], object]] = []
        """Called when an object that the rules read has changed, such as a volume."""
        self._fresh_until_s = -math.inf
        self._gpunodes: dict[str, Loose] = {}
        self._class_resources: dict[str, tuple[str, ...]] = {}
        self._dead_agents = DeadAgents(client, state, namespace, self._read_node_again)
        self.sharing = SharingWatches(client, state)
        self.queues = (self._dead_agents.queue, self.sharing.queue)
        self.pods = Watch(
            client,
            paths.pods(),
            Pod,
            changed=self.set_pod,
            deleted=self.remove_pod,
            skipped=self._skip_pod,
            params=_PODS,
        )
        self._inventory = (
            Watch(
                client,
                paths.nodes(),
                NodeObject,
                changed=self.set_node,
                deleted=self.remove_node,
                key=by_name,
            ),
            Watch(
                client,
                paths.gpunodes(),
                Loose,
                changed=self.set_gpunode,
                deleted=self.remove_gpunode,
                key=by_name,
            ),
            Watch(
                client,
                paths.budgets(),
                Budget,
                changed=state.disruptions.set_budget,
                deleted=state.disruptions.remove_budget,
                key=_by_key,
            ),
        )
        self.vital: Sequence[Watch[Any]] = (*self._inventory, self.sharing.gpuqueues, self.pods)
        """Without these nothing is bound."""
        # These only sharpen plans, so `serve` works without the right to read them.
        self._for_rules = {k: self._watch_of(client, k) for k in KINDS if not k.admission}
        gpupods = Watch(
            client,
            paths.gpupods(),
            Activity,
            changed=self.set_activity,
            deleted=lambda uid: state.set_idle(uid, None),
            key=lambda each: each.spec.pod_uid,
            optional=True,
        )
        classes = Watch(
            client,
            paths.device_classes(),
            Loose,
            changed=self.set_device_class,
            deleted=self.remove_device_class,
            key=by_name,
            optional=True,
        )
        others: Sequence[Watch[Any]] = (*self._for_rules.values(), gpupods, classes)
        self.watches: Sequence[Watch[Any]] = (*self.vital, *others)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for watch in self.watches:
                group.create_task(watch.run())
            group.create_task(self.sharing.run())
            for kind, watch in self._for_rules.items():
                group.create_task(self._mark_complete(kind, watch))
            for watch in self.vital:
                await watch.synced.wait()
            self._state.mark_synced()
            self._state.ledger.table()
            gc.freeze()  # else each full collection would stall a filter call to walk the ledger

    def problem(self) -> str | None:
        """Why the state may be missing changes, or None."""
        now_s = asyncio.get_running_loop().time()
        if now_s < self._fresh_until_s:  # each Binding asks several times
            return None
        for watch in self.vital:
            if watch.is_down(now_s, _BROKEN_S, _SILENT_S):
                return f"its watch of {watch.path} is down"
        if not any(watch.is_down(now_s, 0, _SILENT_S - _FRESH_S) for watch in self.vital):
            self._fresh_until_s = now_s + _FRESH_S
        return None

    async def until_resumed(self) -> None:
        """Wait out a gap in the pod watch, unless it lasts long enough to be a `problem`.

        After a restart of the API server, kube-scheduler can be back first. The failure that
        closes a dead agent's node would go unseen, and more pods would be sent there.
        """
        while self.pods.broken_s() and not self.problem():
            await asyncio.sleep(_POLL_S)

    def set_activity(self, gpupod: Activity) -> None:
        self._state.set_idle(gpupod.spec.pod_uid, epoch_s(gpupod.status.idle_since))

    def set_device_class(self, raw: Loose) -> None:
        name, stated = raw.metadata.name, raw.spec.get("extendedResourceName")
        self._class_resources[name] = (f"{CLASS_PREFIX}{name}", *filter(None, [stated]))
        self._read_classes()

    def remove_device_class(self, name: str) -> None:
        self._class_resources.pop(name, None)
        self._read_classes()

    def _read_classes(self) -> None:
        self._state.set_device_resources(frozenset().union(*self._class_resources.values()))

    def remove_pod(self, uid: str) -> None:
        self._state.remove_pod(uid)
        for listener in self.removal_listeners:
            listener(uid)

    def set_pod(self, pod: Pod) -> None:
        for listener in self.claim_listeners if pod.spec.resource_claims else ():
            listener(pod)
        if pod.terminal:
            for listener in (self._dead_agents.pod_ended, *self.ended_listeners):
                listener(pod)
        if (
            pod.spec.node_name
            or pod.names_gpuctl
            or pod.is_direct
            or pod.status.nominated_node_name
            or may_be_member(pod)
            or names.PLACEHOLDER in pod.metadata.labels
            or pod.uid in self._state.pods
        ):
            self._state.set_pod(pod)

    def set_node(self, node: NodeObject) -> None:
        self.nodes[node.metadata.name] = node
        self._read_node(node.metadata.name)
        for listener in self.node_listeners:
            listener(node.metadata.name)

    def set_gpunode(self, gpunode: Loose) -> None:
        self._gpunodes[gpunode.metadata.name] = gpunode
        self._read_node(gpunode.metadata.name)

    def remove_node(self, name: str) -> None:
        self.nodes.pop(name, None)
        self._state.remove_node(name)

    def remove_gpunode(self, name: str) -> None:
        self._gpunodes.pop(name, None)
        self._read_node_again(name)

    def _read_node(self, name: str) -> None:
        """Raises `InputError`, for the watch to count. Unreadable cards are not offered."""
        if name not in self.nodes:
            return
        try:
            node = read_node(self.nodes[name], self._gpunodes.get(name))
        except InputError:
            self._state.remove_node(name)
            raise
        self._state.set_node(
            replace(node, cards_ready=False) if name in self._dead_agents else node
        )

    def _read_node_again(self, name: str) -> None:
        with contextlib.suppress(InputError):  # already counted
            self._read_node(name)

    def _skip_pod(self, item: Unreadable) -> None:
        """Book what its record says, which is all that a pod's cards ever depend on."""
        has_record = item.node_name and names.ALLOCATION in item.metadata.annotations
        if has_record and item.metadata.uid not in self._state.pods:
            self._state.set_pod(Pod(item.metadata, PodSpec(node_name=item.node_name)))

    def _watch_of(self, client: Client, kind: Kind) -> Watch[Object]:
        rules = self._state.rules
        prefix = f"/apis/{kind.group}/{kind.version}" if kind.group else f"/api/{kind.version}"

        def changed(item: Object) -> None:
            rules.set_object(kind.kind, msgspec.to_builtins(item))
            self._tell_of_object()

        def deleted(key: str) -> None:
            rules.remove_object(kind.kind, *key.split("/"))
            self._tell_of_object()

        return Watch(
            client,
            paths.path(prefix, kind.plural),
            kind.form,
            changed=changed,
            deleted=deleted,
            key=_by_key,
        )

    async def _mark_complete(self, kind: Kind, watch: Watch[Object]) -> None:
        await watch.synced.wait()
        self._state.rules.mark_complete(kind.kind)
        self._tell_of_object()

    def _tell_of_object(self) -> None:
        for listener in self.object_listeners:
            listener()


def _by_key(item: Object) -> str:
    return f"{item.metadata.namespace}/{item.metadata.name}"
