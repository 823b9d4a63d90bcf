"""Nodes that are billed alike, and what so many of them cost at each moment of a period."""

from collections.abc import Hashable, Mapping
from datetime import UTC, date, datetime
from typing import NamedTuple

import numpy as np

from gpuctl.core.ledger.arrays import Floats
from gpuctl.core.model.inventory import Node
from gpuctl.inputs.prices.commitments import Bill, bill
from gpuctl.inputs.prices.model import Row
from gpuctl.inputs.prices.tariffs import Tariff, Tariffs


class NodeKind(NamedTuple):
    """Nodes that cost the same and serve the same demand."""

    tariff: Tariff
    model: str
    """Blank for a node with no GPU."""
    cards: int


def kind_of(tariffs: Tariffs, node: Node) -> NodeKind:
    model = (node.cards[0].model or "unknown") if node.cards else ""
    return NodeKind(tariffs.of(node), model, len(node.cards))


def as_kind(key: Hashable) -> NodeKind:
    """A history's class of nodes, which `kind_of` gave it."""
    assert isinstance(key, NodeKind)
    return key


def day_of(time_s: float) -> date:
    return datetime.fromtimestamp(time_s, UTC).date()


def written_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def hourly_by_kind(
    counts: Mapping[NodeKind, Floats], times_s: Floats, shares: Mapping[Row, int]
) -> dict[NodeKind | None, Floats]:
    """The bill at each moment. Under None are the committed nodes that do not run."""
    found: dict[NodeKind | None, Floats] = {None: np.zeros(len(times_s))}
    committed = [kind for kind in counts if kind.tariff.commitments]
    for kind, count in counts.items():
        found[kind] = count * (0.0 if kind.tariff.commitments else kind.tariff.hourly or 0.0)
    known: dict[Hashable, Bill] = {}
    for moment, time_s in enumerate(times_s.tolist() if committed else ()):
        entries = tuple((kind.tariff, int(counts[kind][moment])) for kind in committed)
        if (key := (entries, day_of(time_s))) not in known:
            known[key] = bill(*key, shares)
        for charge in known[key].charges:
            found[committed[charge.entry]][moment] += charge.nodes * charge.hourly
        found[None][moment] = sum(row.hourly * nodes for row, nodes in known[key].unused.items())
    return found


def fleet_hourly(
    counts: Mapping[NodeKind, Floats], times_s: Floats, shares: Mapping[Row, int]
) -> Floats:
    total: Floats = np.sum(list(hourly_by_kind(counts, times_s, shares).values()), axis=0)
    return total
