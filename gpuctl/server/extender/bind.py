"""Writing records: inside the Binding, or by patch for a pod that went around the scheduler.

Cards are reserved before the write is sent, and every write names the pod's resourceVersion. So
once the pod has any other version, that write can never land, and the cards can be released.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from gpuctl.core.model import messages
from gpuctl.core.model.booking import Booking
from gpuctl.core.model.refusal import Refused
from gpuctl.core.model.request import Request
from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import MERGE_PATCH, ApiError, Client, tolerate
from gpuctl.kube.requeue import touch
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import encode_record, lacks_record, read_booking
from gpuctl.objects.requests import read_request
from gpuctl.objects.variables import filled_variables
from gpuctl.server.choice import choose
from gpuctl.server.view import Claim, ClusterView, Stage

log = logging.getLogger(__name__)

_WRITE_S = 8.0  # within the shipped extender timeout
_CONFIRM_S = 5.0  # the watch has normally reported a written record long before this
_ATTEMPTS = 3
_SETTLED_AT_ONCE = 16


class Binder:
    def __init__(self, client: Client, view: ClusterView, may_write: Callable[[], bool]) -> None:
        self._client, self._view, self._may_write = client, view, may_write

    async def bind(self, namespace: str, name: str, uid: str, node: str) -> None:
        """Raises `RunError` or `InputError` with the reason why the pod was not bound."""
        view = self._view
        entry = view.unplaced.get(uid)
        pod = entry.pod if entry else None
        try:
            for attempts_left in reversed(range(_ATTEMPTS)):
                pod = pod or await self._client.find(paths.pods(namespace, name), Pod)
                if pod is None or uid not in ("", pod.uid):
                    raise RunError(f"pod {namespace}/{name} is gone")
                if pod.spec.node_name == node:
                    return
                if pod.spec.node_name or view.is_bound(pod.uid):
                    raise RunError(f"{pod.key} is already bound")
                try:
                    await self.write(pod, node)
                    return
                except ApiError as error:
                    # Usually kube-scheduler's own note of an earlier failure changed the version.
                    if error.status != 409 or not attempts_left:
                        raise
                    pod = None
        except (InputError, RunError):
            if entry is not None:
                entry.lost_bind = True
            if view.is_hold(uid):
                view.withdraw(uid)
            raise

    async def write(self, pod: Pod, node: str) -> None:
        """Check that the pod fits on the node, reserve its cards and send its record."""
        view, uid = self._view, pod.uid
        if not self._may_write():
            raise RunError("this replica is not the active one")
        if uid in view.claims and not view.is_hold(uid):
            raise RunError(f"an earlier Binding of {pod.key} may still land; waiting for it")
        metadata: Json = {"uid": uid, "resourceVersion": pod.metadata.resource_version}
        request = read_request(pod, offline=False)
        if not request.shape.needs_gpu:
            await self._send(pod, node, metadata)
            return

        view.meet(pod)
        view.observe(request)
        booking = view.checked_hold(pod, node) or self._choose(request, node)
        metadata["annotations"] = {
            names.ALLOCATION: encode_record(booking),
            **filled_variables(pod.metadata.annotations, booking.grants),
        }
        claim = Claim(Stage.RESERVED, booking, math.inf, sent_version=pod.metadata.resource_version)
        view.claim(claim)
        confirm_in_s = 0.0
        try:
            await self._send(pod, node, metadata)
            confirm_in_s = _CONFIRM_S
        except ApiError as error:
            if (error.status == 429 or not error.transient) and view.claims.get(uid) is claim:
                # Refused outright. As a hold, the cards are still there for the next attempt.
                claim.stage, confirm_in_s = Stage.HELD, _CONFIRM_S
            raise
        finally:
            claim.deadline = time.monotonic() + confirm_in_s
        log.debug("record written pod=%s node=%s", pod.key, node)

    async def _send(self, pod: Pod, node: str, metadata: Json) -> None:
        path = paths.pods(pod.namespace, pod.metadata.name)
        if pod.spec.node_name:
            await self._client.request(
                "PATCH", path, {"metadata": metadata}, content_type=MERGE_PATCH, timeout_s=_WRITE_S
            )
            return
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.metadata.name, **metadata},
            "target": {"kind": "Node", "name": node},
        }
        await self._client.request("POST", f"{path}/binding", binding, timeout_s=_WRITE_S)

    def _choose(self, request: Request, node: str) -> Booking:
        policy = self._view.policies.for_request(request)
        with self._view.as_seen_by(request) as ledger:
            outcome, _ = choose(ledger, request, [node], policy)
        if isinstance(outcome, Refused):
            raise RunError(f"{request.key} does not fit on {node}: {messages.describe(outcome)}")
        return Booking.of(request, outcome)

    async def settle(self) -> None:
        """Find out what became of reservations that the watch has not confirmed in time."""
        now = time.monotonic()
        claims = self._view.claims.values()
        due = [c for c in claims if c.deadline <= now and c.stage is Stage.RESERVED]
        due.sort(key=lambda claim: claim.deadline)
        await asyncio.gather(*map(self._settle, due[:_SETTLED_AT_ONCE]))

    async def _settle(self, claim: Claim) -> None:
        view, booking = self._view, claim.booking
        claim.deadline = time.monotonic() + 1
        try:
            pod = await self._client.find(paths.pods(booking.namespace, booking.name), Pod)
            if pod and pod.metadata.resource_version == claim.sent_version:
                with tolerate(404):
                    pod = await touch(self._client, pod)
        except ApiError as error:
            log.warning("cannot settle a reservation pod=%s error=%s", booking.key, error)
            return
        if view.claims.get(booking.uid) is not claim:
            return
        if pod is None or pod.uid != booking.uid or pod.terminal:
            view.forget(booking.uid)
        elif not lacks_record(pod):
            # It stays a claim: only the watch can be trusted to report the pod's end.
            view.claim(Claim(Stage.RESERVED, read_booking(pod)[0], time.monotonic() + _CONFIRM_S))
        elif pod.metadata.resource_version != claim.sent_version:
            log.info("reservation released pod=%s", booking.key)
            view.withdraw(booking.uid)
