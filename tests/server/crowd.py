"""kube-scheduler and the kubelets around a `Rig`, for tests that let a whole story play out.

As in https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/scheduler/schedule_one.go, pods are
filtered one at a time and bound in the background. A pod that fits no node's totals never reaches
the extender's filter. A refused pod is tried again only when it is touched, a pod is deleted or
a node opens, and one whose bind failed, after a second.
"""

import asyncio
import contextlib

from gpuctl.errors import RunError
from gpuctl.objects.records import read_record
from tests.server.rig import NODES, serving
from tests.virtual_time import now_s

_UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False"}]}


class Crowd:
    def __init__(self, rig):
        self.rig, self.grace_s, self.bound_at_s = rig, 5, {}
        self.reasons, self.vetoes, self.lifetimes_s = {}, {}, {}
        """By pod name: its last refusal; nodes that kube-scheduler fails it on; its run time."""
        self.finished, self.check, self._is_down = set(), lambda: None, False
        self._tried, self._binds, self._stopping, self._deletions = {}, {}, {}, 0

    def job(self, name, members, **written):
        for number in range(members):
            self.rig.create(f"{name}-{number}", **written)

    def bound(self, prefix=""):
        """By name, the node of each pod that is bound and not being deleted."""
        pods = self.rig.api.pods.items()
        live = (
            p
            for p in pods
            if p[0].startswith(prefix) and "deletionTimestamp" not in p[1]["metadata"]
        )
        return {name: node for name, raw in live if (node := raw["spec"].get("nodeName"))}

    def cards(self, prefix=""):
        return sorted(g.uuid for n in self.bound(prefix) for g in read_record(self.rig.manifest(n)))

    async def crash(self):
        """Kill the replica, with the calls that are under way, and start another."""
        self._is_down = True
        await self._cancel()
        await self.rig.start()
        self._tried, self._is_down = {}, False

    async def run(self):
        try:
            while True:
                self._kubelets()
                for name, raw in self.rig.api.pods.items():
                    if self._is_due(name, raw):
                        self._cycle(name)
                self.check()
                await asyncio.sleep(0.5)
        finally:
            await self._cancel()

    def _kubelets(self):
        for name, raw in self.rig.api.pods.items():
            uid = raw["metadata"]["uid"]
            if raw["spec"].get("nodeName"):
                since_s = self.bound_at_s.setdefault(uid, now_s())
                if "deletionTimestamp" in raw["metadata"]:
                    if now_s() >= self._stopping.setdefault(uid, now_s() + self.grace_s):
                        self.delete(name)
                elif now_s() - since_s >= self.lifetimes_s.get(name, float("inf")):
                    self.finished.add(name)
                    self.delete(name)

    def delete(self, *names):
        self._deletions += 1
        self.rig.delete(*names)

    def _is_due(self, name, raw):
        spec = raw["spec"]
        waits = spec.get("schedulerName") and not (
            spec.get("nodeName") or spec.get("schedulingGates")
        )
        if not waits or raw.get("status", {}).get("phase") or name in self._binds or self._is_down:
            return False
        return self._tried.get(name) != self._mark(name)

    def _mark(self, name):
        metadata = self.rig.api.pods[name]["metadata"]
        return metadata["uid"], self.rig.touches(name), self._deletions, self._open_nodes()

    def _open_nodes(self):
        return [
            raw["metadata"]["name"] for raw in self.rig.all(NODES) if not raw["spec"].get("taints")
        ]

    def _cycle(self, name):
        rig, self._tried[name] = self.rig, self._mark(name)
        pod = rig.manifest(name)
        wanted = sum(
            int(c.resources.limits.get("gpuctl.io/compute", 0)) for c in pod.spec.containers
        )
        nodes = [
            n
            for n in rig.nodes()
            if n not in self.vetoes.get(name, ()) and wanted <= self._compute_left(n)
        ]
        try:
            verdict = rig.filter(name, nodes) if nodes else None
        except RunError:
            del self._tried[name]
            return
        if verdict and verdict.nodes:
            self._binds[name] = asyncio.create_task(self._bind(pod, verdict.nodes[0]))
            return
        if verdict:
            self.reasons[name] = max(
                (*verdict.unresolvable.values(), *verdict.failed.values()), key=len
            )
        else:
            rig.serve.preempt.revise(pod, {})
        if not pod.status.conditions:
            rig.change(name, status=_UNSCHEDULABLE)

    def _compute_left(self, node):
        if self.rig.api.objects[f"/api/v1/nodes/{node}"]["spec"].get("taints"):
            return -1
        pods = (raw for raw in self.rig.api.pods.values() if raw["spec"].get("nodeName") == node)
        limits = (
            c.get("resources", {}).get("limits", {})
            for raw in pods
            for c in raw["spec"]["containers"]
        )
        total = int(
            self.rig.api.objects[f"/api/v1/nodes/{node}"]["status"]["capacity"]["gpuctl.io/compute"]
        )
        return total - sum(int(each.get("gpuctl.io/compute", 0)) for each in limits)

    async def _bind(self, pod, node):
        name = pod.metadata.name
        try:
            if await self.rig.bind(pod, node):
                await asyncio.sleep(1)
                self._tried.pop(name, None)
        finally:
            del self._binds[name]

    async def _cancel(self):
        tasks = list(self._binds.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._binds.clear()


@contextlib.asynccontextmanager
async def crowded(settings=None, **cards_by_node):
    """The arguments are `serving`'s. No queue of `serve` may fail unless the API server does."""
    async with serving(settings, **cards_by_node) as rig, asyncio.TaskGroup() as group:
        crowd = Crowd(rig)
        task = group.create_task(crowd.run())
        yield rig, crowd
        task.cancel()
        assert rig.api.faults or not [queue.name for queue in rig.queues if queue.failures]
