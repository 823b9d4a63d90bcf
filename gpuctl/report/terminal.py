"""The report as text: the answer first, within 100 columns."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import click
from tabulate import tabulate

from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases, planning
from gpuctl.report.grids import Grid
from gpuctl.text import counted, listed, printable

WIDTH = 100

_BAR = 10
_MOST_CARDS = 64
_MOST_ROWS = 20
_MOST_NAMES = 6
_TIMELINE_ROWS = 10


def render(report: Json, *, everything: bool = False) -> str:
    """A report as text.

    Unless `everything` is wanted, a large cluster is summarised. Colours are always included.
    """
    most = None if everything else _MOST_ROWS
    lines = [click.style(line, bold=True) for line in wrap(phrases.headline(report))]
    lines += [line for finding in phrases.findings(report) for line in wrap(finding)]
    for grid in grids.changes(report):
        lines += table(grid, most)
    left = grids.by_reason(report.get("repack", {}).get("left", ()))
    lines += reasons("Left where they are", left, most)
    if replay := report.get("replay"):
        lines += _timeline(replay)
    elif everything or report["summary"]["gpus"] <= _MOST_CARDS:
        lines += _cards(report)
    else:
        lines += [*table(grids.by_model(report), most), "Add -o wide or -o html to see every card."]
    if not any(not node.get("inferred") for node in report["nodes"]) or everything:
        lines += table(grids.by_namespace(report), most)
    lines += table(grids.idle(report), most)
    for grid in (grids.by_queue(report), grids.fair_shares(report), grids.against(report)):
        lines += table(grid, most)
    stuck = [(reason, pods, f" ({state})") for state, reason, pods in grids.stuck(report)]
    lines += reasons("Not placed", stuck, most)
    lines += not_known(report, most)
    return "\n".join(lines)


def render_plan(report: Json, *, everything: bool = False) -> str:
    plan, most = report["plan"], None if everything else _MOST_ROWS
    lines = [click.style(line, bold=True) for line in wrap(planning.headline(report))]
    lines += [line for finding in planning.findings(report) for line in wrap(finding)]
    for grid in (
        planning.steps(plan),
        planning.before_and_after(plan, "pool"),
        planning.before_and_after(plan, "zone"),
        planning.teams(plan),
        planning.purchases(plan),
        *planning.sizes(plan),
        grids.moves(plan["moves"]),
    ):
        lines += table(grid, most)
    if plan["remove"]:
        lines += ["", click.style("Remove, after the moves", bold=True)]
        lines += wrap(listed(plan["remove"], most), hanging="")
    lines += reasons("Not saved from a loss", planning.unsaved(plan), most)
    lines += reasons("Left where they are", grids.by_reason(plan["left"]), most)
    stuck = [(reason, pods, f" ({state})") for state, reason, pods in grids.stuck(report)]
    lines += reasons("Not placed", stuck, most)
    lines += not_known(report, most)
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
    """A grid as lines of text.

    Nothing for a grid with no rows. Cells are folded between words, so names can be copied.

    If that is not enough, columns that hold nothing are left out, and then each row is a paragraph.
    """
    if not grid.rows:
        return []
    rows = [[_cell(value) for value in row] for row in grid.rows[:most]]
    header = [name.upper() for name in grid.header]
    numeric = [
        any(isinstance(v, int | float) for v in c) for c in zip(*grid.rows[:most], strict=True)
    ]
    filled = [not {"", "-", "0"}.issuperset(cells) for cells in zip(*rows, strict=True)]
    fewer = [list(compress(each, filled)) for each in (header, *rows)]
    body = (
        _aligned(header, rows, numeric)
        or _aligned(fewer[0], fewer[1:], list(compress(numeric, filled)))
        or [line for row in rows for line in _spelled_out(grid.header, row)]
    )
    left_out = len(grid.rows) - len(rows)
    more = [f"and {left_out:,} more; add -o wide to see them"] if left_out else []
    return ["", click.style(printable(grid.title), bold=True), *body, *more]


def _aligned(header: list[str], rows: list[list[str]], numeric: list[bool]) -> list[str] | None:
    """A grid in columns. None if they cannot be made narrow enough."""
    header = list(map(printable, header))
    columns = list(zip(*rows, strict=True))

    def widths(measure: Callable[[str], int]) -> list[int]:
        pairs = zip(header, columns, strict=True)  # tabulate pads a heading by two
        return [max(measure(name) + 2, *map(measure, cells)) for name, cells in pairs]

    wanted, least = widths(len), widths(lambda text: max(map(len, text.split()), default=0))
    room = WIDTH - 2 * (len(header) - 1)
    if sum(least) > room:
        return None
    unfolded = [max(least[i], *map(len, cells)) for i, cells in enumerate(columns)]
    for floors in (unfolded, least):  # headings are folded first, which costs one line in all
        while sum(wanted) > max(room, sum(floors)):
            spare = [width - floor for width, floor in zip(wanted, floors, strict=True)]
            wanted[spare.index(max(spare))] -= 1

    def folded(row: list[str], padding: int = 0) -> list[str]:
        return [
            "\n".join(textwrap.wrap(cell, width - padding, break_on_hyphens=False))
            for cell, width in zip(row, wanted, strict=True)
        ]

    body = tabulate(
        list(map(folded, rows)),
        folded(header, 2),
        tablefmt="plain",
        disable_numparse=True,
        colalign=["right" if is_number else "left" for is_number in numeric],
    )
    return [line.rstrip() for line in body.splitlines()]


def _spelled_out(header: tuple[str, ...], row: list[str]) -> list[str]:
    rest = (
        f"{name} {cell}" for name, cell in zip(header[1:], row[1:], strict=True) if cell not in "-"
    )
    return [*wrap(row[0]), *wrap(", ".join(rest), "    ", "")]


def _cell(value: grids.Cell) -> str:
    if isinstance(value, str):
        return printable(value)
    return grids.written(value) or "-"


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


def reasons(
    title: str,
    groups: Sequence[tuple[str, list[str]] | tuple[str, list[str], str]],
    most: int | None,
) -> Iterator[str]:
    """A titled list of reasons. Each group has a reason, its pods and perhaps a remark."""
    if groups:
        yield from ("", click.style(title, bold=True))
    for reason, pods, *remark in groups[:most]:
        names = listed(pods, most and _MOST_NAMES) + "".join(remark)
        yield from (click.style(line, fg="yellow") for line in wrap(names))
        yield from wrap(reason, "    ", "")
    if rest := sum(len(group[1]) for group in groups[most or len(groups) :]):
        yield f"and {counted(rest, 'more pod')}; add -o wide to see them"


def not_known(report: Json, most: int | None = None) -> Iterator[str]:
    groups = [(phrases.settled_by(rule), pods) for rule, pods in grids.not_known(report)]
    return reasons("Answers that may not hold", groups, most)
