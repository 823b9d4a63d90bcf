"""A table of one's own prices and commitments, as a spreadsheet saves it."""

import re
from datetime import date

from gpuctl.errors import InputError
from gpuctl.inputs.files.csv_table import Table, whole
from gpuctl.inputs.prices import amounts
from gpuctl.inputs.prices.model import PriceList, Row
from gpuctl.objects.capacity import COMMITTED, SPOT, capacity_named
from gpuctl.text import quoted

_FORM = (
    "write the columns type and hourly (or monthly), and if you like capacity_type, region, "
    "max_nodes, committed_nodes and until"
)
_TYPE = re.compile(r"(instance|node|machine|vm)_?(type|size)?|type")
_PRICE_WORDS = {"price", "cost", "rate"}
_OTHERS = {
    "capacity_type": re.compile(r"capacity_?(type)?|lifecycle"),
    "region": re.compile(r"region(_?code)?"),
    "max_nodes": re.compile(r"max(imum)?_?(nodes|count)?"),
    "committed_nodes": re.compile(r"(committed|reserved|owned)_?(nodes|count)|committed"),
    "until": re.compile(r"(committed_?|reserved_?|valid_?)?until|expires|expiry|end_?date"),
}
_DAY = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})([T ][0-9:.]+(Z|[+-][0-9:]+)?)?")
_DAY_LAST = re.compile(r"([0-9]{1,2})([-/.])([0-9]{1,2})\2([0-9]{4})")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_MONTH = re.compile(
    rf"(?:([0-9]{{1,2}})[ -])?({'|'.join(_MONTHS)})[a-z]*[ -](?:([0-9]{{1,2}}),? )?([0-9]{{4}})"
)


def is_header(columns: list[str]) -> bool:
    return bool(_type_columns(columns) and _price_columns(columns))


def read(table: Table) -> PriceList:
    """A row with a blank price gives none, which is an error once a GPU node needs it."""
    label, types, prices = table.label, _type_columns(table.columns), _price_columns(table.columns)
    if len(types) != 1 or len(prices) != 1:
        columns = quoted(",".join(table.columns), 100)
        raise InputError(f"{label}, line {table.line}: the columns are {columns}; {_FORM}")
    rows = ((line, dict(zip(table.columns, cells, strict=False))) for line, cells in table.rows)
    priced = [(f"{label}, line {line}", row) for line, row in rows if row[prices[0]]]
    hourly, currency = amounts.read_column(
        [(place, row[prices[0]]) for place, row in priced],
        _hours(prices[0]),
        amounts.sign_in_heading(prices[0]),
        table.delimiter,
        label,
    )
    if codes := {amounts.sign_of(row.get("currency", "").upper()) for _, row in priced} - {""}:
        currency = amounts.one_currency({currency, *codes}, label)
    found = PriceList(label, currency)
    for (place, row), each in zip(priced, hourly, strict=True):
        try:
            found.rows.append(_row(row, row[types[0]], each, place))
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    return found


def _type_columns(columns: list[str]) -> list[str]:
    return ["type"] if "type" in columns else list(filter(_TYPE.fullmatch, columns))


def _price_columns(columns: list[str]) -> list[str]:
    """Of several, those for the shortest period."""
    timed = [each for each in columns if _hours(each)]
    if "hourly" in columns or not timed:
        plain = [each for each in columns if not _PRICE_WORDS.isdisjoint(each.split("_"))]
        return ["hourly"] if "hourly" in columns else plain
    shortest = min(_hours(each) or 0 for each in timed)
    return [each for each in timed if _hours(each) == shortest]


def _hours(column: str) -> int | None:
    """The period that a heading names. One that counts periods, as ``term_year``, is no price."""
    words = column.split("_")
    if words[0].startswith("hourly"):
        return 1
    period = next((word for word in reversed(words) if word in amounts.HOURS), None)
    if period is None or not {"term", "hours", "start", "end"}.isdisjoint(words):
        return None
    return amounts.HOURS[period] if len(words) > 1 or period.endswith(("ly", "al")) else None


def _row(cells: dict[str, str], name: str, hourly: float, place: str) -> Row:
    if not name:
        raise InputError("the row names no type; name one, or delete it if it is a sum")
    written = {
        key: next((cell for column, cell in cells.items() if pattern.fullmatch(column)), "")
        for key, pattern in _OTHERS.items()
    }
    capacity_type = capacity_named(written["capacity_type"]) if written["capacity_type"] else ""
    if capacity_type is None:
        raise InputError(
            f"capacity_type is {quoted(written['capacity_type'])}; write on-demand, spot, "
            "reserved or owned"
        )
    most, committed = (
        whole(written[key], key, 10**6) if written[key] else None
        for key in ("max_nodes", "committed_nodes")
    )
    if capacity_type in COMMITTED and committed is None:
        most, committed = None, most  # such nodes are never bought, so a cap can only count them
    if committed and capacity_type == SPOT:
        raise InputError("a spot row has committed_nodes; move them to a reserved row")
    until = _day(written["until"]) if written["until"] else None
    if until and committed is None and capacity_type not in COMMITTED:
        raise InputError("until is given, but nothing is committed; fill in committed_nodes")
    return Row(
        type=name,
        hourly=hourly,
        capacity_type=capacity_type,
        region=written["region"].casefold(),
        max_nodes=most,
        committed_nodes=committed,
        until=until,
        place=place,
    )


def _day(cell: str) -> date:
    """A date that ends in its year is read only if it can mean one day."""
    orders = set[tuple[int, int, int]]()
    if found := _DAY.fullmatch(cell):
        orders = {(int(found[1]), int(found[2]), int(found[3]))}
    elif found := _DAY_LAST.fullmatch(cell):
        one, other, year = int(found[1]), int(found[3]), int(found[4])
        pairs = [(other, one)] if found[2] == "." else [(one, other), (other, one)]
        orders = {(year, month, day) for month, day in pairs if month <= 12}
    elif found := _NAMED_MONTH.fullmatch(cell.lower()):
        month = _MONTHS.index(found[2]) + 1
        orders = {(int(found[4]), month, int(day)) for day in (found[1], found[3]) if day}
    try:
        (only,) = orders
        return date(*only)
    except ValueError:
        raise InputError(
            f"until is {quoted(cell)}, which names no one day; write it as 2027-06-30"
        ) from None
