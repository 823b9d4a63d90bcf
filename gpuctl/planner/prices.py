"""What a type of node costs an hour, from a table as a spreadsheet saves it."""

import re
from dataclasses import dataclass, field
from unicodedata import normalize

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.files.csv_table import read_table, whole
from gpuctl.text import quoted

ON_DEMAND, SPOT = "on-demand", "spot"
_FORM = "write the columns type,hourly and, if you like, capacity_type,max_nodes"
_MOST_HOURLY = 1e9
_TYPE = re.compile(r"(instance|node|machine)_?(type)?|type")
_HOURLY = re.compile(r"hourly.*|.*_(hourly|hour|hr|h)(_[a-z]{3})?")
_CAPACITY_TYPE = re.compile(r"capacity_?(type)?|lifecycle")
_MAX_NODES = re.compile(r"max(imum)?_?(nodes|count)?")
_CAPACITIES = {"ondemand": ON_DEMAND, "regular": ON_DEMAND, "preemptible": SPOT, SPOT: SPOT}
_SIGN = r"[A-Z]{0,2}[$€£¥₹₩₽₺]|[A-Z]{3}|kr\.?|zł|Kč|円|元"
_MONEY = re.compile(
    rf"(?P<before>{_SIGN})? ?(?P<number>[0-9.,][0-9.,' ]{{0,30}}?(?:[eE][+-]?[0-9]{{1,2}})?) ?"
    rf"(?P<after>{_SIGN})?(?: ?(?:/|per) ?(?:h|hr|hour))?"
)
_CODES = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "円": "¥", "KRW": "₩"}
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


class Price(Struct, frozen=True):
    """One row."""

    type: str
    capacity_type: str
    """Blank for any."""
    hourly: float
    max_nodes: int | None = None


@dataclass
class Prices:
    label: str
    currency: str = ""
    rows: dict[tuple[str, str], Price] = field(default_factory=dict)
    """By `spelling` of the type, and capacity type."""

    def find(self, names: list[str], capacity_type: str) -> Price | None:
        """The row for the first of a type's names. On-demand stands in for any other capacity."""
        keys = ((spelling(name), c) for c in (capacity_type, "", ON_DEMAND) for name in names)
        return next(filter(None, map(self.rows.get, keys)), None)


def spelling(name: str) -> str:
    """Equal for the ways in which people type one name."""
    return re.sub(r"[\s_-]", "", normalize("NFKC", name).casefold()).replace("\u00d7", "x")


def capacity_named(written: str) -> str:
    return _CAPACITIES.get(spelling(written), spelling(written))


def read_prices(path: str) -> Prices:
    """A row with a blank price gives none, which is an error once a GPU node needs it."""
    label = encoding.label_of(path)
    table = read_table(encoding.read_filled(path), label, lambda names: all(_columns(names)))
    types, hourlies = _columns(table.columns)
    if len(types) != 1 or len(hourlies) != 1:
        columns = quoted(",".join(table.columns), 100)
        raise InputError(f"{label}, line {table.line}: the columns are {columns}; {_FORM}")
    rows = [(line, dict(zip(table.columns, cells, strict=False))) for line, cells in table.rows]
    priced = [(line, row) for line, row in rows if row[hourlies[0]]]
    if not priced:
        raise InputError(f"{label} has no price; add a row for each type of node")
    amounts = [_money(row[hourlies[0]], f"{label}, line {line}") for line, row in priced]
    signs = sorted({sign for _, sign in amounts if sign})
    if len(signs) > 1:
        raise InputError(f"{label} has prices in {' and '.join(signs)}; convert them to one")
    code = hourlies[0].rpartition("_")[2].upper()
    prices = Prices(label, signs[0] if signs else _CODES.get(code, ""))
    marks = {mark for number, _ in amounts if (mark := _decimal_mark(number))}
    if not marks and prices.currency not in ("¥", "₩"):
        only_commas = table.delimiter == ";" and not any("." in number for number, _ in amounts)
        marks = {","} if only_commas else {"."}
    for (line, row), (number, _) in zip(priced, amounts, strict=True):
        try:
            _add(prices, row, row[types[0]], _amount(number, marks))
        except InputError as error:
            raise InputError(f"{label}, line {line}: {error}") from error
    return prices


def _columns(names: list[str]) -> tuple[list[str], list[str]]:
    """Those that may hold the type, and the price."""
    return (
        ["type"] if "type" in names else list(filter(_TYPE.fullmatch, names)),
        ["hourly"] if "hourly" in names else list(filter(_HOURLY.fullmatch, names)),
    )


def _money(cell: str, place: str) -> tuple[str, str]:
    """The figures, and the currency's sign."""
    found = _MONEY.fullmatch(normalize("NFKC", cell).replace("\u2019", "'"))
    if found is None:
        raise InputError(f"{place}: {quoted(cell)} is not a price an hour; write one such as 3.91")
    sign = found["before"] or found["after"] or ""
    return re.sub("[' ]", "", found["number"]), _CODES.get(sign, sign)


def _decimal_mark(number: str) -> str:
    """Blank if the number has none, or could be read either way."""
    last = re.sub(r"[^.,]", "", number)[-1:]
    return last if last and number.count(last) == 1 and not _EITHER_WAY.fullmatch(number) else ""


def _amount(number: str, marks: set[str]) -> float:
    """`marks` are the decimal marks that the rest of the column uses."""
    mark = _decimal_mark(number)
    if _EITHER_WAY.fullmatch(number) and marks:
        if marks != {number[-4]}:
            raise InputError(
                f"{quoted(number)} may be a fraction or thousands; write it with four decimals, "
                "or with no separator"
            )
        mark = number[-4]
    integer, _, fraction = number.rpartition(mark) if mark else (number, "", "")
    try:
        if not re.fullmatch(r"[0-9]{1,3}([.,][0-9]{3})+|[^.,]*", integer):
            raise ValueError(integer)
        amount = float(re.sub("[.,]", "", integer) + f".{fraction}" * bool(mark))
    except ValueError:
        amount = -1
    if not 0 <= amount <= _MOST_HOURLY:
        raise InputError(f"{quoted(number)} is not a price an hour; write one such as 3.91")
    return amount


def _add(prices: Prices, row: dict[str, str], name: str, hourly: float) -> None:
    if not name:
        raise InputError("the row names no type; name one, or delete it if it is a sum")
    written, most = (
        next((cell for column, cell in row.items() if pattern.fullmatch(column)), "")
        for pattern in (_CAPACITY_TYPE, _MAX_NODES)
    )
    capacity_type = capacity_named(written)
    if capacity_type not in ("", ON_DEMAND, SPOT, "reserved"):
        raise InputError(f"capacity_type is {quoted(written)}; write on-demand, spot or reserved")
    price = Price(name, capacity_type, hourly, whole(most, "max_nodes", 10**6) if most else None)
    earlier = prices.rows.setdefault((spelling(name), capacity_type), price)
    if (earlier.hourly, earlier.max_nodes) != (price.hourly, price.max_nodes):
        raise InputError(
            f"{quoted(name)} has two different rows; keep one, or tell them apart by capacity_type"
        )
