"""Records for bound pods that have none."""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec import structs

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects import names
from gpuctl.objects.gpupods import HOLDING, parse_gpupod
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import encode_record, has_newer_record, read_booking
from gpuctl.server.extender.bind import Binder
from gpuctl.server.view import ClusterView

log = logging.getLogger(__name__)

_RETRY_S = 1.0


class Adopter:
    """Books a pod that went around the scheduler, and restores a running pod's lost record."""

    def __init__(
        self,
        client: Client,
        view: ClusterView,
        binder: Binder,
        events: Events,
        hurry: Callable[[], object],
    ) -> None:
        self._client, self._view, self._binder, self._events = client, view, binder, events
        self._hurry = hurry
        self._tried_at: dict[str, float] = {}
        view.pod_listeners.append(self._notice)

    def _notice(self, pod: Pod) -> None:
        if pod.spec.node_name:
            self._tried_at[pod.uid] = -_RETRY_S
            self._hurry()  # the agent waits only a few seconds for a late record

    async def adopt(self) -> None:
        view, now = self._view, time.monotonic()
        for uid in view.unsettled:
            self._tried_at.setdefault(uid, -_RETRY_S)
        due = []
        for uid, tried_at in list(self._tried_at.items()):
            if uid not in view.unplaced and uid not in view.unsettled:
                del self._tried_at[uid]
            elif now - tried_at >= _RETRY_S:
                self._tried_at[uid] = now
                due.append(self._try(uid))
        await asyncio.gather(*due)

    async def _try(self, uid: str) -> None:
        view = self._view
        pod = view.unsettled.get(uid) or (view.unplaced[uid].pod if uid in view.unplaced else None)
        if pod is None or pod.metadata.deletion_timestamp:
            return
        about = pod_reference(pod.namespace, pod.metadata.name, uid)
        try:
            if pod.started:
                if await self._restore(pod):
                    message = "Its allocation record was restored from what the node reports."
                    await self._events.emit(about, "RecordRestored", message)
            elif uid not in view.claims or view.is_hold(uid):
                await self._binder.write(pod, pod.spec.node_name)
        except ApiError as error:
            log.info("cannot write a record yet pod=%s error=%s", pod.key, error)
        except (InputError, RunError) as error:
            await self._events.emit(about, "NotBooked", f"It bypassed the scheduler, and {error}")

    async def _restore(self, pod: Pod) -> bool:
        """Nothing is chosen here: the cards are those that its containers already have."""
        raw = await self._client.find(paths.gpupods(pod.namespace, pod.metadata.name), Loose)
        if raw is None or has_newer_record(pod):
            return False
        held = parse_gpupod(raw)
        if (held.pod_uid, held.node, held.state) != (pod.uid, pod.spec.node_name, HOLDING):
            return False
        grants = tuple(d.grant(each.name) for each in held.containers for d in each.devices)
        record = encode_record(structs.replace(read_booking(pod)[0], grants=grants))
        metadata = {
            "uid": pod.uid,
            "resourceVersion": pod.metadata.resource_version,
            "annotations": {names.ALLOCATION: record},
        }
        await self._client.patch(
            paths.pods(pod.namespace, pod.metadata.name), {"metadata": metadata}
        )
        return True
