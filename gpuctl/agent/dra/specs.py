"""A CDI spec for each pod, with one device for each container that holds all of its edits.

The kubelet keeps a device's name for the pod's life, and after a reboot adds the new answer to the
old. So the name depends on nothing that can change: not on the route, and not on a slice's UUID.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from gpuctl.agent.devices.cdi import SpecFile
from gpuctl.agent.edits import Edits
from gpuctl.agent.files import write_json
from gpuctl.errors import RunError
from gpuctl.objects import names
from gpuctl.objects.meta import Json

KIND = f"{names.PREFIX}claim"
_PREFIX = f"{names.GROUP}-claim-"


def device_id(pod_uid: str, container: str) -> str:
    return f"{KIND}={pod_uid}-{container}"


class ClaimSpecs:
    """A pod that has a file here has passed every check, also for an agent that starts later."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._cards = folder, SpecFile(folder)

    def __contains__(self, pod_uid: str) -> bool:
        return self._path(pod_uid).exists()

    def pod_uids(self) -> list[str]:
        return [path.stem.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*.json")]

    def write(self, pod_uid: str, by_container: Mapping[str, Edits]) -> None:
        """Raises `RunError`."""
        devices = [
            {"name": f"{pod_uid}-{container}", "containerEdits": self._in_full(edits)}
            for container, edits in by_container.items()
        ]
        spec = {"cdiVersion": self._cards.version(), "kind": KIND, "devices": devices}
        try:
            write_json(self._path(pod_uid), spec)
        except OSError as error:
            problem = f"cannot write to {self._folder}: {error.strerror}; check cdiDirs"
            raise RunError(problem) from error

    def remove(self, pod_uid: str) -> None:
        with contextlib.suppress(OSError):  # the next sweep tries again
            self._path(pod_uid).unlink()

    def _in_full(self, edits: Edits) -> Json:
        own = {
            "env": [f"{name}={value}" for name, value in edits.env.items()],
            "mounts": [
                {
                    "hostPath": mount.host_path,
                    "containerPath": mount.container_path,
                    "type": "bind",
                    "options": ["rbind", "rprivate", "ro" if mount.read_only else "rw"],
                }
                for mount in edits.mounts
            ],
            "deviceNodes": [
                {"path": path, "hostPath": host_path, "permissions": "rw"}
                for path, host_path in edits.device_nodes.items()
            ],
        }
        merged: Json = {}
        for part in (*self._cards.edits_of(edits.cdi_devices), own):
            for key, value in part.items():
                if isinstance(value, list):
                    known = merged.get(key, [])
                    value = known + [each for each in value if each not in known]
                if value:
                    merged[key] = value
        return merged

    def _path(self, pod_uid: str) -> Path:
        return self._folder / f"{_PREFIX}{pod_uid}.json"
