"""Which pods must have gone before a plan's room is free."""

import math

from gpuctl.scheduling.actions.claim import Claim
from gpuctl.scheduling.actions.fit import fit_at
from gpuctl.scheduling.pods import PodState, Stop
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.ranks import as_seen_by
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Plan, Workload


def awaited_by(
    state: ClusterState, workload: Workload, claim: Claim
) -> tuple[frozenset[str], float]:
    """The UIDs of the pods that must go first, and when they will have."""
    plan = claim.plan
    pods = [*(state.pods[v.uid] for v in plan.evictions), *leaving_for(state, workload, plan)]
    graces_s = {each.booking.uid: each.grace_s for each in claim.victims if each.grace_s}
    from_s = claim.due_s or state.wall_s()
    ends_s = (min(pod.ends_s, from_s + graces_s.get(pod.uid, pod.grace_s)) for pod in pods)
    return frozenset(pod.uid for pod in pods), max(ends_s, default=math.inf)


def leaving_for(state: ClusterState, workload: Workload, plan: Plan) -> list[PodState]:
    """The pods that are leaving its nodes, and those that hold its queue at its limit."""
    namespace = workload.requests[0].namespace
    nodes = dict.fromkeys(each.node for each in plan.bookings)
    found = [pod for node in nodes for pod in state.on(node) if pod.leaving]
    gone = [pod.uid for pod in found if pod.stop is not Stop.SLOWLY]
    gone += [each.uid for each in plan.evictions]
    with as_seen_by(state, workload):
        if fit_at(state, workload, plan.bookings, Bound.NONE, gone):
            found = [pod for pod in found if pod.stop is not Stop.SLOWLY]

        def fits_without(pods: list[PodState]) -> bool:
            uids = [*gone, *(pod.uid for pod in (*found, *pods))]
            return bool(fit_at(state, workload, plan.bookings, Bound.LIMIT, uids))

        if not (top := state.queues.lineage(namespace)[-1:]) or fits_without([]):
            return found
        leaving = (state.pods[uid] for uid in state.leaving)
        kin = [p for p in leaving if state.queues.lineage(p.namespace)[-1:] == top]
        soon = [pod for pod in kin if pod.stop is Stop.SOON]
        if fits_without(soon) or not fits_without(kin):
            return found + soon
    return found + kin
