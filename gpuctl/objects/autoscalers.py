"""What gpuctl writes for Cluster Autoscaler and Karpenter, neither of which knows of cards.

https://github.com/kubernetes/autoscaler/blob/master/cluster-autoscaler/FAQ.md
https://karpenter.sh/docs/concepts/disruption/#controls
"""

import msgspec

from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.nodes import HOSTNAME, NodeObject
from gpuctl.objects.own_pods import made_harmless
from gpuctl.objects.pools import Pool

ZONE = "topology.kubernetes.io/zone"
PLACEHOLDER_ZONE = f"{names.PREFIX}placeholder-zone"
STARTUP_TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/gpuctl"
KARPENTER_POOL = "karpenter.sh/nodepool"
KEEP_NODE = {
    "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
    "karpenter.sh/do-not-disrupt": "true",
}
NO_SCALE_UP = {"cluster-autoscaler.kubernetes.io/pod-scale-up-delay": "87600h"}
"""On a GPU pod. By a node's totals, Cluster Autoscaler would buy too much or too little for it."""

# Cluster Autoscaler takes a node for unready if it has its cloud's GPU label and none of these.
# https://github.com/kubernetes/autoscaler/blob/master/cluster-autoscaler/processors/customresources/gpu_processor.go
_CLOUD_GPU_LABELS = (
    "cloud.google.com/gke-accelerator",
    "kubernetes.azure.com/accelerator",
    "k8s.amazonaws.com/accelerator",
)
INERT_GPU = "microsoft.com/directx"
"""The one of them that no Linux pod asks for. `nvidia.com/gpu` would let unbooked pods in."""
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "habana.ai/gaudi", "gpu.intel.com/xe", INERT_GPU)


def cloud_gpu_label(node: NodeObject) -> str | None:
    return next((key for key in _CLOUD_GPU_LABELS if key in node.metadata.labels), None)


def shows_gpus(node: NodeObject) -> bool:
    """Whether Cluster Autoscaler sees any on it."""
    return any(str(node.status.allocatable.get(name, 0)) != "0" for name in _GPU_RESOURCES)


def placeholder(name: str, pool: Pool, zone: str, image: str, tolerated: tuple[str, ...]) -> Json:
    """A pod that needs a node of the pool on which there is no tenant and no other placeholder.

    It asks for nothing. Cluster Autoscaler packs the waiting GPU pods onto a coming node before it
    looks at their annotations, and a placeholder with requests would then buy a second node.
    """
    labels = {names.PLACEHOLDER: pool.name, names.TENANT: "true"}
    apart = {
        "labelSelector": {"matchExpressions": [{"key": names.TENANT, "operator": "Exists"}]},
        "namespaceSelector": {},
        "topologyKey": HOSTNAME,
    }
    tolerations = [
        *({k: v for k, v in each.items() if v} for each in msgspec.to_builtins(pool.tolerations)),
        *({"key": key, "operator": "Exists"} for key in (STARTUP_TAINT, *tolerated)),
    ]
    spec = {
        "nodeSelector": pool.selector | ({ZONE: zone} if zone else {}),
        "tolerations": tolerations,
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        },
        "containers": [{"name": "pause", "image": image}],
    }
    metadata = {"name": name, "labels": labels | ({PLACEHOLDER_ZONE: zone} if zone else {})}
    return made_harmless({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
