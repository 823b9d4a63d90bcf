"""A burst through a real kube-scheduler: ``python -m benchmarks.burst``."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tabulate import tabulate

from benchmarks import synthetic
from gpuctl.kube import paths
from tests.core.generated import shares_and_cards
from tests.testbed import specs
from tests.testbed.cluster import Cluster
from tests.testbed.processes import free_port
from tests.testbed.waiting import eventually

_CPU = "process_cpu_seconds_total"


def each(function, items):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(function, items))


def queue(cluster, pods):
    """No scheduler has the pods' profile yet, so they all wait."""
    cluster.restart_scheduler({})

    def clear(namespace):  # it can time out
        eventually(lambda: not cluster.delete(paths.pods(namespace)), limit_s=600)

    each(clear, {pod["metadata"]["namespace"] for pod in cluster.items(paths.pods())})
    each(cluster.create_pod, pods)


def pods_per_second(cluster, config, count, start=None):
    """From the first bind to the last. `start` begins it, in place of a new kube-scheduler."""
    path = f"{paths.pods()}?watch=true&fieldSelector=spec.nodeName!="
    bound_s = {}  # by UID
    with ThreadPoolExecutor(1) as pool:
        pool.submit(start or (lambda: cluster.restart_scheduler(config)))
        while len(bound_s) < count:  # a busy API server ends a watch early
            for line in cluster.lines(path):
                if uid := line.partition(b'"uid":"')[2][:36]:
                    bound_s.setdefault(uid, time.perf_counter())
                if len(bound_s) == count:
                    break
    return (count - 1) / (max(bound_s.values()) - min(bound_s.values()))


def furnish(cluster, nodes, count):
    """Adds the nodes. Returns their names, and the pods of a burst."""
    cluster.install_crds()
    names = [f"n{number}" for number in range(nodes)]
    each(lambda name: cluster.add_node(name, synthetic.cards(name), cpu="192"), names)
    return names, [
        {**pod, "metadata": {"name": pod["metadata"]["name"], "namespace": "default"}}
        for pod in synthetic.waiting(count)
    ]


def start_null(cluster):
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.null_extender", port, cluster.kubeconfig]
    return cluster.start("null", command, port=port).ready()


def start_baseline(cluster, checkout):
    """`serve` as another version has it."""
    port = free_port()
    command = [sys.executable, "-P", "-m", "gpuctl", "serve", "--listen", f"127.0.0.1:{port}"]
    return cluster.start("baseline", command, port=port, env={"PYTHONPATH": checkout}).ready()


def with_priorities(cluster, pods):
    """The same pods, in three classes."""
    for value in range(3):
        priority = {"metadata": {"name": f"p{value}"}, "value": value}
        cluster.post("/apis/scheduling.k8s.io/v1/priorityclasses", priority)
    classes = ({"priorityClassName": f"p{number % 3}"} for number in range(len(pods)))
    return [pod | {"spec": pod["spec"] | each} for pod, each in zip(pods, classes, strict=True)]


def _compare(what, by_name, form):
    rows = [
        [name, ", ".join(f"{each:{form}}" for each in found), sum(by_name["gpuctl"]) / sum(found)]
        for name, found in by_name.items()
    ]
    print(tabulate(rows, ["Scheduler", what, "gpuctl / this"], tablefmt="rst", floatfmt=".2f"))


def rate(nodes, count, rounds, baseline):
    with Cluster() as cluster:
        pods = with_priorities(cluster, furnish(cluster, nodes, count)[1])
        others = {"stock": lambda: None, "null": lambda: start_null(cluster)}
        if baseline:
            others = {"baseline": lambda: start_baseline(cluster, baseline)}
        starts = others | {"gpuctl": cluster.serve}
        rates, refused = {name: [] for name in starts}, 0
        cpu_s = {name: [] for name in ("baseline", "gpuctl")}
        for _ in range(rounds):
            for name, start in starts.items():
                queue(cluster, pods)
                config = {"profiles": [{"schedulerName": "gpuctl"}]}
                if extender := start():
                    config = cluster.scheduler_config(extender.url)
                before_s = extender.metric(_CPU) if name in cpu_s else 0
                rates[name].append(pods_per_second(cluster, config, count))
                if name in cpu_s:
                    cpu_s[name].append(extender.metric(_CPU) - before_s)
                if name == "gpuctl":
                    refused += extender.metric("gpuctl_binds_total", result="refused")
                cluster.kill_programs()
    _compare("Pods a second", rates, ".0f")
    _compare("CPU seconds of serve", {name: found for name, found in cpu_s.items() if found}, ".1f")
    print(
        f"Of {count * rounds} pods: {refused:.0f} binds refused\n",
        flush=True,
    )


def packing():
    """The burst above leaves its cluster mostly empty, so this one is made to overflow."""
    nodes, shapes = shares_and_cards(seed=1, nodes=400)
    with Cluster() as cluster:
        cluster.install_crds()

        def add(node):
            cards = specs.devices(node.name, len(node.cards), node.cards[0].memory_mib)
            cluster.add_node(node.name, cards, cpu=f"{node.cpu_milli}m")

        each(add, nodes)
        for number, shape in enumerate(each for each in shapes if each.asks):
            (ask,) = shape.asks
            limits = {"gpu": ask.count, "compute": ask.count * ask.compute}
            cluster.create_pod(specs.pod(f"p{number:05}", cpu=f"{shape.host.cpu_milli}m", **limits))

        def booked_percent(*command, text=None):
            summary = json.loads(cluster.gpuctl(*command, "-o", "json", text=text).stdout)[
                "summary"
            ]
            return 100 * summary["bookedGpus"] / summary["gpus"]

        dump = cluster.kubectl("get", "nodes,gpunodes,pods", "-A", "-o", "json").stdout
        simulated = booked_percent("simulate", "-", text=dump)
        cluster.schedule_with(cluster.serve())
        eventually(
            lambda: all(p["status"].get("conditions") for p in cluster.items(paths.pods())),
            every_s=2,
        )
        print(f"Allocated: {booked_percent('status'):.2f}% live, {simulated:.2f}% simulated")


def read_options(description, parts=()):
    parser = argparse.ArgumentParser(description=description)
    if parts:
        parser.add_argument("--part", dest="parts", action="append", choices=parts)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--baseline", help="a checkout of another version, to compare with alone")
    return parser.parse_args()


if __name__ == "__main__":
    options = read_options(__doc__)
    rate(options.nodes, options.pods, options.rounds, options.baseline)
    if not options.baseline:
        packing()
