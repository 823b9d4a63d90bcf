"""Reading the host as the agent would. It needs no cluster, and changes no setting of a card."""

import asyncio
import contextlib
import importlib.metadata
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpuctl.agent.deviceplugin.cri import ask_runtime
from gpuctl.agent.devices.delivery import Delivery
from gpuctl.agent.devices.driver_files import nvml_library
from gpuctl.agent.doctor import checks
from gpuctl.agent.doctor.host import Kernel, read_kernel
from gpuctl.agent.doctor.library import check_library
from gpuctl.agent.doctor.report import CardFacts, Check, Report
from gpuctl.agent.gpu.base import Advice, Driver, DriverError
from gpuctl.agent.gpu.cgroups import container_of
from gpuctl.agent.gpu.health import fatal_faults
from gpuctl.agent.gpu.inventory import read_inventory
from gpuctl.agent.gpu.opening import choose_driver
from gpuctl.agent.gpu.workers import Workers
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.inventory import Card

T = TypeVar("T")


async def examine(settings: AgentSettings) -> Report:
    """Runs every check that the earlier ones leave possible."""
    report = Report(
        gpuctl=importlib.metadata.version("gpuctl"),
        kernel=platform.release(),
        architecture=platform.machine(),
        emulated=bool(settings.emulate),
    )
    kernel = Kernel(None, None, None) if settings.emulate else read_kernel(Path(settings.host_root))
    driver = choose_driver(settings, settings.node_name or "node-1", nvml_library(settings))
    workers = Workers(settings.driver_timeout_seconds)
    library = None
    if settings.limit_library_file:
        library = await asyncio.to_thread(check_library, settings)
    try:
        examination = _Examination(settings, driver, workers, kernel)
        await examination.add_to(report, has_library=bool(library and library.status == "ok"))
    except DriverError as error:
        report.add(checks.driver_failed(error, kernel))
        report.add(Check("cards", "skip", "they cannot be checked without the driver"))
    finally:
        workers.close()
    if library:
        report.add(library)
    choice = await Delivery(settings, ask_runtime).refresh()
    report.route = choice.route or None
    report.add(checks.route(choice))
    if settings.hand_off == "dra":
        report.add(checks.dra(choice))
    return report


class _Examination:
    """The checks that need the driver. A call that hangs fails its check after a time."""

    def __init__(
        self, settings: AgentSettings, driver: Driver, workers: Workers, kernel: Kernel
    ) -> None:
        self._settings, self._driver = settings, driver
        self._workers, self._kernel = workers, kernel

    async def add_to(self, report: Report, *, has_library: bool) -> None:
        settings, driver, kernel = self._settings, self._driver, self._kernel
        inventory = await self._workers.call("survey", read_inventory, driver, settings)
        said, listed = driver.report(), list(inventory.cards.values())
        faults: dict[str, str] = {}
        with contextlib.suppress(OSError):  # the agent's folder may be for root alone
            faults = fatal_faults(Path(settings.state_dir, "faults.json"))
        readings = [await self._read(card, faults.get(card.uuid, "")) for card in listed]
        report.driver_version, report.cuda_version = said.version or None, said.cuda_version or None
        report.cards = [_facts(each) for each in readings]
        report.add(
            checks.driver_opened(said, settings.emulate),
            *checks.card_count(inventory, said, kernel),
            *checks.cards(readings, said, settings.ignored_memory_mib),
        )
        if len(listed) > 1:
            with contextlib.suppress(DriverError):
                report.links = await self._workers.call("survey", driver.links, [*inventory.cards])
            report.add(checks.links(listed, report.links, said))
        if listed:
            report.add(*checks.limits(inventory, emulated=report.emulated, has_library=has_library))
            report.add(checks.processes(readings, kernel))
        with contextlib.suppress(DriverError):
            await self._workers.call("survey", driver.close, 0)

    async def _read(self, card: Card, agents_fault: str) -> checks.CardReading:
        reading, driver = checks.CardReading(card, agents_fault=agents_fault), self._driver

        async def ask(function: Callable[..., T], *args: Any) -> T:
            return await self._workers.call(card.uuid, function, card.uuid, *args)

        try:
            reading.sample = sample = await ask(driver.sample)
            reading.outside_pods_mib = sum(
                process.memory_mib or 0
                for process in sample.processes
                if process.compute and container_of(process.pid) is None
            )
            reading.nodes = await ask(driver.device_nodes, None)
            reading.instances = await ask(driver.instances) if card.mig else []
        except DriverError as error:
            reading.error = Advice(error.problem, error.fix)
        return reading


def _facts(reading: checks.CardReading) -> CardFacts:
    card = reading.card
    return CardFacts(
        index=card.index,
        uuid=card.uuid,
        model=card.model,
        memory_mib=card.memory_mib or None,
        used_memory_mib=reading.sample.used_mib if reading.sample else None,
        numa_node=card.numa_node,
        enforcement=card.enforcement,
        whole_only=card.whole_only,
        mig_profiles=[profile.name for profile in card.mig.profiles] if card.mig else None,
    )
