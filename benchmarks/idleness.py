"""What a threshold for idle pods frees on real use: ``python -m benchmarks.idleness TRACES``.

Each pod of Alibaba's GenAI trace has a card, which its queue guarantees. Another team always has
jobs of an hour waiting.
"""

import argparse
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.periods import genai_samples
from tests.running import simulate
from tests.testbed.specs import gpuqueue

_PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,namespace,max_wait"
_JOB_S, _JOB_EVERY_S, _PATIENCE_S = 3600, 30, 600


def write(folder, duty, memory):
    """The nodes and pods, and the use with and without memory. A missing sample stays a gap."""
    first_s = min(times_s[0] for times_s, _ in memory.values())
    pods, use = [_PODS], ["name,time,utilization,memory"]
    for name, (times_s, used) in memory.items():
        pods.append(f"{name},0,0,1,1000,{times_s[0] - first_s:.0f},{times_s[-1] - first_s:.0f},a,")
        percent = dict(zip(*duty.get(name, ((), ())), strict=True))
        for at_s, amount in zip(times_s, used, strict=True):
            use.append(f"{name},{at_s - first_s:.0f},{percent.get(at_s, '')},{amount:.0f}")
    last_s = int(max(times_s[-1] for times_s, _ in memory.values()) - first_s)
    for at_s in range(1, last_s, _JOB_EVERY_S):
        pods.append(f"job-{at_s},0,0,1,1000,{at_s},{at_s + _JOB_S},b,{_PATIENCE_S}")
    nodes = ["sn,cpu_milli,memory_mib,gpu,model", *(f"n{n},1,1,1,A10" for n in range(len(memory)))]
    busy = [row.rpartition(",")[0] for row in use]
    for name, rows in {"nodes": nodes, "pods": pods, "use": use, "busy": busy}.items():
        (folder / f"{name}.csv").write_text("\n".join(rows))


def row(folder, cards, minutes, use):
    rule = {"afterSeconds": 60 * minutes, "action": "Reclaim"}
    queues = [gpuqueue("a", {"guaranteed": cards}, idle=rule), gpuqueue("b")]
    files = folder / "nodes.csv", folder / "pods.csv", "--activity", folder / f"{use}.csv"
    idle = simulate(*files, "--replay", "--policy", "binpack", objects=queues)["replay"]["idle"]
    freed = f"{idle['freedGpuHours'] / idle['bookedGpuHours']:.1%}"
    costs = (idle[key] for key in ("restarts", "meanWaitSeconds", "maxWaitSeconds"))
    return [minutes, {"use": "yes", "busy": "no"}[use], idle["bookedGpuHours"], freed, *costs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", help="the folder with the trace's two archives")
    duty, memory = genai_samples(parser.parse_args().traces)
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), duty, memory)
        cases = (10, "use"), (30, "use"), (60, "use"), (30, "busy")
        rows = [row(Path(scratch), len(memory), *each) for each in cases]
    header = ["Minutes", "Memory", "Booked h", "Freed", "Restarts", "Mean wait s", "Longest s"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=",.0f"))
