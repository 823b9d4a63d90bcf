"""Deployments and Jobs for the fault run, whose pods the real controllers make."""

from gpuctl.kube import paths
from tests.testbed import auditor, specs

_LOST = {
    "key": "node.kubernetes.io/unreachable",
    "operator": "Exists",
    "effect": "NoExecute",
    "tolerationSeconds": 20,
}


class Service:
    """A Deployment with a disruption budget. `limits` are those of `specs.pod`."""

    def __init__(self, cluster, namespace, name, replicas, *, may_lose, **limits):
        self._cluster, self.namespace, self.name, self.replicas = cluster, namespace, name, replicas
        self._path, self._version = paths.path("/apis/apps/v1", "deployments", namespace, name), 0
        selector = {"matchLabels": {"app": name}}
        spec = {
            "replicas": replicas,
            "selector": selector,
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": template(name, **limits),
        }
        cluster.post(self._path.rpartition("/")[0], {"metadata": {"name": name}, "spec": spec})
        budget = {"selector": selector, "maxUnavailable": may_lose}
        cluster.post(
            paths.path("/apis/policy/v1", "poddisruptionbudgets", namespace),
            {"metadata": {"name": name}, "spec": budget},
        )

    def roll(self):
        self._version += 1
        metadata = {"labels": {"version": str(self._version)}}
        self._cluster.patch(self._path, {"spec": {"template": {"metadata": metadata}}})

    def remove(self):
        self._cluster.delete(self._path)

    def is_whole(self, without_node=None):
        """Whether every replica is ready, and of the latest version."""
        pods = running(self._cluster, self.namespace, self.name)
        versions = [
            pod["metadata"]["labels"]["version"]
            for pod in pods
            if pod["spec"]["nodeName"] != without_node
        ]
        return versions == [str(self._version)] * self.replicas

    def nodes(self):
        return [p["spec"]["nodeName"] for p in running(self._cluster, self.namespace, self.name)]


def template(name, **written):
    """A container that ignores SIGTERM, so that its pod takes its whole grace period to stop."""
    labels = {"app": name, "version": "0"} | written.pop("labels", {})
    pod = specs.pod(name, terminationGracePeriodSeconds=2, tolerations=[_LOST], **written)
    metadata = {"labels": labels, "annotations": pod["metadata"]["annotations"]}
    return {"metadata": metadata, "spec": pod["spec"]}


def add_job(cluster, namespace, name, members):
    """A group of whole cards that runs until it is deleted. One counted failure ends it."""
    made = template(name, compute=100, restartPolicy="Never", **specs.member(name, members))
    spec = {"parallelism": members, "backoffLimit": 0, "template": made}
    path = paths.path("/apis/batch/v1", "jobs", namespace)
    cluster.post(path, {"metadata": {"name": name}, "spec": spec})
    return f"{path}/{name}"


def running(cluster, namespace, name):
    """Its pods that are ready, and are not being deleted."""
    pods = cluster.items(f"{paths.pods(namespace)}?labelSelector=app={name}")
    return [
        pod
        for pod in filter(auditor.is_live, pods)
        if "deletionTimestamp" not in pod["metadata"]
        and any(
            (c["type"], c["status"]) == ("Ready", "True")
            for c in pod["status"].get("conditions", ())
        )
    ]
