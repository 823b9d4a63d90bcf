"""`gpuctl status`: the cluster as it is. Nothing is placed."""

from gpuctl.core.booking import Placement
from gpuctl.objects.meta import Json
from gpuctl.report.document import document
from gpuctl.snapshot.model import Snapshot
from gpuctl.snapshot.queue import Queue


def status(snapshot: Snapshot, policy_name: str) -> Json:
    queue = Queue(snapshot, policy_name)
    for entry in snapshot.waiting():
        if isinstance(queue.judge(entry), Placement):
            entry.code, entry.reason = "fits", "it fits now, and waits for its scheduler"
    return document(snapshot)
