"""What each kind of limit implements. MIG needs no enforcer, and the watchdog backs them all."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from gpuctl.agent.edits import Edits
from gpuctl.agent.tenants import Owner
from gpuctl.core.model.booking import Grant
from gpuctl.objects.gpupods import HeldDevice


class RunningContainer(Struct, frozen=True):
    """One run of a container. A restart gives it a new `id`."""

    pod: Owner
    name: str
    id: str
    """As the pod's status has it, such as ``containerd://5e5e…``."""
    devices: tuple[HeldDevice, ...]


class Enforcer(Protocol):
    """Holds containers to their shares. Every call can be repeated."""

    level: str
    """What a GpuPod calls it, as in ``enforcement: cgroup``."""

    async def prepare(
        self, owner: Owner, grants: Sequence[Grant], annotations: Mapping[str, str]
    ) -> Edits:
        """Before a container's first start: make any files, and say what it needs."""

    async def prepare_again(self, owner: Owner, container: str, earlier: Edits) -> None:
        """Before a later start, which has the `earlier` edits: make what they need once more."""

    async def enforce(self, container: RunningContainer) -> None:
        """Every second while it runs: set the limit, or check it. It raises to be tried later."""

    def holds(self, container_id: str, uuid: str) -> bool:
        """Whether that run's limit on that card has been seen to be in force."""

    def release(self, owner: Owner) -> None:
        """The owner is gone: drop what was kept for it."""
