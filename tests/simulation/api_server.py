"""`FakeApi`, with time, graceful deletion, disruption budgets and a watch for each replica.

Deletion follows `BeforeDelete` in
https://github.com/kubernetes/apiserver/blob/v0.34.1/pkg/registry/rest/delete.go, and eviction
https://github.com/kubernetes/kubernetes/blob/v1.34.1/pkg/registry/core/pod/storage/eviction.go.
No stored object is ever changed in place, so a list of them is a snapshot.
"""

import asyncio
import copy
from collections import deque
from datetime import UTC, datetime

from gpuctl.kube.client import ApiError
from gpuctl.objects.meta import typed
from tests.fake_api import FakeApi
from tests.virtual_time import now_s

EPOCH_S = 1_767_225_600
"""When the virtual clock reads 0."""
BUDGETS = "/apis/policy/v1/namespaces/{}/poddisruptionbudgets"


def stamp(after_s=0):
    return datetime.fromtimestamp(EPOCH_S + now_s() + after_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod_path(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def is_stopping(pod):
    return "deletionTimestamp" in pod["metadata"]


def phase(pod):
    return pod.get("status", {}).get("phase", "Pending")


def has_ended(pod):
    return phase(pod) in ("Succeeded", "Failed")


def is_ready(pod):
    return {"type": "Ready", "status": "True"} in pod.get("status", {}).get("conditions", ())


class Watches:
    """One replica's. Changes come in order, a moment late, and not at all while it is `lagging`."""

    def __init__(self, api):
        self._api, self._followers, self._backlog = api, {}, deque()
        self.lagging, self._timer = False, None

    def follow(self, plural, kind, changed, deleted):
        self._followers[plural] = kind, changed, deleted
        for path in sorted(path for path in self._api.objects if path.split("/")[-2] == plural):
            changed(typed(self._api.objects[path], kind, ""))

    def tell(self, plural, raw, gone):
        if plural in self._followers:
            self._backlog.append((plural, raw, gone))
            if self._timer is None and not self.lagging:
                self._timer = asyncio.get_running_loop().call_later(0.002, self._tick)

    def deliver(self):
        while self._backlog:
            plural, raw, gone = self._backlog.popleft()
            kind, changed, deleted = self._followers[plural]
            (deleted if gone else changed)(typed(raw, kind, ""))

    def close(self):
        self._followers.clear()
        self._backlog.clear()

    def _tick(self):
        self._timer = None
        if not self.lagging:
            self.deliver()


class ApiServer(FakeApi):
    def __init__(self):
        super().__init__()
        self.listeners = []
        """Called at once with the plural, the object, and whether it is gone."""
        self.on_removal = lambda pod, how: None
        """Called just before `serve` evicts or deletes a running pod."""
        self.on_event = self.on_fault = lambda *_: None
        self.admit = None
        """Awaited with each pod that `serve` creates. It may edit it, or raise `ApiError`."""
        self.refused_claims, self._pods = set(), {}

    @property
    def pods(self):
        return self._pods

    def store(self, collection, raw):
        metadata = {"creationTimestamp": stamp(), **raw["metadata"]}
        return super().store(collection, raw | {"metadata": metadata})

    def terminate(self, pod, grace_s=None):
        """A later call can shorten the grace period, and never lengthen it."""
        if grace_s is None:
            grace_s = pod["spec"]["terminationGracePeriodSeconds"]
        if not pod["spec"].get("nodeName") or has_ended(pod) or not grace_s:
            return self.remove(pod_path(pod))
        metadata, began_s = pod["metadata"], now_s()
        if is_stopping(pod):
            if grace_s >= metadata["deletionGracePeriodSeconds"]:
                return None
            ends_s = datetime.fromisoformat(metadata["deletionTimestamp"]).timestamp() - EPOCH_S
            began_s = ends_s - metadata["deletionGracePeriodSeconds"]
        ends = {
            "deletionTimestamp": stamp(max(began_s + grace_s - now_s(), 0)),
            "deletionGracePeriodSeconds": grace_s,
        }
        return self.change(pod_path(pod), {"metadata": ends})

    def budget_of(self, pod):
        metadata = pod["metadata"]
        collection = BUDGETS.format(metadata["namespace"])
        return self.objects.get(f"{collection}/{metadata.get('labels', {}).get('app')}")

    def may_evict(self, pod):
        budget = self.budget_of(pod)
        if budget is None or phase(pod) != "Running" or is_stopping(pod):
            return True
        status = budget["status"]
        if not is_ready(pod) and status["currentHealthy"] >= status["desiredHealthy"] > 0:
            return True
        return status["disruptionsAllowed"] > 0

    def _tell(self, collection, raw, *, gone):
        plural = collection.rpartition("/")[2]
        if plural == "pods" and gone:
            del self._pods[raw["metadata"]["name"]]
        elif plural == "pods":
            self._pods[raw["metadata"]["name"]] = raw
        for listener in self.listeners:
            listener(plural, raw, gone)

    async def request(self, method, path, body=None, params=None, **_):
        try:
            if method == "POST" and path.endswith("/pods") and self.admit:
                await self.admit(body := copy.deepcopy(body))
            return await super().request(method, path, body, params)
        except ApiError as error:
            if error.transient and "disruption budget" not in str(error):
                self.on_fault()
            while self.late:
                asyncio.get_running_loop().call_later(2, self._land, self.late.pop())
            raise

    def _land(self, call):
        try:
            self._answer(*call)
        except ApiError:
            return

    def _answer(self, method, path, body):
        parent, _, last = path.rpartition("/")
        if last == "events":
            self.on_event(body)
        if last == "resourceclaims" and path.split("/")[-2] in self.refused_claims:
            raise ApiError(403, "exceeded quota")
        if last == "pods" and method == "POST":
            body["spec"].setdefault("terminationGracePeriodSeconds", 30)
        if last == "binding" and (pod := self.objects.get(parent)):
            if pod["spec"].get("nodeName") or pod["spec"].get("schedulingGates"):
                raise ApiError(409, "the pod is bound already, or gated")
            super()._answer(method, path, body)
            return self.change(parent, {"status": {"conditions": None, "nominatedNodeName": None}})
        if last == "eviction":
            return self._remove(parent, body["deleteOptions"], "evicted")
        if method == "DELETE" and parent.endswith("/pods"):
            return self._remove(path, body or {}, "deleted")
        return super()._answer(method, path, body)

    def _remove(self, path, options, how):
        if (pod := self.objects.get(path)) is None:
            raise ApiError(404, "not found")
        for key, wanted in options.get("preconditions", {}).items():
            if wanted != pod["metadata"][key]:
                raise ApiError(409, f"{key.upper()} conflict")
        if how == "evicted" and not self.may_evict(pod):
            raise ApiError(429, "it would violate the pod's disruption budget")
        if not options.get("dryRun"):
            self.on_removal(pod, how)
            self.terminate(pod, options.get("gracePeriodSeconds"))
        return {}
