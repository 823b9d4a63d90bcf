"""Ending a pod that can never get its cards, or that runs without having been served."""

import logging

from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.events import Events, pod_reference
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.pods import Pod

log = logging.getLogger(__name__)


async def fail(client: Client, events: Events, doomed: GpuPod) -> bool:
    """Returns whether there was a pod to end.

    Writing the phase would free its cards while it may still run. A deadline that has passed makes
    the kubelet stop the pod first, and then report it Failed.
    """
    path = paths.pods(doomed.namespace, doomed.name)
    pod = await client.find(path, Pod)
    if pod is None or (pod.uid, pod.spec.node_name) != (doomed.pod_uid, doomed.node):
        return False
    if pod.terminal or pod.metadata.deletion_timestamp:
        return False
    owned = any(owner.controller for owner in pod.metadata.owner_references)
    fate = "It is deleted, for its owner to replace." if owned else "It is failed; create it again."
    about = pod_reference(pod.namespace, pod.metadata.name, pod.uid)
    await events.emit(about, f"Gpu{doomed.state}", f"Container {doomed.message}. {fate}")
    log.warning("failing pod=%s reason=%s", pod.key, doomed.message)
    with tolerate(404):
        await client.patch(
            path, {"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": 1}}
        )
    if owned:
        await client.delete(path, uid=pod.uid)
    return True
