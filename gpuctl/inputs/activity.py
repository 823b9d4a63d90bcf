"""A trace of use: samples of what each pod's cards did, as the spells in which they did nothing."""

import math
import statistics
from collections import defaultdict
from itertools import pairwise

from gpuctl.errors import InputError
from gpuctl.files import encoding
from gpuctl.inputs.files.csv_table import plain_number, read_table
from gpuctl.objects.meta import epoch_s
from gpuctl.text import quoted

Spell = tuple[int, int]
"""From when until when, in the trace's seconds."""

_COLUMNS = {
    "name": ("name", "pod", "container_ip"),
    "time": ("time", "timestamp", "timestamp_anon", "seconds", "time_s"),
    "utilization": ("utilization", "utilization_%", "utilisation", "duty", "value"),
}
_MEMORY = ("memory", "memory_mib", "memory_bytes")
_UNMEASURED = ("", "nan", "n/a")
_GAP = 2.5  # times the usual step


def read_idle_spells(path: str) -> dict[str, list[Spell]]:
    """By pod name, in order. As for the agent, a gap in the samples is busy."""
    label = encoding.label_of(path)
    table = read_table(encoding.read_filled(path), label, lambda found: None not in _places(found))
    places = _places(table.columns)
    for name, place in zip(_COLUMNS, places, strict=True):
        if place is None:
            raise InputError(
                f"{label}, line {table.line}: the column {name} is missing; a trace of use needs "
                f"{', '.join(_COLUMNS)}, and may have memory"
            )
    name_at, time_at, use_at = (place or 0 for place in places)
    memory_at = next((table.columns.index(n) for n in _MEMORY if n in table.columns), None)
    samples = defaultdict[str, dict[int, tuple[bool, float]]](dict)
    for line, cells in table.rows:
        try:
            time, use = cells[time_at], cells[use_at].rstrip("% ")
            time_s = int(epoch_s(time) or _number(plain_number(time) or time, "time"))
            is_busy = use.lower() in _UNMEASURED or _number(use, "utilization") > 0
            memory = _number(cells[memory_at] or "0", "memory") if memory_at is not None else 0
        except InputError as error:
            raise InputError(f"{label}, line {line}: {error}") from error
        # A pod with several cards has a row for each.
        was_busy, other = samples[cells[name_at]].get(time_s, (False, 0.0))
        samples[cells[name_at]][time_s] = was_busy or is_busy, other + memory
    if not samples:
        raise InputError(f"{label} has a header and no rows; save the file again")
    steps_s = [b - a for each in samples.values() for a, b in pairwise(sorted(each))]
    longest_s = _GAP * statistics.median(steps_s or [0])
    return {name: _spells(each, longest_s) for name, each in samples.items()}


def _places(columns: list[str]) -> list[int | None]:
    return [
        next((columns.index(n) for n in each if n in columns), None) for each in _COLUMNS.values()
    ]


def _number(cell: str, column: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = float(plain_number(cell) or "nan")
    if not 0 <= value < math.inf:
        raise InputError(f"{column} is {quoted(cell)}; write a number that is not negative")
    return value


def _spells(samples: dict[int, tuple[bool, float]], longest_s: float) -> list[Spell]:
    """A sample tells of the time since the one before it."""
    found: list[Spell] = []
    for (from_s, (_, memory)), (until_s, now) in pairwise(sorted(samples.items())):
        if now == (False, memory) and until_s - from_s <= longest_s:
            began_s = found.pop()[0] if found and found[-1][1] == from_s else from_s
            found.append((began_s, until_s))
    return found
