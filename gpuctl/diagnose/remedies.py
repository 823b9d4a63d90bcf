"""Smaller requests that would fit. Each one has been tried."""

import math
import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.inventory import GPUCTL
from gpuctl.core.model.request import AUTO_PROFILE, Ask, CardFilter, Request, Shape
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.quantity import MIB
from gpuctl.text import counted

Try = Callable[[Request], str | None]
"""The node that would take a request, if any would."""


def smaller_requests(ledger: Ledger, request: Request, attempt: Try) -> Iterator[Json]:
    """Each changes one thing, and by as little as possible."""
    shape = request.shape

    def node_for(changed: Shape) -> str | None:
        return attempt(replace(request, shape=changed))

    def largest(most: int, shaped: Callable[[int], Shape]) -> tuple[int, str] | None:
        found, low = None, 1
        while low <= most:
            middle = (low + most) // 2
            if node := node_for(shaped(middle)):
                found, low = (middle, node), middle + 1
            else:
                most = middle - 1
        return found

    def remedy(change: str, node: str, limits: Json | None = None) -> Json:
        host = ledger.node(node)
        own = limits and not shape.foreign and host and host.system == GPUCTL
        return {"change": change, "node": node, "limits": limits if own else None}

    for ask in shape.asks:
        whose = f" for {ask.container}" if len(shape.asks) > 1 else ""

        def edited(container: str = ask.container, **fields: object) -> Shape:
            return _edit(shape, container, fields)

        if found := largest(ask.count - 1, lambda n: edited(count=n)):
            change = f"ask for {counted(found[0], 'GPU')}{whose}, not {ask.count}"
            yield remedy(change, found[1], _limits(replace(ask, count=found[0])))
        if ask.mig is not None:
            for profile in _other_profiles(ledger, ask):
                if node := node_for(edited(mig=profile, memory_mib=0, compute=0)):
                    yield remedy(f"ask for a {profile} slice{whose}", node)
                    break
        elif ask.memory_mib:
            if found := largest(ask.memory_mib - 1, lambda n: edited(memory_mib=n)):
                change = f"ask for {found[0]:,} MiB a card{whose}, not {ask.memory_mib:,}"
                yield remedy(change, found[1], _limits(replace(ask, memory_mib=found[0])))
            if found := largest(ask.compute - 1, lambda n: edited(compute=n)):
                change = f"ask for {found[0]} compute a card{whose}, not {ask.compute}"
                yield remedy(change, found[1], _limits(replace(ask, compute=found[0])))
        elif not shape.foreign and (
            found := largest(ask.compute - 1, lambda n: edited(compute=n, memory_percent=n))
        ):
            change = f"ask for {found[0]}% of a card{whose}, not {ask.compute}%"
            yield remedy(change, found[1], _limits(replace(ask, compute=found[0])))

    host = shape.host
    if found := largest(
        host.cpu_milli - 1, lambda n: replace(shape, host=replace(host, cpu_milli=n))
    ):
        yield remedy(f"request {found[0]}m of CPU, not {host.cpu_milli}m", found[1])
    host_mib = host.memory_bytes // MIB
    if found := largest(
        host_mib - 1, lambda n: replace(shape, host=replace(host, memory_bytes=n * MIB))
    ):
        yield remedy(f"request {found[0]}Mi of host memory, not {host_mib}Mi", found[1])
    any_card = CardFilter(no_claim=shape.cards.no_claim)
    if shape.cards != any_card and (node := node_for(replace(shape, cards=any_card))):
        yield remedy("drop the annotations that narrow its choice of cards", node)


def _edit(shape: Shape, container: str, fields: dict[str, object]) -> Shape:
    def edit(asks: tuple[Ask, ...]) -> tuple[Ask, ...]:
        return tuple(replace(a, **fields) if a.container == container else a for a in asks)

    foreign = tuple((system, edit(asks)) for system, asks in shape.foreign)
    return replace(shape, asks=edit(shape.asks), foreign=foreign)


def _limits(ask: Ask) -> Json:
    limits: Json = {names.GPU: ask.count}
    if ask.memory_mib:
        limits[names.MEMORY] = f"{ask.memory_mib * ask.count}Mi"
    if ask.compute and not ask.exclusive:
        limits[names.COMPUTE] = ask.compute * ask.count
    return limits


def _other_profiles(ledger: Ledger, ask: Ask) -> list[str]:
    """Nearest in size first. For a profile that no card has, those that cover it come first."""
    cards = (card for node in ledger.nodes() for card in node.cards)
    sizes = {p.name: p.memory_mib for card in cards if card.mig for p in card.mig.profiles}
    plain = sorted((name for name in sizes if name.endswith("gb")), key=lambda name: sizes[name])
    if ask.mig in sizes or ask.mig == AUTO_PROFILE:
        limit_mib = sizes.get(ask.mig, ask.memory_mib or math.inf)
        return [name for name in reversed(plain) if sizes[name] < limit_mib]
    covering = [name for name in plain if _gigabytes(name) >= _gigabytes(ask.mig or "")]
    return covering + [name for name in reversed(plain) if name not in covering]


def _gigabytes(profile: str) -> int:
    return int(found[1]) if (found := re.search(r"([0-9]+)gb", profile)) else 0
