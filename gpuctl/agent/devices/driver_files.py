"""Finding the driver's files on the host: for the agent itself, and to mount them in containers."""

import platform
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

_INSIDE = "/usr/local/nvidia"  # older CUDA images have its lib64 and bin on their paths
_SYSTEM_FOLDERS = (f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64")
"""Where the loader of Debian's family, and that of the others, looks without being told."""
_LAST_FOLDER = "/usr/lib"
_CUDA, _NVML = "libcuda.so.1", "libnvidia-ml.so.1"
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
        inner, folders = Host(host.local(self.root)), list(_SYSTEM_FOLDERS)
        if inner.exists("/usr"):  # a whole system, whose C library must not hide the image's
            files = {f"{_INSIDE}/bin/nvidia-smi": "/usr/bin/nvidia-smi"}
            folders.append(f"{_INSIDE}/lib64")
        else:
            # It holds the driver alone, and is mounted as GKE's own plugin does it. See
            # cmd/nvidia_gpu in https://github.com/GoogleCloudPlatform/container-engine-accelerators.
            files = {_INSIDE: "/", "/etc/vulkan/icd.d": "/vulkan/icd.d"}
        for name in filter(_LIBRARY.fullmatch, inner.names_in(self.libraries)):
            files |= {f"{folder}/{name}": f"{self.libraries}/{name}" for folder in folders}
        return self._mounts_of(inner, files)

    def spare_mounts(self, host: Host) -> tuple[Mount, ...]:
        """The two libraries that HAMi-core links, where the loader looks last.

        The toolkit leaves one out unless `NVIDIA_DRIVER_CAPABILITIES` names it, and no program
        starts while a preloaded library lacks another.
        """
        if self.libraries == _LAST_FOLDER:  # the toolkit's own links go there
            return ()
        files = {f"{_LAST_FOLDER}/{name}": f"{self.libraries}/{name}" for name in (_CUDA, _NVML)}
        return self._mounts_of(Host(host.local(self.root)), files)

    def _mounts_of(self, inner: Host, files: dict[str, str]) -> tuple[Mount, ...]:
        """`files` has a path inside `root` for each path in the container."""
        prefix = self.root.rstrip("/")
        return tuple(
            Mount(to, (prefix + inner.resolve(at)).rstrip("/"), True)
            for to, at in files.items()
            if inner.exists(at)
        )


def find_driver(host: Host, driver_root: str) -> DriverFolder | None:
    """In `driver_root`, or else in the usual places, of which the host's own root is the last."""
    for root in (driver_root,) if driver_root else (OPERATOR_FOLDER, GKE_FOLDER, "/"):
        inner = Host(host.local(root))
        for folder in _LIBRARY_FOLDERS:
            if inner.exists(f"{folder}/{_CUDA}") or inner.exists(f"{folder}/{_NVML}"):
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
