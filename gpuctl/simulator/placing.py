"""One pass over the waiting pods."""

from collections.abc import Callable, Iterable

from gpuctl.inputs.dry_run import DryRun
from gpuctl.inputs.model import Snapshot
from gpuctl.scheduling.pods import PodState

Progress = Callable[[list[PodState]], Iterable[PodState]]


def place_waiting(
    snapshot: Snapshot, policy_name: str, *, preempt: bool = False, progress: Progress = iter
) -> None:
    """Offer each pod once. With `preempt`, its victims are offered again after all others."""
    run = DryRun(snapshot, policy_name)
    run.offer_guaranteed(evicts=preempt)
    for pod in progress(snapshot.waiting()):
        if not run.offer(pod) and preempt:
            run.preempt(pod)
    run.close()
