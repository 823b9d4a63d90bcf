"""Running the scheduler on a snapshot: each plan is applied to the state, and to nothing else."""

from gpuctl.core.model import messages
from gpuctl.core.model.booking import Placement
from gpuctl.core.model.refusal import Refused
from gpuctl.inputs.model import Snapshot
from gpuctl.scheduling.admit import admit, judge
from gpuctl.scheduling.plan import NoPlan, Plan, Workload
from gpuctl.scheduling.pods import Assumed, PodState, Problem, Stage
from gpuctl.scheduling.preempt import leaving_from, may_preempt, preempt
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
        self._described = any(n.name not in snapshot.unseen_nodes for n in snapshot.ledger.nodes())
        self.state.foresee(policy_name)
        self.state.mark_synced()

    def offer(self, pod: PodState) -> bool:
        """Place the pod if it fits."""
        assert pod.request is not None
        self.state.observe(pod)
        plan = admit(self.state, Workload((pod.request,)), self.candidates)
        if plan is not None:
            self._apply(plan)
        return plan is not None

    def preempt(self, pod: PodState) -> None:
        """Evict for a pod that `offer` has turned down, if that makes room for it."""
        state = self.state
        if pod.request is None or not may_preempt(state, pod):
            return
        plan = preempt(state, Workload((pod.request,)), self.candidates)
        if isinstance(plan, NoPlan):
            self._remarks |= {pod.uid: _CUT_SHORT} if plan.ran_out else {}
            return
        victims = [state.pods[each.uid] for each in plan.evictions]
        for victim in victims:
            state.disruptions.spend(victim)
            self.snapshot.unbind(victim, f"it would be evicted for {pod.key}")
        self.snapshot.outcomes[pod.uid].victims = tuple(victim.key for victim in victims)
        booking = plan.bookings[0]
        if not (leaving := leaving_from(state, booking.node)):
            self._apply(plan)
        elif not self.offer(pod):  # as in `serve`, it keeps its room while those pods stop
            state.assume(Assumed(Stage.NOMINATED, booking, victims=frozenset(leaving)))
            names = listed(sorted(state.pods[uid].key for uid in leaving), 3)
            self._remarks[pod.uid] = f"it fits on {booking.node} once {names} has terminated"

    def judge(self, pod: PodState) -> Placement | Refused:
        """Where the pod would go. A refusal is noted in its outcome."""
        assert pod.request is not None
        result, outcome = judge(self.state, pod.request, self.candidates), self.snapshot.outcomes
        outcome[pod.uid].unknown = self.state.rules.judge(pod.uid).unknown
        if isinstance(result, Refused):
            outcome[pod.uid].refusal = self._problem(result, self._remarks.get(pod.uid))
        return result

    def close(self) -> None:
        """Say why each remaining pod waits, in terms of the final state that the report shows."""
        state = self.state
        for pod in self.snapshot.waiting():
            if isinstance(self.judge(pod), Placement):  # evictions have left room
                self.offer(pod)
        nominated = [state.pods[uid] for uid in state.nominations]
        for pod in nominated:
            state.forget(pod.uid)
        for pod in nominated:
            if isinstance(self.judge(pod), Placement):
                self.offer(pod)

    def _apply(self, plan: Plan) -> None:
        outcomes = self.snapshot.outcomes
        for booking in plan.bookings:
            self.state.assume(Assumed(Stage.RESERVED, booking))
            if booking.uid in outcomes or booking.uid in plan.unknown:
                outcome = outcomes[booking.uid]
                outcome.refusal, outcome.unknown = None, plan.unknown.get(booking.uid, ())

    def _problem(self, refused: Refused, remark: str | None) -> Problem:
        known, problem = self._worded.get(id(refused), (None, None))
        if known is not refused or problem is None:
            reason = messages.describe(refused) if self._described else _NO_NODES
            problem = Problem(refused.nearest.code.label, reason)
            self._worded[id(refused)] = refused, problem
        return Problem(problem.code, f"{problem.reason}; {remark}") if remark else problem
