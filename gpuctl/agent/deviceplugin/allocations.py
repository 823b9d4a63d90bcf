"""The device plugin's front end: it finds out whose call it is, and has that container prepared."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

from gpuctl.agent.deviceplugin.checkpoint import Entry, Key, read_checkpoint
from gpuctl.agent.deviceplugin.deviceplugin_pb2 import Reply
from gpuctl.agent.deviceplugin.holdings import holdings
from gpuctl.agent.deviceplugin.identify import Reread, identify
from gpuctl.agent.deviceplugin.replies import to_edits, to_reply
from gpuctl.agent.deviceplugin.stamp import Stamp, read_stamp, stamp
from gpuctl.agent.devices.front_end import LastReport, persist
from gpuctl.agent.devices.prepare import Outdated, Prepared, Preparer
from gpuctl.agent.devices.records import checked_grants
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.tenants import Owner, gpu_containers, status_of
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.request import Role
from gpuctl.errors import InputError, RunError
from gpuctl.objects import variables
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.pods import Pod

log = logging.getLogger(__name__)

# `Allocate` blocks the whole kubelet, and the kubelet sets it no deadline.
_IDENTIFY_S = 2.0
_RECORD_S = 5.0
_PREPARE_S = 10.0
_START_S = 25.0  # the kubelet gives `PreStartContainer` 30


class Allocations:
    """Answers `Allocate` with the cards in a container's record, and checks that at each start."""

    def __init__(
        self,
        kubelet_dir: Path,
        kubelet_pods: Callable[[], Awaitable[list[Pod]]],
        reread: Reread,
        cards: Cards,
        preparer: Preparer,
    ) -> None:
        self.listeners: list[Callable[[str], object]] = []
        """Called with `served`, `refused` or `start-refused`."""
        self._kubelet_dir, self._kubelet_pods, self._reread = kubelet_dir, kubelet_pods, reread
        self._cards, self._preparer = cards, preparer
        self._stale: dict[Key, str] = {}  # why a kept reply can no longer lead to its devices

    def holdings(self, pods: Sequence[Pod], last: LastReport) -> list[GpuPod]:
        """What the kubelet's checkpoint says that these pods hold."""
        served = read_checkpoint(self._kubelet_dir)
        for key in self._stale.keys() - served.keys():
            del self._stale[key]
        return [holdings(p, served, self._stale, last(p)) for p in pods if any(gpu_containers(p))]

    async def allocate(self, count: int) -> Reply:
        """The reply for the container being admitted. A refusal is a reply without cards."""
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
        async def look() -> tuple[Pod, str, list[Pod], bool]:
            pods, served = await self._kubelet_pods(), read_checkpoint(self._kubelet_dir)
            pod, name = await identify(pods, served, count, self._reread)
            stamps = {key: read_stamp(key, each) for key, each in served.items()}
            holders = {uid for (uid, _), each in stamps.items() if each.devices}
            others = [p for p in pods if p.uid != pod.uid and not p.terminal]
            refused = any(each.refusal for (uid, _), each in stamps.items() if uid == pod.uid)
            return pod, name, [p for p in others if p.uid in holders or p.started], refused

        pod, name, neighbours, refused = await persist(look, _IDENTIFY_S)
        # Once one of its containers has been refused, a pod is not worth the kubelet's time.
        patient = not refused or pod.started

        async def fresh_grants() -> list[Grant]:
            nonlocal pod
            current, *others = await asyncio.gather(*map(self._reread, (pod, *neighbours)))
            if current is None:
                raise InputError(f"{pod.key} is gone")
            pod = current
            return self._grants(pod, name, count, list(filter(None, others)))

        try:
            grants = self._grants(pod, name, count, neighbours)
        except RunError:  # the kubelet's copies may be behind
            if not patient:
                raise
            grants = await persist(fresh_grants, _RECORD_S)

        def prepare() -> Awaitable[Prepared]:
            return self._preparer.prepare(
                Owner.of(pod),
                grants,
                annotations=pod.metadata.annotations,
                has_runtime_class=bool(pod.spec.runtime_class_name),
                variable_is_void=variables.pinned_to_nothing(pod.metadata.annotations, name),
            )

        prepared = await persist(prepare, _PREPARE_S if patient else 0.0)
        uuids = ",".join(each.mig_uuid or each.uuid for each in prepared.devices)
        log.info("served pod=%s container=%s devices=%s", pod.key, name, uuids)
        return stamp(to_reply(prepared.edits), Stamp(pod.uid, name, prepared.devices))

    def _grants(self, pod: Pod, name: str, count: int, neighbours: Sequence[Pod]) -> list[Grant]:
        record = checked_grants(pod, neighbours, self._cards.known.values())
        grants = [grant for grant in record if grant.container == name]
        if len(grants) != count:
            raise InputError(f"the record gives {name} {len(grants)} GPUs, not {count}")
        return grants

    async def check_start(self, ids: frozenset[str]) -> None:
        """Raises `RunError` unless the container with these slots would get its own cards."""
        try:
            async with asyncio.timeout(_START_S):
                await self._check(ids)
        except (RunError, OSError) as error:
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
            # Only a slice's owner is looked up by name, so a share can restart without `/pods`.
            for key, found in stamps.items():
                await self._prepare_again(key, entries[key], found, Owner("", "", key[0]))
            return
        pods = {pod.uid: pod for pod in await self._kubelet_pods()}
        for key in _still_to_start(entries, pods):
            if stamps[key].refusal:
                raise RunError(stamps[key].refusal)
            await self._prepare_again(key, entries[key], stamps[key], Owner.of(pods[key[0]]))

    async def _prepare_again(self, key: Key, entry: Entry, found: Stamp, owner: Owner) -> None:
        try:
            earlier = Prepared(found.devices, to_edits(entry.reply))
            await self._preparer.prepare_again(owner, key[1], earlier)
        except Outdated as error:
            self._stale[key] = str(error)
            raise

    def _tell(self, result: str) -> None:
        for listener in self.listeners:
            listener(result)


def _still_to_start(entries: Mapping[Key, Entry], pods: Mapping[str, Pod]) -> list[Key]:
    """All but finished init containers, whose reply may be empty after a lost checkpoint."""
    keys = [key for key in entries if key[0] in pods]
    if not keys:
        raise RunError("the kubelet does not list this container's pod")

    def finished(key: Key) -> bool:
        roles = {name: role for role, name, _ in gpu_containers(pods[key[0]])}
        state = status_of(pods[key[0]], key[1]).state
        return roles.get(key[1]) is Role.INIT and state.terminated is not None

    return [key for key in keys if not finished(key)] or keys
