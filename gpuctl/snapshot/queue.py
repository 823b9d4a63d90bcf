"""Offering a snapshot's waiting pods to the allocator."""

from collections.abc import Iterable

from gpuctl.core import wording
from gpuctl.core.booking import Booking, Placement
from gpuctl.core.placement import place
from gpuctl.core.policies import Policies
from gpuctl.core.refusal import Refused
from gpuctl.core.request import Request
from gpuctl.snapshot.model import BOUND, PLACED, Entry, Snapshot

_NO_NODES = "the input describes no node; add `kubectl get nodes,gpunodes -o json`, or use --nodes"


class Queue:
    """The policy first learns from the bound pods, as a `serve` that has just started does."""

    def __init__(self, snapshot: Snapshot, policy_name: str) -> None:
        self.snapshot, self.policies = snapshot, Policies(policy_name)
        self.candidates = snapshot.candidates()
        self._worded: tuple[Refused | None, str] = (None, "")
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

    def judge(self, entry: Entry, *, first_time: bool = True) -> Placement | Refused:
        """Where it would go. A refusal is noted on the entry."""
        request, ledger = entry.request, self.snapshot.ledger
        assert request is not None
        if first_time:
            self.policies.observe(ledger, request)
        outcome = place(ledger, request, self.candidates, self.policies.for_request(request))
        if isinstance(outcome, Refused):
            if outcome is not self._worded[0]:
                self._worded = outcome, wording.describe(outcome) if self._described else _NO_NODES
            entry.code, entry.reason = outcome.nearest.code.label, self._worded[1]
        return outcome

    def offer(self, entry: Entry, *, first_time: bool = True) -> bool:
        """Book it if it fits."""
        outcome = self.judge(entry, first_time=first_time)
        if isinstance(outcome, Placement):
            self.book(entry, outcome)
        return isinstance(outcome, Placement)

    def book(self, entry: Entry, placement: Placement) -> None:
        assert entry.request is not None
        self.snapshot.ledger.book(Booking.of(entry.request, placement))
        entry.state, entry.node, entry.code, entry.reason = PLACED, placement.node, None, None


def _has_cards(snapshot: Snapshot, entry: Entry) -> bool:
    node = snapshot.ledger.node(entry.node or "")
    return bool(node and node.cards)


def _requests(entries: Iterable[Entry]) -> list[Request]:
    return [entry.request for entry in entries if entry.request]
