"""The report as one self-contained HTML page. Every name passes through `_text`."""

import html
from collections.abc import Iterator
from importlib import resources

from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases
from gpuctl.report.grids import Grid
from gpuctl.text import printable

_MOST_ROWS = 2000
_LEGEND = {"booked": "booked", "free": "free", "stranded": "stranded", "out": "out of service"}


def render(report: Json) -> str:
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return template.replace("<!-- report -->", "\n".join(_body(report)))


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _body(report: Json) -> Iterator[str]:
    yield f"<h1>{_text(phrases.headline(report))}</h1>"
    yield from (f"<p>{_text(line)}</p>" for line in phrases.findings(report))
    if report["warnings"]:
        yield f"<details open><summary>Warnings ({len(report['warnings']):,})</summary><ul>"
        yield from (f"<li>{_text(warning)}</li>" for warning in report["warnings"])
        yield "</ul></details>"
    yield from _comparison(report)
    yield from _timeline(report)
    yield from _map(report)
    stuck: list[tuple[grids.Cell, ...]] = [
        (" ".join(pods), state, reason) for state, reason, pods in grids.stuck(report)
    ]
    for grid in (
        Grid("Not placed", ("pods", "state", "why"), stuck),
        Grid(
            "Answers that may not hold",
            ("pods", "why"),
            [(" ".join(pods), phrases.settled_by(rule)) for rule, pods in grids.not_known(report)],
        ),
        *grids.changes(report),
        grids.by_model(report),
        grids.by_namespace(report),
    ):
        yield from _table(grid)


def _map(report: Json) -> Iterator[str]:
    yield '<h2>Cards</h2><div class="tools"><input id="filter" type="search" '
    yield 'placeholder="Filter by node, model or pod" aria-label="Filter by node, model or pod">'
    yield from (
        f'<span><i class="key {kind}"></i>{label}</span>' for kind, label in _LEGEND.items()
    )
    yield '</div><pre id="detail">Point at a card, or select it, to see its pods.</pre>'
    yield '<div id="map">'
    for node in filter(lambda each: each["devices"], report["nodes"]):
        models = ", ".join(dict.fromkeys(card["model"] or "unknown" for card in node["devices"]))
        yield f"<section><h3>{_text(node['name'])}</h3><small>{_text(models)}</small><div>"
        yield "".join(_card(node, card) for card in node["devices"]) + "</div></section>"
    yield "</div>"


def _card(node: Json, card: Json) -> str:
    note = phrases.card_note(card) or node["unavailable"]
    out = node["unavailable"] or card.get("disabled") or card["healthy"] is False
    kind = "out" if out else "stranded" if card["stranded"] else "free"
    lines = [
        f"{node['name']} GPU {card['index']}, {card['model'] or 'unknown model'}: "
        f"{phrases.memory(card)} MiB, {card['usedCompute']} compute",
        note or (card["stranded"] and f"the rest is stranded {phrases.CAUSES[card['stranded']]}"),
        " ".join(card["pods"]),
    ]
    title = "&#10;".join(map(_text, filter(None, lines)))
    fill = f"--fill:{card['bookedShare']:.0%}"
    return f'<button class="{kind}" style="{fill}" title="{title}">{card["index"]}</button>'


def _comparison(report: Json) -> Iterator[str]:
    if not (rows := report.get("comparison")):
        return
    gpus = max(report["summary"]["gpus"], 1)
    yield '<h2>GPUs booked and stranded, by policy</h2><div class="chart">'
    for row in rows:
        booked, lost = row["bookedGpus"], row["strandedGpus"]
        yield (
            f'<b>{_text(row["policy"])}</b><div class="bar free">'
            f'<i class="booked" style="width:{booked / gpus:.2%}"></i>'
            f'<i class="stranded" style="width:{lost / gpus:.2%}"></i></div>'
            f"<span>{booked:,g} booked, {lost:,g} stranded, {row['pending']:,} pending</span>"
        )
    yield "</div>"


def _timeline(report: Json) -> Iterator[str]:
    if not (replay := report.get("replay")):
        return
    points = replay["timeline"]
    for key, title in (("gpusUsed", "GPUs in use"), ("waiting", "Pods waiting")):
        top = max(point[key] for point in points) or 1
        line = " ".join(f"{x},{100 - 100 * point[key] / top:.1f}" for x, point in enumerate(points))
        last = max(len(points) - 1, 1)
        yield (
            f"<h2>{title}, from 0 to {top:,g}, over {phrases.duration(replay['spanSeconds'])}</h2>"
            f'<svg viewBox="0 0 {last} 100" preserveAspectRatio="none" role="img" '
            f'aria-label="{title}"><polygon points="0,100 {line} {last},100"/></svg>'
        )


def _table(grid: Grid) -> Iterator[str]:
    if not grid.rows:
        return
    yield f'<h2>{_text(grid.title)}</h2><div class="scroll"><table><tr>'
    yield "".join(f"<th>{_text(name)}</th>" for name in grid.header) + "</tr>"
    for row in grid.rows[:_MOST_ROWS]:
        cells = (
            f"<td><div>{_text(cell)}</div></td>"
            if isinstance(cell, str)
            else f'<td class="number">{"" if cell is None else format(cell, ",")}</td>'
            for cell in row
        )
        yield f"<tr>{''.join(cells)}</tr>"
    yield "</table></div>"
    if len(grid.rows) > _MOST_ROWS:
        yield f"<p>And {len(grid.rows) - _MOST_ROWS:,} more, which -o json lists.</p>"
