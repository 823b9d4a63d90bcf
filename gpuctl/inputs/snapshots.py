"""A snapshot to answer questions from: `build`'s, and what its source says about its own limits."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuctl.core.model.inventory import Node
from gpuctl.inputs.build import build
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Origin, Snapshot
from gpuctl.objects import names
from gpuctl.objects.installation import TRANSLATE_LABEL, SchedulerProblem
from gpuctl.objects.ties import node_mark

_CLUSTER_KEYS = (
    "alpha.eksctl.io/cluster-name",
    "kubernetes.azure.com/cluster",
    "cluster.x-k8s.io/cluster-name",
)


@dataclass
class Listing(Dump):
    """A dump that gpuctl took itself, and so knows what is left out of."""

    context: str = ""
    complete: set[str] = field(default_factory=set)
    """The kinds of which it has every object."""
    only_namespace: str | None = None
    """Set if the user's rights reach no further than this namespace."""
    scheduler_problem: SchedulerProblem | None = None


def snapshot_of(
    dump: Dump, extra_nodes: Iterable[Node] = (), scale: Mapping[str, int] | None = None
) -> Snapshot:
    """The cluster that a dump describes. The arguments are `build`'s."""
    snapshot = build(dump, extra_nodes, scale)
    snapshot.origin = _origin(dump)
    marks = ((name, node_mark(node.metadata.annotations)) for name, node in dump.nodes.items())
    snapshot.kept_nodes = {name: mark for name, mark in marks if mark}
    for name, node in dump.nodes.items():
        if any(taint.key == names.NO_CARDS_TAINT for taint in node.spec.taints):
            snapshot.warnings.append(
                f"{name} offered no cards in time, and is given up; run `gpuctl doctor` on it, or "
                "delete it if its autoscaler does not"
            )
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
        snapshot.origin.cluster = dump.context or snapshot.origin.cluster
        if dump.scheduler_problem:
            snapshot.warnings.insert(0, dump.scheduler_problem.message)
        if dump.only_namespace:
            snapshot.warnings[:] = [
                f"your rights reach only the namespace {dump.only_namespace}, so nodes and other "
                "pods are unknown; the ClusterRole gpuctl-viewer shows them"
            ]
    return snapshot


def _origin(dump: Dump) -> Origin:
    nodes = [node.metadata for node in dump.nodes.values()]
    marks = (
        marks.get(key)
        for n in nodes[:1]
        for marks in (n.labels, n.annotations)
        for key in _CLUSTER_KEYS
    )
    stamps = [each.creation_timestamp or "" for each in nodes]
    stamps += [pod.metadata.creation_timestamp or "" for pod in dump.pods.values()]
    return Origin(next(filter(None, marks), ""), max(stamps, default="")[:10])
