"""What each pod's containers really hold, judged from the kubelet's checkpoint. No I/O."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuctl.agent.deviceplugin.checkpoint import Entry, Key
from gpuctl.agent.deviceplugin.stamp import read_stamp
from gpuctl.agent.tenants import gpu_containers, status_of
from gpuctl.core.model.request import Role
from gpuctl.objects import gpupods
from gpuctl.objects.gpupods import GpuPod, HeldContainer
from gpuctl.objects.pods import Pod


def holdings(
    pod: Pod, served: Mapping[Key, Entry], stale: Mapping[Key, str], earlier: GpuPod | None
) -> GpuPod:
    """The pod's GpuPod, without measurements. `served` must have been read after `pod`.

    `earlier` is the last report on this pod. If the checkpoint is lost, it is the only witness of
    what running containers have.
    """
    remembered = {each.name: each for each in earlier.containers} if earlier else {}
    containers, waiting, failure = [], False, None
    for role, name, _ in gpu_containers(pod):
        key, status = (pod.uid, name), status_of(pod, name)
        found = read_stamp(key, served[key]) if key in served else None
        before = remembered.get(name)
        running = status.state.running is not None
        finished = role is Role.INIT and status.state.terminated is not None
        if found is not None and found.devices:
            containers.append(HeldContainer(name, found.devices, status.container_id))
            if key in stale:
                failure = gpupods.REFUSED, f"{name} cannot start: {stale[key]}"
        elif before and (
            finished or (running and before.container_id in ("", status.container_id))
        ):
            containers.append(replace(before, container_id=status.container_id))
        elif finished:  # whatever it saw, it holds nothing now
            continue
        elif running:
            failure = gpupods.UNSERVED, f"{name} started while the agent was not there to serve it"
        elif found is not None:
            failure = gpupods.REFUSED, f"{name} cannot start: {found.refusal}"
        elif status.state.waiting and status.state.waiting.reason == "CreateContainerConfigError":
            failure = (
                gpupods.REFUSED,
                f"{name} cannot start: the kubelet has no cards on file for it",
            )
        else:
            waiting = True
            containers.extend([before] if before else [])
    state, message = failure or (gpupods.WAITING if waiting else gpupods.HOLDING, "")
    return GpuPod(
        namespace=pod.namespace,
        name=pod.metadata.name,
        pod_uid=pod.uid,
        node=pod.spec.node_name,
        state=state,
        message=message,
        containers=tuple(containers),
    )
