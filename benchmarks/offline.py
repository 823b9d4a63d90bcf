"""How fast `simulate` is, as a process: ``python -m benchmarks.offline TRACES``."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks import protocol, synthetic


def timed(*arguments):
    """Seconds, and peak MiB."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "gpuctl", "simulate", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def traces(folder, scratch):
    rows = []
    for trace in protocol.TRACES:
        nodes, shapes = protocol.read(folder, trace)
        header, *lines = protocol.pods_file(folder, trace).read_text().splitlines()
        order = protocol.arrivals(shapes, 100 * sum(len(node.cards) for node in nodes), 42)
        pods = scratch / "pods.csv"
        pods.write_text("\n".join([header, *(lines[position] for position in order)]))
        seconds = [
            min(timed(Path(folder, protocol.NODES), pods, "--policy", name)[0] for _ in range(3))
            for name in ("binpack", "fgd", "lookahead")
        ]
        rows.append([trace, len(order), *seconds, seconds[2] / seconds[0]])
    header = ["Trace", "Pods", "binpack s", "fgd s", "lookahead s", "lookahead / binpack"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".1f"), end="\n\n", flush=True)


def scale(scratch):
    rows = []
    for nodes in (500, 5000):
        items = [*synthetic.nodes(nodes), *synthetic.bound(nodes), *synthetic.waiting(10 * nodes)]
        dump = scratch / "dump.json"
        dump.write_text(json.dumps({"kind": "List", "items": items}))
        del items
        # A fresh launcher, since a child's peak memory starts from its parent's.
        script = f"from benchmarks.offline import timed; print(*timed({str(dump)!r}, '-o', 'json'))"
        seconds, peak_mib = map(
            float, subprocess.check_output([sys.executable, "-c", script]).split()
        )
        rows.append(
            [
                nodes,
                20 * nodes,
                10 * nodes,
                seconds,
                seconds / (rows[0][3] if rows else seconds),
                round(peak_mib),
            ]
        )
    header = ["Nodes", "Bound", "Waiting", "Seconds", "Ratio", "Peak MiB"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", help="the folder of the traces' CSV files")
    with tempfile.TemporaryDirectory() as folder:
        traces(parser.parse_args().traces, Path(folder))
        scale(Path(folder))
