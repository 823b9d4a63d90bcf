"""CSV as spreadsheets save it: any delimiter, a title above the header, a total below the rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from unicodedata import normalize

from gpuctl.errors import InputError
from gpuctl.text import quoted

MAX_COLUMNS = 1000
_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_HEADER = re.compile(r'[^\W\d][^{}:]*|"\w[^{}:]*|[,;\t|]+"?\w[^{}:]*')
_STRUCTURED = re.compile(r"""[\[{]|---|(- +)?["']?(apiVersion|kind|items|metadata)["']?:""")
_YAML_KEY = re.compile(r"(- +)?[\w./-]+:( |$)|- ")
_TOTAL = re.compile(r"(grand |sub-? ?)?(totals?|sum)( \(.*\))?:?|gesamt|summe|合计|合計", re.I)
_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]{0,20})?([eE][+-]?[0-9]{1,2})?")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([, \u00a0\u202f'’][0-9]{3})+(\.0*)?")  # noqa: RUF001


@dataclass
class Table:
    """A CSV file whose header has been found."""

    label: str
    line: int
    """Of the header."""
    columns: list[str]
    """In lower case, with ``_`` between words: ``Peak (GB)`` is ``peak_gb``."""
    rows: Iterator[tuple[int, list[str]]]
    """Each row of data with its line number. It has a cell for every column."""
    delimiter: str


def is_csv(content: bytes) -> bool:
    """Whether text is a table, and neither JSON nor YAML: a header comes before their syntax."""
    yaml_keys = 0
    for line in content[:8192].decode(errors="ignore").splitlines()[:_TITLE_LINES]:
        if _STRUCTURED.match(line.lstrip()) or (yaml_keys and line.startswith(" ")):
            return False
        yaml_keys += bool(_YAML_KEY.match(line))
        if line.strip('"').startswith("sep=") or (
            _HEADER.fullmatch(line.strip(" ")) and any(each in line for each in _DELIMITERS)
        ):
            return True
    return False


def json_in(content: bytes) -> bytes | None:
    """A saved reply, which may come under a comment or in a code fence. None for a table."""
    above = re.match(rb"(?:\s*(?:#|//|```)[^\n]*\n)*\s*(?=[\[{])", content[:8192])
    return content[above.end() :].rstrip().removesuffix(b"```") if above else None


def read_table(content: bytes, label: str, is_header: Callable[[list[str]], bool]) -> Table:
    """The table under the first line that passes `is_header`, or else the likeliest header."""
    stream = io.StringIO(content.decode(), newline="")
    likeliest: tuple[int, str, list[str]] = (1, ",", [])
    filled = ((n, line) for n, line in enumerate(stream, 1) if line.strip(_DELIMITERS + " \r\n"))
    for number, line in itertools.islice(filled, _TITLE_LINES):
        delimiter = max(_DELIMITERS, key=line.count)
        if line.count(delimiter) >= MAX_COLUMNS:
            raise InputError(
                f"{label}, line {number}: more than the limit of {MAX_COLUMNS:,} columns; "
                "keep those that are needed"
            )
        columns = _columns(line, delimiter)
        if is_header(columns) or len(columns) > len(likeliest[2]):
            likeliest = number, delimiter, columns
        if is_header(columns):
            break
    number, delimiter, columns = likeliest
    twice = next((name for name, n in Counter(columns).items() if name and n > 1), None)
    if twice and is_header(columns):
        raise InputError(
            f"{label}, line {number}: the column {quoted(twice)} appears twice; keep one"
        )
    return Table(
        label, number, columns, _rows(stream, label, number, delimiter, columns), delimiter
    )


def _columns(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    columns = list(map(_column, cells))
    while columns and not columns[-1]:
        columns.pop()
    return columns


def _column(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+|%", normalize("NFKC", cell).lower()))


def _rows(
    stream: io.StringIO, label: str, above: int, delimiter: str, columns: list[str]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=True)
    width = len(columns)
    try:
        for row in reader:
            cells, line = list(map(str.strip, row)), reader.line_num + above
            first = cells[0] or next(filter(None, cells), "") if cells else ""
            if not first or first.startswith(("#", "```")) or _is_total(first, cells):
                continue
            if (
                first[-1:].lower() == columns[0][-1:]
                and list(map(_column, cells[:width])) == columns
            ):
                continue  # the header again, where files were joined
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"{label}, line {line}: {len(cells)} cells under {width} columns; correct the "
                    "row, delete it if it is a note, or save the file again if it was cut off"
                )
            yield line, cells
    except csv.Error as error:
        raise InputError(
            f"{label}, line {reader.line_num + above}: not valid CSV ({error}); save it again"
        ) from error


def _is_total(first: str, cells: list[str]) -> bool:
    """Whether a row says Total, with only figures beside that. A pod may be named ``total``."""
    if not _TOTAL.fullmatch(first):
        return False
    words = [cell for cell in cells if cell[:1].isalpha()]
    return len(words) == 1 and (not first.islower() or "" in cells)


def plain_number(cell: str) -> str | None:
    """``8.0``, ``8,0``, ``1,000`` or ``1E+03`` as Python writes numbers; None if it is none."""
    cell = cell if cell.isascii() else normalize("NFKC", cell)
    if _AMBIGUOUS.fullmatch(cell):
        raise InputError(
            f"{quoted(cell)} may be a fraction or thousands; write it without the point"
        )
    plain = re.sub(r"[^0-9.]", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", ".")
    return plain if _NUMBER.fullmatch(plain) else None


def whole(cell: str, column: str, most: int = 2**50) -> int:
    """The whole number in a cell. Raises `InputError` if it holds anything else."""
    if len(cell) < 16 and cell.isascii() and cell.isdigit() and (number := int(cell)) <= most:
        return number
    value = Decimal(plain) if (plain := plain_number(cell)) else None
    if value is None or value > most or value % 1:
        raise InputError(f"{column} is {quoted(cell)}; write a whole number from 0 to {most}")
    return int(value)
