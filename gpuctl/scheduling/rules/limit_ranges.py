"""LimitRanges: the defaults that a new pod gets, and the bounds that it must keep.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/plugin/pkg/admission/limitranger/admission.go
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuctl.objects.admission import Limit, LimitRange
from gpuctl.objects.pods import Container, Pod, PodSpec
from gpuctl.objects.quantity import Quantity
from gpuctl.objects.storage import Claim
from gpuctl.scheduling.rules import amounts
from gpuctl.scheduling.rules.amounts import Amounts, shown, thousandths


def with_defaults(pod: Pod, ranges: Sequence[LimitRange]) -> PodSpec:
    """Where two ranges give a default, the API server takes either, and this takes the first."""
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    for each in reversed(ranges):
        for item in each.spec.limits:
            if item.type == "Container":  # a stored range has these fallbacks written in
                limits |= item.max | item.default
                requests |= item.min | item.max | item.default | item.default_request

    def filled(container: Container) -> Container:
        own = container.resources
        resources = replace(
            own, limits=limits | own.limits, requests=requests | own.limits | own.requests
        )
        return replace(container, resources=resources)

    spec, whole = pod.spec, pod.spec.resources
    if whole and whole.limits:  # the pod's own requests are settled before the defaults arrive
        settled = amounts.of_pod(pod)[0]
        own = {name: shown(name, settled[name]) for name in ("cpu", "memory") if name in settled}
        whole = replace(whole, requests=own | whole.requests)
    return replace(
        spec,
        containers=tuple(map(filled, spec.containers)),
        init_containers=tuple(map(filled, spec.init_containers)),
        resources=whole,
    )


def breaches(pod: Pod, claims: Sequence[Claim], ranges: Sequence[LimitRange]) -> Iterator[str]:
    """Why the API server would refuse a pod that has its defaults, or the claims made for it."""
    containers = [(c.name, *amounts.of_container(c.resources)) for _, c in pod.containers()]
    for name, requests, limits in containers:
        for resource, limit in limits.items():
            if requests[resource] > limit:
                yield (
                    f"container {name} requests {shown(resource, requests[resource])} {resource}, "
                    f"and its limit, with the namespace's defaults, is {shown(resource, limit)}"
                )
    for each in ranges:
        for item in each.spec.limits:
            subjects: list[tuple[str, Amounts, Amounts]] = []
            if item.type == "Container":
                subjects = [(f"container {name}", low, high) for name, low, high in containers]
            elif item.type == "Pod":
                subjects = [("the pod", *amounts.of_pod(pod))]
            elif item.type == "PersistentVolumeClaim":
                sizes = [thousandths({"storage": claim.size}) for claim in claims]
                subjects = [("its claim", size, size) for size in sizes]
            for subject, requests, limits in subjects:
                for bound, actual in _outside(item, requests, limits):
                    yield f"{each.metadata.name} sets {bound}, and {subject} has {actual}"


def _outside(item: Limit, requests: Amounts, limits: Amounts) -> Iterator[tuple[str, str]]:
    def actual(name: str) -> str:
        return " and ".join(
            f"a {word} of {shown(name, each[name])}" if name in each else f"no {word}"
            for word, each in (("request", requests), ("limit", limits))
        )

    for name, least in thousandths(item.min).items():
        if name not in requests or min(requests[name], limits.get(name, least)) < least:
            yield f"a minimum of {shown(name, least)} {name}", actual(name)
    for name, most in thousandths(item.max).items():
        if name not in limits or max(limits[name], requests.get(name, 0)) > most:
            yield f"a maximum of {shown(name, most)} {name}", actual(name)
    for name, ratio in thousandths(item.max_limit_request_ratio).items():
        request, limit = requests.get(name, 0), limits.get(name, 0)
        if not request or not limit or limit * 1000 > ratio * request:
            yield f"a {name} limit of at most {ratio / 1000:g} times the request", actual(name)
