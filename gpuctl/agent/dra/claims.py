"""The DRA front end: it checks that a claim is its pod's, and has that pod's record prepared.

The kubelet asks once, and after a failure only a minute later. So a pod that it has not asked for
is also prepared from a queue, which is how a new agent, and one whose spec was lost, catches up.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from gpuctl.agent import tenants
from gpuctl.agent.devices.delivery import Delivery
from gpuctl.agent.devices.front_end import LastReport, persist
from gpuctl.agent.devices.prepare import Preparer
from gpuctl.agent.devices.records import checked_grants
from gpuctl.agent.dra.plugin import Served
from gpuctl.agent.dra.specs import ClaimSpecs, device_id
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.tenants import Owner
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.booking import Grant
from gpuctl.errors import InputError, RunError
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects import gpupods, resource_claims
from gpuctl.objects.gpupods import GpuPod, HeldContainer, HeldDevice
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import lacks_record
from gpuctl.objects.resource_claims import ResourceClaim, claim_name, own_claims

log = logging.getLogger(__name__)

_PREPARE_S = 10.0  # the kubelet waits 45 s, and admits other pods meanwhile
_KUBELET_FIRST_S = 2.0  # it has normally asked by then
_KUBELET_RETRY_S = 90.0  # by then it has tried again by itself
_OVERBOOKED_S = 10.0  # for longer than any watch should lag


class Api(Protocol):
    """What the front end reads of the cluster."""

    async def synced(self) -> None:
        """Wait until the node's pods have been listed."""

    async def claim(self, namespace: str, name: str) -> ResourceClaim | None:
        """Straight from the API server."""

    async def live(self, owner: Owner) -> Pod | None:
        """The same for that very pod. None if it is gone or terminal."""


@dataclass
class _Tenant:
    pod: Pod
    devices: dict[str, tuple[HeldDevice, ...]] = field(default_factory=dict)
    """By container, once it is prepared."""
    admitted: bool = False
    """Its record has passed the check, so others are checked against it."""
    answered: bool = False
    """The kubelet has been given its devices, or has finished with it."""
    ended: bool = False
    refusal: str = ""
    problem: str = ""
    overbooked_at_s: float | None = None
    prepared_at_s: float = 0.0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def awaits_kubelet(self, pod: Pod) -> bool:
        """Whether it may be stuck on a failure that is over. After a reboot it seems terminated."""
        is_recent = asyncio.get_running_loop().time() - self.prepared_at_s < _KUBELET_RETRY_S
        states = (tenants.status_of(pod, each.name).state for each in pod.spec.containers)
        unasked = bool(self.devices) and not self.answered
        return unasked and is_recent and any(each.running is None for each in states)


class Claims:
    """Answers the kubelet for each claim, and keeps the spec of every pod that is bound here."""

    def __init__(
        self,
        settings: AgentSettings,
        api: Api,
        pods: Mapping[str, Pod],
        cards: Cards,
        delivery: Delivery,
        preparer: Preparer,
    ) -> None:
        self.listeners: list[Callable[[str], object]] = []
        """Called with `served` or `refused`."""
        self.registered = False
        """Whether the kubelet knows of the plugin, so that another try of a pod can succeed."""
        self._node, self._api, self._pods, self._cards = settings.node_name, api, pods, cards
        self._delivery, self._preparer = delivery, preparer
        self._specs = ClaimSpecs(Path(settings.cdi_dirs[-1]))
        self._tenants: dict[str, _Tenant] = {}
        self.queue = WorkQueue[str]("claim", self._reconcile, workers=8, last_retry_s=2)

    async def prepare(self, namespace: str, name: str, uid: str) -> dict[str, Served]:
        """By request, what its container gets. Raises `InputError` or `RunError`."""
        try:
            tenant, containers = await persist(
                lambda: self._serve(namespace, name, uid), _PREPARE_S
            )
        except (InputError, RunError) as error:
            log.warning("claim not prepared claim=%s/%s reason=%s", namespace, name, error)
            for each in self._holders_of(namespace, name):
                each.devices, each.answered = {}, False  # so that the queue has it retried
            self._tell("refused")
            raise
        tenant.answered, tenant.ended = True, False
        self._tell("served")
        return {
            request: Served(device_id(tenant.pod.uid, name), [each.uuid for each in held])
            for request, name in containers.items()
            if (held := tenant.devices.get(name))
        }

    def faults(self) -> dict[str, str]:
        """By each card's UUID, what is wrong with it. That is blank for a sound one."""
        return {uuid: self._cards.health.fault(uuid) for uuid in self._cards.known}

    def unprepare(self, namespace: str, name: str) -> None:
        """Slices and limits follow when the pod has ended, as its booking does."""
        for tenant in self._holders_of(namespace, name):
            if tenant.admitted:
                tenant.ended = tenant.answered = True
                self._specs.remove(tenant.pod.uid)

    def holdings(self, pods: Sequence[Pod], last: LastReport) -> list[GpuPod]:
        """What these pods hold. It also queues those that need work, and those that have gone."""
        concerned = [
            pod
            for pod in pods
            if any(tenants.gpu_containers(pod))
            or any(map(resource_claims.is_gpuctls, pod.spec.resource_claims))
        ]
        on_disk = set(self._specs.pod_uids())
        for uid in (on_disk | self._tenants.keys()) - {pod.uid for pod in concerned}:
            self.queue.add(uid)
        for pod in concerned:
            tenant = self._tenant(pod)
            if not (tenant.ended or tenant.refusal or (tenant.devices and pod.uid in on_disk)):
                self.queue.add(pod.uid, _KUBELET_FIRST_S if own_claims(pod) else 0)
        return [self._report(pod, last(pod)) for pod in concerned]

    async def _serve(self, namespace: str, name: str, uid: str) -> tuple[_Tenant, dict[str, str]]:
        """The claim's pod, and its containers by request."""
        await self._api.synced()
        claim = await self._api.claim(namespace, name)
        if claim is None or claim.metadata.uid != uid:
            raise InputError(f"the claim {name} is gone")
        users = [Owner(namespace, each.name, each.uid) for each in claim.status.reserved_for]
        if len(users) != 1:
            raise InputError(f"the claim {name} is reserved for {len(users)} pods, and serves one")
        pod = self._pods.get(users[0].uid)
        if pod is None or lacks_record(pod):  # the watch may be behind
            pod = await self._api.live(users[0])
        entries = [e for e, each in own_claims(pod).items() if each == name] if pod else []
        if pod is None or pod.terminal or pod.spec.node_name != self._node or not entries:
            raise InputError(f"the claim {name} belongs to no pod on this node")
        tenant = self._tenant(pod)
        await self._ensure(tenant, claim)
        return tenant, claim.containers(pod, entries[0])

    async def _reconcile(self, uid: str) -> None:
        tenant, pod = self._tenants.get(uid), self._pods.get(uid)
        if tenant and pod and not pod.terminal:
            if not tenant.ended and not tenant.refusal:
                await self._ensure(tenant, None)
        # A pod that the watch lacks may just be new.
        elif tenant is None or pod or not await self._api.live(Owner.of(tenant.pod)):
            self._tenants.pop(uid, None)
            self._specs.remove(uid)

    async def _ensure(self, tenant: _Tenant, claim: ResourceClaim | None) -> None:
        async with tenant.lock:
            uid = tenant.pod.uid
            if tenant.refusal:
                raise InputError(tenant.refusal)
            if tenant.devices and uid in self._specs:
                return
            had_spec = uid in self._specs
            if tenant.devices:  # its spec was lost, which may have kept a container from starting
                tenant.answered = False
            try:
                if not (had_spec or tenant.admitted):
                    await self._check_claims(tenant.pod, claim)
                await self._write_spec(tenant, await self._grants(tenant, checked=had_spec))
                tenant.problem = ""
            except InputError as error:
                # What it has been served stays its own, even if its record is damaged later.
                if not (had_spec or (tenant.admitted and tenant.pod.started)):
                    tenant.refusal = str(error)
                raise
            except RunError as error:
                tenant.problem = str(error)
                raise

    async def _check_claims(self, pod: Pod, fresh: ResourceClaim | None) -> None:
        containers, own = [name for _, name, _ in tenants.gpu_containers(pod)], own_claims(pod)
        named = list(filter(resource_claims.is_gpuctls, pod.spec.resource_claims))
        if not (named or own):
            raise InputError("this node hands cards over by DRA, and the pod has no claim")
        if named:
            if len(named) > 1 or not containers or not claim_name(pod):
                raise InputError("it names a claim of gpuctl's that is another pod's")
            resource_claims.check_references(pod, containers)
        served: list[str] = []
        for entry, name in own.items():
            claim = fresh if fresh and fresh.metadata.name == name else None
            claim = claim or (await self._api.claim(pod.namespace, name) if name else None)
            if claim is not None and named and not claim.was_made_for(pod):
                raise InputError(f"the claim {name} is another pod's")
            if claim is None or not claim.is_reserved_for(pod):
                raise RunError("its claim has not been allocated yet")
            if not claim.has_results:
                raise InputError(
                    "its claim was written for the device plugin, which this node has left"
                )
            served += claim.containers(pod, entry).values()
        if sorted(served) != sorted(containers):
            raise InputError("its claims do not match its GPU containers")

    async def _grants(self, tenant: _Tenant, *, checked: bool) -> tuple[Grant, ...]:
        """The pod's record. No await comes between the check and its taking effect for others."""
        pod, cards = tenant.pod, self._cards.known.values()
        if checked or tenant.admitted or pod.started:
            grants = checked_grants(pod, (), cards)
        else:
            try:
                grants = checked_grants(pod, self._neighbours(pod), cards)
            except RunError:
                grants = await self._fresh_grants(tenant)
        tenant.admitted, tenant.overbooked_at_s = True, None
        return grants

    async def _fresh_grants(self, tenant: _Tenant) -> tuple[Grant, ...]:
        pod, known = tenant.pod, self._neighbours(tenant.pod)
        found = await asyncio.gather(*(self._api.live(Owner.of(each)) for each in known))
        gone = {each.uid for each, now in zip(known, found, strict=True) if now is None}
        staying = [each for each in self._neighbours(pod) if each.uid not in gone]
        try:
            return checked_grants(pod, staying, self._cards.known.values())
        except RunError as error:
            if lacks_record(pod):  # `serve` books it once it fits
                raise
            now_s = asyncio.get_running_loop().time()
            if tenant.overbooked_at_s is None:
                tenant.overbooked_at_s = now_s
            if now_s - tenant.overbooked_at_s >= _OVERBOOKED_S:
                raise InputError(str(error)) from error
            raise

    def _neighbours(self, pod: Pod) -> list[Pod]:
        """The other pods that may be using their cards."""
        on_disk = set(self._specs.pod_uids())
        admitted = {uid: each.pod for uid, each in self._tenants.items() if each.admitted}
        return [
            each
            for uid, each in (admitted | dict(self._pods)).items()
            if uid != pod.uid
            and not each.terminal
            and (uid in admitted or uid in on_disk or each.started)
        ]

    async def _write_spec(self, tenant: _Tenant, record: Sequence[Grant]) -> None:
        pod, prepared = tenant.pod, {}
        if problem := (await self._delivery.refresh(ask_again=False)).dra_problem:
            raise RunError(problem)
        for _, name, count in tenants.gpu_containers(pod):
            grants = [grant for grant in record if grant.container == name]
            if len(grants) != count:
                raise InputError(f"the record gives {name} {len(grants)} GPUs, not {count}")
            prepared[name] = await self._preparer.prepare(
                Owner.of(pod),
                grants,
                annotations=pod.metadata.annotations,
                has_runtime_class=bool(pod.spec.runtime_class_name),
            )
        self._specs.write(pod.uid, {name: each.edits for name, each in prepared.items()})
        tenant.devices = {name: each.devices for name, each in prepared.items()}
        tenant.prepared_at_s = asyncio.get_running_loop().time()
        for name, devices in tenant.devices.items():
            uuids = ",".join(each.mig_uuid or each.uuid for each in devices)
            log.info("served pod=%s container=%s devices=%s", pod.key, name, uuids)

    def _report(self, pod: Pod, earlier: GpuPod | None) -> GpuPod:
        tenant = self._tenants[pod.uid]
        report = GpuPod(
            namespace=pod.namespace, name=pod.metadata.name, pod_uid=pod.uid, node=self._node
        )
        if tenant.refusal:
            name = next((n for _, n, _ in tenants.gpu_containers(pod)), pod.spec.containers[0].name)
            state = gpupods.UNSERVED if pod.started else gpupods.REFUSED
            return replace(report, state=state, message=f"{name} cannot run: {tenant.refusal}")
        held = tenant.devices
        if not held and earlier:  # until this agent has caught up with the last one
            held = {each.name: each.devices for each in earlier.containers}
        if not held:
            return replace(report, message=tenant.problem)
        containers = tuple(
            HeldContainer(name, devices, tenants.status_of(pod, name).container_id)
            for name, devices in held.items()
        )
        retry = self.registered and tenant.awaits_kubelet(pod)
        return replace(report, state=gpupods.HOLDING, containers=containers, retry=retry)

    def _tenant(self, pod: Pod) -> _Tenant:
        tenant = self._tenants.setdefault(pod.uid, _Tenant(pod))
        if not lacks_record(pod) or lacks_record(tenant.pod):  # else it is an older copy
            tenant.pod = pod
        return tenant

    def _holders_of(self, namespace: str, name: str) -> list[_Tenant]:
        return [
            t
            for t in self._tenants.values()
            if t.pod.namespace == namespace and name in own_claims(t.pod).values()
        ]

    def _tell(self, result: str) -> None:
        for listener in self.listeners:
            listener(result)
