"""A group of 256 against 256 single pods, on a real control plane: ``python -m benchmarks.groups``.

Each is timed from the creation of its first pod to the binding of its last.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from tabulate import tabulate

from benchmarks.burst import each, furnish, read_options
from gpuctl.kube import paths
from tests.testbed import specs
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

MEMBERS = 256


def seconds_to_bind(cluster, serve, written):
    path = f"{paths.pods('default')}?watch=true&fieldSelector=spec.nodeName!="
    pods = [specs.pod(f"p{number}", compute=100, **written) for number in range(MEMBERS)]
    bound, began_s = set(), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(each, cluster.create_pod, pods)
        for line in cluster.lines(path):
            bound.add(line.partition(b'"uid":"')[2][:36])
            if len(bound) == MEMBERS:
                break
    took_s = time.perf_counter() - began_s
    cluster.delete(paths.pods("default"))
    eventually(lambda: serve.metric("gpuctl_card_pods") == 0, every_s=1)
    return took_s


if __name__ == "__main__":
    options = read_options(__doc__, ["direct", "extender"])
    found = {"single pods": [], "one group": []}
    with Cluster() as testbed:
        furnish(testbed, options.nodes, 0)
        running = testbed.schedule_with(testbed.serve())
        path = {"schedulerName": "gpuctl" if options.parts == ["extender"] else "gpuctl-direct"}
        seconds_to_bind(testbed, running, path)  # caches are cold
        for _ in range(options.rounds):
            found["single pods"].append(seconds_to_bind(testbed, running, path))
            group = path | specs.member("g", MEMBERS)
            found["one group"].append(seconds_to_bind(testbed, running, group))
    usual = sum(found["single pods"])
    rows = [
        [k, ", ".join(f"{s:.1f}" for s in v), f"{sum(v) / usual:.2f}"] for k, v in found.items()
    ]
    print(tabulate(rows, [f"{MEMBERS} as", "Seconds", "This / single pods"], tablefmt="rst"))
