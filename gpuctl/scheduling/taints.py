"""The nodes whose taints matter beyond who may run there: soft ones, and those of a lost node."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuctl.core.model.constraints import Constraints
from gpuctl.core.model.inventory import Node

_UNREACHABLE = "node.kubernetes.io/unreachable"


def is_lost(node: Node) -> bool:
    """Whether its pods can no longer be expected to leave."""
    return not node.ready and any(taint.key == _UNREACHABLE for taint in node.taints)


@dataclass
class Taints:
    """`ClusterState` keeps it."""

    lost: set[str] = field(default_factory=set)
    """By name. A node that is removed stays lost for as long as it has pods."""
    _soft: dict[str, Node] = field(default_factory=dict)

    def set_node(self, node: Node) -> None:
        self._soft.pop(node.name, None)
        if any(taint.effect == "PreferNoSchedule" for taint in node.taints):
            self._soft[node.name] = node

    def remove_node(self, name: str, *, has_pods: bool) -> None:
        self._soft.pop(name, None)
        if not has_pods:
            self.lost.discard(name)

    def discourage(self, rules: Constraints | None, nodes: Iterable[str] | None = None) -> bool:
        """Whether any of the nodes (default: all) has a soft taint that the pod would avoid."""
        tainted = self._soft
        names = tainted if nodes is None or not tainted else tainted.keys() & nodes
        return rules is not None and any(
            taint.effect == "PreferNoSchedule" and not rules.tolerates(taint)
            for name in names
            for taint in tainted[name].taints
        )

    def copy(self) -> "Taints":
        return Taints(set(self.lost), dict(self._soft))
