"""The parts of `serve` that decide and write, wired to one state. It has no socket and no watch."""

from gpuctl.config.serve import ServeSettings
from gpuctl.kube.client import Client
from gpuctl.objects.resource_claims import DRA
from gpuctl.runtime.http import Probe
from gpuctl.scheduling.decisions import (
    Announce,
    Ask,
    CutShort,
    Evict,
    Grow,
    Migrate,
    Note,
    Settle,
    Start,
    WarnIdle,
)
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.answers import Answers
from gpuctl.server.controllers.bindings import Bindings
from gpuctl.server.controllers.claims import ClaimWriter
from gpuctl.server.controllers.direct_binds import DirectBinds
from gpuctl.server.controllers.group_repair import GroupRepair
from gpuctl.server.controllers.idle_pods import IdleNotices
from gpuctl.server.controllers.late_claims import LateClaims
from gpuctl.server.controllers.lodgers import Lodgers
from gpuctl.server.controllers.lost_pods import LostPods
from gpuctl.server.controllers.mirror import Mirror
from gpuctl.server.controllers.node_marks import NodeMarks
from gpuctl.server.controllers.pod_groups import PodGroupStatus
from gpuctl.server.controllers.queue_status import QueueStatus
from gpuctl.server.controllers.repack import Repacker
from gpuctl.server.controllers.rollouts import StalledRollouts
from gpuctl.server.controllers.scale_up import ScaleUp
from gpuctl.server.direct.binds import Binds
from gpuctl.server.direct.conditions import Conditions
from gpuctl.server.direct.nominees import Nominees
from gpuctl.server.driver import Driver
from gpuctl.server.evictions import Evictions
from gpuctl.server.executor import Executor, Wait
from gpuctl.server.extender.bind import Binder
from gpuctl.server.extender.filter import Filter
from gpuctl.server.extender.gate import GatedPods
from gpuctl.server.extender.holds import Holds
from gpuctl.server.extender.permit import Permit
from gpuctl.server.extender.preempt import Preempt
from gpuctl.server.extender.requeue import Requeue
from gpuctl.server.extender.stale_nominations import StaleNominations
from gpuctl.server.informers import Informers
from gpuctl.server.metrics import Metrics


class Scheduler:
    """The extender's verbs, and the queues behind them. `not_leader` names what forbids a write."""

    def __init__(
        self,
        settings: ServeSettings,
        client: Client,
        state: ClusterState,
        informers: Informers,
        metrics: Metrics,
        not_leader: Probe,
        until_active: Wait | None = None,
    ) -> None:
        self.executor = executor = Executor(client, not_leader, until_active)
        self.queues = executor.queues
        self.driver = driver = Driver(settings, executor, state)
        cycle, sharing = driver.cycle, informers.sharing
        evictions = Evictions(executor, state, metrics.evicted)
        state.expiry_listeners.append(metrics.promises.expired)
        claims = ClaimWriter(executor, state, settings.hand_off)
        driver.takeover_listeners.append(claims.take_over)

        self.mirror = None
        if settings.hand_off == DRA:
            self.mirror, late = (
                Mirror(executor, client, state, informers.nodes),
                LateClaims(executor),
            )
            informers.claim_listeners.append(late.follow)
            informers.removal_listeners.append(late.forget)
        requeue = Requeue(executor, state, metrics.wakes.inc)
        holds = Holds(state, requeue, settings.hold_seconds)
        permit = Permit(executor, state, driver, holds, requeue)
        self.filter = Filter(state, driver, holds, permit, metrics.reasons.__setitem__)
        self.binder = Binder(executor, state, holds, permit, claims)
        self.preempt = Preempt(state, driver)
        StaleNominations(executor, state)
        GatedPods(executor, state, settings.gate_after_pods, requeue, metrics.reasons.__setitem__)

        direct = Binds(executor, state, self.binder, permit)
        driver.keep_pace = direct.keep_pace
        informers.object_listeners.append(driver.soon)
        Conditions(executor, state, cycle.pending, metrics.reasons)
        Nominees(executor, state)
        lost = LostPods(settings, executor, state)
        informers.ended_listeners.append(lost.pod_ended)
        driver.takeover_listeners.append(lost.take_over)

        marks = NodeMarks(settings, executor, state, informers.nodes)
        scale_up = ScaleUp(settings, executor, state, cycle.provisioner, marks)
        informers.node_listeners.append(marks.follow)
        informers.ended_listeners.append(scale_up.pod_ended)
        self.repacker = Repacker(settings, executor, client, state, marks, cycle.consolidator)
        Bindings(executor, state, holds)
        GroupRepair(executor, state, evictions)
        QueueStatus(executor, state, cycle.pending, sharing.stored, sharing.problems)
        PodGroupStatus(executor, state, sharing.native)
        Answers(executor, state)
        StalledRollouts(executor, state)
        DirectBinds(executor, state, self.binder)

        def start(decision: Start) -> None:
            group = state.groups.gathering(decision.plan.bookings[0].uid)
            permit.gather(group, decision) if group else holds.nominate(decision)
            cycle.started(decision)
            direct.start(decision, group)

        driver.handlers |= {
            Start: start,
            Evict: evictions.start,
            Announce: evictions.announce,
            Note: evictions.note,
            WarnIdle: IdleNotices(executor, state).warn,
            Settle: Lodgers(executor, state).settle,
            Ask: lambda decision: requeue.wake(decision.uid),
            CutShort: lambda decision: requeue.cut_short(decision.uid),
            Grow: scale_up.soon,
            Migrate: self.repacker.consolidate,
        }
