"""A cluster at one moment: its ledger, and what is known of each pod."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.objects.budgets import Budget
from gpuctl.objects.gpupods import GpuPod

BOUND, PLACED, PENDING, INVALID = "bound", "placed", "pending", "invalid"


@dataclass(slots=True)
class Entry:
    """A pod that is not terminal. Its cards, if it has any, are in the ledger under its UID."""

    uid: str
    namespace: str
    name: str
    state: str = PENDING
    request: Request | None = None
    """None if it cannot be placed at all; `code` and `reason` then say why."""
    node: str | None = None
    code: str | None = None
    reason: str | None = None
    uses_gpu: bool = False
    inferred: bool = False
    """Nothing recorded which of its node's cards it has."""
    owner_kind: str = ""
    terminating: bool = False
    preempts: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)
    created_s: int | None = None
    lifetime_s: int | None = None
    """The last two come from a trace."""
    waited_s: int | None = None
    last_booking: Booking | None = None
    """In a replay, what it held before it ended."""
    moved_from: str | None = None
    victims: tuple[str, ...] = ()
    """The pods that would be evicted to make room for it."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def movable(self) -> bool:
        """Whether it would be made again, and could go elsewhere, if it were evicted."""
        pinned = self.owner_kind in ("DaemonSet", "Node")
        return self.request is not None and not pinned and not self.terminating


@dataclass
class Snapshot:
    ledger: Ledger = field(default_factory=Ledger)
    entries: dict[str, Entry] = field(default_factory=dict)
    """By UID. Waiting pods are in the order in which they are to be placed."""
    unseen_nodes: set[str] = field(default_factory=set)
    """Known only from their pods' records. They take no new pods."""
    gpupods: dict[str, GpuPod] = field(default_factory=dict)
    """By pod UID."""
    budgets: list[Budget] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def fork(self) -> "Snapshot":
        entries = {uid: replace(entry) for uid, entry in self.entries.items()}
        return replace(
            self, ledger=self.ledger.fork(), entries=entries, warnings=list(self.warnings)
        )

    def candidates(self) -> Candidates | None:
        """The nodes that may take pods, in the form that `place` wants."""
        if not self.unseen_nodes:
            return None
        return Candidates(n.name for n in self.ledger.nodes() if n.name not in self.unseen_nodes)

    def waiting(self) -> list[Entry]:
        return [each for each in self.entries.values() if each.state == PENDING and each.request]
