"""PodDisruptionBudgets."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import field

from gpuctl.core.model.constraints import Requirement
from gpuctl.objects.meta import Object, Wire


class _Selector(Wire):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


class _Spec(Wire):
    selector: _Selector | None = None


class _Status(Wire):
    disruptions_allowed: int = 0


class Budget(Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    def covers(self, namespace: str, labels: Mapping[str, str]) -> bool:
        """An empty selector covers the whole namespace, and a missing one nothing."""
        selector = self.spec.selector
        return (
            selector is not None
            and namespace == (self.metadata.namespace or "default")
            and selector.match_labels.items() <= labels.items()
            and all(rule.accepts(labels.get(rule.key)) for rule in selector.match_expressions)
        )


def violations(budgets: Iterable[Budget], pods: Sequence[tuple[str, Mapping[str, str]]]) -> int:
    """By how much evicting these pods, given by namespace and labels, exceeds the budgets."""
    return sum(
        max(sum(budget.covers(*pod) for pod in pods) - budget.status.disruptions_allowed, 0)
        for budget in budgets
    )
