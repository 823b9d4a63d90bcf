"""Asking the container runtime how it is configured, as `crictl info` does.

Its files would not do: they have includes and defaults, and may have changed since it started.
"""

import contextlib
import logging
import re

from msgspec import Struct, field

from gpuctl.agent.deviceplugin import cri_pb2 as pb
from gpuctl.agent.devices.host import Host
from gpuctl.agent.devices.routes import Runtime
from gpuctl.agent.rpc import call
from gpuctl.errors import InputError, RunError
from gpuctl.kube.decoding import decode
from gpuctl.objects.meta import Json, Loose, Wire

log = logging.getLogger(__name__)

# A distribution's own comes first: the host may also have Docker's containerd.
_SOCKETS = (
    "/run/k3s/containerd/containerd.sock",  # also RKE2
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/containerd/containerd.sock",
)
_SERVICE = "/runtime.v1.RuntimeService"
_CALL_S = 2.0


class _Handler(Struct):
    options: Json | None = None


class _Handlers(Wire):
    default_runtime_name: str | None = None
    runtimes: dict[str, _Handler] = {}


class _Config(Wire):
    """See internal/cri/config/config.go in https://github.com/containerd/containerd."""

    containerd: _Handlers = field(default_factory=_Handlers)
    enable_cdi: bool | None = field(default=None, name="enableCDI")
    cdi_spec_dirs: tuple[str, ...] | None = None


async def ask_runtime(host: Host, socket: str) -> Runtime | None:
    """The first runtime that answers, on `socket` or else on the usual ones."""
    for path in filter(host.exists, (socket,) if socket else _SOCKETS):
        local, verbose = host.local(path), pb.StatusRequest(verbose=True)
        try:
            version = await call(
                local, f"{_SERVICE}/Version", pb.VersionRequest(), pb.VersionResponse, _CALL_S
            )
            status = await call(local, f"{_SERVICE}/Status", verbose, pb.StatusResponse, _CALL_S)
        except RunError as error:
            log.debug("no container runtime socket=%s error=%s", path, error)
            continue
        return describe(
            version.runtime_name, version.runtime_version, status.info.get("config", "")
        )
    return None


def runtime_of(node: Loose | None) -> Runtime | None:
    """What can be told from the version that the Node reports, such as ``containerd://2.0.4``."""
    text = (node.status.get("nodeInfo") or {}).get("containerRuntimeVersion") if node else None
    name, _, version = str(text or "").partition("://")
    return describe(name, version, "") if version else None


def describe(name: str, version: str, config_json: str) -> Runtime:
    """CRI-O always honours CDI. containerd does from 2.0 on, and 1.7 only with `enable_cdi`."""
    config = _Config()
    with contextlib.suppress(InputError):
        config = decode(config_json.encode(), _Config) if name == "containerd" else config
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    honours = config.enable_cdi
    if name == "cri-o":
        honours = True
    elif name == "containerd" and honours is None and release not in ((), (1, 7)):
        honours = release >= (2, 0)
    programs = {
        handler: str((each.options or {}).get("BinaryName") or "")
        for handler, each in config.containerd.runtimes.items()
    }
    return Runtime(
        name=f"{name} {version.removeprefix('v')}",
        honours_cdi=honours,
        cdi_dirs=config.cdi_spec_dirs,
        default_handler=config.containerd.default_runtime_name,
        nvidia_handlers={
            h: p for h, p in programs.items() if "nvidia" in h + p and "kata" not in h
        },
    )
