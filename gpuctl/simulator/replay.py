"""`--replay`: a trace in time, and its figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from gpuctl.errors import InputError
from gpuctl.inputs.activity import Spell
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.meta import Json
from gpuctl.scheduling.pods import PodState
from gpuctl.simulator.autoscaling import Autoscaler, Scaling
from gpuctl.simulator.idleness import Idleness
from gpuctl.simulator.run import DryRun, Progress
from gpuctl.simulator.timeline import GRACE_S, Timeline

_POINTS = 100


def replay(
    snapshot: Snapshot,
    policy_name: str,
    progress: Progress = iter,
    scaling: Scaling | None = None,
    *,
    by_team: bool = False,
    idle_spells: Mapping[str, Sequence[Spell]] | None = None,
) -> Json:
    """The report's `replay`."""
    arrivals, outcome = snapshot.waiting(), snapshot.outcome
    untimed = next((pod for pod in arrivals if outcome(pod).created_s is None), None)
    if untimed or not arrivals:
        who = f"{untimed.name} has none" if untimed else "the input has no such pod"
        raise InputError(
            f"--replay needs a trace CSV with creation_time and deletion_time, and {who}; "
            "add those columns, or leave the flag out"
        )
    dry_run = DryRun(snapshot, policy_name)
    impatient = any(outcome(pod).max_wait_s is not None for pod in arrivals)
    is_shared = bool(snapshot.state.queues or snapshot.state.groups or impatient)
    options = replace(dry_run.options, preempts=True, keeps=True)
    run = Timeline(dry_run, arrivals, scaling.options(options) if scaling else options)
    autoscaler = (scaling.autoscaler or Autoscaler)(run, scaling) if scaling else None
    idleness = Idleness(run, arrivals, idle_spells) if idle_spells else None
    for pod in progress(sorted(arrivals, key=lambda each: outcome(each).created_s or 0)):
        run.arrive(pod)
    run.close()
    gpus = sum(len(node.cards) for node in snapshot.ledger.nodes())
    waits_s = [waited_s for pod in arrivals if (waited_s := outcome(pod).waited_s) is not None]
    figures = _figures(waits_s, run.steps, gpus) | {
        "neverStarted": len(arrivals) - len(waits_s),
        "evictions": run.evictions,
        "usefulGpuHours": round(run.useful_s / 3600, 2),
        "lostGpuHours": round(run.lost_s / 3600, 2),
    }
    if is_shared:
        figures |= {"gaveUp": run.gave_up, "queues": _by_queue(run, arrivals)}
    if is_shared or by_team:
        figures["teams"] = _by_team(run, arrivals)
    if idleness is not None:
        figures["idle"] = idleness.figures()
        queues = snapshot.state.queues.by_name.values()
        if not any(each.idle and each.idle.reclaims for each in queues):
            snapshot.warnings.append(
                "no GpuQueue has its idle pods give way, so they are only the first victims; give "
                "one `idle: {afterSeconds: 1800, action: Reclaim}`"
            )
    if autoscaler is not None:
        figures |= autoscaler.figures() | {"gpus": max(gpus, autoscaler.peak_cards)}
    return figures


def _by_queue(run: Timeline, arrivals: Sequence[PodState]) -> list[Json]:
    """A pod within the guarantee is on time if it starts as soon as any borrower must have left."""
    queues, members = run.state.queues, defaultdict[str, list[PodState]](list)
    promise_s = max((each.min_runtime_s for each in queues.by_name.values()), default=0) + GRACE_S
    for pod in arrivals:
        if queue := queues.of(pod.namespace):
            members[queue.name].append(pod)
    rows = []
    for name, pods in sorted(members.items()):
        waits_s = {p.uid: s for p in pods if (s := run.outcomes[p.uid].waited_s) is not None}
        entitled = [pod.uid for pod in pods if pod.uid in run.entitled]
        rows.append(
            {
                "name": name,
                "pods": len(pods),
                "started": len(waits_s),
                "meanWaitSeconds": round(sum(waits_s.values()) / max(len(waits_s), 1), 1),
                "withinGuarantee": len(entitled),
                "onTime": sum(waits_s.get(uid, promise_s + 1) <= promise_s for uid in entitled),
                "gpuHours": round(
                    sum(run.held_s[n] for n in {p.namespace for p in pods}) / 3600, 2
                ),
            }
        )
    return rows


def _by_team(run: Timeline, arrivals: Sequence[PodState]) -> list[Json]:
    """By namespace, since two sets of queues may divide those differently."""
    waits_s: dict[str, list[int]] = {pod.namespace: [] for pod in arrivals}
    for pod in arrivals:
        if (waited_s := run.outcomes[pod.uid].waited_s) is not None:
            waits_s[pod.namespace].append(waited_s)
    return [
        {
            "namespace": namespace,
            "started": len(own),
            "gpuHours": round(run.held_s[namespace] / 3600, 2),
            "meanWaitSeconds": round(sum(own) / max(len(own), 1), 1),
            "p95WaitSeconds": int(np.quantile(own or [0], 0.95, method="inverted_cdf")),
        }
        for namespace, own in sorted(waits_s.items())
    ]


def side_by_side(given: Json, other: Json, file: str) -> Json:
    """The `against` of a report, from two replays of one trace."""
    pairs = zip(given["teams"], other["teams"], strict=True)
    totals = ("started", "waitSeconds", "evictions", "usefulGpuHours", "lostGpuHours")
    return {
        "file": file,
        **{key: other[key] for key in (*totals, "idle") if key in other},
        "teams": [{"namespace": a["namespace"], "given": a, "other": b} for a, b in pairs],
    }


def _figures(waits_s: list[int], steps: list[tuple[int, float, int]], gpus: int) -> Json:
    times_s, used, waiting = np.array(steps).T
    span_s = times_s[-1] - times_s[0]
    mean_used = (used[:-1] * np.diff(times_s)).sum() / span_s if span_s else used[-1]
    moments_s = np.unique(np.linspace(times_s[0], times_s[-1], _POINTS).round())
    latest = np.searchsorted(times_s, moments_s, side="right") - 1
    waits = np.array(waits_s or [0])
    return {
        "started": len(waits_s),
        "waited": int((waits > 0).sum()),
        "waitSeconds": {
            "mean": round(float(waits.mean()), 1),
            "p50": int(np.quantile(waits, 0.5, method="inverted_cdf")),
            "p95": int(np.quantile(waits, 0.95, method="inverted_cdf")),
            "p99": int(np.quantile(waits, 0.99, method="inverted_cdf")),
            "max": int(waits.max()),
        },
        "spanSeconds": int(span_s),
        "meanGpusUsed": round(float(mean_used), 2),
        "peakGpusUsed": float(used.max()),
        "gpus": gpus,
        "timeline": [
            {"seconds": int(moment), "gpusUsed": float(used[i]), "waiting": int(waiting[i])}
            for moment, i in zip(moments_s, latest, strict=True)
        ],
    }
