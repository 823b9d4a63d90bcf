"""What the kernel says of the host's GPUs, which needs no driver library."""

import contextlib
import re
from pathlib import Path

from msgspec import Struct

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"  # NVSwitches and audio functions have the same vendor
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO, which Linux fixes


class Kernel(Struct, frozen=True):
    """Each field is None if it could not be read."""

    pci_drivers: list[str] | None
    """For each NVIDIA GPU on the PCI bus, the kernel driver that has it, or nothing."""
    module_version: str | None
    sees_host_pids: bool | None


def read_kernel(root: Path) -> Kernel:
    """`root` is where the host's root folder is."""
    version = sees_host_pids = None
    with contextlib.suppress(OSError):
        text = (root / "proc/driver/nvidia/version").read_text(errors="replace")
        version = found[0] if (found := re.search(r"\b\d{3}\.\d+(\.\d+)?", text)) else None
    with contextlib.suppress(OSError):
        sees_host_pids = str((root / "proc/self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
    return Kernel(_pci_drivers(root / "sys/bus/pci/devices"), version, sees_host_pids)


def _pci_drivers(devices: Path) -> list[str] | None:
    try:
        return [
            (each / "driver").readlink().name if (each / "driver").is_symlink() else ""
            for each in sorted(devices.iterdir())
            if (each / "vendor").read_text().startswith(_NVIDIA)
            and (each / "class").read_text().startswith(_DISPLAY_CLASS)
        ]
    except OSError:
        return None
