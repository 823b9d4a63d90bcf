"""Saying on a direct pod that it waits, in the form that kubectl, autoscalers and Kueue read.

It is written again only when the kind of reason changes, so a backlog causes no stream of writes.
https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/schedule_one.go
"""

from gpuctl.core.model import messages
from gpuctl.core.model.refusal import Code, Refused
from gpuctl.kube import paths
from gpuctl.kube.client import STRATEGIC_PATCH, tolerate
from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects import names
from gpuctl.objects.meta import Json, second_time
from gpuctl.scheduling.admit import judge
from gpuctl.scheduling.pending import Pending
from gpuctl.scheduling.pods import PodState, Problem
from gpuctl.scheduling.ranks import Unit, as_seen_by, unit_of, workload_of
from gpuctl.scheduling.reservations import Reason
from gpuctl.scheduling.shortfall import why_group_waits
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.pacing import Pace

_SETTLE_S, _REUSE_S = 0.25, 2.0
# Their details name the pod that is in the way, which may be another tenant's.
_NAMES_PODS = (Code.POD_ANTI_AFFINITY, Code.HOST_PORT, Code.VOLUME_IN_USE, Code.POD_AFFINITY)


class Conditions:
    """`codes` has each waiting pod's refusal code."""

    def __init__(
        self, executor: Executor, state: ClusterState, pending: Pending, codes: dict[str, str]
    ) -> None:
        self._executor, self._state, self._pending, self._codes = executor, state, pending, codes
        self._events = Events(executor, names.DIRECT_SCHEDULER)
        self._queue = executor.queue("unschedulable", self._write, workers=2)
        self._told: dict[str, tuple[str, str]] = {}  # by UID: the code, and the nominated node
        self._latest: tuple[object, float, Problem] | None = None
        self._untried: set[PodState] = set()
        state.pod_listeners.append(self._follow)
        pending.park_listeners.append(self._tried)

    def _follow(self, pod: PodState) -> None:
        if not pod.direct:
            return
        self._untried.discard(pod)
        if pod.manifest is None or pod.held:
            self._told.pop(pod.uid, None)
            self._queue.forget(pod.uid)
        elif pod.group is None and self._pending.awaits_turn(pod):
            self._untried.add(pod)  # most get a node in their turn, and need no word
        elif not (pod.reservation and pod.reservation.is_ready):
            self._queue.add(pod.uid, _SETTLE_S)

    def _tried(self, unit: Unit, _: object) -> None:
        if isinstance(unit, PodState) and unit in self._untried:
            self._untried.remove(unit)
            self._queue.add(unit.uid, _SETTLE_S)

    async def _write(self, uid: str) -> float | None:
        state, pod = self._state, self._state.pods.get(uid)
        if pod is None or (manifest := pod.manifest) is None or pod.held or pod.terminating:
            return None
        if manifest.spec.scheduling_gates or (pod.reservation and pod.reservation.is_ready):
            return None
        if pod.obstacle == "":
            return None
        if self._pending.is_due(unit := unit_of(state, pod)):
            return _SETTLE_S
        is_growing = not isinstance(unit, PodState) and state.wall_s() < unit.joined_s + _SETTLE_S
        if is_growing:  # its owner is still making members, and would only be slowed
            return _SETTLE_S
        pace, problem, reserved = Pace(), self._problem(pod), pod.reservation
        is_nominated = reserved is not None and reserved.reason is Reason.NOMINATED
        node = pod.booking.node if pod.booking and is_nominated else ""
        self._codes[uid] = problem.code
        if self._told.get(uid) == (problem.code, node):
            return None
        message = f"0/{len(state.ledger.table().rows)} nodes are available: {problem.reason}."
        earlier = next((c for c in manifest.status.conditions if c.type == "PodScheduled"), None)
        if not earlier or (earlier.message, manifest.status.nominated_node_name) != (message, node):
            condition: Json = {"type": "PodScheduled", "status": "False", "message": message}
            condition["reason"] = "Unschedulable"
            if earlier is None:
                condition["lastTransitionTime"] = second_time()
            # With the version, it cannot overwrite the condition that a Binding sets.
            patch = {
                "metadata": {"resourceVersion": manifest.metadata.resource_version},
                "status": {"conditions": [condition], "nominatedNodeName": node or None},
            }
            await pace.rest()
            if not await self._patch_status(pod, patch):
                return None
            about = pod_reference(pod.namespace, pod.name, uid)
            await self._events.emit(about, "FailedScheduling", message)
        if pod.manifest is not None:
            self._told[uid] = problem.code, node
        return None

    async def _patch_status(self, pod: PodState, patch: Json) -> bool:
        """False if the pod has changed or gone, which the watch will tell."""
        with tolerate(404, 409):
            path = f"{paths.pods(pod.namespace, pod.name)}/status"
            await self._executor.patch(path, patch, STRATEGIC_PATCH)
            return True
        return False

    def _problem(self, pod: PodState) -> Problem:
        state = self._state
        if pod.request is None or pod.obstacle:
            return pod.problem or Problem("invalid", pod.obstacle or "")
        if pod.reservation and pod.reservation.reason is Reason.NOMINATED:
            return Problem("preempting", "room is being made for it")
        workload = workload_of(state, unit := unit_of(state, pod))
        if not isinstance(unit, PodState):
            key = unit, unit.has_enough, unit.terms
            if self._latest and self._latest[0] == key and state.wall_s() < self._latest[1]:
                return self._latest[2]
            if workload is None:
                problem = why_group_waits(state, unit, names_queues=False)
            else:
                with as_seen_by(state, workload):
                    problem = why_group_waits(state, unit, names_queues=False)
            code = problem.code if unit.has_enough else "group-incomplete"
            self._latest = key, state.wall_s() + _REUSE_S, Problem(code, problem.reason)
            return self._latest[2]
        assert workload is not None
        with as_seen_by(state, workload):
            outcome = judge(state, pod.request)
        if not isinstance(outcome, Refused):
            return Problem("waiting", "it has room, and waits to be tried again")
        nearest = outcome.nearest.code
        reason = messages.brief(nearest) if nearest in _NAMES_PODS else messages.describe(outcome)
        return Problem(nearest.label, reason)
