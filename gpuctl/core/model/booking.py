"""What a pod was given, and what that costs each card."""

from collections.abc import Sequence

from msgspec import Struct

from gpuctl.core.model.inventory import MigSlice
from gpuctl.core.model.request import HostNeeds, Request, Role


class Grant(Struct, frozen=True, gc=False):
    """One container's share of one card."""

    container: str
    uuid: str
    memory_mib: int
    compute: int
    mig: MigSlice | None = None
    role: Role = Role.APP


class Charge(Struct, frozen=True, gc=False):
    """The most that a pod ever holds of one card."""

    uuid: str
    memory_mib: int
    compute: int
    slots: int = 1
    slices: tuple[MigSlice, ...] = ()


class Placement(Struct, frozen=True):
    """Where a pod goes. Grants list init containers first, in spec order."""

    node: str
    grants: tuple[Grant, ...] = ()


class Booking(Struct, frozen=True, kw_only=True, gc=False):
    """A pod's entry in the ledger."""

    uid: str
    namespace: str = "default"
    name: str
    node: str
    grants: tuple[Grant, ...] = ()
    host: HostNeeds = HostNeeds()
    priority: int = 0
    unsettled: bool = False
    """It may be using cards, and nothing says which. Its node takes no new GPU pods."""

    @classmethod
    def of(cls, request: Request, placement: Placement, *, unsettled: bool = False) -> "Booking":
        return cls(
            uid=request.uid,
            namespace=request.namespace,
            name=request.name,
            node=placement.node,
            grants=placement.grants,
            host=request.shape.host,
            priority=request.priority,
            unsettled=unsettled,
        )

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


def peak(amounts: Sequence[tuple[Role, int]]) -> int:
    """Kubernetes' effective request, over containers in spec order, init containers first.

    An init container runs beside the sidecars declared before it, and apps beside all sidecars:
    sidecar 4, init 6, app 4 peaks at 10, but init 6, sidecar 4, app 4 at 8.
    """
    running = highest = 0
    for role, amount in amounts:
        if role is Role.INIT:
            highest = max(highest, running + amount)
        else:
            running += amount
    return max(highest, running)


def charges(grants: Sequence[Grant]) -> list[Charge]:
    """A pod's charge on each card that it touches."""
    if len(grants) == 1:
        only = grants[0]
        return [
            Charge(only.uuid, only.memory_mib, only.compute, 1, (only.mig,) if only.mig else ())
        ]
    by_card: dict[str, list[Grant]] = {}
    for grant in grants:
        by_card.setdefault(grant.uuid, []).append(grant)
    return [_charge(uuid, on_card) for uuid, on_card in by_card.items()]


def _charge(uuid: str, grants: list[Grant]) -> Charge:
    if len(grants) == 1:
        return charges(grants)[0]
    containers: dict[str, list[Grant]] = {}
    for grant in grants:
        containers.setdefault(grant.container, []).append(grant)
    own = containers.values()
    slots = peak([(each[0].role, len(each)) for each in own])
    # A slice lasts for its pod's life, and counts once however many containers use it in turn.
    slices = {grant.mig: grant for grant in grants if grant.mig}
    if slices:
        memory_mib = sum(grant.memory_mib for grant in slices.values())
        compute = sum(grant.compute for grant in slices.values())
    else:
        memory_mib = peak([(each[0].role, sum(g.memory_mib for g in each)) for each in own])
        compute = peak([(each[0].role, sum(g.compute for g in each)) for each in own])
    return Charge(uuid, memory_mib, compute, slots, tuple(slices))
