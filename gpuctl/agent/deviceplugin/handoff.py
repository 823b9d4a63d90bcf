"""Handing a container the cards in its record, and checking that before each start."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from gpuctl.agent.deviceplugin.checkpoint import Entry, Key, read_checkpoint
from gpuctl.agent.deviceplugin.deviceplugin_pb2 import Reply
from gpuctl.agent.deviceplugin.identify import Reread, identify
from gpuctl.agent.deviceplugin.stamp import Stamp, read_stamp, stamp
from gpuctl.agent.devices.edits import Delivery, Device
from gpuctl.agent.devices.mig_instances import Owner, Slices
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.tenants import gpu_containers, status_of
from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.request import Role
from gpuctl.errors import InputError, RunError
from gpuctl.objects import variables
from gpuctl.objects.gpupods import HeldDevice
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import RecordedSlice, read_booking, read_record

log = logging.getLogger(__name__)
T = TypeVar("T")

# `Allocate` blocks the whole kubelet, and the kubelet sets it no deadline.
_IDENTIFY_S = 2.0
_RECORD_S = 5.0
_MAKE_S = 10.0
_START_S = 25.0  # the kubelet gives `PreStartContainer` 30


class Handoff:
    def __init__(
        self,
        kubelet_dir: Path,
        kubelet_pods: Callable[[], Awaitable[list[Pod]]],
        reread: Reread,
        cards: Cards,
        slices: Slices,
        delivery: Delivery,
    ) -> None:
        self.stale: dict[Key, str] = {}
        """Containers whose cached reply names a slice that no longer exists."""
        self.listeners: list[Callable[[str], object]] = []
        """Called with `served`, `refused` or `start-refused`."""
        self._kubelet_dir, self._kubelet_pods, self._reread = kubelet_dir, kubelet_pods, reread
        self._cards, self._slices, self._delivery = cards, slices, delivery

    async def allocate(self, count: int) -> Reply:
        try:
            reply, result = await self._serve(count), "served"
        except Exception as error:  # whatever went wrong, an error reply can kill a running pod
            expected = isinstance(error, InputError | RunError)
            log.warning("no cards handed out reason=%s", error, exc_info=not expected)
            empty = Reply(envs={variables.DEVICES: variables.NO_DEVICES})
            reply, result = stamp(empty, Stamp(refusal=str(error) or repr(error))), "refused"
        self._tell(result)
        return reply

    async def _serve(self, count: int) -> Reply:
        async def look() -> tuple[Pod, str, list[Pod]]:
            pods, served = await self._kubelet_pods(), read_checkpoint(self._kubelet_dir)
            pod, name = await identify(pods, served, count, self._reread)
            holders = {key[0] for key, each in served.items() if read_stamp(key, each).devices}
            others = [p for p in pods if p.uid != pod.uid and not p.terminal]
            return pod, name, [p for p in others if p.uid in holders or p.started]

        pod, name, neighbours = await _persist(look, _IDENTIFY_S)

        async def fresh_grants() -> list[Grant]:
            current, *others = await asyncio.gather(*map(self._reread, (pod, *neighbours)))
            if current is None:
                raise InputError(f"{pod.key} is gone")
            return self._grants(current, name, count, list(filter(None, others)))

        try:
            grants = self._grants(pod, name, count, neighbours)
        except RunError:  # the kubelet's copies may be behind
            grants = await _persist(fresh_grants, _RECORD_S)
        owner = Owner(pod.namespace, pod.metadata.name, pod.uid)
        devices = await _persist(lambda: self._prepare(owner, grants), _MAKE_S)
        held = tuple(map(self._held, grants, devices))
        log.info("served pod=%s container=%s devices=%s", pod.key, name, [d.uuid for d in devices])
        return stamp(self._delivery.reply(grants, devices), Stamp(pod.uid, name, held))

    def _grants(self, pod: Pod, name: str, count: int, neighbours: Sequence[Pod]) -> list[Grant]:
        """`RunError` means that the answer may yet change, and `InputError` that it cannot."""
        record = read_record(pod)
        if record is None:
            raise RunError(
                f"{pod.key} has no allocation record; if it sets nodeName, use a nodeSelector "
                "and schedulerName: gpuctl instead"
            )
        grants = [grant for grant in record if grant.container == name]
        if len(grants) != count:
            raise InputError(f"the record gives {name} {len(grants)} GPUs, not {count}")
        node = pod.spec.node_name
        ledger = Ledger([Node(name=node, cards=tuple(self._cards.known.values()))])
        for each in (pod, *neighbours):
            ledger.book(read_booking(each)[0])
        for found in overbookings(ledger.books(node)):
            if pod.key in found.pods:
                raise RunError(f"its record cannot be served on {found.uuid}: {found.problem}")
        return grants

    async def _prepare(self, owner: Owner, grants: Sequence[Grant]) -> list[Device]:
        devices = []
        for grant in grants:
            card = self._cards.known.get(grant.uuid)
            if card is None:
                raise RunError(f"the node no longer has the card {grant.uuid}")
            instance = await self._slices.ensure(owner, card.uuid, grant.mig) if grant.mig else None
            devices.append(Device(card, await self._cards.device_nodes(card, instance), instance))
        return devices

    def _held(self, grant: Grant, device: Device) -> HeldDevice:
        place = grant.mig
        return HeldDevice(
            uuid=grant.uuid,
            memory_mib=grant.memory_mib,
            compute=grant.compute,
            mig=RecordedSlice(place.profile, place.start, place.size) if place else None,
            mig_uuid=device.uuid if place else "",
        )

    async def check_start(self, ids: frozenset[str]) -> None:
        try:
            async with asyncio.timeout(_START_S):
                await self._check(ids)
        except (RunError, TimeoutError) as error:
            log.warning("start refused reason=%s", error)
            self._tell("start-refused")
            raise RunError(str(error) or "the driver is too slow") from error

    async def _check(self, ids: frozenset[str]) -> None:
        # A pod's containers reuse its init containers' slots, so there can be several.
        served = read_checkpoint(self._kubelet_dir)
        entries = {key: entry for key, entry in served.items() if entry.ids == ids}
        if not entries:
            raise RunError("the kubelet's checkpoint has no entry for this container")
        stamps = {key: read_stamp(key, entry) for key, entry in entries.items()}
        if all(s.devices and not any(d.mig for d in s.devices) for s in stamps.values()):
            for key, found in stamps.items():
                await self._refresh(key, entries[key], found, Owner("", "", key[0]))
            return
        pods = {pod.uid: pod for pod in await self._kubelet_pods()}
        for key in _still_to_start(entries, pods):
            if stamps[key].refusal:
                raise RunError(stamps[key].refusal)
            pod = pods[key[0]]
            owner = Owner(pod.namespace, pod.metadata.name, pod.uid)
            await self._refresh(key, entries[key], stamps[key], owner)

    async def _refresh(self, key: Key, entry: Entry, found: Stamp, owner: Owner) -> None:
        """A reboot takes slices and CDI specs with it, but the kubelet keeps the old reply."""
        if not entry.reply.cdi_devices and not any(each.mig for each in found.devices):
            return
        devices = await self._prepare(owner, [each.grant(key[1]) for each in found.devices])
        promised = [each.mig_uuid or each.uuid for each in found.devices]
        if not self._delivery.revive(entry.reply, promised, devices):
            self.stale[key] = "its MIG slice was made anew, and the kubelet insists on the old one"
            raise RunError(self.stale[key])

    def _tell(self, result: str) -> None:
        for listener in self.listeners:
            listener(result)


def _still_to_start(entries: Mapping[Key, Entry], pods: Mapping[str, Pod]) -> list[Key]:
    """After a lost checkpoint, a finished init container may hold a reply without cards."""
    keys = [key for key in entries if key[0] in pods]
    if not keys:
        raise RunError("the kubelet does not list this container's pod")

    def finished(key: Key) -> bool:
        roles = {name: role for role, name, _ in gpu_containers(pods[key[0]])}
        state = status_of(pods[key[0]], key[1]).state
        return roles.get(key[1]) is Role.INIT and state.terminated is not None

    return [key for key in keys if not finished(key)] or keys


async def _persist(attempt: Callable[[], Awaitable[T]], limit_s: float) -> T:
    """Repeat while it raises `RunError`, and never for longer than the limit."""
    failure = RunError(f"the API server, kubelet or driver did not answer in {limit_s:g} s")
    deadline = time.monotonic() + limit_s
    try:
        async with asyncio.timeout(limit_s + 2):  # an attempt under way may finish
            while time.monotonic() < deadline:
                try:
                    return await attempt()
                except RunError as error:
                    failure = error
                    await asyncio.sleep(0.1)
    except TimeoutError:
        raise failure from None
    raise failure
