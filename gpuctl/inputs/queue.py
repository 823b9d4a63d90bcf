"""Offering a snapshot's waiting pods to the allocator."""

from collections.abc import Iterable

from gpuctl.core.allocator.placement import find, place
from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking, Placement
from gpuctl.core.model.refusal import Refused
from gpuctl.core.model.request import Request
from gpuctl.core.policies import Policies
from gpuctl.inputs.model import BOUND, PLACED, Entry, Snapshot

_NO_NODES = "the input describes no node; add `kubectl get nodes,gpunodes -o json`, or use --nodes"


class Queue:
    """The policy first learns from the bound pods, as a `serve` that has just started does."""

    def __init__(self, snapshot: Snapshot, policy_name: str) -> None:
        self.snapshot, self.policies = snapshot, Policies(policy_name)
        self.candidates = snapshot.candidates()
        self._worded: dict[int, tuple[Refused, str]] = {}  # pods of one shape share a refusal
        ledger = snapshot.ledger
        relevant = [
            entry
            for entry in snapshot.entries.values()
            if entry.state != BOUND or entry.uses_gpu or _has_cards(snapshot, entry)
        ]
        self.policies.foresee(_requests(relevant))
        for request in _requests(entry for entry in relevant if entry.state == BOUND):
            self.policies.observe(ledger, request)
        self._described = any(node.name not in snapshot.unseen_nodes for node in ledger.nodes())

    def judge(self, entry: Entry) -> Placement | Refused:
        """Where it would go. A refusal is noted on the entry."""
        request, ledger = entry.request, self.snapshot.ledger
        assert request is not None
        outcome = place(ledger, request, self.candidates, self.policies.for_request(request))
        if isinstance(outcome, Refused):
            known, reason = self._worded.get(id(outcome), (None, ""))
            if known is not outcome:
                reason = messages.describe(outcome) if self._described else _NO_NODES
                self._worded[id(outcome)] = outcome, reason
            entry.code, entry.reason = outcome.nearest.code.label, reason
        return outcome

    def offer(self, entry: Entry, *, first_time: bool = True) -> bool:
        """Book it if it fits."""
        request, ledger = entry.request, self.snapshot.ledger
        assert request is not None
        if first_time:
            self.policies.observe(ledger, request)
        placement = find(ledger, request, self.candidates, self.policies.for_request(request))
        if placement is not None:
            self.book(entry, placement)
        return placement is not None

    def close(self) -> None:
        """Say why each remaining pod waits, in terms of the final state that the report shows."""
        for entry in self.snapshot.waiting():
            if isinstance(outcome := self.judge(entry), Placement):  # evictions have left room
                self.book(entry, outcome)

    def book(self, entry: Entry, placement: Placement) -> None:
        assert entry.request is not None
        self.snapshot.ledger.book(Booking.of(entry.request, placement))
        entry.state, entry.node, entry.code, entry.reason = PLACED, placement.node, None, None


def _has_cards(snapshot: Snapshot, entry: Entry) -> bool:
    node = snapshot.ledger.node(entry.node or "")
    return bool(node and node.cards)


def _requests(entries: Iterable[Entry]) -> list[Request]:
    return [entry.request for entry in entries if entry.request]
