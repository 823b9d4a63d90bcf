"""What each of a cluster's nodes costs, what else can be had, and the caps on both."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.clusters import NODE_POOL, ClusterDump
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.prices.commitments import bill
from gpuctl.inputs.prices.model import PriceList, Row
from gpuctl.inputs.prices.tariffs import Tariff, Tariffs
from gpuctl.objects import quantity
from gpuctl.objects.capacity import COMMITTED, ON_DEMAND
from gpuctl.planner.machines import KARPENTER_POOL, Machine, variant
from gpuctl.planner.node_pools import NodePools


class Cap(Struct, frozen=True):
    """A limit on the planned fleet: a row's `max_nodes`, or one of a NodePool's."""

    name: str
    most: float


class Price(Struct, frozen=True, cache_hash=True):
    """What one node costs, and what it takes of each cap."""

    type: str
    capacity_type: str
    hourly: float
    caps: tuple[tuple[Cap, float], ...] = ()
    committed: bool = False
    """It is paid for whether it is used or not, until the day `until`."""
    until: date | None = None

    @property
    def is_for_sale(self) -> bool:
        return self.hourly > 0 and not self.committed and self.capacity_type not in COMMITTED


def taken_of_caps(counts: Mapping[Price, int]) -> dict[Cap, float]:
    taken: dict[Cap, float] = {}
    for price, number in counts.items():
        for cap, amount in price.caps:
            taken[cap] = taken.get(cap, 0) + amount * number
    return taken


@dataclass
class Market:
    prices: dict[str, Price]
    """By node."""
    machines: list[tuple[Machine, Price]]
    """What is on offer beside copies of the fleet's nodes."""
    unused: Counter[Row]
    """Committed nodes that do not run. Each can be started at no further cost."""

    @property
    def unused_hourly(self) -> float:
        return sum(row.hourly * nodes for row, nodes in self.unused.items())


def priced_nodes(snapshot: Snapshot) -> list[Node]:
    """One that is known only from its pods' records has no cards that a row could name."""
    unseen = snapshot.unseen_nodes
    return [replace(n, cards=()) if n.name in unseen else n for n in snapshot.ledger.nodes()]


def tariffs_of(prices: PriceList | None, dump: Dump, snapshot: Snapshot) -> Tariffs:
    provider_ids = dump.extras.provider_ids if isinstance(dump, ClusterDump) else {}
    matches = any(row.match for row in prices.rows) if prices else False
    fields = {
        name: {f"metadata.annotations.{k}": v for k, v in node.metadata.annotations.items()}
        | {"spec.providerID": provider_ids.get(name, "")}
        for name, node in dump.nodes.items()
        if matches
    }
    return Tariffs(prices, priced_nodes(snapshot), fields)


@dataclass
class Pricing:
    """One cluster's prices, for any moment of it."""

    tariffs: Tariffs
    machines: Sequence[Machine]
    pools: NodePools
    shares: Mapping[Row, int]
    """As for `bill`."""

    def market(
        self, dump: Dump, snapshot: Snapshot, day: date, needed: Iterable[str] = ()
    ) -> Market:
        """A commitment that no label places covers the `needed` nodes, and then the fullest."""
        nodes, first = priced_nodes(snapshot), set(needed)
        by_node = self.tariffs.require(nodes, snapshot.warnings)
        nodes.sort(key=lambda node: (node.name not in first, -_tenants(snapshot, node), node.name))
        billed = bill([(by_node[node.name], 1) for node in nodes], day, self.shares)
        sizes = {node.name: _size(dump, node) for node in nodes}
        limits = self._limits(nodes, sizes)

        def price(node: Node, tariff: Tariff, size: Mapping[str, float]) -> Price:
            pool = node.labels.get(KARPENTER_POOL, "")
            caps = [(cap, size.get(resource, 0)) for resource, cap in limits.get(pool, ())]
            if (row := tariff.capped) and row.max_nodes is not None:
                caps.append((Cap(f"max_nodes of {row.type} ({row.place})", row.max_nodes), 1))
            taking = tuple(each for each in caps if each[1])
            return Price(tariff.type, tariff.capacity_type, tariff.hourly or 0, taking)

        prices, machines = {}, list(self.machines)
        for charge in billed.charges:
            node = nodes[charge.entry]
            own = replace(price(node, by_node[node.name], sizes[node.name]), hourly=charge.hourly)
            if charge.committed:
                caps = tuple(each for each in own.caps if each[0].name.startswith(NODE_POOL))
                own = Price(own.type, charge.committed, own.hourly, caps, True, charge.until)
            prices[node.name] = own
        seen = [node for node in nodes if node.name not in snapshot.unseen_nodes and node.ready]
        machines += (variant(n, ON_DEMAND) for n in seen if not prices[n.name].is_for_sale)

        def offered(machine: Machine) -> tuple[Machine, Price]:
            size = sizes.get(machine.like or "") or machine.size
            return machine, price(machine.node, self.tariffs.of(machine.node), size)

        on_offer = [
            each
            for each in map(offered, filter(self.pools.would_launch, machines))
            if each[1].is_for_sale
        ]
        for row, count in billed.unused.items():
            for node in (node for node in seen if row in by_node[node.name].commitments):
                machine, usual = offered(variant(node, ON_DEMAND))
                caps = (*usual.caps, (Cap(f"committed_nodes ({row.place})", count), 1))
                on_offer.append((machine, Price(usual.type, "prepaid", 0, caps)))
        return Market(prices, on_offer, billed.unused)

    def _limits(
        self, nodes: list[Node], sizes: Mapping[str, Mapping[str, float]]
    ) -> dict[str, list[tuple[str, Cap]]]:
        """Karpenter removes no node for a limit, so a pool that is past one may stay so."""
        found: dict[str, list[tuple[str, Cap]]] = {}
        for pool, limits in self.pools.limits.items():
            own = [sizes[node.name] for node in nodes if node.labels.get(KARPENTER_POOL) == pool]
            for resource, most in limits.items():
                now = sum(size.get(resource, 0) for size in own)
                cap = Cap(f"{NODE_POOL} {pool}'s limit of {most:,g} {resource}", max(most, now))
                found.setdefault(pool, []).append((resource, cap))
        return found


def _tenants(snapshot: Snapshot, node: Node) -> int:
    pods = map(snapshot.state.pods.__getitem__, snapshot.ledger.books(node.name).bookings)
    return sum(not pod.belongs_to_node for pod in pods)


def _size(dump: Dump, node: Node) -> dict[str, float]:
    """What Karpenter counts against a pool's limits."""
    size = {"nodes": 1.0, "nvidia.com/gpu": float(len(node.cards))}
    raw = dump.nodes.get(node.name) if KARPENTER_POOL in node.labels else None
    for resource, amount in (raw.status.allocatable | raw.status.capacity).items() if raw else ():
        try:
            size[resource] = float(quantity.unbounded(amount))
        except InputError:
            continue
    return size
