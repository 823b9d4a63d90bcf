"""Whether a node's device plugin fails a container that asks for several replicas of a card.

kube-scheduler binds such a pod, since the node has that many units. The kubelet then fails it.

https://github.com/NVIDIA/k8s-device-plugin/blob/main/internal/rm/rm.go
https://github.com/GoogleCloudPlatform/container-engine-accelerators/blob/master/pkg/gpu/nvidia/gpusharing/gpusharing.go
"""

from gpuctl.core.model.constraints import check
from gpuctl.core.model.inventory import Node
from gpuctl.core.model.refusal import Code
from gpuctl.objects.dialects.base import Context
from gpuctl.objects.meta import Wire
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_constraints

SETTINGS = ("nvidia.com", "device plugin settings")
"""Where a `Context` has the `sharing` section of each file in the ConfigMap of NVIDIA's plugin."""

STRATEGY, _GKE_STRATEGY = (
    "nvidia.com/gpu.sharing-strategy",
    "cloud.google.com/gke-gpu-sharing-strategy",
)
_UNSURE = "nodes that may limit replicas"
_CHOSEN_FILE = "nvidia.com/device-plugin.config"


class _Replication(Wire):
    fail_requests_greater_than_one: bool | None = None


class _Sharing(Wire):
    time_slicing: _Replication | None = None
    mps: _Replication | None = None


def read_settings(context: Context) -> dict[str, _Sharing]:
    """The plugin's settings, by the name of their file."""
    return context.once(SETTINGS[1], lambda each: each.read(*SETTINGS, _Sharing))


def is_mps(node: Node) -> bool:
    return "mps" in (node.labels.get(_GKE_STRATEGY, "").lower(), node.labels.get(STRATEGY))


def allows_several(node: Node, context: Context) -> bool | None:
    """Whether a container may have several replicas there. None if the input does not tell."""
    if node.labels.get(_GKE_STRATEGY):
        return is_mps(node) and len(node.cards) == 1 and not node.cards[0].mig
    files = read_settings(context)
    if chosen := node.labels.get(_CHOSEN_FILE):
        files = {chosen: files[chosen]} if chosen in files else {}
    sections = (each.mps if is_mps(node) else each.time_slicing for each in files.values())
    fails = {each.fail_requests_greater_than_one for each in sections if each}
    if is_mps(node):  # which fails them unless it is told not to
        return fails == {False}
    return not any(fails) if len(set(map(bool, fails))) == 1 else None


def note_unsure(node: Node, context: Context) -> None:
    """Remember a node of which `allows_several` cannot tell."""
    context.memo.setdefault(_UNSURE, []).append(node)


def warn_if_unsure(pod: Pod, context: Context) -> None:
    """Warn if a waiting pod that asks for several GPUs may be sent to such a node."""
    if not (nodes := context.memo.get(_UNSURE)):
        return
    tried = context.memo.setdefault(f"{_UNSURE}, tried", set())
    if (constraints := read_constraints(pod)) not in tried:
        tried.add(constraints)
        if any(check(constraints, node)[0] is Code.FITS for node in nodes):
            context.warnings.append(
                f"{pod.key}: on a time-sliced node, a request for several GPUs fails if NVIDIA's "
                "device plugin has failRequestsGreaterThanOne; add the plugin's ConfigMap"
            )
