"""Node-hours when autoscaled, against a bound: ``python -m benchmarks.autoscaling TRACE``.

Pods have the one-card sizes of an Alibaba pod list. They arrive at a rate that swings by 60% either
way each day, last 4 hours on average, and need about 50 nodes of eight cards.
"""

import argparse
import csv
import math
import random
import tempfile
from collections import Counter
from pathlib import Path

import highspy
import numpy as np
from tabulate import tabulate

from gpuctl.objects.pools import read_pools
from gpuctl.simulator.autoscaling import Autoscaler, Scaling
from gpuctl.simulator.main import Question, simulate

NODES, CARDS, POD_S, SWING, SAMPLE_S = 50, 8, 4 * 3600, 0.6, 60
POOL = {"name": "p", "nodeSelector": {"pool": "p"}, "machine": {"count": CARDS}, "maxNodes": 500}


def pods(trace, days, seed):
    """Each one's percent of a card, arrival and lifetime."""
    with Path(trace).open() as file:
        sizes = [-(-int(r["gpu_milli"]) // 10) for r in csv.DictReader(file) if r["num_gpu"] == "1"]
    rng, now_s = random.Random(seed), 0.0
    most_per_s = (1 + SWING) * NODES * CARDS * 100 / (sum(sizes) / len(sizes)) / POD_S
    while (now_s := now_s + rng.expovariate(most_per_s)) < days * 86400:
        if rng.random() * (1 + SWING) < 1 + SWING * math.sin(2 * math.pi * now_s / 86400):
            yield rng.choice(sizes), int(now_s), int(rng.expovariate(1 / POD_S)) + 1


class CardPatterns:
    """The fewest cards that hold some pods, as a linear programme over the ways to fill a card."""

    def __init__(self, sizes):
        self.sizes, self._lp = sorted(sizes), highspy.Highs()
        self._lp.silent()
        for _ in self.sizes:
            self._lp.addRow(0, highspy.kHighsInf, 0, [], [])
        for number, size in enumerate(self.sizes):
            self._add({number: 100 // size})

    def cards(self, counts):
        for number, size in enumerate(self.sizes):
            self._lp.changeRowBounds(number, counts[size], highspy.kHighsInf)
        while True:
            self._lp.run()
            prices, best = self._lp.getSolution().row_dual, [(0.0, ())] * 101
            for room in range(1, 101):
                fitting = ((n, best[room - s]) for n, s in enumerate(self.sizes) if s <= room)
                best[room] = max(
                    [best[room - 1], *((v + prices[n], (*p, n)) for n, (v, p) in fitting)]
                )
            if best[100][0] < 1 + 1e-7:
                return self._lp.getObjectiveValue()
            self._add(Counter(best[100][1]))

    def _add(self, pattern):
        self._lp.addCol(
            1, 0, highspy.kHighsInf, len(pattern), list(pattern), list(pattern.values())
        )


def bound_hours(arrivals):
    """As if every pod started on arrival, and could be moved at any moment for nothing."""
    sizes, began_s, lasts_s = np.array(arrivals).T
    patterns, total = CardPatterns(set(sizes.tolist())), 0
    for now_s in range(SAMPLE_S // 2, (began_s + lasts_s).max(), SAMPLE_S):
        present = Counter(sizes[(began_s <= now_s) & (now_s < began_s + lasts_s)].tolist())
        total += math.ceil(patterns.cards(present) / CARDS - 1e-6)
    return total * SAMPLE_S / 3600


class ByTotals(Autoscaler):
    """Buys only for pods that fit no node's total, as an autoscaler does by itself."""

    def wanted(self):
        ledger = self._state.ledger
        books = (ledger.books(node.name).uses.values() for node in ledger.nodes())
        free = [100 * CARDS - sum(use.compute for use in uses) for uses in books]
        present = len(free)
        for pod in self._timeline.waiting():
            size = pod.request.shape.asks[0].compute
            if (found := next((n for n, left in enumerate(free) if left >= size), None)) is None:
                found, free = len(free), [*free, 100 * CARDS]
            free[found] -= size
        return Counter({("p", ""): len(free) - present})


def replay(arrivals, scaling, policy="binpack"):
    rows = (f"p,0,0,1,{10 * size},{at_s},{at_s + lasts_s}" for size, at_s, lasts_s in arrivals)
    header = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "pods.csv")).write_text("\n".join([header, *rows]))
        return simulate(Question([str(path)], policy, replay=True, scaling=scaling))[0]["replay"]


def main(trace, days, seed, most_rows):
    arrivals, pools = list(pods(trace, days, seed)), read_pools([POOL])
    whole = [(100, *times) for _, *times in arrivals]
    bound = bound_hours(arrivals)
    rows = []
    consolidating = Scaling(pools, disruptions_per_hour=60)
    for name, asked, *how in (
        ("pools and consolidate", arrivals, consolidating),
        ("the same, under lookahead", arrivals, consolidating, "lookahead"),
        ("pools alone", arrivals, Scaling(pools)),
        ("an autoscaler that sees totals", arrivals, Scaling(pools, autoscaler=ByTotals)),
        ("whole cards, no sharing", whole, Scaling(pools)),
    )[:most_rows]:
        found = replay(asked, *how)
        waits_s, hours = found["waitSeconds"], found["nodeHours"]
        evictions = round(found["evictions"] / len(asked), 3)
        rows.append(
            [
                name,
                round(hours),
                f"{hours / bound - 1:+.1%}",
                evictions,
                waits_s["p99"],
                waits_s["max"],
            ]
        )
    print(f"{len(arrivals):,} pods; the bound is {bound:,.0f} node-hours")
    header = ["With", "Node-hours", "Above bound", "Evictions a pod", "p99 wait s", "Longest s"]
    print(tabulate(rows, header, tablefmt="rst"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="openb_pod_list_default.csv")
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rows", dest="most_rows", type=int, help="make only the first so many")
    main(**vars(parser.parse_args()))
