"""The preempt verb: correcting the victims that kube-scheduler chose by a node's totals.

kube-scheduler then deletes them itself. A pod has one nomination, and whichever of this verb and
the executor makes it first is the only one that evicts.
"""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from gpuctl.core.model.request import Request
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import other_claims
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.plan import Plan, Workload
from gpuctl.scheduling.pods import PodState, Stage
from gpuctl.scheduling.preempt import harm, preempt
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.victims import Evictions, leaving, leaving_from, units
from gpuctl.server.executor import Executor

Proposals = Mapping[str, list[str]]
"""By node, the UIDs of victims."""


class Preempt:
    """Answers kube-scheduler's proposals with at most one node, and victims that free its cards."""

    def __init__(
        self, state: ClusterState, executor: Executor, member_refused: Callable[[Group], object]
    ) -> None:
        self._state, self._executor, self._member_refused = state, executor, member_refused

    def revise(self, manifest: Pod, proposals: Proposals) -> dict[str, list[str]]:
        """The node and victims to go ahead with. Empty if kube-scheduler should evict nobody."""
        state = self._state
        # kube-scheduler 1.34 takes an empty list of victims for an error.
        as_proposed = {node: uids for node, uids in proposals.items() if uids}
        if not manifest.names_gpuctl:
            return as_proposed
        pod = state.meet(manifest)
        if group := state.groups.gathering(manifest.uid):
            self._member_refused(group)  # it preempts whole or not at all, so `serve` does it
            return {}
        if pod is None or (request := pod.request) is None or not self._is_free_to_evict(pod):
            return {}
        if not request.shape.needs_gpu:
            return as_proposed

        # Its victims may be there for a rule that the state cannot judge, so then they all stay.
        is_modelled = not (other_claims(manifest) or self._has_unknowns(request))
        required: Proposals = {} if is_modelled else proposals
        plan = self._plan(request, proposals, required)
        if plan is None or self._executor_does_better(pod, plan):
            return {}
        node = plan.bookings[0].node
        uids = list(dict.fromkeys([*required.get(node, ()), *(v.uid for v in plan.evictions)]))
        if not uids and not leaving_from(state, node):
            # It fits by our account, so kube-scheduler knows of a shortage that we do not. Unless
            # it is merely behind, and still counts a pod that has gone.
            uids = proposals[node]
            if not uids or not state.pods.keys() >= set(uids):
                return {}
        evictions = Evictions(state, pod.namespace, leaving(state))
        known = (state.pods[uid].bound for uid in uids if uid in state.pods)
        victims = evictions.whole(each for each in known if each and each.uid not in evictions.gone)
        if not evictions.spare_guarantees(victims):
            return {}
        if any(len(unit) > 1 for unit in units(state, victims)):
            # kube-scheduler deletes pods of one node only, and would not finish after a crash.
            if all(each.priority < request.priority for each in victims):
                self._executor.start(replace(plan, evictions=tuple(victims)))
            return {}
        self._executor.nominate(plan, uids)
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
