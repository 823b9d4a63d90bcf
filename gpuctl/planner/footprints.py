"""What pods take and nodes have, as vectors.

MIG slices are counted over a whole node, like its CPU, and the allocator finds their places.
"""

import functools
from collections import Counter
from collections.abc import Hashable

import numpy as np
from msgspec.structs import replace

from gpuctl.core.ledger.arrays import Bools, Floats, Ints
from gpuctl.core.ledger.card_fit import Kind, card_in_service, kind_fits
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import mig
from gpuctl.core.model.booking import peak
from gpuctl.core.model.inventory import FULL_COMPUTE, UNLIMITED, Card, Node
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Ask, CardFilter, Shape, leading

_SLICE_SPAN, _SLICE_COMPUTE = "memory slices", "compute slices"
_HOST = ("cpu", "memory", "pods")


def amounts(shape: Shape) -> tuple[float, ...]:
    """What may be blurred: a share's MiB and percent, CPU and host memory."""
    ask = shape.asks[0] if _is_share(shape) else Ask(compute=0)
    return ask.memory_mib or 0, ask.compute, shape.host.cpu_milli, shape.host.memory_bytes


def supply(node: Node) -> tuple[float, ...]:
    memory_mib = sum(card.memory_mib for card in node.cards)
    return memory_mib, FULL_COMPUTE * len(node.cards), node.cpu_milli, node.memory_bytes


def rest(shape: Shape) -> Hashable:
    """All but `amounts`."""
    others = shape.cards, tuple(name for name, _ in shape.host.other)
    if _is_share(shape):
        systems = tuple(system for system, _ in shape.foreign)
        return others, systems, shape.asks[0].count, shape.asks[0].memory_mib is None
    every = (("", shape.asks), *shape.foreign)
    return others, *((s, *(replace(ask, container="") for ask in asks)) for s, asks in every)


def _is_share(shape: Shape) -> bool:
    return len(shape.asks) == 1 and not (shape.asks[0].exclusive or shape.asks[0].mig)


def likeness(node: Node) -> Hashable:
    return node.system, frozenset(Counter(map(Kind.of, node.cards)).items())


def _usual(node: Node) -> Card | None:
    """The commonest of its cards that are not in MIG mode."""
    plain = [card for card in node.cards if card.mig is None]
    counts = Counter((card.model, card.memory_mib) for card in plain)
    return max(plain, key=lambda c: (counts[c.model, c.memory_mib], c.slots), default=None)


def free_cards(books: NodeState, *, strict: bool) -> tuple[Ints, Ints, list[int]]:
    """`NodeClass.cards`, `NodeClass.full`, and the position of each card."""
    node = books.node
    assert node is not None
    usual, found = _usual(node), []
    if usual is None:
        return np.zeros((0, 3), np.int64), np.ones(3, np.int64), []
    full = usual.memory_mib, FULL_COMPUTE, max(c.slots for c in node.cards if c.mig is None)
    for position, card in enumerate(node.cards):
        use, is_usual = (
            books.use(card.uuid),
            (card.model, card.memory_mib) == (usual.model, full[0]),
        )
        if card.mig is not None or use.is_taken(card):
            continue
        if not strict:
            found.append((full, position))
        elif is_usual and card_in_service(card) and node.cards_ready and not books.unsettled:
            slots = card.slots - use.slots - (1 if card.foreign_memory_mib else 0)
            free_mib = full[0] - card.foreign_memory_mib - use.memory_mib
            found.append(((free_mib, FULL_COMPUTE - use.compute, slots), position))
    found = sorted(each for each in found if min(each[0]) >= 0 and each[0][2])
    cards = np.array([free for free, _ in found], np.int64).reshape(-1, 3)
    return cards, np.array(full, np.int64), [position for _, position in found]


class Footprints:
    """Of classes of pods. A class counts as its largest shape if `strict`, else its smallest."""

    def __init__(self, classes: list[list[Shape]], *, strict: bool) -> None:
        self._classes, self._strict = classes, strict
        shapes = [shape for each in classes for shape in each]
        self._others = sorted({name for shape in shapes for name, _ in shape.host.other})
        every = (a for s in shapes for _, asks in (("", s.asks), *s.foreign) for a in asks)
        profiles = sorted({ask.mig for ask in every if ask.mig})
        self._slices = [_SLICE_SPAN, _SLICE_COMPUTE, *profiles] if profiles else []
        self._known: dict[Hashable, tuple[Bools, Floats, Ints, Ints]] = {}
        self._hosts = [
            np.array(
                [
                    (
                        s.host.cpu_milli,
                        s.host.memory_bytes,
                        s.host.pods,
                        *map(Counter(dict(s.host.other)).__getitem__, self._others),
                    )
                    for s in each
                ],
                float,
            )
            for each in classes
        ]

    def room(self, books: NodeState) -> Floats:
        node = books.node
        assert node is not None
        other = node.other_resources
        free = [
            node.cpu_milli - books.cpu_milli,
            node.memory_bytes - books.memory_bytes,
            node.max_pods - len(books.bookings),
            *(
                UNLIMITED if other is None else other.get(n, 0) - books.other[n]
                for n in self._others
            ),
        ]
        slices = Counter[str]()
        for card in node.cards if self._slices else ():
            if card.mig and (card_in_service(card) or not self._strict):
                used, profiles = books.use(card.uuid).used_slices(card), card.mig.profiles
                span = max((start + p.size for p in profiles for start in p.starts), default=0)
                slices[_SLICE_SPAN] += span - sum(each.size for each in used)
                slices[_SLICE_COMPUTE] += FULL_COMPUTE - books.use(card.uuid).compute
                for name in self._slices[2:]:
                    named = (p for p in profiles if name in (p.name, "auto"))
                    slices[name] += sum(mig.capacity(p, used) for p in named)
        return np.array([*free, *map(slices.__getitem__, self._slices)], float).clip(0)

    def on(self, node: Node, full: Ints) -> tuple[Bools, Floats, Ints, Ints]:
        """Whether its cards suit each class, and `NodeClass.needs`, `takes` and `spans`."""
        if (key := (likeness(node), full.tobytes())) not in self._known:
            usual, pick = _usual(node), np.max if self._strict else np.min
            cards = (c for c in node.cards if c.mig or c is usual or not self._strict)
            kinds = frozenset(replace(Kind.of(card), in_service=True) for card in cards)
            fits, rows = [], []
            for shapes, host in zip(self._classes, self._hosts, strict=True):
                found = [
                    self._on_cards(s, node.system, kinds, tuple(full.tolist())) for s in shapes
                ]
                fitting = [each for each in found if each is not None]
                fits.append(len(fitting) == len(found) if self._strict else bool(fitting))
                blank = [[0] * (4 + len(self._slices))]
                rows.append([*pick(host, axis=0), *pick(np.array(fitting or blank), axis=0)])
            start = len(_HOST) + len(self._others)
            table = np.array(rows, float).reshape(-1, start + 4 + len(self._slices))
            needs = np.hstack([table[:, :start], table[:, start + 4 :]])
            on_cards = table[:, start : start + 4].astype(np.int64)
            self._known[key] = np.array(fits, np.bool_), needs, on_cards[:, 1:], on_cards[:, 0]
        return self._known[key]

    def _on_cards(
        self, shape: Shape, system: str, kinds: frozenset[Kind], full: tuple[int, ...]
    ) -> list[int] | None:
        """Its span, what it takes of each card, and its slices. None if no card suits it."""
        asks, slices = shape.asks_on(system), Counter[str]()
        if shape.needs_gpu and not asks:
            return None
        counted = asks if self._strict or not asks else (leading(asks),)
        shares = []
        for ask in counted:
            if (taken := _taken(ask, shape.cards, kinds, full)) is None:
                return None
            if ask.mig is None:
                shares.append((ask, taken))
            else:
                slices.update({_SLICE_SPAN: taken[0] * ask.count, ask.mig: ask.count})
                slices[_SLICE_COMPUTE] += taken[1] * ask.count
        return [*self._together(shares, full), *map(slices.__getitem__, self._slices)]

    def _together(
        self, shares: list[tuple[Ask, tuple[int, ...]]], full: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Several containers count as one share if one card holds them, and else as whole cards."""
        if not shares:
            return 0, 0, 0, 0
        ask, taken = shares[0]
        if len(shares) == 1 and (ask.distinct or not self._strict):
            return ask.count if ask.distinct else 1, *taken
        summed = [peak([(a.role, t[n] * a.count) for a, t in shares]) for n in range(3)]
        stack = all(a.count == 1 or not a.distinct for a, _ in shares)
        if stack and all(each <= most for each, most in zip(summed, full, strict=True)):
            return 1, *summed
        return peak([(a.role, a.count) for a, _ in shares]), *full


@functools.lru_cache(maxsize=65_536)
def _taken(
    ask: Ask, accepted: CardFilter, kinds: frozenset[Kind], full: tuple[int, ...]
) -> tuple[int, ...] | None:
    """The least that one share takes of a `full` card, or one slice of its card's slices."""
    options: list[tuple[int, ...]] = []
    for kind in kinds:
        code, wanted_mib = kind_fits(kind, ask, accepted)
        if code is not Code.FITS:
            continue
        if kind.mig and (profile := mig.profile_for(kind.mig, ask)):
            options.append((profile.size, kind.mig.compute_of(profile), 0))
        elif ask.exclusive:
            options.append(full)
        else:
            options.append((wanted_mib * full[0] // max(kind.memory_mib, 1), ask.compute, 1))
    return tuple(map(min, zip(*options, strict=True))) if options else None
