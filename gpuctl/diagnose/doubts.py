"""What stands between "there is room" and a running pod, in words that two commands share."""

from gpuctl.inputs.model import Snapshot
from gpuctl.objects import names
from gpuctl.objects.meta import Condition
from gpuctl.scheduling.pods import PodState, Problem
from gpuctl.scheduling.rules import Unknown

_ROOM = Unknown("free room", "kubectl get nodes,gpunodes,pods -A -o json")
_GATED = Condition(
    type="PodScheduled",
    status="False",
    reason="SchedulingGated",
    message=f"many pods wait, so it has the gate {names.BACKLOG_GATE} until there is room for it",
)


def scheduler_says(pod: PodState) -> Condition | None:
    """The reason that its own scheduler last gave for leaving it unbound."""
    if pod.gated:
        return _GATED
    conditions = pod.manifest.status.conditions if pod.manifest and not pod.bound else ()
    return next((c for c in conditions if (c.type, c.status) == ("PodScheduled", "False")), None)


def obstacle(snapshot: Snapshot, pod: PodState) -> str | None:
    """Why a pod that has room may wait all the same."""
    manifest, problem = pod.manifest, snapshot.scheduler_problem
    if manifest and manifest.names_gpuctl and manifest.metadata.uid:
        if manifest.spec.scheduler_name == "default-scheduler":
            return f"its schedulerName is default-scheduler; create it again with {names.SCHEDULER}"
        if problem and problem.stops_scheduling:
            return problem.message
    said = scheduler_says(pod)
    return f"its scheduler last said: {said.message or said.reason}" if said else None


def behind(problem: Problem) -> Problem:
    """For a pod that would fit if it were first in the queue."""
    reason = f"the pods that are ahead of it take its room; after them: {problem.reason}"
    return Problem(problem.code, reason)


def leave_unjudged(snapshot: Snapshot, pod: PodState) -> None:
    """With the rights of one namespace, only the scheduler's own words can be passed on."""
    said, outcome = scheduler_says(pod), snapshot.outcomes[pod.uid]
    reason = "no scheduler has given a reason yet"
    if said:
        reason = f"its scheduler says: {said.message or said.reason}"
    outcome.refusal, outcome.unknown = Problem("unknown", reason), (_ROOM,)
