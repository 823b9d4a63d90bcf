"""The question put to the searches: today's cluster, what may change, and what can be bought."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpuctl.core.ledger.card_fit import Kind, in_service
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.request import Request, leading, size_of
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.objects.ties import Tie
from gpuctl.planner.node_types import capacity_type_of, type_of
from gpuctl.planner.prices import Price
from gpuctl.report.holdings import ZONE, pool_of
from gpuctl.scheduling.moves import belongs_to_node, tie_of
from gpuctl.scheduling.plan import Workload
from gpuctl.simulator.changes import add_copy, lasting_taints

_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")


class Urgency(NamedTuple):
    """A waiting pod's place in the scheduler's order, but for its age."""

    completes_a_group: bool
    guaranteed: bool
    priority: int


@dataclass(frozen=True, eq=False)
class Offering:
    """A kind of node: those that no pod can tell apart, at one price."""

    price: Price
    source: NodeState
    """What a new one is copied from."""
    empty: NodeState
    """One that has only its DaemonSets."""
    like: str | None
    """The source's name, if it is of the fleet."""
    for_sale: bool

    @property
    def node(self) -> Node:
        assert self.empty.node is not None
        return self.empty.node


class Fleet:
    """Nothing here changes during a search.

    `described` has the machines that are on offer beside the fleet's own, and `prices` a price for
    each of those and each node. Nodes that differ in the label `apart` are different offerings.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        dump: Dump,
        prices: dict[str, Price],
        described: Iterable[Node] = (),
        *,
        buys: bool = True,
        apart: str | None = None,
    ) -> None:
        self.snapshot, self.dump, self.prices = snapshot, dump, prices
        state, ledger = snapshot.state, snapshot.ledger
        self.nodes = {node.name: node for node in ledger.nodes()}
        self.homes: dict[str, Booking] = {}
        """By UID, each running pod that would outlive its node."""
        self.fixed: dict[str, Tie] = {}
        """Those of them that must stay."""
        self.kept = {name: why for name in self.nodes if (why := self._why_kept(name))}
        """The nodes that stay whatever is on them."""
        for booking in ledger.bookings():
            pod = state.pods[booking.uid]
            if not (belongs_to_node(pod) or pod.terminating):
                self.homes[pod.uid] = booking
                if tie := tie_of(state, pod) or self.kept.get(booking.node):
                    self.fixed[pod.uid] = tie
        self.forced = {*self.kept, *(self.homes[uid].node for uid in self.fixed)}
        self.waiting = [
            pod.uid
            for pod in snapshot.waiting()
            if not (belongs_to_node(pod) or self._is_held_back(pod.uid))
        ]
        self.gangs: dict[str, Workload] = {}
        """By the UID of each waiting pod that is placed only with others of its group."""
        for group in state.groups:
            workload = group.workload() if group.gathers else None
            self.gangs |= {each.uid: workload for each in workload.requests} if workload else {}
        self.waiting = [u for u in self.waiting if u in self.gangs or not state.groups.gathering(u)]
        self.urgency = self._urgencies()
        """By the UID of each waiting pod. The scheduler serves the greatest first."""
        self.templates = snapshot.fork()
        """The cluster with one new node of each offering."""
        self.offerings: list[Offering] = []
        self.offering_of: dict[str, Offering] = {}
        """By the name of each node that may take pods."""
        self._make_offerings(list(described), buys, apart)

    def request(self, uid: str) -> Request:
        request = self.snapshot.state.pods[uid].request
        assert request is not None
        return request

    def largest_first(self, uids: Iterable[str]) -> list[str]:
        """The order in which pods pack best."""

        def size(uid: str) -> tuple[int, ...]:
            shape = self.request(uid).shape
            asks = shape.asks or next((asks for _, asks in shape.foreign), ())
            cards = size_of(leading(asks)) if asks else (0, 0, 0)
            return *cards, shape.host.cpu_milli, shape.host.memory_bytes

        return sorted(uids, key=size, reverse=True)

    def _urgencies(self) -> dict[str, Urgency]:
        """A guarantee is used up by the pods that are ahead, as they come."""
        queues, found = self.snapshot.state.queues, dict[str, Urgency]()
        used = Counter(queues.used)
        for uid in (uid for uid in self.waiting if uid not in found):
            gang = self.gangs.get(uid)
            requests = gang.requests if gang else (self.request(uid),)
            wanted, guaranteed = used.copy(), True
            for request in requests[: gang.least if gang else 1]:
                costs = ((line, cost) for _, line, cost in queues.offers(request))
                within = (c for c in costs if wanted[c[0]] + c[1] <= queues.quota(c[0]).guaranteed)
                if (taken := next(within, None)) is None:
                    guaranteed = False
                    break
                wanted[taken[0]] += taken[1]
            if guaranteed:
                used = wanted
            for request in requests:
                found[request.uid] = Urgency(
                    bool(gang and gang.beside), guaranteed, request.priority
                )
        return found

    def _why_kept(self, name: str) -> Tie | None:
        if mark := self.snapshot.kept_nodes.get(name):
            return Tie("node-kept", f"its node is marked {mark}")
        if not self.nodes[name].labels.keys().isdisjoint(_CONTROL_PLANE):
            return Tie("node-kept", "its node is of the control plane")
        return None if self.prices[name].hourly else Tie("node-kept", "its node has no price")

    def _is_held_back(self, uid: str) -> bool:
        """Whether a gate, a quota or a missing claim keeps it off every fleet."""
        rules = self.request(uid).constraints
        return bool(rules and rules.gates) or bool(self.snapshot.state.rules.judge(uid).refusal)

    def _make_offerings(self, described: list[Node], buys: bool, apart: str | None) -> None:
        ledger, keys, by_key = self.snapshot.ledger, self._telling_labels(apart), {}

        def likeness(node: Node) -> Hashable:
            cards = tuple((card.model, card.memory_mib, card.mig) for card in node.cards)
            size = cards, node.system, node.cpu_milli, node.memory_bytes >> 30, node.max_pods
            names = self.prices[node.name], type_of(node), capacity_type_of(node), pool_of(node)
            labels = (node.labels.get(key) for key in keys)
            return size, names, lasting_taints(node), *labels

        def offering(source: NodeState, like: str | None) -> Offering:
            assert source.node is not None
            node, name = source.node, f"offering {len(self.offerings)}"
            add_copy(self.templates, self.dump, source, name)
            price = self.prices[node.name]
            for_sale = buys and price.hourly > 0 and node.labels.keys().isdisjoint(_CONTROL_PLANE)
            for_sale &= apart in (None, HOSTNAME) or apart in node.labels
            self.offerings.append(
                Offering(price, source, self.templates.ledger.books(name), like, for_sale)
            )
            return self.offerings[-1]

        seen = [n for n in self.nodes.values() if n.name not in self.snapshot.unseen_nodes]
        for node in sorted(seen, key=lambda node: (not _is_sound(node), node.name)):
            if (key := likeness(node)) not in by_key:
                by_key[key] = offering(ledger.books(node.name), node.name)
            if _is_sound(node):
                self.offering_of[node.name] = by_key[key]
            elif node.ready and not node.cordoned:
                damaged = key, node.taints, node.cards_ready, tuple(map(Kind.of, node.cards))
                if damaged not in by_key:
                    books = self.without_tenants(node.name)
                    by_key[damaged] = Offering(self.prices[node.name], books, books, None, False)
                    self.offerings.append(by_key[damaged])
                self.offering_of[node.name] = by_key[damaged]
        daemons = self._common_daemons()
        for node in described:
            source = NodeState(node)
            for booking in daemons:
                source.add(booking)
            offering(source, None)

    def without_tenants(self, name: str) -> NodeState:
        books = self.snapshot.ledger.books(name).copy()
        for uid in books.bookings.keys() & self.homes.keys():
            books.remove(books.bookings[uid])
        return books

    def _telling_labels(self, apart: str | None) -> list[str]:
        """The labels of nodes that some pod's rules read."""
        state, keys = self.snapshot.state, {ZONE, apart or ZONE}
        uids = [uid for uid in (*self.homes, *self.waiting) if state.pods[uid].request]
        for rules in filter(None, {self.request(uid).constraints for uid in uids}):
            keys.update(key for key, _ in rules.selector)
            keys.update(each.key for term in rules.affinity or () for each in term)
        keys.update(key for uid in uids for key in state.rules.layout(uid).keys)
        return sorted(keys - {HOSTNAME})

    def _common_daemons(self) -> list[Booking]:
        """Those of the DaemonSets that run on every GPU node."""
        state, common = self.snapshot.state, None
        for node in (node for node in self.nodes.values() if node.cards and _is_sound(node)):
            pods = map(state.pods.__getitem__, state.ledger.books(node.name).bookings)
            here = {(p.namespace, p.owner_name): p.booking for p in pods if belongs_to_node(p)}
            common = here if common is None else {k: v for k, v in common.items() if k in here}
        return [replace(each, grants=()) for each in (common or {}).values() if each]


def _is_sound(node: Node) -> bool:
    is_open = node.ready and not node.cordoned and node.taints == lasting_taints(node)
    return is_open and all(in_service(node, card) for card in node.cards)
