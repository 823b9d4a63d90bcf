"""A fleet as a packing problem: classes of like pods, and classes of like nodes.

A *relaxed* model admits every real packing, and so gives a bound. A *strict* one errs the other
way, so that most of what it admits is real.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from gpuctl.core import feasibility
from gpuctl.core.allocator.placement import named_rows
from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.inventory import FULL_COMPUTE, UNLIMITED
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Shape
from gpuctl.objects.capacity import ZONE
from gpuctl.objects.nodes import HOSTNAME
from gpuctl.planner import footprints
from gpuctl.planner.fleet import Fleet, Offering
from gpuctl.planner.market import Price
from gpuctl.planner.spread import spread_anchors

MOST_CLASSES = 450
"""Beyond this the linear programme stalls, so pods of nearly one size become one class."""
NO_LIMIT = 10**6
_MOST_SINGLED_OUT, _MANY_SHAPES = 60, 80


@dataclass
class NodeClass:
    """Nodes that are alike. Arrays named for pods have a row for each class of pods."""

    nodes: list[str]
    forced: int
    """How many of them must stay."""
    offering: Offering | None
    """How to buy more."""
    price: Price
    domain: str | None
    room: Floats
    """By resource of the host."""
    cards: Ints
    """Each card's free memory, compute and slots, the fullest first."""
    full: Ints
    """Those of an empty card."""
    most: Ints
    """How many pods one node may have for their rules' sake; 0 where they cannot run."""
    needs: Floats
    takes: Ints
    """From each of its cards. A whole card is `full`."""
    spans: Ints
    """How many cards."""


@dataclass
class Model:
    members: list[list[str]]
    """By class, the UIDs."""
    running: Ints
    hosts: list[NodeClass]
    rivals: Ints
    """Classes with one number above 0 share their `NodeClass.most`."""
    positions: dict[str, list[int]]
    """By node, where each of `NodeClass.cards` is."""
    is_varied: bool
    """Patterns then gain the least over a greedy search, and take the most work."""

    @property
    def demand(self) -> Ints:
        return np.array([len(each) for each in self.members], np.int64)


def is_varied(fleet: Fleet, uids: Collection[str]) -> bool:
    """Whether hardly two of these pods are alike."""
    return len({fleet.request(uid).shape for uid in uids}) > max(_MANY_SHAPES, len(uids) / 2)


def relaxed_model(fleet: Fleet, waiting: Collection[str], apart: str | None = None) -> Model:
    """Of the running pods and these others. Nodes that differ in the label `apart` stay apart."""
    pods, homes = fleet.snapshot.state.pods, fleet.homes
    # A pod that must stay may count as part of its node, which makes a class of that node. Or it
    # may count as free to move, which gives a weaker bound from a smaller model.
    exact = apart is None and len(fleet.forced - fleet.kept.keys()) <= _MOST_SINGLED_OUT
    settled = {
        uid
        for uid in fleet.fixed
        if homes[uid].node in fleet.kept
        or (exact and all(grant.compute == FULL_COMPUTE for grant in homes[uid].grants))
    }
    running = [uid for uid in homes if pods[uid].request and uid not in settled]
    return _Builder(fleet, settled, None).build([*running, *waiting], apart)


def strict_model(
    fleet: Fleet,
    anchors: Mapping[str, Mapping[str, str]],
    nodes_aside: Collection[str] = (),
    pods_aside: Collection[str] = (),
) -> Model:
    """Of the pods that may be moved or placed, without what is set aside.

    One whose rules count pods by zone, or by any other label, keeps its value of that label. For a
    pod that waits, `anchors` has the labels of a node where it is known to fit.
    """
    free = [uid for uid in fleet.homes if uid not in fleet.fixed] + fleet.waiting
    uids = [uid for uid in free if uid not in pods_aside]
    return _Builder(fleet, fleet.fixed, anchors, nodes_aside).build(uids, None)


class _Builder:
    def __init__(
        self,
        fleet: Fleet,
        settled: Collection[str],
        anchors: Mapping[str, Mapping[str, str]] | None,
        aside: Collection[str] = (),
    ) -> None:
        self._settled, self._names = settled, [name for name in fleet.nodes if name not in aside]
        self._fleet, self._anchors, self._strict = fleet, anchors or {}, anchors is not None
        self._state, self._table = fleet.templates.state, fleet.templates.ledger.table()
        self._masks: dict[bytes, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._spread = spread_anchors(fleet, strict=self._strict)
        self._for_sale = {
            offering.node.name: offering for offering in fleet.offerings if offering.for_sale
        }

    def build(self, uids: list[str], apart: str | None) -> Model:
        fleet, exact = self._fleet, defaultdict(list)
        holders: dict[Hashable, frozenset[str]] = defaultdict(frozenset)
        for uid in fleet.fixed if self._strict else ():
            if (rival := self._state.rules.layout(uid).apart) is not None:
                holders[rival] |= {fleet.homes[uid].node}
        for uid in uids:
            layout, shape = self._state.rules.layout(uid), fleet.request(uid).shape
            limit = (layout.apart, 1) if layout.apart else layout.spread if self._strict else None
            taken = holders.get(layout.apart, frozenset())
            if not layout.apart and uid in self._spread.apart:
                service, taken = self._spread.apart[uid]
                limit = service, 1
            exact[self._mask(uid, taken), limit, shape].append(uid)
        classes = _merged(exact, fleet)
        masks = np.frombuffer(b"".join(self._masks), np.bool_)
        masks = masks.reshape(len(self._masks), self._table.capacity)
        rivals: dict[Hashable, int] = {None: 0}
        for _, limit, _, _ in classes:
            rivals.setdefault(limit, len(rivals))
        sizes = footprints.Footprints([shapes for _, _, shapes, _ in classes], strict=self._strict)
        limits = np.array([limit[1] if limit else NO_LIMIT for _, limit, _, _ in classes], np.int64)
        mask_of = np.array([mask for mask, _, _, _ in classes], np.int64)
        class_of = {uid: n for n, (*_, members) in enumerate(classes) for uid in members}
        hosts, positions = [], dict[str, list[int]]()
        for (*_, price, domain), nodes in self._alike(masks, sizes, apart, positions).items():
            names = [name for name in nodes if name in fleet.nodes]
            first, rooms = next(iter(nodes.values())), list(map(sizes.room, nodes.values()))
            assert first.node is not None
            cards, full, _ = footprints.free_cards(first, strict=self._strict)
            fits, needs, takes, spans = sizes.on(first.node, full)
            if not self._strict:  # a pod may stay where it could no longer be placed
                here = (u for name in names for u in fleet.snapshot.ledger.books(name).bookings)
                here = (uid for uid in here if uid not in fleet.demand.displaced)
                staying = np.isin(np.arange(len(classes)), [class_of.get(u, -1) for u in here])
                fits = fits & masks[mask_of, self._table.rows[first.node.name]] | staying
            elif first.node.name in fleet.offering_of or first.node.name in self._for_sale:
                fits = fits & masks[mask_of, self._table.rows[first.node.name]]
            else:
                fits = fits & False
            room = np.min(rooms, axis=0) if self._strict else np.max(rooms, axis=0)
            fits &= (needs <= room).all(axis=1) & (spans <= len(cards))
            offering = next(filter(None, map(self._for_sale.get, nodes)), None)
            forced = len(fleet.forced.intersection(names))
            hosts.append(
                NodeClass(
                    names,
                    forced,
                    offering,
                    price,
                    domain,
                    room,
                    cards,
                    full,
                    np.where(fits, limits, 0),
                    needs,
                    takes,
                    spans,
                )
            )
        members = [members for *_, members in classes]
        running = np.array(
            [sum(u in fleet.homes or u in fleet.placeholders for u in each) for each in members],
            np.int64,
        )
        numbers = np.array([rivals[limit] for _, limit, _, _ in classes], np.int64)
        return Model(members, running, hosts, numbers, positions, is_varied(fleet, uids))

    def _mask(self, uid: str, taken: frozenset[str]) -> int:
        """The number of the set of nodes where the pod may run, whatever else is moved."""
        fleet, rules = self._fleet, self._state.rules
        constraints, layout = fleet.request(uid).constraints, rules.layout(uid)
        home = fleet.homes.get(uid)
        labels = fleet.nodes[home.node].labels if home else self._anchors.get(uid, {})
        pins = tuple((k, labels[k]) for k in layout.keys if self._strict and k in labels)
        pins += ((ZONE, labels[ZONE]),) if uid in self._spread.in_zone else ()
        key = constraints, rules.signature(uid), pins, taken, uid in fleet.placeholders
        if key not in self._numbers:
            rows = ~named_rows(self._table, taken)
            if uid in fleet.placeholders:
                rows &= named_rows(self._table, fleet.nodes)
            if constraints and (barred := feasibility.barred(self._table, constraints)) is not None:
                rows &= ~barred
            if key[1] is not None and (excluded := rules.judge(uid).excluded):
                for code in (Code.VOLUME_NODE, Code.NODE_FEATURE):
                    rows &= ~excluded.by_code.get(code, np.False_)
            for label, value in pins:
                nodes = self._state.ledger.nodes()
                rows &= named_rows(
                    self._table, (n.name for n in nodes if n.labels.get(label) == value)
                )
            self._numbers[key] = self._masks.setdefault(rows.tobytes(), len(self._masks))
        return self._numbers[key]

    def _alike(
        self,
        masks: Bools,
        sizes: footprints.Footprints,
        apart: str | None,
        positions: dict[str, list[int]],
    ) -> dict[tuple[Hashable, Price, str | None], dict[str, NodeState]]:
        """Each node with the pods that no plan takes off it. Also fills in `positions`."""
        fleet = self._fleet
        groups: dict[tuple[Hashable, Price, str | None], dict[str, NodeState]] = defaultdict(dict)
        for name in (*self._names, *self._for_sale):
            offering = self._for_sale.get(name)
            books = offering.empty if offering else fleet.without_tenants(name)
            for uid in fleet.snapshot.ledger.books(name).bookings:
                if uid in self._settled:
                    books.add(fleet.homes[uid])
            node, room = books.node, sizes.room(books)
            assert node is not None
            cards, _, positions[name] = footprints.free_cards(books, strict=self._strict)
            # Rooms within 1% are alike. The leftovers of nodes that stay hardly bear on a bound.
            fineness = 1 if name in fleet.kept and not self._strict else 100
            nearly = np.where(room < UNLIMITED / 2, np.round(np.log1p(room) * fineness), -1)
            is_open = offering is not None or name in fleet.offering_of
            state = (is_open, name in fleet.forced, node.cards_ready) if self._strict else ()
            looks = footprints.likeness(node), cards.tobytes(), nearly.tobytes(), state
            price = offering.price if offering else fleet.prices[name]
            domain = node.labels.get(apart) if apart and apart != HOSTNAME else None
            groups[(looks, masks[:, self._table.rows[name]].tobytes()), price, domain][name] = books
        return groups


_Limit = tuple[Hashable, int] | None
_Class = tuple[int, _Limit, list[Shape], list[str]]


def _merged(exact: Mapping[tuple[int, _Limit, Shape], list[str]], fleet: Fleet) -> list[_Class]:
    """Sizes are compared on ever coarser grids. A resource that is plentiful blurs first."""
    keys = list(exact)
    amounts = np.array([footprints.amounts(shape) for *_, shape in keys], float).reshape(-1, 4)
    totals = np.array([len(each) for each in exact.values()]) @ amounts
    supply = np.sum(
        [footprints.supply(offering.node) for offering in fleet.offerings] or [(0,) * 4], axis=0
    )
    pressure = totals / np.maximum(supply, 1)
    plenty = np.clip(1 - 1.25 * pressure / max(pressure.max(), 1e-30), 0, 1)
    means = np.maximum(totals / max(sum(map(len, exact.values())), 1), 1e-9)
    rests = Counter[Hashable]()
    rest = [rests.setdefault(footprints.rest(shape), len(rests)) for *_, shape in keys]
    groups: dict[Hashable, list[int]] = {}
    for blur in (0, *(0.004 * 1.3**n for n in range(30))):
        steps = means * blur * (1 + 40 * plenty)
        cells = (np.ceil(amounts / steps) if blur else amounts).tolist()
        groups = defaultdict(list)
        for n, (mask, limit, _) in enumerate(keys):
            groups[mask, limit if blur < 0.3 else None, rest[n], *cells[n]].append(n)
        if len(groups) <= MOST_CLASSES:
            break
    classes = []
    for numbers in groups.values():
        limits = {keys[n][1] for n in numbers}
        limit = limits.pop() if len(limits) == 1 else None
        members = [uid for n in numbers for uid in exact[keys[n]]]
        classes.append((keys[numbers[0]][0], limit, [keys[n][2] for n in numbers], members))
    return classes
