"""A snapshot to answer questions from: `build`'s, and what its source says about its own limits."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuctl.core.model.inventory import Node
from gpuctl.inputs.build import build
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.objects import names
from gpuctl.objects.installation import TRANSLATE_LABEL, SchedulerProblem
from gpuctl.objects.ties import node_mark


@dataclass
class Listing(Dump):
    """A dump that gpuctl took itself, and so knows what is left out of."""

    complete: set[str] = field(default_factory=set)
    """The kinds of which it has every object."""
    only_namespace: str | None = None
    """Set if the user's rights reach no further than this namespace."""
    scheduler_problem: SchedulerProblem | None = None


def snapshot_of(
    dump: Dump, extra_nodes: Iterable[Node] = (), scale: Mapping[str, int] | None = None
) -> Snapshot:
    """The arguments are `build`'s."""
    snapshot = build(dump, extra_nodes, scale)
    marks = ((name, node_mark(node.metadata.annotations)) for name, node in dump.nodes.items())
    snapshot.kept_nodes = {name: mark for name, mark in marks if mark}
    snapshot.budgets_listed = bool(dump.budgets)
    snapshot.installed = any(
        node.metadata.uid and names.GPU in node.status.capacity for node in dump.nodes.values()
    )
    for raw in dump.others.get(("", "Namespace"), {}).values():
        metadata = raw["metadata"]
        translated = (metadata.get("labels") or {}).get(TRANSLATE_LABEL) == "true"
        snapshot.translates[metadata["name"]] = translated
    if isinstance(dump, Listing):
        for kind in dump.complete - {"PodDisruptionBudget"}:
            snapshot.state.rules.mark_complete(kind)
        snapshot.budgets_listed = "PodDisruptionBudget" in dump.complete
        snapshot.only_namespace = dump.only_namespace
        snapshot.scheduler_problem = dump.scheduler_problem
    return snapshot
