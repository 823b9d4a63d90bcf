"""Writing pods' ResourceClaims: each is created when its pod appears, and allocated at bind.

Only `allocate` names cards, and only those that are reserved for the Binding that follows it.
"""

import asyncio
from dataclasses import dataclass, field

from gpuctl.core.model.booking import Booking
from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import MERGE_PATCH, ApiError, Client
from gpuctl.kube.decoding import decode
from gpuctl.kube.events import pod_reference
from gpuctl.objects import names, resource_claims
from gpuctl.objects.meta import Json, second_time
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import DRA, ResourceClaim, claim_name, other_claims
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor, NotLeader

_WRITE_S = 4.0  # with the Binding, within the shipped extender timeout
_ATTEMPTS = 3
_PLACEHOLDER = resource_claims.encode_allocation("", (), pinned=False)


async def require_api(client: Client) -> None:
    """Raise `InputError` if the API server says that it has no DRA. Silence proves nothing."""
    try:
        await client.request("GET", f"/apis/{resource_claims.API_VERSION}", timeout_s=_WRITE_S)
    except ApiError as error:
        if error.status == 404:
            raise InputError(
                f"handOff is dra, but the cluster does not serve {resource_claims.API_VERSION}; "
                f"use Kubernetes 1.{resource_claims.OLDEST_MINOR} or later, or device-plugin"
            ) from error


class ClaimNotWritten(RunError):
    """The Binding is then not sent. It is no `ApiError`, which would pass for the Binding's."""


@dataclass
class _Known:
    claim: ResourceClaim | None = None
    """As the last call showed it. None after one that failed, and may have landed."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ClaimWriter:
    """Keeps the claims of pods that have no record yet.

    A pod whose claim is not made yet, or cannot be, has an `obstacle`, so nobody is evicted for it.
    """

    def __init__(self, executor: Executor, state: ClusterState, hand_off: str) -> None:
        self._executor, self._state, self._hand_off = executor, state, hand_off
        self._known: dict[str, _Known] = {}
        self._creations = executor.queue("claim", self._reconcile, workers=8)
        # Before any other listener takes the pod for one that could start.
        state.pod_listeners.insert(0, self._follow)

    def take_over(self) -> None:
        """Another replica may have written them meanwhile."""
        for uid, known in self._known.items():
            known.claim = None
            self._creations.add(uid)

    async def allocate(self, pod: Pod, booking: Booking) -> None:
        """Make the pod's claim, if it has one, say what `booking` says."""
        if (known := self._known.get(pod.uid)) is None:
            return
        node = self._state.ledger.node(booking.node)
        grants = booking.grants if node and any(card.by_dra for card in node.cards) else ()
        # After a failed bind, kube-scheduler would try only the named node, and then empty the
        # claim. It looks at claims only in the profile for pods that have other drivers'.
        pinned = not other_claims(pod)
        wanted = resource_claims.encode_allocation(booking.node, grants, pinned=pinned)
        try:
            async with known.lock:
                await self._allocate(known, pod, wanted)
        except RunError as error:
            self._creations.add(pod.uid)
            raise ClaimNotWritten(f"cannot write the claim of {pod.key}: {error}") from error

    def _follow(self, pod: PodState) -> None:
        if (manifest := pod.manifest) is None:
            if self._known.pop(pod.uid, None):
                self._creations.forget(pod.uid)
        elif manifest.spec.resource_claims and pod.uid not in self._known:
            if claim_name(manifest):
                self._known[pod.uid] = _Known()
                self._creations.add(pod.uid)
            self._set_obstacle(pod.uid, "" if claim_name(manifest) else None)

    def _wrong_profile(self, pod: Pod) -> str:
        if self._hand_off == DRA and pod.spec.scheduler_name == names.SCHEDULER:
            for entry in other_claims(pod):
                return (
                    f"the profile {names.SCHEDULER} cannot allocate its claim {entry.name}; "
                    f"create the pod again, with schedulerName: {names.CLAIMS_SCHEDULER}"
                )
        return ""

    def _set_obstacle(self, uid: str, obstacle: str | None) -> None:
        pod = self._state.pods.get(uid)
        if pod is None or pod.manifest is None:
            return
        if pod.obstacle != (obstacle := self._wrong_profile(pod.manifest) or obstacle):
            pod.obstacle = obstacle
            if obstacle and pod.reservation:
                self._state.forget(uid)
            self._state.refresh(pod)

    async def _reconcile(self, uid: str) -> None:
        known, state = self._known.get(uid), self._state.pods.get(uid)
        if known is None or state is None or state.terminating or not state.manifest:
            return
        pod = state.manifest
        try:
            async with known.lock:
                claim = await self._claim(known, pod)
                # kube-scheduler passes over a claim that is allocated, and no device could meet it.
                if other_claims(pod) and claim.status.allocation is None:
                    await self._write(known, pod, claim, {"allocation": _PLACEHOLDER})
        except RunError as error:
            if state.obstacle:
                about = pod_reference(pod.namespace, pod.metadata.name, uid)
                await self._executor.events.emit(about, "ClaimRefused", f"It cannot start: {error}")
            raise

    async def _allocate(self, known: _Known, pod: Pod, wanted: Json) -> None:
        status = {"allocation": wanted, "reservedFor": resource_claims.encode_reservation(pod)}
        for attempts_left in reversed(range(_ATTEMPTS)):
            if other_claims(pod):  # kube-scheduler has just reserved it
                known.claim = None
            claim = await self._claim(known, pod)
            found = claim.status.allocation
            is_right = found is not None and all(
                found.get(key, {}) == wanted.get(key, {}) for key in ("devices", "nodeSelector")
            )
            if is_right and claim.is_reserved_for(pod):
                return
            try:
                if found is not None and not is_right:  # it can be cleared, but not edited
                    claim = await self._write(known, pod, claim, dict.fromkeys(status))
                await self._write(known, pod, claim, status)
                return
            except ApiError as error:
                if error.status not in (404, 409) or not attempts_left:
                    raise

    async def _claim(self, known: _Known, pod: Pod) -> ResourceClaim:
        """The pod's claim, which is created if need be."""
        if known.claim is None:
            try:
                known.claim = await self._create(pod)
            except (InputError, RunError) as error:
                if isinstance(error, ApiError) and (
                    error.transient or isinstance(error, NotLeader)
                ):
                    raise RunError(str(error)) from error
                self._set_obstacle(pod.uid, refusal := f"its claim cannot be made: {error}")
                raise RunError(refusal) from error
            self._set_obstacle(pod.uid, None)
        return known.claim

    async def _create(self, pod: Pod) -> ResourceClaim:
        state, name = self._state.pods.get(pod.uid), claim_name(pod)
        asks = state.request.shape.asks if state and state.request else ()
        if not asks:
            raise InputError("the pod asks for no GPU that gpuctl can give")
        counts = {ask.container: ask.count for ask in asks}
        resource_claims.check_references(pod, list(counts))
        body = resource_claims.encode_claim(pod, counts)
        try:
            made = await self._executor.request(
                "POST", paths.resource_claims(pod.namespace), body, timeout_s=_WRITE_S
            )
            return decode(made, ResourceClaim)
        except ApiError as error:
            # A quota is checked before the name is, so it also refuses a claim that it counts.
            path = paths.resource_claims(pod.namespace, name)
            may_exist = error.status in (403, 409)
            found = await self._executor.find(path, ResourceClaim, _WRITE_S) if may_exist else None
            if found is None:
                raise
        if not found.was_made_for(pod):
            raise InputError(f"{name} exists and is not this pod's; create the pod again")
        return found

    async def _write(
        self, known: _Known, pod: Pod, claim: ResourceClaim, status: Json
    ) -> ResourceClaim:
        # The claim was read while we led, so a successor's write makes this one fail.
        path = f"{paths.resource_claims(pod.namespace, claim.metadata.name)}/status"
        if allocation := status.get("allocation"):
            # From 1.36, kube-scheduler adds a missing one, which the API server refuses as an edit.
            status = status | {"allocation": allocation | {"allocationTimestamp": second_time()}}
        patch = {"metadata": {"resourceVersion": claim.metadata.resource_version}, "status": status}
        known.claim = None
        body = await self._executor.request(
            "PATCH", path, patch, content_type=MERGE_PATCH, timeout_s=_WRITE_S
        )
        known.claim = decode(body, ResourceClaim)
        return known.claim
