"""The kubelets, and the controller that notices when one has gone silent.

A silent node is marked not ready and tainted, and its pods are deleted five minutes later. They
stay until its kubelet is back:
https://kubernetes.io/docs/concepts/scheduling-eviction/taint-and-toleration/#taint-based-evictions
"""

import asyncio
from collections import Counter
from datetime import datetime

from tests.server.rig import NODES
from tests.simulation.api_server import EPOCH_S, has_ended, is_stopping, phase, pod_path, stamp
from tests.virtual_time import now_s

_ADMIT_S, _START_S, _NOTICE_S, _TOLERATED_S = 0.05, 3, 40, 300
_UNREACHABLE = "node.kubernetes.io/unreachable"


def _ready(status):
    return {"conditions": [{"type": "Ready", "status": status}]}


class Kubelets:
    def __init__(self, world):
        self._world, self._api = world, world.api
        self._later = asyncio.get_running_loop().call_later
        self.dead, self._seen, self.releases_hung = set(), set(), False
        self.crowded = Counter()
        """By workload, how many of its next pods find that another scheduler has taken the CPU."""

    def see(self, pod):
        metadata = pod["metadata"]
        key = metadata["uid"], metadata.get("deletionTimestamp")
        if pod["spec"].get("nodeName") and key not in self._seen:
            self._seen.add(key)
            if is_stopping(pod):
                ends_s = datetime.fromisoformat(key[1]).timestamp() - EPOCH_S
                self._later(max(ends_s - now_s(), 0.5), self._if_alive, pod, self._stop)
            elif (owner := self._world.owner_of(pod)) and self._is_crowded_out(owner, pod):
                self._later(_ADMIT_S, self._if_alive, pod, self._turn_away)
            else:
                self._later(_START_S, self._if_alive, pod, self._start)

    def kill(self, name):
        self.dead.add(name)
        self._later(_NOTICE_S, self._notice, name)

    def revive(self, name):
        self.dead.discard(name)
        self._set_reachable(name, True)
        self.catch_up(name)

    def catch_up(self, name=None):
        for pod in self._pods_on(name):
            self._seen.discard((pod["metadata"]["uid"], pod["metadata"].get("deletionTimestamp")))
            self.see(pod)

    def _pods_on(self, name):
        pods = self._api.pods.values()
        return [pod for pod in pods if name in (None, pod["spec"].get("nodeName"))]

    def _if_alive(self, earlier, action):
        pod = self._api.pods.get(earlier["metadata"]["name"])
        is_same = pod and pod["metadata"]["uid"] == earlier["metadata"]["uid"]
        if is_same and pod["spec"]["nodeName"] not in self.dead:
            action(pod)

    def _is_crowded_out(self, owner, pod):
        is_unlucky = phase(pod) == "Pending" and self.crowded[owner.name] > 0
        self.crowded[owner.name] -= is_unlucky
        return is_unlucky

    def _turn_away(self, pod):
        """As `rejectPod` in pkg/kubelet/kubelet.go does."""
        if not is_stopping(pod):
            self._world.turned_away(pod)
            status = {"phase": "Failed", "reason": "OutOfcpu", "startTime": stamp()}
            self._api.change(pod_path(pod), {"status": status})
            self._world.observe()  # before `serve` fills its room

    def _start(self, pod):
        if is_stopping(pod) or has_ended(pod):
            return
        owner = self._world.owner_of(pod)
        started = pod.get("status", {}).get("startTime")
        starts = owner is None or owner.starts or started is not None
        status = {"phase": "Running", "startTime": started or stamp(), **_ready(str(starts))}
        self._api.change(pod_path(pod), {"status": status})
        if owner and "idle_after_s" in owner.terms:
            self._later(owner.terms["idle_after_s"] + 60, self._if_alive, pod, self.report_idle)
        if owner and owner.runs_s:
            self._later(owner.runs_s, self._if_alive, pod, self._finish)

    def report_idle(self, pod, is_idle=True):
        """As the agent does, a minute after the pod's last work."""
        metadata = pod["metadata"]
        gpupod = {
            "apiVersion": "gpuctl.io/v1alpha1",
            "kind": "GpuPod",
            "metadata": {"name": metadata["uid"], "namespace": metadata["namespace"]},
            "spec": {"podUID": metadata["uid"], "nodeName": pod["spec"]["nodeName"]},
            "status": {"idleSince": stamp(-60)} if is_idle else {},
        }
        self._api.store(
            f"/apis/gpuctl.io/v1alpha1/namespaces/{metadata['namespace']}/gpupods", gpupod
        )

    def _finish(self, pod):
        if is_stopping(pod) or phase(pod) != "Running":
            return
        owner = self._world.owner_of(pod)
        running = [p for p in owner.live() if phase(p) == "Running"]
        running = [p for p in running if p["spec"]["nodeName"] not in self.dead]
        if owner.minimum and len(running) + len(owner.succeeded) < owner.minimum:
            self._later(owner.runs_s, self._if_alive, pod, self._finish)
            return
        self._world.oracle.changed(now_s())
        for each in running if owner.minimum else [pod]:
            self._api.change(pod_path(each), {"status": {"phase": "Succeeded", **_ready("False")}})
        self._world.observe()  # before `serve` fills their room

    def _stop(self, pod):
        owner = self._world.owner_of(pod)
        if owner and owner.terms.get("hangs") and not self.releases_hung:
            self._world.oracle.hung(now_s(), pod["metadata"]["uid"])
        else:
            self._api.remove(pod_path(pod))

    def _notice(self, name):
        if name in self.dead:
            self._set_reachable(name, False)
            for pod in self._pods_on(name):
                self._api.change(pod_path(pod), {"status": _ready("False")})
            self._later(_TOLERATED_S, self._evict, name)

    def _evict(self, name):
        for pod in self._pods_on(name) if name in self.dead else ():
            if not has_ended(pod):
                self._world.oracle.changed(now_s())
                self._api.terminate(pod)

    def _set_reachable(self, name, is_reachable):
        if (node := self._api.objects.get(f"{NODES}/{name}")) is None:
            return
        taints = [each for each in node["spec"].get("taints", ()) if each["key"] != _UNREACHABLE]
        if not is_reachable:
            taints += [{"key": _UNREACHABLE, "effect": e} for e in ("NoSchedule", "NoExecute")]
        status = _ready("True" if is_reachable else "Unknown")
        self._world.oracle.changed(now_s())
        self._api.change(f"{NODES}/{name}", {"spec": {"taints": taints}, "status": status})
