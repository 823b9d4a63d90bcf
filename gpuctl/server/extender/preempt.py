"""The preempt verb: correcting the victims that kube-scheduler chose by a node's totals.

kube-scheduler then deletes them itself. A pod has one nomination, and whichever of this verb and
the executor makes it first is the only one that evicts.
"""

from collections.abc import Iterable, Mapping

from gpuctl.core.model.request import Request
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.preempt import harm, leaving_from, preempt
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

Proposals = Mapping[str, list[str]]
"""By node, the UIDs of victims."""


class Preempt:
    """Answers kube-scheduler's proposals with at most one node, and victims that free its cards."""

    def __init__(self, state: ClusterState, executor: Executor) -> None:
        self._state, self._executor = state, executor

    def revise(self, manifest: Pod, proposals: Proposals) -> dict[str, list[str]]:
        """The node and victims to go ahead with. Empty if kube-scheduler should evict nobody."""
        state = self._state
        # kube-scheduler 1.34 takes an empty list of victims for an error.
        as_proposed = {node: uids for node, uids in proposals.items() if uids}
        if not manifest.names_gpuctl:
            return as_proposed
        pod = state.meet(manifest)
        if pod is None or (request := pod.request) is None or not self._is_free_to_evict(pod):
            return {}
        if not request.shape.needs_gpu:
            return as_proposed

        # Its victims may be there for a rule that the state cannot judge, so then they all stay.
        is_modelled = not (manifest.spec.resource_claims or self._has_unknowns(request))
        required: Proposals = {} if is_modelled else proposals
        plan = self._plan(request, proposals, required)
        if plan is None or self._executor_does_better(pod, plan):
            return {}
        booking = plan.bookings[0]
        node = booking.node
        uids = list(dict.fromkeys([*required.get(node, ()), *(v.uid for v in plan.evictions)]))
        if not uids and not leaving_from(state, node):
            # It fits by our account, so kube-scheduler knows of a shortage that we do not. Unless
            # it is merely behind, and still counts a pod that has gone.
            uids = proposals[node]
            if not uids or not state.pods.keys() >= set(uids):
                return {}
        self._executor.nominate(booking, uids)
        return {node: uids} if uids else {}

    def violations(self, uids: Iterable[str]) -> int:
        """By how much deleting these pods exceeds their disruption budgets."""
        state = self._state
        return state.disruptions.violations(filter(None, map(state.pods.get, uids)))

    def _is_free_to_evict(self, pod: PodState) -> bool:
        """A second round is allowed once the first one's victims have all gone."""
        if pod.bound or pod.terminating:
            return False
        return pod.assumed is None or (pod.stage is Stage.NOMINATED and not pod.assumed.victims)

    def _has_unknowns(self, request: Request) -> bool:
        with self._state.as_seen_by(request):
            return bool(self._state.rules.judge(request.uid).unknown)

    def _plan(self, request: Request, proposals: Proposals, required: Proposals) -> Plan | None:
        """Within the disruption budgets if that is possible, as kube-scheduler has it."""
        condemned = {uid for uids in required.values() for uid in uids}
        for within_budgets in (True, False):
            plan = preempt(
                self._state,
                Workload((request,)),
                proposals,
                within_budgets=within_budgets,
                condemned=condemned,
            )
            if isinstance(plan, Plan):
                return plan
        return None

    def _executor_does_better(self, pod: PodState, plan: Plan) -> bool:
        """The executor plans on the other nodes, whose totals would do, and within budgets."""
        other = self._executor.plan(pod)
        breaks_budgets = self.violations(victim.uid for victim in plan.evictions) > 0
        return isinstance(other, Plan) and (breaks_budgets or harm(other) < harm(plan))
