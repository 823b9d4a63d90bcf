"""A cluster's nodes and demand at many moments."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.inventory import Node
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.usage import Usage

Classify = Callable[[Node], Hashable]
"""Equal for nodes that need not be told apart."""


@dataclass
class NodeSeries:
    """Nodes that are alike. Its arrays have an entry for each moment."""

    node: Node
    """One of them."""
    count: Floats
    cards_held: Floats

    @classmethod
    def blank(cls, node: Node, moments: int) -> "NodeSeries":
        return cls(node, np.zeros(moments), np.zeros(moments))


@dataclass
class History:
    source: str
    times_s: Floats
    hours: Floats
    """How long each moment stands for. 0 where there is no data."""
    nodes: dict[Hashable, NodeSeries]
    waiting_pods: Floats
    cluster_at: Callable[[int], tuple[Dump, Snapshot]]
    """The whole cluster at one moment, which is slow."""
    asked_hours: float | None = None
    usage: Usage = field(default_factory=Usage)
    warnings: list[str] = field(default_factory=list)
