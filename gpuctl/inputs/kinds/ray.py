"""KubeRay's RayCluster, and the RayJob and RayService that make one.

https://github.com/ray-project/kuberay/blob/master/ray-operator/controllers/ray/common/pod.go
"""

from collections.abc import Iterator

from gpuctl.inputs.kinds.base import Field, Replicas, Workload, merged

CLUSTER = "ray.io/cluster"
_DEFAULT_LABELS = {
    "ray.io/is-ray-node": "yes",
    "app.kubernetes.io/name": "kuberay",
    "app.kubernetes.io/created-by": "kuberay-operator",
}


def cluster(workload: Workload) -> Iterator[Replicas]:
    return _pods(workload, workload.spec)


def job(workload: Workload) -> Iterator[Replicas]:
    """A RayJob's pods. One that selects a running cluster has none of its own."""
    workload.suspend_if(workload.spec["suspend"])
    if not workload.spec["clusterSelector"]:
        yield from _pods(workload, workload.spec["rayClusterSpec"])


def service(workload: Workload) -> Iterator[Replicas]:
    return _pods(workload, workload.spec["rayClusterConfig"])


def _pods(workload: Workload, spec: Field) -> Iterator[Replicas]:
    workload.suspend_if(spec["suspend"])
    yield _group(workload, spec["headGroupSpec"], "head", "headgroup", 1)
    groups = spec["workerGroupSpecs"].elements()
    sizes = workload.sizes([(g["groupName"].text(), _desired(g), g["template"]) for g in groups])
    for group, size in zip(groups, sizes, strict=True):
        hosts = group["numOfHosts"].number(1)
        yield _group(workload, group, "worker", group["groupName"].text(), size * hosts)


def _desired(group: Field) -> int:
    """A worker group's size, as GetWorkerGroupDesiredReplicas in utils/util.go has it."""
    least, most = group["minReplicas"].number(0), group["maxReplicas"].number(2**31)
    return 0 if group["suspend"] else max(least, min(group["replicas"].number(0), most))


def _group(workload: Workload, group: Field, node_type: str, name: str, count: int) -> Replicas:
    defaults = _DEFAULT_LABELS | {"ray.io/identifier": f"{workload.name}-{node_type}"}
    stem = f"{workload.name}-head" if node_type == "head" else f"{workload.name}-{name}-worker"
    return Replicas(
        stem,
        count,
        merged({"metadata": {"labels": defaults}}, group["template"].mapping()),
        group["labels"].labels() | {CLUSTER: workload.name},
        {"ray.io/node-type": node_type, "ray.io/group": name},
    )
