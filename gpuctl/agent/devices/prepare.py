"""The one way to prepare a container, behind every front end that the kubelet talks to.

Each call can be repeated, also by a new process: what exists is read from the driver and from
disk. A front end finds out whose call it is, checks the record (`records.py`), and words the edits.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuctl.agent.devices.delivery import Delivery, Device, route_of
from gpuctl.agent.devices.mig_instances import Slices
from gpuctl.agent.devices.routes import DRIVER_FOLDER, VARIABLE, VOLUME_MOUNTS
from gpuctl.agent.edits import Edits
from gpuctl.agent.enforcement.base import Enforcer
from gpuctl.agent.enforcement.fraction import memory_fraction
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.tenants import Owner
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.errors import InputError, RunError
from gpuctl.objects import variables
from gpuctl.objects.gpupods import HeldDevice
from gpuctl.objects.records import RecordedSlice

_HINTS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


class Outdated(RunError):
    """A container's earlier edits can never again lead to its devices."""


class Prepared(Struct, frozen=True):
    """What a container holds, and the edits that give it that."""

    devices: tuple[HeldDevice, ...]
    edits: Edits


class Preparer:
    """Makes slices, CDI specs and limits for an owner, and takes them away again."""

    def __init__(
        self,
        cards: Cards,
        slices: Slices,
        delivery: Delivery,
        enforcers: Sequence[Enforcer],
        *,
        framework_hints: bool,
    ) -> None:
        self._cards, self._slices, self._delivery = cards, slices, delivery
        self._enforcers, self._hints = enforcers, _HINTS if framework_hints else {}

    async def prepare(
        self,
        owner: Owner,
        grants: Sequence[Grant],
        *,
        annotations: Mapping[str, str],
        has_runtime_class: bool = False,
        variable_is_void: bool = False,
    ) -> Prepared:
        """Ready one container's devices. After `RunError` try again; `InputError` is final.

        `annotations` are the pod's. `variable_is_void` says that its own `env` overrides
        `NVIDIA_VISIBLE_DEVICES`, as admission arranges for a slice's container that has `envFrom`.
        """
        choice = await self._delivery.refresh(ask_again=False)
        route = DRIVER_FOLDER if choice.route == VARIABLE and variable_is_void else choice.route
        if not route:
            raise RunError(choice.problem)
        if choice.needs_runtime_class and not has_runtime_class and route != DRIVER_FOLDER:
            raise InputError(
                "NVIDIA's runtime is not this node's default, so the container would have no "
                "driver; give the pod its runtimeClassName, or install with --runtime-class"
            )
        devices = await self._devices(owner, grants)
        memory_mib = min(grant.memory_mib for grant in grants)
        fraction = memory_fraction(zip(grants, (each.card for each in devices), strict=True))
        edits = Edits(env={variables.MEMORY: str(memory_mib), variables.FRACTION: fraction})
        if all(grant.mig is None and grant.compute < FULL_COMPUTE for grant in grants):
            edits |= Edits(env=self._hints)
        for enforcer in self._enforcers:
            edits |= await enforcer.prepare(owner, grants, annotations)
        edits |= self._delivery.edits(route, devices, edits)
        return Prepared(tuple(map(_held, grants, devices)), edits)

    async def prepare_again(self, owner: Owner, container: str, earlier: Prepared) -> None:
        """Before a restart, make true once more the edits that the kubelet has kept.

        A reboot takes slices and specs with it. The container stays on the route that it had.
        """
        route, grants = route_of(earlier.edits), [d.grant(container) for d in earlier.devices]
        for enforcer in self._enforcers:
            await enforcer.prepare_again(owner, container, earlier.edits)
        by_uuid = route in (VARIABLE, VOLUME_MOUNTS)
        if by_uuid and not any(grant.mig for grant in grants):
            return
        devices = await self._devices(owner, grants)
        now = self._delivery.edits(route, devices, earlier.edits)
        if by_uuid and [d.uuid for d in devices] != [d.mig_uuid or d.uuid for d in earlier.devices]:
            raise Outdated("its MIG slice was made anew, and the kubelet insists on the old one")
        if earlier.edits.device_nodes.keys() - {n.path for each in devices for n in each.nodes}:
            raise Outdated("its device nodes have new numbers, and the kubelet insists on the old")
        paths = {mount.container_path: mount.host_path for mount in now.mounts}
        if any(
            paths.get(m.container_path, m.host_path) != m.host_path for m in earlier.edits.mounts
        ):
            raise Outdated("the driver has been replaced, and the kubelet insists on the old files")

    async def unprepare(self, owner: Owner) -> None:
        """Undo all that was prepared for an owner that is gone. A slice in use is left to drain."""
        for enforcer in self._enforcers:
            enforcer.release(owner)
        await self._slices.release(owner)

    async def _devices(self, owner: Owner, grants: Sequence[Grant]) -> list[Device]:
        devices = []
        for grant in grants:
            card = self._cards.known.get(grant.uuid)
            if card is None:
                raise RunError(f"the node no longer has the card {grant.uuid}")
            instance = await self._slices.ensure(owner, card.uuid, grant.mig) if grant.mig else None
            devices.append(Device(card, await self._cards.device_nodes(card, instance), instance))
        return devices


def _held(grant: Grant, device: Device) -> HeldDevice:
    place = grant.mig
    return HeldDevice(
        uuid=grant.uuid,
        memory_mib=grant.memory_mib,
        compute=grant.compute,
        mig=RecordedSlice(place.profile, place.start, place.size) if place else None,
        mig_uuid=device.uuid if place else "",
    )
