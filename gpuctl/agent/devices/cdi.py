"""gpuctl's own Container Device Interface spec.

All cards and slices are in one file, because a runtime applies a spec's common edits once for each
file: a container with eight cards would otherwise run `ldconfig` eight times. See
https://github.com/cncf-tags/container-device-interface/blob/main/SPEC.md.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct, field

from gpuctl.agent.devices.toolkit import NvidiaSpec
from gpuctl.agent.files import read_json, write_json
from gpuctl.agent.gpu.base import DeviceNode
from gpuctl.core.model.inventory import MigSlice
from gpuctl.errors import RunError
from gpuctl.objects import names, variables
from gpuctl.objects.meta import Json

KIND = f"{names.PREFIX}gpu"
_OLDEST_VERSION = (0, 5, 0)


class _Device(Struct, rename="camel"):
    name: str
    container_edits: Json


class _Spec(Struct, rename="camel"):
    cdi_version: str = ""
    kind: str = KIND
    devices: list[_Device] = []
    container_edits: Json = field(default_factory=dict)


def device_name(card_uuid: str, place: MigSlice | None) -> str:
    """A slice is named by its place, which unlike its UUID is the same after a reboot."""
    name = f"{card_uuid}_{place.profile}_{place.start}" if place else card_uuid
    return re.sub(r"[^A-Za-z0-9_.-]", "-", name)


def device_edits(nodes: Sequence[DeviceNode], copied: Json, hooks: Sequence[Json]) -> Json:
    """The nodes go by number, so the host need not have them. `copied` is from NVIDIA's spec."""
    own = {n.path: {"path": n.path, "type": "c", "major": n.major, "minor": n.minor} for n in nodes}
    others = [node for node in copied.get("deviceNodes") or () if node.get("path") not in own]
    edits = copied | {"deviceNodes": [*own.values(), *others]}
    return edits | ({"hooks": [*(copied.get("hooks") or ()), *hooks]} if hooks else {})


class SpecFile:
    """The file is the only memory, so it is right after a restart and empty after a reboot."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{names.GROUP}.json"

    def add(self, devices: Mapping[str, Json], source: NvidiaSpec | None) -> tuple[str, ...]:
        """Make the devices resolvable, with the driver's files of `source`. Returns their names."""
        common = dict(source.driver_edits) if source else {}
        # CDI's variables beat the pod's. So NVIDIA's runtime, if it also runs, adds nothing more.
        kept = [e for e in common.get("env") or () if not e.startswith(f"{variables.DEVICES}=")]
        common["env"] = [*kept, f"{variables.DEVICES}={variables.NO_DEVICES}"]
        try:
            stored = read_json(self._path, _Spec)
            merged = {each.name: each.container_edits for each in stored.devices} | dict(devices)
            # The entries of other containers may need the version that they were copied under.
            version = _newest(stored.cdi_version, source.version if source else "")
            spec = _Spec(version, KIND, [_Device(*each) for each in sorted(merged.items())], common)
            if spec != stored:
                write_json(self._path, spec)
        except OSError as error:
            raise RunError(f"cannot write {self._path}: {error.strerror}; check cdiDirs") from error
        return tuple(f"{KIND}={name}" for name in devices)

    def edits_of(self, qualified_names: Sequence[str]) -> list[Json]:
        """All that a runtime would apply for these devices. Raises `RunError` if one is missing."""
        if not qualified_names:
            return []
        spec = read_json(self._path, _Spec)
        by_name = {f"{KIND}={each.name}": each.container_edits for each in spec.devices}
        if missing := [name for name in qualified_names if name not in by_name]:
            raise RunError(f"{self._path} has lost the device {missing[0]}")
        return [spec.container_edits, *(by_name[name] for name in qualified_names)]

    def version(self) -> str:
        """The version of CDI that a copy of those edits must state."""
        return _newest(read_json(self._path, _Spec).cdi_version)

    def remove(self, name: str) -> None:
        spec = read_json(self._path, _Spec)
        if any(each.name == name for each in spec.devices):
            spec.devices = [each for each in spec.devices if each.name != name]
            if spec.devices:
                write_json(self._path, spec)
            else:  # a spec with no device is invalid
                self._path.unlink()


def _newest(*versions: str) -> str:
    numbers = (tuple(map(int, re.findall(r"\d+", version))) for version in versions)
    return ".".join(map(str, max(_OLDEST_VERSION, *numbers)))
