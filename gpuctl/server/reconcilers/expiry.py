"""Ending what the scheduler assumed and nothing confirmed, so that no card is kept for ever."""

import logging

from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.requeue import touch
from gpuctl.kube.workqueue import WorkQueue
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import lacks_record, read_booking
from gpuctl.scheduling.pods import Assumed, PodState, Stage
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.extender.bind import CONFIRM_S

log = logging.getLogger(__name__)

UNWATCHED_S = 60.0
_RESERVATIONS_AT_ONCE = 16


class Expiry:
    """Follows each assumed pod to its deadline, and each pod that the watch has yet to show."""

    def __init__(self, client: Client, state: ClusterState) -> None:
        self._client, self._state = client, state
        self._holds = WorkQueue[str]("expire", self._expire)
        # Apart, because these call the API server, and an outage must not keep holds from expiring.
        self._reservations = WorkQueue[str](
            "settle", self._settle, workers=_RESERVATIONS_AT_ONCE, last_retry_s=2
        )
        self._unwatched = WorkQueue[str]("unwatched", self._discard)
        self.queues = (self._holds, self._reservations, self._unwatched)
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        uid, assumed = pod.uid, pod.assumed
        if pod.watched or uid not in self._state.pods:
            self._unwatched.forget(uid)
        else:
            self._unwatched.add(uid, UNWATCHED_S)
        if assumed is None:
            self._holds.forget(uid)
            self._reservations.forget(uid)
        elif assumed.deadline_s < float("inf"):
            queue = self._reservations if assumed.stage is Stage.RESERVED else self._holds
            queue.add(uid, assumed.deadline_s - self._state.now_s())

    async def _expire(self, uid: str) -> float | None:
        state = self._state
        assumed = state.assumed.get(uid)
        if assumed is None or assumed.stage is Stage.RESERVED:
            return None
        if (left_s := assumed.deadline_s - state.now_s()) > 0:
            return left_s
        # A nomination waits for as long as a victim takes to stop, and is renewed when it has.
        if state.terminating.isdisjoint(assumed.victims):
            state.forget(uid)
        return None

    async def _discard(self, uid: str) -> float | None:
        """Drop a pod that came and went in a gap of the watch, which will never report it."""
        pod = self._state.pods.get(uid)
        if pod is not None and not pod.watched:
            if pod.assumed is not None:
                return UNWATCHED_S
            self._state.discard(uid)
        return None

    async def _settle(self, uid: str) -> float | None:
        """Find out what became of a reservation that the watch has not confirmed in time."""
        state = self._state
        reservation = state.assumed.get(uid)
        if reservation is None or reservation.stage is not Stage.RESERVED:
            return None
        if (left_s := reservation.deadline_s - state.now_s()) > 0:
            return left_s if left_s < float("inf") else None
        booking = reservation.booking
        pod = await self._client.find(paths.pods(booking.namespace, booking.name), Pod)
        if pod and pod.metadata.resource_version == reservation.sent_version:
            with tolerate(404):
                pod = await touch(self._client, pod)
        if state.assumed.get(uid) is not reservation:
            return None
        if pod is None or pod.uid != uid or pod.terminal:
            state.remove_pod(uid)
        elif not lacks_record(pod):
            # It stays assumed: only the watch can be trusted to report the pod's end.
            state.assume(Assumed(Stage.RESERVED, read_booking(pod)[0], state.now_s() + CONFIRM_S))
        elif pod.metadata.resource_version != reservation.sent_version:
            log.info("reservation released pod=%s", booking.key)
            state.forget(uid)
        else:
            return 1.0
        return None
