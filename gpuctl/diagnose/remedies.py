"""Smaller requests that would fit. Each one has been tried."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.inventory import GPUCTL
from gpuctl.core.model.request import Ask, CardFilter, Request, Shape
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.quantity import MIB
from gpuctl.text import counted

Try = Callable[[Request], object]


def smaller_requests(ledger: Ledger, request: Request, attempt: Try) -> Iterator[Json]:
    """Each changes one thing, and by as little as possible."""
    shape = request.shape

    def node_for(changed: Shape) -> str | None:
        outcome = attempt(replace(request, shape=changed))
        return outcome.node if isinstance(outcome, Placement) else None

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
            for profile in _profiles_below(ledger, ask):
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
    if shape.cards != CardFilter() and (node := node_for(replace(shape, cards=CardFilter()))):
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


def _profiles_below(ledger: Ledger, ask: Ask) -> list[str]:
    cards = (card for node in ledger.nodes() for card in node.cards)
    sizes = {p.name: p.memory_mib for card in cards if card.mig for p in card.mig.profiles}
    limit_mib = sizes.get(ask.mig or "", float("inf"))
    smaller = [name for name in sizes if sizes[name] < limit_mib and name.endswith("gb")]
    return sorted(smaller, key=lambda name: -sizes[name])
