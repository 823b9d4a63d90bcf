"""How fast `simulate` is, as a process: ``python -m benchmarks.offline TRACES [PART...]``."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tabulate import tabulate

from benchmarks import protocol, synthetic

_BOOKED = re.compile(r"GPUs: ([\d,.]+) booked")


def timed(*arguments, checkout=None, verb="simulate", stdout=subprocess.DEVNULL):
    """CPU seconds, and peak MiB. `checkout` is the folder of another version of gpuctl."""
    command = [sys.executable, "-m", "gpuctl", verb, *map(str, arguments)]
    process = subprocess.Popen(command, cwd=checkout, stdout=stdout, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def timed_afresh(dump, checkout=None, *flags, verb="simulate"):
    """From a new launcher, since a child's peak memory starts from its parent's."""
    call = f"timed({str(dump)!r}, '-o', 'json', *{flags!r}, checkout={checkout!r}, verb={verb!r})"
    script = f"from benchmarks.offline import timed; print(*{call})"
    return [float(each) for each in subprocess.check_output([sys.executable, "-c", script]).split()]


def side_by_side(runs, rounds):
    """Each run's results, by round. They take turns on one core, a time slice each.

    The machine's speed changes from second to second, and this way it does so for all of them.
    """

    def on_one_core(run):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread and its child
        return run()

    with ThreadPoolExecutor(len(runs)) as pool:
        return list(zip(*(list(pool.map(on_one_core, runs)) for _ in range(rounds)), strict=True))


def _seconds(results):
    return statistics.median(each[0] for each in results)


def _ratio(results, others):
    return statistics.median(a[0] / b[0] for a, b in zip(results, others, strict=True))


def _checkouts(options):
    return (None, options.baseline) if options.baseline else (None,)


def _resampled(folder, trace, scratch):
    """The files of the trace at 130% of its GPUs, and the number of pods."""
    nodes, shapes = protocol.read(folder, trace)
    header, *lines = protocol.pods_file(folder, trace).read_text().splitlines()
    order = protocol.arrivals(shapes, 100 * sum(len(node.cards) for node in nodes), 42)
    pods = scratch / "pods.csv"
    pods.write_text("\n".join([header, *(lines[position] for position in order)]))
    return (Path(folder, protocol.NODES).resolve(), pods), len(order)


def _packed(files, checkout):
    """CPU seconds, and the cards that were booked."""
    with tempfile.TemporaryFile("w+") as report:
        seconds, _ = timed(*files, checkout=checkout, stdout=report)
        report.seek(0)
        return seconds, _BOOKED.search(report.read())[1]


def _show(header, rows):
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".2f"), end="\n\n", flush=True)


def traces(options, scratch):
    rows = []
    for trace in protocol.TRACES:
        files, pods = _resampled(options.traces, trace, scratch)
        runs = [partial(_packed, files, checkout) for checkout in _checkouts(options)]
        own, *others = side_by_side(runs, options.rounds)
        rows.append([trace, pods, _seconds(own), own[0][1]])
        for baseline in others:
            rows[-1] += [_ratio(own, baseline), baseline[0][1]]
    _show(["Trace", "Pods", "CPU s", "Cards booked", "CPU / baseline", "Baseline's cards"], rows)


def policies(options, scratch):
    rows, names = [], ("binpack", "fgd", "lookahead")
    for trace in protocol.TRACES:
        files, _ = _resampled(options.traces, trace, scratch)
        runs = [partial(timed, *files, "--policy", name) for name in names]
        found = side_by_side(runs, options.rounds)
        rows.append([trace, *map(_seconds, found), _ratio(found[-1], found[0])])
    _show(["Trace", *(f"{name} s" for name in names), "lookahead / binpack"], rows)


def scale(options, scratch):
    rows = []
    for nodes in (500, 5000):
        items = [*synthetic.nodes(nodes), *synthetic.bound(nodes), *synthetic.waiting(10 * nodes)]
        dump = scratch / "dump.json"
        dump.write_text(json.dumps({"kind": "List", "items": items}))
        del items
        runs = [partial(timed_afresh, dump, checkout) for checkout in _checkouts(options)]
        own, *others = side_by_side(runs, options.rounds)
        rows.append([nodes, 20 * nodes, 10 * nodes, _seconds(own), round(own[0][1])])
        rows[-1] += [_ratio(own, baseline) for baseline in others]
    _show(["Nodes", "Bound", "Waiting", "CPU s", "Peak MiB", "CPU / baseline"], rows)


def main():
    parts = {part.__name__: part for part in (traces, scale, policies)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", help="the folder of the traces' CSV files")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--baseline", help="a checkout of another version, to time side by side")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for checkout in _checkouts(options):  # so that no timed run compiles the modules
        timed("examples/teams.yaml", checkout=checkout)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or parts:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
