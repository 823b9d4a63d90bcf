"""The ResourceClaims through which a pod gets its cards on a DRA node.

gpuctl makes one for a pod that asks with limits, and a pod's author may write others. A claim books
nothing. It is a copy of the pod's record, written so that the kubelet calls the agent and names the
pod. KEP-4381 lets a custom scheduler allocate and reserve a claim itself:
https://github.com/kubernetes/enhancements/tree/master/keps/sig-node/4381-dra-structured-parameters
"""

import re
import secrets
import uuid
from collections.abc import Iterator, Sequence

from msgspec import field

from gpuctl.core.model.booking import Grant, charges
from gpuctl.core.model.inventory import FULL_COMPUTE, Card
from gpuctl.core.model.request import Ask, Role
from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.objects.meta import Json, Object, Wire
from gpuctl.objects.pods import Pod, PodClaim
from gpuctl.objects.quantity import Quantity
from gpuctl.objects.resource_slices import API_VERSION as API_VERSION
from gpuctl.objects.resource_slices import COMPUTE, MEMORY, device_name
from gpuctl.objects.resource_slices import DRIVER as DRIVER
from gpuctl.text import quoted

OLDEST_MINOR = 34
"""The first release of Kubernetes that has `API_VERSION`."""
ENTRY = "gpuctl"
"""What the pod calls the claim, in `spec.resourceClaims`."""
NAME_PREFIX, NAME_DIGITS = "gpuctl-", 20
NAME_PATTERN = f"^{NAME_PREFIX}[0-9a-f]{{{NAME_DIGITS}}}$"
MOST_REQUESTS = 32
"""Kubernetes' limit on a claim's requests, and on its results."""

DRA, DEVICE_PLUGIN = "dra", "device-plugin"
HAND_OFFS = (DEVICE_PLUGIN, DRA)
FINALIZER = "resource.kubernetes.io/delete-protection"
"""With it, kube-controller-manager empties and releases a claim once its pod has ended."""

_NAME = re.compile(NAME_PATTERN)
_KUEUE_MANAGED = "kueue.x-k8s.io/managed"


class _Capacity(Wire):
    requests: dict[str, Quantity] = {}


class _Exactly(Wire):
    device_class_name: str = ""
    count: int = 1
    capacity: _Capacity = field(default_factory=_Capacity)


class _Request(Wire):
    name: str = ""
    exactly: _Exactly = field(default_factory=_Exactly)


class _Requests(Wire):
    requests: tuple[_Request, ...] = ()


class _Spec(Wire):
    devices: _Requests = field(default_factory=_Requests)


class _Consumer(Wire):
    name: str = ""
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
        return owners == [pod.uid] and self._classes == {DRIVER}

    @property
    def names_own_class(self) -> bool:
        return DRIVER in self._classes

    @property
    def _classes(self) -> set[str]:
        return {each.exactly.device_class_name for each in self.spec.devices.requests}

    def containers(self, pod: Pod, entry: str) -> dict[str, str]:
        """By request, the container that it serves. Raises `InputError` if it is not the pod's."""
        owners = {each.uid for each in self.metadata.owner_references if each.kind == "Pod"}
        if self._classes != {DRIVER} or owners - {pod.uid}:
            raise InputError(f"{self.metadata.name} is not this pod's claim of the class {DRIVER}")
        return containers_by_request(pod, entry, [r.name for r in self.spec.devices.requests])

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


def written_claims(pod: Pod) -> list[PodClaim]:
    """The claims of gpuctl's class that the pod's author wrote, and the webhook has read."""
    if (listed := pod.metadata.annotations.get(names.CLAIMS)) is None or not pod.names_gpuctl:
        return []
    entries = (each for each in pod.spec.resource_claims if not is_gpuctls(each))
    return [each for each in entries if each.name in listed.split(",")]


def own_claims(pod: Pod) -> dict[str, str]:
    """By entry, the claims that gpuctl serves. One that a template has yet to make has no name."""
    if not pod.spec.resource_claims:
        return {}
    if name := claim_name(pod):
        return {ENTRY: name}
    return {each.name: name_of(pod, each) for each in written_claims(pod)}


def name_of(pod: Pod, entry: PodClaim) -> str:
    made = (each for each in pod.status.resource_claim_statuses if each.name == entry.name)
    return entry.resource_claim_name or next((each.resource_claim_name for each in made), "")


def other_claims(pod: Pod) -> list[PodClaim]:
    """The pod's claims of other drivers, which only kube-scheduler can allocate."""
    own = own_claims(pod)
    return [e for e in pod.spec.resource_claims if e.name not in own and not is_gpuctls(e)]


def extended_resources(pod: Pod) -> Iterator[str]:
    """Those that are not gpuctl's. A DeviceClass may stand behind any of them."""
    for _, container in pod.containers():
        for name in (*container.resources.limits, *container.resources.requests):
            if "/" in name and not name.startswith(names.PREFIX):
                yield name


def containers_by_request(pod: Pod, entry: str, requests: Sequence[str]) -> dict[str, str]:
    """The one container that uses each request of a claim. Raises `InputError` if none, or two."""
    found = {}
    for request in requests:
        users = [
            container.name
            for _, container in pod.containers()
            if any(
                c.name == entry and c.request in ("", request) for c in container.resources.claims
            )
        ]
        if not users:
            fix = f"add {entry} to a container's resources.claims"
            raise InputError(f"no container uses its request {request}; {fix}")
        if len(users) > 1:
            raise InputError(
                f"containers {users[0]} and {users[1]} both use its request {request}, and each "
                "container has limits of its own; give each a request, and name it in that "
                "container's resources.claims"
            )
        found[request] = users[0]
    return found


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
    return (declines_claim(pod) or bool(is_final)) and not own_claims(pod)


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


def encode_claim(pod: Pod, asks: Sequence[Ask]) -> Json:
    """The claim to create, with one request for each GPU container. No class need exist."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.uid}
    requests = [{"name": ask.container, "exactly": _encode_request(ask)} for ask in asks]
    return {
        "apiVersion": API_VERSION,
        "kind": "ResourceClaim",
        "metadata": {
            "name": claim_name(pod),
            "ownerReferences": [owner | {"controller": True}],
            "finalizers": [FINALIZER],
        },
        "spec": {"devices": {"requests": requests}},
    }


def _encode_request(ask: Ask) -> Json:
    """With its size, for an autoscaler that tries the pod on other nodes."""
    request: Json = {"deviceClassName": DRIVER, "count": ask.count}
    if ask.memory_mib is not None and not (ask.exclusive or ask.mig):
        amounts = {MEMORY: f"{ask.memory_mib}Mi", COMPUTE: str(ask.compute)}
        request["capacity"] = {"requests": amounts}
    return request


def encode_results(
    pod_uid: str, node: str, grants: Sequence[Grant], cards: Sequence[Card]
) -> list[Json]:
    """A result for each grant, whose `request` is its container.

    Results add up, and gpuctl charges a pod's peak. So an init container's has only what it needs
    beyond the others.
    """
    left = {each.uuid: [each.memory_mib, each.compute] for each in charges(grants)}
    by_uuid, results = {card.uuid: card for card in cards}, []
    for number, grant in sorted(enumerate(grants), key=lambda pair: pair[1].role is Role.INIT):
        device = device_name(grant.uuid, grant.mig)
        result: Json = {"request": grant.container, "driver": DRIVER, "pool": node}
        card, rest = by_uuid.get(grant.uuid), left[grant.uuid]
        if card and not (grant.mig or card.whole_only):
            memory_mib, compute = min(grant.memory_mib, rest[0]), min(grant.compute, rest[1])
            rest[:] = rest[0] - memory_mib, rest[1] - compute
            if compute == FULL_COMPUTE:  # nobody can join it
                memory_mib = card.memory_mib
            result["shareID"] = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{pod_uid}/{number}"))
            result["consumedCapacity"] = {MEMORY: f"{memory_mib}Mi", COMPUTE: str(compute)}
        results.append(result | {"device": device})
    return results


def encode_allocation(node: str, results: Sequence[Json], *, pinned: bool) -> Json:
    """`status.allocation`. With no results the kubelet calls no driver. `pinned` names the node."""
    results = results[:MOST_REQUESTS]  # the agent serves the record, so the rest are not missed
    allocation: Json = {"devices": {"results": results} if results else {}}
    if pinned:
        here = {"key": "metadata.name", "operator": "In", "values": [node]}
        allocation["nodeSelector"] = {"nodeSelectorTerms": [{"matchFields": [here]}]}
    return allocation


def is_same_allocation(one: Json, other: Json) -> bool:
    """An API server drops the fields of a share where their feature is off."""

    def essence(allocation: Json) -> object:
        results = allocation.get("devices", {}).get("results") or ()
        devices = [(each["request"], each["pool"], each["device"]) for each in results]
        return devices, allocation.get("nodeSelector")

    return essence(one) == essence(other)


def encode_reservation(pod: Pod) -> list[Json]:
    """`status.reservedFor`."""
    return [{"resource": "pods", "name": pod.metadata.name, "uid": pod.uid}]


def new_name() -> str:
    """A claim's name. It is random, so that nobody can have made the claim before its pod."""
    return NAME_PREFIX + secrets.token_hex(NAME_DIGITS // 2)
