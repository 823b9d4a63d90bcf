"""`gpuctl status`: the cluster as it is. Nothing is placed."""

from gpuctl.core.model.booking import Placement
from gpuctl.inputs.dry_run import DryRun
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report.document import document
from gpuctl.scheduling.pods import Problem


def status(snapshot: Snapshot, policy_name: str) -> Json:
    run, fits = DryRun(snapshot, policy_name), "it fits now, and waits for its scheduler"
    for pod in snapshot.waiting():
        if isinstance(run.judge(pod), Placement):
            snapshot.outcomes[pod.uid].refusal = Problem("fits", fits)
    return document(snapshot)
