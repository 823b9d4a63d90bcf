"""Price lists in CSV that other programs write: SkyPilot, OpenCost and instance comparisons."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean

from gpuctl.errors import InputError
from gpuctl.inputs.files.csv_table import Table
from gpuctl.inputs.prices import amounts
from gpuctl.inputs.prices.model import Hardware, PriceList, Row
from gpuctl.objects.capacity import ON_DEMAND, RESERVED, SPOT
from gpuctl.text import quoted

SKYPILOT = {"instancetype", "acceleratorname", "price"}
OPENCOST = {"instanceid", "assetclass", "marketpricehourly"}
_COMPARED = {
    ON_DEMAND: re.compile(r"(linux_)?on_demand(_cost)?"),
    RESERVED: re.compile(r"linux_reserved_cost"),
    SPOT: re.compile(r"linux_spot_average_cost"),
}
_NODE_FIELD = re.compile(r"|spec\.providerID|metadata\.(name|(labels|annotations)\..+)")


def _rows(table: Table) -> Iterator[tuple[str, defaultdict[str, str]]]:
    for line, cells in table.rows:
        yield (
            f"{table.label}, line {line}",
            defaultdict(str, zip(table.columns, cells, strict=False)),
        )


def read_skypilot(table: Table) -> PriceList:
    """A `vms.csv` of https://github.com/skypilot-org/skypilot-catalog, with a row for each zone.

    Google's has rows with no instance type, which price the cards that are attached to a host.
    """
    found = PriceList(table.label, "$")
    for place, row in _rows(table):
        cpus, memory_gib, cards, on_demand, spot = (
            amounts.number_in(row[key], place)
            for key in ("vcpus", "memorygib", "acceleratorcount", "price", "spotprice")
        )
        model, arch = row["acceleratorname"], "arm64" if "arm" in row["arch"] else ""
        hardware = Hardware(cpus or 0, memory_gib or 0, model, cards or 0, arch)
        for capacity_type, hourly in ((ON_DEMAND, on_demand), (SPOT, spot)):
            # 0 stands for "not on offer", but for a host whose whole price is in its cards.
            if hourly or (hourly == 0 and not model and not on_demand):
                found.rows.append(
                    Row(
                        type=row["instancetype"] or f"{cards or 0:g}x{model}",
                        hourly=hourly or 0,
                        capacity_type=capacity_type,
                        region=row["region"].casefold(),
                        zone=row["availabilityzone"],
                        hardware=hardware,
                        listed=True,
                        attached=not row["instancetype"],
                        place=place,
                    )
                )
    return found


def read_opencost(table: Table) -> PriceList:
    """Rows price one node, by a field, or one card. A type costs the mean of its nodes' rows.

    https://github.com/opencost/opencost/blob/develop/pkg/cloud/provider/csvprovider.go
    """
    rows = [(place, row) for place, row in _rows(table) if row["assetclass"].lower() != "pv"]
    cells = [(place, row["marketpricehourly"]) for place, row in rows]
    prices, currency = amounts.read_column(cells, 1, "", table.delimiter, table.label)
    found, by_type = PriceList(table.label, currency), defaultdict(list)
    for (place, row), hourly in zip(rows, prices, strict=True):
        field, region = row["instanceidfield"], row["region"].casefold()
        of_cards = row["assetclass"].lower() in ("gpu", "gpulabel")
        if of_cards:
            field = f"metadata.labels.{field.removeprefix('metadata.labels.')}"
        elif not _NODE_FIELD.fullmatch(field):
            raise InputError(
                f"{place}: InstanceIDField is {quoted(field)}; write metadata.name, "
                "spec.providerID or metadata.labels.KEY"
            )
        if field and row["instanceid"]:
            match = field, row["instanceid"].casefold()
            name = row["instancetype"] or row["instanceid"]
            found.rows.append(
                Row(
                    type=name,
                    hourly=hourly,
                    region=region,
                    match=match,
                    attached=of_cards,
                    place=place,
                )
            )
        if row["instancetype"] and not of_cards:
            by_type[row["instancetype"], region].append((hourly, place))
    found.rows += [
        Row(
            type=name, hourly=mean(h for h, _ in each), region=region, listed=True, place=each[0][1]
        )
        for (name, region), each in by_type.items()
    ]
    return found


def is_comparison(columns: list[str]) -> bool:
    return "api_name" in columns and any(map(_COMPARED[ON_DEMAND].fullmatch, columns))


def read_comparison(table: Table) -> PriceList:
    """The export of ec2instances.info, whose cells read ``$0.5260 hourly`` or ``unavailable``."""
    rows, found = list(_rows(table)), PriceList(table.label)
    for capacity_type, pattern in _COMPARED.items():
        column = next(filter(pattern.fullmatch, table.columns), "")
        priced = [(place, row) for place, row in rows if re.search("[0-9]", row[column])]
        cells = [(place, row[column]) for place, row in priced]
        prices, sign = amounts.read_column(cells, None, "", table.delimiter, table.label)
        found.currency = found.currency or sign
        found.rows += [
            Row(
                type=row["api_name"],
                hourly=hourly,
                capacity_type=capacity_type,
                hardware=Hardware(
                    leading_number(row["vcpus"]),
                    leading_number(row["instance_memory"] or row["memory"]),
                ),
                listed=True,
                place=place,
            )
            for (place, row), hourly in zip(priced, prices, strict=True)
        ]
    return found


def leading_number(cell: str) -> float:
    """1152 for ``1,152 GiB``, and 0 for ``NA``."""
    found = re.match(r"[0-9][0-9,]{0,8}(\.[0-9]{1,9})?", cell)
    return float(found[0].replace(",", "")) if found else 0
