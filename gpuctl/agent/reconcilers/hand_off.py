"""Which hand-off the node uses, and changing it without harm to a pod.

A node never changes under a GPU pod. An empty one first withholds its cards, until no Binding can
be on its way, and offers them again once the kubelet has taken the other plugin.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from gpuctl.agent import tenants
from gpuctl.agent.deviceplugin.checkpoint import remembers_plugin
from gpuctl.agent.deviceplugin.plugin import DevicePlugin
from gpuctl.agent.devices.delivery import Delivery
from gpuctl.agent.devices.front_end import FrontEnd, LastReport
from gpuctl.agent.dra.claims import Claims
from gpuctl.agent.dra.plugin import DraPlugin
from gpuctl.agent.informers import Informers
from gpuctl.agent.status.offer import HandOffState
from gpuctl.config.agent import AgentSettings
from gpuctl.kube.events import Events, node_reference
from gpuctl.objects import names
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.installation import read_release
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import DEVICE_PLUGIN, DRA, HAND_OFFS, OLDEST_MINOR
from gpuctl.text import quoted

log = logging.getLogger(__name__)

_SETTLE_S = 3.0  # for `serve` to hear of a change, and for writes that are on their way to land


class HandOffReconciler:
    """Runs the plugin of the node's hand-off, and is the front end of the two that is in use."""

    def __init__(
        self,
        settings: AgentSettings,
        informers: Informers,
        delivery: Delivery,
        state: HandOffState,
        events: Events,
        device_plugin: tuple[DevicePlugin, FrontEnd],
        dra: tuple[DraPlugin, Claims],
    ) -> None:
        self._settings, self._informers, self._delivery = settings, informers, delivery
        self._state, self._events, self._kubelet_dir = state, events, Path(settings.kubelet_dir)
        self._device_plugin, (self._dra_plugin, self._claims) = device_plugin[0], dra
        self._front_ends: dict[str, FrontEnd] = {DEVICE_PLUGIN: device_plugin[1], DRA: dra[1]}
        # It outlasts a reboot, and a kubelet that finds that folder empty zeroes the node's totals.
        self._marker = self._kubelet_dir / "device-plugins" / f"{names.GROUP}-dra"
        self._changed = asyncio.Event()
        self._since_s: float | None = None
        # Without the API server, since a kubelet fails the pods whose device plugin is late.
        if self._marker.exists():
            self._become(DRA, switching=remembers_plugin(self._kubelet_dir))
        elif settings.hand_off == DEVICE_PLUGIN or remembers_plugin(self._kubelet_dir):
            self._become(DEVICE_PLUGIN, switching=False)

    @property
    def registered(self) -> bool:
        by_dra = self._state.current == DRA
        return self._claims.registered if by_dra else bool(self._device_plugin.streams)

    def holdings(self, pods: Sequence[Pod], last: LastReport) -> list[GpuPod]:
        if front_end := self._front_ends.get(self._state.current):
            return front_end.holdings(pods, last)
        return [report for report in map(last, pods) if report]

    async def run_device_plugin(self) -> None:
        await self._until(lambda: self._state.current == DEVICE_PLUGIN)
        await _first(
            self._device_plugin.run(), self._until(lambda: self._state.current != DEVICE_PLUGIN)
        )

    async def run_dra_plugin(self) -> None:
        """It runs beside the device plugin too: that proves it, and lets earlier pods go."""
        await self._until(lambda: DRA in (self._state.current, self._settings.hand_off))
        await self._dra_plugin.run()

    async def reconcile(self) -> None:
        """Take one step towards the hand-off that the label, or else the setting, asks for."""
        state, node = self._state, self._informers.node()
        if node is None:
            return
        choice = self._delivery.choice or await self._delivery.refresh()
        against_dra = _too_old(node) or choice.dra_problem or self._dra_plugin.problem
        wanted, state.refusal = self._wanted(node, against_dra)
        busy = bool(tenants.with_gpus(self._informers.pods.items))
        if not state.current:
            gpunode = self._informers.gpunode() or Loose()
            was = gpunode.status.get("handOff", DEVICE_PLUGIN) if busy else wanted
            self._become(DRA if was == DRA else DEVICE_PLUGIN, switching=False)
        if wanted != state.current and not busy:
            await self._leave_for(wanted)
        elif state.switching_to:
            self._arrive()
        state.problem = against_dra if state.current == DRA else ""
        if state.refusal:
            message = f"It keeps to {state.current}: {state.refusal}"
            await self._events.emit(node_reference(node.metadata.name), "GpuHandOff", message)

    def _wanted(self, node: Loose, against_dra: str) -> tuple[str, str]:
        """The hand-off to have, and why it is not the one that is asked for."""
        current, setting = self._state.current or DEVICE_PLUGIN, self._settings.hand_off
        asked = node.metadata.labels.get(names.HAND_OFF, setting)
        if asked not in HAND_OFFS:
            fix = f"write {' or '.join(HAND_OFFS)}"
            return current, f"the label {names.HAND_OFF} is {quoted(asked)}; {fix}"
        if asked == DRA and setting != DRA:
            return DEVICE_PLUGIN, "pods get no claims; install gpuctl with the setting handOff: dra"
        if asked == DRA and current != DRA and against_dra:
            return current, against_dra
        return asked, ""

    async def _leave_for(self, wanted: str) -> None:
        if self._state.switching_to != wanted:
            self._state.switching_to, self._since_s = wanted, None
        gpunode = self._informers.gpunode() or Loose()
        withheld = gpunode.status.get("switchingTo") == wanted
        can_follow = wanted != DRA or self._claims.registered
        if self._settled(withheld and can_follow) and not await self._informers.has_gpu_pods():
            self._become(wanted, switching=True)

    def _arrive(self) -> None:
        # A stopped plugin's resource has an allocatable of 0 for `endpointStopGracePeriod`,
        # whatever is patched in, and pods are failed for it. See pkg/kubelet/cm/devicemanager in
        # https://github.com/kubernetes/kubernetes.
        state = self._state
        state.switching_to = state.current  # it may have been about to leave
        state.plugin_lingers = state.current == DRA and remembers_plugin(self._kubelet_dir)
        if self._settled(self.registered and not state.plugin_lingers):
            state.switching_to = ""

    def _settled(self, holds: bool) -> bool:
        """Whether a condition has held at every step for a while."""
        now_s = asyncio.get_running_loop().time()
        if not holds or self._since_s is None:
            self._since_s = now_s if holds else None
            return False
        return now_s - self._since_s >= _SETTLE_S

    def _become(self, hand_off: str, *, switching: bool) -> None:
        if hand_off == DRA:
            self._marker.mkdir(parents=True, exist_ok=True)  # a starting kubelet deletes files
        elif self._marker.exists():
            self._marker.rmdir()
        log.info("hand-off chosen hand_off=%s", hand_off)
        state, self._since_s = self._state, None
        state.current, state.switching_to = hand_off, hand_off if switching else ""
        state.plugin_lingers = switching and hand_off == DRA
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            await self._changed.wait()


def _too_old(node: Loose) -> str:
    version = str((node.status.get("nodeInfo") or {}).get("kubeletVersion", ""))
    if (release := read_release(version)) and release.minor < OLDEST_MINOR:
        return f"its kubelet is {version}, and DRA needs 1.{OLDEST_MINOR} or later"
    return ""


async def _first(*work: Awaitable[None]) -> None:
    """Run them until one ends."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
