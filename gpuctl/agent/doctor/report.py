"""What the doctor found, as JSON and as text."""

import textwrap
from collections import Counter
from typing import Literal

import click
from msgspec import Struct, field

from gpuctl.hardware.matrix import Links
from gpuctl.report.terminal import WIDTH
from gpuctl.text import counted, printable

Status = Literal["ok", "warn", "fail", "skip"]

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": None}


class Check(Struct, frozen=True):
    """One line of the report. `name` is stable, and the prose is not."""

    name: Literal[
        "driver", "cards", "card", "links", "limits", "library", "processes", "route", "dra"
    ]
    status: Status
    found: str
    fix: str = ""
    gpu: int | None = None
    """The index of the card, if it is about one."""


class CardFacts(Struct, kw_only=True, rename="camel"):
    """A card as the agent would publish it. What was not measured is null."""

    index: int
    uuid: str
    model: str
    memory_mib: int | None = field(name="memoryMiB")
    used_memory_mib: int | None = field(name="usedMemoryMiB")
    numa_node: int | None
    enforcement: str
    whole_only: bool
    mig_profiles: list[str] | None


class Report(Struct, kw_only=True, rename="camel"):
    """All of it. It names no host, user or process, so that it can go in a bug report."""

    version: int = 1
    ok: bool = True
    gpuctl: str
    kernel: str
    architecture: str
    emulated: bool
    driver_version: str | None = None
    cuda_version: str | None = None
    route: str | None = None
    cards: list[CardFacts] = []
    links: Links = ()
    checks: list[Check] = []

    def add(self, *checks: Check) -> None:
        self.checks += checks
        self.ok = all(each.status != "fail" for each in self.checks)


def render(report: Report) -> str:
    """A line for each check, its fix below it, and the verdict. Colours are always included."""
    lines = []
    for each in report.checks:
        subject = each.name if each.gpu is None else f"GPU {each.gpu}"
        status = click.style(f"{each.status:5}", fg=_COLOURS[each.status])
        first, *rest = _folded(each.found) + _folded(each.fix and f"Fix: {each.fix}")
        lines += [f"{status} {subject:10}{first}", *(" " * 16 + line for line in rest)]
    counts = Counter(each.status for each in report.checks)
    verdict = f"{counted(counts['fail'], 'check')} failed" if counts["fail"] else "No check failed"
    warnings = f", with {counted(counts['warn'], 'warning')}" if counts["warn"] else ""
    return "\n".join([*lines, "", click.style(f"{verdict}{warnings}.", bold=True)])


def _folded(text: str) -> list[str]:
    """Paths and flags stay whole, so that they can be copied."""
    return textwrap.wrap(
        printable(text), WIDTH - 16, break_on_hyphens=False, break_long_words=False
    )
