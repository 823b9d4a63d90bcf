"""An API server made of a dict, behind the real `Client`, for loops on the virtual clock.

It has what the loops lean on, as Kubernetes' pod storage has it
(https://github.com/kubernetes/kubernetes/tree/v1.34.1/pkg/registry/core/pod/storage): preconditions
on UID and resourceVersion, a Binding that merges its annotations, and an Eviction that starts a
graceful deletion. `tests/cluster` checks the same rules against the real thing.
"""

import asyncio
import copy
import json
from dataclasses import dataclass

import msgspec

from gpuctl.kube.client import ApiError, Client
from gpuctl.objects.meta import typed

PODS = "/api/v1/namespaces/default/pods"


@dataclass
class _Fault:
    method: str
    part: str
    kind: object
    times: int


class FakeApi(Client):
    def __init__(self):
        self.objects, self.calls, self.version = {}, [], 0
        self.evicted, self.late = [], []
        """The names of evicted pods; and calls that timed out, and may yet `land`."""
        self.lagging, self.backlog = False, []
        """While `lagging`, changes wait in `backlog` until `deliver`."""
        self.dropped = set()
        """The fields of a device that a dry run loses, as if their feature were off."""
        self._followers, self.faults, self.all_events = {}, [], []

    # What a test does.

    def follow(self, plural, kind, changed, deleted):
        """In place of a watch. Both callbacks get the object, and first all that exist."""
        self._followers[plural] = kind, changed, deleted
        for path, each in list(self.objects.items()):
            if path.split("/")[-2] == plural:
                changed(typed(each, kind, ""))

    def deliver(self, most=None, times=1):
        due, self.backlog = self.backlog[:most], self.backlog[most:] if most is not None else []
        for plural, gone, raw in (each for each in due for _ in range(times)):
            if plural in self._followers:
                kind, changed, deleted = self._followers[plural]
                (deleted if gone else changed)(typed(raw, kind, ""))

    def store(self, collection, raw):
        self.version += 1
        metadata = raw["metadata"]
        metadata.setdefault("uid", f"{metadata['name']}-{self.version}")
        metadata["resourceVersion"] = str(self.version)
        self.objects[f"{collection}/{metadata['name']}"] = raw
        self._tell(collection, raw, gone=False)
        return raw

    def change(self, path, patch):
        return self.store(path.rpartition("/")[0], _merged(self.objects[path], patch))

    def remove(self, path):
        if raw := self.objects.pop(path, None):
            self._tell(path.rpartition("/")[0], raw, gone=True)

    def create_pod(self, pod):
        collection = f"/api/v1/namespaces/{pod['metadata'].get('namespace', 'default')}/pods"
        self.remove(f"{collection}/{pod['metadata']['name']}")
        return self.store(collection, pod)

    @property
    def pods(self):
        """By name, over all namespaces."""
        found = ((path.rsplit("/", 2), raw) for path, raw in self.objects.items())
        return {name: raw for (_, plural, name), raw in found if plural == "pods"}

    def path_of(self, name):
        namespace = self.pods.get(name, {}).get("metadata", {}).get("namespace", "default")
        return f"/api/v1/namespaces/{namespace}/pods/{name}"

    def fail(self, method, part, kind, times=10**9):
        """`kind` is a status; or `hang`, `late` (times out, lands on demand) or `landed`."""
        self.faults.append(_Fault(method, part, kind, times))

    def heal(self):
        self.faults.clear()

    def land(self, number=0):
        return self._answer(*self.late.pop(number))

    def count(self, method, part=""):
        return sum(each == method and part in path for each, path in self.calls)

    def events(self, name):
        return [e["reason"] for e in self.all_events if e["involvedObject"]["name"] == name]

    def _tell(self, collection, raw, *, gone):
        self.backlog.append((collection.rpartition("/")[2], gone, copy.deepcopy(raw)))
        if not self.lagging:
            self.deliver()

    # What the client calls.

    async def request(self, method, path, body=None, params=None, **_):
        self.calls.append((method, path))
        body = msgspec.json.decode(msgspec.json.encode(body))
        await asyncio.sleep(0.001)
        for fault in self.faults:
            if fault.times and fault.method == method and fault.part in path:
                fault.times -= 1
                if fault.kind == "hang":
                    await asyncio.Event().wait()
                elif fault.kind == "late":
                    self.late.append((method, path, body))
                elif fault.kind == "landed":
                    self._answer(method, path, body)
                raise ApiError(fault.kind if isinstance(fault.kind, int) else 504, str(fault.kind))
        if (params or {}).get("dryRun") and path.endswith("/resourceslices"):
            for device in body["spec"]["devices"]:
                for key in self.dropped:
                    device.pop(key, None)
            return json.dumps(body).encode()
        if (params or {}).get("dryRun") and path.endswith("/pods"):
            if f"{path}/{body['metadata']['name']}" in self.objects:
                raise ApiError(409, "exists")
            return json.dumps(body).encode()
        return json.dumps(_selected(self._answer(method, path, body), params or {})).encode()

    def _answer(self, method, path, body):
        parent, _, last = path.rpartition("/")
        if last == "events":
            return self.all_events.append(body) or body
        if last in ("binding", "eviction", "status"):
            path = parent
        elif method == "POST":
            if f"{path}/{body['metadata']['name']}" in self.objects:
                raise ApiError(409, "exists")
            body.setdefault("spec", {})
            return self.store(path, body)
        if path not in self.objects:
            if method == "GET" and last in ("pods", "gpupods", "configmaps"):
                found = [o for p, o in self.objects.items() if p.split("/")[-2] == last]
                return {"metadata": {}, "items": found}
            raise ApiError(404, "not found")
        present = self.objects[path]
        if method == "GET":
            return present
        options = (body or {}).get("deleteOptions") or body or {}
        wanted = options.get("preconditions") or options.get("metadata") or {}
        for key, name in {"uid": "UID", "resourceVersion": "version"}.items():
            if wanted.get(key) and wanted[key] != present["metadata"][key]:
                raise ApiError(409, f"{name} conflict")
        if method == "DELETE":
            return self.remove(path) or {}
        if last == "binding":
            metadata = {"annotations": body["metadata"].get("annotations", {})}
            body = {"metadata": metadata, "spec": {"nodeName": body["target"]["name"]}}
        elif last == "eviction":
            if options.get("dryRun"):
                return {}
            self.evicted.append(present["metadata"]["name"])
            body = {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}
        return self.change(path, body)


def _selected(answer, params):
    if params.get("fieldSelector") != "status.phase=Succeeded":
        return answer
    ended = [o for o in answer["items"] if o.get("status", {}).get("phase") == "Succeeded"]
    return answer | {"items": ended}


def _merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    merged = old | {key: _merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}
