"""EC2 in AWS's price list: the bulk CSV, the bulk JSON, or `aws pricing get-products`.

https://docs.aws.amazon.com/awsaccountbilling/latest/aboutv2/reading-service-price-list-file-for-services.html
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Raw, Struct

from gpuctl.inputs.files.csv_table import Table
from gpuctl.inputs.prices import amounts
from gpuctl.inputs.prices.catalogs import leading_number
from gpuctl.inputs.prices.model import HOURS_A_YEAR, Hardware, PriceList, Row
from gpuctl.objects.capacity import ON_DEMAND, RESERVED

COLUMNS = {"termtype", "priceperunit", "instance_type"}
# A type has dozens of prices. A node pays that of plain Linux on shared hardware.
_PLAIN = {
    "tenancy": "Shared",
    "operatingsystem": "Linux",
    "preinstalledsw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
    "locationtype": "AWS Region",
}
_ONE_YEAR = {"leasecontractlength": "1yr", "offeringclass": "standard"}

_Entry = tuple[str, Mapping[str, str]]
"""A place, and the fields of one row of the CSV, named in lower case with no spaces."""


class _Dimension(Struct, rename="camel"):
    unit: str = ""
    price_per_unit: dict[str, str] = {}


class _Term(Struct, rename="camel"):
    price_dimensions: dict[str, _Dimension] = {}
    term_attributes: dict[str, str] = {}


class _Product(Struct):
    sku: str = ""
    attributes: dict[str, str] = {}


class _Listed(Struct):
    product: _Product
    terms: dict[str, dict[str, _Term]] = {}


class Document(Struct):
    """Either form of JSON. The bulk file's parts are decoded one by one, to spare memory."""

    products: dict[str, Raw] = {}
    terms: dict[str, dict[str, Raw]] = {}
    price_list: list[str | _Listed] = msgspec.field(default_factory=list, name="PriceList")


def read_csv(table: Table) -> PriceList:
    columns = [name.replace("_", "") for name in table.columns]
    system = columns.index("operatingsystem") if "operatingsystem" in columns else None
    entries = (
        (f"{table.label}, line {line}", dict(zip(columns, cells, strict=False)))
        for line, cells in table.rows
        if system is None or cells[system] == _PLAIN["operatingsystem"]
    )
    return _price_list(entries, table.label)


def read_json(document: Document, label: str) -> PriceList:
    def listed() -> Iterator[_Listed]:
        for each in document.price_list:
            yield msgspec.json.decode(each, type=_Listed) if isinstance(each, str) else each
        for sku, raw in document.products.items():
            product = msgspec.json.decode(raw, type=_Product)
            if _is_plain(_lowered(product.attributes)):
                terms = {
                    kind: msgspec.json.decode(by_sku[sku], type=dict[str, _Term])
                    for kind, by_sku in document.terms.items()
                    if sku in by_sku
                }
                yield _Listed(product, terms)

    entries = (
        (
            f"{label}, SKU {each.product.sku}",
            _lowered(each.product.attributes | term.term_attributes)
            | {"termtype": kind, "unit": part.unit, "priceperunit": price, "currency": currency},
        )
        for each in listed()
        for kind, terms in each.terms.items()
        for term in terms.values()
        for part in term.price_dimensions.values()
        for currency, price in part.price_per_unit.items()
    )
    return _price_list(entries, label)


def _lowered(fields: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in fields.items()}


def _is_plain(fields: Mapping[str, str]) -> bool:
    usual = all(fields.get(name, "") in ("", value) for name, value in _PLAIN.items())
    return usual and bool(fields.get("instancetype"))


def _price_list(entries: Iterable[_Entry], label: str) -> PriceList:
    """A type's reserved price is that of a standard year, with as little paid ahead as can be."""
    parts: dict[tuple[str, str, str], dict[str, dict[str, float]]] = defaultdict(dict)
    described: dict[tuple[str, str, str], _Entry] = {}
    for place, fields in entries:
        reserved = fields["termtype"] == "Reserved"
        if not _is_plain(fields) or (
            reserved and any(fields.get(name, value) != value for name, value in _ONE_YEAR.items())
        ):
            continue
        if amount := amounts.number_in(fields["priceperunit"], place):
            where = fields.get("regioncode") or fields.get("location", "")
            key = fields["instancetype"], where, RESERVED if reserved else ON_DEMAND
            unit = "ahead" if fields.get("unit") == "Quantity" else "hourly"
            parts[key].setdefault(fields.get("purchaseoption", ""), {})[unit] = amount
            described[key] = place, fields
    signs = {amounts.sign_of(fields.get("currency", "")) for _, fields in described.values()}
    found = PriceList(label, amounts.one_currency(signs, label))
    for key, (place, fields) in described.items():
        paid = min(parts[key].values(), key=lambda each: each.get("ahead", 0))
        found.rows.append(
            Row(
                type=key[0],
                hourly=paid.get("hourly", 0) + paid.get("ahead", 0) / HOURS_A_YEAR,
                capacity_type=key[2],
                region=fields.get("regioncode", ""),
                hardware=Hardware(
                    leading_number(fields.get("vcpu", "")),
                    leading_number(fields.get("memory", "")),
                    arch="arm64"
                    if re.search("Graviton|Grace", fields.get("physicalprocessor", ""))
                    else "",
                ),
                listed=True,
                place=place,
            )
        )
    return found
