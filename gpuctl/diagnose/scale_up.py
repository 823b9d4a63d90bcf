"""Whether a node is coming for pods that wait."""

from collections.abc import Iterable, Sequence

from gpuctl.inputs.model import Snapshot
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.pools import read_pools
from gpuctl.scheduling.new_nodes import grow
from gpuctl.scheduling.node_template import Supplier
from gpuctl.scheduling.pods import PodState


def scale_up(
    snapshot: Snapshot, pods: Iterable[PodState], pools: Sequence[Json], tolerated: Sequence[str]
) -> str | None:
    """What `serve` has noted on them; or else, given its pools, what it would decide."""
    waiting, state = [pod for pod in pods if pod.waiting], snapshot.state
    notes = [
        pod.manifest.metadata.annotations.get(names.SCALE_UP) for pod in waiting if pod.manifest
    ]
    if waiting and pools and not any(notes):
        growth = grow(
            state, snapshot.waiting(), Supplier(read_pools(pools), tolerated).supplies(state)
        )
        notes = [growth.words(pod.uid) for pod in waiting]
    return next(filter(None, notes), None)
