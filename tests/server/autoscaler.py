"""Cluster Autoscaler, its cloud and the default scheduler, as far as they concern gpuctl.

From https://github.com/kubernetes/autoscaler/tree/master/cluster-autoscaler:

- processors/customresources/gpu_processor.go: a node with the cloud's GPU label and no known GPU
  resource is unready. clusterstate/clusterstate.go: with over 3 and over 45% unready, all stops.
- core/static_autoscaler.go: pending pods are first packed onto the nodes that are coming, and only
  then are those with a scale-up delay left out. A node with a startup taint is still coming.
- core/scaledown/eligibility/eligibility.go: a GPU node's use is that of its GPU resource, which is
  nothing here, so only the annotation keeps it. Its pods are evicted.
"""

import asyncio
import itertools

from tests.server.rig import GPUNODES, NODES
from tests.testbed import specs
from tests.virtual_time import now_s

GPU_LABEL = "cloud.google.com/gke-accelerator"
STARTUP = {"key": "startup-taint.cluster-autoscaler.kubernetes.io/gpuctl", "effect": "NoSchedule"}
KEPT = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
_DELAY = "cluster-autoscaler.kubernetes.io/pod-scale-up-delay"
_GPUS = ("nvidia.com/gpu", "amd.com/gpu", "microsoft.com/directx")


class Autoscaler:
    """`pools` has, by the value of the label `pool`, the arguments of `specs.devices`."""

    def __init__(self, rig, **pools):
        self._rig, self._pools, self._numbers = rig, pools, itertools.count()
        self.bought, self.removed, self.stranded = [], [], []
        self._coming, self._unneeded_s = {}, {}
        self.duds, self.labels = set(), {}
        """The names of the nodes whose cards never show; and more labels for every node."""

    def placeholders(self):
        pods = self._rig.api.pods.items()
        return {n: p for n, p in pods if "gpuctl.io/placeholder" in p["metadata"].get("labels", {})}

    def unready(self):
        labelled = (n for n in self._rig.all(NODES) if GPU_LABEL in n["metadata"]["labels"])
        return [n for n in labelled if not any(r in n["status"]["allocatable"] for r in _GPUS)]

    async def run(self):
        while True:
            await asyncio.sleep(5)
            self._deliver()
            self._bind_placeholders()
            unready = len(self.unready()) - len(self._coming)
            if unready <= 3 or unready <= 0.45 * len(self._rig.nodes()):
                self._scale_up()
                self._scale_down()

    def _deliver(self):
        """A node registers after a minute, and its agent is up half a minute later."""
        api = self._rig.api
        for name, (pool, since_s) in list(self._coming.items()):
            cards, labels = specs.devices(name, *self._pools[pool]), {"pool": pool, GPU_LABEL: "t4"}
            labels |= self.labels
            if now_s() - since_s >= 90 and name in self.duds:
                del self._coming[name]
            elif now_s() - since_s >= 90:
                del self._coming[name]
                api.change(f"{NODES}/{name}", {"status": specs.node(name, cards)["status"]})
                api.store(GPUNODES, specs.gpunode(name, cards))
            elif now_s() - since_s >= 60 and name not in self._rig.nodes():
                api.store(NODES, specs.node(name, [], labels=labels, taints=[STARTUP]))

    def _on(self, node):
        return {n: p for n, p in self._rig.api.pods.items() if p["spec"].get("nodeName") == node}

    def _bind_placeholders(self):
        for name, pod in self.placeholders().items():
            for node in self._rig.all(NODES) if not pod["spec"].get("nodeName") else ():
                metadata = node["metadata"]
                there = (
                    p["metadata"].get("labels", {}) for p in self._on(metadata["name"]).values()
                )
                selected = pod["spec"]["nodeSelector"].items() <= metadata["labels"].items()
                tolerated = {each["key"] for each in pod["spec"]["tolerations"]}
                selected &= all(t["key"] in tolerated for t in node["spec"].get("taints") or ())
                if selected and not any("gpuctl.io/tenant" in labels for labels in there):
                    self._rig.change(name, spec={"nodeName": metadata["name"]})
                    break

    def _scale_up(self):
        free = [pool for name, (pool, _) in self._coming.items() if not self._on(name)]
        for pod in self._rig.api.pods.values():
            if pod["spec"].get("nodeName") or _DELAY in pod["metadata"].get("annotations", {}):
                continue
            pool = pod["spec"].get("nodeSelector", {}).get("pool")
            if pool in free:
                free.remove(pool)
            elif pool in self._pools:
                self._coming[f"{pool}-{next(self._numbers)}"] = pool, now_s()
                self.bought.append(pool)

    def _scale_down(self):
        for node in self._rig.all(NODES):
            name, pods = node["metadata"]["name"], self._on(node["metadata"]["name"])
            kept = (
                KEPT in node["metadata"].get("annotations", {}) or pods.keys() & self.placeholders()
            )
            if kept or name in self._coming or "pool" not in node["metadata"]["labels"]:
                self._unneeded_s.pop(name, None)
            elif now_s() - self._unneeded_s.setdefault(name, now_s()) >= 600:
                self.removed.append(name)
                self.stranded += pods
                self._rig.delete(*pods)
                for collection in (NODES, GPUNODES):
                    self._rig.api.remove(f"{collection}/{name}")
