"""Which containers could see a node's cards with no booking, and hiding the cards from them.

NVIDIA's runtime gives a container the cards that a variable, a mount or an annotation names: see
`VisibleDevices` in internal/config/image/cuda_image.go, and the NRI plugin, of
https://github.com/NVIDIA/nvidia-container-toolkit. CUDA's images set the variable to `all`.

`install/card_guard.py` has the same rules in CEL, so the patterns here must also suit RE2.
"""

import re
from collections.abc import Container, Iterator

from msgspec import field

from gpuctl.errors import InputError
from gpuctl.objects import names, variables
from gpuctl.objects.meta import Json, Object, Wire, typed
from gpuctl.objects.pods import Named, Resources
from gpuctl.text import quoted

SYSTEM_NAMESPACES = ("kube-system", "gpu-operator", "nvidia-gpu-operator")
HIDING_VALUES = ("", "none", variables.NO_DEVICES)
MOUNT_FOLDER = "nvidia-container-devices"
CDI_KEY = "^([a-z0-9.-]+[.])?cdi[.]k8s[.]io/|^cdi-devices[.]"
CDI_VALUE = "nvidia[.]com/|gpuctl[.]io/"
GPU_RESOURCE = "(?i)gpu|vcuda|^nvidia[.]com/|^instaslice[.]|^mig[.]das[.]com/"
NOT_ANOTHERS_GPU = (
    "^gpuctl[.]io/|^nvidia[.]com/(hostdev|mlnx|priority|rdma|roce|sriov)|(amd|intel)[.]com/"
)
KAI_ANNOTATIONS = ("gpu-fraction", "gpu-memory")
KAI_SCHEDULERS = ("kai-scheduler", "runai-scheduler")
MIRROR = "kubernetes.io/config.mirror"


class _Variable(Named):
    value: str = ""
    value_from: Json | None = None


class _Mount(Wire):
    mount_path: str = ""


class _Container(Named):
    resources: Resources = field(default_factory=Resources)
    env: tuple[_Variable, ...] = ()
    volume_mounts: tuple[_Mount, ...] = ()

    def limits(self) -> list[str]:
        return [name for name, amount in self.resources.limits.items() if str(amount) != "0"]

    def devices(self) -> list[_Variable]:
        return [each for each in self.env if each.name == variables.DEVICES]


class _Volume(Wire):
    host_path: Json | None = None


class _Spec(Wire):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    ephemeral_containers: tuple[_Container, ...] = ()
    volumes: tuple[_Volume, ...] = ()
    node_name: str = ""
    scheduler_name: str = ""


class GuardedPod(Object):
    """The parts of a Pod that decide which cards it sees."""

    spec: _Spec = field(default_factory=_Spec)

    def containers(self) -> tuple[_Container, ...]:
        spec = self.spec
        return (*spec.init_containers, *spec.containers, *spec.ephemeral_containers)


def is_exempt(pod: GuardedPod, offered: Container[str] | None) -> bool:
    """Whether the whole pod keeps its sight. `offered` is as in `unbooked`."""
    metadata, spec = pod.metadata, pod.spec
    # Whoever may mount a host path has the node anyway.
    is_daemon = any(each.kind == "DaemonSet" for each in metadata.owner_references)
    if MIRROR in metadata.annotations or (is_daemon and any(v.host_path for v in spec.volumes)):
        return True
    is_kais = spec.scheduler_name in KAI_SCHEDULERS
    has_fraction = any(key in metadata.annotations for key in KAI_ANNOTATIONS)
    return is_kais and has_fraction and (offered is None or "nvidia.com/gpu" in offered)


def unbooked(pod: GuardedPod, offered: Container[str] | None) -> list[_Container]:
    """The containers that ask for no GPU, of gpuctl or of another system.

    For a pod that names one of gpuctl's nodes, `offered` has that node's resources. A kubelet
    admits a pod that asks for a resource which its node lacks, and hands it nothing.
    """
    others = [each for each in pod.containers() if names.GPU not in each.limits()]
    if len(others) < len(pod.containers()):  # it runs on gpuctl's cards, and so on no others
        return others

    def is_anothers(resource: str) -> bool:
        is_gpu = re.search(GPU_RESOURCE, resource) and not re.search(NOT_ANOTHERS_GPU, resource)
        return bool(is_gpu) and (offered is None or resource in offered)

    return [each for each in others if not any(map(is_anothers, each.limits()))]


def requests_for_cards(pod: GuardedPod, offered: Container[str] | None) -> Iterator[str]:
    """In words, each way in which the pod's own manifest asks for cards that it has not booked."""
    for key, value in pod.metadata.annotations.items():
        if re.search(CDI_KEY, key) and re.search(CDI_VALUE, value):
            yield f"the annotation {key} names a GPU"
    for container in pod.containers():
        if any(MOUNT_FOLDER in each.mount_path for each in container.volume_mounts):
            yield f"container {container.name} has a mount under {MOUNT_FOLDER}"
    for container in unbooked(pod, offered):
        yield from _variable_requests(container)


def left_to_image(pod: GuardedPod, offered: Container[str] | None) -> list[str]:
    """The unbooked containers whose image, or `envFrom`, decides whether they see the cards."""
    return [each.name for each in unbooked(pod, offered) if not each.devices()]


def hide(pod: Json, earlier: Json | None, offered: Container[str] | None) -> None:
    """Edit a pod at admission. Raises `InputError` if a container asks for cards by the variable.

    `earlier` is the pod as it is stored, when ephemeral containers are added to it.
    """
    parsed = typed(pod, GuardedPod, "the pod")
    fixed = {each.name for each in typed(earlier or {}, GuardedPod, "the pod").containers()}
    if is_exempt(parsed, offered):
        return
    new = [each for each in unbooked(parsed, offered) if each.name not in fixed]
    for container in new:
        for request in _variable_requests(container):
            raise InputError(f"{request} but asks for no GPU; remove it, or add {names.GPU}: 1")
    unset = {each.name for each in new if not each.devices()}
    for kind in ("initContainers", "containers", "ephemeralContainers"):
        for raw in pod["spec"].get(kind) or ():
            if raw["name"] in unset:
                hiding = {"name": variables.DEVICES, "value": variables.NO_DEVICES}
                raw["env"] = [*(raw.get("env") or ()), hiding]


def _variable_requests(container: _Container) -> Iterator[str]:
    for each in container.devices():
        if each.value_from is not None or each.value not in HIDING_VALUES:
            value = "a reference" if each.value_from is not None else quoted(each.value)
            yield f"container {container.name} sets {variables.DEVICES} to {value}"
