"""CSV as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal

from gpuctl.errors import InputError
from gpuctl.text import quoted

_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]{0,20})?([eE][+-]?[0-9]{1,2})?")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([, \u00a0\u202f'][0-9]{3})+(\.0*)?")


def header_and_rows(
    content: bytes, label: str
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Column names in lower case, and each row that is not blank with its line number."""
    text = content.decode()
    hint = re.match(r"\s*\"?sep=(.)\"?\r?\n", text)
    body = text[hint.end() :] if hint else text
    first = body.lstrip()[:4096].splitlines()[0] if body.strip() else ""
    delimiter = hint[1] if hint and hint[1] in ",;\t|" else max(",;\t", key=first.count)
    reader = csv.reader(io.StringIO(body, newline=""), delimiter=delimiter, strict=True)

    def rows() -> Iterator[tuple[int, list[str]]]:
        try:
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    yield reader.line_num + bool(hint), cells
        except csv.Error as error:
            raise InputError(
                f"{label}, line {reader.line_num}: not valid CSV ({error}); save it again"
            ) from error

    found = rows()
    header = [re.sub(r"[ -]", "_", name.lower()) for name in next(found, (0, []))[1]]
    while header and not header[-1]:
        header.pop()
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"{label}, line 1: the column {quoted(twice)} appears twice; keep one")
    return header, found


def plain_number(cell: str) -> str | None:
    """``8.0``, ``8,0``, ``1,000`` or ``1E+03`` as Python writes numbers; None if it is none."""
    if _AMBIGUOUS.fullmatch(cell):
        raise InputError(
            f"{quoted(cell)} may be a fraction or thousands; write it without the point"
        )
    plain = re.sub(r"[^0-9.]", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", ".")
    return plain if _NUMBER.fullmatch(plain) else None


def whole(cell: str, column: str, most: int = 2**50) -> int:
    value: int | Decimal | None
    if len(cell) < 16 and cell.isascii() and cell.isdigit():
        value = int(cell)
    else:
        value = Decimal(plain) if (plain := plain_number(cell)) else None
    if value is None or value > most or value % 1:
        raise InputError(f"{column} is {quoted(cell)}; write a whole number from 0 to {most}")
    return int(value)
