"""Which pods the agent asks the controller to evict. It may evict none itself."""

import contextlib

from gpuctl.agent.enforcement.watchdog import Watchdog
from gpuctl.agent.gpu.cards import Cards
from gpuctl.config.driver import DriverSettings
from gpuctl.errors import InputError
from gpuctl.objects.gpupods import CARD_FAULT, OVERUSE, Eviction, GpuPod
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import read_record


def wanted_eviction(
    settings: DriverSettings, cards: Cards, watchdog: Watchdog, report: GpuPod, pod: Pod
) -> Eviction | None:
    """The request to put in a pod's report, if there is cause for one."""
    if facts := watchdog.verdicts.get(pod.uid):
        return Eviction(OVERUSE, facts)
    if settings.on_fatal_fault == "evict":
        for uuid in _cards_of(report, pod):
            if cards.health.is_dead(uuid):
                return Eviction(CARD_FAULT, f"{uuid} has failed ({cards.health.fault(uuid)})")
    return None


def _cards_of(report: GpuPod, pod: Pod) -> list[str]:
    """Those that it holds, or else those that it waits to be handed."""
    held = [device.uuid for each in report.containers for device in each.devices]
    with contextlib.suppress(InputError):
        return held or [grant.uuid for grant in read_record(pod) or ()]
    return []
