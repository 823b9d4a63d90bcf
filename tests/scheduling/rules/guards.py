"""Seeded RuntimeClasses, ResourceQuotas and LimitRanges, and the amounts that pods ask for."""

from tests.scheduling.rules.drawing import FPGA, thing

_CPUS = ("0", "100m", "250m", "500m", "1", "1500m", "2")
_MEMORIES = ("0", "128Mi", "500M", "1Gi", "2Gi", "3Gi", "4Gi")
_SCOPES = ("Terminating", "NotTerminating", "NotBestEffort", "CrossNamespacePodAffinity")


def runtime_classes(draw, names):
    scheduling = {
        "nodeSelector": {"sandbox": "kata"},
        "tolerations": [{"key": "dedicated", "value": draw.of("a", "b")}],
    }
    overhead = {"podFixed": {"cpu": draw.of("1", "1500m", "2500m"), "memory": "1Gi"}}
    return [
        thing("RuntimeClass", names[0], handler="kata", scheduling=scheduling, overhead=overhead),
        thing("RuntimeClass", names[1], handler="runc", **draw.some(0.5, overhead=overhead)),
    ]


def of_namespace(draw, namespace):
    """At most one range gives defaults, since the API server would take either of two."""
    made = [_quota(draw, f"quota-{number}", namespace) for number in range(draw.of(0, 1, 1, 2))]
    if draw.chance(0.7):
        limit = {"type": "Container"} | draw.some(
            0.55,
            default={"cpu": draw.of("1", "2"), "memory": "2Gi"},
            defaultRequest=draw.some(0.7, cpu=draw.of("500m", "1"), memory="1Gi"),
        )
        limit |= draw.some(
            0.3,
            min={"cpu": draw.of("100m", "250m")},
            max=draw.of({"cpu": "2"}, {"memory": "2Gi"}, {"memory": "3Gi"}),
            maxLimitRequestRatio={"cpu": "4"},
        )
        made.append(thing("LimitRange", "containers", namespace, spec={"limits": [limit]}))
    if draw.chance(0.25):
        bound = draw.of({"max": {"cpu": "3"}}, {"min": {"memory": "500M"}})
        limits = [{"type": "Pod"} | bound]
        made.append(thing("LimitRange", "pods", namespace, spec={"limits": limits}))
    return made


def _quota(draw, name, namespace):
    amounts = {
        "pods": draw.of("1", "3", "6"),
        draw.of("cpu", "requests.cpu", "limits.cpu"): draw.of("2", "4500m", "8"),
        draw.of("memory", "requests.memory", "limits.memory"): draw.of("4Gi", "12Gi"),
    }
    unscoped = {f"requests.{FPGA}": "1", "requests.ephemeral-storage": "3Gi", "count/pods": "5"}
    by_class = {"scopeName": "PriorityClass", "operator": draw.of("In", "NotIn")}
    by_class["values"] = [draw.of("usual", "batch")]
    scope, amounts = draw.of(
        *[({}, amounts | unscoped)] * 3,
        *[({"scopes": [draw.of(*_SCOPES)]}, amounts)] * 2,
        ({"scopes": ["BestEffort"]}, {"pods": "1"}),
        ({"scopeSelector": {"matchExpressions": [by_class]}}, amounts),
    )
    hard = dict(draw.sample(list(amounts.items()), 1, min(2, len(amounts))))
    status = {"hard": hard, "used": dict.fromkeys(hard, "0")}  # admission counts on from here
    return thing("ResourceQuota", name, namespace, spec={"hard": hard} | scope, status=status)


def amounts(draw):
    return {"cpu": draw.of(*_CPUS), "memory": draw.of(*_MEMORIES)}


def _resources(draw):
    requests, limits = {}, {}
    for name, values in ("cpu", _CPUS), ("memory", _MEMORIES):
        low, high = sorted(draw.of(*range(len(values))) for _ in range(2))
        requests |= draw.some(0.7, **{name: values[low]})
        limits |= draw.some(0.6, **{name: values[high]})
    limits |= draw.some(0.2, **{FPGA: "1"})
    requests |= draw.some(0.15, **{"ephemeral-storage": draw.of("2Gi", "3Gi")})
    return {"requests": requests, "limits": limits}


def add_resources(draw, pod):
    spec = pod["spec"]
    if draw.chance(0.1):
        return
    spec["containers"][0]["resources"] = _resources(draw)
    if draw.chance(0.12):
        spec["resources"] = draw.of(
            {"requests": {"cpu": draw.of("2", "3")}},
            {"limits": {"cpu": "3", "memory": "6Gi"}},
            {"requests": {"memory": "5Gi"}, "limits": {"cpu": "2"}},
        )
        return
    for number in range(draw.of(0, 0, 0, 1, 2)):
        extra = {"name": f"extra-{number}", "image": "none", "resources": _resources(draw)}
        if draw.chance(0.25):
            spec["containers"].append(extra)
        else:
            extra |= draw.some(0.5, restartPolicy="Always")
            spec.setdefault("initContainers", []).append(extra)
