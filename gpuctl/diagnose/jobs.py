"""`gpuctl explain` for a group or a workload: how much of it fits, and what the rest would take."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from gpuctl.diagnose import doubts
from gpuctl.errors import InputError
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.kinds import BY_NAME, KINDS
from gpuctl.inputs.model import BOUND, INVALID, PENDING, PLACED, Snapshot
from gpuctl.inputs.workloads.owners import Key, owner_key, workload_of
from gpuctl.objects.meta import Json
from gpuctl.objects.pods import Pod
from gpuctl.report.document import VERSION, encode_unknown
from gpuctl.scheduling.pods import PodState, Problem
from gpuctl.scheduling.shortfall import shortfall, standings
from gpuctl.scheduling.workloads import Workload
from gpuctl.simulator.run import DryRun
from gpuctl.text import quoted

GROUP = "group"
_STATES = INVALID, PENDING, PLACED, BOUND


class Job(Struct, frozen=True):
    """The pods that a name stands for."""

    key: Key
    pods: list[PodState]


def find_job(dump: Dump, snapshot: Snapshot, name: str, namespace: str | None) -> Job | None:
    """What ``[NAMESPACE/][KIND/]NAME`` means. A group comes before a workload of its name."""
    *qualifiers, last = name.split("/")
    state, found = snapshot.state, defaultdict[Key, list[PodState]](list)
    for group in state.groups:
        if group.key[1] == last:
            found[group.key[0], GROUP, last] += group.members.values()
    for pod in dump.pods.values():
        if pod.uid in state.pods:
            for key in {key for key in _owners(pod, dump) if key and key[2] == last}:
                found[key].append(state.pods[pod.uid])

    def is_meant(key: Key) -> bool:
        row, kind = BY_NAME.get(key[1]), key[1].lower()
        spellings = (
            kind,
            f"{kind}s",
            *(row.aliases if row else ()),
            *("podgroup",) * (kind == GROUP),
        )
        return namespace in (None, key[0]) and all(
            word == key[0] or word.lower().partition(".")[0] in spellings for word in qualifiers
        )

    keys = sorted(filter(is_meant, found), key=lambda key: (key[1] != GROUP, key))
    others = [key for key in keys[1:] if not set(found[key]) <= set(found[keys[0]])]
    if others and (keys[0][1] != GROUP or any(key[0] != keys[0][0] for key in others)):
        known = ", ".join(f"{ns}/{kind.lower()}/{each}" for ns, kind, each in keys[:8])
        raise InputError(f"{quoted(name)} is ambiguous; write one of {known}")
    if not keys:
        return None
    pods = found[keys[0]]
    return Job(keys[0], [pod for pod in pods if not pod.terminating] or pods)


def explain_job(snapshot: Snapshot, job: Job, policy_name: str) -> Json:
    """The pods that are ahead of it in the queue are placed first, as in `simulate`."""
    waiting, problem = [pod for pod in job.pods if pod.waiting], None
    if snapshot.only_namespace:
        for pod in waiting:
            doubts.leave_unjudged(snapshot, pod)
    elif waiting:
        problem = _place(snapshot, job, waiting, policy_name)
    states = Counter(map(snapshot.state_of, job.pods))
    kinds = (INVALID, PLACED, BOUND) if _has_minimum(snapshot, job) else _STATES
    problems = (snapshot.problem_of(pod) for pod in job.pods if pod.booking is None)
    invalid = (p.problem for p in job.pods if snapshot.state_of(p) == INVALID)
    problem = next(invalid, None) or problem or next(filter(None, problems), None)
    unknown = (each for pod in job.pods for each in snapshot.outcome(pod).unknown)
    return {
        "version": VERSION,
        "namespace": job.key[0],
        "name": job.key[2],
        "kind": job.key[1],
        "state": next(each for each in kinds if states[each]),
        "code": problem.code if problem else None,
        "reason": problem.reason if problem else None,
        "members": {each: states[each] for each in (BOUND, PLACED, PENDING, INVALID)},
        "nodes": sorted({pod.booking.node for pod in job.pods if pod.booking}),
        **encode_unknown(tuple(dict.fromkeys(unknown))),
        "warnings": snapshot.warnings,
    }


def _has_minimum(snapshot: Snapshot, job: Job) -> bool:
    """Whether it runs, because all of it that waits is beyond the minimum of a group."""
    groups = (snapshot.state.groups.of(pod.uid) for pod in job.pods if pod.booking is None)
    return any(pod.booking for pod in job.pods) and all(
        group and group.placed and not group.lacking and not group.terms.problem for group in groups
    )


def _place(
    snapshot: Snapshot, job: Job, waiting: list[PodState], policy_name: str
) -> Problem | None:
    """Offer its pods in their turn. Returns why some are left."""
    snapshot.keep_untranslated()
    run, state = DryRun(snapshot, policy_name, preempts=True), snapshot.state
    run.run(until=waiting)
    stuck = [pod for pod in waiting if pod.waiting]
    for pod in stuck:
        if (group := state.groups.gathering(pod.uid)) and (group.lacking or group.terms.problem):
            return snapshot.problem_of(pod)
    if not stuck or (own := snapshot.problem_of(stuck[0])) is None:
        return None
    said = f"{len(job.pods) - len(stuck):,} of {len(job.pods):,} fit"
    if _has_minimum(snapshot, job):
        said = f"it has its minimum, and {said}"
    if requests := tuple(pod.request for pod in stuck if pod.request and pod.uses_gpu):
        workload = Workload(requests)
        said = "; ".join(
            (said, *shortfall(state, workload, run.candidates).lack, *standings(state, workload))
        )
    return Problem(own.code, f"{said}; {stuck[0].name}: {own.reason}")


def _owners(pod: Pod, dump: Dump) -> Iterator[Key | None]:
    """A live cluster's workloads are not read, so the labels that their controllers write count."""
    yield from (owner_key(pod), workload_of(pod, dump.workloads))
    owner = BY_NAME.get(direct[1]) if (direct := owner_key(pod)) else None
    for kind in () if dump.workloads else KINDS:
        if owner and owner.label == kind.label:  # several kinds write one label
            continue
        if name := pod.metadata.labels.get(kind.label or ""):
            yield pod.namespace, kind.name, name
