"""The likeliest mistakes behind a waiting pod. Each fix has been tried."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuctl.core.model.constraints import BARRING_EFFECTS, Toleration
from gpuctl.core.model.inventory import FULL_COMPUTE, GPUCTL
from gpuctl.core.model.request import AUTO_PROFILE, Ask, Request
from gpuctl.diagnose.remedies import Try
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.nodes import adopted
from gpuctl.objects import names
from gpuctl.objects.installation import TRANSLATE_LABEL
from gpuctl.objects.meta import Json
from gpuctl.scheduling.pods import PodState


def mistakes(
    snapshot: Snapshot, request: Request, translated: Request | None, attempt: Try
) -> Iterator[Json]:
    """`translated` is the request as the webhook would have rewritten it, if it has not."""
    if translated is not None and (node := attempt(translated)):
        yield untranslated(snapshot, snapshot.state.pods[request.uid]) | {"node": node}
    if request.shape.asks and not request.shape.foreign:
        yield from _not_adopted(snapshot, request, attempt)
        yield from _no_slice(snapshot, request, attempt)
    yield from _not_tolerated(snapshot, request, attempt)


def untranslated(snapshot: Snapshot, pod: PodState) -> Json:
    """For a pod that asks another system for its GPUs."""
    fix = f"run `kubectl label namespace {pod.namespace} {TRANSLATE_LABEL}=true` and create it"
    if snapshot.translates.get(pod.namespace):
        fix = "its namespace is translated now, so create it"
    problem = "it asks another system for its GPUs, which gpuctl's nodes do not offer"
    return {"code": "not-translated", "change": f"{problem}; {fix} again", "node": None}


def _not_adopted(snapshot: Snapshot, request: Request, attempt: Try) -> Iterator[Json]:
    ledger = snapshot.ledger
    foreign = [node for node in ledger.nodes() if node.cards and node.system not in (GPUCTL, "")]
    with ledger.trial():
        for each in foreign:
            ledger.set_node(adopted(ledger, each))
        node = attempt(request) if foreign else None
    if node:
        change = f"gpuctl does not serve the node's cards; run `gpuctl node adopt {node}`"
        yield {"code": "not-adopted", "change": change, "node": node}


def _no_slice(snapshot: Snapshot, request: Request, attempt: Try) -> Iterator[Json]:
    def sliced(ask: Ask) -> Ask:
        whole = ask.compute == FULL_COMPUTE
        return replace(ask, mig=AUTO_PROFILE, compute=0 if whole else ask.compute)

    asks = request.shape.asks
    if any(card.mig for node in snapshot.ledger.nodes() for card in node.cards):
        shape = replace(request.shape, asks=tuple(map(sliced, asks)))
        if not any(ask.mig for ask in asks) and (node := attempt(replace(request, shape=shape))):
            change = f"cards in MIG mode serve slices only; add the annotation {names.MIG}: auto"
            if any(ask.exclusive for ask in asks):
                change += f", and {names.MEMORY} for more than the smallest slice"
            yield {"code": "no-slice", "change": change, "node": node}


def _not_tolerated(snapshot: Snapshot, request: Request, attempt: Try) -> Iterator[Json]:
    if (rules := request.constraints) is None:
        return
    taints = {taint for node in snapshot.ledger.nodes() if node.cards for taint in node.taints}
    barring = (t for t in taints if t.effect in BARRING_EFFECTS and not rules.tolerates(t))
    # Kubernetes' own taints tell of a fault, which nobody should be told to tolerate.
    for key in sorted({t.key for t in barring if not t.key.startswith("node.kubernetes.io/")}):
        tolerations = (*rules.tolerations, Toleration(key, "Exists"))
        if node := attempt(replace(request, constraints=replace(rules, tolerations=tolerations))):
            change = f"add the toleration {{key: {key}, operator: Exists}}"
            yield {"code": "not-tolerated", "change": change, "node": node}
            return
