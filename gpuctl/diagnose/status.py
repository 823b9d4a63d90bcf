"""`gpuctl status`: the cluster as it is. Nothing is placed."""

from gpuctl.core.model.booking import Placement
from gpuctl.diagnose import doubts
from gpuctl.inputs.dry_run import DryRun
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report.document import document
from gpuctl.report.phrases import condition
from gpuctl.scheduling.pods import PodState, Problem


def status(snapshot: Snapshot, policy_name: str) -> Json:
    """A waiting pod is said to fit only if it still does after those that are ahead of it."""
    if snapshot.only_namespace:
        for pod in snapshot.waiting():
            doubts.leave_unjudged(snapshot, pod)
        return document(snapshot)
    translated = snapshot.keep_untranslated()
    run = DryRun(snapshot, policy_name)
    if alone := [pod for pod in snapshot.waiting() if isinstance(run.judge(pod), Placement)]:
        _queue(snapshot, alone, policy_name)
    snapshot.warn_of_mistakes(translated)
    return document(snapshot)


def _queue(snapshot: Snapshot, pods: list[PodState], policy_name: str) -> None:
    fork = snapshot.fork()
    run = DryRun(fork, policy_name)
    run.offer_guaranteed()
    for pod in pods:
        outcome, twin = snapshot.outcomes[pod.uid], fork.state.pods[pod.uid]
        if twin.booking or run.offer(twin):
            rules = condition(each.rule for each in outcome.unknown)
            obstacle = doubts.obstacle(snapshot, pod)
            rest = f"but {obstacle}" if obstacle else "and waits for its scheduler"
            outcome.refusal = Problem("fits", f"it fits now{rules}, {rest}")
        else:
            run.judge(twin)
            if problem := fork.problem_of(twin):
                outcome.refusal = doubts.behind(problem)
