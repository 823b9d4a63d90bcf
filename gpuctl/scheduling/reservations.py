"""The one way in which cards are held for a workload that has no node yet.

A reservation's bookings are in the ledger, on top of any pods whose leaving it waits for. It always
has a deadline, and before that it gives way only to a higher rank.
"""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuctl.core.model.booking import Booking

Turn = tuple[float, str]
"""A place among equals: the time of creation, and then the name."""
FIRST: Turn = (-math.inf, "")
PROMPT_S = 120.0
"""A guarantee that has its room within this time gives way to no other."""
SLOW_CLAIM = 2
"""The place among guarantees of one whose room takes over ten minutes."""
SOON_S = 570.0
"""A pod whose grace period ends within this time is about to leave."""
Owner = tuple[str, str]
"""A namespace, and the name of what makes the pods again."""


class Reason(enum.Enum):
    """Why cards are reserved. The values label a metric."""

    HELD = "held"
    """Filter has answered with the node, or another scheduler has nominated it."""
    NOMINATED = "nominated"
    """It is the workload's turn, and the room is free or is being made."""
    GATHERED = "gathered"
    """Enough of a group have free cards, and keep them until all are bound or none will be."""
    KEPT = "kept"
    """The workload has waited long, and gets these cards as the pods on them end."""


class Level(enum.IntEnum):
    """The first part of a rank."""

    BINDING = 0
    """A group whose Bindings are being written."""
    GUARANTEE = 1
    HELD = 2
    """A borrower that kube-scheduler has passed, or a moved pod's replacement."""
    REPAIR = 3
    """What a partly bound or broken group lacks."""
    INHERITED = 4
    """It is beyond its queue's guarantee, and within that of an ancestor."""
    ORDINARY = 5
    SPARE = 6
    """Gives way to everybody."""


class Rank(NamedTuple):
    """The smaller of two ranks is the higher."""

    level: Level
    place: float = 0
    """Minus the priority. Among guarantees, it is how long a claim will take."""
    turn: Turn = FIRST
    """Only cards that are kept give way to an older equal."""


@dataclass(eq=False, slots=True)
class Reservation:
    """Cards for one workload. Only `ClusterState` changes what it has in the ledger."""

    reason: Reason
    rank: Rank
    deadline_s: float
    """Like all times in the scheduler, in seconds since 1970."""
    bookings: dict[str, Booking] = field(default_factory=dict)
    """By pod UID."""
    bases: dict[str, object] = field(default_factory=dict)
    """By pod UID, the node and the shape by which its cards were chosen."""
    waits_for: frozenset[str] = frozenset()
    """The UIDs of the pods that must leave first."""
    needs_turn: bool = False
    """Even with none of those, the cycle must check it and start it, with its whole group."""
    victims: tuple[Booking, ...] = ()
    """Those of them that are evicted for it."""
    due_s: float | None = None
    """When they will be, if that is not yet."""
    planned_s: float = 0.0
    evicted_at: int | None = None
    """Once anybody has been evicted or moved for it: how many pods had been seen by then."""
    is_moving: bool = False
    """The pods that it waits for are moved, one after another."""
    limit: tuple[str, int] | None = None
    """The line of a queue under whose limit it keeps headroom. The cards are free for others."""
    expected_s: float = math.inf
    """When the pods that it waits for will have gone, if that is settled."""
    is_swap: bool = False
    """For kept cards: one pod has all of them, so none stands idle meanwhile."""
    heir: Owner | None = None
    """It is for this owner's next pod, which may not exist yet."""
    steers: bool = False
    """That pod is to have these very cards."""

    @property
    def is_for_limit(self) -> bool:
        return self.limit is not None

    @property
    def is_ready(self) -> bool:
        """Whether the room is free, and only its Binding is awaited."""
        return not (self.waits_for or self.needs_turn) and self.reason is not Reason.KEPT

    @property
    def is_tentative(self) -> bool:
        """Whether its queue's guarantee is still open to other pods."""
        return self.reason is Reason.KEPT or self.heir is not None

    @property
    def is_far_off(self) -> bool:
        """Whether it borrows, and waits for longer than a pod within the guarantee may have to."""
        return self.rank.level > Level.HELD and self.planned_s + SOON_S < self.expected_s < math.inf

    def yields_to(self, rank: Rank, seen: int) -> bool:
        """Room that evictions have made is not for those who waited then, and could not make it."""
        return rank < self.rank and (self.evicted_at is None or seen > self.evicted_at)
