"""Cards for a bound pod whose system does not record them. It holds them even if none is free."""

from collections.abc import Sequence

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import mig
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Card, MigSlice
from gpuctl.core.model.request import Ask, Role


def infer_grants(books: NodeState, asks: Sequence[Ask]) -> tuple[Grant, ...] | None:
    """The likeliest cards for a bound pod's asks. None if the node has none of the right kind."""
    grants: list[Grant] = []
    # Init containers come last here, because they reuse the others' devices.
    for ask in sorted(asks, key=lambda each: each.role is Role.INIT):
        for _ in range(ask.count):
            options = [
                option
                for card in (books.node.cards if books.node else ())
                for option in _options(books, card, ask, grants)
            ]
            if not options:
                return None
            grants.append(min(options, key=lambda option: option[0])[1])
    order = [ask.container for ask in asks]
    return tuple(sorted(grants, key=lambda grant: order.index(grant.container)))


def _options(
    books: NodeState, card: Card, ask: Ask, own: Sequence[Grant]
) -> list[tuple[tuple[int, ...], Grant]]:
    """Each way to use the card, ranked: free before taken, working before dead, then by load."""
    use, here = books.use(card.uuid), [grant for grant in own if grant.uuid == card.uuid]
    beside = [g for g in here if ask.role is not Role.INIT or g.container == ask.container]
    fresh = not (ask.role is Role.INIT and len(here) > len(beside))
    if ask.mig is None:
        if card.mig is not None:
            return []
        memory_mib = ask.memory_on(card.memory_mib)
        fits = (
            use.slots + len(beside) < card.slots
            and use.compute_room(card) >= ask.compute + sum(g.compute for g in beside)
            and use.free_memory_mib(card) >= memory_mib + sum(g.memory_mib for g in beside)
            and not (ask.distinct and any(g.container == ask.container for g in here))
        )
        grant = Grant(ask.container, card.uuid, memory_mib, ask.compute, None, ask.role)
        return [((not fits, not card.healthy, fresh, use.slots + len(beside)), grant)]
    profile = mig.profile_for(card.mig, ask) if card.mig else None
    if profile is None or card.mig is None:
        return []
    taken = [*use.slices, *(grant.mig for grant in beside if grant.mig)]
    options: list[tuple[tuple[int, ...], Grant]] = []
    for place in (MigSlice(profile.name, start, profile.size) for start in profile.starts):
        clashes = sum(bool(mig.span(place) & mig.span(each)) for each in taken)
        reused = ask.role is Role.INIT and any(grant.mig == place for grant in here)
        compute = card.mig.compute_of(profile)
        grant = Grant(ask.container, card.uuid, profile.memory_mib, compute, place, ask.role)
        options.append(((clashes, place in card.mig.occupied, not reused), grant))
    return options
