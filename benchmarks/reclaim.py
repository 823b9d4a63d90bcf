"""How the cost of reclaim grows with the cluster: ``python -m benchmarks.reclaim``.

One team has borrowed every card, in pods of one card. Another takes its quarter back.
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

from tabulate import tabulate

from benchmarks import synthetic
from benchmarks.offline import side_by_side, timed
from tests.testbed import specs


def _borrower(node, card):
    name, started_s = f"lent-{node}-{card}", (node * 37 + card * 11) % 3600
    made = specs.pod(name, namespace="borrower", compute=100, nodeName=f"n{node}")
    device = {"uuid": f"GPU-n{node}-{card}", "memoryMiB": synthetic.CARD_MIB, "compute": 100}
    record = {"version": 1, "podUID": name, "node": f"n{node}", "containers": {"main": [device]}}
    made["metadata"]["uid"] = name
    made["metadata"]["annotations"]["gpuctl.io/allocation"] = json.dumps(record)
    started = f"2025-01-01T00:{started_s // 60:02}:{started_s % 60:02}Z"
    return made | {"status": {"phase": "Running", "startTime": started}}


def write(folder, nodes):
    """Returns the dump, and how many pods claim a card."""
    claimed = nodes * synthetic.CARDS // 4
    items = [
        *synthetic.nodes(nodes),
        specs.gpuqueue("owner", {"guaranteed": claimed}),
        specs.gpuqueue("borrower", {"guaranteed": claimed}),
        *(_borrower(node, card) for node in range(nodes) for card in range(synthetic.CARDS)),
        *(specs.pod(f"owed-{n}", namespace="owner", compute=100) for n in range(claimed)),
    ]
    (dump := folder / f"{nodes}.json").write_text(json.dumps({"kind": "List", "items": items}))
    return dump, claimed


def _reclaim(dump, claimed, checkout):
    with tempfile.TemporaryFile("w+") as report:
        seconds, _ = timed(dump, "--preempt", "-o", "json", checkout=checkout, stdout=report)
        report.seek(0)
        assert sum(pod["state"] == "placed" for pod in json.load(report)["pods"]) == claimed
    return seconds


def measure(folder, nodes, rounds, checkout):
    """The CPU seconds on one node, which is nearly all start-up, and at both sizes."""
    runs = [partial(_reclaim, *write(folder, size), checkout) for size in (1, nodes, 10 * nodes)]
    runs[0]()  # so that no timed run compiles the modules
    start_s, small_s, large_s = map(statistics.median, side_by_side(runs, rounds))
    return [start_s, small_s, large_s, large_s / small_s, (large_s - start_s) / (small_s - start_s)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", help="a checkout of another version, to time too")
    options = parser.parse_args()
    versions = {"this": None} | ({"baseline": options.baseline} if options.baseline else {})
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            [name, *measure(Path(scratch), options.nodes, options.rounds, checkout)]
            for name, checkout in versions.items()
        ]
    sizes = (f"{size:,} nodes, s" for size in (options.nodes, 10 * options.nodes))
    header = ["Version", "Start-up, s", *sizes, "Ratio", "Without start-up"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".2f"))
