"""A namespace's view of its own GpuQueue, for a team that may not read the others'."""

import math

from gpuctl.objects.gpus import API_VERSION
from gpuctl.objects.meta import Json
from gpuctl.scheduling.queue_status import statuses
from gpuctl.scheduling.state import ClusterState

KIND = "GpuQueueView"
_FRESH_S = 2.0
COLUMNS = (
    ("Name", "string", False),
    *((name, "number", False) for name in ("Guaranteed", "Fair share", "Used", "Borrowed")),
    ("Limit", "string", False),
    ("Waiting", "number", False),
    ("Waiting pods", "integer", False),
)


class QueueViews:
    """A view has its queue's terms and figures, and nothing that names another queue."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._figures: tuple[int, float, dict[str, Json]] = -1, -math.inf, {}

    def items(self, namespace: str) -> list[Json]:
        """That of one namespace, if it is in a queue. A blank one stands for all."""
        state, by_namespace = self._state, self._state.queues.tree.by_namespace
        generation, at_s, figures = self._figures
        if generation != state.generation or state.now_s() > at_s + _FRESH_S:
            self._figures = state.generation, state.now_s(), (figures := statuses(state))
        views = []
        for each in [namespace] if namespace else sorted(by_namespace):
            if (queue := by_namespace.get(each)) is None:
                continue
            spec: Json = {"weight": queue.weight, "minRuntimeSeconds": queue.min_runtime_s}
            if queue.idle:
                action = "Reclaim" if queue.idle.reclaims else "Warn"
                spec["idle"] = {"afterSeconds": queue.idle.after_s, "action": action}
            head = {"apiVersion": API_VERSION, "kind": KIND}
            metadata = {"name": queue.name, "namespace": each, "labels": {}}
            views.append(head | {"metadata": metadata, "spec": spec, "status": figures[queue.name]})
        return views


def cells(view: Json) -> list[object]:
    status = view["status"]
    limits = [each.get("limit") for each in status["quotas"]]
    return [
        view["metadata"]["name"],
        *(status[key] for key in ("guaranteed", "fairShare", "used", "borrowed")),
        f"{sum(limits):g}" if limits and None not in limits else "<none>",
        status["waiting"],
        status["waitingPods"],
    ]
