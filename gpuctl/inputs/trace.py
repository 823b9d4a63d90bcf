"""The CSV format of Alibaba's 2023 GPU trace: one file of nodes and one of pods."""

import functools
import re
from dataclasses import dataclass, field
from operator import itemgetter

from msgspec import Struct

from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import Ask, CardFilter, HostNeeds, Shape
from gpuctl.errors import InputError
from gpuctl.hardware.models import find_model
from gpuctl.inputs.files.csv_table import header_and_rows, whole
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects.base import MAX_CARDS, numbered
from gpuctl.objects.quantity import MIB
from gpuctl.text import counted, quoted

_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_OPTIONAL = ("gpu_spec", "creation_time", "deletion_time", "scheduled_time")
_HEADER = re.compile(rb'\s*("?sep=.|[\w" .-]*([,;\t][\w" .()-]*)+)(\r|\n|$)')
_MOST_MIB = 2**36


class Row(Struct, gc=False):
    name: str
    shape: Shape | None
    problem: str = ""
    created_s: int | None = None
    lifetime_s: int | None = None
    """How long it ran in the trace. None if it never ended."""


@dataclass
class Trace:
    nodes: dict[str, Node] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


def is_csv(content: bytes) -> bool:
    found = _HEADER.match(content[:4096])
    return bool(found) and not content.lstrip().startswith((b"NAME\t", b"NAMESPACE\t", b"-"))


def read_trace(content: bytes, label: str, trace: Trace, warnings: list[str]) -> None:
    header, rows = header_and_rows(content, label)
    is_nodes = "sn" in header or "model" in header
    required = _NODE_COLUMNS if is_nodes else _POD_COLUMNS
    if missing := [name for name in required if name not in header]:
        raise InputError(
            f"{label}, line 1: the column {missing[0]} is missing; a trace's "
            f"{'nodes' if is_nodes else 'pods'} need {', '.join(required)}"
        )
    # An absent optional column reads the blank cell that is added to each row.
    pick = itemgetter(*(header.index(n) if n in header else -1 for n in (*required, *_OPTIONAL)))
    count, rounded, rows_before = 0, 0, len(trace.rows)
    for count, (line, cells) in enumerate(rows, 1):
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{label}, line {line}: {len(cells)} cells under {len(header)} columns; "
                "correct the row, or save the file again if it was cut off"
            )
        values = pick([*cells, ""])
        try:
            if is_nodes:
                node = _node(*values[:5])
                if trace.nodes.setdefault(node.name, node) != node:
                    raise InputError(f"the node {quoted(node.name)} appears twice; rename one")
            else:
                trace.rows.append(_row(values[0] or f"row-{count}", *values[1:]))
                rounded += values[4].isdigit() and values[4][-1] != "0"
        except InputError as error:
            if is_nodes:
                raise InputError(f"{label}, line {line}: {error}") from error
            trace.rows.append(Row(values[0] or f"row-{count}", None, str(error)))
    if not count:
        raise InputError(f"{label} has a header and no rows; save the file again")
    if unread := [row for row in trace.rows[rows_before:] if row.shape is None]:
        first = f"{unread[0].name}: {unread[0].problem}"
        warnings.append(f"{label}: {counted(len(unread), 'invalid row')}, such as {first}")
    if rounded:
        warnings.append(f"{label}: gpu_milli is rounded up to whole percent in {rounded} rows")


def _node(name: str, cpu_milli: str, memory_mib: str, gpus: str, model: str) -> Node:
    if not name:
        raise InputError("sn is blank; name the node")
    known = find_model(model)
    cards = tuple(
        Card(
            uuid=numbered(name, index),
            index=index,
            model=model,
            memory_mib=known.usable_mib if known else 0,
            memory_source="gpuctl's table of models" if known else "",
            slots=FULL_COMPUTE,
            enforcement="",
            inferred=True,
        )
        for index in range(whole(gpus or "0", "gpu", MAX_CARDS))
    )
    return Node(
        name=name,
        cards=cards,
        cpu_milli=whole(cpu_milli, "cpu_milli"),
        memory_bytes=whole(memory_mib, "memory_mib", _MOST_MIB) * MIB,
    )


def _row(name: str, *cells: str) -> Row:
    created, deleted, scheduled = map(_time_s, cells[5:], _OPTIONAL[1:])
    began = created if scheduled is None else scheduled
    lifetime_s = None if deleted is None or began is None else max(deleted - began, 0)
    return Row(name, _shape(*cells[:5]), "", created, lifetime_s)


def _time_s(cell: str, column: str) -> int | None:
    return whole(cell, column) if cell else None


@functools.lru_cache(maxsize=4096)
def _shape(cpu_milli: str, memory_mib: str, gpus: str, gpu_milli: str, models: str) -> Shape:
    host = HostNeeds(
        whole(cpu_milli, "cpu_milli"), whole(memory_mib, "memory_mib", _MOST_MIB) * MIB
    )
    count = whole(gpus, "num_gpu", MAX_COUNT)
    percent = -(-whole(gpu_milli or "0", "gpu_milli", 1000) // 10)
    if bool(count) != bool(percent):
        raise InputError(
            f"num_gpu is {count} but gpu_milli is {gpu_milli or 0}; set both or neither"
        )
    if not count:
        return Shape(host=host)
    accepted = tuple(sorted({model.strip() for model in models.split("|")} - {"", "nan"}))
    ask = Ask(count=count, compute=percent, memory_percent=percent)
    return Shape(asks=(ask,), cards=CardFilter(models=accepted), host=host)
