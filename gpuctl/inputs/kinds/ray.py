"""KubeRay's RayCluster, and the RayJob and RayService that make one.

https://github.com/ray-project/kuberay/blob/master/ray-operator/controllers/ray/common/pod.go
"""

from collections.abc import Iterator

from gpuctl.inputs.kinds import rolling
from gpuctl.inputs.kinds.base import Field, Replicas, Workload, merged
from gpuctl.objects import names

CLUSTER = "ray.io/cluster"
_DEFAULT_LABELS = {
    "ray.io/is-ray-node": "yes",
    "app.kubernetes.io/name": "kuberay",
    "app.kubernetes.io/created-by": "kuberay-operator",
}


def cluster(workload: Workload) -> Iterator[Replicas]:
    return pods_of(workload, workload.spec)


def job(workload: Workload) -> Iterator[Replicas]:
    """A RayJob's pods. One that selects a running cluster has none of its own."""
    workload.suspend_if(workload.spec["suspend"])
    if not workload.spec["clusterSelector"]:
        yield from pods_of(workload, workload.spec["rayClusterSpec"])


def service(workload: Workload) -> Iterator[Replicas]:
    """A RayService's pods. An update starts a whole new cluster, unless that is turned off."""
    parts = list(pods_of(workload, workload.spec["rayClusterConfig"]))
    if workload.spec["upgradeStrategy"]["type"].text() != "None":
        rolling.surge_whole(parts)
    yield from parts


def pods_of(workload: Workload, spec: Field) -> Iterator[Replicas]:
    """The head and the worker groups of one cluster."""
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
    for container in group["template"]["spec"]["containers"].elements()[:1]:
        limits = container["resources"]["limits"].mapping()
        is_share = names.MEMORY in limits or names.COMPUTE in limits
        if is_share and names.GPU not in limits and not group["rayStartParams"]["num-gpus"]:
            workload.notes.append(
                "has a share that KubeRay does not count as a GPU, so Ray is not told of it; add "
                f"the limit {names.GPU}: 1"
            )
    stem = f"{workload.name}-head" if node_type == "head" else f"{workload.name}-{name}-worker"
    return Replicas(
        stem,
        count,
        merged({"metadata": {"labels": defaults}}, group["template"].mapping()),
        group["labels"].labels() | {CLUSTER: workload.name},
        {"ray.io/node-type": node_type, "ray.io/group": name},
        settings=group["rayStartParams"].value,
    )
