"""Writing records: inside the Binding, or by patch for a pod that went around the scheduler.

Cards are reserved before the write is sent, and every write names the pod's resourceVersion. So
once the pod has any other version, that write can never land, and the cards can be released.
"""

import logging

from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.refusal import Refused
from gpuctl.core.model.request import Request
from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import MERGE_PATCH, ApiError
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import encode_record
from gpuctl.objects.variables import filled_variables
from gpuctl.scheduling.admit import judge_offered
from gpuctl.scheduling.pods import Assumed, PodState
from gpuctl.scheduling.ranks import as_seen_by, displace, workload_of, yielding
from gpuctl.scheduling.reservations import Level, Rank, Reason
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.controllers.claims import ClaimNotWritten, ClaimWriter
from gpuctl.server.executor import Executor
from gpuctl.server.extender.holds import Holds
from gpuctl.server.extender.permit import Permit

log = logging.getLogger(__name__)

CONFIRM_S = 5.0  # the watch has normally reported a written record long before this
_WRITE_S = 8.0  # within the shipped extender timeout
_ATTEMPTS = 3


class Binder:
    """The bind verb, and the only writer of new records."""

    def __init__(
        self,
        executor: Executor,
        state: ClusterState,
        holds: Holds,
        permit: Permit,
        claims: ClaimWriter,
    ) -> None:
        self._executor, self._state, self._holds, self._permit = executor, state, holds, permit
        self._claims = claims

    async def bind(self, namespace: str, name: str, uid: str, node: str) -> None:
        """Bind a pod to the node, or raise `RunError` or `InputError` with the reason why not."""
        state = self._state
        known = state.pods.get(uid)
        if known is not None and known.group is not None:
            await self._permit.wait(known, node)
        manifest = known.manifest if known else None
        try:
            for attempts_left in reversed(range(_ATTEMPTS)):
                manifest = manifest or await self._executor.find(paths.pods(namespace, name), Pod)
                if manifest is None or uid not in ("", manifest.uid):
                    raise RunError(f"pod {namespace}/{name} is gone")
                if manifest.spec.node_name == node:
                    return
                known = state.pods.get(manifest.uid)
                if manifest.spec.node_name or (known and known.bound):
                    raise RunError(f"{manifest.key} is already bound")
                try:
                    await self.write(manifest, node)
                    return
                except ApiError as error:
                    # Usually kube-scheduler's own note of an earlier failure changed the version.
                    if error.status != 409 or not attempts_left:
                        raise
                    manifest = None
        except (InputError, RunError):
            if (known := state.pods.get(uid)) is not None:
                known.lost_bind, held = True, known.reservation
                if held and (held.reason, held.rank.level) == (Reason.HELD, Level.BINDING):
                    self._holds.binding_failed(known)
                elif not known.assumed:  # or its write may still land
                    state.forget(uid)
            raise

    async def write(self, manifest: Pod, node: str) -> None:
        """Check that the pod fits on the node, reserve its cards and send its record."""
        state, version = self._state, manifest.metadata.resource_version
        self._executor.require_leader()
        metadata: Json = {"uid": manifest.uid, "resourceVersion": version}
        if (pod := state.meet(manifest)) is None:
            raise RunError(f"pod {manifest.key} is gone")
        if pod.assumed:
            raise RunError(f"an earlier Binding of {pod.key} may still land; waiting for it")
        if pod.request is None:
            raise InputError(pod.problem.reason if pod.problem else "its request is unreadable")
        held = self._holds.valid(pod)
        if held is None or held.node != node:
            if pod.direct:
                raise RunError(f"{node} has changed since it was chosen for {pod.key}")
            held = None
        if not pod.request.shape.needs_gpu:
            await self._send(manifest, node, metadata)
            return

        if not (pod.reservation and pod.reservation.is_ready) and (
            group := state.groups.gathering(pod.uid)
        ):
            raise RunError(f"{pod.key} waits for its group {group.name}")
        state.observe(pod)
        if held is None:
            assumed = self._assume_any(pod, pod.request, node, version)
        else:
            state.assume(assumed := Assumed(held, version))
        booking = assumed.booking
        metadata["annotations"] = {
            names.ALLOCATION: encode_record(booking),
            **filled_variables(manifest.metadata.annotations, booking.grants),
        }
        if names.WAITING in manifest.metadata.annotations:  # a Binding can remove none
            metadata["annotations"][names.WAITING] = ""
        if pod.is_lodger:
            metadata["annotations"][names.LODGER] = pod.uid
        is_refused, confirm_in_s = False, 0.0
        try:
            await self._claims.allocate(manifest, booking)
            await self._send(manifest, node, metadata)
            confirm_in_s = CONFIRM_S
        except ClaimNotWritten:
            is_refused = True
            raise
        except ApiError as error:
            is_refused = error.status == 429 or not error.transient
            raise
        finally:
            if pod.assumed is assumed and is_refused:  # the cards are there for the next attempt
                self._holds.hold(manifest, booking, Rank(Level.BINDING), CONFIRM_S)
            elif pod.assumed is assumed:
                state.sent(pod, state.wall_s() + confirm_in_s)
        log.debug("record written pod=%s node=%s", pod.key, node)

    def _assume_any(self, pod: PodState, request: Request, node: str, version: str) -> Assumed:
        """None of the node's cards are held for it, so book any that it can have."""
        state = self._state
        workload = workload_of(state, pod)
        assert workload is not None
        for lifted in ([], yielding(state, workload, borrows=True)):
            with as_seen_by(state, workload, lifted):
                outcome, _ = judge_offered(state, request, [node])
            if not isinstance(outcome, Refused):
                state.assume(assumed := Assumed(Booking.of(request, outcome), version))
                displace(
                    state, workload, [assumed.booking], yielding(state, workload, borrows=True)
                )
                return assumed
        assert isinstance(outcome, Refused)
        raise RunError(f"{request.key} does not fit on {node}: {messages.describe(outcome)}")

    async def _send(self, pod: Pod, node: str, metadata: Json) -> None:
        path = paths.pods(pod.namespace, pod.metadata.name)
        if pod.spec.node_name:
            await self._executor.request(
                "PATCH", path, {"metadata": metadata}, content_type=MERGE_PATCH, timeout_s=_WRITE_S
            )
            return
        # The API server merges a Binding's annotations into the pod, in the write that sets the
        # node: https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/registry/core/pod/storage/storage.go
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.metadata.name, **metadata},
            "target": {"kind": "Node", "name": node},
        }
        await self._executor.request("POST", f"{path}/binding", binding, timeout_s=_WRITE_S)
