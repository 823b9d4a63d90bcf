"""Asking a pod to leave, within its disruption budget."""

from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.pods import Pod

# The Job controller counts a pod, as failed or as succeeded, only if it has this finalizer. See
# `trackJobStatusAndRemoveFinalizers` and `getValidPodsWithFilter` in
# https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/controller/job/job_controller.go
JOB_TRACKING = "batch.kubernetes.io/job-tracking"
_ATTEMPTS = 3


async def evict(
    client: Client,
    *,
    namespace: str,
    name: str,
    uid: str,
    dry_run: bool = False,
    grace_s: int | None = None,
) -> bool:
    """Evict a pod: True if it is leaving or gone, False if a disruption budget forbids it for now.

    A pod under two budgets can never be evicted, and the API server answers 500 for it:
    https://kubernetes.io/docs/concepts/scheduling-eviction/api-eviction/
    """
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": _options(uid, grace_s) | {"dryRun": ["All"] if dry_run else None},
    }
    try:
        await client.post(f"{paths.pods(namespace, name)}/eviction", eviction)
    except ApiError as error:
        if error.status == 429:
            return False
        # A 409 can also be a lost race for the budget, which says nothing about the pod.
        if error.status != 404 and not (error.status == 409 and "UID" in str(error)):
            raise
    return True


async def disrupt(
    client: Client,
    *,
    namespace: str,
    name: str,
    uid: str,
    grace_s: int | None = None,
    force: bool = False,
) -> bool:
    """`evict` a pod that is not at fault, so that its Job's `backoffLimit` is not used up.

    With `force` it is deleted, whatever its budget says. `grace_s` replaces its own grace period.
    After an error or a crash, `serve` finds a pod that has stayed by its mark, and tracks it again.
    """
    path = paths.pods(namespace, name)
    untracked = await _set_tracking(client, path, uid, tracked=False)
    if force:
        with tolerate(404, 409):
            await client.request("DELETE", path, _options(uid, grace_s))
        return True
    if await evict(client, namespace=namespace, name=name, uid=uid, grace_s=grace_s):
        return True
    if untracked:
        await track_again(client, namespace=namespace, name=name, uid=uid)
    return False


async def track_again(client: Client, *, namespace: str, name: str, uid: str) -> None:
    """Give a pod that `disrupt` has left running back to its Job, which must count its success."""
    await _set_tracking(client, paths.pods(namespace, name), uid, tracked=True)


async def excuse_failure(client: Client, pod: Pod) -> None:
    """Keep a Job from counting a pod that has failed through no fault of its own, if it has not."""
    if JOB_TRACKING in pod.metadata.finalizers:
        path = paths.pods(pod.namespace, pod.metadata.name)
        with tolerate(404):
            await client.patch(path, {"metadata": _tracking_patch(pod, tracked=False)})


def _tracking_patch(pod: Pod, *, tracked: bool) -> Json:
    others = [each for each in pod.metadata.finalizers if each != JOB_TRACKING]
    finalizers = [*others, JOB_TRACKING] if tracked else others
    return {"resourceVersion": pod.metadata.resource_version, "finalizers": finalizers}


async def _set_tracking(client: Client, path: str, uid: str, *, tracked: bool) -> bool:
    """Returns whether the pod is one whose finalizer gpuctl takes off, or has taken off."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        pod = await client.find(path, Pod)
        if pod is None or pod.uid != uid or pod.metadata.deletion_timestamp:
            return False
        metadata = pod.metadata
        is_marked = metadata.annotations.get(names.UNTRACKED) == uid
        if tracked and not is_marked:
            return False
        if not tracked and (pod.terminal or JOB_TRACKING not in metadata.finalizers):
            return is_marked
        patch = _tracking_patch(pod, tracked=tracked)
        patch["annotations"] = {names.UNTRACKED: None if tracked else uid}
        try:
            await client.patch(path, {"metadata": patch})
        except ApiError as error:
            if error.status not in (404, 409) or not attempts_left:
                raise
        else:
            break
    return True


def _options(uid: str, grace_s: int | None) -> Json:
    options: Json = {"preconditions": {"uid": uid}}
    if grace_s is not None:
        options["gracePeriodSeconds"] = grace_s
    return options
