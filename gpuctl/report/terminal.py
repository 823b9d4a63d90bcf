"""The report as text: the answer first, within 100 columns."""

import textwrap
from collections import Counter
from collections.abc import Iterator

import click
from tabulate import tabulate

from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases
from gpuctl.report.grids import Grid
from gpuctl.text import counted, listed, printable

WIDTH = 100

_BAR = 10
_MOST_CARDS = 64
_MOST_ROWS = 20
_MOST_NAMES = 6
_TIMELINE_ROWS = 10


def render(report: Json, *, everything: bool = False) -> str:
    """Unless `everything` is wanted, a large cluster is summarised. Colours are always included."""
    most = None if everything else _MOST_ROWS
    lines = [click.style(line, bold=True) for line in wrap(phrases.headline(report))]
    lines += [line for finding in phrases.findings(report) for line in wrap(finding)]
    for grid in grids.changes(report):
        lines += table(grid, most)
    if replay := report.get("replay"):
        lines += _timeline(replay)
    elif everything or report["summary"]["gpus"] <= _MOST_CARDS:
        lines += _cards(report)
    else:
        lines += [*table(grids.by_model(report), most), "Add -o wide or -o html to see every card."]
    if not any(not node.get("inferred") for node in report["nodes"]) or everything:
        lines += table(grids.by_namespace(report), most)
    lines += _stuck(report, most)
    return "\n".join(lines)


def wrap(text: str, indent: str = "", hanging: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_on_hyphens=False,
    )


def table(grid: Grid, most: int | None = None) -> list[str]:
    """Nothing for a grid with no rows. Cells that are too long are folded, never cut."""
    if not grid.rows:
        return []
    shown = [[_cell(value) for value in row] for row in grid.rows[:most]]
    columns = range(len(grid.header))
    numeric = [any(isinstance(row[i], int | float) for row in grid.rows[:most]) for i in columns]
    widths = [max(len(grid.header[i]) + 2, *(len(row[i]) for row in shown)) for i in columns]
    gap = 2 * (len(widths) - 1)
    while sum(widths) + gap > WIDTH and max(widths) > 14:
        widths[widths.index(max(widths))] -= 1
    folded = [
        ["\n".join(textwrap.wrap(cell, width)) for cell, width in zip(row, widths, strict=True)]
        for row in shown
    ]
    body = tabulate(
        folded,
        [name.upper() for name in grid.header],
        tablefmt="plain",
        disable_numparse=True,
        colalign=["right" if is_number else "left" for is_number in numeric],
    )
    left_out = len(grid.rows) - len(shown)
    more = [f"and {left_out:,} more; add -o wide to see them"] if left_out else []
    title = click.style(printable(grid.title), bold=True)
    return ["", title, *(line.rstrip() for line in body.splitlines()), *more]


def _cell(value: grids.Cell) -> str:
    if isinstance(value, str):
        return printable(value)
    return "-" if value is None else f"{value:,}"


def _bar(share: float, colour: str) -> str:
    filled = min(max(round(share * _BAR), share > 0), _BAR - (share < 1))
    return "[" + click.style("#" * filled, fg=colour) + "." * (_BAR - filled) + "]"


def _cards(report: Json) -> Iterator[str]:
    placed = {grids.key(pod) for pod in report["pods"] if pod["state"] == "placed"}
    nodes = [node for node in report["nodes"] if node["devices"]]
    for node in nodes:
        yield ""
        yield from (click.style(line, bold=True) for line in wrap(_about(node)))
        for source in dict.fromkeys(filter(None, (c.get("memorySource") for c in node["devices"]))):
            yield from wrap(f"size from {source}", "  ")
        mixed = len({card["model"] for card in node["devices"]}) > 1
        for card in node["devices"]:
            yield from _card(card, placed, mixed)
    if nodes and placed:
        yield from ("", "+ marks a pod that this run placed.")


def _about(node: Json) -> str:
    models = Counter(card["model"] or "unknown model" for card in node["devices"])
    facts = [f"{number} x {model}" for model, number in models.items()]
    facts += [f"served by {node['system']}"] if node["system"] not in (None, "gpuctl") else []
    facts += (
        [f"{node['freeCpuMilli'] / 1000:g} CPUs free"] if node["freeCpuMilli"] is not None else []
    )
    return f"{node['name']}: {', '.join(filter(None, [*facts, node['unavailable']]))}"


def _card(card: Json, placed: set[str], mixed: bool) -> Iterator[str]:
    note = phrases.card_note(card)
    colour = "red" if note else "yellow" if card["stranded"] else "green"
    figures = f" {phrases.memory(card):>15} MiB {card['usedCompute']:>3}% "
    words = [f"+{pod}" if pod in placed else pod for pod in card["pods"]]
    remarks = [
        mixed and card["model"],
        card.get("migMode") and "MIG",
        "measuredMemoryMiB" in card and f"{card['measuredMemoryMiB']:,} MiB in use",
        note,
    ]
    words += [f"({', '.join(x for x in remarks if x)})"] if any(remarks) else []
    margin = 6 + _BAR + 2 + len(figures) + 1
    first, *rest = wrap(" ".join(words), " " * margin, "") or [""]
    unsized = card["usedMemoryMiB"] and not card["memoryMiB"]
    bar = f"[{'?' * _BAR}]" if unsized else _bar(card["bookedShare"], colour)
    yield f"  {card['index']:>3} {bar}{figures} {first[margin:]}".rstrip()
    yield from rest


def _timeline(replay: Json) -> Iterator[str]:
    yield from ("", click.style("Use over time", bold=True))
    points = replay["timeline"]
    for point in points[:: max(len(points) // _TIMELINE_ROWS, 1)]:
        moment = phrases.duration(point["seconds"] - points[0]["seconds"])
        bar = _bar(point["gpusUsed"] / max(replay["gpus"], 1), "green")
        yield f"{moment:>12} {bar} {point['gpusUsed']:>9,.1f} GPUs, {point['waiting']:,} waiting"


def _stuck(report: Json, most: int | None) -> Iterator[str]:
    groups = grids.stuck(report)
    if groups:
        yield from ("", click.style("Not placed", bold=True))
    for state, reason, pods in groups[:most]:
        names = listed(pods, most and _MOST_NAMES)
        yield from (click.style(line, fg="yellow") for line in wrap(f"{names} ({state})"))
        yield from wrap(reason, "    ", "")
    if rest := [pod for _, _, pods in groups[most or len(groups) :] for pod in pods]:
        yield f"and {counted(len(rest), 'more pod')}; add -o wide to see them"
