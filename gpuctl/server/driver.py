"""Running the cycle whenever the state changes, and passing each decision to its handler."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from gpuctl.config.serve import ServeSettings
from gpuctl.objects.pools import read_pools
from gpuctl.scheduling.cycle import Cycle, Options
from gpuctl.scheduling.decisions import Decision
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import Unit, order_of, workload_of
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Workload
from gpuctl.server.executor import Executor
from gpuctl.server.pacing import Pace

_SETTLE_S = 0.05  # lets a burst of events share one pass
_STEPS_IN_A_CALL = 256  # somebody is waiting for the answer


class Driver:
    """Register what carries out each kind of decision in `handlers`."""

    def __init__(self, settings: ServeSettings, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        state.shares.half_life_s = settings.fair_share_half_life_seconds
        options = Options(
            is_live=True,
            preempts=settings.preemption,
            pools=read_pools(settings.pools),
            tolerated=settings.tolerate_taints,
            moves_per_hour=settings.max_disruptions_per_hour if settings.consolidate else 0,
        )
        self.cycle = Cycle(state, options, self._takes)
        self.handlers: dict[type, Callable[[Any], object]] = {}
        self.takeover_listeners: list[Callable[[], object]] = [
            self.cycle.pending.wake_all,
            self.soon,
        ]
        """Called when this replica leads again, or for the first time."""
        self.keep_pace: Callable[[Pace, bool], Awaitable[None]] = Pace.rest
        """Awaited after each step, to let others run. It is told whether the pass is at its end."""
        self._passes = executor.queue("cycle", self._pass, always=True, last_retry_s=5)
        self._takeovers = executor.queue("takeover", self._take_over)
        state.pod_listeners.append(self._follow)
        state.node_listeners.append(self.soon)
        state.rule_listeners.append(self.soon)
        state.timers.on_sooner = self.soon

    def soon(self, *_: object) -> None:
        self._passes.add("all", _SETTLE_S)

    def _follow(self, pod: PodState) -> None:
        is_awaited = (
            pod.direct and pod.waiting and pod.group is None and pod.uid in self._state.pods
        )
        self._passes.add("all", 0 if is_awaited else _SETTLE_S)

    def catch_up(self, pod: PodState) -> Workload:
        """Serve the workloads that are ahead of a single pod, and return it as it then ranks."""
        workload = workload_of(self._state, pod)
        for _ in range(_STEPS_IN_A_CALL):
            assert workload is not None
            if (decisions := self.cycle.step(order_of(self._state, pod, workload))) is None:
                if not (first := self.cycle.start_holder(pod, workload, pod.reservation)):
                    break
                decisions = [first]
            self.carry_out(decisions)
            workload = workload_of(self._state, pod)  # they may have used up its guarantee
        assert workload is not None
        return workload

    def reach(self, unit: Unit, own: Callable[[Decision], bool] = lambda _: False) -> None:
        """Go on until it has had its turn. `own` may take a decision over, by returning True."""
        for _ in range(_STEPS_IN_A_CALL):
            if not self.cycle.pending.is_due(unit) or (decisions := self.cycle.step()) is None:
                return
            self.carry_out(each for each in decisions if not own(each))

    def refused(self, pod: PodState) -> None:
        """kube-scheduler has turned it down, so from now on it is the cycle's to look after."""
        pod.tried = True
        self.cycle.pending.follow(pod)
        self.soon()

    def carry_out(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            self.handlers[type(decision)](decision)

    def _takes(self, pod: PodState) -> bool:
        """A pod in no queue or group is left to kube-scheduler's order, until that refuses it."""
        request = pod.request
        if request is None or pod.obstacle or pod.manifest is None:
            return False
        if not (pod.uses_gpu or pod.direct):
            return False
        if request.constraints is not None and request.constraints.gates:
            return False
        return pod.tried or bool(pod.group or self._state.queues.of(pod.namespace))

    async def _pass(self, _: str) -> float | None:
        state, pace = self._state, Pace()
        while not self._executor.problem() and (decisions := self.cycle.step()) is not None:
            self.carry_out(decisions)
            await self.keep_pace(pace, False)
        if self._executor.problem():
            self.cycle.stand_by()
            self._takeovers.add("all")
        await self.keep_pace(pace, True)
        wait_s = self.cycle.next_s - state.wall_s()
        return max(wait_s, 0) + 0.001 if wait_s < float("inf") else None

    async def _take_over(self, _: str) -> None:
        for listener in self.takeover_listeners:
            listener()
