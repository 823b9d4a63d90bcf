"""How near the best `gpuctl plan` comes, and how fast: ``python -m benchmarks.planning TRACES``."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

from tabulate import tabulate

from benchmarks import protocol
from benchmarks.offline import side_by_side, timed, timed_afresh
from tests import checker, cut_fleets, stress_fleets
from tests.running import as_stdin, run

CUTS = {
    "6 sizes": {"pods": 5000, "sizes": 6},
    "36 sizes": {"pods": 5000, "sizes": 36},
    "36 sizes, tied to models": {"pods": 5000, "sizes": 36, "by_model": True},
    "36 sizes, 500 pods": {"pods": 500, "sizes": 36},
    "8 sizes, CPU binds": {"pods": 5000, "sizes": 8, "cpu_binds": True},
    "36 sizes, CPU binds": {"pods": 5000, "sizes": 36, "cpu_binds": True},
    "36 sizes, CPU binds, 1,000 pods": {"pods": 1000, "sizes": 36, "cpu_binds": True},
}
PREFIXES = (("default", 7336), ("gpuspec33", 5706), ("default", None), ("gpuspec33", None))


def planned(*arguments):
    began = time.process_time()
    report = json.loads(run("plan", *arguments, "--no-further", "-o", "json").stdout)
    return report, time.process_time() - began


def show(rows, header):
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".3f"), end="\n\n", flush=True)


def known_bests(scratch, _):
    rows, dump, prices = [], scratch / "dump.json", cut_fleets.prices(scratch / "prices.csv")
    fleets = {n: partial(cut_fleets.cut, s, **each) for s, (n, each) in enumerate(CUTS.items())}
    fleets |= {
        f"All sizes differ, {n} nodes": partial(cut_fleets.all_different, 0, n) for n in (30, 300)
    }
    for name, make in fleets.items():
        objects, best = make()
        dump.write_text(as_stdin(objects))
        report, seconds = planned(dump, "--prices", prices)
        checker.check_plan(objects, report)
        cost = report["plan"]["hourlyCost"]
        assert cost["lowerBound"] <= best and not report["plan"]["unplaced"]
        ratios = (cost[key] / best for key in ("planned", "lowerBound", "greedy"))
        rows.append([name, *ratios, round(seconds)])
    show(rows, ["Fleet", "Plan / best", "Bound / best", "Greedy / best", "CPU s"])


def traces(scratch, options):
    rows, pods, folder = [], scratch / "pods.csv", options.traces
    for trace, count in PREFIXES:
        header, *lines = protocol.pods_file(folder, trace).read_text().splitlines()
        # Without their times, all pods are there at once.
        kept = (",".join(line.split(",")[:6]) for line in (header, *lines[:count]))
        pods.write_text("\n".join(kept))
        report, seconds = planned(Path(folder, protocol.NODES), pods, "--no-buy")
        plan, cost = report["plan"], report["plan"]["hourlyCost"]
        figures = [round(cost["planned"]), round(cost["lowerBound"])]
        figures.append(round(cost["greedy"]) if cost["greedy"] else "holds fewer")
        left = f"{len(plan['unplaced'])}" + ", proved too few nodes" * plan["cannotSuffice"]
        ratio = cost["planned"] / cost["lowerBound"]
        rows.append([trace, len(lines[:count]), *figures, ratio, left, round(seconds)])
    show(rows, ["Trace", "Pods", "Plan", "Bound", "Greedy", "Plan / bound", "Left out", "CPU s"])


def scale(scratch, _):
    (dump := scratch / "dump.json").write_text(as_stdin(cut_fleets.scattered(0, 1000, 800)[0]))
    repack_s, _ = timed_afresh(dump, None, "--repack")
    seconds, peak_mib = timed_afresh(dump, None, "--no-further", verb="plan")
    report = planned(dump)[0]
    moved = len(report["plan"]["moves"]) / len(report["pods"])
    row = [len(report["pods"]), len(report["nodes"]), f"{moved:.0%}", round(seconds)]
    header = ["Pods", "Nodes kept", "Moved", "CPU s", "/ --repack", "Peak MiB"]
    show([[*row, round(seconds / repack_s, 1), round(peak_mib)]], header)


def many_sizes(scratch, options):
    """Hardly two pods are alike. The three runs share one core."""
    rows, dump, prices = [], scratch / "dump.json", cut_fleets.prices(scratch / "prices.csv")

    def run_of(checkout, *flags):
        with tempfile.TemporaryFile() as out:
            arguments = dump, "--prices", prices, "-o", "json", *flags
            seconds, _ = timed(*arguments, checkout=checkout, verb="plan", stdout=out)
            out.seek(0)
            return seconds, json.load(out)["plan"]["hourlyCost"]

    runs = [partial(run_of, None, "--no-further"), partial(run_of, None)]
    runs += [partial(run_of, options.baseline)] if options.baseline else []
    for nodes in options.nodes:
        dump.write_text(as_stdin(stress_fleets.varied(options.seed, nodes)))
        (seconds, cost), (further_s, _), *baseline = (each for (each,) in side_by_side(runs, 1))
        rows.append(
            [nodes, round(seconds), cost["planned"] / cost["lowerBound"], further_s / seconds]
        )
        for their_s, theirs in baseline:
            rows[-1] += [
                seconds / their_s,
                further_s / their_s,
                cost["planned"] / theirs["planned"],
            ]
    header = ["Nodes", "CPU s", "Plan / bound", "With what-ifs / without", "CPU / baseline"]
    show(rows, [*header, "With what-ifs / baseline", "Cost / baseline"])


if __name__ == "__main__":
    parts = {each.__name__: each for each in (known_bests, traces, scale, many_sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", help="the folder of the traces' CSV files")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--baseline", help="a checkout of another version, to compare with")
    parser.add_argument("--seed", type=int, default=0, help="of the fleets with many sizes")
    parser.add_argument("--nodes", type=int, nargs="+", default=[30, 300], help="of those fleets")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for part in [parts[options.only]] if options.only else parts.values():
            part(Path(temporary), options)
