"""Records for bound pods that have none."""

from msgspec import structs

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError
from gpuctl.kube.events import pod_reference
from gpuctl.objects import names
from gpuctl.objects.gpupods import HOLDING, parse_gpupod
from gpuctl.objects.meta import Loose
from gpuctl.objects.pods import Pod
from gpuctl.objects.records import encode_record, has_newer_record, lacks_record, read_booking
from gpuctl.scheduling.pods import PodState
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.executor import Executor
from gpuctl.server.extender.bind import Binder

_RESTORE_S = 2.0


class DirectBinds:
    """Books a pod that went around the scheduler, and restores a running pod's lost record."""

    def __init__(self, executor: Executor, state: ClusterState, binder: Binder) -> None:
        self._executor, self._state, self._binder, self._events = (
            executor,
            state,
            binder,
            executor.events,
        )
        # The agent waits only a few seconds for a late record, so the first retries are quick.
        self._queue = executor.queue("direct-bind", self._reconcile, workers=8, last_retry_s=10)
        state.pod_listeners.append(self._follow)

    def _follow(self, pod: PodState) -> None:
        if pod.bound and pod.manifest:
            self._queue.add(pod.uid)
        else:
            self._queue.forget(pod.uid)

    async def _reconcile(self, uid: str) -> float | None:
        pod = self._state.pods.get(uid)
        if pod is None or pod.bound is None or pod.manifest is None or pod.terminating:
            return None
        manifest, about = pod.manifest, pod_reference(pod.namespace, pod.name, uid)
        if manifest.started:
            if not await self._restore(manifest):
                return _RESTORE_S
            message = "Its allocation record was restored from what the node reports."
            await self._events.emit(about, "RecordRestored", message)
        elif lacks_record(manifest) and not pod.assumed:
            try:
                await self._binder.write(manifest, pod.bound.node)
            except (InputError, RunError) as error:
                if not isinstance(error, ApiError):
                    message = f"It bypassed the scheduler, and {error}"
                    await self._events.emit(about, "NotBooked", message)
                raise
        return None

    async def _restore(self, pod: Pod) -> bool:
        """Write a record from the pod's GpuPod: the cards that its containers already have."""
        raw = await self._executor.find(paths.gpupods(pod.namespace, pod.metadata.name), Loose)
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
        await self._executor.patch(
            paths.pods(pod.namespace, pod.metadata.name), {"metadata": metadata}
        )
        return True
