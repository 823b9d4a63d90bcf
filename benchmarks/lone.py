"""How soon a lone pod is bound, directly and by the stock scheduler: ``python -m benchmarks.lone``.

Pods are created one after another: first alone, and then behind a backlog of higher priority that
no node can hold. Alone, the schedulers take turns for several rounds: one garbage collection of the
API server slows enough pods to decide the 99th percentile of whichever round it falls in.
"""

import itertools
import time

import numpy as np
from tabulate import tabulate

from benchmarks.burst import each, furnish, read_options
from benchmarks.direct import STOCK
from gpuctl.kube import paths
from tests.testbed import specs
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

SCHEDULERS = {"stock": "gpuctl", "gpuctl-direct": "gpuctl-direct"}
SAMPLES, BACKLOG = 300, 5000
_numbers = itertools.count()


def bind_ms(cluster, scheduler):
    """From before its creation until a watch shows it on a node."""
    made = specs.pod(name := f"p{next(_numbers)}", memory="1Gi", schedulerName=scheduler)
    began_s = time.perf_counter()
    version = cluster.create_pod(made)["metadata"]["resourceVersion"]
    query = f"watch=true&resourceVersion={version}&fieldSelector=metadata.name={name}"
    next(
        line for line in cluster.lines(f"{paths.pods('default')}?{query}") if b'"nodeName"' in line
    )
    return 1000 * (time.perf_counter() - began_s)


def one_turn(cluster, name, has_backlog):
    """The milliseconds of each pod, under a scheduler that has just started."""
    cluster.restart_scheduler(STOCK if name == "stock" else {})
    if name != "stock":
        cluster.serve()
    if has_backlog:
        add_backlog(cluster, SCHEDULERS[name])
    found = [bind_ms(cluster, SCHEDULERS[name]) for _ in range(SAMPLES)]
    cluster.kill_programs()
    for namespace in ("default", "backlog"):
        eventually(lambda at=namespace: not cluster.delete(paths.pods(at)), limit_s=600)
    return found


def add_backlog(cluster, scheduler):
    written = {"namespace": "backlog", "priorityClassName": "up", "schedulerName": scheduler}
    pods = (specs.pod(f"w{n}", memory="1Gi", cpu="999", **written) for n in range(BACKLOG))
    each(cluster.create_pod, pods)
    told = "/api/v1/namespaces/backlog/pods?resourceVersion=0"
    eventually(
        lambda: all(pod["status"].get("conditions") for pod in cluster.items(told)),
        limit_s=900,
        every_s=10,
    )


if __name__ == "__main__":
    options = read_options(__doc__)
    with Cluster() as testbed:
        furnish(testbed, options.nodes, 0)
        testbed.add_namespace("backlog")
        priority = {"metadata": {"name": "up"}, "value": 9}
        testbed.post("/apis/scheduling.k8s.io/v1/priorityclasses", priority)
        rows = []
        for case, rounds in (("alone", options.rounds), ("behind the backlog", 1)):
            turns = {name: [] for name in SCHEDULERS}
            for _, name in itertools.product(range(rounds), SCHEDULERS):
                turns[name].append(one_turn(testbed, name, case != "alone"))
            for name, found in turns.items():
                by_round = ", ".join(f"{each:.1f}" for each in np.percentile(found, 99, axis=1))
                rows.append([case, name, *np.percentile(found, [50, 99]), by_round])
    header = ["A pod", "Scheduler", "Median ms", "p99 ms", "p99 by round"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".1f"))
