"""Ways around kube-scheduler's pass over all nodes: ``python -m benchmarks.shortcuts``.

The extender does nothing, so each rate is the most that the shortcut could give.
"""

import itertools
import time

from tabulate import tabulate

from benchmarks.burst import each, furnish, pods_per_second, queue, read_options, start_null
from gpuctl.kube import paths
from tests.testbed.cluster import Cluster

FULL = "the full pass"
NOMINATED = "a nominated node for each pod"
PAID = "the same, counting those writes"
SETTINGS = {
    FULL: {},
    "parallelism: 2": {"parallelism": 2},
    "the default sample": {"percentageOfNodesToScore": 0},
    NOMINATED: {},
}


def nominate(cluster, pods, names):
    """kube-scheduler tries a pod's nominated node first, alone. Returns the seconds this took."""

    def write(pod, name):
        path = paths.pods("default", pod["metadata"]["name"])
        cluster.patch(f"{path}/status", {"status": {"nominatedNodeName": name}})

    began = time.perf_counter()
    each(lambda pair: write(*pair), zip(pods, itertools.cycle(names)))
    return time.perf_counter() - began


def main(nodes, count, rounds):
    rates = {name: [] for name in (*SETTINGS, PAID)}
    with Cluster() as cluster:
        names, pods = furnish(cluster, nodes, count)
        shipped = cluster.scheduler_config(start_null(cluster).url)
        for _, (name, settings) in itertools.product(range(rounds), SETTINGS.items()):
            queue(cluster, pods)
            writes_s = nominate(cluster, pods, names) if name == NOMINATED else None
            rates[name].append(pods_per_second(cluster, shipped | settings, count))
            if writes_s is not None:
                rates[PAID].append(count / (count / rates[name][-1] + writes_s))
    rows = [
        [name, ", ".join(f"{r:.0f}" for r in found), sum(found) / sum(rates[FULL])]
        for name, found in rates.items()
    ]
    print(tabulate(rows, ["With", "Pods a second", "This / full"], "rst", floatfmt=".2f"))


if __name__ == "__main__":
    options = read_options(__doc__.splitlines()[0])
    main(options.nodes, options.pods, options.rounds)
