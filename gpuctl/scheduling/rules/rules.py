"""`Rules`: the state that the rules need, and the one way to ask them."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.constraints import NODE_NAME_FIELD
from gpuctl.core.model.refusal import Code
from gpuctl.objects.meta import Json
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.rules.admission import Admission
from gpuctl.scheduling.rules.affinity import Repellers, judge_affinity, judge_anti_affinity
from gpuctl.scheduling.rules.attach_limits import AttachLimits
from gpuctl.scheduling.rules.catalog import Catalog
from gpuctl.scheduling.rules.claims import Claims
from gpuctl.scheduling.rules.creations import Creations
from gpuctl.scheduling.rules.facts import Exclusive, Facts, Mounts, PeerRules, Term, read_facts
from gpuctl.scheduling.rules.locality import Bond, Locality
from gpuctl.scheduling.rules.nodes import Column, Nodes
from gpuctl.scheduling.rules.peers import Peers, Query, selects
from gpuctl.scheduling.rules.spread import judge_spread
from gpuctl.scheduling.rules.storage import Storage
from gpuctl.scheduling.rules.tallies import Holders, Tally
from gpuctl.scheduling.rules.verdict import UNTOUCHED, Findings, Unknown, Verdict


class _Devices(NamedTuple):
    unknown: tuple[Unknown, ...]
    companions: tuple[str, ...]


class Layout(NamedTuple):
    """How a pod's rules shape a packing, for a search that cannot ask about each placement."""

    keys: tuple[str, ...] = ()
    """The node labels whose value decides whether its rules about other pods hold."""
    apart: Hashable = None
    """No two pods with the same such value can share a node."""
    spread: tuple[Hashable, int] | None = None
    """Pods with the same such value are spread over nodes, with that skew."""


_FREE = Layout()


class Rules:
    """Follows a ledger, and says which of its nodes Kubernetes would close to a pod.

    From a dump, give it the nodes (through the ledger) and the objects before any pod, since
    admission is judged when a pod is set. The other rules take their inputs in any order.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._pods: dict[str, Facts] = {}
        self._catalog, self._nodes = Catalog(), Nodes(ledger)
        storage = Storage(self._nodes, self._catalog)
        self._admission = Admission(ledger, self._catalog)
        self._creations = Creations(storage, self._admission)
        self._repellers = Repellers(self._nodes, self._catalog)
        self._exclusives: Holders[Hashable] = Holders(self._nodes)
        self._claims = Claims(storage)
        self._attach_limits = AttachLimits(storage, self._pods)
        self._peers: Peers | None = None
        self._devices: dict[str, _Devices] = {}
        self._locality = Locality(self._nodes)
        ledger.observers.append(self)

    def fork(self, ledger: Ledger) -> "Rules":
        """An independent copy that follows a fork of the ledger."""
        copy = Rules(ledger)
        copy._catalog.copy_from(self._catalog)
        copy._creations.copy_from(self._creations)
        copy._pods.update(self._pods)
        copy._devices.update(self._devices)
        copy._locality.members.update(self._locality.members)
        for booking in ledger.bookings():
            copy.booked(booking)
        return copy

    # Objects. `kind` is the name of one of `KINDS`.

    @property
    def version(self) -> int:
        """Changes when an object does, in a part that the rules read."""
        return self._catalog.version

    def set_object(self, kind: str, raw: Json) -> None:
        """Add or replace an object. Raises `InputError`, with its name, if it is unreadable."""
        if self._catalog.set(kind, raw):
            self._object_changed(kind)

    def remove_object(self, kind: str, namespace: str, name: str) -> None:
        self._catalog.remove(kind, namespace, name)
        self._object_changed(kind)

    def mark_complete(self, kind: str) -> None:
        """The cluster has no others of the kind, so an absent one is missing and not unknown."""
        self._catalog.mark_complete(kind)
        self._object_changed(kind)

    def is_bound(self, namespace: str, name: str) -> bool:
        """Whether that PersistentVolumeClaim is known to have its volume."""
        claim = self._catalog.claims.get(name, namespace)
        return claim is not None and claim.status.phase == "Bound"

    def _object_changed(self, kind: str) -> None:
        self._creations.forget_accounts()
        if kind == "Namespace" and self._peers:
            self._peers.forget_queries()

    # Pods.

    def admit(self, pod: Pod) -> Pod:
        """The pod as the API server would store it. One that has a UID is returned as it is."""
        return pod if pod.metadata.uid else self._admission.admit(pod)

    def set_pod(self, pod: Pod) -> None:
        """Remember an admitted pod that is not terminal, or a change to it."""
        uid, facts = pod.uid, read_facts(pod)
        earlier, booking = self._pods.get(uid), self._ledger.booking(uid)
        if earlier and earlier.bound:
            facts.bound = True
        if not pod.metadata.uid or self._catalog.quotas.by_namespace:
            self._creations.set_pod(pod, facts)
        if facts == earlier:
            return
        if booking and earlier:
            self._change(uid, earlier, booking.node, -1)
        self._pods[uid] = facts
        if booking:
            self._change(uid, facts, booking.node, 1)

    def set_devices(
        self, uid: str, unknown: tuple[Unknown, ...], companions: tuple[str, ...]
    ) -> None:
        """What another GPU system adds: its rules that are not judged, and the UIDs of all pods
        that use the same devices. The first of those books them, and the others join it."""
        self._devices[uid] = _Devices(unknown, companions)

    def remove_pod(self, uid: str) -> None:
        """Forget a pod. If it existed, it no longer counts towards any quota."""
        if facts := self._pods.get(uid):
            if booking := self._ledger.booking(uid):
                self._change(uid, facts, booking.node, -1)
            self._creations.remove_pod(uid, facts.namespace)
            self._devices.pop(uid, None)
            del self._pods[uid]

    def set_member(self, uid: str, member: tuple[Bond, ...] | None) -> None:
        """Give a GPU pod's group and segments, each with the label that its members must share."""
        locality, booking = self._locality, self._ledger.booking(uid)
        if locality.members.get(uid) != member:
            if booking:
                locality.change(booking, -1)
            locality.members.pop(uid, None)
            locality.members.update({uid: member} if member else {})
            if booking:
                locality.change(booking, 1)

    def namespace_label(self, namespace: str, key: str) -> str | None:
        found = self._catalog.namespaces.get(namespace)
        return found.metadata.labels.get(key) if found else None

    def label(self, key: str) -> Column[str]:
        """A node label's value for each row of the ledger's table."""
        self._nodes.catch_up()
        return self._nodes.label(key)

    # The ledger's observer.

    def booked(self, booking: Booking, /) -> None:
        self._locality.change(booking, 1)
        facts = self._pods.get(booking.uid)
        if facts and (facts.peers or facts.mounts or self._peers):
            self._change(booking.uid, facts, booking.node, 1)

    def released(self, booking: Booking, /) -> None:
        self._locality.change(booking, -1)
        facts = self._pods.get(booking.uid)
        if facts and (facts.peers or facts.mounts or self._peers):
            self._change(booking.uid, facts, booking.node, -1)

    def node_changed(self, name: str, /) -> None:
        self._admission.forget_nodes()

    def _change(self, uid: str, pod: Facts, node: str, step: int) -> None:
        if self._peers:
            self._peers.change(uid, pod, node, step)
        for term in pod.peers.anti_affinity if pod.peers else ():
            self._repellers.change(term, uid, node, step)
        if mounts := pod.mounts:
            for exclusive in mounts.exclusives:
                for key in exclusive.holds:
                    self._exclusives.change(key, uid, node, step)
            if mounts.claims or mounts.disks:
                self._claims.change(uid, pod, mounts, node, step)
                self._attach_limits.touch(node)

    # Answers.

    def judge(self, uid: str) -> Verdict:
        """What the rules say of a pod that is not in the ledger. Nothing, of one never set."""
        pod = self._pods.get(uid)
        if pod is None:
            return UNTOUCHED
        repelling, creation = self._repellers.of(pod), self._creations.of(uid, pod.namespace)
        devices = self._devices.get(uid)
        within, is_odd = self._locality.binds(uid), devices or pod.features or pod.unseen_fields
        if not (within or repelling or creation or pod.peers or pod.mounts or is_odd):
            return UNTOUCHED
        if creation and creation.refusal:
            return Verdict(refusal=creation.refusal)
        self._nodes.catch_up()
        found = Findings()
        for unknown in creation.unknown if creation else ():
            found.doubt(unknown)
        if pod.peers:
            self._judge_peers(found, pod, pod.peers)
        self._repellers.judge(found, repelling)
        for bond in within:
            self._locality.judge(found, *bond)
        if pod.mounts:
            self._judge_mounts(found, uid, pod, pod.mounts)
        for name in pod.unseen_fields:
            found.doubt(Unknown(f"the field {name}, which gpuctl has never seen", ""))
        for feature in pod.features:
            found.bar(Code.NODE_FEATURE, self._nodes.lacking(feature), feature)
        if devices:
            self._judge_devices(found, uid, devices)
        return found.verdict()

    def _judge_devices(self, found: Findings, uid: str, devices: _Devices) -> None:
        for unknown in devices.unknown:
            found.doubt(unknown)
        others = (self._ledger.booking(each) for each in devices.companions if each != uid)
        if placed := next(filter(None, others), None):
            why = f"it shares a DRA claim with {placed.key}, which is on {placed.node}"
            found.bar(Code.POD_AFFINITY, ~self._nodes.named([placed.node]), why)
        elif devices.companions and uid != devices.companions[0]:
            why = "it shares a DRA claim with a pod that waits for the claim's devices"
            found.bar(Code.POD_AFFINITY, self._nodes.filled(True), why)

    def _judge_peers(self, found: Findings, pod: Facts, own: PeerRules) -> None:
        nodes, catalog = self._nodes, self._catalog
        peers = self._peers = self._peers or Peers(self._ledger, nodes, catalog, self._pods)
        if own.affinity:
            judge_affinity(found, nodes, catalog, peers, pod, Query(own.affinity))
        for term in own.anti_affinity:
            judge_anti_affinity(found, peers, term)
        for rule in own.spread:
            judge_spread(found, nodes, peers, pod, own, rule)

    def _judge_mounts(self, found: Findings, uid: str, pod: Facts, mounts: Mounts) -> None:
        for exclusive in mounts.exclusives:
            for tally in filter(None, map(self._exclusives.tallies.get, exclusive.shuns)):
                rows = tally.beside(NODE_NAME_FIELD)
                found.bar(exclusive.code, rows, partial(_held, exclusive, tally))
        if mounts.claims or mounts.disks:
            self._claims.judge(found, uid, pod, mounts)
            self._attach_limits.judge(found, pod)

    def signature(self, uid: str, *, locality: bool = True) -> Hashable:
        """Equal for pods that get the same verdict in every state. None if no rule applies now."""
        pod = self._pods.get(uid)
        if pod is None:
            return None
        own, mounts, parts = pod.peers, pod.mounts, list[Hashable]()
        if repelling := self._repellers.of(pod):
            parts.append(frozenset(repelling.items()))
        if creation := self._creations.of(uid, pod.namespace):
            parts.append(creation)
        if devices := self._devices.get(uid):
            parts += devices, devices.companions[:1] == (uid,)
        parts += pod.features + pod.unseen_fields
        if locality and (within := self._locality.binds(uid)):
            parts.append(within)
        if own:
            terms = (*own.affinity, *(rule.term for rule in own.spread))
            parts += own, pod.namespace, *(term.selector.matches(pod.labels) for term in terms)
        if mounts and (mounts.exclusives or mounts.claims or mounts.disks):
            claims = tuple(uid if use.template else use.name for use in mounts.claims)
            parts += mounts.exclusives, mounts.disks, pod.namespace, claims, mounts.direct
        return tuple(parts) or None

    def layout(self, uid: str) -> Layout:
        pod, within = self._pods.get(uid), self._locality.binds(uid)
        if pod is None or not (pod.peers or pod.mounts or within):
            return _FREE
        own = pod.peers or PeerRules((), (), (), None)
        terms = (*own.anti_affinity, *(rule.term for rule in own.spread))
        keys = {t.topology_key for t in terms} - {HOSTNAME} | {t.topology_key for t in own.affinity}

        def on_itself(term: Term) -> bool:
            is_own = selects(self._catalog, term, pod, incoming=True)
            return term.topology_key == HOSTNAME and bool(is_own)

        held = pod.mounts.exclusives if pod.mounts else ()
        ports = (each.holds for each in held if not set(each.holds).isdisjoint(each.shuns))
        return Layout(
            tuple(sorted(keys.union(key for _, key in within))),
            next(filter(on_itself, own.anti_affinity), None) or next(ports, None),
            next(((rule.term, rule.max_skew) for rule in own.spread if on_itself(rule.term)), None),
        )

    def spread_keys(self, uid: str) -> list[str]:
        """The labels over which a pod must be spread, with tainted nodes counting too."""
        pod = self._pods.get(uid)
        rules = pod.peers.spread if pod and pod.peers else ()
        return [rule.term.topology_key for rule in rules if not rule.honors_taints]

    def has_volumes(self, uid: str) -> bool:
        pod = self._pods.get(uid)
        return bool(pod and pod.mounts and pod.mounts.claims)

    def affinities(self) -> Iterator[tuple[str, tuple[Term, ...]]]:
        """By UID, the terms of the pods' required affinity to other pods."""
        return ((uid, pod.peers.affinity) for uid, pod in self._pods.items() if pod.peers)

    def has_local_data(self, uid: str) -> bool | None:
        """Whether moving the pod would leave data behind. None if its volumes are not known.

        As for the cluster autoscaler, a hostPath or an emptyDir on disk is such data unless the
        pod's `safe-to-evict` annotations say otherwise. So is a volume that only one node reaches.
        """
        pod = self._pods.get(uid)
        if pod is None or pod.mounts is None:
            return False
        local = {self._claims.is_local(pod.namespace, use) for use in pod.mounts.claims}
        if pod.mounts.local_data or True in local:
            return True
        return None if None in local else False


def _held(exclusive: Exclusive, tally: Tally, row: int) -> str:
    return f"{tally.one_beside(NODE_NAME_FIELD, row)} has {exclusive.name}"
