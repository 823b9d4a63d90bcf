"""`gpuctl status`: the cluster as it is. Nothing is placed."""

from gpuctl.core.model.booking import Placement
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.queue import Queue
from gpuctl.objects.meta import Json
from gpuctl.report.document import document


def status(snapshot: Snapshot, policy_name: str) -> Json:
    queue = Queue(snapshot, policy_name)
    for entry in snapshot.waiting():
        if isinstance(queue.judge(entry), Placement):
            entry.code, entry.reason = "fits", "it fits now, and waits for its scheduler"
    return document(snapshot)
