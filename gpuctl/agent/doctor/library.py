"""Whether the limit library would reach a container and load there."""

import os
import subprocess
from pathlib import Path

from gpuctl.agent.devices.host import Host
from gpuctl.agent.doctor.report import Check
from gpuctl.agent.enforcement.library_contract import SUPPLY, oldest_glibc, why_unusable
from gpuctl.config.agent import AgentSettings

_LOAD_S = 10
_DRIVER_LIBRARIES = ("libcuda.so.1: cannot open", "libnvidia-ml.so.1: cannot open")


def check_library(settings: AgentSettings) -> Check:
    """Judges the file as the agent does, and then preloads it into a shell that does nothing."""
    host, path = Host(Path(settings.host_root)), settings.limit_library_file
    if advice := why_unusable(host.local(path), host.local(settings.limit_library_dir)):
        return Check("library", "fail", f"{path} {advice.problem}", advice.fix)
    found = f"{path} is HAMi-core"
    if glibc := oldest_glibc(host.local(path)):
        found += f", for images with glibc {glibc} or later"
    if not (complaint := _preload(host.local(path))):
        return Check("library", "ok", f"{found}, and it loads")
    if any(words in complaint for words in _DRIVER_LIBRARIES):  # as in the agent's own pod
        return Check("library", "ok", f"{found}; it cannot be tried without libcuda")
    return Check("library", "fail", f"{path} does not load: {complaint}", SUPPLY)


def _preload(library: Path) -> str:
    """What went wrong. The loader only warns of most failures, and runs the program anyway."""
    environment = os.environ | {"LD_PRELOAD": f"./{library.name}"}
    try:
        done = subprocess.run(
            ["/bin/sh", "-c", ":"],
            cwd=library.parent,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LOAD_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if done.returncode or "cannot be preloaded" in done.stderr:
        return done.stderr.strip().partition("\n")[0] or f"a shell exits {done.returncode}"
    return ""
