"""Finding the driver's files on the host: for the agent itself, and to mount them in containers."""

import re
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.devices.host import Host
from gpuctl.agent.devices.toolkit import NvidiaSpecs
from gpuctl.agent.edits import Mount
from gpuctl.config.agent import AgentSettings

GKE_FOLDER = "/home/kubernetes/bin/nvidia"
OPERATOR_FOLDER = "/run/nvidia/driver"
"""The root of the GPU Operator's driver container."""

_INSIDE = "/usr/local/nvidia"  # CUDA's images have its lib64 and bin on their paths
_NVML = "libnvidia-ml.so.1"
_LIBRARY_FOLDERS = (
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/lib64",
    "/usr/lib",
    "/usr/local/glibc/usr/lib",  # Talos
    "/usr/lib/wsl/lib",
)
# What CUDA, NVML, OpenCL and video need. Graphics also needs files that only the toolkit can list.
_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvidia-(allocator|cfg|encode|gpucomp|ml|nvvm\d*|opencl"
    r"|opticalflow|pkcs11[-\w]*|ptxjitcompiler|tileiras))\.so[.\d]*"
)


class DriverFolder(Struct, frozen=True):
    """A host folder that holds the driver's libraries."""

    root: str
    libraries: str
    """Their folder, as a path inside `root`."""

    def mounts(self, host: Host) -> tuple[Mount, ...]:
        """What puts the driver in a container that no toolkit handles."""
        inner, prefix = Host(host.local(self.root)), self.root.rstrip("/")
        if not inner.exists("/usr"):
            # It holds the driver alone, and is mounted as GKE's own plugin does it. See
            # cmd/nvidia_gpu in https://github.com/GoogleCloudPlatform/container-engine-accelerators.
            folders = {_INSIDE: "", "/etc/vulkan/icd.d": "/vulkan/icd.d"}
            return tuple(
                Mount(to, prefix + at, True) for to, at in folders.items() if inner.exists(at)
            )
        # It is a whole system, whose C library must not hide the image's.
        files = {f"{_INSIDE}/bin/nvidia-smi": "/usr/bin/nvidia-smi"}
        for name in filter(_LIBRARY.fullmatch, inner.names_in(self.libraries)):
            path = f"{self.libraries}/{name}"
            files |= {f"{_INSIDE}/lib64/{name}": path, path: path}
        return tuple(
            Mount(to, prefix + inner.resolve(at), True)
            for to, at in files.items()
            if inner.exists(at)
        )


def find_driver(host: Host, driver_root: str) -> DriverFolder | None:
    """In `driver_root`, or else in the usual places, of which the host's own root is the last."""
    for root in (driver_root,) if driver_root else (OPERATOR_FOLDER, GKE_FOLDER, "/"):
        inner = Host(host.local(root))
        for folder in _LIBRARY_FOLDERS:
            if inner.exists(f"{folder}/libcuda.so.1") or inner.exists(f"{folder}/{_NVML}"):
                return DriverFolder(root, folder)
    return None


def toolkit_mounted_nvml(mount_table: Path = Path("/proc/self/mountinfo")) -> bool:
    """Whether the agent runs in a container to which NVIDIA's toolkit has added the driver."""
    try:
        return b"/libnvidia-ml.so" in mount_table.read_bytes()
    except OSError:
        return False


def nvml_library(settings: AgentSettings) -> Path | None:
    """The file to load NVML from. None leaves it to the dynamic loader."""
    host = Host(Path(settings.host_root))
    if settings.emulate or (toolkit_mounted_nvml() and not settings.driver_root):
        return None
    if found := find_driver(host, settings.driver_root):
        inner, path = Host(host.local(found.root)), f"{found.libraries}/{_NVML}"
        if inner.exists(path):
            return None if inner.root == Path("/") else inner.local(path)
    for spec in NvidiaSpecs(host, settings.cdi_dirs).read():
        for mount in spec.mounts:
            if "/libnvidia-ml.so." in mount.host_path and host.exists(mount.host_path):
                return host.local(mount.host_path)
    return None
