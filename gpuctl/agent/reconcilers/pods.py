"""Following the node's GPU pods: what they hold and use, their limits, and their end.

`survey` looks at all of them in memory. Whatever may fail or wait then goes through a queue, with
one key for each pod, container or card.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuctl.agent import tenants
from gpuctl.agent.devices.front_end import FrontEnd
from gpuctl.agent.devices.mig_instances import Slices
from gpuctl.agent.devices.prepare import Preparer
from gpuctl.agent.enforcement.base import Enforcer, RunningContainer
from gpuctl.agent.enforcement.idleness import Idleness
from gpuctl.agent.enforcement.usage import Tenancy, Usage
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.informers import Informers
from gpuctl.agent.status.gpupods import Reports
from gpuctl.agent.tenants import Owner
from gpuctl.kube.events import Events, pod_reference
from gpuctl.kube.workqueue import K, Reconcile, WorkQueue
from gpuctl.objects.gpupods import WAITING, Eviction, GpuPod
from gpuctl.objects.pods import Pod

_WORKERS = 8  # one for each card of a usual node, so that a hung one holds up no other
_LAST_RETRY_S = 10.0


def _queue(name: str, reconcile: Reconcile[K]) -> WorkQueue[K]:
    return WorkQueue(name, reconcile, workers=_WORKERS, last_retry_s=_LAST_RETRY_S)


class PodReconciler:
    """Keeps a report on each GPU pod, and the work that follows from those reports."""

    def __init__(
        self,
        informers: Informers,
        front_end: FrontEnd,
        cards: Cards,
        slices: Slices,
        preparer: Preparer,
        enforcers: Sequence[Enforcer],
        usage: Usage,
        idleness: Idleness,
        evictions: Callable[[GpuPod, Pod], Eviction | None],
        gpupods: Reports,
        events: Events,
    ) -> None:
        self.reports: dict[str, GpuPod] = {}
        """By namespace and name."""
        self._informers, self._front_end = informers, front_end
        self._cards, self._slices, self._preparer = cards, slices, preparer
        self._enforcers, self._usage, self._evictions = enforcers, usage, evictions
        self._idleness, self._gpupods, self._events = idleness, gpupods, events
        self._suspects: set[str] = set()
        self._owners: set[Owner] = set()
        self._running: dict[tuple[str, str], RunningContainer] = {}  # by pod UID and name
        self._writes = _queue("gpupod", self._write)
        self._limits = _queue("limit", self._enforce)
        self._ends = _queue("unprepare", self._unprepare)
        self._mig_cards = _queue("slices", self._tend_slices)
        self.queues = (self._writes, self._limits, self._ends, self._mig_cards)

    async def survey(self) -> None:
        """Work out each pod's report, and queue what may have to be done about it."""
        live = tenants.live(self._informers.pods.items)
        found = self._confirmed(
            self._front_end.holdings(live, lambda pod: self._gpupods.last(pod.key, pod.uid))
        )
        pods = [self._informers.pods.items[report.pod_uid] for report in found]
        earlier_owners, self._owners = self._owners, set(map(Owner.of, pods))
        for owner in earlier_owners - self._owners:
            self._ends.add(owner)
        for uuid in self._cards.samples:
            if self._cards.known[uuid].mig:
                self._mig_cards.add(uuid)
        self._running = {
            (pod.uid, each.name): RunningContainer(
                Owner.of(pod), each.name, each.container_id, each.devices
            )
            for pod, report in zip(pods, found, strict=True)
            for each in report.containers
            if each.container_id and tenants.status_of(pod, each.name).state.running is not None
        }
        self._usage.measure(self._cards.samples, found)
        self._idleness.follow(found)
        earlier, self.reports = self.reports, {each.key: self._measured(each) for each in found}
        for name in {*earlier, *self.reports, *self._informers.gpupods.items}:
            self._writes.add(name)
        for key in self._running:
            self._limits.add(key)

    async def tell_of_faults(self) -> None:
        """Put an event on each pod whose card is faulty."""
        for uuid, card in list(self._cards.known.items()):
            fault = self._cards.health.fault(uuid)
            for pod in self.reports.values() if fault else ():
                if any(d.uuid == uuid for each in pod.containers for d in each.devices):
                    about = pod_reference(pod.namespace, pod.name, pod.pod_uid)
                    message = f"GPU {card.index} ({uuid}) is unhealthy: {fault}."
                    await self._events.emit(about, "GpuUnhealthy", message)

    def _confirmed(self, found: list[GpuPod]) -> list[GpuPod]:
        """The watch can lag behind the checkpoint, so a pod is failed only on a second verdict."""
        suspects, self._suspects = self._suspects, {each.pod_uid for each in found if each.doomed}
        return [
            self._gpupods.last(each.key, each.pod_uid) or replace(each, state=WAITING, message="")
            if each.doomed and each.pod_uid not in suspects
            else each
            for each in found
        ]

    def _measured(self, report: GpuPod) -> GpuPod:
        runs = {each.name: each.container_id for each in report.containers}

        def enforcement(tenancy: Tenancy) -> str:
            _, name, uuid = tenancy
            if uuid in self._cards.known and self._cards.known[uuid].mig:
                return "mig"
            return next((e.level for e in self._enforcers if e.holds(runs[name], uuid)), "watchdog")

        return replace(
            self._usage.added_to(report, enforcement),
            eviction=self._evictions(report, self._informers.pods.items[report.pod_uid]),
            idle_since=self._idleness.since(report),
        )

    async def _write(self, name: str) -> None:
        await self._gpupods.publish(name, self.reports.get(name))

    async def _enforce(self, key: tuple[str, str]) -> None:
        for enforcer in self._enforcers:
            if container := self._running.get(key):
                await enforcer.enforce(container)

    async def _unprepare(self, owner: Owner) -> None:
        # A list that is read anew can be older than the last event.
        if owner not in self._owners and not await self._informers.is_live(owner):
            await self._preparer.unprepare(owner)

    async def _tend_slices(self, uuid: str) -> None:
        if uuid not in self._cards.samples:
            return
        live = {pod.uid for pod in tenants.live(self._informers.pods.items)}
        handed = [
            (device.mig_uuid, Owner(pod.namespace, pod.name, pod.pod_uid))
            for pod in self.reports.values()
            for each in pod.containers
            for device in each.devices
            if device.mig_uuid and pod.pod_uid in live
        ]
        await self._slices.reconcile(uuid, live, handed)
