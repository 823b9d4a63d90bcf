"""`gpuctl status`: the cluster as it is. Nothing is placed."""

from gpuctl.core.model.booking import Placement
from gpuctl.diagnose import doubts
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report.document import document
from gpuctl.report.phrases import condition
from gpuctl.scheduling.pods import PodState, Problem
from gpuctl.simulator.run import DryRun


def status(snapshot: Snapshot, policy_name: str) -> Json:
    """A waiting pod is said to fit only if it still does after those that are ahead of it."""
    if snapshot.only_namespace:
        for pod in snapshot.waiting():
            doubts.leave_unjudged(snapshot, pod)
        return document(snapshot)
    translated = snapshot.keep_untranslated()
    fork = snapshot.fork()
    run, reasons = DryRun(fork, policy_name, preempts=True), DryRun(snapshot, policy_name).reasons
    run.run()
    reasons.remarks = run.reasons.remarks
    for pod in snapshot.waiting():
        if isinstance(reasons.judge(pod), Placement):
            snapshot.outcomes[pod.uid].refusal = _in_turn(snapshot, pod, fork)
    snapshot.warn_of_mistakes(translated)
    return document(snapshot)


def _in_turn(snapshot: Snapshot, pod: PodState, after: Snapshot) -> Problem | None:
    """For a pod that would fit if it were first."""
    twin = after.state.pods[pod.uid]
    if twin.booking is None:
        problem = after.problem_of(twin)
        return problem and doubts.behind(problem)
    rules = condition(each.rule for each in snapshot.outcome(pod).unknown)
    obstacle = doubts.obstacle(snapshot, pod)
    rest = f"but {obstacle}" if obstacle else "and waits for its scheduler"
    return Problem("fits", f"it fits now{rules}, {rest}")
