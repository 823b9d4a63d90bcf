"""Container Device Interface specs, one file for each card or slice."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from gpuctl.agent.files import write_json
from gpuctl.agent.gpu.base import DeviceNode
from gpuctl.core.model.inventory import MigSlice
from gpuctl.errors import RunError
from gpuctl.objects import names

log = logging.getLogger(__name__)

KIND = f"{names.PREFIX}gpu"
_NVIDIA_KINDS = ("nvidia.com/gpu", "management.nvidia.com/gpu")


def device_name(card_uuid: str, place: MigSlice | None) -> str:
    """A slice is named by its place, which unlike its UUID is the same after a reboot."""
    name = f"{card_uuid}_{place.profile}_{place.start}" if place else card_uuid
    return re.sub(r"[^A-Za-z0-9_.-]", "-", name)


class Specs:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def write(self, name: str, card_uuid: str, nodes: Sequence[DeviceNode]) -> str:
        """Returns the device's qualified name, once its whole spec is on disk."""
        version, driver_edits = self._driver_edits()
        device_nodes = [
            {"path": node.path, "type": "c", "major": node.major, "minor": node.minor}
            for node in nodes
        ]
        spec = {
            "cdiVersion": version,
            "kind": KIND,
            "devices": [{"name": name, "containerEdits": {"deviceNodes": device_nodes}}],
            "containerEdits": driver_edits,
        }
        try:
            write_json(self._path(name), spec)
        except OSError as error:
            raise RunError(f"cannot write the CDI spec of {card_uuid}: {error}") from error
        return f"{KIND}={name}"

    def remove(self, card_uuid: str, place: MigSlice) -> None:
        self._path(device_name(card_uuid, place)).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folders[-1] / f"{names.GROUP}-{name}.json"

    def _driver_edits(self) -> tuple[str, Any]:
        """The driver's libraries and hooks, from the spec that NVIDIA's toolkit keeps."""
        for folder in reversed(self._folders):
            for path in sorted(folder.glob("*nvidia*")):
                try:
                    spec = yaml.safe_load(path.read_bytes())
                except (OSError, yaml.YAMLError) as error:
                    log.warning("skipping a CDI spec file=%s error=%s", path, error)
                    continue
                if isinstance(spec, dict) and spec.get("kind") in _NVIDIA_KINDS:
                    return str(spec.get("cdiVersion", "0.5.0")), spec.get("containerEdits") or {}
        log.warning(
            "no CDI spec of NVIDIA's was found, so containers get device nodes but no driver "
            "libraries; run `nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml`"
        )
        return "0.5.0", {}
