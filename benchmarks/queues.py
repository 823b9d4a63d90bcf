"""Lending between teams, against fixed quotas and one pool: ``python -m benchmarks.queues``.

Each team has 32 cards, and is busy and idle in exponential spells. While busy it submits jobs at a
rate that makes its demand, over all the time, 80% of its guarantee.
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.offline import timed

TEAMS, CARDS_EACH, DAYS = 4, 32, 14
SPELL_S, JOB_S, PATIENCE_S, MIN_RUNTIME_S = 12 * 3600, 2 * 3600, 3600, 300
JOBS = {
    "one pod of 1 to 8": (range(1, 9), False),
    "one pod of 1, 2, 4 or 8": ((1, 2, 4, 8), False),
    "a group of 1 to 8": (range(1, 9), True),
}
"""The sizes in cards, and whether a job is a group of one-card pods, which may span nodes."""
QUOTAS = {
    "fixed": {"guaranteed": CARDS_EACH, "limit": CARDS_EACH},
    "queues": {"guaranteed": CARDS_EACH},
    "pool": None,
}


def jobs(seed, sizes, as_groups):
    """Rows of a trace."""
    rng = random.Random(seed)
    per_s = 2 * 0.8 * CARDS_EACH / (sum(sizes) / len(sizes) * JOB_S)
    for team in range(TEAMS):
        now_s, busy = 0.0, rng.random() < 0.5
        while now_s < DAYS * 86400:
            end_s = min(now_s + rng.expovariate(1 / SPELL_S), DAYS * 86400)
            while busy and (now_s := now_s + rng.expovariate(per_s)) < end_s:
                lasts_s = rng.lognormvariate(math.log(JOB_S) - 0.5, 1)
                times = f"{int(now_s)},{int(now_s + lasts_s) + 1},{PATIENCE_S}"
                size, name = rng.choice(sizes), f"job-{now_s}"
                if as_groups:
                    yield from [f"{name},0,0,1,1000,{times},team-{team},{name},{size}"] * size
                else:
                    yield f"{name},0,0,{size},1000,{times},team-{team},,"
            now_s, busy = end_s, not busy


def replay(seed, quota, kind, checkout):
    """The report's `replay`, and the CPU seconds that it took."""
    nodes = (f"n{number},1000,1024,8,H100" for number in range(TEAMS * CARDS_EACH // 8))
    header = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,max_wait"
    files = {
        "nodes.csv": "\n".join(["sn,cpu_milli,memory_mib,gpu,model", *nodes]),
        "pods.csv": "\n".join([f"{header},namespace,group,group_min", *jobs(seed, *JOBS[kind])]),
    }
    for name in (f"team-{team}" for team in range(TEAMS) if quota):
        spec = {"namespaces": [name], "minRuntimeSeconds": MIN_RUNTIME_S, "quotas": [quota]}
        queue = {"apiVersion": "gpuctl.io/v1alpha1", "kind": "GpuQueue", "metadata": {"name": name}}
        files[f"{name}.json"] = json.dumps(queue | {"spec": spec})
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as report:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        cpu_s, _ = timed(folder, "--replay", "-o", "json", checkout=checkout, stdout=report)
        report.seek(0)
        return json.load(report)["replay"] | {"cpu_s": cpu_s}


def row(kind, seeds, checkout):
    found = {
        name: [replay(s, quota, kind, checkout) for s in seeds] for name, quota in QUOTAS.items()
    }
    fixed, queues, pool = (sum(each["usefulGpuHours"] for each in runs) for runs in found.values())
    teams = [team for each in found["queues"] for team in each["queues"]]
    on_time = sum(team["onTime"] for team in teams) / sum(t["withinGuarantee"] for t in teams)
    lost = sum(each["lostGpuHours"] for each in found["queues"])
    gap = (queues - fixed) / (pool - fixed)
    cpu_s = sum(each["cpu_s"] for runs in found.values() for each in runs)
    return [fixed, queues, pool, lost, f"{gap:.1%}", f"{on_time:.1%}", cpu_s]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--jobs", choices=JOBS, default="one pod of 1 to 8")
    parser.add_argument("--baseline", help="a checkout of another version, to replay too")
    options = parser.parse_args()
    chosen = range(options.first_seed, options.first_seed + options.seeds)
    versions = {"this": None} | ({"baseline": options.baseline} if options.baseline else {})
    rows = [[name, *row(options.jobs, chosen, checkout)] for name, checkout in versions.items()]
    header = ["Version", "Fixed", "Queues", "One pool", "Lost", "Gap closed", "On time", "CPU s"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=",.0f"))
