"""What each agent kill of a fault run costs, by the order of the API server's writes."""

import contextlib
import json
import math
import threading
from dataclasses import dataclass

import urllib3

from gpuctl.kube import paths
from tests.testbed import auditor
from tests.testbed.cluster import ApiFailure

HEADER = ("Bound at the kill", "Bound at the first failure", "Failed", "Of those, bound later")


@dataclass
class _Kill:
    node: str
    version: int
    live: set[str]
    """The UIDs of the node's pods."""
    until_version: float = math.inf


class AgentKills:
    """Watches all pods while it is entered."""

    def __init__(self, cluster):
        self._cluster, self._kills, self._done = cluster, [], threading.Event()
        self._bound, self._failed, self._version = {}, {}, 0  # by UID: the node, and a version
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def killed(self, node):
        self.other_cause(node)
        with contextlib.suppress(ApiFailure):
            found = self._cluster.get(f"{paths.pods()}?fieldSelector=spec.nodeName={node}")
            live = {pod["metadata"]["uid"] for pod in filter(auditor.is_live, found["items"])}
            self._kills.append(_Kill(node, int(found["metadata"]["resourceVersion"]), live))

    def other_cause(self, node):
        """From now on the node's failures are not its last kill's."""
        for kill in self._kills:
            if kill.node == node:
                kill.until_version = min(kill.until_version, self._version)

    def rows(self):
        """A row of `HEADER` for each kill."""
        for kill in self._kills:
            failed = {
                uid: version
                for uid, (node, version) in self._failed.items()
                if node == kill.node and kill.version < version <= kill.until_version
            }
            first = min(failed.values(), default=kill.version)
            since = [n for n, at in self._bound.values() if kill.version < at < first]
            late = sum(self._bound[uid][1] > first for uid in failed)
            yield len(kill.live), len(kill.live) + since.count(kill.node), len(failed), late

    def _watch(self):
        version = ""
        while not self._done.is_set():
            path = f"{paths.pods()}?watch=true&timeoutSeconds=2&resourceVersion={version}"
            try:
                for event in map(json.loads, self._cluster.lines(path)):
                    version = self._see(event["object"]) if "object" in event else ""
            except (urllib3.exceptions.HTTPError, ValueError):  # the API server is restarting
                self._done.wait(0.2)

    def _see(self, pod):
        """Returns the version to go on from: none after an error, so that all pods come again."""
        if pod["kind"] != "Pod":
            return ""
        uid, version = pod["metadata"]["uid"], int(pod["metadata"]["resourceVersion"])
        if node := pod["spec"].get("nodeName"):
            self._bound.setdefault(uid, (node, version))
            if pod["status"].get("reason") == "UnexpectedAdmissionError":
                self._failed.setdefault(uid, (node, version))
        self._version = max(self._version, version)
        return self._version
