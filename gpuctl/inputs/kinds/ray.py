"""KubeRay's RayCluster, and the RayJob and RayService that make one.

https://github.com/ray-project/kuberay/blob/master/ray-operator/controllers/ray/common/pod.go
"""

from collections.abc import Iterator

from gpuctl.inputs.kinds import gangs, rolling
from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Workload, merged
from gpuctl.objects import names
from gpuctl.objects.foreign_roles import VOLCANO_TOPOLOGY

CLUSTER, _HEAD = "ray.io/cluster", "headgroup"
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
    yield _group(workload, spec["headGroupSpec"], "head", _HEAD, 1)
    groups = spec["workerGroupSpecs"].elements()
    sizes = workload.sizes([(g["groupName"].text(), _desired(g), g["template"]) for g in groups])
    for group, size in zip(groups, sizes, strict=True):
        hosts = group["numOfHosts"].number(1)
        yield _group(workload, group, "worker", group["groupName"].text(), size * hosts)
    workload.gang = _gang(workload, spec, sizes)


def _gang(workload: Workload, spec: Field, sizes: list[int]) -> Gang | None:
    """YuniKorn and KAI wait for each group's `minReplicas`, and Volcano does if Ray autoscales.

    https://github.com/ray-project/kuberay/tree/master/ray-operator/controllers/ray/batchscheduler
    """
    labels, groups = workload.metadata.labels, spec["workerGroupSpecs"].elements()
    scheduler = labels.get("ray.io/scheduler-name") or gangs.gang_scheduler(
        [each["template"] for each in (spec["headGroupSpec"], *groups)]
    )
    systems = {key.partition("/")[0] for key in labels}
    is_volcano = scheduler == "volcano" or "volcano.sh" in systems
    is_kai = scheduler == gangs.KAI or "kai.scheduler" in systems
    if not (is_volcano or is_kai or "ray.io/gang-scheduling-enabled" in labels):
        return None
    by_group = is_kai or scheduler == "yunikorn" or "yunikorn.apache.org" in systems
    is_elastic = by_group or (is_volcano and bool(spec["enableInTreeAutoscaling"]))
    least = {_HEAD: 1}
    for group, size in zip(groups, sizes, strict=True):
        replicas = min(group["minReplicas"].number(0), size) if is_elastic else size
        least[group["groupName"].text("workers")] = replicas * group["numOfHosts"].number(1)
    return Gang(
        workload.name,
        sum(least.values()),
        minimums=least if by_group else {},
        has_network_topology=VOLCANO_TOPOLOGY in labels,
    )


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
        pod_set=name or "workers",
        settings=group["rayStartParams"].value,
    )
