"""The one state of a cluster, whether a watch feeds it or a dump is replayed into it.

Each pod moves through these states, and only `_transition` moves it::

    waiting <--> reserved <--refused outright--> assumed --its record is seen--> bound
                                gone <-- remove, from any state

The ledger has the cards of all but a waiting pod. Every update can be repeated, and nodes and pods
may arrive in any order.
"""

import copy
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node
from gpuctl.core.policies import DEFAULT_POLICY, Policies
from gpuctl.objects.gpuqueues import GpuQueue
from gpuctl.objects.groups import PodGroup
from gpuctl.objects.pods import Pod
from gpuctl.objects.queue_tree import QueueTree
from gpuctl.scheduling.costs import cost_by_model
from gpuctl.scheduling.disruptions import Disruptions
from gpuctl.scheduling.groups import Group, Groups
from gpuctl.scheduling.pods import Assumed, PodState, Reading, Stop, read_pod, without_resources
from gpuctl.scheduling.quotas import Queues, standing_of
from gpuctl.scheduling.replicas import Replicas
from gpuctl.scheduling.reservations import Reservation
from gpuctl.scheduling.rules import Rules
from gpuctl.scheduling.shares import Account, Shares
from gpuctl.scheduling.taints import Taints, is_lost
from gpuctl.scheduling.tenants import IDLE_S, Tenants
from gpuctl.scheduling.timers import Timers

Clock = Callable[[], float]

_GONE_REMEMBERED = 50_000  # far more than kube-scheduler can lag behind by
_CONDEMNED_S = 60.0


class ClusterState:
    """Nodes, pods and what each holds. Read it freely; change it only through its methods."""

    def __init__(self, policy_name: str = DEFAULT_POLICY, clock: Clock = lambda: 0.0) -> None:
        self.now_s = clock
        self.epoch_s = 0.0
        """The time since 1970 at which the clock read 0."""
        self.timers = Timers()
        self.ledger = Ledger()
        self.policies = Policies(policy_name)
        self.disruptions = Disruptions(self.reconsider)
        self.groups = Groups()
        self.pods: dict[str, PodState] = {}
        """By UID, in the order in which they were first seen."""
        self.replicas, self.taints = Replicas(self.pods), Taints()
        self.idle: dict[str, float] = {}
        """By UID, since when its agent says that a pod has been idle. Ask `tenants` if it is."""
        self.device_resources: frozenset[str] = frozenset()
        """The extended resources that a DeviceClass serves, of which no Node states a total."""
        self.shares = Shares(self.wall_s)
        self._follow_ledger(Rules(self.ledger))
        self.synced = False
        """Whether all that existed at the start has been seen."""
        self.seen = 0
        """How many pods there have been."""
        self.generation = 0
        """Rises when a queue or a group has other terms."""

        # Indexes of `pods`, which `_transition` keeps. The dicts of None are sets with an order.
        self.unrecorded: dict[str, PodState] = {}
        """Those with a `manifest`: unbound, or bound with no readable record."""
        self.reservations: dict[Reservation, None] = {}
        self.leaving: dict[str, None] = {}
        self.guests: set[str] = set()
        """The UIDs of those that are guests."""
        self.priorities: Counter[int] = Counter()
        """How many pods with a node have each."""

        self.pod_listeners: list[Callable[[PodState], object]] = []
        """Called after each transition. A pod that is gone is no longer in `pods`."""
        self.node_listeners: list[Callable[[str], object]] = []
        """Called with the name of a node that has changed, or whose pods have."""
        self.gain_listeners: list[Callable[[str], object]] = []
        """Called with the name of a node where a waiting pod may now fare better."""
        self.start_listeners: list[Callable[[PodState], object]] = []
        """Called with a pod that has just got a node."""
        self.sent_listeners: list[Callable[[PodState], object]] = []
        """Called with a pod whose Binding has been sent."""
        self.rule_listeners: list[Callable[[], object]] = []
        """Called when a queue or a PodGroup has changed."""
        self.sync_listeners: list[Callable[[], object]] = []
        """Called when all that existed at the start has been seen."""
        self.expiry_listeners: list[Callable[[Reservation], object]] = []
        """Called with a reservation whose deadline has come, just before it is cancelled."""
        self._vacated: tuple[int, ClusterState] | None = None
        self._gone: OrderedDict[str, None] = OrderedDict()

    def _follow_ledger(self, rules: Rules) -> None:
        self.rules, self.queues = rules, Queues(self.ledger, self.replicas.outgoing)
        self.tenants = Tenants(
            self.ledger, self.pods, self.groups, self.queues, rules, self.idle, self.wall_s
        )

    # What the API server, or a dump, says.

    def set_node(self, node: Node) -> None:
        if self.ledger.set_node(node):
            self.taints.set_node(node)
            if is_lost(node) != (node.name in self.taints.lost):
                self.taints.lost ^= {node.name}
                for pod in self.on(node.name):
                    self.refresh(pod)
            for pod in self.on(node.name) if self.idle else ():
                if pod.uid in self.idle:  # only a live agent's word counts
                    self.refresh(pod)
            self._tell(node.name, gain=True)

    def remove_node(self, name: str) -> None:
        """Stop offering a node. Its pods stay booked until they are gone."""
        self.ledger.remove_node(name)
        self.taints.remove_node(name, has_pods=bool(self.ledger.books(name).bookings))
        self._tell(name, gain=True)

    def set_pod(self, pod: Pod, reading: Reading | None = None) -> PodState | None:
        """Take a pod's latest version. Returns None for a terminal pod, which holds nothing."""
        if pod.terminal:
            self.remove_pod(pod.uid)
            return None
        self._gone.pop(pod.uid, None)
        return self._update(pod, reading or read_pod(pod), watched=True)

    def add(self, pod: PodState) -> None:
        """Take a pod that has no manifest, such as a row of a trace."""
        self._enter(pod)
        self._transition(pod, None, None)

    def set_queues(self, queues: Iterable[GpuQueue]) -> None:
        """Take all GpuQueues that there are."""
        self._set_tree(QueueTree(queues))
        self.rules_changed()

    def _set_tree(self, tree: QueueTree) -> None:
        self.queues.replace_all(tree)
        self.shares.replace_queues(tree)
        for pod in self.pods.values():
            self._account(pod)

    def set_pod_group(self, namespace: str, name: str, stated: PodGroup | None) -> None:
        key, known = (namespace, name), self.groups.pod_groups
        if known.get(key) != stated:
            known.pop(key, None)
            known.update({key: stated} if stated else {})
            if group := self.groups.by_key.get(key):
                self.group_changed(group)

    def set_device_resources(self, resources: frozenset[str]) -> None:
        if resources != self.device_resources:
            self.device_resources = resources
            for pod in list(self.unrecorded.values()):
                if pod.manifest and pod.pending:
                    self._update(pod.manifest, read_pod(pod.manifest), watched=pod.watched)

    def set_idle(self, uid: str, since_s: float | None) -> None:
        """Take what a GpuPod says."""
        if self.idle.get(uid) == since_s:
            return
        if since_s is None:
            del self.idle[uid]
        else:
            self.idle[uid] = since_s
            self.timers.at(since_s + IDLE_S, partial(self._refresh_by_uid, uid))
        self._refresh_by_uid(uid)

    def _refresh_by_uid(self, uid: str) -> None:
        if pod := self.pods.get(uid):
            self.refresh(pod)

    def remove_pod(self, uid: str) -> None:
        self._gone[uid] = None
        if len(self._gone) > _GONE_REMEMBERED:
            self._gone.popitem(last=False)
        self.discard(uid)

    def discard(self, uid: str) -> None:
        """Drop a pod without knowing that it is gone, so that it may be met again."""
        if (pod := self.pods.pop(uid, None)) is not None:
            pod.manifest, pod.last_held = None, pod.held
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
        for listener in self.sync_listeners:
            listener()
        for group in self.groups:
            group.short_since_s = None
            group.note_shortage(self.wall_s() if self.synced else None)
        self.synced = True
        if self.queues:  # a pod's cost is known only once its node is
            self._set_tree(self.queues.tree)
        for pod in self.pods.values():
            if self.teaches(pod):
                self.observe(pod)

    # What the scheduler decides.

    def reserve(self, reservation: Reservation, bookings: Iterable[Booking]) -> None:
        """Add cards to a reservation, in place of any that their pods had."""
        if reservation not in self.reservations:
            self.timers.at(reservation.deadline_s, partial(self._expire, reservation))
        for booking in bookings:
            pod = self.pods[booking.uid]
            shape = pod.request.shape if pod.request else None
            reservation.bases[pod.uid] = self.ledger.node(booking.node), shape
            self._transition(pod, pod.bound, None, reservation, booking)

    def cancel(self, reservation: Reservation | None) -> None:
        for uid in list(reservation.bookings) if reservation else ():
            if reservation and reservation.heir:
                self.discard(uid)
            else:
                self.forget(uid)

    def assume(self, assumed: Assumed) -> None:
        """Book cards for a pod ahead of its record."""
        pod = self.pods[assumed.booking.uid]
        self._transition(pod, pod.bound, assumed)

    def sent(self, pod: PodState, confirm_at_s: float) -> None:
        """Note that an assumed pod's write has ended, and when to ask what became of it."""
        assert pod.assumed is not None
        pod.assumed = replace(pod.assumed, confirm_at_s=confirm_at_s)
        for listener in self.sent_listeners:
            listener(pod)

    def forget(self, uid: str) -> None:
        """Drop what is reserved or assumed for a pod, if anything is."""
        if (pod := self.pods.get(uid)) and (pod.assumed or pod.reservation):
            self._transition(pod, pod.bound, None)

    def set_binding(self, uid: str, booking: Booking | None) -> None:
        """Say what a pod holds without a new manifest: an inference, or a what-if's eviction."""
        self.pods[uid].condemned_until_s = 0.0
        self._transition(self.pods[uid], booking, None)

    def condemn(self, pod: PodState) -> None:
        """Take a pod to be leaving, for as long as it may take the watch to show its eviction."""
        if pod.stop is Stop.NO:
            self.disruptions.spend(pod)
        pod.condemned_until_s = self.wall_s() + _CONDEMNED_S
        self.refresh(pod)

    def reprieve(self, pod: PodState) -> None:
        """Undo `condemn`, for a pod that was not evicted after all."""
        if pod.condemned_until_s and not pod.terminating:
            pod.condemned_until_s = 0.0
            self.refresh(pod)
            self.disruptions.refund(pod)

    def refresh(self, pod: PodState) -> None:
        """Draw the consequences of a change to a pod's own fields, or of the time."""
        if self.pods.get(pod.uid) is pod:
            self._transition(pod, pod.bound, pod.assumed, pod.reservation, pod.booking)

    def reconsider(self, node: str) -> None:
        """Note that waiting pods may fare better on a node, although its ledger is as it was."""
        self._tell(node, gain=True)

    def group_changed(self, group: Group) -> None:
        """Note that a group has other terms, or more members that have succeeded."""
        for pod in list(group.members.values()):
            self._index(pod)
        self.rules_changed()

    def rules_changed(self) -> None:
        """Note that a queue or a group has other terms, so that any pod may fare differently."""
        self.generation += 1
        self.tenants.touch_all()
        for listener in self.rule_listeners:
            listener()

    def observe(self, pod: PodState) -> None:
        """Let the policies learn from a pod, once."""
        if not pod.observed and pod.request is not None:
            pod.observed = True
            self.policies.observe(self.ledger, pod.request)

    # Questions.

    def teaches(self, pod: PodState) -> bool:
        """Whether it is bound where it says something of what competes for the cards' hosts."""
        node = self.ledger.node(pod.bound.node) if pod.bound else None
        return pod.bound is not None and bool(pod.uses_gpu or (node and node.cards))

    def is_behind(self, pod: PodState) -> bool:
        """Whether it replaces an idle pod, and the one to which that gave way is still there."""
        return bool(pod.was_behind) and pod.behind in self.pods

    def account_of(self, pod: PodState) -> Account:
        """With whom it takes its turns."""
        if not self.queues:
            return ()
        return self.shares.account(pod.namespace, self.queues.user_of(pod))

    def wall_s(self) -> float:
        """Now, in seconds since 1970."""
        return self.epoch_s + self.now_s()

    def on(self, node: str) -> list[PodState]:
        """The pods that hold or have reserved part of a node."""
        return list(filter(None, map(self.pods.get, self.ledger.books(node).bookings)))

    @contextmanager
    def without_leaving(self, is_gone: Callable[[PodState], bool] = bool) -> Iterator[None]:
        """A trial in which the pods that are leaving have gone: all, or those that `is_gone`."""
        with self.ledger.trial():
            for uid in [uid for uid in self.leaving if is_gone(self.pods[uid])]:
                self.ledger.release(uid)
            yield

    def vacated(self) -> "ClusterState":
        """The same nodes with only their own pods. It is made again when a node changes."""
        version = self.ledger.table().last_node_change
        if self._vacated is None or self._vacated[0] != version:
            empty = ClusterState()
            for node in self.ledger.nodes():
                empty.set_node(node)
            for pod in self.pods.values():
                if pod.bound and pod.belongs_to_node:
                    empty.ledger.book(pod.bound)
            self._vacated = version, empty
        return self._vacated[1]

    def fork(self) -> "ClusterState":
        """An independent copy, with no reservation or listener, and policies that know nothing."""
        fork = ClusterState(clock=self.now_s)
        fork.ledger, fork.epoch_s, fork.seen = self.ledger.fork(), self.epoch_s, self.seen
        fork._follow_ledger(self.rules.fork(fork.ledger))
        fork.groups.pod_groups = self.groups.pod_groups
        fork.disruptions = self.disruptions.fork(fork.reconsider)
        fork.priorities, fork.taints = self.priorities.copy(), self.taints.copy()
        fork.device_resources = self.device_resources
        fork.idle.update(self.idle)
        for uid, pod in self.pods.items():
            own = fork.pods[uid] = copy.copy(pod)
            if own.reservation:
                fork.ledger.release(uid)
            own.observed, own.reservation = False, None
            fork._set_stop(own)
            fork._index(own)
        fork.groups.copy_facts(self.groups)
        if self.queues:
            fork._set_tree(self.queues.tree)
        fork.shares.copy_past(self.shares)
        return fork

    def _enter(self, pod: PodState) -> None:
        self.pods[pod.uid] = pod
        self.seen += 1
        pod.first_seen, pod.seen, pod.seen_s = self.seen, self.seen, self.wall_s()

    def _update(self, manifest: Pod, reading: Reading, *, watched: bool) -> PodState:
        if (pod := self.pods.get(manifest.uid)) is None:
            self._enter(pod := PodState(manifest.uid, manifest.namespace, manifest.metadata.name))
        pod.watched = watched
        if self.device_resources and reading.request:
            reading.request = without_resources(reading.request, self.device_resources)
        pod.describe(manifest, reading, self.wall_s())
        self.rules.set_pod(manifest)
        # A pod that went around the scheduler is bound before its record is written, so a version
        # that still has none says nothing against a write that is under way.
        awaits_record = pod.bound is not None and reading.record_problem is not None
        keeps = awaits_record if reading.booking else pod.bound is None
        if keeps and pod.reservation and not pod.terminating:
            self._transition(pod, reading.booking, None, pod.reservation, pod.booking)
        else:
            self._transition(pod, reading.booking, pod.assumed if keeps else None)
        if self.synced and not pod.observed and self.teaches(pod):
            self.observe(pod)
        return pod

    def _transition(
        self,
        pod: PodState,
        bound: Booking | None,
        assumed: Assumed | None,
        reservation: Reservation | None = None,
        reserved: Booking | None = None,
    ) -> None:
        before, was_held, was_bound, stop = pod.booking, pod.held, pod.bound, pod.stop
        if pod.reservation is not reservation and (old := pod.reservation):
            del old.bookings[pod.uid], old.bases[pod.uid]
            if not old.bookings:
                del self.reservations[old]
        if reservation and reserved:
            reservation.bookings[pod.uid], self.reservations[reservation] = reserved, None
        pod.bound, pod.assumed, pod.reservation = bound, assumed, reservation
        after, held = pod.booking, pod.held
        if held and not was_held and (before or self.synced):
            pod.bound_at_s = self.wall_s()
        if before or after:
            self._set_stop(pod)
        if self.queues.by_name:
            self._account(pod)
        if after is None:
            pod.is_lodger = False
            self.ledger.release(pod.uid)
        else:
            self.ledger.book(after)
        if was_held:
            self.priorities[was_held.priority] -= 1
        if held:
            self.priorities[held.priority] += 1
        self._index(pod)
        if before is not None and (before != after or stop is not pod.stop):
            self._tell(before.node, gain=True)
        if after is not None and (before != after or bound != was_bound):
            self._tell(after.node, gain=False)
        for listener in self.start_listeners if held and not was_held else ():
            listener(pod)
        for listener in self.pod_listeners:
            listener(pod)

    def _set_stop(self, pod: PodState) -> None:
        held, stop = pod.held, Stop.NO
        if held and held.node in self.taints.lost:
            stop = Stop.STUCK
        elif held and (pod.terminating or pod.condemned_until_s):
            stop, until_s = pod.stop_at(self.wall_s())
            if until_s < math.inf:
                self.timers.at(until_s, partial(self.refresh, pod))
        pod.stop = stop

    def _account(self, pod: PodState) -> None:
        """Count it towards its queue and its share."""
        self.queues.set_standing(pod.uid, standing_of(pod))
        if pod.uid in self.pods:
            self.queues.set_terms(pod.uid, self.queues.user_of(pod), pod.guest)
        else:
            self.queues.set_terms(pod.uid, "", False)
        # A share counts from the moment that it is given cards, until it is about to leave them.
        booking, reserved = pod.booking, pod.reservation
        if booking and pod.stop <= Stop.SLOWLY and not (reserved and reserved.is_tentative):
            by_model = cost_by_model(booking, self.ledger.node(booking.node))
            self.shares.hold(pod.uid, self.account_of(pod), by_model, pod.guest)
        else:
            self.shares.hold(pod.uid, (), {}, pod.guest)

    def _index(self, pod: PodState) -> None:
        uid = pod.uid
        if pod.manifest is None:
            self.unrecorded.pop(uid, None)
        else:
            self.unrecorded[uid] = pod
        if pod.stop and pod.leaving:
            self.leaving[uid] = None
        elif self.leaving:
            self.leaving.pop(uid, None)
        if pod.guest and uid in self.pods:
            self.guests.add(uid)
        elif self.guests:
            self.guests.discard(uid)
        self.tenants.touch(uid)
        if (old := self.groups.of(uid)) or pod.group is not None:
            self.groups.follow(pod, pod.group if uid in self.pods else None)
            group = self.groups.of(uid)
            member = group if pod.uses_gpu and not pod.terminating and not pod.stop else None
            self.rules.set_member(uid, member.bonds(uid) if member else None)
            for each in filter(None, {old: None, group: None}):
                each.note_shortage(self.wall_s() if self.synced else None)
                self.tenants.touch_group(each)
        self.replicas.follow(pod)

    def _expire(self, reservation: Reservation) -> None:
        if reservation not in self.reservations:
            return
        if reservation.deadline_s > self.wall_s():
            self.timers.at(reservation.deadline_s, partial(self._expire, reservation))
            return
        for listener in self.expiry_listeners:
            listener(reservation)
        self.cancel(reservation)

    def _tell(self, node: str, *, gain: bool) -> None:
        for listener in self.node_listeners:
            listener(node)
        for listener in self.gain_listeners if gain else ():
            listener(node)
