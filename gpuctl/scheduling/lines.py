"""The order in which waiting workloads would start, if each were served in its turn."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import Unit, order_of, pods_of, unit_of, workload_of
from gpuctl.scheduling.shares import Account
from gpuctl.scheduling.shortfall import never_fits, usable_models
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.turns import Order, Turns
from gpuctl.scheduling.workloads import Workload

Rivals = Mapping[Unit, tuple[Order, Workload]]
_LOOKED_AT = 5  # for each place, of each account's first, as some may never fit


def rivals_among(state: ClusterState, units: Iterable[Unit]) -> Rivals:
    """Without those that could never start, which hold nobody up."""
    found, is_hopeless = {}, dict[object, bool]()
    for unit in units:
        if (workload := workload_of(state, unit)) is None:
            continue
        if (kind := (pods_of(unit)[0].namespace, workload.kind(state.rules))) not in is_hopeless:
            is_hopeless[kind] = bool(never_fits(state, workload))
        if not is_hopeless[kind]:
            found[unit] = order_of(state, unit, workload), workload
    return found


def in_turn(state: ClusterState, rivals: Rivals, most: int, last: Unit | None = None) -> list[Unit]:
    """The first so many, or those up to the `last`."""
    turns, served, charged = Turns[Unit](state.shares), list[Unit](), list[str]()
    for number, (unit, (order, _)) in enumerate(rivals.items()):
        turns.push((order, number, unit))
    while turns and len(served) < most and last not in served[-1:]:
        turns.pop(entry := turns.first())
        served.append(unit := entry[2])
        # Its turn counts against its account, as it will when it starts.
        first, core = pods_of(unit)[0], rivals[unit][1].core
        cost = state.queues.least_cost(core.requests, core.least)
        model = next(iter(models_of(state, first)), "")
        charged.append(key := f"the turn of {first.uid}")
        state.shares.hold(key, entry[0].account, {model: cost}, first.guest)
    for key in charged:
        state.shares.hold(key, (), {}, False)
    return served


def first_in_line(state: ClusterState, pods: Iterable[PodState], most: int) -> list[Unit]:
    """`in_turn`, at a cost that hardly grows with the backlog behind them."""
    by_account = defaultdict[Account, dict[Unit, tuple[bool, int, float]]](dict)
    for pod in pods:
        assert pod.request is not None
        place = pod.entitled_s is None, -pod.request.priority, pod.created_s
        by_account[state.account_of(pod)].setdefault(unit_of(state, pod), place)
    units = (
        unit
        for places in by_account.values()
        for unit in heapq.nsmallest(most * _LOOKED_AT, places, key=places.__getitem__)
    )
    return in_turn(state, rivals_among(state, units), most)


def models_of(state: ClusterState, pod: PodState) -> dict[str, int]:
    assert pod.request is not None
    return usable_models(state, pod.request.shape, pod.request.constraints)
