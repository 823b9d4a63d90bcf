"""Direct binding beside the stock scheduler, and the limit: ``python -m benchmarks.direct``.

The limit is a binder that decides nothing. A kube-scheduler idles beside it, and beside `serve`.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from tabulate import tabulate

from benchmarks.burst import furnish, pods_per_second, queue, read_options
from gpuctl.kube import paths
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

_SCHEDULED = "/api/v1/namespaces/default/events?fieldSelector=reason=Scheduled"


def bind_blindly(cluster, pods, nodes):
    def bind(pod, node):
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        cluster.post(f"{paths.pods('default', name)}/binding", binding)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(bind, pods, itertools.cycle(nodes)))


def with_events(cluster, count):
    """The seconds from now until every pod has its event."""
    began_s, uids = time.perf_counter(), {p["metadata"]["uid"] for p in cluster.items(paths.pods())}
    assert len(uids) == count
    eventually(
        lambda: uids <= {each["involvedObject"]["uid"] for each in cluster.items(_SCHEDULED)},
        limit_s=300,
        every_s=1,
    )
    return time.perf_counter() - began_s


def main(nodes, count, rounds):
    with Cluster() as cluster:
        names, pods = furnish(cluster, nodes, count)
        direct = [pod | {"spec": pod["spec"] | {"schedulerName": "gpuctl-direct"}} for pod in pods]
        stock = {"profiles": [{"schedulerName": "gpuctl"}]}
        rates, later_s = {"stock": [], "gpuctl-direct": [], "no decisions": []}, []
        for _ in range(rounds):
            queue(cluster, pods)
            rates["stock"].append(pods_per_second(cluster, stock, count))
            queue(cluster, direct)
            rates["gpuctl-direct"].append(pods_per_second(cluster, None, count, cluster.serve))
            later_s.append(with_events(cluster, count))
            cluster.kill_programs()
            queue(cluster, direct)
            rates["no decisions"].append(
                pods_per_second(cluster, None, count, lambda: bind_blindly(cluster, pods, names))
            )
    rows = [
        [name, ", ".join(f"{each:.0f}" for each in found), sum(found) / sum(rates["stock"])]
        for name, found in rates.items()
    ]
    print(tabulate(rows, ["Binder", "Pods a second", "To stock"], tablefmt="rst", floatfmt=".2f"))
    print(f"Every pod had its event within {max(later_s):.0f} s of the last Binding")


if __name__ == "__main__":
    options = read_options(__doc__)
    main(options.nodes, options.pods, options.rounds)
