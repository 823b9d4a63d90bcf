"""Slurm's accounting records as a trace: a job becomes a pod for each of its nodes.

The fields and their forms are those of https://slurm.schedmd.com/sacct.html.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from gpuctl.core.model.inventory import FULL_COMPUTE
from gpuctl.core.model.request import Ask, HostNeeds, Shape
from gpuctl.errors import InputError
from gpuctl.inputs.files.csv_table import is_csv, read_table, whole
from gpuctl.inputs.trace import Row, Trace, is_trace
from gpuctl.objects.asks import MAX_COUNT
from gpuctl.objects.groups import MAX_MEMBERS, TRACE_COLUMN, Membership
from gpuctl.objects.meta import epoch_s
from gpuctl.objects.quantity import MIB
from gpuctl.text import counted, quoted

COMMAND = "sacct -aXP -S START -o JobID,Account,User,Submit,Start,End,Timelimit,AllocTRES"
_IDS, _TRES = ("jobid", "jobidraw"), ("alloctres", "reqtres")
_NEVER = ("", "unknown", "none")
_HEADER = re.compile(rb"^\W*jobid(raw)?\b|[,;|\t]\"?jobid(raw)?\b", re.IGNORECASE | re.MULTILINE)
_FIXED_WIDTH = re.compile(rb"\A\s*JobID(Raw)? .*\r?\n-+ -")
_DURATION = re.compile(r"(?:(?:([0-9]{1,5})-)?([0-9]{1,4}):)?([0-9]{1,2}):([0-9]{2})")
_MEMORY = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([KMGTP]?)")
_MIB = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}


def is_sacct(content: bytes) -> bool:
    start = content[:8192]
    is_table = is_csv(start) and not is_trace(start)
    return bool(_FIXED_WIDTH.match(start) or (is_table and _HEADER.search(start)))


def read_sacct(content: bytes, label: str, trace: Trace, warnings: list[str]) -> None:
    """Add the jobs that had GPUs. An account becomes a namespace, and a bad job is invalid."""
    if _FIXED_WIDTH.match(content):
        raise InputError(f"{label}: without -P, sacct cuts long fields short; run `{COMMAND}`")
    table = read_table(content, label, lambda columns: not set(_IDS).isdisjoint(columns))
    for names in (_IDS, ("submit",), ("start",), ("end",), _TRES):
        if set(names).isdisjoint(table.columns):
            missing = f"{label}, line {table.line}: the field {names[0]} is missing"
            raise InputError(f"{missing}; run `{COMMAND}`")
    left_out, rows_before, invalid = Counter[str](), len(trace.rows), []
    for line, cells in table.rows:
        job = dict(zip(table.columns, cells, strict=False))
        name = job.get("jobid") or job.get("jobidraw") or f"line-{line}"
        if "." in name:  # a step of a job
            continue
        try:
            amounts = _amounts(job.get("alloctres") or job.get("reqtres") or "")
            if job["start"].lower() in _NEVER:
                left_out["never started"] += 1
            elif not _gpus(amounts):
                left_out["had no GPU"] += 1
            else:
                trace.rows += list(_pods(f"job-{name}", job, amounts))
        except InputError as error:
            trace.rows.append(Row(f"job-{name}", None, str(error)))
            invalid.append(f"line {line}: {error}")
    if len(trace.rows) == rows_before:
        fix = "if jobs had some, add gres/gpu to AccountingStorageTRES in slurm.conf"
        raise InputError(f"{label}: no job that started has gres/gpu among its TRES; {fix}")
    if invalid:
        warnings.append(f"{label}: {counted(len(invalid), 'invalid job')}, such as on {invalid[0]}")
    for why, count in left_out.items():
        warnings.append(f"{label}: left out {counted(count, 'job')} that {why}")


def _pods(name: str, job: Mapping[str, str], amounts: Mapping[str, str]) -> Iterator[Row]:
    nodes = max(whole(amounts.get("node") or job.get("nnodes") or "1", "node", MAX_MEMBERS), 1)
    submitted_s, started_s = _time_s(job, "submit"), _time_s(job, "start")
    has_ended = job["end"].lower() not in _NEVER
    lifetime_s = max(_time_s(job, "end") - started_s, 0) if has_ended else None
    cpu_milli = whole(amounts.get("cpu", "0"), "cpu", 2**30) * 1000 // nodes
    host = HostNeeds(cpu_milli, _memory_mib(amounts.get("mem", "0")) // nodes * MIB)
    gpus, members = _gpus(amounts), min(nodes, _gpus(amounts))
    if gpus > members * MAX_COUNT:
        raise InputError(f"it has {gpus:,} GPUs on {counted(nodes, 'node')}; correct its TRES")
    group = Membership(name, TRACE_COLUMN, minimum=members) if members > 1 else None
    account = re.sub("[^a-z0-9]+", "-", job.get("account", "").lower())[:63].strip("-")
    for number in range(members):
        count = (gpus + members - 1 - number) // members
        ask = Ask(count=count, compute=FULL_COMPUTE, memory_percent=FULL_COMPUTE)
        yield Row(
            f"{name}-{number}" if group else name,
            Shape(asks=(ask,), host=host),
            created_s=submitted_s,
            lifetime_s=lifetime_s,
            namespace=account or "default",
            group=group,
            user=job.get("user", ""),
            deadline_s=_limit_s(job),
        )


def _amounts(written: str) -> dict[str, str]:
    """``cpu=8,gres/gpu=2,mem=64G``, by name."""
    pairs = (each.strip().partition("=") for each in written.split(","))
    return {name: amount for name, _, amount in pairs}


def _gpus(amounts: Mapping[str, str]) -> int:
    """A site may account for each type, as ``gres/gpu:a100``, with or without the total."""
    typed = [name for name in amounts if name.startswith("gres/gpu:")]
    names = ["gres/gpu"] if "gres/gpu" in amounts else typed
    return sum(whole(amounts[name], name, 2**30) for name in names)


def _memory_mib(written: str) -> int:
    if not (match := _MEMORY.fullmatch(written)):
        raise InputError(f"mem is {quoted(written)}; write it as sacct does, such as 64G")
    return min(round(float(match[1]) * _MIB[match[2]]), 2**36)


def _time_s(job: Mapping[str, str], field: str) -> int:
    written = job[field]
    if written.isascii() and written.isdigit():  # SLURM_TIME_FORMAT=%s
        return whole(written, field)
    if (found_s := epoch_s(written)) is None:
        fix = "write it as 2026-01-31T14:05:00, which sacct does unless SLURM_TIME_FORMAT is set"
        raise InputError(f"{field} is {quoted(written)}; {fix}")
    return int(found_s)


def _limit_s(job: Mapping[str, str]) -> int | None:
    """None for UNLIMITED, and for Partition_Limit."""
    if (raw := job.get("timelimitraw", "")).isdecimal():
        return whole(raw, "timelimitraw") * 60
    if not (match := _DURATION.fullmatch(job.get("timelimit", ""))):
        return None
    days, hours, minutes, seconds = (int(each or 0) for each in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
