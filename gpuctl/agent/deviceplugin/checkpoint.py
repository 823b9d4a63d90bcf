"""Reading the kubelet's device checkpoint, which says what each container has been given.

See pkg/kubelet/cm/devicemanager/checkpoint in https://github.com/kubernetes/kubernetes.
"""

from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct, field

from gpuctl.agent.deviceplugin.deviceplugin_pb2 import Reply
from gpuctl.errors import RunError
from gpuctl.objects import names

_FILE = "device-plugins/kubelet_internal_checkpoint"

Key = tuple[str, str]
"""A pod's UID and a container's name."""


class UnknownCheckpoint(RunError):
    """Without the checkpoint, nothing says which container a call is for."""


class Entry(Struct, frozen=True):
    """The slots that a container was given, and the reply that the kubelet keeps for it."""

    ids: frozenset[str]
    reply: Reply


class _Entry(Struct, rename="pascal"):
    pod_uid: str = field(name="PodUID")
    container_name: str
    resource_name: str
    ids_by_numa_node: dict[str, list[str] | None] | None = field(name="DeviceIDs")
    alloc_resp: bytes | None


class _Data(Struct, rename="pascal"):
    pod_device_entries: list[_Entry] | None


class _Checkpoint(Struct, rename="pascal"):
    data: _Data


def read_checkpoint(kubelet_dir: Path) -> dict[Key, Entry]:
    """The entries for gpuctl's resource. Those of finished pods may linger."""
    path = kubelet_dir / _FILE
    try:
        data = msgspec.json.decode(path.read_bytes(), type=_Checkpoint).data
        return {
            (each.pod_uid, each.container_name): _entry(each)
            for each in data.pod_device_entries or ()
            if each.resource_name == names.GPU
        }
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError, DecodeError, UnicodeError) as error:
        raise UnknownCheckpoint(
            f"the kubelet's checkpoint {path} cannot be read ({error}); "
            "use a gpuctl that knows this Kubernetes version"
        ) from error


def remembers_plugin(kubelet_dir: Path) -> bool:
    """Whether the kubelet still counts gpuctl's resource among its device plugins'."""
    try:
        # The name is a key only in `RegisteredDevices`.
        return f'"{names.GPU}":'.encode() in (kubelet_dir / _FILE).read_bytes()
    except OSError:
        return False


def _entry(raw: _Entry) -> Entry:
    groups = (raw.ids_by_numa_node or {}).values()
    ids = frozenset(each for group in groups for each in group or ())
    return Entry(ids, Reply.FromString(raw.alloc_resp or b""))
