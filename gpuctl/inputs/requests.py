"""A pod's request, in whichever dialect it is written, as the API server would have admitted it."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuctl.core.model.constraints import Constraints, Toleration
from gpuctl.core.model.request import Request, Shape
from gpuctl.errors import InputError
from gpuctl.inputs.dump import BrokenPod, Dump
from gpuctl.objects.dialects import Context, foreign_meaning, instaslice, nvidia
from gpuctl.objects.pods import Pod
from gpuctl.objects.requests import read_request

_SYSTEM_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
# These clouds' API servers let a pod tolerate the taint that is named after a resource it asks for.
_CLOUD_LABELS = ("cloud.google.com/gke-", "eks.amazonaws.com/", "kubernetes.azure.com/")


class Requests:
    """Equal shapes and constraints are shared, which is what keeps a large dump small."""

    def __init__(self, dump: Dump, context: Context) -> None:
        self._context = context
        self._shapes: dict[Shape, Shape] = {}
        self._constraints: dict[Constraints | None, Constraints | None] = {}
        self._priorities = _priorities(dump)
        self._tolerant = any(
            label.startswith(_CLOUD_LABELS)
            for n in dump.nodes.values()
            for label in n.metadata.labels
        )
        self.unknown_classes: set[str] = set()

    def read(self, pod: Pod) -> Request:
        """Raises `InputError` with the value and the fix."""
        if isinstance(pod, BrokenPod):
            raise InputError(pod.problem)
        if not pod.spec.containers:
            raise InputError("it has no containers; add spec.containers")
        request = read_request(pod, default_count=not pod.metadata.uid)
        shape, constraints, policy = request.shape, request.constraints, request.policy
        if _may_be_foreign(pod) and (meaning := foreign_meaning(pod, self._context)):
            if shape.asks:
                raise InputError("it asks for GPUs through gpuctl and another system; keep one")
            shape = replace(shape, asks=meaning.asks, foreign=meaning.foreign, cards=meaning.cards)
            policy = policy or meaning.policy
            if constraints is not None:
                gates = tuple(gate for gate in constraints.gates if gate != instaslice.GATE)
                admitted = self._tolerant and not pod.metadata.uid
                added = (Toleration(key=nvidia.GPU, operator="Exists"),) if admitted else ()
                tolerations = constraints.tolerations + added
                constraints = replace(constraints, gates=gates, tolerations=tolerations)
        return replace(
            request,
            shape=self._shapes.setdefault(shape, shape),
            constraints=self._constraints.setdefault(constraints, constraints),
            priority=self.priority(pod),
            policy=policy,
        )

    def priority(self, pod: Pod) -> int:
        if pod.spec.priority is not None:
            return pod.spec.priority
        name = pod.spec.priority_class_name
        if name and name not in self._priorities:
            self.unknown_classes.add(name)
        return self._priorities.get(name, 0)


def _may_be_foreign(pod: Pod) -> bool:
    """A quick way past the dialects for the many pods that name none of their resources."""
    return any(key.startswith("alibabacloud.com/") for key in pod.metadata.annotations) or any(
        "/" in name and not name.startswith("gpuctl.io/")
        for _, container in pod.containers()
        for name in (*container.resources.limits, *container.resources.requests)
    )


def _priorities(dump: Dump) -> Mapping[str, int]:
    """By class; the blank name has the default. Admitted pods show their class's value."""
    found = dict(_SYSTEM_PRIORITIES)
    for pod in dump.pods.values():
        if pod.spec.priority_class_name and pod.spec.priority is not None:
            found[pod.spec.priority_class_name] = pod.spec.priority
    for name, each in dump.priority_classes.items():
        found |= dict.fromkeys((name, "") if each.global_default else (name,), each.value)
    return found
