"""Running the scheduler on a snapshot: each plan is applied to the state, and to nothing else."""

import math
from collections.abc import Hashable

from gpuctl.core.model import messages
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.inputs.model import Snapshot
from gpuctl.scheduling.admit import admit, judge
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import Assumed, PodState, Problem, Stage
from gpuctl.scheduling.preempt import may_preempt, preempt
from gpuctl.scheduling.queues import Bound
from gpuctl.scheduling.reclaim import reclaim
from gpuctl.scheduling.shortfall import why_group_waits
from gpuctl.scheduling.victims import leaving_from
from gpuctl.text import listed

_NO_NODES = "the input describes no node; add `kubectl get nodes,gpunodes -o json`, or use --nodes"
_CUT_SHORT = "the search for pods to evict was cut short, so some may exist"


class DryRun:
    """The policy first learns from the bound pods, as a `serve` that has just started does."""

    def __init__(self, snapshot: Snapshot, policy_name: str) -> None:
        self.snapshot, self.state = snapshot, snapshot.state
        self.candidates = snapshot.candidates()
        self._worded: dict[int, tuple[Refused, Problem]] = {}  # pods of a shape share a refusal
        self._remarks: dict[str, str] = {}  # by UID, what a search for victims adds to a refusal
        self._tried: dict[Hashable, int] = {}  # the ledger's version at a group's last attempt
        self._verdicts: dict[Group, tuple[int, dict[str, Placement], Problem | None]] = {}
        self._claims: dict[Hashable, str] = {}
        self._described = any(n.name not in snapshot.unseen_nodes for n in snapshot.ledger.nodes())
        self.state.foresee(policy_name)
        self.state.mark_synced()

    def offer(self, pod: PodState, bound: Bound = Bound.LIMIT) -> bool:
        """Place the pod if it fits; a group's member, if enough of its group does."""
        if pod.booking is None and (workload := self._untried(pod, bound)):
            for request in workload.requests:
                self.state.observe(self.state.pods[request.uid])
            if plan := admit(self.state, workload, self.candidates, bound):
                self.apply(plan)
        return pod.booking is not None

    def offer_guaranteed(self, *, evicts: bool = False) -> None:
        """Serve the pods within their queue's guarantee first, since they would take it back."""
        for pod in self.snapshot.waiting() if self.state.queues else ():
            entitled = pod.uses_gpu and self.state.queues.of(pod.namespace)
            if entitled and not self.offer(pod, Bound.GUARANTEE) and evicts:
                workload = self._untried(pod, reclaim)
                if workload and not admit(self.state, workload, self.candidates):
                    self._evict(pod, reclaim(self.state, workload, self.candidates, early=False))

    def preempt(self, pod: PodState) -> None:
        """Evict lower priorities for a pod that `offer` has turned down, if that makes room."""
        if may_preempt(self.state, pod) and (workload := self._untried(pod, preempt)):
            self._evict(pod, preempt(self.state, workload, self.candidates))

    def judge(self, pod: PodState) -> Placement | Refused:
        """Where the pod would go. A refusal is noted in its outcome."""
        assert pod.request is not None
        state, outcome = self.state, self.snapshot.outcomes[pod.uid]
        group = state.groups.of(pod.uid)
        outcome.unknown = state.rules.judge(pod.uid).unknown + (
            group.terms.unknown if group else ()
        )
        if group and state.groups.gathering(pod.uid) and (found := self._judge_member(pod, group)):
            if isinstance(found, Placement):
                return found
            problem = found
            result: Placement | Refused = Refused(Refusal(code=Code.GROUP), {})
        elif isinstance(result := judge(state, pod.request, self.candidates), Refused):
            problem = self._problem(result)
        else:
            return result
        remark = self._remarks.get(pod.uid) or self._claim(pod)
        outcome.refusal = (
            Problem(problem.code, f"{problem.reason}; {remark}") if remark else problem
        )
        return result

    def close(self) -> None:
        """Say why each remaining pod waits, in terms of the final state that the report shows."""
        state = self.state
        for pod in self.snapshot.waiting():
            if pod.waiting and isinstance(self.judge(pod), Placement):  # evictions have left room
                self.offer(pod)
        nominated = [state.pods[uid] for uid in state.nominations]
        for pod in nominated:
            state.forget(pod.uid)
        for pod in nominated:
            if pod.waiting and isinstance(self.judge(pod), Placement):
                self.offer(pod)

    def apply(self, plan: Plan) -> None:
        """Book a plan's pods. Its victims must have left."""
        outcomes, groups = self.snapshot.outcomes, self.state.groups
        for booking in plan.bookings:
            self.state.assume(Assumed(Stage.RESERVED, booking))
            unknown = plan.unknown.get(booking.uid, ())
            if group := groups.of(booking.uid):
                unknown += group.terms.unknown
            if booking.uid in outcomes or unknown:
                outcome = outcomes[booking.uid]
                outcome.refusal, outcome.unknown = None, unknown

    def _untried(self, pod: PodState, way: Hashable) -> Workload | None:
        """What the pod is placed with, unless that was tried this way and nothing has changed."""
        if group := self.state.groups.gathering(pod.uid):
            if self._tried.get((group, way)) == self.state.ledger.last_gain:
                return None
            self._tried[group, way] = self.state.ledger.last_gain
        return self.state.workload_of(pod)

    def _evict(self, pod: PodState, plan: Plan | NoPlan) -> None:
        state = self.state
        if isinstance(plan, NoPlan):
            self._remarks |= {pod.uid: _CUT_SHORT} if plan.ran_out else {}
            return
        group, queue = state.groups.gathering(pod.uid), state.queues.of(pod.namespace)
        why = f"it would be evicted for {f'the group {group.name}' if group else pod.key}"
        why += f", within the guarantee of {queue.name}" if queue and plan.reclaims else ""
        victims = [state.pods[each.uid] for each in plan.evictions]
        for victim in victims:
            state.disruptions.spend(victim)
            self.snapshot.unbind(victim, why)
        self.snapshot.outcomes[plan.bookings[0].uid].victims = tuple(each.key for each in victims)
        nodes = sorted({booking.node for booking in plan.bookings})
        if not (leaving := {uid for node in nodes for uid in leaving_from(state, node)}):
            self.apply(plan)
        elif not self.offer(pod):  # as in `serve`, it keeps its room while those pods stop
            names = listed(sorted(state.pods[uid].key for uid in leaving), 3)
            for each in plan.bookings:
                state.assume(Assumed(Stage.NOMINATED, each, victims=frozenset(leaving)))
                self._remarks[each.uid] = f"it fits on {each.node} once {names} has terminated"

    def _judge_member(self, pod: PodState, group: Group) -> Placement | Problem | None:
        """None for a member that its group can start without, whose reason is its own."""
        state = self.state
        version, places, problem = self._verdicts.get(group, (-1, {}, None))
        if version != state.ledger.version:
            workload = group.workload()
            plan = workload and admit(state, workload, self.candidates)
            places = {b.uid: Placement(b.node, b.grants) for b in (plan.bookings if plan else ())}
            spare = not group.lacking and not group.terms.problem
            problem = None if plan or spare else why_group_waits(state, group, self.candidates)
            if plan and not spare:
                problem = Problem(Code.GROUP.label, f"its group {group.name} can start without it")
            self._verdicts[group] = state.ledger.version, places, problem
        return places.get(pod.uid) or problem

    def _claim(self, pod: PodState) -> str:
        """What the pod's guarantee entitles it to, which a plain run does not carry out."""
        state = self.state
        if (
            (queue := state.queues.of(pod.namespace)) is None
            or not pod.uses_gpu
            or pod.request is None
        ):
            return ""
        kind = state.groups.gathering(pod.uid) or Workload((pod.request,)).kind(state.rules)
        if (key := (queue.name, kind, state.ledger.version)) not in self._claims:
            workload, said = state.workload_of(pod), ""
            plan = reclaim(state, workload, self.candidates) if workload else None
            if isinstance(plan, Plan) and plan.evictions:
                when = f"in {math.ceil(plan.wait_s):,} s " * bool(plan.wait_s)
                names = listed(sorted(each.key for each in plan.evictions), 3)
                said = f"it is within the guarantee of {queue.name}, so {when}gpuctl evicts {names}"
            self._claims[key] = said
        return self._claims[key]

    def _problem(self, refused: Refused) -> Problem:
        known, problem = self._worded.get(id(refused), (None, None))
        if known is not refused or problem is None:
            reason = messages.describe(refused) if self._described else _NO_NODES
            problem = Problem(refused.nearest.code.label, reason)
            self._worded[id(refused)] = refused, problem
        return problem
