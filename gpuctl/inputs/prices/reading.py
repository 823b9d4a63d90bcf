"""From price files, each in any of the known forms, to one price list."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.files.csv_table import Table, json_in, read_table
from gpuctl.inputs.prices import amounts, aws, azure, catalogs, own_table
from gpuctl.inputs.prices.model import MAX_FILE_BYTES, PriceList, Row, spelling
from gpuctl.text import quoted

_TABLES: tuple[tuple[Callable[[list[str]], bool], Callable[[Table], PriceList]], ...] = (
    (catalogs.SKYPILOT.issubset, catalogs.read_skypilot),
    (catalogs.OPENCOST.issubset, catalogs.read_opencost),
    (aws.COLUMNS.issubset, aws.read_csv),
    (catalogs.is_comparison, catalogs.read_comparison),
    (own_table.is_header, own_table.read),
)


class _Document(aws.Document):
    items: list[azure.Item] = msgspec.field(default_factory=list, name="Items")
    next_page: str | None = msgspec.field(default=None, name="NextPageLink")
    next_token: str | None = msgspec.field(default=None, name="NextToken")


def read_prices(paths: Sequence[str]) -> PriceList:
    """One's own rows count before a catalog's. The pages of one reply may be several files."""
    lists = [_read(path) for path in dict.fromkeys(paths)]
    label = " and ".join(each.label for each in lists)
    currency = amounts.one_currency({each.currency for each in lists}, label)
    rows = [row for each in lists for row in each.rows]
    if not rows:
        raise InputError(f"{label} has no price for a Linux node; add a row for each type of node")
    # Only the last page says that there is no next one.
    is_partial = all(each.warnings for each in lists)
    return PriceList(
        label, currency, _without_repeats(rows), lists[0].warnings if is_partial else []
    )


def _read(path: str) -> PriceList:
    label, file = encoding.label_of(path), Path(path)
    if file.is_file() and file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{label} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB; fetch the list of "
            "one region"
        )
    content = encoding.read_utf8(path, most_bytes=MAX_FILE_BYTES)
    if not content or content.isspace():
        raise InputError(f"{label} is empty; check that the command that wrote it succeeded")
    if reply := json_in(content):
        return _read_json(reply, label)
    table = read_table(content, label, lambda names: any(test(names) for test, _ in _TABLES))
    reader = next((read for test, read in _TABLES if test(table.columns)), own_table.read)
    return reader(table)


def _read_json(content: bytes, label: str) -> PriceList:
    try:
        pages = msgspec.json.Decoder(_Document | list[azure.Item]).decode_lines(content)
        documents = [_Document(items=page) if isinstance(page, list) else page for page in pages]
        items = [item for each in documents for item in each.items]
        lists = (
            [azure.read(items, label)] if items else [aws.read_json(d, label) for d in documents]
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(
            f"{label} is neither AWS's price list nor Azure's retail prices ({error}); save the "
            "whole reply again"
        ) from error
    found = PriceList(label, lists[0].currency, [row for each in lists for row in each.rows])
    if all(each.next_page or each.next_token for each in documents):
        found.warnings.append(
            f"{label} is one page of several, so types may be missing; give each page with --prices"
        )
    return found


def _without_repeats(rows: list[Row]) -> list[Row]:
    """Commitments may be many. Any other price of one's own is given once."""
    kept: dict[object, Row] = {}
    for row in rows:
        where = row.region, row.zone, row.match, row.attached, row.listed
        key = spelling(row.type), row.capacity_type, where, row.until, bool(row.committed_nodes)
        earlier = kept.setdefault((key, row.hourly) if row.listed else key, row)
        terms = [(each.hourly, each.max_nodes, each.committed_nodes) for each in (earlier, row)]
        if terms[0] != terms[1]:
            raise InputError(
                f"{row.place}: {quoted(row.type)} has two different rows; keep one, or tell them "
                "apart by capacity_type or region"
            )
    return list(kept.values())
