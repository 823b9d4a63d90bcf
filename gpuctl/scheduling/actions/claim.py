"""What the actions that evict have in common: their result, and a victim's terms."""

from msgspec import Struct

from gpuctl.core.model.booking import Booking
from gpuctl.scheduling.decisions import Cause, Victim
from gpuctl.scheduling.state import ClusterState
from gpuctl.scheduling.workloads import Plan


class Claim(Struct, frozen=True):
    """A plan, and how and when its victims go."""

    plan: Plan
    cause: Cause
    victims: tuple[Victim, ...]
    straddles: bool = False
    due_s: float | None = None
    """When they may be evicted, if that is not yet."""
    by_s: float | None = None
    """When they must have gone, if any of them delays."""


def hurried(state: ClusterState, held: Booking, longest_s: int, *, force: bool = True) -> Victim:
    """A victim with so long to stop at most. With `force`, no disruption budget protects it."""
    pod = state.pods[held.uid]
    has_budget = bool(state.disruptions.budgets.covering(pod.namespace, pod.labels))
    return Victim(held, longest_s if pod.grace_s > longest_s else None, force and has_budget)
