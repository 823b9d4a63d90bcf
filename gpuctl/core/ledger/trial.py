"""What an open `Ledger.trial` must know to undo itself."""

from typing import NamedTuple

from gpuctl.core.ledger.node_state import NodeState
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import Node


class Booked(NamedTuple):
    booking: Booking
    had_place: bool
    """Whether the ledger's order already had a place for the pod, kept from an earlier release."""


class Released(NamedTuple):
    booking: Booking


class NodeChanged(NamedTuple):
    name: str
    before: Node | None


class Trial:
    """An undo log. Only `keep` is for the ledger's users."""

    __slots__ = ("before", "kept", "last_gain", "log", "version")

    def __init__(self, version: int, last_gain: int) -> None:
        self.version, self.last_gain = version, last_gain
        self.log: list[Booked | Released | NodeChanged] = []
        self.before: dict[str, tuple[list[str], int] | None] = {}
        """For each node touched, its pods' order and `last_gain`; None if the trial added it."""
        self.kept = False

    def keep(self) -> None:
        """Keep the changes when the block ends. An enclosing trial can still undo them."""
        self.kept = True

    def remember(self, name: str, state: NodeState | None) -> None:
        if name not in self.before:
            self.before[name] = (list(state.bookings), state.last_gain) if state else None

    def absorb(self, inner: "Trial") -> None:
        """Take over the changes of a nested trial that was kept."""
        self.log += inner.log
        for name, saved in inner.before.items():
            self.before.setdefault(name, saved)
