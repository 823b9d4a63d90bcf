"""A whole simulation, from files to the report's document."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gpuctl.core.policies import DEFAULT_POLICY, make_policy, policy_names
from gpuctl.errors import InputError
from gpuctl.inputs.activity import read_idle_spells
from gpuctl.inputs.dump import read_dump
from gpuctl.inputs.model import Snapshot
from gpuctl.inputs.sharing import add_queues
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.inputs.usage import MAX_BUSY_PERCENT
from gpuctl.objects import gpuqueues, names
from gpuctl.objects.meta import Json
from gpuctl.report.document import document, summarise
from gpuctl.scheduling.shares import HALF_LIFE_S
from gpuctl.simulator import changes
from gpuctl.simulator.autoscaling import Scaling
from gpuctl.simulator.peaks import read_peaks
from gpuctl.simulator.repack import repack
from gpuctl.simulator.replay import replay, side_by_side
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
    against: str | None = None
    """A file with other GpuQueues, under which to replay the trace too."""
    activity: str | None = None
    """A file with a trace of use, for the replay."""
    half_life_s: float = HALF_LIFE_S


def simulate(
    question: Question, progress: Callable[[str], Progress] = lambda _: iter
) -> tuple[Json, Snapshot]:
    """The report, and the cluster as the run has left it."""
    make_policy(question.policy)  # a wrong name is refused before a long read
    peaks_mib = read_peaks(question.usage) if question.usage else None
    if question.activity and not question.replay:
        raise InputError("--activity is a trace of use for a replay; add --replay")
    spells = read_idle_spells(question.activity) if question.activity else None
    counts, dump = changes.counts_of(question.nodes), read_dump(question.files)
    added = list(changes.new_nodes(counts, [*dump.nodes, *dump.trace.nodes]))
    snapshot = snapshot_of(dump, added, question.scale)
    changes.add_copies(snapshot, dump, counts)
    del dump
    snapshot.state.shares.half_life_s = question.half_life_s
    as_if_gpuctl = added or question.adopt or peaks_mib
    untranslated = {} if as_if_gpuctl else snapshot.keep_untranslated()
    changes.adopt(snapshot, question.adopt)
    changes.drain(snapshot, question.drain)

    def run(on: Snapshot, policy: str) -> Json:
        if question.replay:
            by_team, scaling = question.against is not None, question.scaling
            told = replay(
                on, policy, progress(policy), scaling, by_team=by_team, idle_spells=spells
            )
            return {"replay": told}
        DryRun(on, policy, evicts=question.preempt).run(progress=progress(policy))
        return {}

    rows = {}
    for name in policy_names() if question.compare else ():
        if name != question.policy:
            other = snapshot.fork()
            extras = run(other, name)
            rows[name] = _row(name, summarise(other), extras)
    rival = _with_queues(snapshot, question) if question.against else None
    extras = run(snapshot, question.policy)
    if rival and question.against:
        under_others = run(rival, question.policy)["replay"]
        extras["replay"]["against"] = side_by_side(extras["replay"], under_others, question.against)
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


def _with_queues(snapshot: Snapshot, question: Question) -> Snapshot:
    if not question.replay:
        raise InputError("--against compares two replays; add --replay")
    dump, other = read_dump([question.against or ""]), snapshot.fork()
    if not dump.custom[names.GROUP, gpuqueues.KIND]:
        raise InputError(f"--against {question.against}: it has no GpuQueue; give a file of them")
    add_queues(dump, other)
    snapshot.warnings += [each for each in other.warnings if each not in snapshot.warnings]
    other.state.shares.half_life_s = question.half_life_s
    return other


def _row(policy: str, summary: Json, extras: Json) -> Json:
    kept = ("placed", "pending", "bookedGpus", "strandedGpus", "emptyGpus")
    waits = (
        {"meanWaitSeconds": extras["replay"]["waitSeconds"]["mean"]} if "replay" in extras else {}
    )
    return {"policy": policy, **{key: summary[key] for key in kept}, **waits}
