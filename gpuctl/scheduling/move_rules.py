"""What makes a move safe, beyond what the scheduler allows.

A manifest that names no model, architecture or capacity type does not say that any will do. So
advice keeps what a pod has now, and each of `RISKS` lifts one of those rules.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpuctl.core.allocator.placement import named_rows
from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking, Grant
from gpuctl.core.model.constraints import Constraints, Requirement
from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import AUTO_PROFILE, Ask, Request, Shape
from gpuctl.hardware.models import find_model
from gpuctl.objects import capacity
from gpuctl.objects.capacity import ARCH, REGION, USUAL_ARCH, ZONE
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.objects.ties import Tie, is_replicated, workload_name
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState

MODEL, ARCHITECTURE, SPOT, SPREAD, STATEFUL = RISKS = (
    "model",
    "arch",
    "spot",
    "spread",
    "stateful",
)
_ONLY_POD = Tie(STATEFUL, "it is the only pod of a StatefulSet, so moving it is an outage")
_ONLY_IF = {
    SPREAD: "its service would then be in fewer zones, or on fewer nodes",
    SPOT: "that is a spot node",
    ARCHITECTURE: "that has another CPU architecture",
    MODEL: "that has another GPU model, or gives it less of a card",
}
_NEARLY = 0.95  # one model's memory differs by a few percent between drivers and labels

_Owner = tuple[str, str]
"""A namespace, and a workload's name."""


class Spread(NamedTuple):
    """The running replicas of one service, and over how many zones and nodes they must stay."""

    uids: tuple[str, ...]
    zones: int
    nodes: int


class MoveRules:
    """The rules for the pods as they run when it is made. It changes nothing.

    `on_offer` has the nodes that could be added. The methods that take a state also take a copy of
    this one.
    """

    def __init__(
        self,
        state: ClusterState,
        allow: Collection[str] = (),
        on_offer: Iterable[Node] = (),
    ) -> None:
        self._state, self.allow = state, frozenset(allow)
        self._running: dict[_Owner, list[Booking]] = defaultdict(list)
        for pod in state.pods.values():
            if pod.held and pod.owner_kind and not pod.terminating:
                self._running[_owner(pod)].append(pod.held)
        self._homes = {node.name: node for node in state.ledger.nodes()}
        nodes = [*self._homes.values(), *on_offer]
        self._empty = [NodeState(node) for node in {_likeness(n): n for n in nodes}.values()]
        self._sizes_mib: dict[str, set[int]] = defaultdict(set)
        for card in (card for node in nodes for card in node.cards):
            self._sizes_mib[card.model].add(card.memory_mib)
        self._archs = {node.labels.get(ARCH, USUAL_ARCH) for node in nodes}
        self._regions = {node.labels[REGION] for node in nodes if REGION in node.labels}
        self._not_spot = {mark for node in nodes for mark in capacity.spot_marks(node.labels)}
        self._requests: dict[Hashable, tuple[Shape, Constraints | None]] = {}
        self._held_mib: dict[str, int] = {}
        self.spreads: dict[str, Spread] = {} if SPREAD in self.allow else self._spreads()
        """By the UID of each replica whose service has a spread to keep."""

    def tie(self, pod: PodState) -> Tie | None:
        """Why these rules leave the pod where it is. `moves.tie_of` has the other reasons."""
        is_alone = pod.owner_kind == "StatefulSet" and len(self._running[_owner(pod)]) == 1
        return _ONLY_POD if is_alone and STATEFUL not in self.allow else None

    def request(self, pod: PodState, written: Request | None = None) -> Request:
        """The pod's request, or this one in its place, narrowed to where the pod may safely go.

        A pod that waits follows its workload's running pods. With none, it stays off spot nodes and
        unusual architectures. Either way, a rule gives way if no node would then take the pod.
        """
        request = written or pod.request
        assert request is not None
        if pod.held is not None:
            return self._held(request, [pod.held], strictly=True)
        running = self._running.get(_owner(pod), []) if pod.owner_kind else []
        alike = [each for each in running if bool(each.grants) == request.shape.needs_gpu]
        return self._held(request, list({b.node: b for b in alike}.values()), strictly=False)

    def open_rows(self, state: ClusterState, uid: str) -> Bools | None:
        """The nodes that keep a running pod's spread and its size of card. None if all do."""
        table, closed = state.ledger.table(), self._crowded_rows(state, uid)
        if held_mib := self._held_mib.get(uid):
            model = self._cards(self._state.pods[uid].held)[0].model
            small = (
                node.name
                for node in state.ledger.nodes()
                if any(c.model == model and c.memory_mib < held_mib * _NEARLY for c in node.cards)
            )
            closed.append(named_rows(table, small))
        return ~np.logical_or.reduce(closed) if closed else None

    def broken_on(self, state: ClusterState, uid: str, node: Node) -> Tie | None:
        """The rule that keeps a running pod off a node that the scheduler would give it."""
        held = self._state.pods[uid].held
        if held is None or (home := self._homes.get(held.node)) is None:
            return None
        crowded, row = self._crowded_rows(state, uid), state.ledger.table().rows[node.name]
        breaks = {
            SPREAD: any(each[row] for each in crowded),
            SPOT: _is_spot(node) and not _is_spot(home),
            ARCHITECTURE: node.labels.get(ARCH, USUAL_ARCH) != home.labels.get(ARCH, USUAL_ARCH),
            MODEL: bool(held.grants) and node.labels.get(REGION) == home.labels.get(REGION),
        }
        for risk in (each for each in breaks if breaks[each] and each not in self.allow):
            return Tie(risk, f"it fits on {node.name}, but {_ONLY_IF[risk]}; see --allow {risk}")
        return None

    def _crowded_rows(self, state: ClusterState, uid: str) -> list[Bools]:
        if (spread := self.spreads.get(uid)) is None:
            return []
        wanted = ((ZONE, spread.zones), (HOSTNAME, spread.nodes))
        found = (_crowded(state, spread, uid, key, least) for key, least in wanted if least > 1)
        return [each for each in found if each is not None]

    def _held(self, request: Request, homes: Sequence[Booking], *, strictly: bool) -> Request:
        nodes = [self._homes[each.node] for each in homes if each.node in self._homes]
        cards = [card for each in homes for card in self._cards(each)]
        models = frozenset(card.model for card in cards)
        keeps_model = MODEL not in self.allow and bool(cards)
        if keeps_model and strictly:
            sizes_mib = self._sizes_mib[cards[0].model]
            if min(sizes_mib) < cards[0].memory_mib * _NEARLY:  # one name for unlike cards
                self._held_mib[request.uid] = cards[0].memory_mib
        rules = self._node_rules(nodes)
        grants = homes[0].grants if keeps_model and request.shape.foreign else ()
        amounts = tuple(replace(grant, uuid="") for grant in grants)
        key = request.shape, request.constraints, models, amounts, rules, strictly
        if key not in self._requests:
            held = request
            if keeps_model:
                shape = _no_less(self._on_models(request.shape, models), amounts)
                held = self._if_possible(replace(request, shape=shape), request, strictly)
            for each in rules:
                narrowed = replace(held, constraints=_requiring(held.constraints, each))
                held = self._if_possible(narrowed, held, strictly)
            self._requests[key] = held.shape, held.constraints
        shape, constraints = self._requests[key]
        return replace(request, shape=shape, constraints=constraints)

    def _if_possible(self, narrowed: Request, wider: Request, strictly: bool) -> Request:
        fits = strictly or narrowed == wider or any(place_on(b, narrowed) for b in self._empty)
        return narrowed if fits else wider

    def _cards(self, booking: Booking | None) -> list[Card]:
        node = self._homes.get(booking.node) if booking else None
        held = {grant.uuid for grant in booking.grants} if booking else ()
        return [card for card in node.cards if card.uuid in held] if node else []

    def _on_models(self, shape: Shape, held: Collection[str]) -> Shape:
        """A pod that lists models has said which will do."""
        accepted = [model for model in self._sizes_mib if shape.cards.accepts_model(model)]
        same = tuple(sorted(m for m in accepted if any(same_model(m, each) for each in held)))
        if shape.cards.models or len(same) == len(accepted):
            return shape
        only = replace(
            shape.cards, models=same or tuple(held), excluded_models=(), matching="exact"
        )
        return replace(shape, cards=only)

    def _node_rules(self, homes: Sequence[Node]) -> tuple[tuple[Requirement, ...], ...]:
        """What keeps a pod in its region, on its architecture and off spot, one entry for each."""
        rules: list[tuple[Requirement, ...]] = []
        regions = {node.labels[REGION] for node in homes if REGION in node.labels}
        if regions and (others := self._regions - regions):
            rules.append((Requirement(REGION, "NotIn", tuple(sorted(others))),))
        archs = {node.labels.get(ARCH, USUAL_ARCH) for node in homes} or {USUAL_ARCH}
        if ARCHITECTURE not in self.allow and (others := self._archs - archs):
            operator, values = ("NotIn", others) if USUAL_ARCH in archs else ("In", archs)
            rules.append((Requirement(ARCH, operator, tuple(sorted(values))),))
        if SPOT not in self.allow and self._not_spot and not (homes and all(map(_is_spot, homes))):
            rules.append(tuple(sorted(self._not_spot, key=str)))
        return tuple(rules)

    def _spreads(self) -> dict[str, Spread]:
        found: dict[str, Spread] = {}
        for bookings in self._running.values():
            uids = tuple(each.uid for each in bookings)
            if len(uids) < 2 or not is_replicated(self._state.pods[uids[0]].owner_kind):
                continue
            counts = domains(self._homes, bookings)
            zones, nodes = counts[ZONE], counts[HOSTNAME]
            if not any(self._state.pods[uid].asks_to_spread for uid in uids):
                zones, nodes = min(zones, 2), 1
            if max(zones, nodes) > 1:
                found |= dict.fromkeys(uids, Spread(uids, zones, nodes))
        return found


def domains(nodes: Mapping[str, Node], bookings: Iterable[Booking]) -> Counter[str]:
    """Over how many zones, and nodes, these pods are spread; by the label of each."""
    names = {each.node for each in bookings}
    zones = {nodes[name].labels.get(ZONE) for name in names if name in nodes} - {None}
    return Counter({ZONE: len(zones), HOSTNAME: len(names)})


@functools.lru_cache(maxsize=4096)
def same_model(one: str, other: str) -> bool:
    """Whether two spellings mean one card. A PCIe card is slower than its SXM sibling."""
    words = [re.findall(r"[a-z0-9]+", name.casefold()) for name in (one, other)]
    if words[0] == words[1]:
        return True
    known = find_model(one)
    same_form = ("pcie" in words[0]) == ("pcie" in words[1])
    return known is not None and known == find_model(other) and same_form


def _owner(pod: PodState) -> _Owner:
    return pod.namespace, workload_name(pod.owner_name, pod.labels)


def _is_spot(node: Node) -> bool:
    return capacity.capacity_type_of(node.labels) == capacity.SPOT


def _likeness(node: Node) -> Hashable:
    labels = frozenset((k, v) for k, v in node.labels.items() if v != node.name)
    cards = tuple((card.model, card.memory_mib, card.mig, card.healthy) for card in node.cards)
    return labels, cards, node.system, node.taints, node.cordoned, node.cpu_milli


def _requiring(rules: Constraints | None, more: tuple[Requirement, ...]) -> Constraints:
    rules = rules or Constraints()
    if rules.affinity is None:
        return replace(rules, affinity=(more,))
    # An empty term matches no node, and must go on doing so.
    return replace(rules, affinity=tuple(term and (*term, *more) for term in rules.affinity))


def _no_less(shape: Shape, held: Sequence[Grant]) -> Shape:
    """`nvidia.com/gpu` is a whole card on one node, and a slice or a replica on the next."""
    if not held:
        return shape
    by_container = {grant.container: grant for grant in held}

    def kept(asks: tuple[Ask, ...]) -> tuple[Ask, ...]:
        found = [_at_least(ask, by_container.get(ask.container)) for ask in asks]
        return tuple(filter(None, found)) if all(found) else ()

    foreign = tuple((system, same) for system, asks in shape.foreign if (same := kept(asks)))
    return replace(shape, foreign=foreign or shape.foreign)


def _at_least(ask: Ask, held: Grant | None) -> Ask | None:
    """The ask, if it gives no less of a card than the container holds."""
    if held is None or ask.exclusive or ask.mig not in (None, AUTO_PROFILE):
        return ask
    if ask.mig:
        return replace(ask, memory_mib=held.memory_mib) if held.mig else None
    if held.mig or held.compute == FULL_COMPUTE:
        return None
    if ask.memory_mib is None:
        return ask
    if not (ask.memory_mib and held.memory_mib):  # a time-sliced replica states no amount
        return ask if ask.memory_mib == held.memory_mib else None
    return ask if ask.memory_mib >= held.memory_mib * _NEARLY else None


def _crowded(state: ClusterState, spread: Spread, uid: str, key: str, least: int) -> Bools | None:
    """The rows that add no domain to the other replicas'. None if those have enough without it."""
    table = state.ledger.table()
    numbers = state.rules.label(ZONE).numbers if key == ZONE else np.arange(1, table.capacity + 1)
    taken = {0}  # which stands for no zone
    for booking in filter(None, (state.ledger.booking(u) for u in spread.uids if u != uid)):
        if (row := table.rows.get(booking.node)) is not None:
            taken.add(int(numbers[row]))
        if len(taken) > least:
            return None
    return np.isin(numbers, list(taken))
