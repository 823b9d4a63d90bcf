"""Choosing cards for a live pod."""

from collections.abc import Sequence

from msgspec import structs

from gpuctl.core.allocator.placement import place
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.refusal import Refused
from gpuctl.core.model.request import HostNeeds, Request
from gpuctl.core.policies import Policy

_NO_HOST = HostNeeds(pods=0)


def cards_only(request: Request) -> Request:
    return structs.replace(request, shape=structs.replace(request.shape, host=_NO_HOST))


def choose(
    ledger: Ledger, request: Request, nodes: Sequence[str], policy: Policy
) -> tuple[Placement | Refused, Request]:
    """The outcome, and the request as it was judged.

    kube-scheduler has already passed the nodes' CPU and memory, and it is the authority on them.
    They steer the choice here, but a view that lags behind its own never refuses a pod for them.
    """
    outcome = place(ledger, request, nodes, policy)
    if isinstance(outcome, Refused) and outcome.nearest.code.about_host:
        request = cards_only(request)
        outcome = place(ledger, request, nodes, policy)
    return outcome, request
