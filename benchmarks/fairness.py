"""Weights, and guests on kept cards, on 16 nodes of 8: ``python -m benchmarks.fairness``.

Both drive the replay's timeline in this process. For the weights each team always has jobs waiting.
"""

import argparse
import itertools
import math
import random
from collections import Counter

from msgspec.structs import replace
from tabulate import tabulate

from gpuctl.core.model.request import Request
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.snapshots import snapshot_of
from gpuctl.inputs.trace import read_trace
from gpuctl.objects.gpuqueues import GpuQueue, Quota
from gpuctl.scheduling.pods import PodState
from gpuctl.simulator.replay import replay
from gpuctl.simulator.run import DryRun
from gpuctl.simulator.timeline import Timeline

NODES, CARDS = 16, 128
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time"
FLAT = {"a": ("", 3), "b": ("", 1)}
TREE = {"x": ("", 3), "a": ("x", 2), "b": ("x", 1), "c": ("", 1)}
"""By queue, its parent and its weight."""
CASES = [
    ("flat", FLAT, {"a": (1, 75), "b": (1, 25)}),
    ("flat", FLAT, {"a": (8, 75), "b": (1, 25)}),
    ("flat", FLAT, {"a": (1, 75), "b": (8, 25)}),
    ("tree", TREE, {"a": (1, 50), "b": (1, 25), "c": (1, 25)}),
    ("tree", TREE, {"a": (8, 50), "b": (1, 25), "c": (1, 25)}),
    ("tree", TREE, {"a": (1, 50), "b": (8, 25), "c": (8, 25)}),
]
"""By team, the cards of each job and the percentage that its weight is worth."""


def snapshot_with(rows, columns=""):
    dump, nodes = Dump(), (f"n{number},1000,1024,8,H100" for number in range(NODES))
    for lines in (["sn,cpu_milli,memory_mib,gpu,model", *nodes], [HEADER + columns, *rows]):
        read_trace("\n".join(lines).encode(), "", dump.trace, [])
    return snapshot_of(dump)


def lasts_s(rng, mean_h):
    return int(rng.lognormvariate(math.log(mean_h * 3600) - 0.5, 1)) + 1


class Busy(Timeline):
    """A job that starts is followed by another of its team, until the time is up."""

    def __init__(self, snapshot, until_s, rng, mean_h):
        dry_run = DryRun(snapshot, "binpack")
        self.first_jobs, self.card_s = snapshot.waiting(), Counter()
        super().__init__(dry_run, self.first_jobs, replace(dry_run.options, keeps=True))
        self._until_s, self._rng, self._mean_h = until_s, rng, mean_h
        self._numbers = itertools.count()

    def _start(self, start):
        (booking,) = start.plan.bookings
        for_s = self.outcomes[booking.uid].lifetime_s = lasts_s(self._rng, self._mean_h)
        super()._start(start)
        left_s = self._until_s - self.now_s
        self.card_s[booking.namespace] += len(booking.grants) * max(min(for_s, left_s), 0)
        if left_s > 0:
            uid, shape = f"job {next(self._numbers)}", self.state.pods[booking.uid].request.shape
            request = Request(uid=uid, namespace=booking.namespace, name=uid, shape=shape)
            self.outcomes[uid].created_s = self.now_s
            self._enter(PodState(uid, booking.namespace, uid, request, uses_gpu=True))


def weights(queues, teams, days, mean_h):
    """Each team's percentage of the card-hours, and the percentage of all that were used."""
    rows = [
        f"{team}-{number},0,0,{cards},1000,0,1,{team}"
        for team, (cards, _) in teams.items()
        for number in range(8)
    ]
    snapshot = snapshot_with(rows, ",namespace")
    snapshot.state.set_queues(
        GpuQueue(name, (name,) if name in teams else (), (Quota(),), parent=parent, weight=weight)
        for name, (parent, weight) in queues.items()
    )
    run = Busy(snapshot, days * 86400, random.Random(1), mean_h)
    for pod in run.first_jobs:
        run.arrive(pod)
    run.close()
    total_s = run.card_s.total()
    return {t: 100 * run.card_s[t] / total_s for t in teams}, 100 * total_s / CARDS / days / 86400


def mixed_jobs(seed, days, mean_h, as_guests):
    """At 80% load. 2% are groups of 32 or 64 cards in pods of 8, and the rest one pod of 1 to 8."""
    rng, now_s = random.Random(seed), 0.0
    per_s = 0.8 * CARDS / ((0.02 * 48 + 0.98 * 3.75) * mean_h * 3600)
    while (now_s := now_s + rng.expovariate(per_s)) < days * 86400:
        times = f"{int(now_s)},{int(now_s) + lasts_s(rng, mean_h)}"
        if rng.random() < 0.02:
            pods = rng.choice([4, 8])
            yield from [f"group,0,0,8,1000,{times},{now_s},{pods},"] * pods
        else:
            yield f"small,0,0,{rng.choice([1, 2, 4, 8])},1000,{times},,,{as_guests}"


def guests(seeds, days, mean_h, as_guests):
    """The mean hours that small jobs and groups waited, and the percentage of card-hours lost.

    A guest waits from its arrival until the run that it finishes, which counts what it lost.
    """
    waits_s, hours = {"small": [], "group": []}, Counter()
    for seed in seeds:
        snapshot = snapshot_with(
            mixed_jobs(seed, days, mean_h, as_guests), ",group,group_min,guest"
        )
        pods, found = snapshot.waiting(), replay(snapshot, "binpack")
        hours.update(useful=found["usefulGpuHours"], lost=found["lostGpuHours"])
        for pod in pods:
            waits_s[pod.name].append(pod.bound_at_s - snapshot.outcome(pod).created_s)
    means_h = (sum(each) / len(each) / 3600 for each in waits_s.values())
    return [*means_h, 100 * hours["lost"] / hours.total()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("weights", "guests"))
    parser.add_argument("--days", type=int, default=20)
    parser.add_argument("--job-hours", type=float, default=8, help="the mean; lognormal")
    parser.add_argument("--seeds", type=int, default=3, help="for the guests")
    options = parser.parse_args()
    if options.only != "guests":
        table = []
        for shape, queues, teams in CASES:
            got, used = weights(queues, teams, options.days, options.job_hours)
            sizes, due = (", ".join(map(str, each)) for each in zip(*teams.values(), strict=True))
            table.append([shape, sizes, due, ", ".join(f"{n:.1f}" for n in got.values()), used])
        header = ["Queues", "Cards a job", "Due, %", "Got, %", "Used, %"]
        print(tabulate(table, header, tablefmt="rst", floatfmt=".1f"), flush=True)
    if options.only != "weights":
        asked = range(1, options.seeds + 1), options.days, options.job_hours
        table = [[name, *guests(*asked, name == "guests")] for name in ("plain", "guests")]
        header = ["Small jobs", "They wait, h", "Groups wait, h", "Lost, %"]
        print(tabulate(table, header, tablefmt="rst", floatfmt=".2f"))
