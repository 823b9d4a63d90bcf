"""A whole simulation, from files to the report's document."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gpuctl.core.policies import DEFAULT_POLICY, make_policy, policy_names
from gpuctl.inputs.dump import read_dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.inputs.usage import MAX_BUSY_PERCENT
from gpuctl.objects.meta import Json
from gpuctl.report.document import document, summarise
from gpuctl.simulator import changes
from gpuctl.simulator.autoscaling import Scaling
from gpuctl.simulator.peaks import read_peaks
from gpuctl.simulator.repack import repack
from gpuctl.simulator.replay import replay
from gpuctl.simulator.run import DryRun, Progress


@dataclass
class Question:
    files: Sequence[str]
    policy: str = DEFAULT_POLICY
    nodes: Sequence[str] = ()
    adopt: Sequence[str] = ()
    drain: Sequence[str] = ()
    scale: Mapping[str, int] = field(default_factory=dict)
    preempt: bool = False
    compare: bool = False
    replay: bool = False
    repack: bool = False
    usage: str | None = None
    headroom_percent: int = 20
    max_busy_percent: int = MAX_BUSY_PERCENT
    allow: frozenset[str] = frozenset()
    scaling: Scaling | None = None


def simulate(
    question: Question, progress: Callable[[str], Progress] = lambda _: iter
) -> tuple[Json, Snapshot]:
    """The report, and the cluster as the run has left it."""
    make_policy(question.policy)  # a wrong name is refused before a long read
    peaks_mib = read_peaks(question.usage) if question.usage else None
    counts, dump = changes.counts_of(question.nodes), read_dump(question.files)
    added = list(changes.new_nodes(counts, [*dump.nodes, *dump.trace.nodes]))
    snapshot = snapshot_of(dump, added, question.scale)
    changes.add_copies(snapshot, dump, counts)
    del dump
    as_if_gpuctl = added or question.adopt or peaks_mib
    untranslated = {} if as_if_gpuctl else snapshot.keep_untranslated()
    changes.adopt(snapshot, question.adopt)
    changes.drain(snapshot, question.drain)

    def run(on: Snapshot, policy: str) -> Json:
        if question.replay:
            return {"replay": replay(on, policy, progress(policy), question.scaling)}
        DryRun(on, policy, evicts=question.preempt).run(progress=progress(policy))
        return {}

    rows = {}
    for name in policy_names() if question.compare else ():
        if name != question.policy:
            other = snapshot.fork()
            extras = run(other, name)
            rows[name] = _row(name, summarise(other), extras)
    extras = run(snapshot, question.policy)
    snapshot.warn_of_mistakes(untranslated)
    if question.repack or peaks_mib:
        extras["repack"] = repack(
            snapshot,
            question.allow,
            peaks_mib,
            question.headroom_percent,
            question.max_busy_percent,
        )
    report: Json = document(snapshot) | {"policy": question.policy} | extras
    if question.compare:
        rows[question.policy] = _row(question.policy, report["summary"], extras)
        report["comparison"] = [rows[name] for name in policy_names()]
    return report, snapshot


def _row(policy: str, summary: Json, extras: Json) -> Json:
    kept = ("placed", "pending", "bookedGpus", "strandedGpus", "emptyGpus")
    waits = (
        {"meanWaitSeconds": extras["replay"]["waitSeconds"]["mean"]} if "replay" in extras else {}
    )
    return {"policy": policy, **{key: summary[key] for key in kept}, **waits}
