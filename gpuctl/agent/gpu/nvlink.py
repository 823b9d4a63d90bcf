"""From each card's view of its NVLinks to the matrix that ``nvidia-smi topo -m`` prints."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct

from gpuctl.hardware.matrix import Links

log = logging.getLogger(__name__)

# Two GPUs on one board (level 0) are behind that board's own bridge.
_PCIE_WORDS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE"}


class Ports(Struct):
    """Where one card's active NVLinks end."""

    bus_id: str
    to_cards: Counter[str]
    to_others: Counter[str]
    """Switches, and ends that an old driver or a VM cannot identify, which count as switches
    unless their address is a card's."""


def link_matrix(
    ports: Sequence[Ports | None],
    pcie_level: Callable[[int, int], int | None],
    nvlink_works: Callable[[int, int], bool],
    warned: set[object],
) -> Links:
    """The link between each pair of cards.

    `ports` is None for a card that does not answer, which then counts as far from all. `warned`
    is kept between calls, so that an oddity is logged once.
    """

    bus_ids = {each.bus_id for each in ports if each}

    def direct(source: Ports, target: Ports) -> int:
        return source.to_cards[target.bus_id] + source.to_others[target.bus_id]

    def switched(source: Ports) -> int:
        return sum(count for end, count in source.to_others.items() if end not in bus_ids)

    def between(a: int, b: int) -> str:
        one, other = ports[a], ports[b]
        if one is None or other is None:
            return "SYS"
        there, back = direct(one, other), direct(other, one)
        if there != back and (a, b, there, back) not in warned:
            warned.add((a, b, there, back))
            log.warning(
                "NVLinks differ by direction, using the fewer cards=%d,%d links=%d,%d",
                *(a, b, there, back),
            )
        count = min(there, back) + min(switched(one), switched(other))
        if count and nvlink_works(a, b) and nvlink_works(b, a):
            return f"NV{count}"
        levels = [level for level in (pcie_level(a, b), pcie_level(b, a)) if level is not None]
        return _PCIE_WORDS.get(max(levels), "SYS") if levels else "SYS"

    span = range(len(ports))
    words = {(a, b): between(a, b) for a in span for b in span if a < b}
    return tuple(tuple(words.get((min(a, b), max(a, b)), "X") for b in span) for a in span)
