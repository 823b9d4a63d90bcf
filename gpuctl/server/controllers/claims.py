"""Pods' ResourceClaims: each is made or adopted when its pod appears, and allocated at bind.

Only `allocate` names cards, and only those that are reserved for the Binding that follows it.
"""

import asyncio
from dataclasses import dataclass, field

import msgspec

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.request import Ask
from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import MERGE_PATCH, STRATEGIC_PATCH, ApiError, Client
from gpuctl.kube.decoding import decode
from gpuctl.kube.events import pod_reference
from gpuctl.objects import names, resource_claims
from gpuctl.objects.dialects.dra import own_class
from gpuctl.objects.dialects.dra.objects import Claim
from gpuctl.objects.meta import Json, second_time, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import DRA, ResourceClaim, claim_name, other_claims, own_claims
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor, NotLeader

_WRITE_S = 4.0  # with the Binding, within the shipped extender timeout
_ATTEMPTS = 3
_UNMADE = "its claim {} has not been made from its template yet"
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
    names: dict[str, str]
    """The pod's `own_claims`."""
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    """By entry, as the last call showed it. Absent after one that failed, and may have landed."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ClaimWriter:
    """Keeps the claims of pods that have no record yet.

    A pod whose claim is not made yet, or cannot be, has an `obstacle`, so nobody is evicted for it.
    """

    def __init__(self, executor: Executor, state: ClusterState, hand_off: str) -> None:
        self._executor, self._state, self._hand_off = executor, state, hand_off
        self._known: dict[str, _Known] = {}
        self._users: dict[tuple[str, str], str] = {}  # by namespace and claim, the pod that has it
        self._creations = executor.queue("claim", self._reconcile, workers=8)
        # Before any other listener takes the pod for one that could start.
        state.pod_listeners.insert(0, self._follow)

    def take_over(self) -> None:
        """Another replica may have written them meanwhile."""
        for uid, known in self._known.items():
            known.claims.clear()
            self._creations.add(uid)

    async def allocate(self, pod: Pod, booking: Booking) -> None:
        """Make the pod's claims, if it has any, say what `booking` says."""
        if (known := self._known.get(pod.uid)) is None:
            return
        node, results = self._state.ledger.node(booking.node), []
        if node and any(card.by_dra for card in node.cards):
            results = resource_claims.encode_results(pod.uid, node.name, booking.grants, node.cards)
        try:
            async with known.lock:
                for entry in known.names:
                    await self._allocate(known, pod, entry, booking.node, results)
        except RunError as error:
            self._creations.add(pod.uid)
            raise ClaimNotWritten(f"cannot write the claim of {pod.key}: {error}") from error

    def _follow(self, pod: PodState) -> None:
        known = self._known.get(pod.uid)
        if (manifest := pod.manifest) is None:
            if known:
                self._forget(pod, known)
        elif manifest.spec.resource_claims:
            own = own_claims(manifest)
            if known and known.names == own:
                return
            if known:
                self._forget(pod, known)
            if own:
                self._known[pod.uid] = _Known(own)
                self._creations.add(pod.uid)
            unmade = next((_UNMADE.format(entry) for entry, name in own.items() if not name), "")
            self._set_obstacle(pod.uid, unmade if own else None)

    def _forget(self, pod: PodState, known: _Known) -> None:
        del self._known[pod.uid]
        self._creations.forget(pod.uid)
        for name in known.names.values():
            if self._users.get((pod.namespace, name)) == pod.uid:
                del self._users[pod.namespace, name]

    def _wrong_profile(self, pod: Pod) -> str:
        if self._hand_off != DRA or pod.spec.scheduler_name != names.SCHEDULER:
            return ""
        extended = self._state.device_resources.intersection(
            resource_claims.extended_resources(pod)
        )
        for what in (*(f"claim {each.name}" for each in other_claims(pod)), *sorted(extended)):
            return (
                f"the profile {names.SCHEDULER} cannot allocate its {what}; "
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
        if not all(known.names.values()):
            return  # kube-controller-manager is making one, and will note that in the pod
        pod = state.manifest
        try:
            async with known.lock:
                for entry in known.names:
                    claim = await self._claim(known, pod, entry)
                    # kube-scheduler passes over a claim that is allocated.
                    if _is_seen(pod) and claim.status.allocation is None:
                        await self._write(known, pod, entry, claim, {"allocation": _PLACEHOLDER})
                if self._known.get(uid) is known:
                    self._set_obstacle(uid, None)
        except RunError as error:
            if state.obstacle:
                about = pod_reference(pod.namespace, pod.metadata.name, uid)
                await self._executor.events.emit(about, "ClaimRefused", f"It cannot start: {error}")
            raise

    async def _allocate(
        self, known: _Known, pod: Pod, entry: str, node: str, results: list[Json]
    ) -> None:
        for attempts_left in reversed(range(_ATTEMPTS)):
            if _is_seen(pod):  # kube-scheduler has just reserved it
                known.claims.pop(entry, None)
            claim = await self._claim(known, pod, entry)
            requests = {c: request for request, c in claim.containers(pod, entry).items()}
            own = [
                r | {"request": requests[r["request"]]} for r in results if r["request"] in requests
            ]
            # After a failed bind, kube-scheduler would try only the named node, and then empty it.
            wanted = resource_claims.encode_allocation(node, own, pinned=not _is_seen(pod))
            status = {"allocation": wanted, "reservedFor": resource_claims.encode_reservation(pod)}
            found = claim.status.allocation
            is_right = found is not None and resource_claims.is_same_allocation(found, wanted)
            if is_right and claim.is_reserved_for(pod):
                return
            try:
                if found is not None:  # it can be cleared, but not edited
                    claim = await self._write(known, pod, entry, claim, dict.fromkeys(status))
                await self._write(known, pod, entry, claim, status)
                return
            except ApiError as error:
                if error.status not in (404, 409) or not attempts_left:
                    raise

    async def _claim(self, known: _Known, pod: Pod, entry: str) -> ResourceClaim:
        """One of the pod's claims, which is made or adopted if need be."""
        if (claim := known.claims.get(entry)) is None:
            try:
                if claim_name(pod):
                    claim = await self._create(pod)
                else:
                    claim = await self._adopt(pod, entry, known.names[entry])
                known.claims[entry] = claim
                if len(known.claims) == len(known.names):
                    self._check_covered(pod, known)
            except (InputError, RunError) as error:
                known.claims.pop(entry, None)
                if isinstance(error, ApiError) and (
                    error.transient or isinstance(error, NotLeader)
                ):
                    raise RunError(str(error)) from error
                verb = "made" if claim_name(pod) else "used"
                self._set_obstacle(pod.uid, refusal := f"its claim cannot be {verb}: {error}")
                raise RunError(refusal) from error
        return claim

    def _asks(self, pod: Pod) -> tuple[Ask, ...]:
        state = self._state.pods.get(pod.uid)
        if not (state and state.request and state.request.shape.asks):
            raise InputError("the pod asks for no GPU that gpuctl can give")
        return state.request.shape.asks

    async def _create(self, pod: Pod) -> ResourceClaim:
        asks, name = self._asks(pod), claim_name(pod)
        resource_claims.check_references(pod, [ask.container for ask in asks])
        body = resource_claims.encode_claim(pod, asks)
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

    async def _adopt(self, pod: Pod, entry: str, name: str) -> ResourceClaim:
        """A claim that the pod's author wrote. One call reads it, and gives it the finalizer."""
        if not name:
            raise InputError(_UNMADE.format(entry))
        if (
            pod.uid in self._known
            and self._users.setdefault((pod.namespace, name), pod.uid) != pod.uid
        ):
            raise InputError(own_class.SHARED.format(name))
        body = await self._executor.request(
            "PATCH",
            paths.resource_claims(pod.namespace, name),
            {"metadata": {"finalizers": [resource_claims.FINALIZER]}},
            content_type=STRATEGIC_PATCH,
            timeout_s=_WRITE_S,
        )
        claim = decode(body, ResourceClaim)
        if any(each.uid != pod.uid for each in claim.status.reserved_for):
            raise InputError(own_class.SHARED.format(name))
        if claim.metadata.deletion_timestamp:
            raise InputError(f"the claim {name} is being deleted")
        asks, containers = {a.container: a for a in self._asks(pod)}, claim.containers(pod, entry)
        for request in typed(msgspec.to_builtins(claim.spec), Claim, name).devices.requests:
            if not own_class.is_met_by(request, asks.get(containers[request.name])):
                raise InputError(
                    f"the claim {name} has changed since the pod was admitted; create the pod again"
                )
        return claim

    def _check_covered(self, pod: Pod, known: _Known) -> None:
        """A GPU container with no request would start with no card."""
        served = [c for e, claim in known.claims.items() for c in claim.containers(pod, e).values()]
        if sorted(served) != sorted(ask.container for ask in self._asks(pod)):
            raise InputError("its claims do not match its GPU containers; create the pod again")

    async def _write(
        self, known: _Known, pod: Pod, entry: str, claim: ResourceClaim, status: Json
    ) -> ResourceClaim:
        # The claim was read while we led, so a successor's write makes this one fail.
        path = f"{paths.resource_claims(pod.namespace, claim.metadata.name)}/status"
        if allocation := status.get("allocation"):
            # From 1.36, kube-scheduler adds a missing one, which the API server refuses as an edit.
            status = status | {"allocation": allocation | {"allocationTimestamp": second_time()}}
        patch = {"metadata": {"resourceVersion": claim.metadata.resource_version}, "status": status}
        known.claims.pop(entry, None)
        body = await self._executor.request(
            "PATCH", path, patch, content_type=MERGE_PATCH, timeout_s=_WRITE_S
        )
        known.claims[entry] = written = decode(body, ResourceClaim)
        return written


def _is_seen(pod: Pod) -> bool:
    """Whether kube-scheduler looks at its claims, as it does only for another driver's sake."""
    return pod.spec.scheduler_name == names.CLAIMS_SCHEDULER or bool(other_claims(pod))
