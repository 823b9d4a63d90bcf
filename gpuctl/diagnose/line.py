"""Where a waiting workload stands in line, which queue is ahead of it, and when it can start."""

import bisect
import math

from gpuctl.inputs.model import Snapshot
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.lines import Rivals, in_turn, models_of, rivals_among
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import Unit, pods_of, unit_of
from gpuctl.scheduling.reservations import Level
from gpuctl.scheduling.shares import NO_QUEUE, Account
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import Order
from gpuctl.scheduling.workloads import Workload

_MOST_FOLLOWED = 2000  # turns; beyond them the place is not worked out


def place_in_line(state: ClusterState, pod: PodState) -> Json | None:
    """Among the workloads that wait for the same cards, if each were served in its turn."""
    own, rivals = unit_of(state, pod), _rivals(state, pod)
    if own not in rivals:
        return None
    served, (order, workload) = in_turn(state, rivals, _MOST_FOLLOWED, own), rivals[own]
    line: Json = {
        "place": len(served) if served[-1] is own else None,
        "of": len(rivals),
        "ahead": _ahead(state, rivals[served[0]][0], order),
    }
    starts_s = _starts_by_s(state, workload) if line["place"] == 1 else math.inf
    wait_s = max(math.ceil(starts_s - state.wall_s()), 0) if starts_s < math.inf else None
    return line | {"startsWithinSeconds": wait_s}


def line_of_job(snapshot: Snapshot, pods: list[PodState]) -> Json:
    """The field `line`, for the first of its GPU pods that waits, if any does."""
    first = next((pod for pod in pods if pod.waiting and pod.uses_gpu), None)
    line = first and not snapshot.only_namespace and place_in_line(snapshot.state, first)
    return {"line": line} if line else {}


def _rivals(state: ClusterState, pod: PodState) -> Rivals:
    models, competes = models_of(state, pod).keys(), dict[object, bool]()

    def shares_cards(unit: Unit) -> bool:
        first = pods_of(unit)[0]
        assert first.request is not None
        if (kind := (first.request.shape, first.request.constraints)) not in competes:
            competes[kind] = not models.isdisjoint(models_of(state, first))
        return competes[kind]

    waiting = (each for each in state.pods.values() if each.waiting and each.uses_gpu)
    units = dict.fromkeys(unit_of(state, each) for each in waiting)
    return rivals_among(state, filter(shares_cards, units))


def noted_by_serve(pods: list[PodState]) -> str | None:
    """What `serve` has written on them, which is all that a tenant's own rights can show."""
    manifests = (pod.manifest for pod in pods if pod.pending and pod.manifest)
    return next(filter(None, (m.metadata.annotations.get(names.WAITING) for m in manifests)), None)


def _ahead(state: ClusterState, first: Order, own: Order) -> Json | None:
    """The account whose turn it is, if that is for its lower figure."""
    if not first.account or first.account == own.account or first[:2] != own[:2]:
        return None
    pairs = zip(first.account, own.account, strict=False)
    depth = next((n for n, (a, b) in enumerate(pairs, 1) if a != b), 0)
    theirs, ours = first.account[:depth], own.account[:depth]
    figures = state.shares.figure(theirs), state.shares.figure(ours)
    is_owed = own.level is Level.GUARANTEE and not ours[-1].startswith(("/", "@"))
    if is_owed or figures[0] >= figures[1]:
        return None
    return {
        "name": _name(theirs),
        "figure": float(f"{figures[0]:.3g}"),
        "ownName": _name(ours),
        "ownFigure": float(f"{figures[1]:.3g}"),
    }


def _name(account: Account) -> str:
    last = account[-1]
    if account == NO_QUEUE or last == "@":
        return f"the pods {'with no user' if last else 'in no queue'}"
    kind = {"/": "namespace", "@": "user"}.get(last[0])
    return f"the {kind} {last[1:]}" if kind else f"the queue {last}"


def _starts_by_s(state: ClusterState, workload: Workload) -> float:
    """When enough of the running pods will have reached their deadlines."""
    ending = [pod for pod in state.pods.values() if pod.held and pod.gone_by_s < math.inf]
    ending.sort(key=lambda pod: pod.gone_by_s)

    def fits(last: int) -> bool:
        with state.ledger.trial():
            for pod in ending[: last + 1]:
                state.ledger.release(pod.uid)
            return admit(state, workload) is not None

    last = bisect.bisect_left(range(len(ending)), True, key=fits)
    return ending[last].gone_by_s if last < len(ending) else math.inf
