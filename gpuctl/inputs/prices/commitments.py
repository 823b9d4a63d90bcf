"""Which nodes a commitment pays for. Such a discount is on the bill, and often in no label."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

from gpuctl.inputs.prices.model import Row
from gpuctl.inputs.prices.tariffs import Tariff
from gpuctl.objects.capacity import COMMITTED, RESERVED


class Charge(NamedTuple):
    """What some of one entry's nodes each cost."""

    entry: int
    nodes: int
    hourly: float
    committed: str = ""
    """`reserved` or `owned`, if they are paid for whether they are used or not."""
    until: date | None = None


class Bill(NamedTuple):
    charges: list[Charge]
    unused: Counter[Row]
    """The committed nodes that do not run, and are paid for all the same."""

    @property
    def hourly(self) -> float:
        running = sum(each.nodes * each.hourly for each in self.charges)
        return running + sum(row.hourly * nodes for row, nodes in self.unused.items())


def bill(entries: Sequence[tuple[Tariff, int]], day: date, shares: Mapping[Row, int] = {}) -> Bill:
    """The cost on that day of so many nodes of each tariff.

    Commitments go to the nodes that are labelled as committed, and then to the first entries.
    `shares` has this cluster's part of each row's `committed_nodes`, if it does not have them all.
    """

    def running(tariff: Tariff) -> list[Row]:
        return [row for row in tariff.commitments if row.until is None or day < row.until]

    rows = (row for tariff, _ in entries for row in running(tariff))
    left = Counter({row: shares.get(row, row.committed_nodes or 0) for row in rows})
    charges = []
    for entry in sorted(
        range(len(entries)), key=lambda n: entries[n][0].capacity_type not in COMMITTED
    ):
        tariff, nodes = entries[entry]
        for row in running(tariff):
            if covered := min(nodes, left[row]):
                charges.append(Charge(entry, covered, row.hourly, _kind(row), row.until))
                left[row] -= covered
                nodes -= covered
        if nodes:
            charges.append(_beyond(entry, nodes, tariff, running(tariff)))
    return Bill(charges, +left)


def _kind(row: Row) -> str:
    return row.capacity_type if row.capacity_type in COMMITTED else RESERVED


def _beyond(entry: int, nodes: int, tariff: Tariff, running: list[Row]) -> Charge:
    """For nodes that no row counts. Their label, or a lack of other prices, still commits them."""
    is_labelled = tariff.capacity_type in COMMITTED
    if running and (is_labelled or tariff.hourly is None):
        row = min(running, key=lambda each: bool(each.committed_nodes))
        return Charge(entry, nodes, row.hourly, _kind(row), row.until)
    hourly = tariff.hourly
    if hourly is None:
        hourly = tariff.commitments[0].hourly if tariff.commitments else 0
    has_ended = bool(tariff.commitments)
    return Charge(
        entry, nodes, hourly, tariff.capacity_type if is_labelled and not has_ended else ""
    )
