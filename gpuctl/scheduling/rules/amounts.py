"""A pod's requests and limits as admission adds them up, GPUs included.

https://github.com/kubernetes/component-helpers/blob/v0.34.1/resource/helpers.go
"""

from collections.abc import Mapping

from gpuctl.core.model.booking import peak
from gpuctl.core.model.request import Role
from gpuctl.objects.pods import Pod, Resources
from gpuctl.objects.quantity import Quantity, unbounded
from gpuctl.objects.requests import pod_level_requests

Amounts = dict[str, int]
"""In thousandths of each resource's unit, the precision at which admission compares them."""
ONE = 1000


def thousandths(written: Mapping[str, Quantity]) -> Amounts:
    exact = ((name, unbounded(value)) for name, value in written.items())
    return {name: -(-1000 * each.numerator // each.denominator) for name, each in exact}


def shown(name: str, amount: int) -> str:
    """An amount as people write it: ``250m``, ``4``, ``8Gi``."""
    if amount % 1000:
        return f"{amount}m"
    amount //= 1000
    if amount and any(word in name for word in ("memory", "storage", "hugepages")):
        for power, suffix in ((40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")):
            if amount % 2**power == 0:
                return f"{amount >> power}{suffix}"
    return str(amount)


def of_container(resources: Resources) -> tuple[Amounts, Amounts]:
    """Requests and limits. A missing request is the limit."""
    return thousandths(resources.limits | resources.requests), thousandths(resources.limits)


def of_pod(pod: Pod) -> tuple[Amounts, Amounts]:
    """Requests and limits, without the runtime's overhead."""
    containers = [(role, of_container(each.resources)) for role, each in pod.containers()]
    requests = _peaks([(role, amounts) for role, (amounts, _) in containers])
    limits = _peaks([(role, amounts) for role, (_, amounts) in containers])
    if pod.spec.resources:
        requests |= thousandths(pod_level_requests(pod))
        limits |= thousandths(pod.spec.resources.limits)
    return requests, limits


def _peaks(containers: list[tuple[Role, Amounts]]) -> Amounts:
    names = {name for _, amounts in containers for name in amounts}
    return {name: peak([(role, each.get(name, 0)) for role, each in containers]) for name in names}


def is_extended(resource: str) -> bool:
    """Whether a resource is not one of Kubernetes' own."""
    return "/" in resource and "kubernetes.io/" not in resource
