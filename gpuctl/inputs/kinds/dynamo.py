"""NVIDIA's Dynamo: a graph of components, and one component alone, in v1alpha1 and v1beta1.

https://github.com/ai-dynamo/dynamo/tree/main/deploy/operator/api
"""

from collections.abc import Iterator

from gpuctl.inputs.kinds import grove, rolling
from gpuctl.inputs.kinds.base import Field, Gang, Replicas, Workload, merged
from gpuctl.objects.meta import Json

GROUP = "nvidia.com"
NAME = f"{GROUP}/dynamo-graph-deployment-name"
_COMPONENT, _STRATEGY = f"{GROUP}/dynamo-component", f"{GROUP}/deployment-"


def graph(workload: Workload) -> Iterator[Replicas]:
    """The pods of each component, which v1alpha1 calls a service."""
    spec = workload.spec
    components = {name: spec["services"][name] for name in spec["services"].mapping()}
    components |= {each["name"].text(): each for each in spec["components"].elements()}
    sizes = workload.sizes([(n, c["replicas"].number(1), c) for n, c in components.items()])
    shared = {"labels": spec["labels"].labels(), "annotations": spec["annotations"].labels()}
    for (name, each), size in zip(components.items(), sizes, strict=True):
        pods = _pods(workload, f"{workload.name}-{name.lower()}", each, size, shared)
        pods.labels, pods.role = {NAME: workload.name}, {_COMPONENT: name}
        yield pods


def component(workload: Workload) -> Iterator[Replicas]:
    size = workload.size(workload.spec["replicas"].number(1))
    yield _pods(workload, workload.name, workload.spec, size, {})


def _pods(workload: Workload, stem: str, spec: Field, replicas: int, shared: Json) -> Replicas:
    """A component's pods. Each replica of several nodes starts whole."""
    written = spec["podTemplate"].mapping() or _from_fields(spec)
    template = merged({"metadata": shared, "spec": {"containers": [{"name": "main"}]}}, written)
    nodes = max(spec["multinode"]["nodeCount"].number(2), 1) if spec["multinode"] else 1
    pods = Replicas(stem, replicas * nodes, template, settings=spec["envs"].value)
    if nodes > 1:
        pods.gang = Gang(stem, minimum=nodes, size=nodes)
    elif grove.CLIQUE not in workload.pod_labels:  # Grove stops a pod before it starts one
        annotations = Field(template, spec.path)["metadata"]["annotations"]
        update = {
            "maxSurge": annotations[f"{_STRATEGY}rolling-update-max-surge"].value,
            "maxUnavailable": annotations[f"{_STRATEGY}rolling-update-max-unavailable"].value,
        }
        strategy = {"type": annotations[f"{_STRATEGY}strategy"].value, "rollingUpdate": update}
        rolling.like_deployment(pods, Field(strategy, annotations.path))
    if spec["topologyConstraint"] or workload.spec["topologyConstraint"]:
        workload.notes.append(grove.TOPOLOGY_NOTE)
    if spec["failover"] or spec["experimental"]["failover"]:
        workload.notes.append("is shown without the standby engines of its `failover`")
    if any(role["podTemplate"] for role in spec["roles"].elements()):
        workload.notes.append(
            "has roles with pods of their own, which are shown as its component's"
        )
    return pods


def _from_fields(spec: Field) -> Json:
    """The pod template that the separate fields of v1alpha1 add up to."""
    extra, resources = spec["extraPodSpec"], spec["resources"]
    amounts = {key: _amounts(resources[key]) for key in ("requests", "limits")}
    main = merged(
        extra["mainContainer"].mapping(),
        {"name": "main", "resources": amounts | {"claims": resources["claims"].value}},
    )
    pod_spec = {key: value for key, value in extra.mapping().items() if key != "mainContainer"}
    metadata = {
        key: spec[key].labels() | spec["extraPodMetadata"][key].labels()
        for key in ("labels", "annotations")
    }
    sidecars = [each.value for each in extra["containers"].elements()]
    return {"metadata": metadata, "spec": pod_spec | {"containers": [main, *sidecars]}}


def _amounts(written: Field) -> Json:
    """Dynamo's `gpu`, `gpuType` and `custom` under Kubernetes' names."""
    resource = written["gpuType"].text("nvidia.com/gpu")
    named = {"cpu": "cpu", "memory": "memory", "gpu": resource}
    amounts = {name: written[key].value for key, name in named.items() if written[key]}
    return amounts | written["custom"].mapping()
