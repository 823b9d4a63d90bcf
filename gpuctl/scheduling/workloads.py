"""What the scheduler is asked to place, and what it answers. A plan changes nothing by itself."""

from collections.abc import Hashable, Mapping

from msgspec import Struct

from gpuctl.core.allocator.placement import Candidates
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.scheduling.reservations import Level, Rank
from gpuctl.scheduling.rules import Rules, Unknown


class Workload(Struct, frozen=True):
    """Pods that are placed all together or not at all. A plain pod is a workload of one."""

    requests: tuple[Request, ...]
    needed: int = 0
    """So many suffice, and as many more as fit are placed. 0 means all."""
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

    @property
    def least(self) -> int:
        return self.needed or len(self.requests)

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
        return min(request.priority for request in self.requests)

    def kind(self, rules: Rules) -> Hashable:
        """Equal for workloads that every search treats alike, such as a Deployment's replicas."""
        pods = tuple(
            (each.shape, each.constraints, each.priority, rules.signature(each.uid))
            for each in self.requests
        )
        return pods if self.is_single else (pods, self.needed, self.near, *self.offered.items())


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
