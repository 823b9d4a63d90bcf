"""From a process to its container, and from a container to its cgroup. Versions 1 and 2."""

import contextlib
import os
import re
from pathlib import Path

# The systemd driver writes a UID's dashes as underscores.
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_CONTAINER = re.compile(r"[0-9a-f]{64}")
_DEEPEST = 6


def container_in(cgroup_file: str) -> tuple[str, str] | None:
    """The pod's UID and the container's ID, from the text of ``/proc/PID/cgroup``.

    The first match counts: a container can name its own sub-groups after anyone.
    """
    for line in cgroup_file.splitlines():
        if (pod := _POD.search(line)) and (container := _CONTAINER.search(line, pod.end())):
            return pod[1].replace("_", "-"), container[0]
    return None


def container_of(pid: int, proc: Path = Path("/proc")) -> tuple[str, str] | None:
    """The pod's UID and the container's ID of a process, or None if it is in no pod or gone."""
    with contextlib.suppress(OSError):
        return container_in((proc / str(pid) / "cgroup").read_text(errors="replace"))
    return None


def find_cgroup(root: Path, container_id: str) -> Path | None:
    """The container's cgroup, or None if it has none.

    It is searched for, because ``/proc`` gives paths relative to the agent's own cgroup.
    """
    for folder, children, _ in os.walk(root):
        for child in children:
            if container_id in child and "conmon" not in child:
                return Path(folder, child)
        if len(Path(folder).relative_to(root).parts) >= _DEEPEST:
            children.clear()
    return None
