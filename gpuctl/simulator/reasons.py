"""Saying why each pod that a run has left waits, and what the scheduler does for it meanwhile."""

import math
from collections.abc import Hashable, Iterable

from gpuctl.core.model import messages
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.refusal import Code, Refusal, Refused
from gpuctl.inputs.model import Outcome, Snapshot
from gpuctl.scheduling.admit import admit, judge
from gpuctl.scheduling.decisions import Cause
from gpuctl.scheduling.groups import Group
from gpuctl.scheduling.obstacles import (
    STALLED_ROLLOUT,
    stuck_in_the_way,
    waits_for_own_replicas,
    why_unmet,
)
from gpuctl.scheduling.pods import PodState, Problem, Stop
from gpuctl.scheduling.ranks import as_seen_by, unit_of, workload_of, yielding
from gpuctl.scheduling.reservations import Reason, Reservation
from gpuctl.scheduling.shortfall import why_group_waits
from gpuctl.scheduling.workloads import Workload
from gpuctl.text import listed

_NO_NODES = "the input describes no node; add `kubectl get nodes,gpunodes -o json`, or use --nodes"
_CUT_SHORT = "the search for pods to evict was cut short, so some may exist"
_KINDS_TRACED = 200  # beyond so many, a report does not look for what stands in each one's way


class Reasons:
    """Writes each pod's refusal into its outcome."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._state, self._nodes = snapshot, snapshot.state, snapshot.candidates()
        self.causes: dict[Reservation, Cause] = {}
        self.cut_short: set[str] = set()
        self.remarks: dict[str, str] = {}
        """By UID, what is being done for a pod, or what keeps it from its room."""
        self._worded: dict[int, tuple[Refused, Problem]] = {}  # pods of a shape share a refusal
        self._verdicts: dict[Group, tuple[int, dict[str, Placement], Problem | None]] = {}
        self._traced: dict[Hashable, str] = {}
        self._described = any(n.name not in snapshot.unseen_nodes for n in snapshot.ledger.nodes())

    def note(self, pods: Iterable[PodState]) -> None:
        """Call it while the cycle's reservations stand."""
        state, by_unit = self._state, dict[Hashable, list[PodState]]()
        for pod in pods:
            by_unit.setdefault(unit_of(state, pod), []).append(pod)
        has_stuck = any(pod.stop is Stop.STUCK for pod in state.pods.values())
        alike: dict[Hashable, Outcome] = {}
        for members in by_unit.values():
            is_contested = state.reservations or state.queues or has_stuck or self.cut_short
            needs_remark = is_contested or state.replicas.outgoing(members[0].uid)
            workload = workload_of(state, unit_of(state, members[0])) if needs_remark else None
            if workload and (remark := self._remark(members, workload, has_stuck)):
                self.remarks |= dict.fromkeys((pod.uid for pod in members), remark)
            if workload is None:
                self._judge_once(members, alike)
            else:
                behind = [each for each in yielding(state, workload) if each.is_for_limit]
                with as_seen_by(state, workload, behind):
                    self._judge_all(members)

    def judge(self, pod: PodState) -> Placement | Refused:
        """Where the pod would go. A refusal is noted in its outcome."""
        assert pod.request is not None
        state, outcome = self._state, self._snapshot.outcomes[pod.uid]
        group = state.groups.of(pod.uid)
        outcome.unknown = state.rules.judge(pod.uid).unknown + (
            group.terms.unknown if group else ()
        )
        if group and state.groups.gathering(pod.uid) and (found := self._judge_member(pod, group)):
            if isinstance(found, Placement):
                return found
            problem = found
            result: Placement | Refused = Refused(Refusal(code=Code.GROUP), {})
        elif isinstance(result := judge(state, pod.request, self._nodes), Refused):
            problem = self._problem(result)
        else:
            return result
        outcome.refusal = self.with_remark(pod, problem)
        return result

    def with_remark(self, pod: PodState, problem: Problem) -> Problem:
        remark = self.remarks.get(pod.uid)
        return Problem(problem.code, f"{problem.reason}; {remark}") if remark else problem

    def _judge_once(self, pods: list[PodState], alike: dict[Hashable, Outcome]) -> None:
        """With no queue, reservation or rule in play, pods of a shape have the same answer."""
        state, pod, outcomes = self._state, pods[0], self._snapshot.outcomes
        if pod.group or pod.request is None or state.rules.signature(pod.uid) is not None:
            self._judge_all(pods)
        elif first := alike.get(kind := (pod.request.shape, pod.request.constraints)):
            outcomes[pod.uid].refusal = first.refusal
            outcomes[pod.uid].unknown = first.unknown
        else:
            self._judge_all(pods)
            alike[kind] = outcomes[pod.uid]

    def _judge_all(self, pods: list[PodState]) -> None:
        for pod in pods:
            if isinstance(self.judge(pod), Placement):
                remark = self.remarks.get(pod.uid, "others are ahead of it")
                self._snapshot.outcomes[pod.uid].refusal = Problem(Code.NO_FREE_CARD.label, remark)

    def _remark(self, pods: list[PodState], workload: Workload, has_stuck: bool) -> str:
        own = next((pod.reservation for pod in pods if pod.reservation), None)
        if own and own.reason is not Reason.KEPT:
            return self._claim(own, workload)
        if self._state.is_behind(pods[0]):
            return "it replaces an idle pod that gave way, so it evicts nobody for now"
        if waits_for_own_replicas(self._state, workload, self._nodes):
            return STALLED_ROLLOUT
        if own:
            nodes = listed(sorted({each.node for each in own.bookings.values()}), 3)
            kept = f"it has waited long, so it gets the cards of {nodes} as they fall free"
            if own.expected_s < math.inf:
                left_s = max(math.ceil(own.expected_s - self._state.wall_s()), 0)
                kept += f", in {left_s:,} s at the latest"
            if own.is_for_limit:
                kept = "it has waited long, so its queue's later pods wait behind it"
            return "; ".join(filter(None, (self._trace(workload, has_stuck), kept)))
        if pods[0].uid in self.cut_short:
            return _CUT_SHORT
        return self._trace(workload, has_stuck)

    def _trace(self, workload: Workload, has_stuck: bool) -> str:
        state, first = self._state, workload.requests[0]
        if not first.shape.needs_gpu or not (
            state.reservations or workload.is_entitled or has_stuck
        ):
            return ""
        queue = state.queues.of(first.namespace)
        kind = (
            state.account_of(state.pods[first.uid]),
            workload.is_entitled,
            workload.kind(state.rules),
        )
        if kind not in self._traced and len(self._traced) < _KINDS_TRACED:
            said = self._reserved_for_others(workload)
            if not said and queue and workload.is_entitled:
                why = why_unmet(state, workload, self._nodes)
                said = f"it is within the guarantee of {queue.name}, but {why}"
            if not said and has_stuck:
                said = stuck_in_the_way(state, workload, self._nodes)
            self._traced[kind] = said
        return self._traced.get(kind, "")

    def _reserved_for_others(self, workload: Workload) -> str:
        state, uids = self._state, {each.uid for each in workload.requests}
        others = [each for each in state.reservations if uids.isdisjoint(each.bookings)]
        with as_seen_by(state, workload, others):
            plan = admit(state, workload, self._nodes) if others else None
        nodes = {each.node for each in plan.bookings} if plan else set()
        holders = [b for each in others for b in each.bookings.values() if b.node in nodes]
        holders = holders or [b for each in others if plan for b in each.bookings.values()]
        groups = ((each, state.groups.gathering(each.uid)) for each in holders)
        named = dict.fromkeys(f"the group {g.name}" if g else each.key for each, g in groups)
        return f"the room that it fits is reserved for {listed(list(named), 3)}" if named else ""

    def _claim(self, own: Reservation, workload: Workload) -> str:
        state = self._state
        victims = [p for each in own.victims if (p := state.pods.get(each.uid)) and p.held]
        if not victims:
            nodes = listed(sorted({each.node for each in own.bookings.values()}), 3)
            awaited = (p.key for uid in own.waits_for if (p := state.pods.get(uid)) and p.held)
            return f"it fits on {nodes} once {listed(sorted(awaited), 3)} has terminated"
        evicts = f"gpuctl evicts {listed(sorted(pod.key for pod in victims), 3)}"
        cause, queue = self.causes.get(own), state.queues.of(workload.requests[0].namespace)
        if cause is Cause.BROKEN:
            return f"{evicts}, whose group has long been below its minimum"
        if cause is Cause.FAIR_SHARE:
            return f"{evicts}, borrowed beyond a fair share"
        if cause is Cause.IDLE:
            return f"{evicts}, idle for longer than their queue allows"
        if cause is Cause.GUEST:
            return f"{evicts}, guests on the cards that were kept for it"
        if cause is Cause.PREEMPTED or queue is None:
            return f"{evicts}, which it outranks"
        if own.due_s is not None:
            evicts = f"in {math.ceil(own.due_s - state.wall_s()):,} s {evicts}"
            budgets = state.disruptions.budgets
            keys = {b.key for pod in victims for b in budgets.covering(pod.namespace, pod.labels)}
            if keys and not state.disruptions.allow(victims):
                evicts += f", when the disruption budget {listed(sorted(keys), 2)} holds no longer"
        if not workload.is_entitled:
            queue = state.queues.guarantor(workload.core.requests, workload.core.least) or queue
        return f"it is within the guarantee of {queue.name}, so {evicts}"

    def _judge_member(self, pod: PodState, group: Group) -> Placement | Problem | None:
        """None for a member that its group can start without, whose reason is its own."""
        state = self._state
        version, places, problem = self._verdicts.get(group, (-1, {}, None))
        if version != state.ledger.version:
            workload = workload_of(state, group)
            plan = workload and admit(state, workload, self._nodes)
            places = {b.uid: Placement(b.node, b.grants) for b in (plan.bookings if plan else ())}
            spare = not (group.lacking or group.terms.problem or group.terms.is_nested)
            problem = None if plan or spare else why_group_waits(state, group, self._nodes)
            if plan and not spare:
                problem = Problem(Code.GROUP.label, f"its group {group.name} can start without it")
            self._verdicts[group] = state.ledger.version, places, problem
        return places.get(pod.uid) or problem

    def _problem(self, refused: Refused) -> Problem:
        known, problem = self._worded.get(id(refused), (None, None))
        if known is not refused or problem is None:
            reason = messages.describe(refused) if self._described else _NO_NODES
            problem = Problem(refused.nearest.code.label, reason)
            self._worded[id(refused)] = refused, problem
        return problem
