"""The cards as gpuctl offers them: what the driver lists, with the settings and limits applied."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.agent.gpu.base import Advice, Driver, DriverError
from gpuctl.config.driver import DriverSettings
from gpuctl.core.model.inventory import Card


class Inventory(Struct):
    """One reading of the cards that answer. Both mappings are by UUID."""

    cards: dict[str, Card] = {}
    unlimited: dict[str, Advice] = {}
    """Why a card has only the watchdog."""


def read_inventory(driver: Driver, settings: DriverSettings) -> Inventory:
    """Opens the driver if need be, and blocks."""
    inventory = Inventory()
    for card in driver.cards():
        enforcement = "mig" if card.mig else "cgroup"
        try:
            if not card.mig:
                driver.probe_memory_limits(card.uuid, Path(settings.cgroup_root))
        except DriverError as error:
            enforcement = "watchdog"
            inventory.unlimited[card.uuid] = Advice(error.problem, error.fix)
        inventory.cards[card.uuid] = replace(
            card,
            memory_mib=card.memory_mib or settings.unified_memory_mib,
            slots=settings.slots_per_card,
            enforcement=enforcement,
        )
    return inventory
