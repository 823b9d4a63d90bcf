"""The question put to the searches: today's cluster, what may change, and what can be bought."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpuctl.core.ledger.card_fit import Kind, in_service
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import constraints
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Request, leading, size_of
from gpuctl.objects.capacity import ARCH, ZONE
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.objects.ties import Tie
from gpuctl.planner.demand import Demand
from gpuctl.planner.machines import Machine
from gpuctl.planner.market import Market, Price
from gpuctl.report.holdings import pool_of
from gpuctl.scheduling.move_rules import MoveRules
from gpuctl.scheduling.moves import tie_of
from gpuctl.scheduling.node_template import lasting_taints
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Line
from gpuctl.scheduling.ranks import Unit, order_of, workload_of
from gpuctl.scheduling.reservations import Level
from gpuctl.scheduling.workloads import Workload
from gpuctl.simulator.changes import add_copy

NODE_KEPT = "node-kept"
_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")


class Slot(NamedTuple):
    """A place for one pod."""

    node: str
    cards: tuple[int, ...] = ()
    """Positions on the node. With none, the allocator chooses."""


@dataclass(frozen=True)
class Terms:
    """What a plan may do."""

    allow: frozenset[str] = frozenset()
    buys: bool = True
    apart: str | None = None
    """Nodes that differ in this label are different offerings."""
    movable: str | None = None
    """A what-if: the pods that have a tie with this code may move all the same."""
    waiting: bool = True


class Urgency(NamedTuple):
    """A waiting pod's place in the scheduler's order, but for its age."""

    is_placeholder: bool
    """Placeholders are known to fit beside the others, so no plan may leave one out."""
    place: tuple[int, ...]
    """The cycle's `Order` without the turn, negated."""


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

    @property
    def key(self) -> Hashable:
        """Equal for the same offering in another form of the question."""
        return self.source.node and self.source.node.name, self.price, self.node.system


class Fleet:
    """Nothing here changes during a search. Its pods' requests are narrowed by the move rules."""

    def __init__(self, demand: Demand, market: Market, terms: Terms) -> None:
        self.demand, self.market, self.terms = demand, market, terms
        self.snapshot, self.dump, self.prices = demand.snapshot.fork(), demand.dump, market.prices
        state, ledger = self.snapshot.state, self.snapshot.ledger
        self.nodes = {node.name: node for node in ledger.nodes()}
        on_offer = [machine.node for machine, _ in market.machines]
        self.rules = MoveRules(state, terms.allow, on_offer)
        self.homes: dict[str, Booking] = {}
        """By UID, each running pod that would outlive its node."""
        self.fixed: dict[str, Tie] = {}
        """Those of them that must stay."""
        self.kept = {name: why for name in self.nodes if (why := self._why_kept(name))}
        """The nodes that stay with whatever is on them."""
        for booking in ledger.bookings():
            pod = state.pods[booking.uid]
            if booking.node in self.nodes and not (pod.belongs_to_node or pod.terminating):
                self.homes[pod.uid] = booking
                if tie := self._tie(pod) or self.kept.get(booking.node):
                    self.fixed[pod.uid] = tie
        self.committed = {name for name in self.nodes if self.prices[name].committed}
        self.forced = {*self.kept, *self.committed, *(self.homes[uid].node for uid in self.fixed)}
        """The nodes that stay."""
        self.gangs: dict[str, Workload] = {}
        """By the UID of each waiting pod that is placed only with others of its group."""
        self.waiting = self._waiting(on_offer)
        self.urgency = self._urgencies()
        """By the UID of each waiting pod. The scheduler serves the greatest first."""
        self.placeholders: dict[str, Slot] = {}
        """Those of the waiting pods that only keep room, each with a place that it has today."""
        self.kept_for: Mapping[str, Slot] = {}
        """Those, and the ones that fit on a node with no card that stays anyway."""
        self.templates = self.snapshot.fork()
        """The cluster with one new node of each offering."""
        self.offerings: list[Offering] = []
        self.offering_of: dict[str, Offering] = {}
        """By the name of each node that may take pods."""
        self._make_offerings()

    def keep_room(self, slots: Mapping[str, Slot]) -> None:
        """Call it before any search. Room on a node that stays anyway needs no keeping."""
        self.kept_for = slots
        self.placeholders = {
            u: s for u, s in slots.items() if s.node not in self.kept or self.nodes[s.node].cards
        }
        self.waiting += self.placeholders
        self.urgency |= dict.fromkeys(self.placeholders, Urgency(True, ()))

    def _tie(self, pod: PodState) -> Tie | None:
        tie = tie_of(self.snapshot.state, pod) or self.rules.tie(pod)
        rules = self.snapshot.state.rules
        if tie is None or tie.code != self.terms.movable or pod.request is None:
            return tie
        if tie.code == "unknown" or (tie.code == "local-data" and rules.has_volumes(pod.uid)):
            rules.remove_pod(pod.uid)  # these rules are the tie
        return None

    def _waiting(self, on_offer: list[Node]) -> list[str]:
        """Also narrows the requests, and fills in `gangs`."""
        demand, state = self.demand, self.snapshot.state
        strict = self.rules
        if demand.standby and self.terms.allow:  # or a wider choice could keep more room
            strict = MoveRules(state, (), on_offer)
        for pod in state.pods.values():
            if pod.request and not pod.belongs_to_node:
                pod.request = (strict if pod.uid in demand.standby else self.rules).request(pod)
        if not self.terms.waiting:
            return []
        for group in list(state.groups):
            workload = workload_of(state, group) if group.gathers else None
            self.gangs |= {each.uid: workload for each in workload.requests} if workload else {}
        left_out = demand.standby.keys() | demand.other_moments
        return [
            pod.uid
            for pod in self.snapshot.waiting()
            if not (pod.uid in left_out or pod.belongs_to_node or self._is_held_back(pod.uid))
            and (pod.uid in self.gangs or not state.groups.gathering(pod.uid))
        ]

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
        """As in the cycle, a guarantee is used up by the workloads that are ahead."""
        state, line = self.snapshot.state, list[tuple[Unit, Workload]]()
        units = (state.groups.gathering(uid) or state.pods[uid] for uid in self.waiting)
        for unit in {id(each): each for each in units}.values():
            if workload := workload_of(state, unit):
                line.append((unit, workload))
        found, promised = dict[str, Urgency](), Counter[Line]()
        for unit, workload in sorted(line, key=lambda each: order_of(state, *each)[:3]):
            if workload.is_entitled:
                core = workload.core
                if owed := state.queues.owed(core.requests, core.least, promised):
                    promised.update(owed)
                else:
                    workload = replace(workload, rank=workload.rank._replace(level=Level.ORDINARY))
            place = tuple(-each for each in order_of(state, unit, workload)[:3])
            found |= {request.uid: Urgency(False, place) for request in workload.requests}
        return found

    def _why_kept(self, name: str) -> Tie | None:
        if (mark := self.snapshot.kept_nodes.get(name)) and self.terms.movable != NODE_KEPT:
            return Tie(NODE_KEPT, f"its node is marked {mark}")
        if not self.nodes[name].labels.keys().isdisjoint(_CONTROL_PLANE):
            return Tie(NODE_KEPT, "its node is of the control plane")
        price = self.prices[name]
        return None if price.hourly or price.committed else Tie(NODE_KEPT, "its node has no price")

    def _is_held_back(self, uid: str) -> bool:
        """Whether a gate, a quota or a missing claim keeps it off every fleet."""
        rules = self.request(uid).constraints
        return bool(rules and rules.gates) or bool(self.snapshot.state.rules.judge(uid).refusal)

    def _make_offerings(self) -> None:
        ledger, apart, by_key = self.snapshot.ledger, self.terms.apart, {}
        keys = self._telling_labels(apart)

        def likeness(node: Node, price: Price) -> Hashable:
            cards = tuple((card.model, card.memory_mib, card.mig) for card in node.cards)
            size = cards, node.system, node.cpu_milli, node.memory_bytes >> 30, node.max_pods
            return size, price, pool_of(node), lasting_taints(node), *map(node.labels.get, keys)

        def offering(source: NodeState, price: Price, like: str | None, for_sale: bool) -> Offering:
            assert source.node is not None
            labels, name = source.node.labels, f"a new {price.type} ({len(self.offerings) + 1})"
            add_copy(self.templates, self.dump, source, name)
            for_sale &= self.terms.buys and labels.keys().isdisjoint(_CONTROL_PLANE)
            for_sale &= apart in (None, HOSTNAME) or apart in labels
            empty = self.templates.ledger.books(name)
            self.offerings.append(Offering(price, source, empty, like, for_sale))
            return self.offerings[-1]

        seen = [n for n in self.nodes.values() if n.name not in self.snapshot.unseen_nodes]
        for node in sorted(seen, key=lambda node: (not _is_sound(node), node.name)):
            price = self.prices[node.name]
            if (key := likeness(node, price)) not in by_key:
                by_key[key] = offering(ledger.books(node.name), price, node.name, price.is_for_sale)
            if _is_sound(node):
                self.offering_of[node.name] = by_key[key]
            elif node.ready and not node.cordoned:
                damaged = key, node.taints, node.cards_ready, tuple(map(Kind.of, node.cards))
                if damaged not in by_key:
                    books = self.without_tenants(node.name)
                    by_key[damaged] = Offering(price, books, books, None, False)
                    self.offerings.append(by_key[damaged])
                self.offering_of[node.name] = by_key[damaged]
        pods = (
            self.snapshot.state.pods[uid]
            for uid in (*self.homes, *self.waiting, *self.demand.other_moments)
        )
        free = (pod.request for pod in pods if pod.uid not in self.fixed or apart)
        wants = {(r.shape.needs_gpu, r.shape.cards, r.constraints): r for r in free if r}
        for machine, price in self.market.machines:
            key = likeness(machine.node, price)
            if key not in by_key and (machine.is_asked_for or _suits(machine.node, wants.values())):
                by_key[key] = offering(self._with_daemons(machine), price, machine.like, True)

    def _with_daemons(self, machine: Machine) -> NodeState:
        source, state = NodeState(machine.node), self.snapshot.state
        if machine.daemons_of in self.nodes:
            bookings = state.ledger.books(machine.daemons_of).bookings.values()
            daemons = [each for each in bookings if state.pods[each.uid].belongs_to_node]
        else:
            daemons = self._common_daemons()
        for booking in daemons:
            source.add(booking if machine.like else replace(booking, grants=()))
        return source

    def without_tenants(self, name: str) -> NodeState:
        books = self.snapshot.ledger.books(name).copy()
        for uid in books.bookings.keys() & self.homes.keys():
            books.remove(books.bookings[uid])
        return books

    def _telling_labels(self, apart: str | None) -> list[str]:
        """The labels of nodes that some pod's rules read."""
        state, keys = self.snapshot.state, {ZONE, ARCH, apart or ZONE}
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
            here = {(p.namespace, p.owner_name): p.booking for p in pods if p.belongs_to_node}
            common = here if common is None else {k: v for k, v in common.items() if k in here}
        return [each for each in (common or {}).values() if each]


def _suits(node: Node, requests: Iterable[Request]) -> bool:
    """Whether some pod's selectors and models allow such a node, as it would be when new."""
    new = replace(node, ready=True, cordoned=False, taints=lasting_taints(node))
    return any(
        each.shape.needs_gpu == bool(node.cards)
        and all(each.shape.cards.accepts_model(card.model) for card in node.cards[:1])
        and (each.constraints is None or constraints.check(each.constraints, new)[0] is Code.FITS)
        for each in requests
    )


def _is_sound(node: Node) -> bool:
    is_open = node.ready and not node.cordoned and node.taints == lasting_taints(node)
    return is_open and all(in_service(node, card) for card in node.cards)
