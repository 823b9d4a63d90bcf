"""The parts of `serve` that decide and write, wired to one state. It has no socket and no watch."""

from collections.abc import Sequence
from typing import Any

from gpuctl.config.serve import ServeSettings
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.backlog import Backlog
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.autoscaling.grower import Grower
from gpuctl.server.autoscaling.node_marks import NodeMarks
from gpuctl.server.evictor import Evictor
from gpuctl.server.executor import Executor
from gpuctl.server.extender.bind import Binder
from gpuctl.server.extender.filter import Filter, Verdict
from gpuctl.server.extender.preempt import Preempt
from gpuctl.server.gatherer import Gatherer
from gpuctl.server.holds import Holds
from gpuctl.server.informers import Informers
from gpuctl.server.metrics import Metrics
from gpuctl.server.reconcilers.direct_binds import DirectBinds
from gpuctl.server.reconcilers.early_nomination import EarlyNomination
from gpuctl.server.reconcilers.expiry import Expiry
from gpuctl.server.reconcilers.gated_pods import GatedPods
from gpuctl.server.reconcilers.group_repair import GroupRepair
from gpuctl.server.reconcilers.queue_status import QueueStatus
from gpuctl.server.reconcilers.reclaim import Reclaimer
from gpuctl.server.reconcilers.requeue import Requeue
from gpuctl.server.reconcilers.waiting_groups import WaitingGroups
from gpuctl.server.repacking.chores import Chores
from gpuctl.server.repacking.repacker import Repacker
from gpuctl.server.resource_claims import ClaimWriter


class Scheduler:
    """The extender's verbs, and the queues behind them. `why_not` names what forbids a write."""

    def __init__(
        self,
        settings: ServeSettings,
        client: Client,
        state: ClusterState,
        informers: Informers,
        metrics: Metrics,
        why_not: Probe,
    ) -> None:
        self.why_not, self._evicts = why_not, settings.preemption
        events = Events(client, "gpuctl-serve")
        self.holds = holds = Holds(state, settings.hold_seconds)
        self.requeue = requeue = Requeue(
            client, state, why_not, metrics.wakes.inc, evicts=settings.preemption
        )
        self._state, self._metrics = state, metrics
        evictor = Evictor(client, state, events, why_not, metrics.evictions.inc)
        self.executor = executor = Executor(state, requeue, evictor, events, why_not)
        gatherer = Gatherer(state, holds, requeue)
        groups = WaitingGroups(state, gatherer, executor, requeue, why_not, evicts=self._evicts)
        self._groups, self._reclaimer = groups, Reclaimer(state, gatherer, executor, why_not)
        early = EarlyNomination(client, state, holds, requeue, why_not, metrics.planned.inc)
        if settings.plan_ahead:
            state.pod_listeners.append(early.follow)
        claims = ClaimWriter(client, state, events, why_not, requeue.wake, settings.hand_off)
        self.filter = Filter(state, holds, early, gatherer, self._refused, claims.refusal)
        self.binder = Binder(client, state, holds, gatherer, why_not, claims)
        self.preempt = Preempt(state, executor, groups.refused)
        backlog = Backlog(state, settings.gate_after_pods)
        gated = GatedPods(state, backlog, requeue, events, why_not, metrics.reasons.__setitem__)
        sharing, nodes = informers.sharing, informers.nodes
        grower = Grower(settings, client, state, events, requeue.wake, why_not)
        marks = NodeMarks(settings, client, state, nodes, why_not)
        informers.node_listeners.append(marks.follow)
        informers.ended_listeners.append(grower.pod_ended)
        chores = Chores(state, nodes, grower).next if settings.consolidate else None
        self.repacker = Repacker(settings, client, state, marks, chores, requeue.wake, why_not)
        self.queues: Sequence[WorkQueue[Any]] = (
            *Expiry(client, state).queues,
            *requeue.queues,
            *self.executor.queues,
            *early.queues,
            *gated.queues,
            *(*grower.queues, marks.queue, *self.repacker.queues),
            *(gatherer.queue, groups.queue, self._reclaimer.queue),
            GroupRepair(client, state, evictor, why_not).queue,
            *QueueStatus(client, state, why_not, sharing.stored, sharing.problems).queues,
            *claims.queues,
            DirectBinds(client, state, self.binder, events, why_not).queue,
        )

    def _refused(self, pod: PodState, verdict: Verdict) -> None:
        self._metrics.reasons[pod.uid] = verdict.outcome
        self._reclaimer.refused(pod)
        if group := self._state.groups.gathering(pod.uid):
            self._groups.refused(group)
            return
        self.requeue.refused(pod)
        if self._evicts:
            self.executor.refused(pod, verdict.failed.keys())
