"""What is added to a container, in a form that neither the device plugin API nor DRA dictates."""

from msgspec import Struct


class Mount(Struct, frozen=True):
    """A file or folder of the host, inside the container."""

    container_path: str
    host_path: str
    read_only: bool = False


class Edits(Struct, frozen=True, kw_only=True):
    """The word is CDI's. `a | b` has the edits of both."""

    env: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    device_nodes: dict[str, str] = {}
    """From the path in the container to the path on the host."""
    cdi_devices: tuple[str, ...] = ()
    """Qualified names, whose specs are already on disk."""

    def __or__(self, other: "Edits") -> "Edits":
        return Edits(
            env=self.env | other.env,
            mounts=self.mounts + other.mounts,
            device_nodes=self.device_nodes | other.device_nodes,
            cdi_devices=self.cdi_devices + other.cdi_devices,
        )
