"""Placing a pod on a node, and perhaps on cards, that someone else has chosen."""

from collections.abc import Collection

from msgspec.structs import replace

from gpuctl.core.allocator.assignment import Assigner, needs_search
from gpuctl.core.allocator.preference import share
from gpuctl.core.ledger.card_fit import card_fits
from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model import constraints
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import HostNeeds, Request


def place_on(books: NodeState, request: Request, uuids: Collection[str] = ()) -> Placement | None:
    """Costs the same in a cluster of any size. The caller asks `Rules` about other pods."""
    node, shape, rules = books.node, request.shape, request.constraints
    if node is None or not _host_has_room(node, books, shape.host):
        return None
    if rules is not None and (rules.gates or constraints.check(rules, node)[0] is not Code.FITS):
        return None
    if not shape.needs_gpu:
        return Placement(node.name)
    asks, accepted = shape.asks_on(node.system), shape.cards
    if not (asks and node.cards and node.cards_ready) or books.unsettled:
        return None
    if uuids:
        if not all(map(accepted.accepts_uuid, uuids)):
            return None
        if not (needs_search(asks) or asks[0].mig or accepted.nvlink) and asks[0].count == len(
            uuids
        ):
            cards = [card for card in node.cards if card.uuid in uuids]
            codes = [card_fits(card, books.use(card.uuid), asks[0], accepted) for card in cards]
            fits = codes == [Code.FITS] * len(uuids)
            return Placement(node.name, tuple(share(asks[0], c) for c in cards)) if fits else None
        accepted = replace(accepted, uuids=tuple(uuids))
    grants = Assigner(asks, accepted).assign(books, WorkBudget())
    return Placement(node.name, grants) if grants else None


def _host_has_room(node: Node, books: NodeState, host: HostNeeds) -> bool:
    """As in kube-scheduler, a resource that the pod does not ask for is not looked at."""
    other = node.other_resources
    return (
        len(books.bookings) + host.pods <= node.max_pods
        and (not host.cpu_milli or books.cpu_milli + host.cpu_milli <= node.cpu_milli)
        and (not host.memory_bytes or books.memory_bytes + host.memory_bytes <= node.memory_bytes)
        and (other is None or all(books.other[k] + n <= other.get(k, 0) for k, n in host.other))
    )
