"""Which pods the agent asks the controller to evict. It may evict none itself."""

from gpuctl.agent.enforcement.watchdog import Watchdog
from gpuctl.agent.gpu.cards import Cards
from gpuctl.config.driver import DriverSettings
from gpuctl.objects.gpupods import CARD_FAULT, OVERUSE, Eviction, GpuPod


def wanted_eviction(
    settings: DriverSettings, cards: Cards, watchdog: Watchdog, pod: GpuPod
) -> Eviction | None:
    """The request to put in a pod's report, if there is cause for one."""
    if facts := watchdog.verdicts.get(pod.pod_uid):
        return Eviction(OVERUSE, facts)
    if settings.on_fatal_fault == "evict":
        for uuid in (device.uuid for each in pod.containers for device in each.devices):
            if cards.health.is_dead(uuid):
                return Eviction(CARD_FAULT, f"{uuid} has failed ({cards.health.fault(uuid)})")
    return None
