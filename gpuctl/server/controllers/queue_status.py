"""Keeping each GpuQueue's status current, for `kubectl get gpuqueues`."""

from collections.abc import Mapping

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.objects.gpuqueues import CARD, PastUse, encode_history, most_used, read_history
from gpuctl.objects.meta import Json, Loose, second_time
from gpuctl.scheduling.obstacles import why_unmet
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.queue_status import overcommitted, statuses, unserved
from gpuctl.scheduling.ranks import workload_of
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.pacing import Pace

_SETTLE_S = 2.0
_DRIFT = CARD / 100
_TRACE_S = 60.0  # finding what is in a guarantee's way takes a search


class QueueStatus:
    """`stored` has the queues as the watch shows them, and `problems` why some are not in force."""

    def __init__(
        self,
        executor: Executor,
        state: ClusterState,
        pending: Pending,
        stored: Mapping[str, Loose],
        problems: Mapping[str, str],
    ) -> None:
        self._executor, self._state, self._pending = executor, state, pending
        self._traced: dict[str, tuple[float, str]] = {}  # by queue: when, and what was found
        self._stored, self._problems = stored, problems
        self._wanted: dict[str, Json] = {}
        self._is_due = False
        self._passes = executor.report_queue("queue-status", self._pass)
        self._writes = executor.report_queue("queue-status-write", self._write)
        state.pod_listeners.append(lambda _: self._soon())
        state.node_listeners.append(lambda _: self._soon())
        state.rule_listeners.append(self._soon)

    def _soon(self) -> None:
        if self._stored and not self._is_due:
            self._is_due = True
            self._passes.add("all", _SETTLE_S)

    async def _pass(self, _: str) -> float | None:
        state, pace, self._is_due = self._state, Pace(), False
        blocked = await self._blocked(pace)
        figures, too_much = statuses(state), overcommitted(state)
        self._wanted, past = {}, state.shares.past()
        for name, raw in self._stored.items():
            problem = self._problems.get(name)
            if not problem and (mistake := state.queues.tree.mistakes.get(name)):
                problem = f"{mistake.problem}; until then {mistake.meanwhile}"
            conditions = [
                _condition(
                    raw, "Accepted", "Invalid" if name in self._problems else "Conflict", problem
                ),
                _condition(raw, "Covered", "Overcommitted", too_much.get(name)),
                _condition(raw, "Honoured", "Blocked", blocked.get(name)),
            ]
            status = figures.get(name, {}) | {"conditions": conditions}
            status["warning"] = problem or too_much.get(name) or blocked.get(name)
            if name in figures and self._has_moved(
                raw, remembered := most_used(past.get(name, ()))
            ):
                status["history"] = encode_history(remembered)
            if any(raw.status.get(key) != value for key, value in status.items()):
                self._wanted[name] = status
                self._writes.add(name)
        await pace.rest(at_end=True)
        is_stale = any(at_s < state.wall_s() - _SETTLE_S for at_s, _ in self._traced.values())
        return _TRACE_S if is_stale else None

    def _has_moved(self, raw: Loose, past: list[PastUse]) -> bool:
        """A stored history goes on by itself for as long as the same cards are held."""
        carried, stored = self._state.shares.carried, {h.below: h for h in read_history(raw)}
        if any(
            each.amount for below, each in stored.items() if all(p.below != below for p in past)
        ):
            return True
        return any(
            (old := stored.get(each.below)) is None
            or old.amount != each.amount
            or abs(carried(old) - each.mean) > _DRIFT
            for each in past
        )

    async def _blocked(self, pace: Pace) -> dict[str, str]:
        """By queue, what keeps its first workload from a guarantee."""
        state, earlier, self._traced = self._state, self._traced, {}
        for name, unit in unserved(state, self._pending).items():
            if name in earlier and state.wall_s() < earlier[name][0] + _TRACE_S:
                self._traced[name] = earlier[name]
            elif workload := workload_of(state, unit):
                why = f"{workload.requests[0].key} is within the guarantee, but "
                self._traced[name] = state.wall_s(), why + why_unmet(state, workload)
                await pace.rest()
        return {name: why for name, (_, why) in self._traced.items()}

    async def _write(self, name: str) -> None:
        if status := self._wanted.get(name):
            with tolerate(404):
                await self._executor.patch(f"{paths.gpuqueues(name)}/status", {"status": status})


def _condition(raw: Loose, kind: str, reason: str, problem: str | None) -> Json:
    condition = {"type": kind, "status": str(not problem), "reason": reason if problem else kind}
    earlier = (c for c in raw.status.get("conditions") or () if condition.items() <= c.items())
    since = next((c.get("lastTransitionTime") for c in earlier), None) or second_time()
    return condition | {"message": problem or "", "lastTransitionTime": since}
