"""Which rows of a price list apply to a node."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.inputs.prices import names
from gpuctl.inputs.prices.model import PriceList, Row, spelling
from gpuctl.objects import capacity
from gpuctl.objects.capacity import COMMITTED, ON_DEMAND, RESERVED, SPOT, ZONE
from gpuctl.text import listed

_ZONE_ID = "topology.k8s.aws/zone-id"

Fields = Mapping[str, Mapping[str, str]]
"""By node, the fields other than its name and labels that a row may match, by their path."""


class Tariff(Struct, frozen=True, cache_hash=True):
    """How a node is billed. Nodes that are billed alike have equal tariffs."""

    type: str
    capacity_type: str
    """By its labels."""
    hourly: float | None
    """What it costs while no commitment covers it. None if it cannot be had by the hour."""
    commitments: tuple[Row, ...] = ()
    """The rows that may cover it."""
    capped: Row | None = None
    """The row whose `max_nodes` counts it."""
    reserved_hourly: float | None = None
    """What it would cost if it were reserved."""
    region: str = ""

    @property
    def is_priced(self) -> bool:
        return self.hourly is not None or bool(self.commitments)


class Tariffs:
    """A price list as it applies to one cluster. With no list, a card costs 1."""

    def __init__(self, prices: PriceList | None, nodes: Iterable[Node], fields: Fields) -> None:
        self.prices, self._fields = prices, fields
        self.used: set[Row] = set()
        self._by_name: dict[str, list[Row]] = defaultdict(list)
        self._by_match: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for row in prices.rows if prices else ():
            if row.match:
                self._by_match[row.match[0]][row.match[1]].append(row)
            else:
                self._by_name[spelling(row.type)].append(row)
        self._attaches = any(
            row.attached and not row.match for row in (prices.rows if prices else ())
        )
        self._cards: dict[str, set[str]] = defaultdict(set)  # by instance type
        self.learn(nodes)

    def learn(self, nodes: Iterable[Node]) -> None:
        """Note which cards each instance type has been seen with."""
        for node in nodes:
            label = capacity.instance_type_of(node.labels)
            # A node whose driver is not up shows no cards, which says nothing of its type.
            if node.cards or names.takes_any_cards(label):
                self._cards[label].add(names.cards_of(node))

    def of(self, node: Node) -> Tariff:
        name, capacity_type = names.type_of(node), capacity.capacity_type_of(node.labels)
        if self.prices is None:
            return Tariff(name, capacity_type, len(node.cards))
        if len(self._cards[capacity.instance_type_of(node.labels)]) > 1 and "+" not in name:
            name = (
                "+".join(
                    filter(None, (capacity.instance_type_of(node.labels), names.cards_of(node)))
                )
                or name
            )
        rows = self._rows_of(node)
        own = [row for row in rows if not row.listed]
        commitments = [row for row in own if row.committed_nodes or row.capacity_type in COMMITTED]
        by_the_hour = self._by_the_hour(node, rows, SPOT if capacity_type == SPOT else ON_DEMAND)
        if capacity_type == SPOT:
            commitments = []
        elif by_the_hour and capacity_type not in COMMITTED:
            commitments = [row for row in commitments if row.committed_nodes]
        self.used.update(commitments, [by_the_hour] if by_the_hour else [])
        reserved = self._first(node, [row for row in rows if row.capacity_type == RESERVED])
        hourly = self._with_cards(node, by_the_hour) if by_the_hour else None
        return Tariff(
            name,
            capacity_type,
            hourly,
            tuple(commitments),
            by_the_hour if by_the_hour and by_the_hour.max_nodes is not None else None,
            self._with_cards(node, reserved) if reserved else None,
            capacity.region_of(node.labels),
        )

    def require(self, nodes: Iterable[Node], warnings: list[str]) -> dict[str, Tariff]:
        """By node. Only a node with no GPU may lack a price."""
        found, missing, dearer = {}, set(), set()
        for node in nodes:
            tariff = found[node.name] = self.of(node)
            usual = tariff.capacity_type == ON_DEMAND
            name = tariff.type if usual else f"{tariff.type} ({tariff.capacity_type})"
            if not tariff.is_priced and node.cards:
                regional = any(row.region for row in self.prices.rows) if self.prices else False
                missing.add(f"{name} in {tariff.region}" if regional and tariff.region else name)
            elif tariff.is_priced and self.prices and not usual and not tariff.commitments:
                kinds = {row.capacity_type for row in self._rows_of(node)}
                if tariff.capacity_type != SPOT or kinds.isdisjoint((SPOT, "")):
                    dearer.add(name)
        if self.prices and missing:
            raise InputError(
                f"{self.prices.label} has no price for {listed(sorted(missing), 20)}; add a row "
                "for each"
            )
        if dearer:
            warnings.append(
                f"{listed(sorted(dearer), 5)}: it has no row, so its on-demand price counts"
            )
        return found

    def has_spot_price(self, node: Node) -> bool:
        return any(row.capacity_type == SPOT for row in self._rows_of(node))

    def _names(self, node: Node) -> list[str]:
        """The types whose rows may price it, in the order in which they count."""
        label, cards = capacity.instance_type_of(node.labels), names.card_names(node)
        if not (label and cards):
            return [label] if label else cards or ["cpu"]
        both = [f"{label}+{each}" for each in cards]
        if len(self._cards[label] | {names.cards_of(node)}) > 1:
            return [*both, *cards]
        return [*both, *cards, label] if names.takes_any_cards(label) else [*both, label, *cards]

    def _rows_of(self, node: Node) -> list[Row]:
        """Those that match a field of it, and then those of each of its names."""
        found = [row for row in self._matching(node) if not row.attached]
        for name in self._names(node):
            found += (row for row in self._by_name.get(spelling(name), ()) if not row.attached)
        if self._attaches or any(row.attached for row in self._matching(node)):  # priced in parts
            label = spelling(capacity.instance_type_of(node.labels))
            found += (
                row for row in self._by_name.get(label, ()) if row.listed and not row.attached
            )
        region = capacity.region_of(node.labels).casefold()
        found = [row for row in dict.fromkeys(found) if not region or row.region in ("", region)]
        return sorted(found, key=lambda row: row.listed)

    def _matching(self, node: Node) -> list[Row]:
        found = []
        for field, by_value in self._by_match.items():
            value = self._fields.get(node.name, {}).get(field, "")
            if field == "metadata.name":
                value = node.name
            elif field.startswith("metadata.labels."):
                value = node.labels.get(field.removeprefix("metadata.labels."), "")
            spellings = [value]
            if field == "spec.providerID":  # OpenCost shortens AWS's and Azure's
                spellings += value.rpartition("/")[2], value.removeprefix("azure://")
            found += [row for each in spellings for row in by_value.get(each.casefold(), ())]
        return found

    def _by_the_hour(self, node: Node, rows: list[Row], capacity_type: str) -> Row | None:
        """On-demand stands in for spot. A row with a commitment counts if no other does."""
        for wanted in (capacity_type, "", ON_DEMAND):
            fitting = [row for row in rows if row.capacity_type == wanted]
            own = [row for row in rows if not row.listed and row.capacity_type == ""]
            if capacity_type == ON_DEMAND and own and all(row.listed for row in fitting):
                fitting = own
            if row := self._first(node, sorted(fitting, key=lambda r: bool(r.committed_nodes))):
                return row
        return None

    def _first(self, node: Node, rows: list[Row]) -> Row | None:
        """Of the first type's rows, the one for the node's place. Of unknown zones, the dearest."""
        if not rows:
            return None
        first = rows[0]
        alike = [
            row
            for row in rows
            if (spelling(row.type), row.match, row.listed, bool(row.committed_nodes))
            == (spelling(first.type), first.match, first.listed, bool(first.committed_nodes))
        ]
        regional = [row for row in alike if row.region]
        if capacity.region_of(node.labels):
            alike = regional or alike
        elif len(regional) < len(alike):
            alike = [row for row in alike if not row.region]
        elif len({row.region for row in alike}) > 1 and len({row.hourly for row in alike}) > 1:
            raise InputError(
                f"{first.place}: {first.type} has prices in several regions, and the node "
                f"{node.name} has no label {capacity.REGION}; keep one region's rows"
            )
        zones = node.labels.get(ZONE), node.labels.get(_ZONE_ID)
        return max([row for row in alike if row.zone in zones] or alike, key=lambda r: r.hourly)

    def _with_cards(self, node: Node, row: Row) -> float | None:
        """The row's price, and that of the cards where the list has them apart."""
        if each := next((each for each in self._matching(node) if each.attached), None):
            self.used.add(each)
            return row.hourly + each.hourly * len(node.cards)
        is_host = self._attaches and row.listed and not (row.hardware and row.hardware.cards)
        if not (is_host and node.cards):
            return row.hourly
        region = capacity.region_of(node.labels).casefold()
        rows = [
            replace(each, attached=False)
            for name in names.card_names(node)
            for each in self._by_name.get(spelling(name), ())
            if each.attached and (not region or each.region in ("", region))
        ]
        cards = self._by_the_hour(node, rows, row.capacity_type or ON_DEMAND)
        return row.hourly + cards.hourly if cards else None
