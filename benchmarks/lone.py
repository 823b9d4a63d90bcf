"""How soon a lone pod is bound, directly and by the stock scheduler: ``python -m benchmarks.lone``.

Pods are created one after another: first alone, and then behind a backlog of higher priority that
no node can hold.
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


def percentiles_ms(cluster, scheduler):
    return np.percentile([bind_ms(cluster, scheduler) for _ in range(SAMPLES)], [50, 99])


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
    with Cluster() as testbed:
        furnish(testbed, read_options(__doc__).nodes, 0)
        testbed.add_namespace("backlog")
        priority = {"metadata": {"name": "up"}, "value": 9}
        testbed.post("/apis/scheduling.k8s.io/v1/priorityclasses", priority)
        rows = []
        for name, scheduler in SCHEDULERS.items():
            if name == "stock":
                testbed.restart_scheduler(STOCK)
            else:
                testbed.restart_scheduler({})
                testbed.serve()
            rows.append(["alone", name, *percentiles_ms(testbed, scheduler)])
            add_backlog(testbed, scheduler)
            rows.append(["behind the backlog", name, *percentiles_ms(testbed, scheduler)])
            for namespace in ("default", "backlog"):
                eventually(lambda at=namespace: not testbed.delete(paths.pods(at)), limit_s=600)
    header = ["A pod", "Scheduler", "Median ms", "p99 ms"]
    print(tabulate(sorted(rows), header, tablefmt="rst", floatfmt=".1f"))
