"""The driver's limit on a cgroup's GPU memory, which came with driver 615."""

import tempfile
from pathlib import Path
from typing import Any

import pynvml as nv

from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.base import MIB, DriverError
from gpuctl.agent.gpu.nvml.calls import call

# The header promises NotFound for a cgroup with no limit, but the kernel module answers
# NotSupported. See memacctGetLimits in
# https://github.com/NVIDIA/open-gpu-kernel-modules/blob/615.71.09/src/nvidia/src/kernel/mem_mgr/memacct.c
_UNSET = (nv.NVML_ERROR_NOT_FOUND, nv.NVML_ERROR_NOT_SUPPORTED)
_PROBE_MIB = 256


def read_limit_mib(handle: Any, cgroup: Path) -> int | None:
    """The limit on that cgroup, or else on its nearest ancestor that has one."""
    limits = nv.c_nvmlGetMemoryLimits_v1_t(nameSpace=bytes(cgroup))
    call(nv.nvmlDeviceGetMemoryLimits_v1, handle, limits, absent=_UNSET)
    hard: int = limits.hardLimit
    return None if hard in (0, nv.NVML_DEVICE_MEMORY_LIMIT_MAX) else hard // MIB


def set_limit(handle: Any, cgroup: Path, limit_mib: int | None) -> None:
    """None clears the limit."""
    hard = nv.NVML_DEVICE_MEMORY_LIMIT_MAX if limit_mib is None else limit_mib * MIB
    # A soft limit is added to the cgroup's ancestors, and outlives the container there.
    limits = nv.c_nvmlSetMemoryLimits_v1_t(bytes(cgroup), 0, hard)
    call(nv.nvmlDeviceSetMemoryLimits_v1, handle, limits)


def probe_limits(handle: Any, root: Path) -> None:
    """Raises `DriverError` unless a limit on an empty scratch cgroup reads back.

    No read can tell: a driver with limits answers for a cgroup that has none as one without does.
    The scratch cgroup lies beside a container's, since runtimes pass different controllers down.
    """
    nowhere = nv.c_nvmlGetMemoryLimits_v1_t(nameSpace=bytes(root))
    try:
        nv.nvmlDeviceGetMemoryLimits_v1(handle, nowhere)
    except nv.NVMLError as error:
        if error.value == nv.NVML_ERROR_FUNCTION_NOT_FOUND:
            fix = "upgrade to driver 615 or later"
            raise DriverError("the driver has no memory limits", fix) from error
    if not (root / "cgroup.controllers").exists():
        fix = "boot the host with systemd.unified_cgroup_hierarchy=1, or correct --cgroup-root"
        raise DriverError(f"{root} is not cgroup v2", fix)
    container = cgroups.some_containers_cgroup(root)
    folder = container.parent if container else root
    try:
        scratch = Path(tempfile.mkdtemp(prefix="gpuctl-probe-", dir=folder))
        try:
            if advice := cgroups.why_unaccounted(root, scratch):
                raise DriverError(advice.problem, advice.fix)
            _set_and_read(handle, scratch)
        finally:
            scratch.rmdir()
    except OSError as error:
        fix = "run as root, and in a pod mount that folder writable"
        raise DriverError(f"cannot make a cgroup in {folder}: {error.strerror}", fix) from error


def _set_and_read(handle: Any, scratch: Path) -> None:
    set_limit(handle, scratch, _PROBE_MIB)
    try:
        found_mib = read_limit_mib(handle, scratch)
    finally:
        set_limit(handle, scratch, None)  # memacct.c keeps an entry when its cgroup goes
    if found_mib != _PROBE_MIB:
        raise DriverError(f"a limit of {_PROBE_MIB} MiB reads back as {found_mib}")
