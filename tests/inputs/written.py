"""Small objects, as people write them."""

from tests.running import simulate

GPU = "nvidia.com/gpu"


def made(api_version, kind, name, spec=None, **rest):
    metadata = {"name": name} | rest.pop("metadata", {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec} | rest


def node(capacity=None, labels=None, annotations=None, name="n"):
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    return {"kind": "Node", "metadata": metadata, "status": {"capacity": capacity or {}}}


def pod(name, limits=None, annotations=None, labels=None, **spec):
    containers = [{"name": "main", "resources": {"limits": limits or {}}}]
    metadata = {"name": name, "uid": name, "annotations": annotations, "labels": labels}
    return {"kind": "Pod", "metadata": metadata, "spec": {"containers": containers, **spec}}


def template(gpus=1, **metadata):
    container = {"name": "main", "image": "app:1", "resources": {"limits": {GPU: gpus}}}
    return {"metadata": metadata, "spec": {"containers": [container]}}


def outcomes(*objects, flags=()):
    """Each pod's `code` if it has one, and else the MiB that it has of each card."""
    report = simulate(*flags, objects=objects)
    return {p["name"]: p["code"] or [d["memoryMiB"] for d in p["devices"]] for p in report["pods"]}


def warnings(*objects, flags=()):
    return "\n".join(simulate(*flags, objects=objects)["warnings"])
