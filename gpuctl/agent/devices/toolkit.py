"""What NVIDIA's container toolkit has left on the host: its CDI specs and its configuration.

Paths in comments are those of https://github.com/NVIDIA/nvidia-container-toolkit.
"""

import logging
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

import msgspec
from msgspec import Struct, field

from gpuctl.agent.devices.host import Host
from gpuctl.agent.edits import Mount
from gpuctl.errors import InputError
from gpuctl.files.yaml_values import yaml_documents
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Wire, typed

log = logging.getLogger(__name__)

MANAGEMENT_KIND = "management.nvidia.com/gpu"
"""The GPU Operator's spec. Its one device is `all`, and it has no graphics files."""
_KINDS = ("nvidia.com/gpu", MANAGEMENT_KIND)  # the better one first
_CARD_NODE = re.compile(r"/dev/nvidia\d+")
_LIMIT_HOOK = "apply-cuda-memory-limits"
_CONFIG = "nvidia-container-runtime/config.toml"
_CONFIG_FOLDERS = ("/etc", "/usr/local/etc", "/usr/local/nvidia/toolkit/.config")


class _Edits(Wire):
    env: list[str] = []
    mounts: list[dict[str, str | list[str]]] = []
    hooks: list[Json] = []
    device_nodes: list[Json] = []


class _Device(Wire):
    name: str | int = ""
    container_edits: Json = {}


class _Spec(Wire):
    kind: str
    cdi_version: str = "0.5.0"
    devices: list[_Device] = []
    container_edits: Json = {}


class NvidiaSpec:
    """One of NVIDIA's CDI specs, from which gpuctl copies all but the choice of cards."""

    def __init__(self, path: str, raw: object) -> None:
        spec = typed(raw, _Spec, path)
        self.path, self.kind, self.version = path, spec.kind, spec.cdi_version
        self.driver_edits = spec.container_edits
        """The libraries, programs and hooks that every container gets."""
        common = typed(spec.container_edits, _Edits, path)
        self.mounts = [
            Mount(str(each.get("containerPath", "")), str(each.get("hostPath", "")))
            for each in common.mounts
        ]
        self._hooks = common.hooks
        self._devices = [(each, typed(each.container_edits, _Edits, path)) for each in spec.devices]

    def missing_file(self, host: Host) -> str | None:
        """A file that it needs and that is gone, as after an upgrade of the driver."""
        needed = [mount.host_path for mount in self.mounts if mount.host_path.startswith("/")]
        needed += [str(hook.get("path", "")) for hook in self._hooks]
        return next((path for path in needed if not host.exists(path)), None)

    def card_edits(self, uuid: str, node_paths: Iterable[str]) -> Json:
        """What it adds for one whole card, such as ``/dev/dri`` nodes and their links."""
        own = set(filter(_CARD_NODE.fullmatch, node_paths))
        for device, edits in self._devices:
            paths = [str(node.get("path")) for node in edits.device_nodes]
            # By its node, because an entry that is named by index may be from before a reboot.
            if (
                set(filter(_CARD_NODE.fullmatch, paths)) == own
                and device.name != "all"
                and not any("nvidia-cap" in path for path in paths)
                and set(re.findall(r"GPU-[-\w]+", repr(device))) <= {uuid}
            ):
                return device.container_edits
        return {}

    def limit_hook(self, uuid: str, card_edits: Json) -> list[Json]:
        """The hook that sets a share's memory limit before it starts, unless `card_edits` has it.

        A management spec has no hooks for single cards. A toolkit that lacks this one warns and
        goes on (cmd/nvidia-cdi-hook/commands/commands.go). The arguments are those of
        https://github.com/NVIDIA/nvidia-container-toolkit/pull/2075.
        """
        model = next((each for each in self._hooks if "update-ldcache" in _args(each)), None)
        if model is None or any(_LIMIT_HOOK in _args(h) for h in card_edits.get("hooks") or ()):
            return []
        nvml = next((each for each in self.mounts if "/libnvidia-ml.so" in each.host_path), None)
        root = nvml.host_path.removesuffix(nvml.container_path) if nvml else ""
        root = root if root and nvml and root != nvml.host_path else "/"
        program = _args(model)[: _args(model).index("update-ldcache")]
        args = [*program, _LIMIT_HOOK, "--driver-root", root, "--gpu-id", uuid]
        return [model | {"hookName": "createRuntime", "args": args}]


def _args(hook: Json) -> list[str]:
    return list(hook.get("args") or ())


class NvidiaSpecs:
    """Reads the CDI folders. A file is parsed again only when it has changed."""

    def __init__(self, host: Host, folders: Sequence[str]) -> None:
        self._host, self._folders = host, folders
        self._parsed: dict[str, tuple[bytes, NvidiaSpec | None]] = {}

    def read(self) -> list[NvidiaSpec]:
        """The best first. As in CDI, a later folder wins."""
        earlier, self._parsed = self._parsed, {}
        for folder in reversed(self._folders):
            for name in self._host.names_in(folder):
                if name.endswith((".json", ".yaml")) and not name.startswith(names.GROUP):
                    path = f"{folder}/{name}"
                    try:
                        text = self._host.local(path).read_bytes()
                    except OSError:  # it has just been replaced, or is a folder
                        continue
                    same = path in earlier and earlier[path][0] == text
                    self._parsed[path] = earlier[path] if same else (text, _parse(path, text))
        found = [spec for _, spec in self._parsed.values() if spec]
        return sorted(found, key=lambda spec: _KINDS.index(spec.kind))


def _parse(path: str, text: bytes) -> NvidiaSpec | None:
    if b"nvidia.com" not in text:
        return None
    try:
        for _, raw in yaml_documents(text, path):
            if isinstance(raw, dict) and raw.get("kind") in _KINDS:
                return NvidiaSpec(path, raw)
    except InputError as error:
        log.warning("skipping a CDI spec file=%s error=%s", path, error)
    return None


class _Cdi(Struct, rename="kebab"):
    default_kind: str = _KINDS[0]


class _Modes(Struct):
    cdi: _Cdi = field(default_factory=_Cdi)


class _Runtime(Struct):
    mode: str = "auto"
    modes: _Modes = field(default_factory=_Modes)


class ToolkitConfig(Struct, kw_only=True):
    """Which requests NVIDIA's runtime accepts, with the defaults of api/config/v1/config.go."""

    path: str = ""
    """Empty if the host has no such file."""
    variable: bool = field(
        default=True, name="accept-nvidia-visible-devices-envvar-when-unprivileged"
    )
    volume_mounts: bool = field(
        default=False, name="accept-nvidia-visible-devices-as-volume-mounts"
    )
    runtime: _Runtime = field(default_factory=_Runtime, name="nvidia-container-runtime")

    @property
    def knows_uuids(self) -> bool:
        """Under the GPU Operator from 25.10 on, a UUID is looked up in the management spec."""
        return (self.runtime.mode, self.runtime.modes.cdi.default_kind) != ("cdi", MANAGEMENT_KIND)


def read_config(host: Host, runtime_programs: Iterable[str]) -> ToolkitConfig:
    """The GPU Operator keeps it beside the runtime's program, and packages keep it in ``/etc``."""
    beside = [f"{PurePosixPath(program).parent}/.config" for program in runtime_programs if program]
    for path in (f"{folder}/{_CONFIG}" for folder in (*beside, *_CONFIG_FOLDERS)):
        if host.exists(path):
            try:
                raw = tomllib.loads(host.local(path).read_text(errors="replace"))
                return msgspec.convert(raw | {"path": path}, ToolkitConfig)
            except (OSError, tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
                log.warning("assuming the toolkit's defaults file=%s error=%s", path, error)
                return ToolkitConfig(path=path)
    return ToolkitConfig()
