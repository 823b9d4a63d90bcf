"""What the actions that evict have in common: their result."""

from msgspec import Struct

from gpuctl.scheduling.decisions import Cause, Victim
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
