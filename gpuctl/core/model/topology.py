"""Which of a node's free cards to take. Sets of cards are bit masks over their positions."""

import functools
import re
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuctl.core.model.inventory import Node

_PCIE_CLOSENESS = {"SYS": 0, "SOC": 0, "NODE": 1, "PHB": 2, "PXB": 3, "PIX": 4}
_CLOSEST = 5  # `NV#` hides a pair's PCIe level, and makes it irrelevant
_NVLINK = re.compile(r"NV([1-9][0-9]?)")

EXACT_CARDS = 16
"""Up to this many cards every subset is scored, once. Larger nodes get a greedy search."""
MAX_CARDS = 32
"""The links of a larger node are ignored."""

JOINED, PARTLY_LINKED, UNLINKED = range(3)
"""How NVLink serves a set: it reaches every card, some pairs, or none."""


class Link(NamedTuple):
    """A pair of cards. Larger is better."""

    nvlinks: int
    closeness: int
    same_numa: bool


def strength(word: str) -> tuple[int, int]:
    """NVLinks and PCIe closeness of a word of ``nvidia-smi topo -m``. Unknown is weakest."""
    if match := _NVLINK.fullmatch(word):
        return int(match[1]), _CLOSEST
    return 0, _PCIE_CLOSENESS.get(word, 0)


def of(node: Node) -> "Topology | None":
    """A node's topology.

    None if nothing is known that tells one pair of the node's cards from another.
    """
    numa = tuple(card.numa_node for card in node.cards)
    if not 2 <= len(numa) <= MAX_CARDS or not (node.links or len(set(numa)) > 1):
        return None
    return _shared(node.links, numa)


@functools.lru_cache(maxsize=256)
def _shared(links: tuple[tuple[str, ...], ...], numa: tuple[int | None, ...]) -> "Topology":
    return Topology(links, numa)


def positions(cards: int) -> list[int]:
    return [i for i in range(cards.bit_length()) if cards >> i & 1]


def mask(cards: Iterable[int]) -> int:
    return sum(1 << position for position in cards)


class Topology:
    """One pattern of links. Nodes of the same make share it, and so its cached answers."""

    def __init__(self, words: tuple[tuple[str, ...], ...], numa: tuple[int | None, ...]) -> None:
        self.size = len(numa)
        cards = range(self.size)

        def link(a: int, b: int) -> Link:
            # Links that differ by direction count as the weaker one.
            weaker = min(strength(words[a][b]), strength(words[b][a])) if words else (0, 0)
            return Link(*weaker, numa[a] is not None and numa[a] == numa[b])

        self._links = [[link(a, b) for b in cards] for a in cards]
        self._levels = sorted({self._links[a][b] for a, b in combinations(cards, 2)}, reverse=True)
        self._nvlink_peers = [self._peers(a, Link(1, 0, False)) for a in cards]
        self.best_set = functools.lru_cache(maxsize=1 << 14)(self._best_set)
        self.loneliest = functools.lru_cache(maxsize=1 << 14)(self._loneliest)

    def _peers(self, a: int, level: Link) -> int:
        return sum(1 << b for b in range(self.size) if b != a and self._links[a][b] >= level)

    def _loneliest(self, free: int) -> tuple[int, ...]:
        """The free cards, equally good, whose loss breaks least: those of the smallest group."""

        def company(a: int) -> tuple[int, ...]:
            peers = ((self._peers(a, level) & free).bit_count() for level in self._levels)
            return (*peers, *(-worth for worth in self._worth(free & ~(1 << a))))

        ranks = {a: company(a) for a in positions(free)}
        least = min(ranks.values())
        return tuple(a for a, rank in ranks.items() if rank == least)

    def breaks_group(self, free: int) -> bool:
        """Whether even the best single card comes out of an NVLink group that is wholly free."""
        peers = self._nvlink_peers[self.loneliest(free)[0]]
        return peers != 0 and peers & free == peers

    def linkage(self, chosen: int) -> int:
        reached = chosen & -chosen
        for _ in range(chosen.bit_count()):
            for a in positions(reached):
                reached |= self._nvlink_peers[a] & chosen
        if reached == chosen:
            return JOINED
        linked = any(self._nvlink_peers[a] & chosen for a in positions(chosen))
        return PARTLY_LINKED if linked else UNLINKED

    def _best_set(self, free: int, count: int, joined_only: bool) -> int:
        """The best-linked `count` of the free cards, or 0 if there is no such set.

        Most NVLinks, then closest PCIe (worst pair, then all pairs), then one NUMA node, then
        what it leaves behind.
        """
        if free.bit_count() < count:
            return 0
        if self.size > EXACT_CARDS:
            return self._grown_set(free, count, joined_only)
        subsets = self._subsets
        sets = subsets.of_size[count]
        sets = sets[(sets & ~free) == 0]
        if joined_only:
            sets = sets[subsets.joined[sets]]
        if not len(sets):
            return 0
        sets = sets[subsets.score[sets] == subsets.score[sets].max()]
        for worth in subsets.worth:
            left = worth[free & ~sets]
            sets = sets[left == left.max()]
        return int(sets[0])

    def _grown_set(self, free: int, count: int, joined_only: bool) -> int:
        def score(chosen: int) -> tuple[int, ...]:
            pairs = [self._links[a][b] for a, b in combinations(positions(chosen), 2)]
            return tuple(sum(each) for each in zip(*pairs, strict=True))

        def grow(seed: int) -> int:
            chosen = 1 << seed
            pull = {a: np.array(self._links[seed][a]) for a in positions(free & ~chosen)}
            while chosen.bit_count() < count:
                added = max(pull, key=lambda a: pull[a].tolist())
                chosen |= 1 << added
                pull = {a: p + self._links[added][a] for a, p in pull.items() if a != added}
            return chosen

        sets = [grow(seed) for seed in positions(free)]
        allowed = (s for s in sets if not joined_only or self.linkage(s) == JOINED)
        return max(allowed, key=score, default=0)

    def _worth(self, free: int) -> list[int]:
        return [] if self.size > EXACT_CARDS else [int(w[free]) for w in self._subsets.worth]

    @functools.cached_property
    def _subsets(self) -> "_Subsets":
        return _Subsets(self._links, self._nvlink_peers)


class _Subsets:
    """Tables over every subset of the cards, each built by adding one card at a time."""

    def __init__(self, links: list[list[Link]], nvlink_peers: list[int]) -> None:
        size = len(links)
        masks = np.arange(1 << size)
        total, worst, reach = np.zeros(1, np.int64), np.array([_CLOSEST]), np.zeros(1, np.int64)
        for a in range(size):
            added, added_worst = np.zeros(1, np.int64), np.array([_CLOSEST])
            for link in links[a][:a]:
                # Fields of one integer, wide enough for 120 pairs; `worst` takes bits 20 to 22.
                pair = link.nvlinks << 24 | link.closeness << 8 | link.same_numa
                added = np.concatenate([added, added + pair])
                added_worst = np.concatenate([added_worst, np.minimum(added_worst, link.closeness)])
            total = np.concatenate([total, total + added])
            worst = np.concatenate([worst, np.minimum(worst, added_worst)])
            reach = np.concatenate([reach, reach | nvlink_peers[a]])
        self.score = total | worst << 20
        counts = np.bitwise_count(masks)
        self.of_size = [masks[counts == count] for count in range(size + 1)]
        reached = masks & -masks
        for _ in range(size):
            reached = (reached | reach[reached]) & masks
        self.joined = reached == masks
        # What a set of free cards is worth: its best group of each usual size, then all its links.
        usual = [count for count in (8, 4, 2) if count < size]
        self.worth = [_best_within(np.where(counts == n, self.score, 0), size) for n in usual]
        self.worth.append(total)


def _best_within(values: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """For each set, the largest value among its subsets."""
    for bit in range(size):
        halves = values.reshape(-1, 2, 1 << bit)
        np.maximum(halves[:, 1], halves[:, 0], out=halves[:, 1])
    return values
