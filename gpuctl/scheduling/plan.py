"""What the scheduler is asked to place, and what it answers. A plan changes nothing by itself."""

from collections.abc import Hashable, Mapping

from msgspec import Struct

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Request
from gpuctl.scheduling.rules import Rules, Unknown


class Workload(Struct, frozen=True):
    """Pods that are placed all together or not at all. A plain pod is a workload of one."""

    requests: tuple[Request, ...]

    @property
    def priority(self) -> int:
        return min(request.priority for request in self.requests)

    def kind(self, rules: Rules) -> Hashable:
        """Equal for workloads that every search treats alike, such as a Deployment's replicas."""
        return tuple(
            (each.shape, each.constraints, each.priority, rules.signature(each.uid))
            for each in self.requests
        )


class Plan(Struct, frozen=True):
    """Where a workload's pods go, and who must leave first.

    `serve` carries a plan out, `simulate` applies it to its own state, and `explain` prints it.
    """

    bookings: tuple[Booking, ...]
    evictions: tuple[Booking, ...] = ()
    unknown: Mapping[str, tuple[Unknown, ...]] = {}
    """By pod UID, the rules that could not be judged. The plan holds only if they do."""


class NoPlan(Struct, frozen=True):
    """A search found nothing."""

    ran_out: bool = False
    """It spent its budget first, so a plan may exist all the same."""
