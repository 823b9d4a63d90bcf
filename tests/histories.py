"""A cluster over time: as the series that its exporters would give, as dumps, and as plain sums.

The series follow kube-state-metrics' `docs/metrics`, NVIDIA's dcgm-exporter and `docs/metrics.rst`.
"""

import random
from dataclasses import dataclass, field

import numpy as np

from tests import fleets
from tests.inputs import written
from tests.testbed import specs
from tests.testbed.prometheus import STALE

HOUR, DAY = 3600, 86400
END_S = 1_790_000_000 // DAY * DAY
UNTIL = "2026-09-21T00:00:00Z"
# By type: the cards, their model and MiB, and the price.
TYPES = {
    "g4dn.12xlarge": (4, "Tesla T4", 15360, 4.0),
    "g6.12xlarge": (4, "NVIDIA L4", 23034, 5.0),
    "p4de.24xlarge": (8, "NVIDIA A100-SXM4-80GB", 81920, 27.0),
}


@dataclass
class Node:
    name: str
    type: str
    start_s: float
    end_s: float


@dataclass
class Pod:
    """It holds one card. `busy` and `used_mib` give a figure for each time."""

    namespace: str
    app: str
    name: str
    node: Node
    card: int
    start_s: float
    end_s: float
    busy: object = lambda times_s: 0 * times_s + 10
    used_mib: object = lambda times_s: 0 * times_s + 2000
    labels: dict = field(default_factory=dict)


@dataclass
class History:
    start_s: float
    end_s: float
    nodes: list = field(default_factory=list)
    pods: list = field(default_factory=list)
    scrape_s: int = 120
    gaps: tuple = ()
    """From when to when Prometheus was down."""
    served: bool = False
    """Whether gpuctl serves the nodes, and not NVIDIA's plugin."""

    def hours(self, thing, *, scraped_only=True):
        """For how long a node or a pod was there."""
        start_s, end_s = max(thing.start_s, self.start_s), min(thing.end_s, self.end_s)
        gaps = self.gaps if scraped_only else ()
        lost_s = sum(max(min(end_s, b) - max(start_s, a), 0) for a, b in gaps)
        return max(end_s - start_s - lost_s, 0) / HOUR

    def cost(self):
        return sum(self.hours(node) * TYPES[node.type][3] for node in self.nodes)

    def objects_at(self, time_s):
        nodes = [each for each in self.nodes if each.start_s <= time_s < each.end_s]
        pods = [each for each in self.pods if each.start_s <= time_s < each.end_s]
        return [*(o for node in nodes for o in self._node(node)), *map(self._pod, pods)]

    def _node(self, node):
        count, model, size_mib, _ = TYPES[node.type]
        labels = {fleets.TYPE: node.type}
        if self.served:
            cards = specs.devices(node.name, count, size_mib, model)
            return [specs.node(node.name, cards, labels=labels), specs.gpunode(node.name, cards)]
        labels[f"{written.GPU}.product"] = model.replace(" ", "-")
        capacity = {written.GPU: count, "cpu": 64, "memory": "512Gi", "pods": 110}
        return [written.node(capacity, labels, name=node.name)]

    def _pod(self, pod):
        if self.served:
            made = fleets.owned(specs.pod(pod.name), name=pod.app)
            fleets.bind(made, pod.node.name, pod.card, TYPES[pod.node.type][2])
        else:
            made = written.pod(pod.name, {written.GPU: 1}, nodeName=pod.node.name)
            fleets.owned(made, name=pod.app)
        made["metadata"]["namespace"] = pod.namespace
        return made

    def series(self, name, thing, value, **labels):
        """For as long as the thing was there. `value` may be a function of the times."""
        times_s = np.arange(self.start_s + 7, self.end_s, self.scrape_s, dtype=float)
        for start_s, end_s in self.gaps:
            times_s = times_s[(times_s < start_s) | (times_s >= end_s)]
        first, last = np.searchsorted(times_s, (thing.start_s, thing.end_s))
        times_s = times_s[first : last + 1] if last > first else times_s[:0]
        values = np.array(value(times_s) if callable(value) else 0 * times_s + value, float)
        values[last - first :] = STALE
        return {"__name__": name, **labels}, times_s, values

    def kube_state_metrics(self):
        resource = "gpuctl_io_gpu" if self.served else "nvidia_com_gpu"
        for node in self.nodes:
            count, model, size_mib, _ = TYPES[node.type]
            amounts = {"cpu": 64, "memory": 2**39, resource: count}
            labels = {"label_node_kubernetes_io_instance_type": node.type}
            if self.served:
                amounts |= {resource: 32 * count, "gpuctl_io_memory": count * size_mib * 2**20}
            else:
                labels["label_nvidia_com_gpu_product"] = model.replace(" ", "-")
            for key, amount in amounts.items():
                name = "kube_node_status_capacity"
                yield self.series(name, node, amount, node=node.name, resource=key)
            yield self.series("kube_node_labels", node, 1, node=node.name, **labels)
        for pod in self.pods:
            own = {"namespace": pod.namespace, "pod": pod.name}
            asked = {"container": "main", "node": pod.node.name, "resource": resource}
            yield self.series("kube_pod_container_resource_limits", pod, 1, **own, **asked)
            owner = {"owner_kind": "ReplicaSet", "owner_name": pod.app}
            yield self.series("kube_pod_owner", pod, 1, **own, **owner)
            if pod.labels:
                labels = {f"label_{key}": value for key, value in pod.labels.items()}
                yield self.series("kube_pod_labels", pod, 1, **own, **labels)

    def nvidias_exporter(self):
        """As it is scraped without `honor_labels`."""
        for pod in self.pods:
            labels = {"namespace": "gpu-operator", "pod": f"exporter-{pod.node.name}"}
            labels |= {"exported_namespace": pod.namespace, "exported_pod": pod.name}
            labels |= {"Hostname": pod.node.name, "modelName": TYPES[pod.node.type][1]}
            yield self.series("DCGM_FI_DEV_FB_USED", pod, pod.used_mib, **labels)
            yield self.series("DCGM_FI_DEV_GPU_UTIL", pod, pod.busy, **labels)

    def gpuctls_own(self):
        """Both replicas of `serve` report each card."""
        for node in self.nodes:
            count, model, size_mib, _ = TYPES[node.type]
            for card, replica in ((n, each) for n in range(count) for each in "ab"):
                labels = {"node": node.name, "uuid": f"GPU-{node.name}-{card}", "model": model}
                labels["instance"] = replica
                tenants = [p for p in self.pods if p.node is node and p.card == card]

                def booked(times_s, tenants=tenants, size_bytes=size_mib << 20):
                    held = [(p.start_s <= times_s) & (times_s < p.end_s) for p in tenants]
                    return np.where(np.any([times_s < 0, *held], axis=0), size_bytes, 0)

                yield self.series("gpuctl_card_memory_bytes", node, size_mib << 20, **labels)
                yield self.series("gpuctl_card_booked_memory_bytes", node, booked, **labels)
        for pod in self.pods:
            labels = {"node": pod.node.name, "uuid": f"GPU-{pod.node.name}-{pod.card}"}
            labels |= {"namespace": pod.namespace, "pod": pod.name, "container": "main"}
            for name, value in (
                ("booked_memory_bytes", TYPES[pod.node.type][2] << 20),
                ("used_memory_bytes", lambda times_s, p=pod: p.used_mib(times_s) * 2**20),
                ("utilization_ratio", lambda times_s, p=pod: p.busy(times_s) / 100),
            ):
                yield self.series(f"gpuctl_container_{name}", pod, value, **labels)


def prices(path, *more):
    rows = (f"{name},on-demand,${each[3]}," for name, each in TYPES.items())
    path.write_text("\n".join(["type,capacity_type,hourly,committed_nodes", *rows, *more]))
    return path


def generated(seed, days, scale=1, **options):
    """Four nodes of T4s that are always there, and one of L4s that comes for each day's batch.

    A service has 3 replicas by night and 12 by day. `scale` multiplies it all.
    """
    rng, history = random.Random(seed), History(END_S - days * DAY, END_S, **options)
    always = history.start_s - DAY, history.end_s + DAY
    for unit in range(scale):
        own = [Node(f"t4-{unit}-{n}", "g4dn.12xlarge", *always) for n in range(4)]
        history.nodes += own
        for n in range(12):
            mornings = [
                history.start_s + (d + 0.3) * DAY + rng.random() * HOUR for d in range(days)
            ]
            for day, (start_s, end_s) in enumerate(
                [always] if n < 3 else ((each, each + 10 * HOUR) for each in mornings)
            ):
                name, place = f"web{unit}-{n}d{day}", (own[n % 4], n // 4)
                history.pods.append(Pod("shop", f"web{unit}", name, *place, start_s, end_s))
        for day in range(days):
            start_s = history.start_s + (day + 0.5 * rng.random()) * DAY
            node = Node(f"l4-{unit}-{day}", "g6.12xlarge", start_s, start_s + 6 * HOUR)
            history.nodes.append(node)
            for n in range(4):
                span = start_s + HOUR, start_s + 5 * HOUR
                pod = Pod("research", f"batch{unit}", f"batch{unit}-{n}d{day}", node, n, *span)
                pod.busy = lambda times_s, percent=(90, 90, 90, 0)[n]: 0 * times_s + percent
                history.pods.append(pod)
    return history
