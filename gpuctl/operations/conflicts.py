"""What else on a node lays claim to its cards, and so stops an adoption or will fight it later."""

from collections.abc import Iterable, Iterator

from msgspec import field

from gpuctl.kube.client import Client, tolerate
from gpuctl.objects import names
from gpuctl.objects.autoscalers import INERT_GPU, cloud_gpu_label
from gpuctl.objects.dialects.nvidia import MIG_PREFIX
from gpuctl.objects.meta import Json, Object, Wire
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.objects.ties import own_marks
from gpuctl.operations.tenants import resources_of
from gpuctl.text import listed

# NVIDIA's GPU Operator runs each of its parts on the nodes whose label for it is `true`:
# https://github.com/NVIDIA/gpu-operator/blob/main/controllers/state_manager.go
_DEVICE_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
_MIG_MANAGER = "nvidia.com/gpu.deploy.mig-manager"
_MIG_CONFIG = "nvidia.com/mig.config"
_UNCUT = ("all-disabled", "all-enabled")
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
_DRA_DRIVER = "gpu.nvidia.com"
_DRA_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")  # from 1.34, 1.33, 1.32 and 1.31


class _SliceSpec(Wire):
    node_name: str = ""
    devices: tuple[Json, ...] = ()


class _ResourceSlice(Object):
    spec: _SliceSpec = field(default_factory=_SliceSpec)


async def nodes_of_dra_driver(client: Client) -> set[str]:
    """Where NVIDIA's DRA driver offers cards. It need not show in a node's allocatable."""
    for version in _DRA_VERSIONS:
        with tolerate(404):
            slices = await client.items(
                f"/apis/resource.k8s.io/{version}/resourceslices",
                _ResourceSlice,
                {"fieldSelector": f"spec.driver={_DRA_DRIVER}"},
            )
            return {each.spec.node_name for each in slices if each.spec.devices}
    return set()


def blockers(node: NodeObject, pods: Iterable[Pod]) -> Iterator[str]:
    """What must change before the node can be adopted, each with its fix."""
    offered = node.status.allocatable
    if rivals := [n for n, v in offered.items() if names.is_foreign_gpu(n) and str(v) != "0"]:
        fix = "stop that plugin on this node"
        if node.metadata.labels.get(_DEVICE_PLUGIN) == "true":
            fix = _switch_off(node, _DEVICE_PLUGIN)
        yield f"another device plugin advertises {', '.join(rivals)}; {fix}"
    for pod in pods:
        if held := [each for each in resources_of(pod) if names.is_foreign_gpu(each)]:
            yield f"{pod.key} holds {held[0]} and must restart"


def warnings(node: NodeObject, *, has_dra_driver: bool) -> Iterator[str]:
    """What will work against gpuctl there, each with its fix."""
    labels = node.metadata.labels
    if labels.get(_MIG_MANAGER, "true" if _MIG_CONFIG in labels else "") == "true":
        yield (
            "NVIDIA's MIG manager will destroy gpuctl's slices when it next applies "
            f"{_MIG_CONFIG}; once the cards are in the mode that you want, "
            + _switch_off(node, _MIG_MANAGER)
        )
    if signs := _signs_of_slices(node):
        yield (
            f"its cards seem to be cut into MIG slices in advance ({listed(signs, 3)}), and gpuctl "
            f"offers only what is uncut; set {_MIG_CONFIG}=all-enabled, or destroy the slices "
            "with `nvidia-smi mig -dci` and `nvidia-smi mig -dgi`"
        )
    if (label := cloud_gpu_label(node)) and INERT_GPU not in own_marks(node.metadata.annotations):
        yield (
            f"it has the label {label} and will offer no nvidia.com/gpu, so Cluster Autoscaler "
            "will take it for unready, which can halt scaling for the whole cluster; set "
            "`readyForAutoscaler: true`, unless `pools` is set"
        )
    if has_dra_driver:
        yield (
            f"NVIDIA's DRA driver offers its cards too, in ResourceSlices of {_DRA_DRIVER}, so one "
            "card could be given out twice; keep that driver's kubelet plugin off this node"
        )


def _signs_of_slices(node: NodeObject) -> list[str]:
    labels = node.metadata.labels
    if labels.get(_MIG_CONFIG) in _UNCUT:  # the other labels outlast the slices
        return []
    return [
        f"{key}={value}"
        for key, value in sorted({**labels, **node.status.capacity}.items())
        if key in (_MIG_CONFIG, _GKE_PARTITION)
        or (key == "nvidia.com/gpu.product" and "-MIG-" in str(value))
        or (key.startswith(MIG_PREFIX) and _is_count(key, labels) and str(value) != "0")
    ]


def _is_count(key: str, labels: dict[str, str]) -> bool:
    return key not in labels or key.endswith(".count")


def _switch_off(node: NodeObject, label: str) -> str:
    return f"run `kubectl label node {node.metadata.name} {label}=false --overwrite`"
