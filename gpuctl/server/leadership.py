"""Whether this process may choose cards.

A term begins when the kube-scheduler beside it holds the Lease, or at once for a lone replica.
Its predecessor's Bindings may still be on their way, so before the first choice every waiting pod
is touched, which voids their preconditions. That also makes kube-scheduler retry those pods.
"""

import asyncio
import logging
import math

from gpuctl.kube import paths
from gpuctl.kube.client import WRITES_AT_ONCE, ApiError, Client, tolerate
from gpuctl.kube.requeue import touch
from gpuctl.kube.watch import Watch
from gpuctl.objects import names
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import lacks_record
from gpuctl.scheduling.state import ClusterState

log = logging.getLogger(__name__)

_POLL_S = 0.5


class Tenure:
    """How long a Lease is certain to stay with its holder, judged by our own clock alone."""

    def __init__(self, replica: str) -> None:
        self.term: object = None
        """Differs from one term of ours to the next. None while another holds the Lease."""
        self.until = -math.inf
        self._prefix = f"{replica}_"  # kube-scheduler adds a random suffix to its host name
        self._spec: object = None
        self._asked_at = -math.inf

    def see(self, lease: Loose | None, asked_at: float) -> None:
        """Take in the Lease as it was read by a call that began at `asked_at`."""
        spec = lease.spec if lease else {}
        holder = spec.get("holderIdentity") or ""
        if not holder.startswith(self._prefix):
            self.term, self.until = None, -math.inf
        elif spec != self._spec:
            # It was renewed after our previous look. Nobody may take it for a duration from then.
            self.term = (holder, spec.get("leaseTransitions"))
            self.until = self._asked_at + spec.get("leaseDurationSeconds", 15) * 2 / 3
        self._spec, self._asked_at = spec, asked_at


class Leadership:
    """Follows the scheduler's Lease, and prepares each term before any card is chosen in it."""

    def __init__(
        self, client: Client, state: ClusterState, pods: Watch[Pod], namespace: str, replica: str
    ) -> None:
        self._client, self._state, self._pods = client, state, pods
        self._lease_path = paths.leases(namespace, names.SCHEDULER_LEASE)
        self._tenure = Tenure(replica) if replica else None
        self._prepared = asyncio.Event()

    def problem(self) -> str | None:
        """Why this replica may not choose cards just now, or None."""
        if not self._state.synced:
            return "it is still reading the cluster"
        if self._tenure is not None and self._state.now_s() >= self._tenure.until:
            return "this replica is a standby"
        return None if self._prepared.is_set() else "it is taking over"

    async def until_active(self) -> None:
        await self._prepared.wait()

    async def run(self) -> None:
        """Poll the Lease, since only a read that we began bounds its age by our own clock."""
        if self._tenure is None:
            await self._prepare()
            return
        async with asyncio.TaskGroup() as group:
            preparing: asyncio.Task[None] | None = None
            current = None
            while True:
                asked_at = self._state.now_s()
                expired = asked_at >= self._tenure.until
                try:
                    lease = await self._client.find(self._lease_path, Loose, timeout_s=5)
                    expired |= self._state.now_s() >= self._tenure.until
                    self._tenure.see(lease, asked_at)
                except ApiError as error:
                    log.debug("cannot read the scheduler's Lease error=%s", error)
                term = self._tenure.term if self._state.now_s() < self._tenure.until else None
                if preparing is not None and (term != current or expired):
                    log.warning("no longer the active replica")
                    preparing.cancel()
                    preparing = None
                    self._prepared.clear()
                if preparing is None and term is not None:
                    self._pods.resync()
                    preparing = group.create_task(self._prepare())
                current = term
                await asyncio.sleep(_POLL_S)

    async def _prepare(self) -> None:
        await self._pods.synced.wait()
        manifests = (pod.manifest for pod in self._state.unrecorded.values())
        waiting = [pod for pod in manifests if pod and lacks_record(pod)]
        limit = asyncio.Semaphore(WRITES_AT_ONCE)
        if any(await asyncio.gather(*(self._fence(pod, limit) for pod in waiting))):
            self._pods.resync()
            await self._pods.synced.wait()
        log.info("active waiting_pods=%d", len(waiting))
        self._prepared.set()

    async def _fence(self, pod: Pod, limit: asyncio.Semaphore) -> bool:
        """Void any Binding that is on its way. Returns whether one reached the pod first."""
        async with limit:
            while True:
                try:
                    with tolerate(404):
                        return not lacks_record(await touch(self._client, pod))
                    return False
                except ApiError as error:
                    log.warning("cannot touch pod=%s error=%s", pod.key, error)
                    # One pod that admission will not let us change must not stop all the others.
                    if not error.transient:
                        return False
                    await asyncio.sleep(max(error.retry_after_s, _POLL_S))
