"""The last few nodes, where rounding costs most, by branch and bound.

There are far fewer ways to fill a card than a node. So the patterns that are known are cut into
*blocks* of cards, a programme counts the blocks, and those are then dealt out to nodes.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.core.model.budget import WorkBudget
from gpuctl.planner.bound import Counts, penalty
from gpuctl.planner.filling import Filled, Pattern
from gpuctl.planner.market import Cap
from gpuctl.planner.model import Model, NodeClass
from gpuctl.planner.programme import Programme

_MOST_BLOCKS, _SEARCH_NODES = 500, 50

_Block = tuple[int, Pattern]
"""How many cards it takes, and its pods."""


def _blocks(host: NodeClass, pattern: Pattern) -> Iterator[_Block]:
    """Cards that share a pod stay together. So does a node whose cards differ."""
    yield from ((0, (entry,)) for entry in pattern if entry[1] < 0)
    on_cards = sorted((card, pod) for pod, card in pattern if card >= 0)
    if on_cards and (host.cards != host.full).any():
        yield len(host.cards), tuple((pod, card) for card, pod in on_cards)
        return
    start, end, block = 0, 0, list[tuple[int, int]]()
    for card, pod in on_cards:
        if card >= end:
            yield from [(end - start, tuple(block))] if block else []
            start, block = card, []
        end = max(end, card + int(host.spans[pod]))
        block.append((pod, card - start))
    yield from [(end - start, tuple(block))] if block else []


def finish(
    model: Model,
    caps: Mapping[Cap, float],
    used: Counter[int],
    left: Ints,
    patterns: Iterable[Filled],
    budget: WorkBudget,
    *,
    cut: bool,
) -> list[Filled]:
    """Nodes for the pods that are `left`, beside those `used`. The best `patterns` come first.

    Unless they are `cut`, each is one block. That is weaker, but exact where CPU binds.
    """
    known: dict[tuple[int, _Block], None] = {}
    for number, pattern in patterns:
        host = model.hosts[number]
        blocks = _blocks(host, pattern) if cut else [(max(len(host.cards), 1), pattern)]
        known |= {(number, block): None for block in blocks if len(known) < _MOST_BLOCKS}
    for number, host in enumerate(model.hosts if cut else ()):
        if (host.cards != host.full).any():
            continue
        for pod in np.flatnonzero(left * host.most).tolist():
            known[number, (int(host.spans[pod]), ((pod, 0 if host.spans[pod] else -1),))] = None
    programme = Programme(budget)
    for number in left.tolist():
        programme.column(penalty(model), {programme.row(least=number): 1})
    counts, rows = Counts(programme, model.hosts, caps), []
    for number, host in enumerate(model.hosts):
        rows.append([programme.row(most=-used[number]) for _ in range(1 + len(host.room))])
        counts.add(dict.fromkeys(rows[-1], -1))
    first = programme.columns
    for number, (span, pods) in known:
        parts = zip(rows[number], _parts(model.hosts[number], (span, pods)), strict=True)
        terms = {row: max(part, 1e-4) for row, part in parts if part > 1e-9}
        programme.column(0, {**Counter(pod for pod, _ in pods), **terms})
    nodes = (column for columns in counts.columns for column in columns)
    programme.solve_whole([*nodes, *range(first, programme.columns)], _SEARCH_NODES)
    if programme.cost == math.inf:
        return []
    numbers = np.round(programme.values).astype(np.int64)
    chosen = [key for key, n in zip(known, numbers[first:], strict=True) for _ in range(n)]
    return [
        (number, pattern)
        for number, host in enumerate(model.hosts)
        for pattern in _dealt(
            host,
            model.rivals,
            [block for each, block in chosen if each == number],
            numbers[counts.columns[number]].sum() - used[number],
        )
    ]


def _parts(host: NodeClass, block: _Block) -> Floats:
    """Of a node's cards, and of each of its other resources."""
    needs = host.needs[[pod for pod, _ in block[1]]].sum(axis=0) / np.maximum(host.room, 1)
    return np.array([block[0] / max(len(host.cards), 1), *needs])


@dataclass
class _Node:
    taken: Floats
    cards: int = 0
    pods: list[tuple[int, int]] = field(default_factory=list)


def _dealt(host: NodeClass, rivals: Ints, blocks: list[_Block], count: int) -> list[Pattern]:
    """The widest and hungriest block goes to the roomiest node. One that fits none is lost."""
    nodes = [_Node(np.zeros(1 + len(host.room))) for _ in range(count)]
    sized = [(block, _parts(host, block)) for block in blocks]

    def takes(node: _Node, pods: Pattern, parts: Floats) -> bool:
        groups = Counter(rivals[pod] for pod, _ in (*node.pods, *pods))
        apart = all(groups[rivals[pod]] <= host.most[pod] for pod, _ in pods if rivals[pod])
        return apart and bool((node.taken + parts <= 1 + 1e-9).all())

    for (span, pods), parts in sorted(sized, key=lambda each: (-each[0][0], -each[1][1:].max())):
        if roomy := [node for node in nodes if takes(node, pods, parts)]:
            node = min(
                roomy, key=lambda n: (-n.cards if span > 1 else 0, (n.taken + parts)[1:].max())
            )
            node.pods += [(pod, card + node.cards if card >= 0 else card) for pod, card in pods]
            node.taken, node.cards = node.taken + parts, node.cards + span
    return [tuple(node.pods) for node in nodes if node.pods]
