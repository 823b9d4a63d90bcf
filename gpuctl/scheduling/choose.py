"""One pod's cards: the allocator's choice, within its queue and away from its replicas."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from gpuctl.core.allocator.placement import Candidates, find, find_apart
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import WorkBudget
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Policy
from gpuctl.scheduling.costs import cost_by_model
from gpuctl.scheduling.quotas import Bound, without_models
from gpuctl.scheduling.state import ClusterState

MAX_REPLICAS_APART = 64
"""Beyond so many, one card's fault takes little of a service, and packing matters more."""

Shunned = Mapping[str, Collection[str]]
"""By node, the UUIDs of cards."""


def choose(
    state: ClusterState,
    request: Request,
    nodes: Candidates | None,
    excluded: Exclusions | None,
    *,
    bound: Bound = Bound.LIMIT,
    policy: Policy | None = None,
    shunned: Shunned | None = None,
    budget: WorkBudget | None = None,
) -> Placement | None:
    """The best place, on cards that its queue is guaranteed if there is one, and else borrowed.

    A `policy` that is given overrides both the pod's own and its wish to be apart.
    """
    keeps_apart = policy is None and bool(state.replicas.by_service)
    ledger, policy = state.ledger, policy or state.policies.for_request(request)

    def best(narrowed: Request) -> Placement | None:
        if shunned:
            return find_apart(ledger, narrowed, nodes, policy, shunned, excluded=excluded)
        found = find(ledger, narrowed, nodes, policy, excluded=excluded, budget=budget)
        if found and keeps_apart and (taken := _replicas_cards(state, request, found)):
            return find_apart(ledger, narrowed, nodes, policy, taken, excluded=excluded) or found
        return found

    if state.queues.of(request.namespace) is None:
        return best(request) if bound in (Bound.LIMIT, Bound.NONE) else None
    if bound in (Bound.CLAIM, Bound.GUARANTEE):
        return bounded(state, request, bound, best)
    return bounded(state, request, Bound.GUARANTEE, best) or bounded(state, request, bound, best)


def bounded(
    state: ClusterState,
    request: Request,
    bound: Bound,
    search: Callable[[Request], Placement | None],
) -> Placement | None:
    """Run a search on the models where the pod's queue has headroom."""
    narrowed = state.queues.within(request, bound)
    while narrowed is not None and (found := search(narrowed)) is not None:
        # An init container may get a card of its own, which costs more than could be foreseen.
        booking = Booking.of(request, found)
        if not state.queues.passed(booking, bound):
            return found
        narrowed = without_models(narrowed, cost_by_model(booking, state.ledger.node(found.node)))
    return None


def _replicas_cards(state: ClusterState, request: Request, found: Placement) -> Shunned:
    """The cards of the pod's other replicas, if it has been given one of them."""
    pod, by_service = state.pods.get(request.uid), state.replicas.by_service
    others = by_service.get(pod.service, ()) if pod and pod.apart and pod.service else ()
    if not 0 < len(others) <= MAX_REPLICAS_APART:
        return {}
    books, staying = state.ledger.books(found.node), set(others).difference(state.leaving)
    if all(staying.isdisjoint(books.use(grant.uuid).charges) for grant in found.grants):
        return {}
    taken = defaultdict[str, set[str]](set)
    for booking in filter(None, map(state.ledger.booking, sorted(staying))):
        taken[booking.node].update(grant.uuid for grant in booking.grants)
    return taken
