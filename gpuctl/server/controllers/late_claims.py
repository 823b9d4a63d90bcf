"""Telling a pod that its claim is gpuctl's, when the webhook could not see that.

The claim or its template came after the pod, or `serve` was down. Limits cannot be added to a pod
that exists, so only a new one helps.
"""

from gpuctl.kube import paths
from gpuctl.kube.events import pod_reference
from gpuctl.objects.dialects.dra.own_class import TOO_LATE
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import ResourceClaim, name_of, other_claims
from gpuctl.server.executor import Executor

_FIRST_LOOK_S, _LOOK_AGAIN_S = 2.0, 30.0
_REMIND_S = 1800.0  # an event lasts for an hour


class LateClaims:
    """Looks at the claims of each pod that has others than gpuctl's, and stays without a node."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._waiting: dict[str, Pod] = {}
        self._queue = executor.queue("late-claim", self._look, workers=2)

    def follow(self, pod: Pod) -> None:
        if pod.spec.node_name or pod.terminal or not other_claims(pod):
            self.forget(pod.uid)
            return
        earlier, self._waiting[pod.uid] = self._waiting.get(pod.uid), pod
        made = pod.status.resource_claim_statuses
        if earlier is None or earlier.status.resource_claim_statuses != made:
            self._queue.add(pod.uid, _FIRST_LOOK_S)

    def forget(self, uid: str) -> None:
        if self._waiting.pop(uid, None):
            self._queue.forget(uid)

    async def _look(self, uid: str) -> float | None:
        if (pod := self._waiting.get(uid)) is None:
            return None
        again_s = None
        for entry in other_claims(pod):
            if not (name := name_of(pod, entry)):
                continue  # the pod's status changes when it has been made
            path = paths.resource_claims(pod.namespace, name)
            if (claim := await self._executor.find(path, ResourceClaim)) is None:
                again_s = _LOOK_AGAIN_S
            elif claim.names_own_class:
                about = pod_reference(pod.namespace, pod.metadata.name, uid)
                message = f"It waits in vain: {TOO_LATE.format(entry.name)}."
                await self._executor.events.emit(about, "ClaimNotAdmitted", message)
                return _REMIND_S
        return again_s
