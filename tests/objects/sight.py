"""Pods that could see cards which they have not booked, and pods that rightly see some."""

import copy
from typing import NamedTuple

from tests.testbed import specs

DEVICES = "NVIDIA_VISIBLE_DEVICES"
_ALL = {"env": [{"name": DEVICES, "value": "all"}]}
_VOID = {"env": [{"name": DEVICES, "value": "void"}]}
_REFERENCE = {
    "env": [{"name": DEVICES, "valueFrom": {"configMapKeyRef": {"key": "k", "name": "n"}}}]
}
_HOST_PATH = {"volumes": [{"name": "v", "hostPath": {"path": "/dev/null"}}]}
_MOUNT = {"volumeMounts": [{"name": "v", "mountPath": "/var/run//nvidia-container-devices/all"}]}
_OWNER = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}
_DAEMON = {"ownerReferences": [_OWNER]}
_FRACTION = {"annotations": {"gpu-fraction": "0.5"}}
_KAI = {"schedulerName": "kai-scheduler"}


def _asking(resource, amount="1", name="main", **fields):
    return specs.container(name, gpu=None, **fields) | {"resources": {"limits": {resource: amount}}}


def _plain(name="main", **fields):
    return specs.container(name, gpu=None, **fields)


class Case(NamedTuple):
    containers: list
    refused: bool = False
    """By the admission policy, if no webhook has changed it."""
    hidden: tuple = ()
    """The containers in which the webhook sets the variable."""
    metadata: dict | None = None
    spec: dict | None = None


_GPU = specs.container()
CASES = {
    "no GPU": Case([_plain()], hidden=("main",)),
    "the variable": Case([_plain(**_ALL)], True),
    "the variable, by reference": Case([_plain(**_REFERENCE)], True),
    "the variable, twice": Case([_plain(env=_VOID["env"] + _ALL["env"])], True),
    "the variable, hiding": Case([_plain(**_VOID)]),
    "an init container": Case([_GPU], True, spec={"initContainers": [_plain("init", **_ALL)]}),
    "a sidecar": Case([_GPU, _plain("side")], True, ("side",)),
    "a sidecar with a NIC's claim": Case(
        [_GPU, _plain("side") | {"resources": {"claims": [{"name": "nic"}]}}],
        True,
        ("side",),
        spec={"resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}]},
    ),
    "a sidecar with a made-up GPU": Case([_GPU, _asking("a.io/gpu", name="side")], True, ("side",)),
    "a mount": Case([_plain(**_MOUNT, **_VOID)], True, spec=_HOST_PATH),
    "a mount beside a booking": Case([specs.container(**_MOUNT)], True, spec=_HOST_PATH),
    "an annotation for the NRI plugin": Case(
        [specs.container(gpu=None, **_VOID)],
        True,
        metadata={"annotations": {"nvidia.cdi.k8s.io/container.main": "gpuctl.io/gpu=GPU-1"}},
    ),
    "an annotation for the runtime": Case(
        [_GPU], True, metadata={"annotations": {"cdi.k8s.io/a": "nvidia.com/gpu=all"}}
    ),
    "an annotation for another device": Case(
        [_GPU], metadata={"annotations": {"cdi.k8s.io/a": "example.com/nic=0"}}
    ),
    "NVIDIA's plugin": Case([_asking("nvidia.com/gpu", **_ALL), _plain("side")], hidden=("side",)),
    "a renamed resource": Case([_asking("nvidia.com/a100")]),
    "Volcano's": Case([_asking("volcano.sh/vgpu-number")]),
    "none of NVIDIA's": Case([_asking("nvidia.com/gpu", "0", **_ALL)], True),
    "a NIC": Case([_asking("nvidia.com/hostdev", **_ALL)], True),
    "another vendor's GPU": Case([_asking("gpu.intel.com/i915")], hidden=("main",)),
    "KAI's fraction": Case([_plain(**_REFERENCE)], metadata=_FRACTION, spec=_KAI),
    "KAI's annotation alone": Case([_plain(**_ALL)], True, metadata=_FRACTION),
    "an exporter": Case([_plain(**_ALL)], metadata=_DAEMON, spec=_HOST_PATH),
    "a DaemonSet with no host path": Case([_plain(**_ALL)], True, metadata=_DAEMON),
    "a host path with no DaemonSet": Case([_plain(**_ALL)], True, spec=_HOST_PATH),
}


def sighted(name):
    """That case's pod."""
    case = copy.deepcopy(CASES[name])
    pod = specs.pod("p", *case.containers, schedulerName="default-scheduler")
    pod["metadata"] |= case.metadata or {}
    pod["spec"] |= case.spec or {}
    return pod
