"""Seeing that a pod runs after all, when another scheduler's pod got its room on the node first.

An owner replaces its own pods, and a Job is only kept from counting a failure. A pod that nobody
else will make again is created anew under its own name, so the failed one has to go first. Its copy
is stored until then, for a successor to finish.
"""

import logging
from functools import partial

from gpuctl.config.serve import ServeSettings
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError
from gpuctl.kube.decoding import decode
from gpuctl.kube.events import pod_reference
from gpuctl.kube.eviction import JOB_TRACKING, excuse_failure
from gpuctl.objects import lost_pods, names
from gpuctl.objects.lost_pods import Lost, StoredCopy
from gpuctl.objects.meta import Json, Object, epoch_s, typed
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor

log = logging.getLogger(__name__)

_SETTLE_S = 10.0  # for whoever made the pod to see its failure, and to delete it
_RECENT_S = 600.0  # after this nobody expects a failed pod to come back
_RETRY_S = 40.0  # by then a write that got no answer has landed, or never will
_MOST_LOSSES = 3
"""Of one workload on one node, lately. More are no race, and would otherwise go on for ever."""

_Where = tuple[str, str, str]  # a namespace, a workload and a node


class LostPods:
    """Call `pod_ended` with each pod that has failed, and `take_over` on becoming the leader."""

    def __init__(self, settings: ServeSettings, executor: Executor, state: ClusterState) -> None:
        self._settings, self._executor, self._state = settings, executor, state
        self._losses: dict[_Where, set[str]] = {}
        # The Job controller looks at a change within a second.
        self._excuses = executor.queue("excuse-failure", self._excuse, workers=4)
        self._copies = executor.queue("recreate", self._recreate, workers=4, first_retry_s=_RETRY_S)
        self._leftovers = executor.queue("stored-copies", self._resume)
        self.take_over()

    def pod_ended(self, pod: Pod) -> None:
        if not (self._is_lost(pod) and self._is_by_chance(pod)):
            return
        lost = Lost(pod.namespace, pod.metadata.name, pod.uid)
        if JOB_TRACKING in pod.metadata.finalizers:
            self._excuses.add(lost)
        elif self._settings.recreate_pods and not pod.metadata.owner_references:
            self._copies.add(lost, _SETTLE_S)

    def take_over(self) -> None:
        if self._settings.recreate_pods:
            self._leftovers.add("all")

    def _is_lost(self, pod: Pod) -> bool:
        failed = pod.status.start_time or pod.metadata.creation_timestamp
        return lost_pods.lost_its_room(pod) and self._is_recent(failed)

    def _is_recent(self, timestamp: str | None) -> bool:
        return self._state.wall_s() < (epoch_s(timestamp) or 0) + _RECENT_S

    def _is_by_chance(self, pod: Pod) -> bool:
        workload = next((each.name for each in pod.metadata.owner_references), pod.metadata.name)
        where = pod.namespace, workload, pod.spec.node_name
        uids = self._losses.setdefault(where, set())
        if pod.uid not in uids and len(uids) < _MOST_LOSSES:
            uids.add(pod.uid)
            forget = partial(self._forget, where, pod.uid)
            self._state.timers.at(self._state.wall_s() + _RECENT_S, forget)
        return pod.uid in uids

    def _forget(self, where: _Where, uid: str) -> None:
        self._losses[where].remove(uid)
        if not self._losses[where]:
            del self._losses[where]

    async def _excuse(self, lost: Lost) -> None:
        if (failed := await self._find(lost)) and not lost_pods.chose_its_node(failed):
            await excuse_failure(self._executor, typed(failed, Pod, lost.name))

    async def _find(self, lost: Lost) -> Json | None:
        found = await self._executor.find(paths.pods(lost.namespace, lost.name), Json)
        return found if found and found["metadata"]["uid"] == lost.uid else None

    async def _resume(self, _: str) -> None:
        path, labelled = self._stored_at(None), {"labelSelector": names.LOST_POD}
        for stored in await self._executor.items(path, StoredCopy, labelled):
            self._copies.add(stored.lost)

    async def _recreate(self, lost: Lost) -> float | None:
        if failed := await self._find(lost):
            pod = typed(failed, Pod, lost.name)
            is_ours = lost_pods.is_unattended(failed) and not lost_pods.chose_its_node(failed)
            if not (is_ours and self._is_lost(pod)):
                await self._drop_copy(lost)
                return None
            if not await self._create(lost, copy := lost_pods.copy_of(failed), dry_run=True):
                return _RETRY_S
            if not await self._set_aside(lost, copy, pod.metadata.resource_version):
                await self._drop_copy(lost)
                return _RETRY_S
        if (stored := await self._executor.find(self._stored_at(lost), StoredCopy)) is None:
            return None
        if not self._is_recent(stored.metadata.creation_timestamp):
            log.warning("gave up making a pod again pod=%s/%s", lost.namespace, lost.name)
        elif not await self._create(lost, stored.pod):
            return _RETRY_S
        await self._drop_copy(lost)
        return None

    async def _set_aside(self, lost: Lost, copy: Json, version: str) -> bool:
        """Store the copy and delete the pod. False if somebody has just changed or deleted it."""
        try:
            await self._executor.post(self._stored_at(None), lost_pods.config_map(lost, copy))
        except ApiError as error:
            if not _is_taken(error):
                raise
        # With the version, no finalizer can have come that would keep its name taken.
        options = {"preconditions": {"uid": lost.uid, "resourceVersion": version}}
        try:
            await self._executor.request("DELETE", paths.pods(lost.namespace, lost.name), options)
        except ApiError as error:
            if error.transient:
                raise
            return False
        return True

    async def _create(self, lost: Lost, copy: Json, *, dry_run: bool = False) -> bool:
        """False if it is refused. A name that is taken shows that admission has passed it."""
        events, params = self._executor.events, {"dryRun": "All"} if dry_run else None
        self._executor.require_leader()
        try:
            reply = await self._executor.request(
                "POST", paths.pods(lost.namespace), copy, params=params
            )
        except ApiError as error:
            if _is_taken(error):
                return True
            if error.transient or error.status == 409:
                raise
            message = f"Another pod got its room on the node, and its copy is refused: {error}"
            await events.emit(pod_reference(*lost), "NotRecreated", message)
            return False
        if not dry_run:
            log.info("recreated pod=%s/%s", lost.namespace, lost.name)
            about = pod_reference(lost.namespace, lost.name, decode(reply, Object).metadata.uid)
            message = "It was made again, as another pod got its room on the node first."
            await events.emit(about, "Recreated", message, warning=False)
        return True

    async def _drop_copy(self, lost: Lost) -> None:
        await self._executor.delete(self._stored_at(lost))

    def _stored_at(self, lost: Lost | None) -> str:
        return paths.config_maps(self._settings.namespace, lost.config_map if lost else None)


def _is_taken(error: ApiError) -> bool:
    """Whether a name is in use. Two writes that meet at a ResourceQuota get a 409 too."""
    return error.status == 409 and "exists" in str(error)
