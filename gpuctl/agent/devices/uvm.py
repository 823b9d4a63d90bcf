"""Loading `nvidia-uvm`, without which NVML works and CUDA does not.

Most hosts load it only when a CUDA program starts outside a container:
https://github.com/NVIDIA/enroot/issues/106.
"""

import logging
import os
import subprocess
from pathlib import Path

from gpuctl.agent.devices.driver_files import find_driver
from gpuctl.agent.devices.host import Host
from gpuctl.config.agent import AgentSettings

log = logging.getLogger(__name__)

_MODPROBE = "/sbin/modprobe"


def load_uvm(settings: AgentSettings) -> None:
    """Runs the driver container's modprobe, or else the host's. It blocks, and logs a failure."""
    host = Host(Path(settings.host_root))
    driver = find_driver(host, settings.driver_root)
    root = driver.root if driver and Host(host.local(driver.root)).exists(_MODPROBE) else "/"
    try:
        subprocess.run(
            ["chroot", host.local(root), _MODPROBE, "nvidia-uvm"],
            env={"PATH": os.environ.get("PATH", os.defpath)},  # not the executable's own libraries
            capture_output=True,
            check=True,
            timeout=settings.driver_timeout_seconds / 2,
        )
        log.info("loaded the kernel module nvidia-uvm root=%s", root)
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        log.warning("cannot load the kernel module nvidia-uvm error=%s", said or error)
