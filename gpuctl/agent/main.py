"""`gpuctl agent`: its parts, wired together."""

import asyncio
import functools
from pathlib import Path

from gpuctl.agent.deviceplugin.allocations import Allocations
from gpuctl.agent.deviceplugin.cri import ask_runtime, runtime_of
from gpuctl.agent.deviceplugin.kubelet_api import KubeletApi
from gpuctl.agent.deviceplugin.plugin import DevicePlugin, pod_resources
from gpuctl.agent.devices.delivery import Delivery
from gpuctl.agent.devices.driver_files import nvml_library
from gpuctl.agent.devices.host import Host
from gpuctl.agent.devices.mig_instances import Slices
from gpuctl.agent.devices.prepare import Preparer
from gpuctl.agent.devices.uvm import load_uvm
from gpuctl.agent.dra.claims import Claims
from gpuctl.agent.dra.plugin import DraPlugin
from gpuctl.agent.enforcement.base import Enforcer
from gpuctl.agent.enforcement.cgroup_memory import CgroupMemory
from gpuctl.agent.enforcement.evictions import wanted_eviction
from gpuctl.agent.enforcement.idleness import Idleness
from gpuctl.agent.enforcement.library import LibraryLimit
from gpuctl.agent.enforcement.usage import Usage
from gpuctl.agent.enforcement.watchdog import Watchdog
from gpuctl.agent.gpu import cgroups
from gpuctl.agent.gpu.base import CardEvent, Driver
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.gpu.opening import choose_driver
from gpuctl.agent.gpu.workers import Workers
from gpuctl.agent.informers import Informers
from gpuctl.agent.reconcilers.hand_off import HandOffReconciler
from gpuctl.agent.reconcilers.kubelet import KubeletReconciler
from gpuctl.agent.reconcilers.loops import Loop, Loops
from gpuctl.agent.reconcilers.node import NodeReconciler
from gpuctl.agent.reconcilers.pods import PodReconciler
from gpuctl.agent.shutdown import shut_down
from gpuctl.agent.status.gpunode import Publisher
from gpuctl.agent.status.gpupods import Reports
from gpuctl.agent.status.metrics import Metrics
from gpuctl.agent.status.offer import Offer
from gpuctl.agent.status.probes import why_not_alive, why_not_ready
from gpuctl.config.agent import AgentSettings
from gpuctl.errors import InputError
from gpuctl.kube.access import find_access
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events
from gpuctl.runtime.http import listening, probe_routes
from gpuctl.runtime.scrapers import Scrapers


async def main(settings: AgentSettings) -> None:
    """Run the agent until it is cancelled."""
    if not settings.node_name:
        raise InputError("the agent does not know its Node; give --node-name NAME")
    try:
        await asyncio.to_thread(Path(settings.state_dir).mkdir, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use --state-dir {settings.state_dir}: {error.strerror}") from None
    driver = choose_driver(
        settings, settings.node_name, nvml_library(settings), lambda: load_uvm(settings)
    )
    workers = Workers(settings.driver_timeout_seconds)
    cards = Cards(settings, driver, workers)
    await cards.open()
    async with Client(find_access(settings.kubeconfig, settings.context)) as client:
        agent = Agent(settings, client, driver, workers, cards)
        routes = probe_routes(
            agent.metrics.registry,
            ready=agent.not_ready,
            healthy=agent.not_alive,
            scrapers=Scrapers(settings, client),
        )
        async with listening(settings.metrics_listen, routes):
            await agent.run()


class Agent:
    """Makes each part, and says how often each step runs."""

    def __init__(
        self,
        settings: AgentSettings,
        client: Client,
        driver: Driver,
        workers: Workers,
        cards: Cards,
    ) -> None:
        self._settings, self._cards = settings, cards
        name, kubelet_dir = settings.node_name, Path(settings.kubelet_dir)
        events = Events(client, "gpuctl-agent")
        self._informers = informers = Informers(client, name, self._changed)

        delivery = Delivery(settings, ask_runtime, lambda: runtime_of(informers.node()))
        journal = Path(settings.state_dir, "slices.json")
        slices = Slices(journal, driver, workers, informers.is_live, delivery.forget_slice)
        host = Host(Path(settings.host_root))
        library = LibraryLimit(settings, host.local, cards, workers, events, informers.namespace)
        enforcers: list[Enforcer] = [
            CgroupMemory(settings, cards, driver, workers, events),
            library,
        ]
        preparer = Preparer(
            cards, slices, delivery, enforcers, framework_hints=settings.framework_hints
        )
        kubelet_pods = KubeletApi(settings, client, informers.node, host).pods
        allocations = Allocations(kubelet_dir, kubelet_pods, informers.reread, cards, preparer)
        plugin = DevicePlugin(kubelet_dir, allocations)
        self._claims = claims = Claims(
            settings, informers, informers.pods.items, cards, delivery, preparer
        )

        usage = Usage(cgroups.container_of, ignored_mib=settings.ignored_memory_mib)
        idleness = Idleness(cgroups.container_of, settings.sample_seconds)
        cards.sample_listeners.append(idleness.take)
        self._offer = offer = Offer(cards, slices, usage, delivery)
        self._hand_off = hand_off = HandOffReconciler(
            settings,
            informers,
            delivery,
            offer.hand_off,
            events,
            (plugin, allocations),
            (DraPlugin(settings, claims), claims),
        )
        self._publisher = publisher = Publisher(settings, client)
        gpupods = Reports(client, informers.gpupods.items, settings.usage_report_seconds)
        node = NodeReconciler(name, informers, cards, slices, delivery, offer, publisher, events)
        self._kubelet = kubelet = KubeletReconciler(
            settings, cards, offer, plugin, informers.pods.items, kubelet_pods, pod_resources
        )
        watchdog = Watchdog(settings, client, events)
        evictions = functools.partial(wanted_eviction, settings, cards, watchdog)
        self._pods = pods = PodReconciler(
            informers,
            hand_off,
            cards,
            slices,
            preparer,
            enforcers,
            usage,
            idleness,
            evictions,
            gpupods,
            events,
        )

        self.metrics = metrics = Metrics(
            name, lambda: (offer.cards(), cards.samples, list(pods.reports.values()))
        )
        for listeners in (allocations.listeners, claims.listeners):
            listeners.append(lambda result: metrics.handoffs.labels(result).inc())
        cards.event_listeners.append(
            lambda event: metrics.card_events.labels(event.uuid, event.kind, event.xid).inc()
        )
        cards.event_listeners.append(self._card_event)

        sample_s, quick_s = settings.sample_seconds, min(1.0, settings.sample_seconds)
        # None of these may wait for the API server. One that crashes is started again.
        self._services = Loops(
            "service",
            {
                "plugin": Loop(hand_off.run_device_plugin, quick_s),
                "dra plugin": Loop(hand_off.run_dra_plugin, quick_s),
                "slots": Loop(kubelet.advertise, 1.0),
                "cards": Loop(cards.run, quick_s),
                **{watch.path: Loop(watch.run, quick_s) for watch in informers.watches},
            },
        )
        self._steps = Loops(
            "node",
            {
                "route": Loop(node.choose_route, 5 * sample_s),
                "hand-off": Loop(hand_off.reconcile, quick_s),
                "conflicts": Loop(kubelet.find_conflicts, sample_s),
                "totals": Loop(node.write_totals, quick_s, on_change=True),
                "condition": Loop(node.write_condition, quick_s),
                "cordons": Loop(lambda: node.follow_cordons(pods.reports), quick_s, on_change=True),
                "pods": Loop(pods.survey, quick_s, on_change=True),
                "watchdog": Loop(lambda: watchdog.check(pods.reports.values()), quick_s),
                "library": Loop(lambda: library.tend(name, informers.pods.items), 5 * sample_s),
                "card events": Loop(node.tell_of_faults, quick_s),
                "pod events": Loop(pods.tell_of_faults, quick_s),
            },
        )
        publish_s = min(quick_s / 2, settings.heartbeat_seconds / 2)
        publish = Loop(
            lambda: node.publish(registered=hand_off.registered), publish_s, on_change=True
        )
        self._heartbeat = Loops("heartbeat", {"gpunode": publish})

    async def run(self) -> None:
        """Work until cancelled, and then stop cleanly."""
        await self._kubelet.advertise()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._services.run())
            await self._informers.synced()
            for part in (self._steps, self._claims.queue, *self._pods.queues):
                group.create_task(part.run())
            try:
                await self._heartbeat.run()
            except asyncio.CancelledError:  # the group's tasks go on serving meanwhile
                await shut_down(self._publisher, self._informers)
                raise

    def not_ready(self) -> str | None:
        registered, published = self._hand_off.registered, bool(self._informers.gpunode())
        return why_not_ready(self._offer, self._cards, registered=registered, published=published)

    def not_alive(self) -> str | None:
        queues = (self._steps.queue, self._heartbeat.queue, self._claims.queue, *self._pods.queues)
        return why_not_alive(self._cards, queues, self._settings.driver_timeout_seconds)

    def _card_event(self, event: CardEvent) -> None:
        """A Job's pod on a dead card must be reported before its crash is."""
        if event.uuid in self._cards.health.fatal_since:
            self._steps.changed()

    def _changed(self, _key: str) -> None:
        self._steps.changed()
        self._heartbeat.changed()
