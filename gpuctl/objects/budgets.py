"""PodDisruptionBudgets, and an index that finds a pod's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import field

from gpuctl.objects.meta import Object, Wire
from gpuctl.objects.selectors import Labels, LabelSelector, Selector, SelectorIndex, read_selector


class _Spec(Wire):
    selector: LabelSelector | None = None


class _Status(Wire):
    disruptions_allowed: int = 0


class Budget(Object):
    """How many of the pods that it selects may be evicted now."""

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def namespace(self) -> str:
        return self.metadata.namespace or "default"

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.metadata.name}"


class Budgets:
    """A cluster's budgets. An empty selector covers a namespace, and a missing one nothing."""

    def __init__(self, budgets: Iterable[Budget] = ()) -> None:
        self._by_key: dict[str, tuple[Budget, Selector]] = {}
        self._index: SelectorIndex[str] = SelectorIndex()
        for budget in budgets:
            self.set(budget)

    def __iter__(self) -> Iterator[Budget]:
        return (budget for budget, _ in self._by_key.values())

    def __len__(self) -> int:
        return len(self._by_key)

    def set(self, budget: Budget) -> None:
        """Add a budget, or replace the one of its name."""
        selector = read_selector(budget.spec.selector)
        self._by_key[budget.key] = budget, selector
        self._index.remove(budget.key)
        self._index.add(budget.key, selector, [budget.namespace])

    def remove(self, key: str) -> None:
        """Forget the budget ``namespace/name``."""
        self._by_key.pop(key, None)
        self._index.remove(key)

    def covering(self, namespace: str, labels: Labels) -> list[Budget]:
        """A pod's budgets, by name. The API server refuses to evict a pod that has several."""
        entries = (self._by_key[key] for key in sorted(self._index.candidates(namespace, labels)))
        return [budget for budget, selector in entries if selector.matches(labels)]

    def violations(self, pods: Iterable[tuple[str, Labels]]) -> int:
        """By how much evicting these pods, given by namespace and labels, exceeds the budgets."""
        evicted = Counter(budget.key for pod in pods for budget in self.covering(*pod))
        return sum(
            max(count - self._by_key[key][0].status.disruptions_allowed, 0)
            for key, count in evicted.items()
        )


def violations(budgets: Iterable[Budget], pods: Sequence[tuple[str, Labels]]) -> int:
    """`Budgets.violations`, for a caller that keeps no index."""
    return Budgets(budgets).violations(pods)
