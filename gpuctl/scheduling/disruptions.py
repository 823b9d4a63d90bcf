"""Which pods may be evicted just now, by their disruption budgets and by experience."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from gpuctl.objects.budgets import Budget, Budgets
from gpuctl.scheduling.pods import PodState


class Disruptions:
    """Answers as the Eviction API would. `reconsider` is told of nodes where a no may not last."""

    def __init__(self, reconsider: Callable[[str], object]) -> None:
        self.budgets = Budgets()
        self._reconsider = reconsider
        self._spent: Counter[str] = Counter()  # by budget, evictions that its status does not show
        self._spared: set[str] = set()
        self._refused_on: set[str] = set()

    def set_budget(self, budget: Budget) -> None:
        self.budgets.set(budget)
        self._spent.pop(budget.key, None)
        if budget.status.disruptions_allowed > 0:
            self._loosened()

    def remove_budget(self, key: str) -> None:
        self.budgets.remove(key)
        self._spent.pop(key, None)
        self._loosened()

    def spare(self, uid: str) -> None:
        """Pass over a pod whose eviction has failed."""
        self._spared.add(uid)

    def stop_sparing(self, uid: str) -> None:
        self._spared.discard(uid)
        self._loosened()

    def spend(self, pod: PodState) -> None:
        """Count an eviction against the pod's budgets, until their own statuses do."""
        self._spent.update(each.key for each in self.budgets.covering(pod.namespace, pod.labels))

    def refund(self, pod: PodState) -> None:
        """Undo `spend`, for an eviction that was not made."""
        self._spent -= Counter(b.key for b in self.budgets.covering(pod.namespace, pod.labels))
        self._loosened()

    def is_spared(self, pod: PodState) -> bool:
        if pod.uid in self._spared and pod.bound:
            self._refused_on.add(pod.bound.node)
        return pod.uid in self._spared

    def allow(self, pods: Sequence[PodState]) -> bool:
        """Whether all of these can be evicted. The API refuses a pod that has several budgets."""
        if not self.budgets and not self._spared:
            return True
        covering = [self.budgets.covering(pod.namespace, pod.labels) for pod in pods]
        allowed = (
            self._spared.isdisjoint(pod.uid for pod in pods)
            and all(len(budgets) <= 1 for budgets in covering)
            and not self._excess(covering)
        )
        if not allowed:
            self._refused_on.update(pod.bound.node for pod in pods if pod.bound)
        return allowed

    def violations(self, pods: Iterable[PodState]) -> int:
        """By how much evicting these pods exceeds their budgets."""
        return self._excess(self.budgets.covering(pod.namespace, pod.labels) for pod in pods)

    def fork(self, reconsider: Callable[[str], object]) -> "Disruptions":
        fork = Disruptions(reconsider)
        fork.budgets, fork._spent = Budgets(self.budgets), self._spent.copy()
        return fork

    def _excess(self, covering: Iterable[list[Budget]]) -> int:
        budgets = [budget for each in covering for budget in each]
        left = {b.key: b.status.disruptions_allowed - self._spent[b.key] for b in budgets}
        wanted = Counter(budget.key for budget in budgets)
        return sum(max(count - max(left[key], 0), 0) for key, count in wanted.items())

    def _loosened(self) -> None:
        nodes, self._refused_on = self._refused_on, set()
        for node in sorted(nodes):
            self._reconsider(node)
