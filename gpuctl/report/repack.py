"""The answer of `gpuctl repack`, as JSON and as text."""

from collections.abc import Iterable

from gpuctl.core.model.inventory import GPUCTL
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases
from gpuctl.report.document import VERSION, encode_move, encode_tie, encode_unknown
from gpuctl.report.terminal import reasons, table, wrap
from gpuctl.scheduling.repack import Repack
from gpuctl.text import counted, listed

_MOST_ROWS = 20


def not_served(snapshot: Snapshot) -> dict[str, str]:
    """The nodes whose pods gpuctl cannot steer, in the form of `Snapshot.kept_nodes`."""
    nodes = (node for node in snapshot.ledger.nodes() if node.system != GPUCTL)
    return {node.name: "as another system's" for node in nodes}


def encode_repack(snapshot: Snapshot, plan: Repack, resized: Iterable[str] = ()) -> Json:
    """The fields that `repack` and `simulate --repack` share. `resized` has pods' UIDs."""
    disturbed = [*resized, *(move.before.uid for move in plan.moves)]
    return {
        "nodesFreed": len(plan.freed_nodes),
        "freedNodes": plan.freed_nodes,
        "moves": [encode_move(snapshot.ledger, move) for move in plan.moves],
        "left": [encode_tie(booking, tie) for booking, tie in plan.left],
        "cutShort": plan.ran_out,
        **encode_unknown(snapshot.doubts_about_evicting(disturbed)),
    }


def document(snapshot: Snapshot, plan: Repack) -> Json:
    return {"version": VERSION, **encode_repack(snapshot, plan), "warnings": snapshot.warnings}


def render(answer: Json, *, applies: bool) -> str:
    moves, nodes = answer["moves"], answer["freedNodes"]
    headline = "No node can be emptied."
    if moves:
        rules = phrases.condition(each["rule"] for each in answer.get("unknown", ()))
        headline = f"Moving {counted(len(moves), 'pod')} empties {counted(len(nodes), 'node')}"
        headline += f"{rules}: {listed(nodes, 8)}."
        if not applies:
            headline += " Add --apply to do it."
    if answer["cutShort"]:
        headline += " The search was cut short."
    rows: list[tuple[str | int | float | None, ...]]
    rows = [(m["pod"], phrases.place(m["from"]), phrases.place(m["to"])) for m in moves]
    return "\n".join(
        [
            *wrap(headline),
            *table(grids.Grid("Moves, in order", ("pod", "from", "to"), rows)),
            *reasons("Left where they are", grids.by_reason(answer["left"]), _MOST_ROWS),
        ]
    )
