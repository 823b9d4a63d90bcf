"""Money as people and spreadsheets write it."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import normalize

from gpuctl.errors import InputError
from gpuctl.inputs.prices.model import HOURS_A_MONTH, HOURS_A_YEAR
from gpuctl.text import quoted

MOST = 1e9
HOURS = {
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hourly"), 1),
    **dict.fromkeys(("day", "daily"), 24),
    **dict.fromkeys(("mo", "month", "monthly"), HOURS_A_MONTH),
    **dict.fromkeys(("yr", "year", "yearly", "annual", "annually"), HOURS_A_YEAR),
}
"""The words for the period that a price is for."""

_SIGN = r"[A-Z]{0,2}[$€£¥₹₩₽₺]|[A-Z]{3}|kr\.?|zł|Kč|円|元"
_MONEY = re.compile(
    rf"(?P<before>{_SIGN})? ?(?P<number>[0-9.,][0-9.,' ]{{0,30}}?(?:[eE][+-]?[0-9]{{1,2}})?) ?"
    rf"(?P<after>{_SIGN})?(?: ?(?:/|per|an?)? ?(?P<period>(?i:{'|'.join(HOURS)})))?"
)
_CODES = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "円": "¥", "KRW": "₩"}
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


class _Written(NamedTuple):
    number: str
    sign: str
    hours: int | None


def sign_of(code: str) -> str:
    """``$`` for ``USD``. A code with no sign stands for itself."""
    return _CODES.get(code, code)


def sign_in_heading(column: str) -> str:
    return next(filter(None, map(_CODES.get, column.upper().split("_"))), "")


def one_currency(signs: set[str], label: str) -> str:
    if len(named := sorted(signs - {""})) > 1:
        raise InputError(f"{label} has prices in {' and '.join(named)}; convert them to one")
    return named[0] if named else ""


def read_column(
    cells: Sequence[tuple[str, str]], hours: int | None, currency: str, delimiter: str, label: str
) -> tuple[list[float], str]:
    """The price an hour in each cell, and the currency's sign.

    Each cell comes with its place. `hours` and `currency` are what the heading says, if it does.
    """
    written = [_parts(cell, place) for place, cell in cells]
    currency = one_currency({each.sign for each in written}, label) or currency
    marks = {mark for each in written if (mark := _decimal_mark(each.number))}
    if not marks and currency not in ("¥", "₩"):
        only_commas = delimiter == ";" and not any("." in each.number for each in written)
        marks = {","} if only_commas else {"."}
    amounts = []
    for (place, cell), each in zip(cells, written, strict=True):
        if (period := each.hours or hours) is None:
            raise InputError(
                f"{place}: nothing says if {quoted(cell)} is for an hour or a month; name the "
                "column hourly or monthly"
            )
        if hours and period != hours:
            raise InputError(f"{place}: {quoted(cell)} is for another period than its column")
        try:
            # Nobody writes a month's price to three decimals, so there a comma groups thousands.
            is_grouped = (
                period > 24 and marks == {"."} and re.fullmatch(r"[1-9]\d?\d?,\d{3}", each.number)
            )
            amounts.append(_amount(each.number, set() if is_grouped else marks, period) / period)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    return amounts, currency


def number_in(cell: object, place: str) -> float | None:
    """A figure of a catalog, which a program wrote. None for a blank."""
    if cell in ("", None):
        return None
    try:
        amount = float(str(cell))
    except ValueError:
        amount = -1
    if not 0 <= amount <= MOST:
        raise InputError(
            f"{place}: {quoted(cell)} is not a number such as 3.91; fetch the file again, and do "
            "not save it from a spreadsheet"
        )
    return amount


def _parts(cell: str, place: str) -> _Written:
    found = _MONEY.fullmatch(normalize("NFKC", cell).replace("\u2019", "'"))
    if found is None:
        raise InputError(f"{place}: {quoted(cell)} is not a price; write one such as 3.91")
    sign, period = found["before"] or found["after"] or "", (found["period"] or "").lower()
    return _Written(re.sub("[' ]", "", found["number"]), sign_of(sign), HOURS.get(period))


def _decimal_mark(number: str) -> str:
    """Blank if the number has none, or could be read either way."""
    last = re.sub(r"[^.,]", "", number)[-1:]
    return last if last and number.count(last) == 1 and not _EITHER_WAY.fullmatch(number) else ""


def _amount(number: str, marks: set[str], hours: int) -> float:
    """`marks` are the decimal marks that the rest of the column uses."""
    mark = _decimal_mark(number)
    if _EITHER_WAY.fullmatch(number) and marks:
        if marks != {number[-4]} or hours > 24:
            raise InputError(
                f"{quoted(number)} may be a fraction or thousands; write it with four decimals, "
                "or with no separator"
            )
        mark = number[-4]
    integer, _, fraction = number.rpartition(mark) if mark else (number, "", "")
    try:
        if not re.fullmatch(r"[0-9]{1,3}([.,][0-9]{3})+|[^.,]*", integer):
            raise ValueError(integer)
        digits = re.sub("[.,]", "", integer)
        amount = float(f"{digits}.{fraction}" if mark else digits)
    except ValueError:
        amount = -1
    if not 0 <= amount <= MOST:
        raise InputError(f"{quoted(number)} is not a price; write one such as 3.91")
    return amount
