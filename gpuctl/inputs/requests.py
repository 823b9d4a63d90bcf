"""A pod's request, in whichever dialect it is written, as the API server would have admitted it."""

import functools
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.request import Request, Shape
from gpuctl.errors import InputError
from gpuctl.inputs.dump import BrokenPod, Dump
from gpuctl.objects import names
from gpuctl.objects.dialects import Context, Meaning, foreign_meaning, instaslice, kai
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import check_volume_sizes, read_request
from gpuctl.objects.resource_claims import other_claims
from gpuctl.objects.storage import Claim

_SYSTEM_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
_MOST_REMEMBERED = 8192
_ANNOTATIONS = ("alibabacloud.com/", "run.ai/", kai.FRACTION, kai.MEMORY)


class Requests:
    """Reads a dump's requests. Equal shapes and constraints are shared, to keep it small."""

    def __init__(self, dump: Dump, context: Context) -> None:
        self._dump, self._context = dump, context
        self._shapes: dict[Shape, Shape] = {}
        self._constraints: dict[Constraints | None, Constraints | None] = {}
        self._plain: dict[bytes, Request] = {}  # by `_likeness`, of pods in no other dialect
        self._priorities = _priorities(dump)
        self.unknown_classes: set[str] = set()

    def read(self, pod: Pod) -> Request:
        """What the pod asks for. Raises `InputError` with the value and the fix."""
        return self.interpret(pod)[0]

    def interpret(self, pod: Pod) -> tuple[Request, Meaning | None]:
        """As `read`, with all that another system's dialect says of the pod."""
        if isinstance(pod, BrokenPod):
            raise InputError(pod.problem)
        if not pod.spec.containers:
            raise InputError("it has no containers; add spec.containers")
        if self._dump.unreadable and not pod.spec.node_name:
            self._check_references(pod)
        likeness = _likeness(pod)
        if (like := self._plain.get(likeness)) is not None:
            check_volume_sizes(pod)
            return replace(like, uid=pod.uid, namespace=pod.namespace, name=pod.metadata.name), None
        request = read_request(pod, default_count=not pod.metadata.uid)
        shape, constraints, policy = request.shape, request.constraints, request.policy
        is_foreign = may_be_foreign(pod)
        meaning = foreign_meaning(pod, self._context) if is_foreign else None
        if meaning and meaning.foreign:
            if shape.asks:
                raise InputError("it asks for GPUs through gpuctl and another system; keep one")
            other = tuple(each for each in shape.host.other if each[0] not in meaning.read)
            shape = Shape(
                asks=meaning.asks,
                foreign=meaning.foreign,
                cards=meaning.cards,
                host=replace(shape.host, other=other),
            )
            policy = policy or meaning.policy
            if constraints is not None and constraints.gates:
                gates = tuple(gate for gate in constraints.gates if gate != instaslice.GATE)
                constraints = replace(constraints, gates=gates)
        request = replace(
            request,
            shape=self._shapes.setdefault(shape, shape),
            constraints=self._constraints.setdefault(constraints, constraints),
            priority=self.priority(pod),
            policy=policy,
        )
        if not is_foreign and len(self._plain) < _MOST_REMEMBERED:
            self._plain[likeness] = request
        return request, meaning

    def _check_references(self, pod: Pod) -> None:
        """Refuse a pod that needs an object that had to be left out."""
        needed = [("RuntimeClass", pod.spec.runtime_class_name)]
        claims = self._dump.others.get(("", "PersistentVolumeClaim"), {})
        for volume in pod.spec.volumes:
            name = f"{pod.metadata.name}-{volume.name}" if volume.ephemeral else ""
            if volume.persistent_volume_claim:
                name = volume.persistent_volume_claim.claim_name
            key = f"{pod.namespace}/{name}"
            needed.append(("PersistentVolumeClaim", key))
            if key in claims and needed[-1] not in self._dump.unreadable:
                claim = typed(claims[key], Claim, key)
                needed.append(("PersistentVolume", claim.spec.volume_name))
                if not claim.spec.volume_name:
                    needed.append(("StorageClass", claim.class_name or ""))
        for each in needed:
            if problem := self._dump.unreadable.get(each):
                raise InputError(problem)

    def priority(self, pod: Pod) -> int:
        if pod.spec.priority is not None:
            return pod.spec.priority
        name = pod.spec.priority_class_name
        if name and name not in self._priorities:
            self.unknown_classes.add(name)
        return self._priorities.get(name, 0)


def _likeness(pod: Pod) -> bytes:
    """A key that is equal for pods that ask for the same, as replicas do."""
    status, annotations = pod.status, pod.metadata.annotations
    return msgspec.json.encode(
        (
            replace(pod.spec, node_name="", volumes=()),
            {**annotations, names.ALLOCATION: ""},
            (status.conditions, status.container_statuses, status.init_container_statuses),
            not pod.metadata.uid,
        )
    )


def may_be_foreign(pod: Pod) -> bool:
    """Whether a dialect has to read the pod. Most pods name none of their resources."""
    for key in pod.metadata.annotations:
        if key.startswith(_ANNOTATIONS):
            return True
    for container in pod.spec.containers + pod.spec.init_containers:
        if _has_foreign(*container.resources.limits, *container.resources.requests):
            return True
    return bool(pod.spec.resource_claims and other_claims(pod))


@functools.lru_cache(maxsize=1024)
def _has_foreign(*resources: str) -> bool:
    return any("/" in name and not name.startswith(names.PREFIX) for name in resources)


def _priorities(dump: Dump) -> Mapping[str, int]:
    """Each class's priority, and the default under a blank name. Admitted pods show theirs."""
    found = dict(_SYSTEM_PRIORITIES)
    for pod in dump.pods.values():
        if pod.spec.priority_class_name and pod.spec.priority is not None:
            found[pod.spec.priority_class_name] = pod.spec.priority
    for name, each in dump.priority_classes.items():
        found |= dict.fromkeys((name, "") if each.global_default else (name,), each.value)
    return found
