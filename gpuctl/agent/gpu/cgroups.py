"""From a process to its container, and from a container to its cgroup. Versions 1 and 2."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from gpuctl.agent.gpu.base import Advice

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
    """The cgroup in which the container's processes run, or None if it has none.

    It is searched for, because ``/proc`` gives paths relative to the agent's own cgroup.
    """
    return _search(root, lambda path: container_id in path.name)


def some_containers_cgroup(root: Path) -> Path | None:
    """One that shows what a workload's will be like: this process's own, or else any pod's."""
    own = container_of(os.getpid())
    found = find_cgroup(root, own[1]) if own else None
    return found or _search(root, lambda path: container_in(str(path)) is not None)


def why_unaccounted(root: Path, cgroup: Path) -> Advice | None:
    """Why the driver would charge that cgroup's processes to another, whatever limit it has.

    It charges the nearest cgroup that has the `dmem` controller, or on a kernel without that,
    `misc`. See `os_cgroup_for_pid` in kernel-open/nvidia/os-interface.c of
    https://github.com/NVIDIA/open-gpu-kernel-modules, from 615 on.
    """
    offered = _words(root / "cgroup.controllers")
    controller = next((each for each in ("dmem", "misc") if each in offered), None)
    control = cgroup.parent / "cgroup.subtree_control"
    if controller is None or controller in _words(control):
        return None
    fix = f"echo +{controller} > {control}"
    if cgroup.parent != root:
        fix = "run pods with a runtime that enables it, such as runc"
    return Advice(f"the {controller} controller does not reach containers' cgroups", fix)


def _search(root: Path, is_wanted: Callable[[Path], bool]) -> Path | None:
    for folder, children, _ in os.walk(root):
        for path in (Path(folder, child) for child in children if "conmon" not in child):
            if is_wanted(path):
                return _with_processes(path)
        if len(Path(folder).relative_to(root).parts) >= _DEEPEST:
            children.clear()
    return None


def _with_processes(scope: Path) -> Path:
    """Under systemd, crun runs a container in a child of its scope, and NVIDIA's hook limits that.

    See `run.oci.systemd.subgroup` in https://github.com/containers/crun/blob/main/crun.1.md.
    """
    _, children, _ = next(os.walk(scope), ("", [], []))
    # A systemd inside the container also empties the scope, into units that the scope must hold.
    is_subgroup = len(children) == 1 and not children[0].endswith((".scope", ".slice"))
    return scope / children[0] if is_subgroup and not _words(scope / "cgroup.procs") else scope


def _words(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().split()
    return []
