"""`gpuctl agent`: its parts, wired together, and the rounds that keep each thing current."""

import asyncio
import logging
from pathlib import Path

from msgspec.structs import replace

from gpuctl.agent import tenants
from gpuctl.agent.deviceplugin.checkpoint import UnknownCheckpoint, read_checkpoint
from gpuctl.agent.deviceplugin.conflicts import contested
from gpuctl.agent.deviceplugin.handoff import Handoff
from gpuctl.agent.deviceplugin.holdings import holdings
from gpuctl.agent.deviceplugin.kubelet_api import KubeletApi
from gpuctl.agent.deviceplugin.rpc import DevicePlugin, pod_resources
from gpuctl.agent.devices.edits import Delivery
from gpuctl.agent.devices.mig_instances import Owner, Slices
from gpuctl.agent.enforcement import cgroups
from gpuctl.agent.enforcement.cgroup_memory import Limits
from gpuctl.agent.enforcement.usage import Usage
from gpuctl.agent.enforcement.watchdog import Watchdog
from gpuctl.agent.gpu.base import Driver
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.gpu.workers import Workers
from gpuctl.agent.informers import Informers
from gpuctl.agent.shutdown import leave
from gpuctl.agent.status.gpunode import Publisher, totals
from gpuctl.agent.status.gpupods import Reports
from gpuctl.agent.status.metrics import Metrics
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.inventory import Card
from gpuctl.errors import InputError, RunError
from gpuctl.kube.access import find_access
from gpuctl.kube.client import Client
from gpuctl.kube.events import Events, node_reference, pod_reference
from gpuctl.objects.gpupods import WAITING, GpuPod
from gpuctl.runtime.http import listening, probe_routes
from gpuctl.runtime.rounds import Rounds

log = logging.getLogger(__name__)

_ROUND_S = 1.0


async def main(settings: AgentSettings) -> None:
    if not settings.node_name:
        raise InputError("the agent does not know its Node; give --node-name NAME")
    try:
        await asyncio.to_thread(Path(settings.state_dir).mkdir, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use --state-dir {settings.state_dir}: {error.strerror}") from None
    driver, workers = _driver(settings), Workers(settings.driver_timeout_seconds)
    cards = Cards(settings, driver, workers)
    await cards.open()
    async with Client(find_access(settings.kubeconfig, settings.context)) as client:
        await _Agent(settings, client, driver, workers, cards).run()


def _driver(settings: AgentSettings) -> Driver:
    if not settings.emulate:
        from gpuctl.agent.gpu.nvml import Nvml

        return Nvml()
    from gpuctl.agent.gpu.emulator import Emulator
    from gpuctl.hardware.machine import load_machine

    machine = load_machine(settings.emulate).node(settings.node_name)
    return Emulator(machine, Path(settings.state_dir, "emulator"))


class _Agent:
    def __init__(
        self,
        settings: AgentSettings,
        client: Client,
        driver: Driver,
        workers: Workers,
        cards: Cards,
    ) -> None:
        self._settings, self._cards = settings, cards
        self._kubelet_dir = Path(settings.kubelet_dir)
        self._reports_now: list[GpuPod] = []
        self._suspects: set[str] = set()
        self._withheld: dict[str, str] | None = None  # by card, why it is not ours to offer
        self._kubelet_answered = False
        self._unable = ""  # why no container can be served
        self._disabled: set[str] = set()
        self._told: dict[str, str] = {}

        self._rounds = Rounds()
        self._events = events = Events(client, "gpuctl-agent")
        self._around = around = Informers(client, settings.node_name, self._rounds.hurry)
        self._kubelet = KubeletApi(settings, client, around.node)
        delivery = Delivery(settings)
        journal = Path(settings.state_dir, "slices.json")
        self._slices = Slices(journal, driver, workers, around.is_live, delivery.specs.remove)
        self._handoff = Handoff(
            self._kubelet_dir, self._kubelet.pods, around.reread, cards, self._slices, delivery
        )
        self._plugin = DevicePlugin(self._kubelet_dir, self._handoff)
        self._usage = Usage(cgroups.container_of)
        self._limits = Limits(Path(settings.cgroup_root), cards, driver, workers, events)
        self._publisher = Publisher(settings, client)
        self._reports = Reports(client, around.gpupods.items, settings.usage_report_seconds)
        self._metrics = metrics = Metrics(
            settings.node_name, lambda: (self._offered(), cards.samples, self._reports_now)
        )
        self._watchdog = Watchdog(settings, client, events, metrics.evictions.inc)
        self._handoff.listeners.append(lambda result: metrics.handoffs.labels(result).inc())
        cards.event_listeners.append(
            lambda event: metrics.card_events.labels(event.uuid, event.kind, event.xid).inc()
        )

    async def run(self) -> None:
        settings, repeat = self._settings, self._rounds.repeat
        quick_s = min(_ROUND_S, settings.sample_seconds)
        probes = probe_routes(self._metrics.registry, ready=self._problem)
        async with asyncio.TaskGroup() as group, listening(settings.metrics_listen, probes):
            # Registration must not wait for the API server.
            await self._advertise()
            for part in (self._plugin, self._cards, self._around):
                group.create_task(part.run())
            group.create_task(repeat(self._advertise, _ROUND_S))
            await self._around.synced()
            group.create_task(repeat(self._look_for_rivals, settings.sample_seconds))
            group.create_task(repeat(self._report, quick_s, hurried=True))
            group.create_task(repeat(self._tend_slices, quick_s, hurried=True))
            group.create_task(repeat(self._set_limits, quick_s, hurried=True))
            group.create_task(repeat(self._watch_memory, quick_s))
            group.create_task(repeat(self._tell_of_faults, quick_s))
            publish_s = min(quick_s, settings.heartbeat_seconds / 2)
            try:
                await repeat(self._publish, publish_s, hurried=True)
            except asyncio.CancelledError:  # the group's tasks go on serving meanwhile
                await leave(self._publisher, self._around)
                raise

    def _problem(self) -> str | None:
        if self._unable or not self._plugin.streams:
            return self._unable or "it is not registered with the kubelet"
        if not self._cards.samples:
            return "no card answers"
        return None if self._around.gpunode() else "its GpuNode is not published yet"

    def _offered(self) -> list[Card]:
        offered = []
        for uuid, card in self._cards.known.items():
            fault = self._cards.health.fault(uuid) or self._unable
            fault = fault or (self._withheld or {}).get(uuid, "")
            mig = card.mig and replace(card.mig, occupied=self._slices.occupied.get(uuid, ()))
            foreign_mib = 0 if mig else self._usage.foreign_mib.get(uuid, 0)
            offered.append(
                replace(
                    card, healthy=not fault, fault=fault, mig=mig, foreign_memory_mib=foreign_mib
                )
            )
        return offered

    async def _advertise(self) -> None:
        slots = len(self._cards.known) * self._settings.slots_per_card
        ids = dict.fromkeys(f"slot-{number}" for number in range(slots))
        try:
            # The kubelet fails a pod whose slots are no longer advertised when it restarts.
            for entry in read_checkpoint(self._kubelet_dir).values():
                ids |= dict.fromkeys(sorted(entry.ids))
            self._unable = ""
        except UnknownCheckpoint as error:
            if not self._unable:
                log.error("no longer advertising: %s", error)
            self._unable = str(error)
        self._plugin.advertise(list(ids), healthy=not self._unable)

    async def _look_for_rivals(self) -> None:
        """Until the kubelet has answered once, no card is offered, and each says why."""
        earlier = self._withheld
        try:
            if not self._kubelet_answered:
                await self._kubelet.pods()
            offered, held = await pod_resources(self._kubelet_dir)
            live = {pod.key for pod in tenants.live(self._around.pods.items)}
            self._withheld = contested(self._cards.known, offered, held, live)
            self._kubelet_answered = True
        except RunError as error:
            if not self._kubelet_answered:
                self._withheld = dict.fromkeys(self._cards.known, str(error))
            raise
        finally:
            if self._withheld != earlier:
                self._rounds.hurry()

    async def _publish(self) -> None:
        node, gpunode = self._around.node(), self._around.gpunode()
        if node is None:
            raise RunError(f"there is no Node {self._settings.node_name}; check --node-name")
        disabled = set(gpunode.spec.get("disabledDevices") or ()) if gpunode else self._disabled
        if disabled != self._disabled:
            log.info("cordoned cards=%s", sorted(disabled))
        for uuid in self._disabled - disabled:
            self._cards.health.pardon(uuid)
        self._disabled = disabled
        cards, pods = self._offered(), tenants.live(self._around.pods.items)
        await self._publisher.node_totals(node, totals(cards, pods))
        unread = [c for c in cards if c.mig and c.healthy and c.uuid not in self._slices.occupied]
        if self._withheld is not None and not unread:
            await self._publisher.gpunode(gpunode, cards, self._cards.links, len(self._slices))
            await self._publisher.heartbeat()

    async def _report(self) -> None:
        pods = [p for p in tenants.live(self._around.pods.items) if any(tenants.gpu_containers(p))]
        served, stale = read_checkpoint(self._kubelet_dir), self._handoff.stale
        for key in stale.keys() - served.keys():
            del stale[key]
        found = [holdings(p, served, stale, self._reports.last(p.key, p.uid)) for p in pods]
        # The watch can lag behind the checkpoint, so a verdict must be reached twice.
        suspects, self._suspects = self._suspects, {each.pod_uid for each in found if each.doomed}
        for position, each in enumerate(found):
            if each.doomed and each.pod_uid not in suspects:
                last = self._reports.last(each.key, each.pod_uid)
                found[position] = last or replace(each, state=WAITING, message="")
        self._usage.measure(self._cards.samples, found)
        self._reports_now = [self._usage.added_to(each, self._limits.enforcement) for each in found]
        await self._reports.publish(self._reports_now, {pod.uid for pod in pods})

    async def _tend_slices(self) -> None:
        live = {pod.uid for pod in tenants.live(self._around.pods.items)}
        handed = [
            (device.mig_uuid, Owner(pod.namespace, pod.name, pod.pod_uid))
            for pod in self._reports_now
            for each in pod.containers
            for device in each.devices
            if device.mig_uuid and pod.pod_uid in live
        ]
        cards = self._cards
        answering = [uuid for uuid in cards.samples if cards.known[uuid].mig]
        rounds = (self._slices.reconcile(uuid, live, handed) for uuid in answering)
        for outcome in await asyncio.gather(*rounds, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _set_limits(self) -> None:
        await self._limits.apply(self._reports_now)

    async def _watch_memory(self) -> None:
        staying = {
            u for u, p in self._around.pods.items.items() if not p.metadata.deletion_timestamp
        }
        await self._watchdog.check([pod for pod in self._reports_now if pod.pod_uid in staying])

    async def _tell_of_faults(self) -> None:
        node = node_reference(self._settings.node_name)
        for uuid, card in list(self._cards.known.items()):
            fault, name = self._cards.health.fault(uuid), f"GPU {card.index} ({uuid})"
            if fault != self._told.get(uuid, ""):
                self._told[uuid] = fault
                message = f"{name} is unhealthy: {fault}." if fault else f"{name} has recovered."
                log.warning("%s", message)
                reason = "GpuUnhealthy" if fault else "GpuRecovered"
                await self._events.emit(node, reason, message, warning=bool(fault))
            for pod in self._reports_now if fault else ():
                if any(d.uuid == uuid for each in pod.containers for d in each.devices):
                    about = pod_reference(pod.namespace, pod.name, pod.pod_uid)
                    await self._events.emit(about, "GpuUnhealthy", f"{name} is unhealthy: {fault}.")
