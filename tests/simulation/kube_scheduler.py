"""kube-scheduler, with `serve` as its extender.

From https://github.com/kubernetes/kubernetes/tree/v1.34.1/pkg/scheduler:

- schedule_one.go: pods are filtered one at a time, by priority and then by age, and bound in the
  background. The extender sees only the nodes whose totals would do, and is not called with none.
- backend/queue/scheduling_queue.go: a refused pod is tried again, after a backoff of 1 to 10 s,
  when it changes, when a pod or a node does, and every five minutes.
- framework/preemption/preemption.go: on each node whose totals are short it proposes lower
  priorities, lets the extender revise them, deletes those of one node, and nominates that node.
- eventhandlers.go: only its own pods are in its queue, so it heeds no other pod's nomination.
"""

import asyncio
import itertools
from collections import Counter

from gpuctl.errors import InputError, RunError
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod
from tests.server.rig import NODES
from tests.simulation.api_server import has_ended, is_stopping, pod_path
from tests.simulation.capacity import amount
from tests.virtual_time import now_s

_SWEEP_S = 300
_REFUSED = [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]


def _requests(pod):
    (container,) = pod["spec"]["containers"]
    resources = container.get("resources", {})
    written = resources.get("limits", {}) | resources.get("requests", {})
    return {name: amount(value) for name, value in written.items()}


def _priority(pod):
    return pod["spec"].get("priority", 0)


class KubeScheduler:
    def __init__(self, api, serve, preempted):
        self._api, self._serve, self._preempted = api, serve, preempted
        self._numbers, self._changed = itertools.count(), asyncio.Event()
        self._active, self._refused, self._binding = {}, {}, {}
        self._backoff_s, self._attempts, self._seen = {}, Counter(), {}
        self._requests = {}
        for name in sorted(api.pods):
            self.see("pods", api.pods[name], False)

    def see(self, plural, raw, gone):
        name = raw["metadata"]["name"]
        if plural == "nodes" or (plural == "pods" and (gone or has_ended(raw))):
            self._retry_all()
        if plural != "pods":
            return
        spec = raw["spec"]
        if gone or spec.get("nodeName") or spec.get("schedulerName") != "gpuctl":
            for known in (self._active, self._refused, self._seen, self._attempts, self._backoff_s):
                known.pop(name, None)
        elif not spec.get("schedulingGates"):
            written = raw["metadata"].get("annotations"), raw["metadata"].get("labels")
            if self._seen.get(name) != written:
                self._seen[name] = written
                self._activate(name)

    async def run(self):
        async with asyncio.TaskGroup() as binds:
            binds.create_task(self._sweep())
            while True:
                due = [name for name in self._active if self._backoff_s.get(name, 0) <= now_s()]
                due = [name for name in due if name not in self._binding]
                if due:
                    pods = self._api.pods
                    name = min(due, key=lambda n: (-_priority(pods[n]), self._active[n]))
                    del self._active[name]
                    self._schedule(pods[name], binds)
                    await asyncio.sleep(0.003)
                else:
                    await self._idle()

    async def _idle(self):
        self._changed.clear()
        times = [at_s for name in self._active if (at_s := self._backoff_s.get(name, 0)) > now_s()]
        timer = times and asyncio.get_running_loop().call_at(min(times) + 1e-6, self._changed.set)
        await self._changed.wait()
        if timer:
            timer.cancel()

    async def _sweep(self):
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._retry_all()

    def _retry_all(self):
        for name in list(self._refused):
            self._activate(name)

    def _activate(self, name):
        self._active.setdefault(name, self._refused.pop(name, None) or next(self._numbers))
        self._changed.set()

    def _failed(self, name, *, retry):
        if name not in self._seen:
            return
        self._attempts[name] += 1
        self._backoff_s[name] = now_s() + min(2 ** (self._attempts[name] - 1), 10)
        if retry:
            self._activate(name)
        elif name not in self._active:
            self._refused[name] = next(self._numbers)
        pod = self._api.pods[name]
        if pod.get("status", {}).get("conditions") != _REFUSED:
            self._api.change(pod_path(pod), {"status": {"conditions": _REFUSED}})

    def _schedule(self, pod, binds):
        name, tenants = pod["metadata"]["name"], self._tenants(pod)
        passed = [node for node, others in tenants.items() if self._fits(pod, node, others)]
        nominated = pod.get("status", {}).get("nominatedNodeName")
        manifest, chosen = typed(pod, Pod, ""), None
        try:
            for nodes in ([nominated] if nominated in passed else (), passed):
                if nodes and not chosen:
                    chosen = self._serve.filter(manifest, nodes)
        except RunError:
            self._failed(name, retry=True)
            return
        if chosen:
            self._binding[name] = chosen[0]
            binds.create_task(self._bind(manifest, chosen[0]))
            return
        if pod["spec"]["preemptionPolicy"] != "Never":
            self._preempt(pod, manifest, {n: t for n, t in tenants.items() if n not in passed})
        self._failed(name, retry=False)

    def _tenants(self, pod):
        """By each node that is open to the pod, the pods that count as being there."""
        found = {}
        for path, node in self._api.objects.items():
            if path.startswith(NODES) and not node["spec"].get("unschedulable"):
                found |= {} if node["spec"].get("taints") else {node["metadata"]["name"]: []}
        for name, other in self._api.pods.items():
            node = other["spec"].get("nodeName") or self._binding.get(name)
            is_ahead = other is not pod and _priority(other) >= _priority(pod)
            if not node and is_ahead and name in self._seen:
                node = other.get("status", {}).get("nominatedNodeName")
            if node in found and not has_ended(other):
                found[node].append(other)
        return found

    def _fits(self, pod, node, others):
        allocatable = self._api.objects[f"{NODES}/{node}"]["status"]["allocatable"]
        taken = [self._requests_of(other) for other in others]
        return all(
            wanted + sum(each.get(name, 0) for each in taken) <= amount(allocatable.get(name, "0"))
            for name, wanted in self._requests_of(pod).items()
        )

    def _requests_of(self, pod):
        if (uid := pod["metadata"]["uid"]) not in self._requests:
            self._requests[uid] = _requests(pod)
        return self._requests[uid]

    def _preempt(self, pod, manifest, tenants):
        def is_lower(other):
            return _priority(other) < _priority(pod) and other["spec"].get("nodeName")

        nominated = pod.get("status", {}).get("nominatedNodeName")
        if any(is_lower(other) and is_stopping(other) for other in tenants.get(nominated, ())):
            return
        proposals, by_uid = {}, {}
        for node, others in tenants.items():
            staying, victims = [other for other in others if not is_lower(other)], []
            if len(staying) < len(others) and self._fits(pod, node, staying):
                for other in sorted(filter(is_lower, others), key=_priority, reverse=True):
                    spared = self._fits(pod, node, [*staying, other])
                    (staying if spared else victims).append(other)
                proposals[node] = [victim["metadata"]["uid"] for victim in victims]
                by_uid |= {other["metadata"]["uid"]: other for other in others}
        revised = self._serve.preempt(manifest, proposals) if proposals else {}
        node, uids = next(iter(revised.items()), (None, ()))
        for victim in (by_uid[uid] for uid in uids if uid in by_uid):
            self._preempted(victim)
            self._api.terminate(victim)
        if node != nominated:
            self._api.change(pod_path(pod), {"status": {"nominatedNodeName": node}})

    async def _bind(self, pod, node):
        name = pod.metadata.name
        try:
            await self._serve.bind(pod, node)
        except (InputError, RunError):
            self._failed(name, retry=True)
            self._retry_all()
        finally:
            del self._binding[name]
            self._changed.set()
