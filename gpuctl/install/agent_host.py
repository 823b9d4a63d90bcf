"""What the agent's pod needs of its host. The chart's `_agent_host.tpl` says the same."""

from dataclasses import dataclass

from gpuctl.config.agent import AgentSettings
from gpuctl.objects.meta import Json
from gpuctl.objects.resource_claims import DRA

# With hostPID this is the host's root, as it is now. The agent looks there for the driver, NVIDIA's
# CDI spec and the runtime's socket. Volumes could not do that: they differ from node to node, and
# one whose folder is missing on a read-only root (GKE, Talos) keeps the pod from starting.
_HOST_ROOT = "/proc/1/root"
_POD_SECRETS = "/var/run/secrets/"

# Where NVIDIA's runtime handles the agent's pod, these bring the driver's library with them.
_NVIDIA_VARIABLES = {
    "NVIDIA_VISIBLE_DEVICES": "all",
    "NVIDIA_DRIVER_CAPABILITIES": "utility",
    "NVIDIA_MIG_CONFIG_DEVICES": "all",
    "NVIDIA_MIG_MONITOR_DEVICES": "all",
}
# The same for the GPU Operator's NRI plugin, which has no runtime class. Others ignore it. See
# cmd/nvidia-ctk-installer/container/runtime/nri in https://github.com/NVIDIA/nvidia-container-toolkit.
_NRI_ANNOTATION = {"nvidia.cdi.k8s.io/container.agent": "management.nvidia.com/gpu=all"}


@dataclass(frozen=True)
class AgentHost:
    """Parts of the agent's pod template. The pod must also be privileged and have `hostPID`."""

    volumes: list[Json]
    mounts: list[Json]
    env: list[Json]
    annotations: dict[str, str]


def agent_host(settings: AgentSettings) -> AgentHost:
    """Each folder is mounted at its own path, so that a setting means the same inside and out."""
    folders = {
        "device-plugins": f"{settings.kubelet_dir}/device-plugins",
        "pod-resources": settings.pod_resources_folder,
        # Also without DRA: a node that still has it must be able to let its pods go.
        "plugins-registry": settings.plugin_registry_folder,
        "dra-plugin": settings.dra_plugin_folder,
        "state": settings.state_dir,
        "cgroups": settings.cgroup_root,
    }
    if settings.delivery in ("auto", "cdi") or settings.hand_off == DRA:
        folders["cdi"] = settings.cdi_dirs[-1]
    volumes: list[Json] = []
    mounts: list[Json] = []
    for name, path in folders.items():
        if all(path != each["mountPath"] for each in mounts):
            volumes.append({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}})
            mounts.append({"name": name, "mountPath": path})
    if (path := settings.kubelet_ca_file) and not path.startswith(_POD_SECRETS):
        volumes.append({"name": "kubelet-ca", "hostPath": {"path": path, "type": "File"}})
        mounts.append({"name": "kubelet-ca", "mountPath": path, "readOnly": True})
    host_root = _HOST_ROOT if settings.host_root == "/" else settings.host_root
    variables = _NVIDIA_VARIABLES | {"GPUCTL_HOST_ROOT": host_root}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    return AgentHost(volumes, mounts, env, dict(_NRI_ANNOTATION))
