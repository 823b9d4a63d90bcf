"""What else on a node lays claim to its cards, and so stops an adoption or will fight it later."""

from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from gpuctl.kube.client import ApiError, Client, tolerate
from gpuctl.objects import names
from gpuctl.objects.autoscalers import cloud_gpu_label
from gpuctl.objects.dialects.nvidia import MIG_PREFIX
from gpuctl.objects.meta import Json, Object, Wire
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.operations.installed import installed_settings
from gpuctl.operations.progress import Say
from gpuctl.operations.tenants import resources_of
from gpuctl.text import listed

# NVIDIA's GPU Operator runs each of its parts on the nodes whose label for it is `true`:
# https://github.com/NVIDIA/gpu-operator/blob/main/controllers/state_manager.go
_DEVICE_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
_MIG_MANAGER = "nvidia.com/gpu.deploy.mig-manager"
_MIG_CONFIG = "nvidia.com/mig.config"
_VALIDATOR = "nvidia.com/gpu.deploy.operator-validator"
_NO_OPERATORS_PLUGIN = (
    "set devicePlugin.enabled=false in the GPU Operator's values, and if other nodes need that "
    "plugin, run it there from its own chart"
)
_NO_MIG = "all-disabled"
_UNCUT = (_NO_MIG, "all-enabled")
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
_DRA_DRIVER = "gpu.nvidia.com"
_DRA_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")  # from 1.34, 1.33, 1.32 and 1.31


class _SliceSpec(Wire):
    node_name: str = ""
    devices: tuple[Json, ...] = ()


class _ResourceSlice(Object):
    spec: _SliceSpec = field(default_factory=_SliceSpec)


class _Switch(Wire):
    enabled: bool = True


class _PolicySpec(Wire):
    device_plugin: _Switch = field(default_factory=_Switch)


class _ClusterPolicy(Object):
    spec: _PolicySpec = field(default_factory=_PolicySpec)


class Surroundings(Struct):
    """What the rest of the cluster says about the nodes that are to be adopted."""

    with_dra_driver: set[str] = set()
    operator_validates_plugin: bool = False
    ready_for_autoscaler: bool = True


async def read_surroundings(client: Client, namespace: str, warn: Say) -> Surroundings:
    """What cannot be read gets a warning, and stops nothing."""
    found = Surroundings()
    try:
        found.with_dra_driver = await _nodes_of_dra_driver(client)
    except ApiError as error:
        warn(f"cannot tell whether NVIDIA's DRA driver offers these cards too: {error}")
    try:
        found.operator_validates_plugin = await _operator_validates_plugin(client)
    except ApiError as error:
        warn(f"cannot tell whether the GPU Operator expects its own device plugin: {error}")
    with tolerate(403):
        settings = await installed_settings(client, namespace)
        found.ready_for_autoscaler = settings.ready_for_autoscaler or bool(settings.pools)
    return found


async def _nodes_of_dra_driver(client: Client) -> set[str]:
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


async def _operator_validates_plugin(client: Client) -> bool:
    """Whether the GPU Operator's validator demands `nvidia.com/gpu` of every node that it runs on.

    See `TransformValidatorComponent` in controllers/object_controls.go of the GPU Operator.
    """
    with tolerate(404):
        policies = await client.items("/apis/nvidia.com/v1/clusterpolicies", _ClusterPolicy)
        return any(each.spec.device_plugin.enabled for each in policies)
    return False


def blockers(node: NodeObject, pods: Iterable[Pod], around: Surroundings) -> Iterator[str]:
    """What must change before the node can be adopted, each with its fix."""
    offered, labels = node.status.allocatable, node.metadata.labels
    if rivals := [n for n, v in offered.items() if names.is_foreign_gpu(n) and str(v) != "0"]:
        fix = "stop that plugin on this node"
        if labels.get(_DEVICE_PLUGIN) == "true":
            fix = _NO_OPERATORS_PLUGIN
        yield f"another device plugin advertises {', '.join(rivals)}; {fix}"
    if node.metadata.name in around.with_dra_driver:
        yield (
            f"NVIDIA's DRA driver offers its cards too, in ResourceSlices of {_DRA_DRIVER}, so one "
            "card could be given out twice; keep that driver's kubelet plugin off this node"
        )
    if _has_mig_manager(labels) and labels.get(_MIG_CONFIG, _NO_MIG) != _NO_MIG:
        yield _against_mig_manager(node)
    for pod in pods:
        if held := [each for each in resources_of(pod) if names.is_foreign_gpu(each)]:
            yield f"{pod.key} holds {held[0]} and must restart"


def warnings(node: NodeObject, around: Surroundings) -> Iterator[str]:
    """What will work against gpuctl there, each with its fix."""
    labels = node.metadata.labels
    if _has_mig_manager(labels) and labels.get(_MIG_CONFIG, _NO_MIG) == _NO_MIG:
        yield _against_mig_manager(node)
    if signs := _signs_of_slices(node):
        yield (
            f"its cards seem to be cut into MIG slices in advance ({listed(signs, 3)}), and gpuctl "
            f"offers only what is uncut; set {_MIG_CONFIG}=all-enabled, or destroy the slices "
            "with `nvidia-smi mig -dci` and `nvidia-smi mig -dgi`"
        )
    if (label := cloud_gpu_label(node)) and not around.ready_for_autoscaler:
        yield (
            f"it has the label {label} and will offer no nvidia.com/gpu, so Cluster Autoscaler "
            "will take it for unready, which can halt scaling for the whole cluster; set "
            "`readyForAutoscaler: true`"
        )
    is_validated = around.operator_validates_plugin and labels.get(_VALIDATOR) == "true"
    if is_validated and labels.get(_DEVICE_PLUGIN) != "true":  # else a blocker has said so
        yield (
            "the GPU Operator's validator will fail on a node with no nvidia.com/gpu, and its "
            f"driver upgrades will then never finish; {_NO_OPERATORS_PLUGIN}"
        )


def _has_mig_manager(labels: dict[str, str]) -> bool:
    return labels.get(_MIG_MANAGER, "true" if _MIG_CONFIG in labels else "") == "true"


def _against_mig_manager(node: NodeObject) -> str:
    return (
        f"NVIDIA's MIG manager will destroy gpuctl's slices when it next applies {_MIG_CONFIG}; "
        "once the cards are in the mode that you want, run "
        f"`kubectl label node {node.metadata.name} {_MIG_MANAGER}=false --overwrite`"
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
