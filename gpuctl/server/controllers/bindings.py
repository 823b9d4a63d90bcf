"""Finding out what became of the Bindings, and of the pods, that the watch has not confirmed."""

import logging
import math

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.kube.requeue import touch
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import lacks_record, read_booking
from gpuctl.scheduling.pods import Assumed, PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.extender.bind import CONFIRM_S
from gpuctl.server.extender.holds import Holds

log = logging.getLogger(__name__)

UNWATCHED_S = 60.0
_AT_ONCE = 16


class Bindings:
    """Follows each assumed pod, and each pod that only kube-scheduler has shown."""

    def __init__(self, executor: Executor, state: ClusterState, holds: Holds) -> None:
        self._executor, self._state, self._holds = executor, state, holds
        self._assumed = executor.queue("settle", self._settle, workers=_AT_ONCE, last_retry_s=2)
        self._unwatched = executor.queue("unwatched", self._discard, always=True)
        state.pod_listeners.append(self._follow)
        state.sent_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        uid, assumed = pod.uid, pod.assumed
        if pod.watched or uid not in self._state.pods:
            self._unwatched.forget(uid)
        else:
            self._unwatched.add(uid, UNWATCHED_S)
        if assumed is None:
            self._assumed.forget(uid)
        elif assumed.confirm_at_s < math.inf:
            self._assumed.add(uid, assumed.confirm_at_s - self._state.wall_s())

    async def _discard(self, uid: str) -> float | None:
        """Drop a pod that came and went in a gap of the watch, which will never report it."""
        pod = self._state.pods.get(uid)
        if pod is not None and not pod.watched:
            if pod.assumed is not None:
                return UNWATCHED_S
            self._state.discard(uid)
        return None

    async def _settle(self, uid: str) -> float | None:
        state = self._state
        if (known := state.pods.get(uid)) is None or (assumed := known.assumed) is None:
            return None
        if (left_s := assumed.confirm_at_s - state.wall_s()) > 0.001:
            return left_s if left_s < math.inf else None
        booking = assumed.booking
        pod = await self._executor.find(paths.pods(booking.namespace, booking.name), Pod)
        if pod and pod.metadata.resource_version == assumed.sent_version:
            with tolerate(404):
                pod = await touch(self._executor, pod)
        if known.assumed is not assumed:
            return None
        if pod is None or pod.uid != uid or pod.terminal:
            state.remove_pod(uid)
        elif not lacks_record(pod):
            # It stays assumed: only the watch can be trusted to report the pod's end.
            confirm_at_s = state.wall_s() + CONFIRM_S
            state.assume(Assumed(read_booking(pod)[0], assumed.sent_version, confirm_at_s))
        elif pod.metadata.resource_version != assumed.sent_version:
            log.info("a Binding can no longer land pod=%s", booking.key)
            self._holds.binding_failed(known)
        else:
            return 1.0
        return None
