"""The one state of a cluster, whether a watch feeds it or a dump is replayed into it.

Each pod moves through these states, and only `_transition` moves it::

    waiting --> PLANNED | NOMINATED | KEPT --> HELD | GATHERED <--refused outright--> RESERVED
       ^ |                                        ^                                       |
       | +----------------------------------------+                          its record is seen
       +-- forget, from any in capitals                                                   v
                                                      gone <-- remove, from any state -- bound

Those in capitals are *assumed*: their cards are in the ledger, but no record says so. Every
update can be repeated, and nodes and pods may arrive in any order.
"""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.request import Request
from gpuctl.core.policies import DEFAULT_POLICY, Policies
from gpuctl.objects.gpuqueues import GpuQueue
from gpuctl.objects.groups import PodGroup
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.disruptions import Disruptions
from gpuctl.scheduling.groups import Groups
from gpuctl.scheduling.hopeless import Hopeless
from gpuctl.scheduling.plan import Workload
from gpuctl.scheduling.pods import Assumed, PodState, Reading, Stage, read_pod
from gpuctl.scheduling.queues import Bound, Queues
from gpuctl.scheduling.rules import Rules

Clock = Callable[[], float]

_GONE_REMEMBERED = 50_000  # far more than kube-scheduler can lag behind by


class ClusterState:
    """Nodes, pods and what each holds. Read it freely; change it only through its methods."""

    def __init__(self, policy_name: str = DEFAULT_POLICY, clock: Clock = lambda: 0.0) -> None:
        self.now_s = clock
        self.epoch_s = 0.0
        """The time since 1970 at which the clock read 0."""
        self.ledger = Ledger()
        self.rules = Rules(self.ledger)
        self.policies = Policies(policy_name)
        self.disruptions = Disruptions(self.reconsider)
        self.hopeless = Hopeless()
        self.groups = Groups()
        self.queues = Queues(self.ledger)
        self.synced = False
        """Whether all that existed at the start has been seen."""
        self.pods: dict[str, PodState] = {}
        """By UID, in the order in which they were first seen."""

        # Indexes of `pods`, which `_transition` keeps.
        self.unrecorded: dict[str, PodState] = {}
        """Those with a `manifest`: unbound, or bound with no readable record."""
        self.assumed: dict[str, Assumed] = {}
        self.nominations: dict[str, Assumed] = {}
        """Those that are NOMINATED or KEPT, whose cards others may still have."""
        self.replicas: dict[tuple[str, str], set[str]] = {}
        """By service, the UIDs of those in the ledger."""
        self.terminating: set[str] = set()
        """Bound, and being deleted."""
        self.priorities: Counter[int] = Counter()
        """How many bound pods have each."""

        self.pod_listeners: list[Callable[[PodState], object]] = []
        """Called after each transition. A pod that is gone is no longer in `pods`."""
        self.node_listeners: list[Callable[[str], object]] = []
        """Called with the name of a node that has changed, or whose pods have."""
        self.gain_listeners: list[Callable[[str], object]] = []
        """Called with the name of a node where a waiting pod may now fare better."""
        self.rule_listeners: list[Callable[[], object]] = []
        """Called when a queue or a PodGroup has changed."""
        self._vacated: tuple[int, ClusterState] | None = None
        self._service_of: dict[str, tuple[str, str]] = {}
        self._discouraging: dict[str, Node] = {}  # those with a PreferNoSchedule taint
        self._gone: OrderedDict[str, None] = OrderedDict()

    # What the API server, or a dump, says.

    def set_node(self, node: Node) -> None:
        self._discouraging.pop(node.name, None)
        if any(taint.effect == "PreferNoSchedule" for taint in node.taints):
            self._discouraging[node.name] = node
        if self.ledger.set_node(node):
            self._tell(node.name, gain=True)

    def remove_node(self, name: str) -> None:
        """Stop offering a node. Its pods stay booked until they are gone."""
        self._discouraging.pop(name, None)
        self.ledger.remove_node(name)
        self._tell(name, gain=False)

    def set_pod(self, pod: Pod, reading: Reading | None = None) -> PodState | None:
        """Take a pod's latest version. Returns None for a terminal pod, which holds nothing."""
        if pod.terminal:
            self.remove_pod(pod.uid)
            return None
        self._gone.pop(pod.uid, None)
        return self._update(pod, reading or read_pod(pod), watched=True)

    def add(self, pod: PodState) -> None:
        """Take a pod that has no manifest, such as a row of a trace."""
        self.pods[pod.uid] = pod
        self._index(pod)

    def set_queues(self, queues: Iterable[GpuQueue]) -> None:
        """Take all GpuQueues that there are."""
        self.queues.replace_all(queues)
        self.rules_changed()

    def set_pod_group(self, namespace: str, name: str, stated: PodGroup | None) -> None:
        key, known = (namespace, name), self.groups.pod_groups
        if known.get(key) != stated:
            known.pop(key, None)
            known.update({key: stated} if stated else {})
            if group := self.groups.by_key.get(key):
                for pod in list(group.members.values()):
                    self._index(pod)
                self.rules_changed()

    def remove_pod(self, uid: str) -> None:
        self._gone[uid] = None
        if len(self._gone) > _GONE_REMEMBERED:
            self._gone.popitem(last=False)
        self.discard(uid)

    def discard(self, uid: str) -> None:
        """Drop a pod without knowing that it is gone, so that it may be met again."""
        if (pod := self.pods.pop(uid, None)) is not None:
            pod.manifest = None
            self._transition(pod, None, None)
            self.rules.remove_pod(uid)

    def meet(self, pod: Pod) -> PodState | None:
        """Take the copy of a pod that kube-scheduler sent, which the watch may not have shown yet.

        Returns None if the watch has already shown its deletion.
        """
        known = self.pods.get(pod.uid)
        if known is not None and (known.bound or known.manifest == pod):
            return known
        if pod.uid in self._gone:
            return None
        return self._update(pod, read_pod(pod), watched=bool(known and known.watched))

    def foresee(self, policy_name: str) -> None:
        """Start this policy afresh, and show it all pods at once, as only a dump can."""
        self.policies = Policies(policy_name)
        relevant = (pod for pod in self.pods.values() if not pod.bound or self.teaches(pod))
        self.policies.foresee([pod.request for pod in relevant if pod.request])

    def mark_synced(self) -> None:
        """Let the policies learn from the bound pods, now that all nodes and pods are known."""
        self.synced = True
        for pod in self.pods.values():
            if self.teaches(pod):
                self.observe(pod)

    # What the scheduler decides.

    def assume(self, assumed: Assumed) -> None:
        """Book cards for a pod ahead of its record, in place of any that were assumed before."""
        pod = self.pods[assumed.booking.uid]
        self._transition(pod, pod.bound, assumed)

    def forget(self, uid: str) -> None:
        """Drop what is assumed for a pod, if anything is."""
        if uid in self.assumed:
            self._transition(self.pods[uid], self.pods[uid].bound, None)

    def lose_bind(self, uid: str) -> None:
        """A bind was refused. The pod's cards are free again, unless a write may still land."""
        if (pod := self.pods.get(uid)) is not None:
            pod.lost_bind = True
            if pod.stage is not Stage.RESERVED:
                self.forget(uid)

    def set_binding(self, uid: str, booking: Booking | None) -> None:
        """Say what a pod holds without a new manifest: an inference, or a what-if's eviction."""
        self._transition(self.pods[uid], booking, None)

    def reconsider(self, node: str) -> None:
        """Note that waiting pods may fare better on a node, although its ledger is as it was."""
        self._tell(node, gain=True)

    def rules_changed(self) -> None:
        """Note that a queue or a group has other terms, so that any pod may fare differently."""
        self.hopeless = Hopeless()
        for listener in self.rule_listeners:
            listener()

    def observe(self, pod: PodState) -> None:
        """Let the policies learn from a pod, once."""
        if not pod.observed and pod.request is not None:
            pod.observed = True
            self.policies.observe(self.ledger, pod.request)

    # Questions.

    def discourages(self, request: Request, nodes: Iterable[str] | None = None) -> bool:
        """Whether any of the nodes (default: all) has a soft taint that the pod would avoid."""
        tainted, rules = self._discouraging, request.constraints
        names = tainted if nodes is None or not tainted else tainted.keys() & nodes
        return rules is not None and any(
            taint.effect == "PreferNoSchedule" and not rules.tolerates(taint)
            for name in names
            for taint in tainted[name].taints
        )

    def teaches(self, pod: PodState) -> bool:
        """Whether it is bound where it says something of what competes for the cards' hosts."""
        node = self.ledger.node(pod.bound.node) if pod.bound else None
        return pod.bound is not None and bool(pod.uses_gpu or (node and node.cards))

    def wall_s(self) -> float:
        """Now, in seconds since 1970."""
        return self.epoch_s + self.now_s()

    def workload_of(self, pod: PodState) -> Workload | None:
        """What a waiting pod is placed with. None if that is a group that has too few members."""
        group = self.groups.gathering(pod.uid)
        return group.workload() if group else Workload((pod.request,)) if pod.request else None

    def _lifted_for(self, requests: Sequence[Request]) -> list[str]:
        """The nominations that keep nothing from these pods. Those of their own group stand."""
        group, priority = self.groups.of(requests[0].uid), min(each.priority for each in requests)
        entitled = len(requests) == 1 and self.queues.within(requests[0], Bound.GUARANTEE)
        return [
            uid
            for uid, each in self.nominations.items()
            if (each.booking.priority < priority or (entitled and not each.firm))
            and not (each.firm and each.stage is Stage.NOMINATED)
            and (group is None or uid not in group.members)
        ]

    @contextmanager
    def as_seen_by(self, *requests: Request) -> Iterator[None]:
        """A trial without the pods' own entries, or the nominations of lower priorities.

        As in kube-scheduler, a nomination keeps its room only from equal and lower priorities, and
        a borrower's gives way to a guarantee. The block must not await, nor change the state.
        """
        if not self.nominations and not any(self.ledger.booking(each.uid) for each in requests):
            yield
            return
        with self.ledger.trial():
            for request in requests:
                self.ledger.release(request.uid)
            for uid in self._lifted_for(requests) if requests else ():
                self.ledger.release(uid)
            yield

    def vacated(self, stays: Callable[[PodState], bool]) -> "ClusterState":
        """The same nodes with only the pods that stay. It is made again when a node changes."""
        version = self.ledger.table().last_node_change
        if self._vacated is None or self._vacated[0] != version:
            empty = ClusterState()
            for node in self.ledger.nodes():
                empty.set_node(node)
            for pod in self.pods.values():
                if pod.bound and stays(pod):
                    empty.ledger.book(pod.bound)
            self._vacated = version, empty
        return self._vacated[1]

    def fork(self) -> "ClusterState":
        """An independent copy that has no listeners, with policies that have learnt nothing."""
        fork = ClusterState(clock=self.now_s)
        fork.ledger = self.ledger.fork()
        fork.rules = self.rules.fork(fork.ledger)
        fork.epoch_s, fork.queues = self.epoch_s, Queues(fork.ledger)
        fork.queues.replace_all(self.queues.by_name.values())
        fork.groups.pod_groups = self.groups.pod_groups
        fork.disruptions = self.disruptions.fork(fork.reconsider)
        for uid, pod in self.pods.items():
            own = fork.pods[uid] = copy.copy(pod)
            own.observed = False
            fork._index(own)
        fork.groups.copy_facts(self.groups)
        fork.priorities, fork._discouraging = self.priorities.copy(), dict(self._discouraging)
        return fork

    def _update(self, manifest: Pod, reading: Reading, *, watched: bool) -> PodState:
        uid = manifest.uid
        pod = self.pods.get(uid)
        if pod is None:
            pod = self.pods[uid] = PodState(uid, manifest.namespace, manifest.metadata.name)
        was_terminating, pod.watched = pod.terminating, watched
        pod.describe(manifest, reading)
        self.rules.set_pod(manifest)
        # A pod that went around the scheduler is bound before its record is written, so a version
        # that still has none says nothing against a write that is under way.
        awaits_record = pod.bound is not None and reading.record_problem is not None
        keeps = awaits_record if reading.booking else pod.bound is None
        self._transition(pod, reading.booking, pod.assumed if keeps else None)
        if pod.bound and pod.terminating and not was_terminating:
            self._tell(pod.bound.node, gain=True)
        if self.synced and not pod.observed and self.teaches(pod):
            self.observe(pod)
        return pod

    def _transition(self, pod: PodState, bound: Booking | None, assumed: Assumed | None) -> None:
        before, was_bound = pod.booking, pod.bound
        pod.bound, pod.assumed = bound, assumed
        if bound and not was_bound and before:
            pod.bound_at_s = self.wall_s()
        after = pod.booking
        if after is None:
            self.ledger.release(pod.uid)
        else:
            self.ledger.book(after)
        if was_bound:
            self.priorities[was_bound.priority] -= 1
        if bound:
            self.priorities[bound.priority] += 1
        self._index(pod)
        if before is not None and before != after:
            self._tell(before.node, gain=True)
        if after is not None and (before != after or bound != was_bound):
            self._tell(after.node, gain=False)
        for listener in self.pod_listeners:
            listener(pod)

    def _index(self, pod: PodState) -> None:
        uid, assumed = pod.uid, pod.assumed
        for index in (self.assumed, self.nominations):
            index.pop(uid, None)
        if assumed is not None:
            self.assumed[uid] = assumed
            if assumed.stage in (Stage.NOMINATED, Stage.KEPT):
                self.nominations[uid] = assumed
        if pod.manifest is None:
            self.unrecorded.pop(uid, None)
        else:
            self.unrecorded[uid] = pod
        if pod.terminating and pod.bound:
            self.terminating.add(uid)
        else:
            self.terminating.discard(uid)
        if pod.group is not None or self.groups.of(uid):
            self.groups.follow(pod, pod.group if uid in self.pods else None)
            group = self.groups.of(uid) if pod.uses_gpu and not pod.terminating else None
            self.rules.set_member(uid, (group.key, group.terms.within) if group else None)
        if (service := pod.service if pod.booking else None) != self._service_of.get(uid):
            self._move_replica(uid, service)

    def _move_replica(self, uid: str, service: tuple[str, str] | None) -> None:
        if old := self._service_of.pop(uid, None):
            self.replicas[old].remove(uid)
            if not self.replicas[old]:
                del self.replicas[old]
        if service:
            self._service_of[uid] = service
            self.replicas.setdefault(service, set()).add(uid)

    def _tell(self, node: str, *, gain: bool) -> None:
        self.hopeless.node_changed(node)
        for listener in self.node_listeners:
            listener(node)
        for listener in self.gain_listeners if gain else ():
            listener(node)
