"""A Pod as a `Request`: its GPUs, its host resources and where it may run."""

import functools

from gpuctl.core.model.booking import peak
from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.request import HostNeeds, Request, Role, Shape
from gpuctl.errors import InputError
from gpuctl.objects import names, quantity
from gpuctl.objects.asks import read_asks, read_card_filter, read_policy
from gpuctl.objects.pods import Pod, Resources
from gpuctl.objects.quantity import Quantity

_Amounts = tuple[tuple[str, Quantity], ...]
_NO_CONSTRAINTS = Constraints()


def read_request(pod: Pod, *, default_count: bool = False, offline: bool = True) -> Request:
    """What a pod asks for.

    Raises `InputError` with the container, the value and the fix; the caller names the pod.

    Only an `offline` request carries constraints, since kube-scheduler checks them for a live one.
    """
    asks = read_asks(pod, default_count=default_count)
    host = read_host_needs(pod)
    check_volume_sizes(pod)
    return Request(
        uid=pod.uid,
        namespace=pod.namespace,
        name=pod.metadata.name,
        shape=Shape(asks=asks, cards=read_card_filter(pod), host=host)
        if asks
        else Shape(host=host),
        constraints=read_constraints(pod) if offline else None,
        priority=pod.spec.priority or 0,
        policy=read_policy(pod),
    )


def check_volume_sizes(pod: Pod) -> None:
    """Refuse a bad size in a claim that is made for the pod, before a decision meets it."""
    for volume in pod.spec.volumes:
        source = volume.persistent_volume_claim
        template = source.template if source else None
        if volume.ephemeral:
            template = volume.ephemeral.volume_claim_template
        if template:
            try:
                quantity.unbounded(template.size)
            except InputError as error:
                raise InputError(f"volume {volume.name}: {error}") from error


def read_host_needs(pod: Pod) -> HostNeeds:
    """The effective request for everything that is not booked card by card.

    https://github.com/kubernetes/component-helpers/blob/v0.34.1/resource/helpers.go
    """
    spec, status = pod.spec, pod.status
    containers = [(role, _requested(each.resources)) for role, each in pod.containers()]
    for each in status.container_statuses + status.init_container_statuses:
        if each.resources is not None:
            containers = _during_resize(pod, containers)
            break
    return _host_needs(
        tuple(containers),
        tuple(pod_level_requests(pod).items()) if spec.resources else (),
        tuple(spec.overhead.items()) if spec.overhead else (),
    )


def _requested(resources: Resources) -> _Amounts:
    # The API server copies limits into missing requests; a hand-written file has not been there.
    return tuple((resources.limits | resources.requests).items())


def _during_resize(pod: Pod, written: list[tuple[Role, _Amounts]]) -> list[tuple[Role, _Amounts]]:
    """The containers' amounts during a resize: the most of what each asks, was allotted and has.

    What it asks for does not count if the node can never give it. Where the three differ, a
    resource is listed several times.
    """
    status, infeasible = pod.status, False
    for condition in status.conditions:
        if condition.type == "PodResizePending":
            infeasible = condition.reason == "Infeasible"
    by_name = {
        each.name: each for each in status.container_statuses + status.init_container_statuses
    }
    held = []
    for (role, container), (_, amounts) in zip(pod.containers(), written, strict=True):
        now = by_name.get(container.name)
        if now is not None and now.resources is not None and role is not Role.INIT:
            allotted = now.allocated_resources or now.resources.requests
            if infeasible or not container.resources.requests == now.resources.requests == allotted:
                actual = (*now.resources.requests.items(), *allotted.items())
                amounts = actual if infeasible else amounts + actual
        held.append((role, amounts))
    return held


def pod_level_requests(pod: Pod) -> dict[str, Quantity]:
    """The requests of the pod as a whole, which replace the sums over its containers.

    The API server fills a missing one from the pod's limit, unless a container asks for that
    resource (`defaultPodRequests` in
    https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/apis/core/v1/defaults.go).
    """
    if pod.spec.resources is None:
        return {}
    asked = {name for _, each in pod.containers() for name, _ in _requested(each.resources)}
    limits = {
        name: value
        for name, value in pod.spec.resources.limits.items()
        if name not in asked or name.startswith("hugepages-")
    }
    return limits | pod.spec.resources.requests


def _largest(amounts: _Amounts) -> dict[str, int]:
    largest: dict[str, int] = {}
    for written, value in amounts:
        for name, amount in host_amounts({written: value}).items():
            largest[name] = max(amount, largest.get(name, 0))
    return largest


@functools.lru_cache(maxsize=8192)
def _host_needs(
    containers: tuple[tuple[Role, _Amounts], ...], pod_level: _Amounts, overhead: _Amounts
) -> HostNeeds:
    parsed = [(role, _largest(amounts)) for role, amounts in containers]
    totals = {
        name: peak([(role, amounts.get(name, 0)) for role, amounts in parsed])
        for name in {name for _, amounts in parsed for name in amounts}
    }
    totals |= host_amounts(dict(pod_level))
    for name, amount in host_amounts(dict(overhead)).items():
        totals[name] = totals.get(name, 0) + amount
    for name, amount in totals.items():
        if amount > quantity.LARGEST:
            raise InputError(f"{name} adds up to more than can be meant; check its unit")
    cpu_milli, memory_bytes = totals.pop("cpu", 0), totals.pop("memory", 0)
    return HostNeeds(cpu_milli, memory_bytes, tuple(sorted(i for i in totals.items() if i[1])))


def host_amounts(resources: dict[str, Quantity]) -> dict[str, int]:
    """Everything but GPUs, as integers: millicores for `cpu`, else the resource's own unit."""
    amounts = {}
    for name, value in resources.items():
        if not name.startswith(names.GPU_RESOURCE_PREFIXES):
            try:
                amounts[name] = quantity.rounded_up(value, 1000 if name == "cpu" else 1)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
    return amounts


def read_constraints(pod: Pod) -> Constraints:
    """The rules that depend on a node alone, and the scheduling gates that are not gpuctl's."""
    spec = pod.spec
    required = spec.affinity.node_affinity.required if spec.affinity else None
    if not (spec.node_selector or required or spec.tolerations or spec.scheduling_gates):
        return _NO_CONSTRAINTS
    return Constraints(
        selector=tuple(sorted((spec.node_selector or {}).items())),
        affinity=None if required is None else required.terms(),
        tolerations=spec.tolerations,
        gates=tuple(g.name for g in spec.scheduling_gates if g.name != names.BACKLOG_GATE),
    )


def has_soft_preferences(pod: Pod) -> bool:
    """Whether the pod asks kube-scheduler to weigh nodes, which it can do only if shown several."""
    affinity = pod.spec.affinity
    if affinity and (
        affinity.node_affinity.preferred
        or affinity.pod_affinity.preferred
        or affinity.pod_anti_affinity.preferred
    ):
        return True
    rules = pod.spec.topology_spread_constraints
    return any(rule.when_unsatisfiable == "ScheduleAnyway" for rule in rules)
