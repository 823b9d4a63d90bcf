"""Keeping each GpuQueue's status current, for `kubectl get gpuqueues`."""

from collections.abc import Mapping

from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.meta import Json, Loose, second_time
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.queue_status import overcommitted, statuses
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.pacing import Pace

_SETTLE_S = 2.0


class QueueStatus:
    """`stored` has the queues as the watch shows them, and `problems` why some are not in force."""

    def __init__(
        self,
        client: Client,
        state: ClusterState,
        why_not: Probe,
        stored: Mapping[str, Loose],
        problems: Mapping[str, str],
    ) -> None:
        self._client, self._state, self._why_not = client, state, why_not
        self._stored, self._problems = stored, problems
        self._wanted: dict[str, Json] = {}
        self._passes = WorkQueue[str]("queue-status", self._pass)
        self._writes = WorkQueue[str]("queue-status-write", self._write)
        self.queues = (self._passes, self._writes)
        state.pod_listeners.append(lambda _: self._soon())
        state.node_listeners.append(lambda _: self._soon())
        state.rule_listeners.append(self._soon)

    def _soon(self) -> None:
        if self._stored:
            self._passes.add("all", _SETTLE_S)

    async def _pass(self, _: str) -> float | None:
        if self._why_not():
            return _SETTLE_S if self._stored else None
        state, pace = self._state, Pace()
        figures, too_much = statuses(state), overcommitted(state)
        self._wanted = {}
        for name, raw in self._stored.items():
            problem = self._problems.get(name) or state.queues.conflicts.get(name)
            conditions = [
                _condition(
                    raw, "Accepted", "Invalid" if name in self._problems else "Conflict", problem
                ),
                _condition(raw, "Covered", "Overcommitted", too_much.get(name)),
            ]
            status = figures.get(name, {}) | {"conditions": conditions}
            status["warning"] = problem or too_much.get(name)
            if any(raw.status.get(key) != value for key, value in status.items()):
                self._wanted[name] = status
                self._writes.add(name)
        await pace.rest(at_end=True)
        return None

    async def _write(self, name: str) -> None:
        if (status := self._wanted.get(name)) and not self._why_not():
            with tolerate(404):
                await self._client.patch(f"{paths.gpuqueues(name)}/status", {"status": status})


def _condition(raw: Loose, kind: str, reason: str, problem: str | None) -> Json:
    condition = {"type": kind, "status": str(not problem), "reason": reason if problem else kind}
    earlier = (c for c in raw.status.get("conditions") or () if condition.items() <= c.items())
    since = next((c.get("lastTransitionTime") for c in earlier), None) or second_time()
    return condition | {"message": problem or "", "lastTransitionTime": since}
