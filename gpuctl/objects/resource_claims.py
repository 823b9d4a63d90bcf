"""The ResourceClaim through which a pod gets its cards on a DRA node.

It books nothing. It is a copy of the pod's record, written so that the kubelet calls the agent and
names the pod. KEP-4381 lets a custom scheduler allocate and reserve a claim itself:
https://github.com/kubernetes/enhancements/tree/master/keps/sig-node/4381-dra-structured-parameters
"""

import re
import secrets
from collections.abc import Mapping, Sequence

from msgspec import field

from gpuctl.core.model.booking import Grant
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Object, Wire
from gpuctl.objects.pods import Pod, PodClaim
from gpuctl.text import quoted

API_VERSION = "resource.k8s.io/v1"
OLDEST_MINOR = 34
"""The first release of Kubernetes that has that API."""
DRIVER = names.GROUP
ENTRY = "gpuctl"
"""What the pod calls the claim, in `spec.resourceClaims`."""
NAME_PREFIX, NAME_DIGITS = "gpuctl-", 20
NAME_PATTERN = f"^{NAME_PREFIX}[0-9a-f]{{{NAME_DIGITS}}}$"
MOST_REQUESTS = 32
"""Kubernetes' limit on a claim's requests, and on its results."""

DRA, DEVICE_PLUGIN = "dra", "device-plugin"
HAND_OFFS = (DEVICE_PLUGIN, DRA)

_NAME = re.compile(NAME_PATTERN)
# With it, kube-controller-manager empties and releases the claim once its pod has ended.
_FINALIZER = "resource.kubernetes.io/delete-protection"
_KUEUE_MANAGED = "kueue.x-k8s.io/managed"


class _Exactly(Wire):
    device_class_name: str = ""


class _Request(Wire):
    name: str = ""
    exactly: _Exactly = field(default_factory=_Exactly)


class _Requests(Wire):
    requests: tuple[_Request, ...] = ()


class _Spec(Wire):
    devices: _Requests = field(default_factory=_Requests)


class _Consumer(Wire):
    uid: str = ""


class _Status(Wire):
    allocation: Json | None = None
    reserved_for: tuple[_Consumer, ...] = ()


class ResourceClaim(Object):
    """The parts of a ResourceClaim that gpuctl reads."""

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    def was_made_for(self, pod: Pod) -> bool:
        """Whether gpuctl made the claim for this pod.

        Anyone with `edit` may create a claim of any name, but may not write its status.
        """
        owners = [each.uid for each in self.metadata.owner_references if each.controller]
        classes = {each.exactly.device_class_name for each in self.spec.devices.requests}
        return owners == [pod.uid] and classes == {DRIVER}

    def is_reserved_for(self, pod: Pod) -> bool:
        return any(each.uid == pod.uid for each in self.status.reserved_for)

    @property
    def has_results(self) -> bool:
        """Whether it is allocated devices. Only then does the kubelet call the agent."""
        return bool((self.status.allocation or {}).get("devices", {}).get("results"))


def is_gpuctls(entry: PodClaim) -> bool:
    """Whether the entry names a claim that gpuctl makes, for this pod or another."""
    return bool(_NAME.match(entry.resource_claim_name))


def claim_name(pod: Pod) -> str:
    """The name of the gpuctl claim that the pod calls its own. Empty if it has none."""
    for entry in pod.spec.resource_claims:
        if entry.name == ENTRY and is_gpuctls(entry):
            return entry.resource_claim_name
    return ""


def other_claims(pod: Pod) -> list[PodClaim]:
    """The pod's claims of other drivers, which only kube-scheduler can allocate."""
    return [entry for entry in pod.spec.resource_claims if not is_gpuctls(entry)]


def declines_claim(pod: Pod) -> bool:
    """Whether the pod must be left to the device plugin. Raises `InputError` for a bad wish."""
    wish = pod.metadata.annotations.get(names.HAND_OFF)
    if wish not in (None, DEVICE_PLUGIN):
        raise InputError(
            f"annotation {names.HAND_OFF} is {quoted(str(wish))}; "
            f"write {DEVICE_PLUGIN}, or remove it to accept any node"
        )
    # Kueue never admits a plain pod that names a claim: see `GetResourceRequestsForResourceClaims`
    # in pkg/dra of https://github.com/kubernetes-sigs/kueue.
    return wish is not None or pod.metadata.labels.get(_KUEUE_MANAGED) == "true"


def lacks_claim(pod: Pod) -> bool:
    """Whether the pod has no claim and will get none. A manifest, or a replacement, gets one."""
    is_final = pod.metadata.uid and not pod.spec.node_name
    return (declines_claim(pod) or bool(is_final)) and not claim_name(pod)


def check_references(pod: Pod, gpu_containers: Sequence[str]) -> None:
    """Raise `InputError` unless each GPU container, and no other, takes its own request alone."""
    for _, container in pod.containers():
        taken = [each.request for each in container.resources.claims if each.name == ENTRY]
        expected = [container.name] if container.name in gpu_containers else []
        if taken != expected:
            raise InputError(
                f"container {container.name} does not use the claim {ENTRY} as gpuctl's webhook "
                "writes it; create the pod again without that claim"
            )


def write_references(pod: Json, name: str, gpu_containers: Sequence[str]) -> None:
    """Add the claim to a manifest that has none."""
    spec = pod["spec"]
    spec.setdefault("resourceClaims", []).append({"name": ENTRY, "resourceClaimName": name})
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        if container["name"] in gpu_containers:
            taken = container["resources"].setdefault("claims", [])
            taken.append({"name": ENTRY, "request": container["name"]})


def encode_claim(pod: Pod, counts: Mapping[str, int]) -> Json:
    """The claim to create, with one request for each container in `counts`. No class need exist."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.uid}
    requests = [
        {"name": container, "exactly": {"deviceClassName": DRIVER, "count": count}}
        for container, count in counts.items()
    ]
    return {
        "apiVersion": API_VERSION,
        "kind": "ResourceClaim",
        "metadata": {
            "name": claim_name(pod),
            "ownerReferences": [owner | {"controller": True}],
            "finalizers": [_FINALIZER],
        },
        "spec": {"devices": {"requests": requests}},
    }


def encode_allocation(node: str, grants: Sequence[Grant], *, pinned: bool) -> Json:
    """`status.allocation`. With no grants the kubelet calls no driver. `pinned` names the node."""
    results = [
        {
            "request": grant.container,
            "driver": DRIVER,
            "pool": node,
            "device": re.sub("[^a-z0-9]+", "-", grant.uuid.lower())[:63].strip("-"),
        }
        # The agent serves the record, so results that do not fit are not missed.
        for grant in grants[:MOST_REQUESTS]
    ]
    allocation: Json = {"devices": {"results": results} if results else {}}
    if pinned:
        here = {"key": "metadata.name", "operator": "In", "values": [node]}
        allocation["nodeSelector"] = {"nodeSelectorTerms": [{"matchFields": [here]}]}
    return allocation


def encode_reservation(pod: Pod) -> list[Json]:
    """`status.reservedFor`."""
    return [{"resource": "pods", "name": pod.metadata.name, "uid": pod.uid}]


def new_name() -> str:
    """A claim's name. It is random, so that nobody can have made the claim before its pod."""
    return NAME_PREFIX + secrets.token_hex(NAME_DIGITS // 2)
