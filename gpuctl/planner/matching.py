"""From patterns to a draft: which real node and card gets each, so that few pods must move."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.planner.filling import Filled
from gpuctl.planner.fleet import Fleet, Slot
from gpuctl.planner.model import Model, NodeClass
from gpuctl.planner.simulation import Draft

_SWAP_PASSES, _HOLES_TRIED = 2, 40

_Cards = tuple[int, ...]
"""Positions among `NodeClass.cards`."""


@dataclass(eq=False)
class _Target:
    """A node of the planned fleet."""

    name: str
    host: NodeClass
    holes: list[tuple[int, _Cards]]
    """A class of pods, and its cards, for each pod that is planned here."""
    tenants: list[tuple[int, _Cards, str]] = field(default_factory=list)
    """The same for each pod that is here today, and its UID."""


def draft_of(fleet: Fleet, model: Model, filled: list[Filled]) -> Draft:
    tenants: dict[str, list[tuple[int, _Cards, str]]] = defaultdict(list)
    for number, members in enumerate(model.members):
        for home in filter(None, map(fleet.homes.get, members)):
            cards, held = fleet.nodes[home.node].cards, {g.uuid for g in home.grants}
            on = (
                n
                for n, at in enumerate(model.positions.get(home.node, ()))
                if cards[at].uuid in held
            )
            tenants[home.node].append((number, tuple(on), home.uid))
    draft, targets = Draft(), []
    for number, host in enumerate(model.hosts):
        holes = [
            [(pod, tuple(range(first, first + host.spans[pod]))) for pod, first in pattern]
            for each, pattern in filled
            if each == number
        ]
        own = _match_nodes(host, holes, tenants, len(model.members))
        for target in own:
            if not target.name and host.offering:
                target.name = f"new {len(draft.bought)}"
                draft.bought[target.name] = host.offering
                model.positions[target.name] = model.positions[host.offering.node.name]
            _match_cards(target)
        _swap_cards(host, own, model.rivals)
        targets += [target for target in own if target.name]
    draft.assignments = _assignments(model, targets)
    used = {slot.node for _, slots in draft.assignments for slot in slots}
    leaving = {uid for uids, _ in draft.assignments for uid in uids}
    used |= {name for name, pods in tenants.items() if any(u not in leaving for *_, u in pods)}
    draft.bought = {name: offering for name, offering in draft.bought.items() if name in used}
    draft.removed = [name for name in fleet.nodes if name not in used and name not in fleet.forced]
    return draft


def _counts(lists: list[list[int]], classes: int) -> Ints:
    counts = np.zeros((len(lists), classes), np.int16)
    for row, each in enumerate(lists):
        np.add.at(counts[row], each, 1)
    return counts.astype(np.int64)


def _common(wanted: Ints, had: Ints) -> Ints:
    """For each pair of rows, the pods that both have."""
    total = np.zeros((len(wanted), len(had)), np.float32)
    for least in range(1, min(wanted.max(initial=0), had.max(initial=0)) + 1):
        total += (wanted >= least).astype(np.float32) @ (had >= least).astype(np.float32).T
    return total.astype(np.int64)


def _pairs(scores: Floats) -> dict[int, int]:
    """A column for each row while they last. Rows choose in the order of their best scores."""
    pairs, taken = {}, np.zeros(scores.shape[1])
    for row in np.argsort(-scores.max(axis=1, initial=0), kind="stable")[
        : scores.shape[1]
    ].tolist():
        pairs[row] = int((scores[row] + taken).argmax())
        taken[pairs[row]] = -np.inf
    return pairs


def _match_nodes(
    host: NodeClass,
    holes: list[list[tuple[int, _Cards]]],
    tenants: dict[str, list[tuple[int, _Cards, str]]],
    classes: int,
) -> list[_Target]:
    """A target with no name is to be bought."""
    had = _counts([[pod for pod, *_ in tenants[name]] for name in host.nodes], classes)
    wanted = _counts([[pod for pod, _ in each] for each in holes], classes)
    pairs = _pairs(_common(wanted, had) + 0.5 * had.sum(axis=1))
    names = [host.nodes[pairs[n]] if n in pairs else "" for n in range(len(holes))]
    return [_Target(n, host, each, tenants[n]) for n, each in zip(names, holes, strict=True)]


def _match_cards(target: _Target) -> None:
    """Reorder the node's planned cards, among those that have the same room."""
    cards = target.host.cards
    if not target.tenants or not len(cards):
        return
    wanted, had = [Counter[int]() for _ in cards], [Counter[int]() for _ in cards]
    for pod, on in target.holes:
        for card in on:
            wanted[card][pod] += 1
    for pod, on, _ in target.tenants:
        for card in on:
            had[card][pod] += 1
    scores = np.array([[(a & b).total() - 1e-3 * b.total() for b in had] for a in wanted])
    pairs = _pairs(np.where((cards[:, None] == cards).all(axis=2), scores, -1e9))
    target.holes = [(pod, tuple(sorted(map(pairs.__getitem__, on)))) for pod, on in target.holes]


def _swap_cards(host: NodeClass, targets: list[_Target], rivals: Ints) -> None:
    """Exchange two cards' planned pods wherever more pods then stay, and both hosts have room."""
    places, plans, today = [], [], []
    for number, target in enumerate(targets):
        tied = {c for pod, on in target.holes if len(on) > 1 or rivals[pod] for c in on}
        for card in range(len(host.cards)):
            if card not in tied and (host.cards[card] == host.full).all():
                places.append((number, card))
                plans.append(tuple(sorted(pod for pod, on in target.holes if on == (card,))))
                today.append([pod for pod, on, _ in target.tenants if on == (card,)])
    if not any(today):
        return
    distinct = {plan: n for n, plan in enumerate(dict.fromkeys(plans))}
    contents = _counts([list(plan) for plan in distinct], len(rivals))
    kept = _common(_counts(today, len(rivals)), contents).astype(np.int16)
    by_plan, needs = np.ascontiguousarray(kept.T), contents @ host.needs
    plan_of, node_of = np.array([distinct[p] for p in plans]), np.array([n for n, _ in places])
    free = np.array([host.room - host.needs[[p for p, _ in t.holes]].sum(axis=0) for t in targets])
    now = kept[np.arange(len(places)), plan_of]
    for _ in range(_SWAP_PASSES):
        for a in (now < kept.max(axis=1)).nonzero()[0].tolist():
            gains = kept[a][plan_of] + by_plan[plan_of[a]] - now - now[a]
            others = (gains > 0).nonzero()[0]
            change = needs[plan_of[others]] - needs[plan_of[a]]
            fit = ((change <= free[node_of[a]]) & (-change <= free[node_of[others]])).all(axis=1)
            if len(others := others[fit | (node_of[others] == node_of[a])]):
                b = int(others[gains[others].argmax()])
                free[node_of[a]] -= needs[plan_of[b]] - needs[plan_of[a]]
                free[node_of[b]] += needs[plan_of[b]] - needs[plan_of[a]]
                plan_of[[a, b]] = plan_of[[b, a]]
                now[[a, b]] = kept[[a, b], plan_of[[a, b]]]
    listed = list(distinct)
    for (number, card), plan in zip(places, plan_of.tolist(), strict=True):
        holes = [hole for hole in targets[number].holes if hole[1] != (card,)]
        targets[number].holes = holes + [(pod, (card,)) for pod in listed[plan]]


class _Room:
    """What a target would have free with all its holes filled."""

    def __init__(self, target: _Target, rivals: Ints) -> None:
        self.target, self._rivals = target, rivals
        self._host: Floats = target.host.room.copy()
        self._cards: Ints = target.host.cards.copy()
        self._groups = Counter[int]()
        for pod, on in target.holes:
            self.take(pod, on)

    def take(self, pod: int, on: _Cards, number: int = 1) -> None:
        self._host -= number * self.target.host.needs[pod]
        for card in on:
            self._cards[card] -= number * self.target.host.takes[pod]
        self._groups[self._rivals[pod]] += number

    def fits(self, pod: int, on: _Cards, instead: int | None = None) -> bool:
        """Whether it has room for the pod, if need be in the place of one of another class."""
        host = self.target.host
        needs, takes, rivals = host.needs[pod], host.takes[pod], self._groups[self._rivals[pod]]
        if instead is not None:
            needs, takes = needs - host.needs[instead], takes - host.takes[instead]
        return (
            len(on) == host.spans[pod]
            and host.most[pod] > (rivals if self._rivals[pod] else 0)
            and all((takes <= self._cards[card]).all() for card in on)
            and bool((needs <= self._host).all())
        )


def _assignments(model: Model, targets: list[_Target]) -> list[tuple[list[str], list[Slot]]]:
    """A pod stays if a hole of its class is under it, or can be brought there by one exchange."""
    holes: list[Counter[tuple[_Room, _Cards]]] = [Counter() for _ in model.members]
    under: dict[tuple[_Room, _Cards], Counter[int]] = defaultdict(Counter)
    staying, unsure = set(), []

    def change(pod: int, place: tuple[_Room, _Cards], number: int) -> None:
        under[place][pod] += number
        holes[pod][place] += number
        if not holes[pod][place]:
            del holes[pod][place], under[place][pod]

    for target in targets:
        room = _Room(target, model.rivals)
        for pod, on in target.holes:
            change(pod, (room, on), 1)
        for pod, on, uid in target.tenants:
            if under[room, on][pod]:
                change(pod, (room, on), -1)
                staying.add(uid)
            else:
                unsure.append((pod, (room, on), uid))
    for pod, place, uid in unsure * 2:
        if uid in staying or not holes[pod]:
            continue
        (room, on), others = place, list(holes[pod])[:_HOLES_TRIED]
        options: list[tuple[int | None, tuple[_Room, _Cards]]] = []
        if under[place][pod] or room.fits(pod, on):
            options.append((None, place if under[place][pod] else others[0]))
        rivals = [each for each in under[place] if room.fits(pod, on, each)]
        swaps = (
            (r, o) for r in rivals for o in others if o[0] is not room and o[0].fits(r, o[1], pod)
        )
        if option := options[0] if options else next(swaps, None):
            instead, other = option
            change(pod, other, -1)
            other[0].take(pod, other[1], -1)
            room.take(pod, on)
            staying.add(uid)
            if instead is not None:
                change(instead, place, -1)
                room.take(instead, on, -1)
                change(instead, other, 1)
                other[0].take(instead, other[1])
    return [
        (
            [uid for uid in members if uid not in staying],
            [
                Slot(room.target.name, tuple(model.positions[room.target.name][c] for c in on))
                for room, on in places.elements()
            ],
        )
        for members, places in zip(model.members, holes, strict=True)
    ]
