"""What the scheduling rules cost `simulate`: ``python -m benchmarks.rules``."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from benchmarks import synthetic
from benchmarks.offline import timed_afresh
from tests import fleets

REPLICAS, ZONES = 50, "abc"


def ruled(pod, number, apps):
    """Each third pod has a rule about its own workload. A workload is spread over the nodes."""
    app = number % apps
    name = pod["metadata"]["labels"]["app"] = f"app{app}"
    spread = {"topologyKey": fleets.ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"app": name}}
    return pod, {
        0: {"affinity": fleets.rule("podAntiAffinity", name, "kubernetes.io/hostname")},
        3: {"topologySpreadConstraints": [spread]},
        6: {"affinity": fleets.rule("podAffinity", name, fleets.ZONE)},
    }.get(app % 9, {})


def write(path, count, *, with_rules):
    items = list(synthetic.nodes(count))
    for number, node in enumerate(items[::2]):
        node["metadata"]["labels"][fleets.ZONE] = ZONES[number % len(ZONES)]
    pods = [*synthetic.bound(count), *synthetic.waiting(10 * count)]
    for number, each in enumerate(pods):
        pod, rules = ruled(each, number, len(pods) // REPLICAS)
        pod["spec"] |= rules if with_rules else {}
    path.write_text(json.dumps({"kind": "List", "items": items + pods}))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="a checkout of another version, to time side by side")
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=2, help="the quickest counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        full, plain, tenth = (
            write(Path(folder, f"{n}.json"), options.nodes // part, with_rules=rules)
            for n, (part, rules) in enumerate(((1, True), (1, False), (10, True)))
        )
        runs = {"with rules": (full, None), "a tenth": (tenth, None), "without": (plain, None)}
        runs |= {"baseline, without": (plain, options.baseline)} if options.baseline else {}
        jobs, rounds = list(runs.values()), []
        # A shared machine's speed drifts, so the runs that are compared most closely run at once.
        with ThreadPoolExecutor() as pool:
            for _ in range(options.rounds):
                whole, tenths = pool.submit(timed_afresh, *jobs[0]), [timed_afresh(*jobs[1])]
                while not whole.done():
                    tenths.append(timed_afresh(*jobs[1]))
                rounds.append([whole.result(), list(map(fmean, zip(*tenths, strict=True)))])
                rounds[-1] += pool.map(lambda job: timed_afresh(*job), jobs[2:])
    best = list(map(min, zip(*rounds, strict=True)))
    rows = [
        [name, seconds, round(peak_mib), best[0][0] / seconds, best[2][0] / seconds]
        for name, (seconds, peak_mib) in zip(runs, best, strict=True)
    ]
    header = ["Dump", "CPU s", "Peak MiB", "With rules / this", "Without / this"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".2f"))


if __name__ == "__main__":
    main()
