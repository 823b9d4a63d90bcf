"""Saying on Kubernetes' own PodGroup whether it has been scheduled, as its scheduler should.

https://github.com/kubernetes/api/blob/v0.36.3/scheduling/v1alpha2/types.go
"""

from collections.abc import Mapping

from gpuctl.kube import paths
from gpuctl.kube.client import STRATEGIC_PATCH, tolerate
from gpuctl.objects.groups import NATIVE
from gpuctl.objects.meta import Loose, second_time
from gpuctl.scheduling.groups import Group, Key
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.shortfall import why_group_waits
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

_TYPE = "PodGroupScheduled"
_SETTLE_S = 2.0


class PodGroupStatus:
    """It writes once when a group has to wait, and once when it has started."""

    def __init__(
        self, executor: Executor, state: ClusterState, stored: Mapping[Key, tuple[str, Loose]]
    ) -> None:
        self._executor, self._state, self._stored = executor, state, stored
        self._queue = executor.queue("pod-group-status", self._write)
        state.pod_listeners.append(self._follow)
        state.rule_listeners.append(self._look_at_all)

    def _follow(self, pod: PodState) -> None:
        if pod.group and pod.group.api_group == NATIVE and pod.uses_gpu:
            self._queue.add((pod.namespace, pod.group.name), _SETTLE_S)

    def _look_at_all(self) -> None:
        for key in self._stored:
            self._queue.add(key, _SETTLE_S)

    async def _write(self, key: Key) -> None:
        group = self._state.groups.by_key.get(key)
        if group is None or key not in self._stored:
            return
        prefix, raw = self._stored[key]
        conditions = raw.status.get("conditions") or ()
        said = next((each.get("status") for each in conditions if each.get("type") == _TYPE), None)
        if said == "True":  # that stays, whatever becomes of its pods
            return
        if _has_started(group):
            status, reason, message = "True", "Scheduled", "Its minimum has been bound."
        elif said is None and group.waiting:
            why = why_group_waits(self._state, group, names_queues=False).reason
            status, reason, message = "False", "Unschedulable", why
        else:
            return
        condition = {"type": _TYPE, "status": status, "reason": reason, "message": message}
        patch = {"status": {"conditions": [condition | {"lastTransitionTime": second_time()}]}}
        with tolerate(404):
            path = f"{paths.path(prefix, 'podgroups', *key)}/status"
            await self._executor.patch(path, patch, STRATEGIC_PATCH)


def _has_started(group: Group) -> bool:
    placed = group.placed.values()
    return bool(placed) and not group.is_short and all(pod.bound for pod in placed)
