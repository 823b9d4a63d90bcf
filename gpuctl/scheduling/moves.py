"""Which pods may be moved, and one move at a time.

A move is an eviction, followed by the scheduling of the pod's replacement. It is judged in the
state that the moves before it leave, so a list of moves can be carried out in its order. Each is
taken to end, with the replacement ready, before the next begins: a disruption budget that allows
one eviction thus allows them all.
"""

from collections.abc import Callable, Collection, Mapping

from msgspec import Struct

from gpuctl.core.allocator.placement import find, named_rows, place
from gpuctl.core.ledger.arrays import Bools
from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.budget import PLACEMENT_STEPS, WorkBudget
from gpuctl.core.model.exclusions import Exclusions
from gpuctl.core.model.refusal import Code
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Policy, make_policy
from gpuctl.objects.selectors import SelectorIndex
from gpuctl.objects.ties import Tie, is_group_tie
from gpuctl.scheduling.move_rules import MoveRules
from gpuctl.scheduling.pinned import place_on
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.quotas import Bound
from gpuctl.scheduling.reservations import Owner
from gpuctl.scheduling.rules import Unknown
from gpuctl.scheduling.rules.facts import Term
from gpuctl.scheduling.state import ClusterState

_MOVE_STEPS = 20
_NOT_OFFERED = Code.NO_NODES
"""Bars the nodes that a move may not use. It is the farthest of all misses, so it hides none."""
_VOLUMES = Unknown("volume zone", "kubectl get pv,pvc -A -o json")


class Move(Struct, frozen=True):
    """A pod's booking, and that of its replacement."""

    before: Booking
    after: Booking


class Stay(Tie, frozen=True):
    """A tie that more input might lift."""

    unknown: tuple[Unknown, ...] = ()


def tie_of(state: ClusterState, pod: PodState) -> Tie | None:
    """Why advice must leave the pod where it is. None if it may be moved."""
    if pod.terminating or pod.leaving:
        return Tie("terminating", "it is already being deleted")
    if pod.tie is not None and not (is_group_tie(pod.tie) and _is_group_of_one(state, pod)):
        return pod.tie
    if pod.request is None or (pod.booking is not None and pod.booking.unsettled):
        return Tie("unreadable", "gpuctl cannot tell what it needs or holds")
    if local := state.rules.has_local_data(pod.uid):
        return Tie("local-data", "it has data on its node")
    if not state.disruptions.allow([pod]):
        keys = [b.key for b in state.disruptions.budgets.covering(pod.namespace, pod.labels)]
        why = "its last eviction failed"
        if len(keys) == 1:
            why = f"the disruption budget {keys[0]} allows no disruption"
        elif keys:
            why = f"the API server evicts no pod that has several budgets ({', '.join(keys)})"
        return Tie("disruption-budget", why)
    if unknown := state.rules.judge(pod.uid).unknown or ((_VOLUMES,) if local is None else ()):
        rules = " and ".join(dict.fromkeys(each.rule for each in unknown))
        return Stay("unknown", f"the input does not settle its {rules}", unknown)
    return None


def _is_group_of_one(state: ClusterState, pod: PodState) -> bool:
    """KAI and Volcano give every pod a group. One with a minimum of 1 ties nobody."""
    group = state.groups.of(pod.uid)
    return group is not None and group.terms.minimum == 1 and not group.gathers


class Mover:
    """Makes moves in the ledger. Call it inside a trial, and make a new one when the state changes.

    `resized` has, by UID, what a pod's replacement will ask for if that is not what it has now.
    `pinned` has, by owner, why none of its pods may be moved. Whoever proposes moves gives the
    `rules` for a safe one. Without them, a move need only be possible.
    """

    def __init__(
        self,
        state: ClusterState,
        budget: WorkBudget,
        *,
        resized: Mapping[str, Request] | None = None,
        pinned: Mapping[Owner, Tie] | None = None,
        rules: MoveRules | None = None,
    ) -> None:
        self.state, self.budget, self.policy = state, budget, make_policy("binpack")
        self._resized, self._pinned, self._rules = resized or {}, pinned or {}, rules
        self._ties: dict[str, Tie | None] = {}
        self._needing: dict[Term, list[str]] = {}  # the pods that have each term of affinity
        self._needed: SelectorIndex[Term] = SelectorIndex()
        for uid, terms in state.rules.affinities():
            for term in terms:
                if not self._needing.setdefault(term, []):
                    spaces = term.namespaces if term.namespace_selector is None else None
                    self._needed.add(term, term.selector, spaces)
                self._needing[term].append(uid)

    def tie(self, uid: str) -> Tie | None:
        """`tie_of`, worked out once."""
        if uid not in self._ties:
            pod = self.state.pods[uid]
            if pod.held is None or (pod.assumed and pod.assumed.sent_version):
                self._ties[uid] = Tie("starting", "it is being scheduled")
            else:
                pinned = self._pinned.get(pod.owner) if pod.owner else None
                unsafe = self._rules.tie(pod) if self._rules else None
                self._ties[uid] = tie_of(self.state, pod) or unsafe or pinned
        return self._ties[uid]

    def move(self, uid: str, rows: Bools, policy: Policy | None = None) -> Move | None:
        """Book the pod at its best place among these rows of the table, or change nothing."""
        ledger, request = self.state.ledger, self._request(uid)

        def choose(excluded: Exclusions) -> Placement | None:
            steps = self.budget.part(PLACEMENT_STEPS)
            return find(
                ledger, request, None, policy or self.policy, excluded=excluded, budget=steps
            )

        return self._move(request, rows, choose)

    def move_to(self, after: Booking) -> Move | None:
        """Make a move whose node and cards someone else chose, if it is allowed and fits."""
        return self.move_onto(after.uid, after.node, [grant.uuid for grant in after.grants])

    def move_onto(self, uid: str, node: str, uuids: Collection[str] = ()) -> Move | None:
        """As `move_to`. With no UUIDs, any of the node's cards will do."""
        ledger, request = self.state.ledger, self._request(uid)
        rows = named_rows(ledger.table(), [node])

        def choose(excluded: Exclusions) -> Placement | None:
            barred = not rows.any() or excluded.bars(ledger.table().rows[node])
            return None if barred else place_on(ledger.books(node), request, uuids)

        return self._move(request, rows, choose)

    def why_not(self, uid: str, rows: Bools) -> Tie:
        """Why `move` found no place."""
        ledger, request = self.state.ledger, self._written(uid)
        with ledger.trial():
            before = ledger.release(uid)
            assert before is not None
            if isinstance(excluded := self._excluded(before, rows), Tie):
                return excluded
            outcome = place(ledger, request, None, self.policy, excluded=excluded)
            node = ledger.node(outcome.node) if isinstance(outcome, Placement) else None
            if node and self._rules and (tie := self._rules.broken_on(self.state, uid, node)):
                return tie
        reason = "no other node in use takes it"
        if not isinstance(outcome, Placement) and outcome.nearest.code is not _NOT_OFFERED:
            reason += f": {messages.describe_node(outcome.nearest)}"
        return Tie("no-room", reason)

    def _request(self, uid: str) -> Request:
        written = self._written(uid)
        return self._rules.request(self.state.pods[uid], written) if self._rules else written

    def _written(self, uid: str) -> Request:
        request = self._resized.get(uid) or self.state.pods[uid].request
        assert request is not None
        return request

    def _move(
        self, request: Request, rows: Bools, choose: Callable[[Exclusions], Placement | None]
    ) -> Move | None:
        ledger = self.state.ledger
        if self.tie(request.uid) or not self.budget.spend(_MOVE_STEPS):
            return None
        if self._rules and (safe := self._rules.open_rows(self.state, request.uid)) is not None:
            rows = rows & safe
        with ledger.trial() as trial:
            before = ledger.release(request.uid)
            if before is None or isinstance(excluded := self._excluded(before, rows), Tie):
                return None
            if (found := choose(excluded)) is None:
                return None
            after = Booking.of(request, found)
            if self.state.queues.passed(after, Bound.LIMIT):
                return None
            ledger.book(after)
            trial.keep()
        return Move(before, after)

    def _excluded(self, before: Booking, rows: Bools) -> Exclusions | Tie:
        """The rows that are closed to a pod that has been released."""
        verdict = self.state.rules.judge(before.uid)
        if verdict.refusal is not None:
            why = messages.describe_node(verdict.refusal)
            return Tie("no-room", f"its replacement would not be scheduled: {why}")
        if verdict.unknown:
            return Stay("unknown", "the input does not settle where it may go", verdict.unknown)
        own = verdict.excluded or Exclusions({})
        by_code = {**own.by_code, _NOT_OFFERED: ~rows}
        needed, near = self._near_dependants(before)
        if near is not None:
            by_code[Code.POD_AFFINITY] = ~near | by_code.get(Code.POD_AFFINITY, False)

        def subject(code: Code, row: int) -> str:
            return own.subject(code, row) or (needed if code is Code.POD_AFFINITY else "")

        return Exclusions(by_code, subject)

    def _near_dependants(self, before: Booking) -> tuple[str, Bools | None]:
        """The rows that keep it beside the pods whose affinity it meets.

        kube-scheduler would let it go, and those pods could then not be replaced.
        """
        ledger, pod = self.state.ledger, self.state.pods[before.uid]

        def value(node_name: str, key: str) -> str | None:
            return node.labels.get(key) if (node := ledger.node(node_name)) else None

        kept, why = {}, ""
        for term in self._needed.candidates(pod.namespace, pod.labels):
            key, here = term.topology_key, value(before.node, term.topology_key)
            if here is not None and term.selector.matches(pod.labels):
                others = filter(None, map(ledger.booking, self._needing[term]))
                if other := next((b for b in others if value(b.node, key) == here), None):
                    kept[key], why = here, f"{other.key} needs it with the same {key}"
        if not kept:
            return "", None
        near = (node.name for node in ledger.nodes() if kept.items() <= node.labels.items())
        return why, named_rows(ledger.table(), near)


def largest_first(booking: Booking) -> tuple[int, ...]:
    """Orders the pods that leave a place, since the large ones are the hardest to house."""
    grants, host = booking.grants, booking.host
    memory_mib, compute = sum(g.memory_mib for g in grants), sum(g.compute for g in grants)
    return -len(grants), -memory_mib, -compute, -host.cpu_milli, -host.memory_bytes


def usable_rows(state: ClusterState) -> Bools:
    """The nodes that advice may send a pod to, even one that tolerates everything."""
    usable = (node.name for node in state.ledger.nodes() if node.ready and not node.cordoned)
    return named_rows(state.ledger.table(), usable)
