"""Saying on a waiting pod where it stands in its queue, and when it is due.

Its owner may be able to read nothing else, so the words name no other tenant. One pass a minute at
most writes to the pods whose words have changed, and only a few pods of each queue have any.
"""

import math
from collections import defaultdict
from datetime import UTC, datetime

from gpuctl.kube import paths
from gpuctl.kube.client import tolerate
from gpuctl.objects import names
from gpuctl.objects.meta import second_time
from gpuctl.scheduling.lines import first_in_line
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.ranks import pods_of
from gpuctl.scheduling.reservations import Reason, Reservation
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.pacing import Pace

PLACES = 10
_EVERY_S, _SETTLE_S = 60.0, 5.0
_ROUNDED_S = 30  # so that a plan which is made again changes no words


class Answers:
    """Of a group, the first member by name carries them."""

    def __init__(self, executor: Executor, state: ClusterState) -> None:
        self._executor, self._state = executor, state
        self._passed_s, self._is_due = -math.inf, False
        self._wanted: dict[str, str] = {}  # by UID
        self._passes = executor.report_queue("answers", self._pass)
        self._writes = executor.report_queue("answer", self._write, workers=2)
        state.pod_listeners.append(self._soon)
        state.rule_listeners.append(self._soon)

    def _soon(self, *_: object) -> None:
        if not self._is_due and self._state.unrecorded:
            self._is_due = True
            self._passes.add("all", max(self._passed_s + _EVERY_S - self._state.now_s(), _SETTLE_S))

    async def _pass(self, _: str) -> None:
        state, pace, wanted = self._state, Pace(), dict[str, str]()
        self._is_due, by_queue = False, defaultdict[str, list[PodState]](list)
        for pod in state.unrecorded.values():
            is_served = pod.reservation and pod.reservation.reason is not Reason.KEPT
            queue = state.queues.of(pod.namespace)
            if queue and pod.pending and pod.uses_gpu and not (is_served or pod.obstacle):
                by_queue[queue.name].append(pod)
        for name, pods in by_queue.items():
            still = (pod for pod in pods if pod.pending and state.pods.get(pod.uid) is pod)
            for place, unit in enumerate(first_in_line(state, still, PLACES), 1):
                first = min(pods_of(unit), key=lambda pod: pod.name)
                wanted[first.uid] = f"It is number {place} in the line of the queue {name}."
            await pace.rest()
            if self._executor.rush.is_on():
                await self._executor.rush.until_lull()
                pace.restart()
        for reservation in state.reservations:
            is_vague = reservation.reason is Reason.KEPT and reservation.expected_s == math.inf
            if not (reservation.is_ready or reservation.heir or is_vague):
                uid = min(reservation.bookings, key=lambda each: state.pods[each].name)
                wanted[uid] = f"{wanted.get(uid, '')} {_due(reservation)}".strip()
        self._wanted = wanted
        for pod in state.unrecorded.values():
            if pod.pending and pod.manifest and _said(pod) != wanted.get(pod.uid):
                self._passed_s = state.now_s()
                self._writes.add(pod.uid)

    async def _write(self, uid: str) -> None:
        pod, words = self._state.pods.get(uid), self._wanted.get(uid)
        if pod is None or pod.manifest is None or not pod.pending or _said(pod) == words:
            return
        if pod.reservation and pod.reservation.is_ready:  # a new version would spoil its Binding
            return
        version = pod.manifest.metadata.resource_version
        patch = {"metadata": {"resourceVersion": version, "annotations": {names.WAITING: words}}}
        with tolerate(404):
            await self._executor.patch(paths.pods(pod.namespace, pod.name), patch)


def _said(pod: PodState) -> str | None:
    return pod.manifest.metadata.annotations.get(names.WAITING) if pod.manifest else None


def _due(reservation: Reservation) -> str:
    what = "Room is being made for it"
    if reservation.reason is Reason.KEPT:
        what = "Room is kept for it as other pods end"
    if reservation.expected_s == math.inf:
        return f"{what}."
    due_s = math.ceil(reservation.expected_s / _ROUNDED_S) * _ROUNDED_S
    return f"{what}, and it is due by {second_time(datetime.fromtimestamp(due_s, UTC))}."
