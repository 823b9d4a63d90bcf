"""The forms in which `simulate` and `status` print their report."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuctl.cli import output
from gpuctl.text import quoted

if TYPE_CHECKING:
    from gpuctl.inputs.model import Snapshot

F = TypeVar("F", bound=Callable[..., Any])
FORMS = ("table", "wide", "json", "csv", "html")
_ROWS = ("card", "pod", "namespace", "pool", "zone", "model", "owner")


def rows_of(_: click.Context, __: click.Parameter, by: str) -> str:
    """Checks `--by`."""
    by = by.replace("label=", "label:", 1)
    if by not in _ROWS and not (by.startswith("label:") and by.removeprefix("label:")):
        raise click.BadParameter(f"{quoted(by)}; write {', '.join(_ROWS)} or label:KEY")
    return by


def view_options(command: F) -> F:
    """Adds `--by` and `--output`."""
    forms = click.Choice(FORMS)
    described = "wide lists every card and pod, however many."
    form = click.option("-o", "--output", "form", type=forms, default="table", help=described)
    by = click.option(
        "--by",
        metavar="ROWS",
        default="card",
        callback=rows_of,
        shell_complete=lambda _, __, typed: [each for each in _ROWS if each.startswith(typed)],
        help=f"{', '.join(_ROWS)} or label:KEY.  [default: card]",
    )
    return by(form(command))


def show_idle(report: dict[str, Any], snapshot: "Snapshot", form: str) -> None:
    from gpuctl.report import grids, spreadsheet, terminal

    if form in ("json", "html"):
        show_report(report, snapshot, "card", form)
        return
    if form == "csv":
        output.show(spreadsheet.render(grids.idle(report)))
    else:
        output.show("\n".join(terminal.table(grids.idle(report))[1:]) or "No pod is idle so long.")
    output.warn(report["warnings"], 20)


def show_report(report: dict[str, Any], snapshot: "Snapshot", by: str, form: str) -> None:
    from gpuctl.report import grids, holdings

    if by not in grids.VIEWS:
        report["groups"] = holdings.groups(snapshot, by)

    def grid() -> grids.Grid:
        return grids.VIEWS[by](report) if by in grids.VIEWS else grids.by_group(report["groups"])

    if form == "json":
        output.show_json(report)
    elif form == "html":
        from gpuctl.report import page

        output.show_page(page.render(report, snapshot.origin))
    elif form == "csv":
        from gpuctl.report import spreadsheet

        output.show(spreadsheet.render(grid()))
    else:
        from gpuctl.report import terminal

        if by == "card":
            output.show(terminal.render(report, everything=form == "wide"))
        else:
            output.show("\n".join(terminal.table(grid())[1:]) or "No pod uses a GPU.")
    output.warn(report["warnings"], None if form == "wide" else 20)
