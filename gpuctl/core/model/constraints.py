"""What kube-scheduler checks before it asks an extender: selectors, affinity, taints, cordons."""

from msgspec import Struct

from gpuctl.core.model.inventory import Node, Taint
from gpuctl.core.model.refusal import Code

NODE_NAME_FIELD = "metadata.name"
_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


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
                try:
                    have, bound = int(value), int(self.values[0])
                except ValueError:
                    return False
                return have > bound if self.operator == "Gt" else have < bound
        return False


class Toleration(Struct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or self.value == taint.value)
        )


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
    if not node.ready:
        return Code.NODE_NOT_READY, ""
    for taint in node.taints:
        if taint.effect in ("NoSchedule", "NoExecute") and not constraints.tolerates(taint):
            value = f"={taint.value}" if taint.value else ""
            return Code.TAINT, f"{taint.key}{value}:{taint.effect}"
    return Code.FITS, ""


def _holds(requirement: Requirement, node: Node) -> bool:
    key = requirement.key
    return requirement.accepts(node.name if key == NODE_NAME_FIELD else node.labels.get(key))
