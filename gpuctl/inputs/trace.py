"""The CSV format of Alibaba's 2023 GPU trace: one file of nodes and one of pods."""

import functools
from dataclasses import dataclass, field
from operator import itemgetter

from msgspec import Struct

from gpuctl.core.model.inventory import FULL_COMPUTE, Card, Node
from gpuctl.core.model.request import Ask, CardFilter, HostNeeds, Shape
from gpuctl.errors import InputError
from gpuctl.hardware.models import find_model
from gpuctl.inputs.files.csv_table import read_table, whole
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.dialects.base import MAX_CARDS, numbered
from gpuctl.objects.groups import MAX_MEMBERS, TRACE_COLUMN, Membership
from gpuctl.objects.quantity import MIB
from gpuctl.text import counted, quoted

_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_OPTIONAL = ("gpu_spec", "creation_time", "deletion_time", "scheduled_time", "max_wait")
_SHARING = ("namespace", "group", "group_min", "guest", "user", "deadline")
_MOST_MIB = 2**36


class Row(Struct, gc=False):
    """One pod of a trace. It has no shape if the row has a problem."""

    name: str
    shape: Shape | None
    problem: str = ""
    created_s: int | None = None
    lifetime_s: int | None = None
    """How long it ran in the trace. None if it never ended."""
    max_wait_s: int | None = None
    """After waiting so long, it leaves."""
    namespace: str = "default"
    group: Membership | None = None
    guest: bool = False
    user: str = ""
    """The value of whichever label its queue takes for the user."""
    deadline_s: int | None = None


@dataclass
class Trace:
    """The nodes and pods of all trace files."""

    nodes: dict[str, Node] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


def is_trace(content: bytes) -> bool:
    """Whether a table was meant as a trace, be it right or not."""
    return any(name.encode() in content[:8192].lower() for name in ("cpu_milli", "memory_mib"))


def _is_header(columns: list[str]) -> bool:
    return len({*_NODE_COLUMNS, *_POD_COLUMNS}.intersection(columns)) >= 3


def read_trace(content: bytes, label: str, trace: Trace, warnings: list[str]) -> None:
    """Add a file of nodes or of pods. A bad node is an error, and a bad pod is invalid."""
    table = read_table(content, label, _is_header)
    header = table.columns
    is_nodes = "sn" in header or "model" in header
    required = _NODE_COLUMNS if is_nodes else _POD_COLUMNS
    if missing := [name for name in required if name not in header]:
        stem = missing[0].partition("_")[0] + "_"
        other = next((n for n in header if n.startswith(stem) and n not in _OPTIONAL), None)
        cause = f", and {quoted(other)} is in another unit or has another name" if other else ""
        raise InputError(
            f"{label}, line {table.line}: the column {missing[0]} is missing{cause}; a trace's "
            f"{'nodes' if is_nodes else 'pods'} need {', '.join(required)}"
        )
    # An absent optional column reads the blank cell that is added to each row.
    columns = (*required, *_OPTIONAL, *_SHARING)
    pick = itemgetter(*(header.index(n) if n in header else -1 for n in columns))
    count, rounded, rows_before = 0, 0, len(trace.rows)
    for count, (line, cells) in enumerate(table.rows, 1):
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
    created, deleted, scheduled, max_wait_s = map(_time_s, cells[5:9], _OPTIONAL[1:])
    began = created if scheduled is None else scheduled
    lifetime_s = None if deleted is None or began is None else max(deleted - began, 0)
    namespace, group, minimum, guest, user, deadline = cells[9:]
    if minimum and not group:
        raise InputError(f"group_min is {quoted(minimum)} but group is blank; name the group")
    least = whole(minimum, "group_min", MAX_MEMBERS) if minimum else None
    member = Membership(group, TRACE_COLUMN, minimum=least) if group else None
    shape = _shape(*cells[:5])
    row = Row(name, shape, "", created, lifetime_s, max_wait_s, namespace or "default", member)
    if guest or user or deadline:
        row.guest, row.user, row.deadline_s = _is_yes(guest), user, _time_s(deadline, "deadline")
        if row.deadline_s:
            row.lifetime_s = min(
                row.deadline_s, row.deadline_s if lifetime_s is None else lifetime_s
            )
    return row


def _is_yes(cell: str) -> bool:
    if cell.lower() not in ("true", "1", "yes", "false", "0", "no", ""):
        raise InputError(f"guest is {quoted(cell)}; write true or false")
    return cell.lower() in ("true", "1", "yes")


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
