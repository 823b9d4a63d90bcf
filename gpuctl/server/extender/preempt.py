"""The preempt verb: correcting the victims that kube-scheduler chose by a node's totals.

The cycle chooses, among the proposed nodes and those that only their cards refused. If its victims
are plain pods on a proposed node, kube-scheduler deletes them, and so nominates the pod there.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuctl.objects.pods import Pod
from gpuctl.scheduling.actions.claim import Claim
from gpuctl.scheduling.actions.evict import FRESH_S
from gpuctl.scheduling.actions.preempt import preempt
from gpuctl.scheduling.decisions import Cause, Decision, Evict, Victim
from gpuctl.scheduling.misses import MOST_WASTED
from gpuctl.scheduling.pods import Offered, PodState
from gpuctl.scheduling.ranks import as_seen_by, unit_of, workload_of
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Plan, Workload
from gpuctl.server.driver import Driver

Proposals = Mapping[str, list[str]]
"""By node, the UIDs of victims."""


class Preempt:
    """Answers kube-scheduler's proposals with at most one node, and victims that free its cards."""

    def __init__(self, state: ClusterState, driver: Driver) -> None:
        self._state, self._driver = state, driver

    def revise(self, manifest: Pod, proposals: Proposals) -> dict[str, list[str]]:
        """The node and victims to go ahead with. Empty if kube-scheduler should evict nobody."""
        state, driver = self._state, self._driver
        # kube-scheduler 1.34 takes an empty list of victims for an error.
        as_proposed = {node: uids for node, uids in proposals.items() if uids}
        if not manifest.names_gpuctl:
            return as_proposed
        pod = state.meet(manifest)
        if pod is None or pod.request is None or not pod.pending or pod.obstacle:
            return {}
        if not pod.request.shape.needs_gpu:
            return as_proposed
        self._note(pod, proposals)
        unit, kept = unit_of(state, pod), dict[str, list[str]]()

        def hand_over(decision: Decision) -> bool:
            is_own = isinstance(decision, Evict) and pod.uid in decision.reservation.bookings
            if isinstance(decision, Evict) and is_own and unit is pod:
                kept.update(self._for_kube_scheduler(decision, proposals))
            return is_own and bool(kept)

        workload = workload_of(state, pod) if unit is pod else None
        if workload and as_proposed and self._is_beyond_the_model(pod, workload):
            decisions = self._as_proposed(pod, replace(workload, offered={}), as_proposed)
            driver.carry_out([each for each in decisions if not hand_over(each)])
        else:
            driver.reach(unit, hand_over)
        return kept

    def violations(self, uids: Iterable[str]) -> int:
        """By how much deleting these pods exceeds their disruption budgets."""
        state = self._state
        running = (pod for uid in uids if (pod := state.pods.get(uid)) and not pod.leaving)
        return state.disruptions.violations(running)

    def _note(self, pod: PodState, proposals: Proposals) -> None:
        now_s, earlier = self._state.wall_s(), pod.refusal
        refused = earlier.nodes if earlier and now_s - earlier.at_s <= FRESH_S else ()
        pod.refusal = Offered(now_s, dict.fromkeys((*refused, *proposals)), is_proposal=True)
        if not self._driver.cycle.evictor.preempts:
            pod.refusal = replace(pod.refusal, nodes=proposals.keys())
            self._driver.cycle.pending.retry(unit_of(self._state, pod))
        if pod.passed:
            pod.passed = replace(pod.passed, nodes=dict.fromkeys((*pod.passed.nodes, *proposals)))
        self._driver.refused(pod)

    def _is_beyond_the_model(self, pod: PodState, workload: Workload) -> bool:
        """Whether the proposed victims may be there for a rule that the state cannot judge."""
        with as_seen_by(self._state, workload, ()):
            return pod.has_other_claims or bool(self._state.rules.judge(pod.uid).unknown)

    def _as_proposed(
        self, pod: PodState, workload: Workload, proposals: Proposals
    ) -> Iterable[Decision]:
        """All of one node's proposed victims go, and whoever else is on the cards that it needs."""
        own, pod.refusal = pod.reservation, None
        if self._state.is_behind(pod):
            return ()
        is_waiting = own is not None and not own.is_ready and own.reason is Reason.NOMINATED
        if is_waiting or not (pod.watched and pod.preempts) or pod.wasted >= MOST_WASTED:
            return ()
        plan = preempt(self._state, workload, required=proposals)
        if not isinstance(plan, Plan):
            return ()
        claim = Claim(plan, Cause.PREEMPTED, tuple(map(Victim, plan.evictions)))
        return self._driver.cycle.evictor.commit(pod, workload, claim, None)

    def _for_kube_scheduler(self, decision: Evict, proposals: Proposals) -> dict[str, list[str]]:
        """It deletes on one node only, would not finish a group, and uses up a Job's retries."""
        (booking,) = decision.reservation.bookings.values()
        victims = [unit[0].booking for unit in decision.victims if len(unit) == 1]
        is_plain = len(victims) == len(decision.victims) and all(
            each.node == booking.node and self._state.pods[each.uid].owner_kind != "Job"
            for each in victims
        )
        if decision.cause is Cause.PREEMPTED and booking.node in proposals and is_plain:
            return {booking.node: [each.uid for each in victims]}
        return {}
