"""The next moves that are worth making unasked: for a pod that waits, or to empty a whole node."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuctl.core.allocator.stranded import booked_share
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import Node
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.domains import largest_first
from gpuctl.scheduling.make_room import Rearrangement, make_room
from gpuctl.scheduling.moves import Move
from gpuctl.scheduling.plan import Workload
from gpuctl.scheduling.repack import repack, tenants
from gpuctl.scheduling.state import ClusterState

SPARE_PERCENT = 5
"""So many of the cards stay empty, or the next arrivals would buy the node back."""
AFTER_GROWTH_S = 600.0
"""For so long after a node was needed none is emptied, since demand is probably rising."""
_STEPS = 40_000


class Chore(Struct, frozen=True):
    """Moves, in their order, and what they are for: a node to empty, or pods that then fit."""

    moves: tuple[Move, ...]
    node: str = ""
    bookings: tuple[Booking, ...] = ()


def empty_a_node(
    state: ClusterState, kept: Mapping[str, str], most_moves: int, *, assumed_run: bool = False
) -> Chore | None:
    """A node whose few pods fit on others that are in use. `kept` is as in `repack`."""
    ledger = state.ledger
    pods = {node.name: len(tenants(state, node.name)) for node in ledger.nodes() if node.cards}
    in_use = [node for node in ledger.nodes() if pods.get(node.name)]
    shares = (booked_share(c, ledger.books(n.name).use(c.uuid)) for n in in_use for c in n.cards)
    spare = sum(len(node.cards) for node in in_use) * SPARE_PERCENT // 100
    if not in_use or sum(1 - each for each in shares) < spare + min(len(n.cards) for n in in_use):
        return None
    if _empty_cards(state, in_use, ()) < spare:
        return None
    fewest = sorted((pods[n.name], n.name) for n in in_use if n.name not in kept)
    for most in sorted({min(count, most_moves) for count, _ in fewest[:1]} | {most_moves}):
        crowded = {name: "too many pods" for count, name in fewest if count > most}
        found = repack(
            state,
            kept=crowded | dict(kept),
            cards=False,
            assumed_run=assumed_run,
            budget=WorkBudget(_STEPS),
            most=1,
        )
        if found.steps:
            break
    else:
        return None
    (step,) = found.steps
    staying = [node for node in in_use if node.name != step.node]
    return (
        Chore(step.moves, step.node) if _empty_cards(state, staying, step.moves) >= spare else None
    )


def _empty_cards(state: ClusterState, nodes: Iterable[Node], moves: Iterable[Move]) -> int:
    """On these nodes, once the moves have been made."""
    taken = {(move.after.node, grant.uuid) for move in moves for grant in move.after.grants}
    return sum(
        not state.ledger.books(node.name).use(card.uuid).charges
        and (node.name, card.uuid) not in taken
        for node in nodes
        for card in node.cards
    )


def make_way(
    state: ClusterState, workload: Workload, most_moves: int, *, assumed_run: bool = False
) -> Chore | None:
    """Moves after which a pod, or enough of a group, fits. No pod is moved twice."""
    ledger, budget = state.ledger, WorkBudget(_STEPS)
    smallest = sorted(workload.requests, key=largest_first, reverse=True)[: workload.least]
    moves: list[Move] = []
    bookings: list[Booking] = []
    with ledger.trial():
        for request in sorted(smallest, key=largest_first):
            if plan := admit(state, Workload((request,))):
                bookings += plan.bookings
            else:
                found = make_room(state, request, assumed_run=assumed_run, budget=budget)
                if not isinstance(found, Rearrangement):
                    return None
                moves += found.moves
                bookings.append(found.booking)
                for move in found.moves:
                    ledger.book(move.after)
            ledger.book(bookings[-1])
            if not len(moves) == len({move.before.uid for move in moves}) <= most_moves:
                return None
    return Chore(tuple(moves), "", tuple(bookings)) if moves else None
