"""What each pod used of its GPU, from a CSV file or the result of a Prometheus query."""

import csv
import itertools
import math
import re
from unicodedata import normalize

import msgspec
from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.files.csv_table import Table, json_in, plain_number, read_table
from gpuctl.inputs.usage import BUSY_QUANTILE, DAY_S, MAX_REPLY_BYTES, POD_LABELS, Usage, pod_key
from gpuctl.objects import quantity
from gpuctl.objects.meta import epoch_s
from gpuctl.text import quoted

_MOST_MIB = 2**21  # a larger figure can only be bytes
_FORM = "write the columns namespace,pod,peak_mib"
_POD_COLUMNS = (*POD_LABELS, "name")
# People who write GB of a card's memory mean GiB, as its maker does. It also errs on the safe side.
_UNITS = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **dict.fromkeys(("kb", "ki", "kib", "kilobytes"), 2**10),
    **dict.fromkeys(("mb", "mi", "mib", "mo", "megabytes", "mebibytes"), 2**20),
    **dict.fromkeys(("g", "gb", "gi", "gib", "go", "gigabytes", "gibibytes"), 2**30),
    **dict.fromkeys(("tb", "ti", "tib"), 2**40),
}
_SHARES = {"%", "pct", "percent", "ratio", "fraction", "util", "utilization", "utilisation"}
_SMALLEST_MIB = 100  # a CUDA context alone takes more, and no percentage does
_MEMORY_METRIC = re.compile(
    r"fb_used|(?=.*(gpu|nvidia|dcgm|cuda|accelerator|vram))(?=.*(mem|vram))", re.I
)
_NOT_USE = re.compile(r"util|percent|ratio|free|total|reserved|booked|limit|clock|temp|copy", re.I)
_BUSY_METRICS = {"DCGM_FI_DEV_GPU_UTIL": 1, "gpuctl_container_utilization_ratio": 100}
_BUSY_COLUMN = re.compile(r"(?!.*(mem|fb|vram|cpu))(.*_)?(util|utili[sz]ation|busy|duty)(_.*)?")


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


def read_peaks(path: str) -> Usage:
    label, usage = encoding.label_of(path), Usage()
    content = encoding.read_utf8(path, most_bytes=MAX_REPLY_BYTES)
    if not content or content.isspace():
        raise InputError(f"{label} is empty; check that the command that wrote it succeeded")
    if reply := json_in(content):
        _read_reply(reply, label, usage)
    else:
        _read_csv(content, label, usage)
    if not usage:
        raise InputError(f"{label} has no GPU memory for any pod; check the query or the export")
    if 0 < max(usage.values()) <= _SMALLEST_MIB:
        raise InputError(
            f"{label}: no peak is above {max(usage.values())} MiB, so the figures are in another "
            "unit, or are not memory; name it in the column, as in peak_gib, or query for MiB"
        )
    return usage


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
        and not _BUSY_COLUMN.fullmatch(name)
    ]
    return next(
        filter(None, ([n for n in sized if w in n] for w in ("peak", "max", "used"))), sized
    )


def _unit_bytes(column: str) -> int | None:
    words = [*column.split("_")[1:], *re.findall(r"(?:[kmgt]i?b|bytes)$", column)]
    return next((_UNITS[word] for word in words if word in _UNITS), None)


def _read_csv(content: bytes, label: str, usage: Usage) -> None:
    def is_header(columns: list[str]) -> bool:
        return any(name in columns for name in _POD_COLUMNS) and len(_figures(columns)) == 1

    table = read_table(content, label, lambda columns: is_header(columns) or _is_grafanas(columns))
    if not is_header(table.columns) and _is_grafanas(table.columns):
        return _read_grafanas(content, table, usage)
    if not is_header(table.columns):
        columns = quoted(",".join(table.columns))
        raise InputError(f"{label}, line {table.line}: the columns are {columns}; {_FORM}")
    (column,) = _figures(table.columns)
    busy = next(filter(_BUSY_COLUMN.fullmatch, table.columns), "")
    for line, cells in table.rows:
        row, place = dict(zip(table.columns, cells, strict=False)), f"{label}, line {line}"
        if not row[column]:
            continue
        if (
            key := pod_key({"pod": row.get("name", ""), "namespace": row.get("ns", "")} | row)
        ) is None:
            raise InputError(
                f"{place}: the row names no pod; name one, or delete it if it is a sum"
            )
        usage.note_peak(key, _cell_mib(row[column], _unit_bytes(column) or quantity.MIB, place))
        if cell := row.get(busy, "").removesuffix("%").strip():
            is_ratio = not {"ratio", "fraction"}.isdisjoint(busy.split("_"))
            usage.note_busy(
                key, _number(cell, 1 if is_ratio else 100, busy, place) * (100 if is_ratio else 1)
            )
        if days := row.get("days"):
            usage.spans.setdefault(key, []).append((0, _number(days, 36500, "days", place) * DAY_S))
    return None


def _number(cell: str, most: float, column: str, place: str) -> float:
    plain = normalize("NFKC", cell).replace(",", ".")
    if not (
        re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,20})?([eE][+-]?[0-9]{1,2})?", plain)
        and float(plain) <= most
    ):
        raise InputError(f"{place}: {column} is {quoted(cell)}; write a number from 0 to {most:g}")
    return float(plain)


def _cell_mib(cell: str, unit_bytes: int, place: str) -> int:
    try:
        # No card has thousands of GiB, so there a point or a comma begins the fraction.
        figure = cell.replace(",", ".") if unit_bytes >= 2**30 else plain_number(cell) or cell
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    return _mib(figure, unit_bytes, place)


def _is_grafanas(columns: list[str]) -> bool:
    return len(columns) > 1 and columns[0] == "time" and set(_POD_COLUMNS).isdisjoint(columns)


def _read_grafanas(content: bytes, table: Table, usage: Usage) -> None:
    """A panel's data: the time, and a column for each series, headed by its labels or its pod."""
    header = content.splitlines()[table.line - 1].decode()
    series = []
    for heading in next(csv.reader([header], delimiter=table.delimiter, skipinitialspace=True))[
        1 : len(table.columns)
    ]:
        labels = dict(re.findall(r'(\w+)="([^"]*)"', heading))
        if name := labels.get("__name__") or heading.partition("{")[0].strip() if labels else "":
            _check_is_memory(name, table.label)
        key = pod_key(labels) if labels else heading.strip().lower()
        if not key or not re.fullmatch(r"[a-z0-9.-]+(/[a-z0-9.-]+)?", key):
            raise InputError(
                f"{table.label}: the column {quoted(heading)} names no pod; set the panel's legend "
                "to {{namespace}}/{{pod}}"
            )
        series.append(key)
    cells = [
        (line, row[0], key, cell)
        for line, row in table.rows
        for key, cell in zip(series, row[1:], strict=False)
        if cell not in ("", "undefined", "NaN")
    ]
    unit_bytes = (
        1
        if any(re.fullmatch(r"[0-9]{8,}(\.[0-9]*)?", cell) for *_, cell in cells)
        else quantity.MIB
    )
    times_s: dict[str, list[float]] = {}
    for line, time, key, cell in cells:
        place = f"{table.label}, line {line}"
        time_s = int(time) / 1000 if re.fullmatch("[0-9]{13}", time) else epoch_s(time)
        if time_s is None:
            raise InputError(
                f"{place}: the time is {quoted(time)}; write it as 2027-01-31 12:00:00"
            )
        usage.note_peak(key, _cell_mib(cell, unit_bytes, place))
        times_s.setdefault(key, []).append(time_s)
    usage.spans = {key: _spans(each) for key, each in times_s.items()}


def _spans(times_s: list[float]) -> list[tuple[float, float]]:
    """Each sample stands for the usual time between two."""
    ordered = sorted(set(times_s))
    gaps_s = sorted(later - earlier for earlier, later in itertools.pairwise(ordered))
    step_s = gaps_s[len(gaps_s) // 2] if gaps_s else 0
    return [(time_s - step_s, time_s) for time_s in ordered]


def _check_is_memory(metric: str, label: str) -> None:
    if _NOT_USE.search(metric) or not _MEMORY_METRIC.search(metric):
        raise InputError(
            f"{label}: the metric {quoted(metric)} is not the GPU memory that a pod uses; query "
            "DCGM_FI_DEV_FB_USED or gpuctl_container_used_memory_bytes"
        )


def _series_of(content: bytes, label: str) -> list[_Series]:
    try:
        reply = msgspec.json.decode(content, type=_Reply | list[_Series])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(
            f"{label} is not the result of a Prometheus query ({error}); save the whole reply "
            "of /api/v1/query"
        ) from error
    if isinstance(reply, list):
        return reply
    if reply.error:
        raise InputError(f"{label}: Prometheus answered {quoted(reply.error)}; fix the query")
    return reply.data.result if reply.data else reply.result or []


def _read_reply(content: bytes, label: str, usage: Usage) -> None:
    """Beside memory, it may have the series of compute."""
    found = _series_of(content, label)
    metrics = {series.metric.get("__name__", "") for series in found}
    for metric in sorted(metrics - _BUSY_METRICS.keys() or metrics):
        if metric:
            _check_is_memory(metric, label)
    # A query with a function in it loses the metric's name, and with it the unit.
    is_large = any(
        re.fullmatch(r"[0-9]{8,}(\.[0-9]*)?|[0-9.]+e\+(0[7-9]|1[0-9])", v)
        for s in found
        for _, v in _samples(s)
    )
    for series in found:
        if (key := pod_key(series.metric)) is None:
            continue
        metric, place = series.metric.get("__name__", ""), f"{label}, {key}"
        unit_bytes = 1 if metric.endswith("_bytes") or (is_large and not metric) else quantity.MIB
        samples = [(time_s, value) for time_s, value in _samples(series) if value != "NaN"]
        if scale := _BUSY_METRICS.get(metric):
            figures = sorted(_number(value, 100 / scale, metric, place) for _, value in samples)
            if figures:
                usage.note_busy(key, figures[math.ceil(BUSY_QUANTILE * len(figures)) - 1] * scale)
            continue
        for _, value in samples:
            usage.note_peak(key, _mib(value, unit_bytes, place))
        if series.values:
            usage.spans.setdefault(key, []).extend(_spans([time_s for time_s, _ in samples]))


def _samples(series: _Series) -> list[tuple[float, str]]:
    return [series.value] if series.value else series.values
