"""A Pod as a `Request`: its GPUs, its host resources and where it may run."""

import functools

from gpuctl.core.model.booking import peak
from gpuctl.core.model.constraints import NODE_NAME_FIELD, Constraints, Requirement
from gpuctl.core.model.request import HostNeeds, Request, Role, Shape
from gpuctl.errors import InputError
from gpuctl.objects import names, quantity
from gpuctl.objects.asks import read_asks, read_card_filter, read_policy
from gpuctl.objects.pods import Pod, Resources
from gpuctl.objects.quantity import Quantity

_Amounts = tuple[tuple[str, Quantity], ...]
_NO_CONSTRAINTS = Constraints()


def read_request(pod: Pod, *, default_count: bool = False, offline: bool = True) -> Request:
    """Raises `InputError` with the container, the value and the fix; the caller names the pod.

    Only an `offline` request carries constraints, since kube-scheduler checks them for a live one.
    """
    asks = read_asks(pod, default_count=default_count)
    host = read_host_needs(pod)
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


def read_host_needs(pod: Pod) -> HostNeeds:
    """The effective request for everything that is not booked card by card."""
    spec = pod.spec
    return _host_needs(
        tuple((role, _requested(container.resources)) for role, container in pod.containers()),
        tuple(spec.resources.requests.items()) if spec.resources else (),
        tuple(spec.overhead.items()) if spec.overhead else (),
    )


def _requested(resources: Resources) -> _Amounts:
    # The API server copies limits into missing requests; a hand-written file has not been there.
    return tuple((resources.limits | resources.requests).items())


@functools.lru_cache(maxsize=8192)
def _host_needs(
    containers: tuple[tuple[Role, _Amounts], ...], pod_level: _Amounts, overhead: _Amounts
) -> HostNeeds:
    parsed = [(role, host_amounts(dict(amounts))) for role, amounts in containers]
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
    spec = pod.spec
    required = spec.affinity.node_affinity.required if spec.affinity else None
    if not (spec.node_selector or required or spec.tolerations or spec.scheduling_gates):
        return _NO_CONSTRAINTS
    terms = None
    if required is not None:
        terms = tuple(
            term.match_expressions
            + tuple(Requirement(NODE_NAME_FIELD, f.operator, f.values) for f in term.match_fields)
            for term in required.node_selector_terms
        )
    return Constraints(
        selector=tuple(sorted((spec.node_selector or {}).items())),
        affinity=terms,
        tolerations=spec.tolerations,
        gates=tuple(gate.name for gate in spec.scheduling_gates),
    )


def unmodelled_constraints(pod: Pod) -> list[str]:
    """Hard rules of the pod that kube-scheduler enforces and the allocator does not."""
    spec, affinity = pod.spec, pod.spec.affinity
    present = {
        "pod affinity": affinity and affinity.pod_affinity.required,
        "pod anti-affinity": affinity and affinity.pod_anti_affinity.required,
        "topology spread": any(
            rule.when_unsatisfiable != "ScheduleAnyway" for rule in spec.topology_spread_constraints
        ),
        "host ports": any(port.host_port for _, each in pod.containers() for port in each.ports),
        "volume claims": any(volume.persistent_volume_claim for volume in spec.volumes),
    }
    return [name for name, found in present.items() if found]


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
