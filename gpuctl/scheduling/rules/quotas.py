"""ResourceQuotas, which decide how many of the pods that do not exist yet can be created.

https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/quota/v1/evaluator/core/pods.go
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpuctl.core.model.constraints import Requirement
from gpuctl.objects.admission import ResourceQuota, Scope
from gpuctl.objects.pods import Pod
from gpuctl.scheduling.rules import amounts
from gpuctl.scheduling.rules.amounts import ONE, Amounts, shown, thousandths

_NATIVE = ("cpu", "memory", "ephemeral-storage")
_MUST_BE_STATED = ("cpu", "memory")


class Usage(Struct):
    """What one pod, or one claim, counts for."""

    amounts: Amounts
    """By the names that a quota uses."""
    scopes: frozenset[str] = frozenset()
    """Those that it is in, but for `PriorityClass`."""
    priority_class: str | None = None
    unstated: frozenset[str] = frozenset()
    """Amounts that a container leaves out, though a quota on them demands them of each."""

    def is_within(self, scopes: Iterable[Scope]) -> bool:
        """Whether a quota with these scopes counts it."""
        return all(
            Requirement("", each.operator, each.values).accepts(self.priority_class)
            if each.scope_name == "PriorityClass"
            else each.scope_name in self.scopes
            for each in scopes
        )


def pod_usage(pod: Pod) -> Usage:
    spec = pod.spec
    requests, limits = amounts.of_pod(pod)
    whole = spec.resources.limits | spec.resources.requests if spec.resources else {}
    scopes = {
        "NotTerminating" if spec.active_deadline_seconds is None else "Terminating",
        "NotBestEffort"
        if any(requests.get(name) or limits.get(name) for name in _MUST_BE_STATED)
        else "BestEffort",
    }
    for rule in (
        (spec.affinity.pod_affinity, spec.affinity.pod_anti_affinity) if spec.affinity else ()
    ):
        terms = (*rule.required, *(each.pod_affinity_term for each in rule.preferred))
        if any(term and (term.namespaces or term.namespace_selector) for term in terms):
            scopes.add("CrossNamespacePodAffinity")
    for name, amount in thousandths(spec.overhead or {}).items():
        requests[name] = requests.get(name, 0) + amount
        if limits.get(name):
            limits[name] += amount
    unstated: set[str] = set()
    for _, each in () if whole else pod.containers():
        stated = _by_quota_name(*amounts.of_container(each.resources))
        for name in _MUST_BE_STATED:
            unstated |= {name, f"requests.{name}", f"limits.{name}"} - stated.keys()
    counted = _by_quota_name(requests, limits) | {"pods": ONE, "count/pods": ONE}
    return Usage(counted, frozenset(scopes), spec.priority_class_name or None, frozenset(unstated))


def _by_quota_name(requests: Amounts, limits: Amounts) -> Amounts:
    named = {f"limits.{name}": limits[name] for name in _NATIVE if name in limits}
    for name, amount in requests.items():
        named[f"requests.{name}"] = amount
        if name in _NATIVE or name.startswith("hugepages-"):
            named[name] = amount
    return named


def claim_usage(class_name: str, size: int) -> Usage:
    counted = {"persistentvolumeclaims": ONE, "requests.storage": size}
    by_class = {f"{class_name}.storageclass.storage.k8s.io/{k}": v for k, v in counted.items()}
    return Usage(counted | by_class | {"count/persistentvolumeclaims": ONE})


class Account:
    """One namespace's quotas, and what is left of them."""

    def __init__(
        self, quotas: Sequence[ResourceQuota], existing: Sequence[Usage], gone: Sequence[Usage]
    ) -> None:
        """`gone` are pods that each quota's status counts, and that the question takes away."""
        self._quotas = []
        for quota in quotas:
            used, freed = _total(quota, existing), _total(quota, gone)
            # The status also covers what the input leaves out.
            for name, amount in thousandths(quota.status.used).items():
                used[name] = max(used[name], amount - freed[name])
            self._quotas.append((quota, thousandths(quota.spec.hard), used))

    def charge(self, usages: Sequence[Usage]) -> str | None:
        """Count a new pod and its new claims, or say why they cannot be created."""
        charges = []
        for quota, hard, used in self._quotas:
            title, within = quota.metadata.name, [u for u in usages if u.is_within(quota.scopes)]
            if unstated := sorted(name for u in within for name in u.unstated if name in hard):
                return f"{title} counts {unstated[0]}, so every container must set it"
            wanted = _total(quota, within)
            for name in sorted(hard):
                if wanted[name] and used[name] + wanted[name] > hard[name]:
                    return (
                        f"{title} allows {shown(name, hard[name])} {name}, of which "
                        f"{shown(name, used[name])} is used, and it needs "
                        f"{shown(name, wanted[name])}"
                    )
            charges.append((used, wanted))
        for used, wanted in charges:
            used.update(wanted)
        return None


def _total(quota: ResourceQuota, usages: Iterable[Usage]) -> Counter[str]:
    total: Counter[str] = Counter()
    scopes = quota.scopes
    for usage in usages:
        if usage.is_within(scopes):
            for name in quota.spec.hard:
                total[name] += usage.amounts.get(name, 0)
    return total
