"""Sparing kube-scheduler its pass over all nodes during a burst.

It tries a pod's nominated node first, alone, and makes the full pass only if that fails. So the
pods next in its queue get their holds early, in its order, and are told the node. A wrong guess
costs time and nothing else.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from gpuctl.core.allocator.placement import find
from gpuctl.core.model.booking import Booking
from gpuctl.errors import InputError
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_request, unmodelled_constraints
from gpuctl.server.view import ClusterView, Stage, Unplaced

FEWEST_NODES = 400  # about where the pass costs as much as the write that spares it
AHEAD_PODS = 192
HEAD_PODS = 16  # kube-scheduler would reach these before their nominations
_WRITES_AT_ONCE = 16


class Planner:
    def __init__(self, client: Client, view: ClusterView, hold_s: float) -> None:
        self._client, self._view, self._hold_s = client, view, hold_s
        # Pods that kube-scheduler has yet to try, by its name and their priority, oldest first.
        self._queues: dict[tuple[str, int], OrderedDict[str, None]] = {}
        self._following: str | None = None  # the scheduler that was last seen to keep that order
        self._homes: dict[str, tuple[str, int]] = {}
        view.pod_listeners.append(self._note)
        view.placed_listeners.append(self._drop)

    def _note(self, pod: Pod) -> None:
        spec, entry = pod.spec, self._view.unplaced[pod.uid]
        if spec.node_name or pod.status.conditions or pod.metadata.deletion_timestamp:
            self._drop(pod.uid)
            if self._view.is_planned(pod.uid):  # turned down before it reached the extender
                self._view.withdraw(pod.uid)
        elif not entry.filtered and pod.uid not in self._homes:
            home = self._homes[pod.uid] = spec.scheduler_name, spec.priority or 0
            self._queues.setdefault(home, OrderedDict())[pod.uid] = None

    def _drop(self, uid: str) -> None:
        if (home := self._homes.pop(uid, None)) is not None:
            del self._queues[home][uid]
            if not self._queues[home]:
                del self._queues[home]

    def _queue(self, scheduler: str) -> Iterator[str]:
        for home in sorted(self._queues, reverse=True):
            if home[0] == scheduler:
                yield from self._queues[home]

    def reached(self, pod: Pod) -> None:
        """kube-scheduler has come to this pod."""
        if pod.uid in self._homes:
            scheduler = pod.spec.scheduler_name
            in_order = pod.uid in islice(self._queue(scheduler), HEAD_PODS)
            self._following = scheduler if in_order else None
            self._drop(pod.uid)

    async def plan(self) -> int:
        """One round. Returns how many pods it nominated."""
        view, (scheduler, self._following) = self._view, (self._following, None)
        if scheduler is None or len(view.ledger.table().rows) < FEWEST_NODES:
            return 0
        ahead = list(islice(self._queue(scheduler), AHEAD_PODS))
        if len(ahead) <= HEAD_PODS:
            return 0
        for uid in ahead:
            if uid in self._homes and uid not in view.claims:
                if not self._hold(view.unplaced[uid]):
                    break  # or the pods behind it could take its room
                await asyncio.sleep(0)
        behind = islice(self._queue(scheduler), HEAD_PODS, AHEAD_PODS)
        due = [uid for uid in behind if view.is_planned(uid) and not view.unplaced[uid].hint]
        sent = 0
        for start in range(0, len(due), _WRITES_AT_ONCE):
            batch = due[start : start + _WRITES_AT_ONCE]
            sent += sum(await asyncio.gather(*map(self._nominate, batch)))
        return sent

    def _hold(self, entry: Unplaced) -> bool:
        """Only where the ledger knows all that decides the pod's node."""
        view, pod = self._view, entry.pod
        if entry.hint or pod.status.nominated_node_name or view.nominations:
            return False
        with contextlib.suppress(InputError):
            if unmodelled_constraints(pod) or view.has_preferences(pod, view.discouraging):
                return False
            request = read_request(pod)
            if request.shape.needs_gpu:
                view.observe(request)
                policy = view.policies.for_request(request)
                if placement := find(view.ledger, request, None, policy):
                    deadline = time.monotonic() + self._hold_s
                    view.hold(pod, Booking.of(request, placement), deadline, Stage.PLANNED)
        return view.is_planned(pod.uid)

    async def _nominate(self, uid: str) -> bool:
        if not self._view.is_planned(uid):
            return False
        entry = self._view.unplaced[uid]
        pod, entry.hint = entry.pod, self._view.claims[uid].booking.node
        patch = {
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {"nominatedNodeName": entry.hint},
        }
        with tolerate(404, 409):
            await self._client.patch(
                f"{paths.pods(pod.namespace, pod.metadata.name)}/status", patch
            )
            return True
        return False
