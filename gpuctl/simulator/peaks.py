"""The peak GPU memory of each pod, from a CSV file or the result of a Prometheus query."""

import math
import re
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.files.csv_table import plain_number, read_table
from gpuctl.objects import quantity
from gpuctl.text import quoted

_MOST_MIB = 2**21  # a larger figure can only be bytes
_FORM = "write the columns namespace,pod,peak_mib"
_POD_NAMES = ("exported_pod", "pod_name", "pod", "name")
_NAMESPACE_NAMES = ("exported_namespace", "pod_namespace", "namespace", "ns")
# People who write GB of a card's memory mean GiB, as its maker does. It also errs on the safe side.
_UNITS = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **dict.fromkeys(("kb", "ki", "kib", "kilobytes"), 2**10),
    **dict.fromkeys(("mb", "mi", "mib", "mo", "megabytes", "mebibytes"), 2**20),
    **dict.fromkeys(("g", "gb", "gi", "gib", "go", "gigabytes", "gibibytes"), 2**30),
    **dict.fromkeys(("tb", "ti", "tib"), 2**40),
}
_SHARES = {"%", "pct", "percent", "ratio", "fraction", "util", "utilization", "utilisation"}
_SMALLEST_MIB = 100  # a CUDA context alone takes more


class _Series(Struct):
    metric: dict[str, str]
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class _Data(Struct):
    result: list[_Series]


class _Reply(Struct):
    data: _Data | None = None
    result: list[_Series] | None = None
    error: str = ""


def read_peaks(path: str) -> dict[str, int]:
    """MiB on a pod's fullest card, by ``namespace/name``, or by name alone if it has none."""
    content, label = encoding.read_filled(path), encoding.label_of(path)
    peaks: dict[str, int] = {}
    reader = _prometheus if content.lstrip()[:1] in b"[{" else _csv
    for key, peak_mib in reader(content, label):
        peaks[key] = max(peak_mib, peaks.get(key, 0))
    if not peaks:
        raise InputError(f"{label} has no figure for any pod; check the query or the export")
    if 0 < max(peaks.values()) < _SMALLEST_MIB:
        raise InputError(
            f"{label}: no peak is above {max(peaks.values())} MiB, so the figures are in another "
            "unit; name it in the column, as in peak_gib, or query for MiB"
        )
    return peaks


def _mib(value: str, unit_bytes: int, place: str) -> int:
    """A bare number is in the given unit; anything else is a Quantity of bytes."""
    try:
        try:
            amount_mib = float(value) * unit_bytes / quantity.MIB
        except ValueError:
            sized = re.fullmatch(r"([0-9.]+) ?([a-z]*b)", value.lower())
            if sized and sized[2] in _UNITS:
                value = f"{quantity.exact(sized[1]) * _UNITS[sized[2]] // 1}"
            amount_mib = quantity.rounded_up(value.replace(" ", "")) / quantity.MIB
    except InputError:
        amount_mib = math.nan
    if not 0 <= amount_mib <= _MOST_MIB:
        raise InputError(
            f"{place}: {quoted(value)} is not a card's memory; write MiB, or a size such as 8Gi"
        )
    return math.ceil(amount_mib)


def _figures(columns: list[str]) -> list[str]:
    """The columns that may hold the peak; one, if the header is clear."""
    sized = [
        name
        for name in columns
        if (re.search("mem|peak|vram|fb_used|mib|gib|bytes", name) or _unit_bytes(name))
        and _SHARES.isdisjoint(name.split("_"))
    ]
    return next(
        filter(None, ([n for n in sized if w in n] for w in ("peak", "max", "used"))), sized
    )


def _unit_bytes(column: str) -> int | None:
    words = [*column.split("_")[1:], *re.findall(r"(?:[kmgt]i?b|bytes)$", column)]
    return next((_UNITS[word] for word in words if word in _UNITS), None)


def _csv(content: bytes, label: str) -> Iterator[tuple[str, int]]:
    def is_header(columns: list[str]) -> bool:
        return any(name in columns for name in _POD_NAMES) and len(_figures(columns)) == 1

    table = read_table(content, label, is_header)
    if not is_header(table.columns):
        columns = quoted(",".join(table.columns))
        raise InputError(f"{label}, line {table.line}: the columns are {columns}; {_FORM}")
    (column,) = _figures(table.columns)
    unit_bytes = _unit_bytes(column) or quantity.MIB
    for line, cells in table.rows:
        row, place = dict(zip(table.columns, cells, strict=False)), f"{label}, line {line}"
        if not (cell := row[column]):
            continue
        if (key := _pod_key(row)) is None:
            raise InputError(
                f"{place}: the row names no pod; name one, or delete it if it is a sum"
            )
        try:
            # No card has thousands of GiB, so there a point or a comma begins the fraction.
            figure = cell.replace(",", ".") if unit_bytes >= 2**30 else plain_number(cell) or cell
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        yield key, _mib(figure, unit_bytes, place)


def _pod_key(labels: dict[str, str]) -> str | None:
    """Where the exporter's own pod took the plain labels, the workload's have other names."""
    pod = next(filter(None, map(labels.get, _POD_NAMES)), None)
    namespace = next(filter(None, map(labels.get, _NAMESPACE_NAMES)), None)
    return f"{namespace}/{pod}" if pod and namespace else pod


def _prometheus(content: bytes, label: str) -> Iterator[tuple[str, int]]:
    try:
        reply = msgspec.json.decode(content, type=_Reply | list[_Series])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{label} is not the result of a Prometheus query ({error}); save the whole reply "
            "of /api/v1/query"
        ) from error
    if isinstance(reply, _Reply):
        if reply.error:
            raise InputError(f"{label}: Prometheus answered {quoted(reply.error)}; fix the query")
        reply = reply.data.result if reply.data else reply.result or []
    for series in reply:
        key = _pod_key(series.metric | {"name": ""})  # there, `name` is the card's
        unit_bytes = 1 if series.metric.get("__name__", "").endswith("_bytes") else quantity.MIB
        for _, value in [series.value] if series.value else series.values:
            if key and value != "NaN":
                yield key, _mib(value, unit_bytes, f"{label}, {key}")
