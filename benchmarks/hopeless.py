"""Pods that nothing can help, on a real control plane: ``python -m benchmarks.hopeless``.

Each card has a large pod that outranks them, and each node a small one that they outrank. Their
sizes fit every node's totals and no card. With ``--pools`` the nodes are a pool that is at its
`maxNodes`. Any other arguments go to `serve`.
"""

import argparse
import json
import statistics
import time

from benchmarks.burst import each, with_priorities
from gpuctl.kube import paths
from tests.testbed import admission, specs
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

NODES, PODS, WATCHED_S, SAMPLES = 50, 5000, 30, 41


def bind_ms(cluster, prefix, count=SAMPLES, **spec):
    """The time from the creation of an ordinary pod until it is bound, in words."""
    took = []
    for name in (f"{prefix}-{number}" for number in range(count)):
        began_s = time.perf_counter()
        cluster.create_pod(specs.pod(name, memory="100Mi", **spec))
        eventually(lambda name=name: cluster.pod(name)["spec"].get("nodeName"), every_s=0.005)
        took.append(time.perf_counter() - began_s)
    return f"median {statistics.median(took) * 1000:,.0f} ms, longest {max(took) * 1000:,.0f} ms"


def writes(cluster):
    """To pods and events, as the API server counts them."""
    lines = (
        each for each in cluster.get("/metrics").splitlines() if "apiserver_request_total{" in each
    )
    about = (each for each in lines if 'resource="pods"' in each or 'resource="events"' in each)
    reads = ('verb="GET"', 'verb="LIST"', 'verb="WATCH"')
    return sum(float(each.split()[-1]) for each in about if not any(map(each.__contains__, reads)))


def main(cluster, has_pools, flags):
    cluster.sh("stop", "controller-manager")  # or it would find the nodes with no kubelet dead
    pools = [specs.pool("t4", maxNodes=NODES)] if has_pools else []
    (config := cluster.state / "settings.json").write_text(json.dumps({"pools": pools}))
    admission.apply_without_pods(cluster, "--config", config)
    nodes = [f"n{number}" for number in range(NODES)]
    each(lambda name: cluster.add_node(name, specs.devices(name, 2), labels={"pool": "t4"}), nodes)
    serve = cluster.schedule_with(admission.replica(cluster, "a", "--config", config, *flags))
    rehearsal = f"{paths.pods('default')}?dryRun=All", specs.pod("rehearsal")
    eventually(lambda: cluster.post(*rehearsal), "the webhook")
    sizes = (f"{9216 + number % 20 * 64}Mi" for number in range(PODS))
    waiting = with_priorities(cluster, [specs.pod(f"w{n}", memory=m) for n, m in enumerate(sizes)])
    for name in nodes:
        there = {"nodeSelector": {"kubernetes.io/hostname": name}}
        for card in range(2):
            cluster.create_pod(
                specs.pod(f"{name}-{card}", memory="9Gi", priorityClassName="p2", **there)
            )
        cluster.create_pod(specs.pod(f"{name}-small", memory="1Gi", **there))
    eventually(lambda: serve.metric("gpuctl_card_pods") == 3 * NODES)
    urgent = {"metadata": {"name": "urgent"}, "value": 100}
    cluster.post("/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
    usual = bind_ms(cluster, "before")
    each(cluster.create_pod, waiting)

    def refusals():
        return serve.metric("gpuctl_pending_pods", reason="gpu-memory")

    def has_settled():
        before = writes(cluster)
        time.sleep(3)
        return refusals() >= PODS and writes(cluster) == before

    eventually(has_settled, "every pod to be tried", limit_s=900)
    cpu_s, written = serve.metric("process_cpu_seconds_total"), writes(cluster)
    time.sleep(WATCHED_S)
    busy = (serve.metric("process_cpu_seconds_total") - cpu_s) / WATCHED_S
    print(
        f"In {WATCHED_S} s: serve used {busy:.1%} of a core; {writes(cluster) - written:g} writes"
    )
    print(f"An ordinary pod, before they came: {usual}", flush=True)
    gated = sum("schedulingGates" in pod["spec"] for pod in cluster.items(paths.pods()))
    print(f"Gated: {gated:,} of {PODS:,}")
    # Each bind makes kube-scheduler try every pod that an extender refused again, by priority.
    below = bind_ms(cluster, "below", SAMPLES if gated else 3)
    print(f"One that they outrank: {below}", flush=True)
    print(f"One that outranks them: {bind_ms(cluster, 'above', priorityClassName='urgent')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--pools", action="store_true")
    options, others = parser.parse_known_args()
    # Only a cluster with a kubelet has a network in which the API server can reach the webhook.
    with Cluster(kubelets=1) as testbed:
        main(testbed, options.pools, others)
