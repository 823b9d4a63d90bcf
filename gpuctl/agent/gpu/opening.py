"""Choosing between real cards and emulated ones."""

from collections.abc import Callable
from pathlib import Path

from gpuctl.agent.gpu.base import Driver
from gpuctl.config.driver import DriverSettings


def choose_driver(
    settings: DriverSettings,
    node_name: str,
    library: Path | None = None,
    load_uvm: Callable[[], object] = lambda: None,
) -> Driver:
    """The driver that the settings ask for, not yet opened. Only that one is imported."""
    if not settings.emulate:
        from gpuctl.agent.gpu.nvml import Nvml

        return Nvml(library=library, load_uvm=load_uvm)
    from gpuctl.agent.gpu.emulator import Emulator
    from gpuctl.hardware.machine import load_machine

    machine = load_machine(settings.emulate).node(node_name)
    return Emulator(machine, Path(settings.state_dir, "emulator"))
