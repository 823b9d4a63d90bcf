"""A fake API server that also has the lists, and the selectors, which the operations use."""

import json

from gpuctl.kube import paths
from gpuctl.kube.client import ApiError
from gpuctl.objects.installation import AGENT_LABELS
from tests.fake_api import FakeApi
from tests.testbed import specs


class Fleet(FakeApi):
    def __init__(self):
        super().__init__()
        self.said, self.warned = [], []
        self.served = {paths.nodes(), paths.gpunodes(), paths.budgets()}
        """The collections that can be listed, beside pods."""

    def add_node(self, name, labels=None, cards=(), allocatable=None):
        node = specs.node(name, [], labels=labels)
        node["status"]["allocatable"] |= allocatable or {}
        self.store(paths.nodes(), node)
        if cards:
            self.store(paths.gpunodes(), specs.gpunode(name, cards))

    def add_tenant(self, name, node, index=0, *, status=None, **more):
        pod = specs.pod(name, memory="1Gi", nodeName=node, **more)
        pod["status"] = status or {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        self.create_pod(booked(pod, node, index, 1024))

    def add_agent(self, node, **spec):
        agent = specs.container(gpu=None, image="agent:1")
        self.create_pod(
            specs.pod(f"agent-{node}", agent, labels=AGENT_LABELS, nodeName=node, **spec)
        )

    def labels(self, node):
        return self.objects[paths.nodes(node)]["metadata"]["labels"]

    def writes(self):
        return [call for call in self.calls if call[0] != "GET"]

    async def request(self, method, path, body=None, *, params=None, **more):
        if method == "POST" and (prefix := body["metadata"].get("generateName")):
            body["metadata"]["name"] = f"{prefix}{self.version}"
        try:
            reply = json.loads(await super().request(method, path, body, **more))
        except ApiError as error:
            if error.status != 404 or path not in self.served:
                raise
            found = [each for at, each in self.objects.items() if at.rpartition("/")[0] == path]
            reply = {"metadata": {}, "items": found}
        if "items" in reply:
            reply["items"] = [each for each in reply["items"] if _selected(each, params)]
        return json.dumps(reply).encode()


def _selected(item, params):
    fields = {f"spec.{key}": value for key, value in item.get("spec", {}).items()}
    pools = {"fieldSelector": fields, "labelSelector": item["metadata"].get("labels", {})}
    terms = [(pool, *params[kind].split("=")) for kind, pool in pools.items() if kind in params]
    return all(pool.get(key) == value for pool, key, value in terms)


def booked(pod, node, index, memory_mib):
    """The pod, with the record that `serve` would have written."""
    metadata = pod["metadata"]
    device = {"uuid": f"GPU-{node}-{index}", "memoryMiB": memory_mib, "compute": 0}
    record = {
        "version": 1,
        "podUID": metadata.setdefault("uid", metadata["name"]),
        "node": node,
        "time": "2026-01-01T00:00:00.000000Z",
        "containers": {pod["spec"]["containers"][0]["name"]: [device]},
    }
    metadata["annotations"]["gpuctl.io/allocation"] = json.dumps(record)
    pod["spec"]["nodeName"] = node
    return pod
