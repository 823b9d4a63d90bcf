"""The device nodes of a real card or slice, from the kernel's own tables."""

from pathlib import Path

from gpuctl.agent.gpu.base import CONTROL_NODES, NO_UVM, DeviceNode, DriverError, Instance

_NVIDIA_MAJOR = 195
_MAIN_DRIVER = ("nvidia", "nvidia-frontend")  # older releases use the second name
_CONTROL_NUMBERS = (("nvidia", 255), ("nvidia-uvm", 0), ("nvidia-uvm", 1), ("nvidia", 254))


def lacks_uvm(proc: Path) -> bool:
    """Whether the kernel has NVIDIA's main module, and not the one that CUDA needs beside it."""
    drivers = {name for _, name in _pairs(proc / "devices")}
    return not drivers.isdisjoint(_MAIN_DRIVER) and "nvidia-uvm" not in drivers


def device_nodes(proc: Path, minor: int, instance: Instance | None) -> list[DeviceNode]:
    """Raises `DriverError` rather than give a list with which CUDA could not start."""
    if lacks_uvm(proc):
        raise DriverError(NO_UVM.problem, NO_UVM.fix)
    majors = {"nvidia": _NVIDIA_MAJOR}
    majors |= {name: int(number) for number, name in _pairs(proc / "devices") if number.isdecimal()}
    wanted = [(f"/dev/nvidia{minor}", "nvidia", minor)]
    if instance:
        table = proc / "driver/nvidia-caps/mig-minors"
        minors = dict(_pairs(table))
        prefix = f"gpu{minor}/gi{instance.id}"
        for row in [f"{prefix}/access", *(f"{prefix}/ci{c.id}/access" for c in instance.compute)]:
            if row not in minors or "nvidia-caps" not in majors:
                raise DriverError(f"{table} has no device for {row}; run the agent privileged")
            path = f"/dev/nvidia-caps/nvidia-cap{minors[row]}"
            wanted.append((path, "nvidia-caps", int(minors[row])))
    wanted += [(path, *rest) for path, rest in zip(CONTROL_NODES, _CONTROL_NUMBERS, strict=True)]
    return [
        DeviceNode(path, majors[driver], number, path if _on_host(proc, path) else None)
        for path, driver, number in wanted
        if driver in majors
    ]


def _on_host(proc: Path, path: str) -> bool:
    # With hostPID, process 1's root is the host's. The agent's own /dev is a copy from its start.
    try:
        return (proc / f"1/root{path}").exists()
    except OSError:
        return False


def _pairs(table: Path) -> list[tuple[str, str]]:
    try:
        rows = [line.split() for line in table.read_text().splitlines()]
    except OSError:
        return []
    return [(row[0], row[1]) for row in rows if len(row) == 2]
