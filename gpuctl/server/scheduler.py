"""The parts of `serve` that decide and write, wired to one state. It has no socket and no watch."""

from collections.abc import Sequence

from gpuctl.config.serve import ServeSettings
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.extender.bind import Binder
from gpuctl.server.extender.filter import Filter, Verdict
from gpuctl.server.extender.preempt import Preempt
from gpuctl.server.holds import Holds
from gpuctl.server.metrics import Metrics
from gpuctl.server.reconcilers.direct_binds import DirectBinds
from gpuctl.server.reconcilers.early_nomination import EarlyNomination
from gpuctl.server.reconcilers.expiry import Expiry
from gpuctl.server.reconcilers.requeue import Requeue


class Scheduler:
    """The extender's verbs, and the queues behind them. `why_not` names what forbids a write."""

    def __init__(
        self,
        settings: ServeSettings,
        client: Client,
        state: ClusterState,
        metrics: Metrics,
        why_not: Probe,
    ) -> None:
        self.why_not, self._evicts = why_not, settings.preemption
        events = Events(client, "gpuctl-serve")
        self.holds = holds = Holds(state, settings.hold_seconds)
        self.requeue = requeue = Requeue(
            client, state, why_not, metrics.wakes.inc, evicts=settings.preemption
        )
        self._executor = Executor(client, state, requeue, events, why_not, metrics.evictions.inc)
        early = EarlyNomination(client, state, holds, requeue, why_not, metrics.planned.inc)
        if settings.plan_ahead:
            state.pod_listeners.append(early.follow)
        self.filter = Filter(state, holds, early, self._refused)
        self.binder = Binder(client, state, holds, why_not)
        self.preempt = Preempt(state, self._executor)
        self.queues: Sequence[WorkQueue[str]] = (
            *Expiry(client, state).queues,
            *requeue.queues,
            *self._executor.queues,
            *early.queues,
            DirectBinds(client, state, self.binder, events, why_not).queue,
        )

    def _refused(self, pod: PodState, verdict: Verdict) -> None:
        self.requeue.refused(pod)
        if self._evicts:
            self._executor.refused(pod, verdict.failed.keys())
