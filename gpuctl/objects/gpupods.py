"""The GpuPod object, which says what a pod's containers really hold."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.request import Role
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Loose, Wire, typed
from gpuctl.objects.records import RecordedSlice

WAITING = "Waiting"
"""Not every GPU container has been handed its cards yet."""
HOLDING = "Holding"
REFUSED = "Refused"
"""A container can never start, as the device plugin is asked for its cards only once."""
UNSERVED = "Unserved"
"""A container started without the agent, so nothing says which cards it sees."""

OVERUSE, CARD_FAULT = "Overuse", "CardFault"
"""The reasons of an `Eviction`."""

_MiB = Annotated[int, Meta(ge=0, lt=2**31)]


class HeldDevice(Wire):
    """A share or a slice that a container holds. Its first four fields are the record's."""

    uuid: str
    memory_mib: _MiB = field(name="memoryMiB")
    compute: Annotated[int, Meta(ge=0, le=100)]
    mig: RecordedSlice | None = None
    mig_uuid: str = field(default="", name="migUUID")
    enforcement: str = ""
    used_memory_mib: _MiB | None = field(default=None, name="usedMemoryMiB")
    utilization: int | None = None
    """Percent of the card's time. Like `used_memory_mib`, None where it is not measured."""

    def grant(self, container: str, role: Role = Role.APP) -> Grant:
        place = self.mig.value() if self.mig else None
        return Grant(container, self.uuid, self.memory_mib, self.compute, place, role)


class HeldContainer(Wire):
    """A container that was handed devices."""

    name: str
    devices: tuple[HeldDevice, ...] = ()
    container_id: str = field(default="", name="containerID")
    """The run that was handed these devices."""


class Eviction(Wire):
    """An agent's request that the controller evict the pod."""

    reason: str
    message: str = ""


class _Spec(Wire):
    pod_uid: str = field(default="", name="podUID")
    node_name: str = ""


class _Status(Wire):
    state: str = WAITING
    message: str = ""
    containers: tuple[HeldContainer, ...] = ()
    retry: bool = False
    eviction: Eviction | None = None
    idle_since: str = ""


class GpuPod(Struct, frozen=True, kw_only=True):
    """The agent's report on one pod."""

    namespace: str
    name: str
    pod_uid: str
    """Names are reused: it describes a pod only if this is that pod's UID."""
    node: str
    state: str = WAITING
    message: str = ""
    containers: tuple[HeldContainer, ...] = ()
    """Those that were handed cards, init containers first."""
    retry: bool = False
    """Its cards are ready for DRA, and its kubelet should be made to try the pod again."""
    eviction: Eviction | None = None
    idle_since: str = ""
    """In RFC 3339, once it has been idle for a minute. It is stale while the agent is silent."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def doomed(self) -> bool:
        """Whether the pod must be failed. `message` says why."""
        return self.state in (REFUSED, UNSERVED)


def parse_gpupod(raw: Loose) -> GpuPod:
    namespace, name = raw.metadata.namespace or "default", raw.metadata.name
    spec = typed(raw.spec, _Spec, f"GpuPod {namespace}/{name}, spec")
    status = typed(raw.status, _Status, f"GpuPod {namespace}/{name}, status")
    return GpuPod(
        namespace=namespace,
        name=name,
        pod_uid=spec.pod_uid,
        node=spec.node_name,
        state=status.state,
        message=status.message,
        containers=status.containers,
        retry=status.retry,
        eviction=status.eviction,
        idle_since=status.idle_since,
    )


def encode_gpupod(gpupod: GpuPod) -> Json:
    """The whole object. Its `status` also serves as a merge patch that replaces the old one."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": gpupod.name, "uid": gpupod.pod_uid}
    return {
        "apiVersion": names.API_VERSION,
        "kind": "GpuPod",
        "metadata": {
            "namespace": gpupod.namespace,
            "name": gpupod.name,
            "ownerReferences": [owner],
        },
        "spec": {"podUID": gpupod.pod_uid, "nodeName": gpupod.node},
        "status": {
            "state": gpupod.state,
            "message": gpupod.message,
            "containers": msgspec.json.decode(msgspec.json.encode(gpupod.containers)),
            "retry": gpupod.retry or None,
            "eviction": msgspec.to_builtins(gpupod.eviction),
            "idleSince": gpupod.idle_since or None,
        },
    }
