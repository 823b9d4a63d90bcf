"""How fast `simulate` is, as a process: ``python -m benchmarks.offline TRACES``."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import truediv
from pathlib import Path

from tabulate import tabulate

from benchmarks import protocol, synthetic


def timed(*arguments, checkout=None, verb="simulate"):
    """CPU seconds, and peak MiB. `checkout` is the folder of another version of gpuctl."""
    command = [sys.executable, "-m", "gpuctl", verb, *map(str, arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, cwd=checkout, **quiet)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def side_by_side(run, baseline):
    """This version's CPU time over the baseline's, with both on one core at the same time.

    The machine's speed changes from second to second, and this way it does so for both.
    """

    def seconds(checkout):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread and its child
        return run(checkout)[0]

    with ThreadPoolExecutor(2) as pool:
        return statistics.median(truediv(*pool.map(seconds, (None, baseline))) for _ in range(3))


def traces(folder, scratch, baseline):
    rows = []
    for trace in protocol.TRACES:
        nodes, shapes = protocol.read(folder, trace)
        header, *lines = protocol.pods_file(folder, trace).read_text().splitlines()
        order = protocol.arrivals(shapes, 100 * sum(len(node.cards) for node in nodes), 42)
        pods = scratch / "pods.csv"
        pods.write_text("\n".join([header, *(lines[position] for position in order)]))
        files = Path(folder, protocol.NODES).resolve(), pods
        rounds = [
            [timed(*files, "--policy", name)[0] for name in ("binpack", "fgd", "lookahead")]
            for _ in range(3)
        ]
        binpack_s, fgd_s, own_s = map(min, zip(*rounds, strict=True))
        rows.append([trace, len(order), binpack_s, fgd_s, own_s, own_s / binpack_s])
        if baseline:
            rows[-1].append(side_by_side(lambda c, f=files: timed(*f, checkout=c), baseline))
    header = ["Trace", "Pods", "binpack s", "fgd s", "lookahead s", "/ binpack", "/ baseline"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".2f"), end="\n\n", flush=True)


def timed_afresh(dump, checkout=None, *flags, verb="simulate"):
    """From a new launcher, since a child's peak memory starts from its parent's."""
    call = f"timed({str(dump)!r}, '-o', 'json', *{flags!r}, checkout={checkout!r}, verb={verb!r})"
    script = f"from benchmarks.offline import timed; print(*{call})"
    return [float(each) for each in subprocess.check_output([sys.executable, "-c", script]).split()]


def scale(scratch, baseline):
    rows = []
    for nodes in (500, 5000):
        items = [*synthetic.nodes(nodes), *synthetic.bound(nodes), *synthetic.waiting(10 * nodes)]
        dump = scratch / "dump.json"
        dump.write_text(json.dumps({"kind": "List", "items": items}))
        del items
        seconds, peak_mib = timed_afresh(dump, None)
        growth = seconds / (rows[0][3] if rows else seconds)
        rows.append([nodes, 20 * nodes, 10 * nodes, seconds, growth, round(peak_mib)])
        rows[-1] += [side_by_side(partial(timed_afresh, dump), baseline)] if baseline else []
    header = ["Nodes", "Bound", "Waiting", "CPU s", "Growth", "Peak MiB", "/ baseline"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", help="the folder of the traces' CSV files")
    parser.add_argument("--baseline", help="a checkout of another version, to time side by side")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        traces(options.traces, Path(folder), options.baseline)
        scale(Path(folder), options.baseline)
