"""Changing a pod without changing its meaning."""

from gpuctl.kube import paths
from gpuctl.kube.client import MERGE_PATCH, Client
from gpuctl.kube.decoding import decode
from gpuctl.objects import names
from gpuctl.objects.meta import micro_time
from gpuctl.objects.pods import Pod


async def touch(client: Client, pod: Pod) -> Pod:
    """kube-scheduler then tries the pod again, and no write sent earlier can still land on it.

    Returns whichever pod now has its name.
    """
    path = paths.pods(pod.namespace, pod.metadata.name)
    patch = {"metadata": {"annotations": {names.RETRY: micro_time()}}}
    body = await client.request("PATCH", path, patch, content_type=MERGE_PATCH)
    return decode(body, Pod)
