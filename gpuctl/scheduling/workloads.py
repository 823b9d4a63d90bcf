"""What the scheduler is asked to place, and what it answers. A plan changes nothing by itself."""

from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.scheduling.quorum import Quorum
from gpuctl.scheduling.reservations import Level, Rank
from gpuctl.scheduling.rules import Rules, Unknown
from gpuctl.scheduling.selection import Selection


class Workload(Struct, frozen=True):
    """Pods that are placed all together or not at all. A plain pod is a workload of one."""

    requests: tuple[Request, ...]
    needed: int = 0
    """So many suffice, if the `quorum` agrees, and as many more as fit are placed. 0 means all."""
    within: str = ""
    near: str = ""
    """The node labels of `gpuctl.io/group-within` and `gpuctl.io/group-near`."""
    beside: frozenset[str] = frozenset()
    """The nodes of the group's other members."""
    offered: Mapping[str, Candidates] = {}
    """By UID, the only nodes that kube-scheduler has passed a pod for, where that is known."""
    rank: Rank = Rank(Level.SPARE)
    """It may take the room of reservations that rank below this."""
    seen: int = 0
    """How many pods had been seen before its newest."""
    quorum: Quorum | None = None
    """Which of its pods are enough, if its group has roles or segments."""

    @property
    def least(self) -> int:
        return self.needed or len(self.requests)

    @property
    def core(self) -> "Workload":
        """The same, cut down so that any `least` of its pods are enough."""
        if self.quorum is None or self.least == len(self.requests):
            return self
        return self.only(Selection(self.quorum, self.requests).least())

    def only(self, requests: Sequence[Request]) -> "Workload":
        """These of its pods, all of which must be placed."""
        return replace(self, requests=tuple(requests), needed=0)

    def startable(self, bookings: Sequence[Booking]) -> Sequence[Booking]:
        """Those that are of use if no other pod of it gets a place: none, if they are too few."""
        if self.quorum is not None:
            useful = set(self.quorum.startable([each.uid for each in bookings]))
            bookings = [each for each in bookings if each.uid in useful]
        return bookings if len(bookings) >= self.least else ()

    @property
    def is_single(self) -> bool:
        return len(self.requests) == 1 and not (self.near or self.offered)

    def nodes_for(self, request: Request, scope: Candidates | None) -> Candidates | None:
        """Those of the nodes (default: all) that are not known to be closed to the pod."""
        offered = self.offered.get(request.uid)
        if offered is None or scope is None:
            return scope if offered is None else offered
        return Candidates(filter(set(offered).__contains__, scope))

    @property
    def is_entitled(self) -> bool:
        """Whether enough of its pods might stay within their queue's guarantee."""
        return self.rank.level is Level.GUARANTEE

    @property
    def priority(self) -> int:
        if len(self.requests) == 1:
            return self.requests[0].priority
        return min(request.priority for request in self.requests)

    def kind(self, rules: Rules) -> Hashable:
        """Equal for workloads that every search treats alike, such as a Deployment's replicas."""
        pods = tuple(
            (each.shape, each.constraints, each.priority, rules.signature(each.uid))
            for each in self.requests
        )
        if self.is_single:
            return pods
        parts = self.quorum and tuple(self.quorum.paths[each.uid] for each in self.requests)
        return pods, self.needed, self.near, parts, *self.offered.items()


class Plan(Struct, frozen=True):
    """Where a workload's pods go, and who must leave first.

    The cycle turns one into decisions.
    """

    bookings: tuple[Booking, ...]
    evictions: tuple[Booking, ...] = ()
    unknown: Mapping[str, tuple[Unknown, ...]] = {}
    """By pod UID, the rules that could not be judged. The plan holds only if they do."""


class NoPlan(Struct, frozen=True):
    """A search found nothing."""

    ran_out: bool = False
    """It spent its budget first, so a plan may exist all the same."""
