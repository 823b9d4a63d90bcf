"""The peak GPU memory of each pod, from a CSV file or the result of a Prometheus query."""

import math
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.files.csv_table import header_and_rows, plain_number
from gpuctl.objects import quantity
from gpuctl.text import quoted

_MOST_MIB = 2**21  # a larger figure can only be bytes
_FORM = "write the columns namespace,pod,peak_mib"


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
    return peaks


def _mib(value: str, unit_bytes: int, place: str) -> int:
    """A bare number is in the given unit; anything else is a Quantity of bytes."""
    try:
        try:
            amount_mib = float(value) * unit_bytes / quantity.MIB
        except ValueError:
            amount_mib = (
                quantity.rounded_up(value.replace(" ", "").removesuffix("B")) / quantity.MIB
            )
    except InputError:
        amount_mib = math.nan
    if not 0 <= amount_mib <= _MOST_MIB:
        raise InputError(
            f"{place}: {quoted(value)} is not a card's memory; write MiB, or a size such as 8Gi"
        )
    return math.ceil(amount_mib)


def _csv(content: bytes, label: str) -> Iterator[tuple[str, int]]:
    header, rows = header_and_rows(content, label)
    pod = next((name for name in ("pod", "name", "pod_name") if name in header), None)
    sized = [n for n in header if any(word in n for word in ("mib", "gib", "bytes", "mem", "peak"))]
    figures = [n for n in sized if "peak" in n] or [n for n in sized if "used" in n] or sized
    if pod is None or len(figures) != 1:
        raise InputError(f"{label}, line 1: the columns are {quoted(','.join(header))}; {_FORM}")
    unit_bytes = 1 if "bytes" in figures[0] else 2**30 if "gib" in figures[0] else quantity.MIB
    for line, cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{label}, line {line}: {len(cells)} cells under {len(header)} columns; {_FORM}"
            )
        row = dict(zip(header, cells, strict=False))
        if row[figures[0]]:
            key = "/".join(filter(None, (row.get("namespace"), row[pod])))
            place, cell = f"{label}, line {line}", row[figures[0]]
            try:
                figure = (
                    cell if "gib" in figures[0] and "," not in cell else plain_number(cell) or cell
                )
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
            yield key, _mib(figure, unit_bytes, place)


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
        # Where the exporter's own pod took the plain labels, the workload's are prefixed.
        labels = series.metric
        pod = labels.get("exported_pod") or labels.get("pod")
        namespace = labels.get("exported_namespace") or labels.get("namespace")
        unit_bytes = 1 if labels.get("__name__", "").endswith("_bytes") else quantity.MIB
        for _, value in [series.value] if series.value else series.values:
            if pod and value != "NaN":
                yield (
                    "/".join(filter(None, (namespace, pod))),
                    _mib(value, unit_bytes, f"{label}, {pod}"),
                )
