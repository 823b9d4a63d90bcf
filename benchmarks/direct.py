"""Direct binding beside the stock scheduler, and the limit: ``python -m benchmarks.direct``.

The limit is a binder that decides nothing. A kube-scheduler idles beside it, and beside `serve`.
"""

import copy
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tabulate import tabulate

from benchmarks import synthetic
from benchmarks.burst import each, furnish, pods_per_second, queue, read_options, with_priorities
from benchmarks.rules import REPLICAS, ruled
from gpuctl.kube import paths
from tests.fleets import ZONE
from tests.testbed import specs
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

_SCHEDULED = "/api/v1/events?fieldSelector=reason=Scheduled"
_QUEUES = 1000
STOCK = {"profiles": [{"schedulerName": "gpuctl"}]}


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


def as_direct(pods):
    return [pod | {"spec": pod["spec"] | {"schedulerName": "gpuctl-direct"}} for pod in pods]


def mixed(cluster, nodes, pods):
    """The same pods in four queues and three priorities, and a third of them under a rule."""
    for number, name in enumerate(nodes):
        cluster.patch(paths.nodes(name), {"metadata": {"labels": {ZONE: "abc"[number % 3]}}})
    made = with_priorities(cluster, copy.deepcopy(pods))
    for number, pod in enumerate(made):
        pod["metadata"]["labels"] = {}
        pod["spec"] |= ruled(pod, number, len(pods) // REPLICAS)[1]
    return in_teams(cluster, made, 4)


def in_teams(cluster, pods, count):
    """Each team has a namespace, and pods of every kind."""
    there = {found["metadata"]["name"] for found in cluster.items(paths.namespaces())}
    each(cluster.add_namespace, {f"t{number}" for number in range(count)} - there)
    draw = random.Random(3)
    return [
        pod | {"metadata": pod["metadata"] | {"namespace": f"t{draw.randrange(count)}"}}
        for pod in pods
    ]


def add_queues(cluster, count, guaranteed):
    queues = (specs.gpuqueue(f"t{n}", {"guaranteed": guaranteed}) for n in range(count))
    each(partial(cluster.post, paths.gpuqueues()), queues)


def plain(cluster, nodes, pods, rounds):
    """With no `nodes`, the binder that decides nothing is left out."""
    direct, count = as_direct(pods), len(pods)
    rates, later_s = {"stock": [], "gpuctl-direct": [], "no decisions": []}, []
    for _ in range(rounds):
        queue(cluster, pods)
        rates["stock"].append(pods_per_second(cluster, STOCK, count))
        queue(cluster, direct)
        rates["gpuctl-direct"].append(pods_per_second(cluster, None, count, cluster.serve))
        later_s.append(with_events(cluster, count))
        cluster.kill_programs()
        if nodes:
            queue(cluster, direct)
            blindly = partial(bind_blindly, cluster, pods, nodes)
            rates["no decisions"].append(pods_per_second(cluster, None, count, blindly))
    show({name: found for name, found in rates.items() if found})
    print(f"Every pod had its event within {max(later_s):.0f} s of the last Binding\n", flush=True)


def show(rates):
    first = sum(next(iter(rates.values())))
    rows = [
        [name, ", ".join(f"{each:.0f}" for each in found), sum(found) / first]
        for name, found in rates.items()
    ]
    header = ["Case", "Pods a second", "To the first"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".2f"), flush=True)


def direct_rate(cluster, pods):
    queue(cluster, as_direct(pods))
    found = pods_per_second(cluster, None, len(pods), cluster.serve)
    cluster.kill_programs()
    return found


def rules(cluster, nodes, pods, rounds):
    pods = mixed(cluster, nodes, pods)
    add_queues(cluster, 4, guaranteed=len(nodes))
    plain(cluster, (), pods, rounds)


def queues(cluster, _, pods, rounds):
    """The same burst from 1,000 namespaces, without queues and with one for each."""
    pods, rates = in_teams(cluster, pods, _QUEUES), {"no queues": [], f"{_QUEUES:,} queues": []}
    for _ in range(rounds):
        for number, found in enumerate(rates.values()):
            add_queues(cluster, number * _QUEUES, guaranteed=1)
            found.append(direct_rate(cluster, pods))
        cluster.delete(paths.gpuqueues())
    show(rates)


def scale(cluster, nodes, pods, rounds):
    rates = {f"{len(nodes):,} nodes": [direct_rate(cluster, pods) for _ in range(rounds)]}
    more = [f"m{number}" for number in range(4 * len(nodes))]
    each(lambda name: cluster.add_node(name, synthetic.cards(name), cpu="192"), more)
    rates[f"{5 * len(nodes):,} nodes"] = [direct_rate(cluster, pods) for _ in range(rounds)]
    show(rates)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (plain, rules, queues, scale)}
    options = read_options(__doc__, parts)
    with Cluster() as testbed:
        names, burst = furnish(testbed, options.nodes, options.pods)
        for name in options.parts or ["plain"]:
            parts[name](testbed, names, burst, options.rounds)
            testbed.delete(paths.gpuqueues())
