"""The container beside the agent that copies HAMi-core from HAMi's image to the node.

It is no init container, so that an image which cannot be pulled does not keep the agent down.
"""

from gpuctl.config.driver import DriverSettings
from gpuctl.objects.meta import Json

_NAME = "limit-library"
# Releases name the file libvgpu.so or libvgpu.so.VERSION; see docker/Dockerfile in
# https://github.com/Project-HAMi/HAMi. The move keeps the agent from reading half a file.
_SCRIPT = (
    "set -e /k8s-vgpu/lib/nvidia/libvgpu.so*; cp $1 /host/draft; mv /host/draft /host/libvgpu.so; "
    "exec sleep 2147483647"
)
COPIER: Json = {
    "name": _NAME,
    "command": ["sh", "-c", _SCRIPT],
    "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],  # the image asks for all
    "resources": {"requests": {"cpu": "1m", "memory": "8Mi"}},
    "securityContext": {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "runAsUser": 0,
        "seLinuxOptions": {"type": "spc_t"},  # else SELinux keeps it from any host folder
    },
    "volumeMounts": [{"name": _NAME, "mountPath": "/host"}],
}
"""All of it but the image."""


def add_copier(pod: Json, settings: DriverSettings) -> None:
    """Adds it to the spec of the agent's pod, if the library is to come from an image."""
    if settings.limit_library_image and not settings.limit_library:
        folder = {"path": settings.limit_library_copy_dir, "type": "DirectoryOrCreate"}
        pod["containers"].append(COPIER | {"image": settings.limit_library_image})
        pod["volumes"].append({"name": _NAME, "hostPath": folder})
