"""Asking a pod to leave, within its disruption budget."""

from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client


async def evict(
    client: Client, *, namespace: str, name: str, uid: str, dry_run: bool = False
) -> bool:
    """Evict a pod: True if it is leaving or gone, False if a disruption budget forbids it for now.

    A pod under two budgets can never be evicted, and the API server answers 500 for it:
    https://kubernetes.io/docs/concepts/scheduling-eviction/api-eviction/
    """
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else None},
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
