"""What the cycle asks of whoever drives it: `serve` on a cluster, or a simulation on its own state.

The cycle itself only reserves cards and marks victims. Every effect on the world is one of these.
"""

import enum

from msgspec import Struct

from gpuctl.core.model.booking import Booking
from gpuctl.objects.rooms import Room
from gpuctl.scheduling.moves import Move
from gpuctl.scheduling.reservations import Rank, Reservation
from gpuctl.scheduling.workloads import Plan, Workload


class Start(Struct, frozen=True):
    """The room is free. Before the next step, bind the pods, or reserve it with this rank."""

    workload: Workload
    plan: Plan
    rank: Rank
    evicted_at: int | None = None


class Cause(enum.Enum):
    """Why a pod is evicted."""

    RECLAIMED = enum.auto()
    FAIR_SHARE = enum.auto()
    GUEST = enum.auto()
    IDLE = enum.auto()
    PREEMPTED = enum.auto()
    BROKEN = enum.auto()

    @property
    def reason(self) -> str:
        """That of its event."""
        return {Cause.PREEMPTED: "Preempted", Cause.BROKEN: "GroupIncomplete"}.get(
            self, "Reclaimed"
        )


class Victim(Struct, frozen=True):
    booking: Booking
    grace_s: int | None = None
    """In place of its own grace period, which is too long."""
    force: bool = False
    """It has delayed for as long as it may, and is deleted whatever its budget says."""


class Evict(Struct, frozen=True):
    """Evict these pods, in this order, for a reservation. They are already taken to be leaving."""

    reservation: Reservation
    victims: tuple[tuple[Victim, ...], ...]
    """In the sets that go together."""
    cause: Cause
    room: Room
    """To be noted on the waiting pod first."""
    straddles: bool = False
    """The last victim of a queue may take it below its guarantee."""


class Announce(Struct, frozen=True):
    """Tell borrowers that their budgets or grace periods hold only until then."""

    pods: tuple[Booking, ...]
    by_s: float


class Note(Struct, frozen=True):
    """Write on a pod that cards are kept for it."""

    room: Room


class Settle(Struct, frozen=True):
    """The cards that these guests run on are kept for nobody any more."""

    uids: tuple[str, ...]


class WarnIdle(Struct, frozen=True):
    """Tell a pod's owner that it has been idle for its queue's time."""

    uid: str
    since_s: float
    may_go: bool


class Ask(Struct, frozen=True):
    """Have kube-scheduler try a pod again: it could preempt, given a fresh refusal."""

    uid: str


class CutShort(Struct, frozen=True):
    """The search for this pod's victims ran out of steps, so some may exist."""

    uid: str


class Grow(Struct, frozen=True):
    """The nodes that are needed have been worked out anew. `Provisioner.growth` has them."""


class Migrate(Struct, frozen=True):
    """Make these moves in turn, and then tell `Consolidator.finished`.

    They empty a `node`, or make the room of a `reservation`.
    """

    moves: tuple[Move, ...]
    node: str = ""
    reservation: Reservation | None = None


Decision = Start | Evict | Announce | Note | Settle | WarnIdle | Ask | CutShort | Grow | Migrate
