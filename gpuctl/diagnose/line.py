"""Where a waiting workload stands in line, which queue is ahead of it, and when it can start."""

import bisect
import math

from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.scheduling.admit import admit
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import Unit, order_of, pods_of, unit_of, workload_of
from gpuctl.scheduling.reservations import Level
from gpuctl.scheduling.shares import NO_QUEUE, Account
from gpuctl.scheduling.shortfall import never_fits, usable_models
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import Order, Turns
from gpuctl.scheduling.workloads import Workload

_MOST_FOLLOWED = 2000  # turns; beyond them the place is not worked out


def place_in_line(state: ClusterState, pod: PodState) -> Json | None:
    """Among the workloads that wait for the same cards, if each were served in its turn."""
    own, turns, rivals = unit_of(state, pod), Turns[Unit](state.shares), _rivals(state, pod)
    if own not in rivals:
        return None
    for number, (unit, (order, _)) in enumerate(rivals.items()):
        turns.push((order, number, unit))
    order, workload = rivals[own]
    line: Json = {"place": None, "of": len(rivals), "ahead": _ahead(state, turns.first()[0], order)}
    served: list[PodState] = []
    while len(served) < _MOST_FOLLOWED:
        turns.pop(entry := turns.first())
        if entry[2] is own:
            line["place"] = len(served) + 1
            break
        # Its turn counts against its account, as it will when it starts.
        first = pods_of(entry[2])[0]
        model = next(iter(_models(state, first)), "")
        ahead = rivals[entry[2]][1].core
        cost = state.queues.least_cost(ahead.requests, ahead.least)
        state.shares.hold(first.uid, entry[0].account, {model: cost}, first.guest)
        served.append(first)
    for each in served:
        state.shares.hold(each.uid, (), {}, False)
    starts_s = _starts_by_s(state, workload) if line["place"] == 1 else math.inf
    wait_s = max(math.ceil(starts_s - state.wall_s()), 0) if starts_s < math.inf else None
    return line | {"startsWithinSeconds": wait_s}


def line_of_job(snapshot: Snapshot, pods: list[PodState]) -> Json:
    """The field `line`, for the first of its GPU pods that waits, if any does."""
    first = next((pod for pod in pods if pod.waiting and pod.uses_gpu), None)
    line = first and not snapshot.only_namespace and place_in_line(snapshot.state, first)
    return {"line": line} if line else {}


def _models(state: ClusterState, pod: PodState) -> dict[str, int]:
    assert pod.request is not None
    return usable_models(state, pod.request.shape, pod.request.constraints)


def _rivals(state: ClusterState, pod: PodState) -> dict[Unit, tuple[Order, Workload]]:
    """Without those that could never start, which hold nobody up."""
    models, found = _models(state, pod).keys(), dict[Unit, tuple[Order, Workload]]()
    competes: dict[object, bool] = {}
    waiting = (each for each in state.pods.values() if each.waiting and each.uses_gpu)
    for unit in dict.fromkeys(unit_of(state, each) for each in waiting):
        if (workload := workload_of(state, unit)) is None:
            continue
        first = pods_of(unit)[0]
        if (kind := (first.namespace, workload.kind(state.rules))) not in competes:
            shares_cards = not models.isdisjoint(_models(state, first))
            competes[kind] = shares_cards and not never_fits(state, workload)
        if competes[kind]:
            found[unit] = order_of(state, unit, workload), workload
    return found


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
