"""AIBrix's StormService and RayClusterFleet.

https://github.com/vllm-project/aibrix/tree/main/pkg/controller
"""

from collections.abc import Iterator
from dataclasses import replace

from gpuctl.inputs.kinds import ray, rolling
from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Workload

GROUP = "orchestration.aibrix.ai"
STORM_NAME, FLEET_NAME = "storm-service-name", f"{GROUP}/raycluster-fleet-name"
_NO_SURGE: rolling.Defaults = (0, 0)


def storm_service(workload: Workload) -> Iterator[Replicas]:
    """The pods of each role, over all copies of the service's RoleSet."""
    spec, role_set = workload.spec, workload.spec["template"]["spec"]
    copies, roles = workload.size(spec["replicas"].number(1)), role_set["roles"].elements()
    minimum, parts, numbers = _minimum(role_set["schedulingStrategy"]), [], []
    is_in_place = spec["updateStrategy"]["type"].text() == "InPlaceUpdate"
    tasks = role_set["schedulingStrategy"]["volcanoSchedulingStrategy"]["minTaskMember"]
    least = {name: tasks[name].number(0) for name in tasks.mapping()}
    least = least if sum(least.values()) <= minimum else {}  # as in Volcano
    for role in roles:
        name, replicas = role["name"].text(), role["replicas"].number(0)
        size = max(role["podGroupSize"].number(1), 1)
        pods = Replicas(
            f"{workload.name}-{name}",
            copies * replicas * size,
            role["template"].mapping(),
            {STORM_NAME: workload.name},
            {"role-name": name},
        )
        if own := _minimum(role["schedulingStrategy"]):
            pods.gang = Gang(pods.stem, own, size if size > 1 else replicas)
        else:
            pods.gang = Gang(workload.name, minimum, replicas * size, name if least else "", least)
        if is_in_place and rolling.needed_surge(role["updateStrategy"], replicas, _NO_SURGE):
            rolling.surge_by([pods], [copies * size])
        parts.append(pods)
        numbers.append(replicas * size)
    if not is_in_place and rolling.needed_surge(spec["updateStrategy"], copies, _NO_SURGE):
        rolling.surge_by(parts, numbers)
    if role_set["topologyPolicy"]:
        workload.notes.append("has a topologyPolicy, which is not modelled")
    yield from parts


def _minimum(strategy: Field) -> int:
    """The `minMember` of whichever gang scheduler is named; 0 if none is."""
    return max((strategy[key]["minMember"].number(0) for key in strategy.mapping()), default=0)


def fleet(workload: Workload) -> Iterator[Replicas]:
    """The pods of all of a fleet's RayClusters."""
    spec = workload.spec
    copies = workload.size(spec["replicas"].number(1))
    parts = list(ray.pods_of(replace(workload, scale=None), spec["template"]["spec"]))
    is_rolling = spec["strategy"]["type"].text() == "RollingUpdate"
    if is_rolling and rolling.needed_surge(spec["strategy"]["rollingUpdate"], copies, _NO_SURGE):
        rolling.surge_by(parts, [each.count for each in parts])
    for each in parts:
        each.count *= copies
        each.labels = {**each.labels, FLEET_NAME: workload.name}
        yield each
