"""What Karpenter's NodePools let a plan buy.

https://karpenter.sh/docs/concepts/nodepools/
"""

from collections.abc import Iterable

from gpuctl.core.model.constraints import Requirement
from gpuctl.errors import InputError
from gpuctl.objects import quantity
from gpuctl.objects.meta import Loose, Wire, typed
from gpuctl.objects.quantity import Quantity
from gpuctl.planner.machines import KARPENTER_POOL, Machine

_CAPACITY_TYPE = "karpenter.sh/capacity-type"


class _NodeSpec(Wire):
    requirements: tuple[Requirement, ...] = ()


class _Template(Wire):
    spec: _NodeSpec | None = None


class _Spec(Wire):
    limits: dict[str, Quantity] = {}
    template: _Template | None = None


class NodePools:
    def __init__(self, objects: Iterable[Loose]) -> None:
        self.limits: dict[str, dict[str, float]] = {}
        """By pool and resource."""
        self._requirements: dict[str, tuple[Requirement, ...]] = {}
        for each in objects:
            name = each.metadata.name
            spec = typed(each.spec, _Spec, f"NodePool {name}")
            try:
                self.limits[name] = {
                    k: float(quantity.unbounded(v)) for k, v in spec.limits.items()
                }
            except InputError as error:
                raise InputError(f"NodePool {name}, limits: {error}") from error
            if spec.template and spec.template.spec:
                self._requirements[name] = spec.template.spec.requirements

    def would_launch(self, machine: Machine) -> bool:
        """Whether its pool allows it. A label that the machine is not known to have bars it."""
        labels = {_CAPACITY_TYPE: "on-demand"} | machine.node.labels
        required = self._requirements.get(labels.get(KARPENTER_POOL, ""), ())
        if machine.like:  # all else is as on a node that the pool has launched
            required = tuple(each for each in required if each.key == _CAPACITY_TYPE)
        return all(each.accepts(labels.get(each.key)) for each in required)
