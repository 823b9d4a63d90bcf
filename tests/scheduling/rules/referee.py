"""What the real API server and kube-scheduler say of a world's pods.

No controller runs, so a world stays as it was written. kube-scheduler starts only when all of it
is there, takes the pods by priority, and shows an extender the nodes that passed its filters.
"""

import contextlib
import json
import os
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from gpuctl.kube import paths
from gpuctl.scheduling.rules import KINDS
from tests.scheduling.rules.drawing import thing
from tests.scheduling.rules.worlds import BARE_NODE, LASTING, SETTLERS
from tests.testbed.cluster import ApiFailure, Cluster
from tests.testbed.waiting import eventually

_PLACES = {"Pod": ("/api/v1", "pods"), "Node": ("/api/v1", "nodes")} | {
    each.kind: (f"/apis/{each.group}/{each.version}" if each.group else "/api/v1", each.plural)
    for each in KINDS
}
_API_SERVER_FLAGS = (
    "--enable-admission-plugins=ExtendedResourceToleration "  # as the large clouds do
    # Each of these needs a controller to finish what it begins.
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection"
)
_KEPT = ("Namespace", "PriorityClass", "ResourceQuota", "LimitRange")
_HOUR_S = 3600


@dataclass
class Case:
    """One pod, and the answer."""

    written: dict
    stored: dict | None = None
    """None if admission refused it."""
    claims: list = field(default_factory=list)
    """Those made for its ephemeral volumes."""
    passed: list = field(default_factory=list)
    """The nodes that passed every filter."""
    node: str | None = None
    """The one that it was given."""
    message: str = ""


@dataclass
class Hearing:
    """A world as the API server had it before the cases were created, and the cases in order."""

    seed: int
    objects: list
    cases: list


@contextlib.contextmanager
def referee():
    flags = mock.patch.dict(os.environ, TESTBED_APISERVER_FLAGS=_API_SERVER_FLAGS)
    with flags, Cluster() as cluster, _Extender() as extender:
        threading.Thread(target=extender.serve_forever, daemon=True).start()
        try:
            yield _Referee(cluster, extender)
        finally:
            extender.shutdown()


def _path(item, named=False):
    metadata = item["metadata"]
    name = metadata["name"] if named else None
    return paths.path(*_PLACES[item["kind"]], metadata.get("namespace"), name)


def _plain_pod(name, namespace, **spec):
    containers = [{"name": "main", "image": "none"}]
    return thing("Pod", name, namespace, spec={"containers": containers} | spec)


class _Referee:
    def __init__(self, cluster, extender):
        self._cluster, self._extender = cluster, extender
        for name in ("controller-manager", "scheduler"):
            cluster.sh("stop", name)
        self._lasting = [self._create(each) for each in LASTING]

    def hear(self, world):
        objects = [*self._lasting, *map(self._create, world.guards)]
        self._wait_for_admission(world.seed)
        for each in world.objects:
            with contextlib.suppress(_Refused):
                objects.append(self._create(each))
        objects = [
            self._cluster.get(_path(each, True)) if each["kind"] == "ResourceQuota" else each
            for each in objects
        ]
        cases = [self._submit(each) for each in world.tried]
        self._schedule(cases)
        self._clear([*objects, *(claim for case in cases for claim in case.claims)])
        return Hearing(world.seed, objects, cases)

    def _create(self, item, query=""):
        cluster, later = self._cluster, item.get("later", {})
        try:
            stored = cluster.post(_path(item) + query, {k: item[k] for k in item if k != "later"})
        except ApiFailure as error:
            if item["kind"] == "Pod" and error.status in (403, 422):
                raise _Refused(json.loads(str(error).split(": ", 1)[1])["message"]) from error
            raise
        path = _path(item, True)
        if item.get("status") and item["kind"] != "Node":
            stored = cluster.patch(f"{path}/status", {"status": item["status"]})
        if "labels" in later:
            stored = cluster.patch(path, {"metadata": {"labels": later["labels"]}})
        if "deleted" in later:
            stored = cluster.call("DELETE", path)
        stored["metadata"].pop("managedFields", None)
        return stored

    def _wait_for_admission(self, seed):
        """Admission's watches are in order, so it has seen all once it has seen two more."""
        namespace = f"w{seed}-fence"
        self._create(thing("Namespace", namespace))

        def refusal():
            try:
                self._create(_plain_pod("fence", namespace), "?dryRun=All")
            except _Refused as error:
                return str(error)
            return ""

        refusal()  # after finding nothing, admission relies on its watches alone
        hard = {"hard": {"pods": "0"}}
        status = hard | {"used": {"pods": "0"}}
        self._create(thing("ResourceQuota", "fence", namespace, spec=hard, status=status))
        eventually(lambda: "exceeded quota" in refusal())
        limits = [{"type": "Pod", "min": {"cpu": "1"}}]
        self._create(thing("LimitRange", "fence", namespace, spec={"limits": limits}))
        eventually(lambda: "minimum cpu" in refusal())

    def _submit(self, pod):
        try:
            case = Case(pod, self._create(pod))
        except _Refused as error:
            return Case(pod, message=str(error))
        metadata = case.stored["metadata"]
        owner = {"apiVersion": "v1", "kind": "Pod", "controller": True}
        owner |= {"name": metadata["name"], "uid": metadata["uid"]}
        for volume in pod["spec"].get("volumes", ()):
            if "ephemeral" in volume:  # as the controller of ephemeral volumes would
                name = f"{metadata['name']}-{volume['name']}"
                template = volume["ephemeral"]["volumeClaimTemplate"]
                claim = thing("PersistentVolumeClaim", name, metadata["namespace"], **template)
                claim["metadata"]["ownerReferences"] = [owner]
                case.claims.append(self._create(claim))
        return case

    def _schedule(self, cases):
        cluster, extender = self._cluster, self._extender
        by_name = {case.written["metadata"]["name"]: case for case in cases}
        for name in ("first", "last"):
            self._create(_plain_pod(name, "default", priorityClassName=name))
        extender.begin(by_name, list(by_name)[:SETTLERS])
        url = f"http://127.0.0.1:{extender.server_port}"
        cluster.restart_scheduler(
            {
                # No pod is tried a second time before all have been tried once.
                "podInitialBackoffSeconds": _HOUR_S,
                "podMaxBackoffSeconds": _HOUR_S,
                "profiles": [{"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}],
                "extenders": [
                    {"urlPrefix": url, "filterVerb": "filter"}
                    | {"nodeCacheCapable": True, "httpTimeout": "5m"}
                ],
            }
        )
        extender.started.set()
        assert extender.finished.wait(300), "kube-scheduler never reached the last pod"
        cluster.sh("stop", "scheduler")
        for pod in cluster.items(paths.pods()):
            if case := by_name.get(pod["metadata"]["name"]):
                conditions = pod["status"].get("conditions", ())
                case.message = " ".join(each.get("message", "") for each in conditions)

    def _clear(self, objects):
        """Each world has namespaces of its own, so what only they hold can stay."""
        spaces = [each["metadata"]["name"] for each in objects if each["kind"] == "Namespace"]
        collections = {paths.pods(name) for name in (*spaces, "default")}
        collections |= {_path(each) for each in objects if each["kind"] not in _KEPT}
        for path in collections:
            self._cluster.delete(f"{path}?fieldSelector=metadata.name!=standard")


class _Refused(Exception):
    """The API server would not create a pod."""


class _Extender(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Filter)

    def begin(self, cases, settlers):
        self._cases, self._settlers = cases, settlers
        self.started, self.finished = threading.Event(), threading.Event()

    def choose(self, name, nodes):
        if name == "first":
            self.started.wait()
        elif name == "last":
            self.finished.set()
        elif not self.finished.is_set():
            case = self._cases[name]
            case.passed = sorted(nodes)
            if name in self._settlers and (choices := sorted(set(nodes) - {BARE_NODE})):
                case.node = choices[self._settlers.index(name) % len(choices)]
                return [case.node]
        return []


class _Filter(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # kube-scheduler is killed between worlds, perhaps in the middle of a request.
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chosen = self.server.choose(asked["Pod"]["metadata"]["name"], asked["NodeNames"])
        body = json.dumps({"NodeNames": chosen}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
