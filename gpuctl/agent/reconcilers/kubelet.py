"""Keeping the kubelet's list of slots current, and asking it who else hands out cards."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from gpuctl.agent import tenants
from gpuctl.agent.deviceplugin.checkpoint import UnknownCheckpoint, read_checkpoint
from gpuctl.agent.deviceplugin.conflicts import conflicts
from gpuctl.agent.deviceplugin.plugin import DevicePlugin
from gpuctl.agent.deviceplugin.podresources_pb2 import Allocatable, PodList
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.status.offer import Offer
from gpuctl.config.agent import AgentSettings
from gpuctl.errors import RunError
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import DRA

log = logging.getLogger(__name__)


class KubeletReconciler:
    """The steps that concern the kubelet. What they learn goes into the `Offer`."""

    def __init__(
        self,
        settings: AgentSettings,
        cards: Cards,
        offer: Offer,
        plugin: DevicePlugin,
        pods: Mapping[str, Pod],
        kubelet_pods: Callable[[], Awaitable[object]],
        pod_resources: Callable[[Path], Awaitable[tuple[Allocatable, PodList]]],
    ) -> None:
        self._settings, self._cards, self._offer, self._plugin = settings, cards, offer, plugin
        self._pods, self._kubelet_pods, self._pod_resources = pods, kubelet_pods, pod_resources

    async def advertise(self) -> None:
        """Tell the kubelet the slots. They are unhealthy only if no container can be identified."""
        if self._offer.hand_off.current == DRA:
            self._offer.checkpoint_problem = ""
            return
        slots = len(self._cards.known) * self._settings.slots_per_card
        ids, problem = dict.fromkeys(f"slot-{number}" for number in range(slots)), ""
        try:
            # The kubelet fails a pod whose slots are no longer advertised when it restarts.
            for entry in read_checkpoint(Path(self._settings.kubelet_dir)).values():
                ids |= dict.fromkeys(sorted(entry.ids))
        except UnknownCheckpoint as error:
            problem = str(error)
            if not self._offer.checkpoint_problem:
                log.error("no longer advertising error=%s", error)
        self._offer.checkpoint_problem = problem
        self._plugin.advertise(list(ids), healthy=not problem)

    async def find_conflicts(self) -> None:
        """Note the cards that another system has. Until the kubelet answers, none is offered."""
        offer = self._offer
        if not offer.hand_off.current:
            return
        try:
            if offer.conflicts is None and offer.hand_off.current != DRA:
                await self._kubelet_pods()
            offered, held = await self._pod_resources(Path(self._settings.pod_resources_folder))
        except RunError as error:
            if offer.conflicts is None:
                offer.kubelet_problem = str(error)
            raise
        live = {pod.key for pod in tenants.live(self._pods)}
        offer.conflicts = conflicts(self._cards.known, offered, held, live)
        offer.kubelet_problem = ""
