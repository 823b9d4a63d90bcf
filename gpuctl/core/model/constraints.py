"""What kube-scheduler checks before it asks an extender: selectors, affinity, taints, cordons."""

import re

from msgspec import Struct

from gpuctl.core.model.inventory import Node, Taint
from gpuctl.core.model.refusal import Code

NODE_NAME_FIELD = "metadata.name"
_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
NOT_READY_KEYS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
BARRING_EFFECTS = ("NoSchedule", "NoExecute")
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


def _compares(value: str, operator: str, bound: str) -> bool:
    """Whether `Gt` or `Lt` holds, which it does between integers only."""
    if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound)):
        return False
    return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)


class Requirement(Struct, frozen=True):
    """One expression over a node's labels (or any other labels)."""

    key: str = ""
    operator: str = "In"
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value is not None and len(self.values) == 1:
                return _compares(value, self.operator, self.values[0])
        return False

    def __str__(self) -> str:
        """The requirement as ``kubectl --selector`` writes it."""
        match self.operator, self.values:
            case "Exists", _:
                return self.key
            case "DoesNotExist", _:
                return f"!{self.key}"
            case (("In" | "NotIn" | "Gt" | "Lt"), (value,)):
                sign = {"In": "=", "NotIn": "!=", "Gt": ">", "Lt": "<"}[self.operator]
                return f"{self.key}{sign}{value}"
        return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"


class Toleration(Struct, frozen=True):
    """Lets a pod onto nodes with matching taints. A blank key or effect matches any."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("Gt", "Lt"):  # since 1.35, behind TaintTolerationComparisonOperators
            return _compares(taint.value, self.operator, self.value)
        return self.operator == "Exists" or self.value == taint.value


class Constraints(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Where a pod may run, whatever else is running there."""

    selector: tuple[tuple[str, str], ...] = ()
    affinity: tuple[tuple[Requirement, ...], ...] | None = None
    """Terms, of which one must hold. As in Kubernetes, an empty term matches no node."""
    tolerations: tuple[Toleration, ...] = ()
    gates: tuple[str, ...] = ()

    def tolerates(self, taint: Taint) -> bool:
        return any(toleration.tolerates(taint) for toleration in self.tolerations)


def check(constraints: Constraints, node: Node) -> tuple[Code, str]:
    """The first rule that keeps the pod off the node, and what it is about."""
    for key, value in constraints.selector:
        if node.labels.get(key) != value:
            return Code.NODE_SELECTOR, f"{key}={value}"
    if constraints.affinity is not None and not any(
        term and all(_holds(requirement, node) for requirement in term)
        for term in constraints.affinity
    ):
        return Code.NODE_SELECTOR, "its required node affinity"
    if node.cordoned and not constraints.tolerates(_CORDON):
        return Code.CORDONED, ""
    if not node.ready and not all(map(constraints.tolerates, _not_ready_taints(node))):
        return Code.NODE_NOT_READY, ""
    for taint in node.taints:
        if taint.effect in BARRING_EFFECTS and not constraints.tolerates(taint):
            value = f"={taint.value}" if taint.value else ""
            return Code.TAINT, f"{taint.key}{value}:{taint.effect}"
    return Code.FITS, ""


def _not_ready_taints(node: Node) -> list[Taint]:
    """The taints of a node that is not ready.

    kube-scheduler knows readiness only by these taints, which a hand-written Node may lack.
    """
    taints = [t for t in node.taints if t.key in NOT_READY_KEYS and t.effect == "NoSchedule"]
    return taints or [Taint(NOT_READY_KEYS[0], "", "NoSchedule")]


def _holds(requirement: Requirement, node: Node) -> bool:
    key = requirement.key
    return requirement.accepts(node.name if key == NODE_NAME_FIELD else node.labels.get(key))
