"""Getting kube-scheduler to look at a pod, without changing what the pod asks for."""

from gpuctl.kube import paths
from gpuctl.kube.client import MERGE_PATCH, Client
from gpuctl.kube.decoding import decode
from gpuctl.objects import names
from gpuctl.objects.meta import micro_time
from gpuctl.objects.pods import Pod


async def touch(client: Client, pod: Pod) -> Pod:
    """Change a waiting pod, so that kube-scheduler tries it again and no earlier write can land.

    Returns whichever pod now has its name.
    """
    path = paths.pods(pod.namespace, pod.metadata.name)
    patch = {"metadata": {"annotations": {names.RETRY: micro_time()}}}
    body = await client.request("PATCH", path, patch, content_type=MERGE_PATCH)
    return decode(body, Pod)


async def ungate(client: Client, pod: Pod) -> None:
    """Lift gpuctl's gate. The patch replaces the whole list, so it names the version it is of."""
    gates = [{"name": g.name} for g in pod.spec.scheduling_gates if g.name != names.BACKLOG_GATE]
    patch = {
        "metadata": {"resourceVersion": pod.metadata.resource_version},
        "spec": {"schedulingGates": gates or None},
    }
    await client.patch(paths.pods(pod.namespace, pod.metadata.name), patch)
